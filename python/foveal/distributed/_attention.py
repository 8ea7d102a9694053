"""The public function, and the operators through which autograd and torch.compile see it."""

from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from foveal._api.types import Align, Precision, Window
from foveal._arrays import torch as adapter
from foveal._dropins.errors import describe
from foveal._dropins.numbers import flag, pair, real
from foveal._operations.operation import Call
from foveal._operations.shapes import lse_shape, saved_shape
from foveal._torch import autograd, seeds
from foveal._torch.symbols import larger, smaller
from foveal.distributed import _passes
from foveal.distributed._passes import OPERATION
from foveal.distributed._ring import Ring
from foveal.distributed._shards import Shards

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? alibi_slopes, Tensor? seed, str group, str layout, "
    "bool causal, str align, float? scale, SymInt? left, SymInt? right, float? softcap, str precision, "
    "bool deterministic, float dropout_p, "
    "Tensor? scale_tensor=None, Tensor? softcap_tensor=None, Tensor? dropout_p_tensor=None"
)
_REALS = "scale", "softcap", "dropout_p"  # Each has a tensor twin, for a number that only the running graph knows.
_NAMES = [declaration.split()[1].removesuffix("=None") for declaration in _INPUTS.split(", ")]


def _start(*inputs: Any) -> tuple[Ring, Shards, tuple[Tensor, ...], Call]:
    common = dict(zip(_NAMES[3:], inputs[3:], strict=False))  # torch leaves out trailing defaults.
    for name in _REALS:
        if (twin := common.pop(name + "_tensor", None)) is not None:
            common[name] = twin.item()
    group, layout = common.pop("group"), common.pop("layout")
    common["window"] = common.pop("left"), common.pop("right")
    ring = Ring(dist.distributed_c10d._resolve_process_group(group))  # type: ignore[attr-defined]
    return ring, _passes.agree(ring, inputs[:3], layout, common), inputs[:3], common


@torch.library.custom_op("foveal::ring_attention", mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor, Tensor)")
def _forward(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _passes.forward(*_start(*inputs))


@_forward.register_fake
def _empty_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows = lse_shape(q.shape)
    return adapter.empty_output(q, v), adapter.empty_float32(q, rows), adapter.empty_float32(q, saved_shape(rows))


@torch.library.custom_op(
    "foveal::ring_attention_backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor saved, Tensor grad_out, Tensor grad_lse, {_INPUTS}) -> Tensor[]",
)
def _backward(out: Tensor, saved: Tensor, grad_out: Tensor, grad_lse: Tensor, *inputs: Any) -> list[Tensor]:
    gradients = _passes.backward(*_start(*inputs), (out, saved, grad_out, grad_lse))
    sinks = inputs[3]
    return gradients if sinks is None else [*gradients, _passes.sinks_gradient(sinks, out, saved, grad_out, grad_lse)]


@_backward.register_fake
def _empty_gradients(*arguments: Any) -> list[Tensor]:
    *tensors, sinks = arguments[4:8]
    of_sinks = [] if sinks is None else [adapter.empty_float32(sinks, sinks.shape)]
    return [adapter.empty(x, x.shape) for x in tensors] + of_sinks


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, _, saved = output
    autograd.remember(ctx, {"out": out, "saved": saved} | dict(zip(_NAMES, inputs, strict=True)))
    ctx.mark_non_differentiable(saved)


def _gradients(ctx: Any, grad_out: Tensor, grad_lse: Tensor, grad_saved: Tensor) -> tuple[Tensor | None, ...]:
    out, saved, *inputs = autograd.recall(ctx).values()
    gradients = _backward(out, saved, grad_out, grad_lse, *inputs)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_forward.register_autograd(_gradients, setup_context=_remember)
_backward.register_autograd(lambda ctx, upstream: autograd.refuse_second_derivative(OPERATION))
seeds.guard_against_recomputation("ring_attention", _NAMES.index("seed"))


def _check_types(needed: dict[str, Any], optional: dict[str, Any], layout: Any, align: Any, precision: Any) -> None:
    """What the operator's schema would refuse, on this rank alone and in torch's words."""
    for name, value in (needed | optional).items():
        if not isinstance(value, Tensor) and (value is not None or name in needed):
            raise ValueError(f"{OPERATION}: {name} must be a torch tensor, but is {describe(value)}")
    for name, value in ("layout", layout), ("align", align), ("precision", precision):
        if not isinstance(value, str):
            raise ValueError(f"{OPERATION}: {name} must be a string, but is {value!r}")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    layout: Literal["contiguous", "zigzag"] = "contiguous",
    causal: bool = False,
    align: Align = "bottom_right",
    dropout_p: float = 0.0,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    precision: Precision = "full",
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """`foveal.attention` over sequences whose tokens are shared out among the ranks of `group`.

    Every rank calls it, with its own shard of q, k and v and the same options, and gets its rows of the result. Every
    rank must run the backward pass too. The gradient of sinks is that from this rank's rows.

    Args:
        q: [batch, shard of seq_q, heads, dim]. Shards may differ in length.
        k: [batch, shard of seq_k, kv_heads, dim].
        v: [batch, shard of seq_k, kv_heads, dim_v].
        group: The default is all the ranks.
        layout: With "contiguous", rank r of n holds the r-th part of the sequence. With "zigzag" it holds parts r and
            2n - 1 - r of 2n, which are equally long, one after the other. That gives each rank as much causal work.

    The other arguments are those of `foveal.attention`, and count positions along the whole sequence.
    """
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise RuntimeError(f"{OPERATION}: there is no process group; call torch.distributed.init_process_group")
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"{OPERATION}: group must be a process group that this rank is in, but is {group!r}")
    try:
        _check_types({"q": q, "k": k, "v": v}, {"sinks": sinks, "alibi_slopes": alibi_slopes}, layout, align, precision)
        for name, option in (
            ("alibi_slopes", alibi_slopes),
            ("scale", scale),
            ("softcap", softcap),
            ("dropout_p", dropout_p),
        ):
            if adapter.requires_gradient(option):
                raise ValueError(f"{OPERATION}: {name} requires a gradient, but only q, k, v and sinks get one")
        for name, tensor in ("q", q), ("k", k), ("v", v), ("sinks", sinks):
            if adapter.requires_gradient(tensor):
                autograd.check_precision(OPERATION, precision, name)
        causal, deterministic = flag(OPERATION, "causal", causal), flag(OPERATION, "deterministic", deterministic)
        scale, softcap = real(OPERATION, "scale", scale), real(OPERATION, "softcap", softcap)
        sides = (None, None) if window is None else pair(OPERATION, "window", window)
        # An operator's integers have 64 bits, and any longer side hides nothing either.
        left, right = (None if side is None else larger(smaller(side, 2**62), -(2**62)) for side in sides)
        dropout_p = real(OPERATION, "dropout_p", dropout_p)
        if not isinstance(dropout_p, Tensor) and (dropout_p is None or not 0 <= dropout_p <= 1):
            raise ValueError(f"{OPERATION}: dropout_p must be a number from 0 to 1, but is {dropout_p!r}")
    except ValueError as error:
        if not torch.compiler.is_compiling():  # The other ranks are waiting to compare arguments.
            ring = Ring(group)
            ring.gather(_passes.fault_report(ring, error))
        raise
    if (dtype := adapter.autocast_dtype(q)) is not None:
        q, k, v = (adapter.cast(x, dtype) for x in (q, k, v))
    seed = seeds.draw(q) if isinstance(dropout_p, Tensor) or dropout_p != 0 else None
    reals = scale, softcap, dropout_p
    twins = [x if isinstance(x, Tensor) else None for x in reals]
    scale, softcap, chance = (None if isinstance(x, Tensor) else x for x in reals)
    options = causal, align, scale, left, right, softcap, precision, deterministic, 0.0 if chance is None else chance
    out, lse, _ = _forward(q, k, v, sinks, alibi_slopes, seed, group.group_name, layout, *options, *twins)
    return (out, lse) if return_lse else out
