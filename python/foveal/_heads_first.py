"""Attention on torch's [batch, heads, seq, dim]. Transposing its tensors would take longer than a small kernel runs."""

from typing import Any

from torch import Tensor

from foveal import _attention, _core, _torch
from foveal._adapter import is_traced
from foveal._options import CommonOptions


def attend(
    tensors: tuple[Tensor, Tensor, Tensor], keys: tuple[Any, ...], common: CommonOptions, contiguous: bool
) -> Tensor:
    """Unless the output is to be `contiguous`, its transpose is. `keys` is (mask, key_start, key_end, q_offset)."""
    query, key, value = tensors
    if (
        common.dropout_p != 0
        or is_traced(query)
        or _torch.autocast_dtype(query)
        or _torch.needs_gradient(
            query, key, value, keys[0], common.sinks, common.alibi_slopes, common.scale, common.softcap
        )
    ):
        tensors = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        out: Tensor = _attention.attend("attention", tensors, keys, common, False, None, contiguous).transpose(1, 2)
        return out.contiguous() if contiguous else out  # This copies only in a traced graph.
    (batch, heads, seq, _), dim = query.shape, value.shape[3]
    if contiguous:
        out = query.new_empty(batch, heads, seq, dim)
    else:
        out = query.new_empty_strided((batch, heads, seq, dim), (seq * heads * dim, dim, heads * dim, 1))
    _core.attention_heads_first(_torch, tensors, keys, common, out)
    return out
