"""Allocates a forward call's results and runs it, for any kind of array."""

from collections.abc import Sequence
from typing import Any

from foveal import _core
from foveal._adapter import Adapter
from foveal._options import CommonOptions
from foveal._shapes import lse_shape, saved_shape

_KERNELS = {"attention": _core.attention, "attention_varlen": _core.attention_varlen}


def attend(
    adapter: Adapter,
    operation: str,
    tensors: tuple[Any, Any, Any],
    extra: tuple[Any, ...],
    common: CommonOptions,
    out: Any,
    return_lse: bool,
    save: bool,
    heads_first: bool = False,
) -> tuple[Any, Any, Any]:
    """Returns (out, lse, saved), with None for those not asked for. A Call would cost every caller time to build."""
    q, _, v = tensors
    if out is None:
        out = adapter.empty_heads_first(q, v) if heads_first else adapter.empty_output(q, v)  # type: ignore[attr-defined]
    elif isinstance(out, adapter.Array):
        adapter.claim_out(operation, out)
    lse = adapter.empty_float32(q, lse_shape(q.shape)) if return_lse else None
    results = out, lse, adapter.empty_float32(q, saved_shape(q.shape)) if save else None
    _KERNELS[operation](adapter, tensors, extra, common, results)
    return results


def merge(adapter: Adapter, outs: Sequence[Any], lses: Sequence[Any]) -> tuple[Any, Any]:
    first = outs[0]
    shape = tuple(first.shape)
    out, lse = adapter.empty(first, shape), adapter.empty_float32(first, lse_shape(shape))
    _core.merge_attention(adapter, tuple(outs), tuple(lses), (out, lse, None))
    return out, lse
