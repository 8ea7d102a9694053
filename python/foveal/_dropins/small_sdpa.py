"""What python/bindings/small_sdpa.cpp needs of torch to serve a small call of SDPA, and to have autograd record it."""

from typing import Any

import torch
from torch import Tensor

from foveal import _core
from foveal._arrays import torch as adapter
from foveal._operations.attention import ATTENTION
from foveal._operations.shapes import saved_shape
from foveal._torch.dispatch import UNOBSERVED, run_backward


def _is_cast(query: Tensor) -> bool:
    return adapter.autocast_dtype(query) not in (None, query.dtype)


def _empty_saved(query: Tensor) -> Tensor:
    return adapter.empty_float32(query, saved_shape(query.shape[:3]))


class Foveal(torch.autograd.Function):
    """For a call that has already run. It saves the tensors that any eager call would, in the same order, since a
    checkpoint's recomputation may not come here."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, rest: tuple[Any, ...]) -> Any:
        mask, out, saved, *ctx.options = rest
        ctx.save_for_backward(q, k, v, mask, out, saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        names = "q", "k", "v", "mask", "out", "saved", "causal", "scale", "precision"
        call = dict(zip(names, (*ctx.saved_tensors, *ctx.options), strict=True), align="top_left", heads_first=True)
        assert ATTENTION.gradient is not None
        gradients = ATTENTION.gradient.compute(run_backward, call, (grad_out, None), {})
        return gradients["q"], gradients["k"], gradients["v"], None


_core.set_up_small_sdpa(
    adapter=adapter,
    unobserved=UNOBSERVED,
    is_grad_enabled=torch.is_grad_enabled,
    is_any_autocast_enabled=torch._C._is_any_autocast_enabled,
    is_cast=_is_cast,
    empty_saved=_empty_saved,
    # In torch 2.11, `Foveal.apply` first looks in Python for transforms, of which there are none here.
    record=super(torch.autograd.Function, Foveal).apply,
)
# Takes all eight of SDPA's arguments by position. Gives None for any other call, having done nothing.
attend = _core.small_sdpa
