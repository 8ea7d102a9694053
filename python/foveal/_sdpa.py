"""The drop-in for torch.nn.functional.scaled_dot_product_attention."""

import math
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor

from foveal import _heads_first, _torch
from foveal._options import Align, CommonOptions
from foveal._translate import describe, translated

_OPERATION = "scaled_dot_product_attention"
_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask"}


def _refuse(rule: str, **values: Any) -> NoReturn:
    found = " and ".join(f"{name} is {describe(value)}" for name, value in values.items())
    raise ValueError(f"{_OPERATION}: {rule}, but {found}")


def _shape_of(name: str, tensor: Any) -> torch.Size:
    if isinstance(tensor, Tensor) and not tensor.is_nested and len(shape := tensor.shape) >= 2:
        return shape
    _refuse(f"{name} must be a dense torch tensor of at least two axes", **{name: tensor})


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, common: CommonOptions) -> Tensor:
    """For [batch, heads, seq, dim]. As in torch, the output is contiguous if the query is."""
    try:
        return _heads_first.attend((query, key, value), (mask, None, None, None), common, query.is_contiguous())
    except ValueError as error:
        raise translated(error, _OPERATION, _NAMES) from None


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.ndim)]


def _unexpanded(mask: Tensor) -> Tensor:
    """Takes back an `expand`, which a cast or a reshape would write out."""
    if mask.requires_grad:
        return mask
    return mask[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in mask.stride())]


def _prepared_mask(mask: Any, query: Tensor, scores: tuple[int, ...]) -> Tensor:
    if not isinstance(mask, Tensor) or mask.is_nested or not (mask.dtype == torch.bool or mask.dtype in _torch.DTYPES):
        _refuse("attn_mask must be a dense tensor of bool, float32, float16 or bfloat16", attn_mask=mask)
    if mask.ndim > len(scores) or any(
        size != 1 and size != full for size, full in zip(reversed(mask.shape), reversed(scores), strict=False)
    ):
        _refuse(f"attn_mask must broadcast to {list(scores)}", attn_mask=mask)
    dtype = _torch.autocast_dtype(query)
    return mask if dtype is None or mask.dtype == torch.bool else _unexpanded(mask).to(dtype)


def _broadcast(sizes: tuple[int, ...]) -> int | None:
    full = 1
    for size in sizes:
        if size != 1:
            if full != 1 and full != size:
                return None
            full = size
    return full


def _aligned(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Views of four axes or more, with equal batch axes, and with as many value heads as key heads."""
    given = {"query": query, "key": key, "value": value}
    rank = max(query.ndim, key.ndim, value.ndim, 4)
    query, key, value = (_with_rank(x, rank) for x in (query, key, value))
    sizes: list[Any] = [_broadcast((query.shape[i], key.shape[i], value.shape[i])) for i in range(rank - 2)]
    *batch, heads = sizes
    if any(size is None for size in batch):
        _refuse("the axes before the heads must broadcast", **given)
    if heads is None:
        heads = query.shape[-3]
        if not enable_gqa:
            _refuse("the numbers of heads must be equal or 1, unless enable_gqa is set", **given)
        if any(x.shape[-3] == 0 or heads % x.shape[-3] != 0 for x in (key, value)):
            _refuse("the heads of key and of value must each divide those of query", **given)
    kv_heads = _broadcast((key.shape[-3], value.shape[-3]))
    if kv_heads is None:
        kv_heads = math.lcm(key.shape[-3], value.shape[-3])
        key, value = (x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (key, value))
    return (
        query.expand(*batch, heads, -1, -1),
        key.expand(*batch, kv_heads, -1, -1),
        value.expand(*batch, kv_heads, -1, -1),
    )


def _attend_batches(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, common: CommonOptions) -> Tensor:
    """For aligned tensors. Their batch axes become one, unless that would repeat the mask."""
    batch = query.shape[:-3]
    if mask is not None and len(batch) > 1:
        mask = _with_rank(_unexpanded(mask), query.ndim)
        if math.prod(batch) == 0:
            mask = mask.expand(*batch, -1, -1, -1)
        elif math.prod(mask.shape[:-3]) != 1 and mask.shape[:-3] != batch:
            axis = 0
            for other in range(len(batch)):  # The shortest, found in a way that torch.compile can follow.
                axis = other if batch[other] < batch[axis] else axis
            masks = mask.unbind(axis) if mask.shape[axis] != 1 else (mask.squeeze(axis),) * batch[axis]
            parts = zip(query.unbind(axis), key.unbind(axis), value.unbind(axis), masks, strict=True)
            return torch.stack([_attend_batches(*part, common) for part in parts], axis)
        mask = mask.flatten(0, -4)
    out = _attend(query.flatten(0, -4), key.flatten(0, -4), value.flatten(0, -4), mask, common)
    return torch.unflatten(out, 0, batch)


def _alignment_of(bias: Any) -> Align | None:
    """torch's CausalBias is a tensor that holds no elements, and only names an alignment."""
    module = sys.modules.get("torch.nn.attention.bias")
    if module is None or not isinstance(bias, module.CausalBias):
        return None
    return "bottom_right" if bias.variant == module.CausalVariant.LOWER_RIGHT else "top_left"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, in memory linear in the length whatever the arguments.

    Args:
        query: [..., heads, seq_q, dim], of two axes or more. The axes before the last two broadcast.
        key: [..., kv_heads, seq_k, dim].
        value: [..., kv_heads, seq_k, dim_v].
        attn_mask: Broadcasts to [..., heads, seq_q, seq_k]. False hides a key, and a number adds to its score. It may
            also be a `torch.nn.attention.bias.CausalBias`.
        dropout_p: The chance that a weight is dropped. There is no training flag.
        is_causal: Query i sees keys 0 to i. It applies on top of a mask.
        scale: The default is dim ** -0.5.
        enable_gqa: Lets key and value have any numbers of heads that divide the query's.

    Returns:
        [..., heads, seq_q, dim_v]. A row that sees no key gives 0.
    """
    q, k, v = _shape_of("query", query), _shape_of("key", key), _shape_of("value", value)
    if q[-1] != k[-1]:
        _refuse("query and key must have the same last axis", query=query, key=key)
    if k[-2] != v[-2]:
        _refuse("key and value must have the same length", key=key, value=value)

    align = None if attn_mask is None else _alignment_of(attn_mask)
    if align is not None:
        if is_causal:
            raise ValueError(f"{_OPERATION}: attn_mask is a CausalBias, so is_causal must be False, but is True")
        attn_mask, is_causal = None, True
    common = CommonOptions(
        is_causal, align or "top_left", scale, None, None, None, None, "full", False, dropout_p, None
    )

    plain = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]
    if plain and (q[1] == k[1] or (enable_gqa and k[1] != 0 and q[1] % k[1] == 0)):
        mask = None if attn_mask is None else _prepared_mask(attn_mask, query, (q[0], q[1], q[2], k[2]))
        return _attend(query, key, value, mask, common)

    rank = max(len(q), len(k), len(v))
    query, key, value = _aligned(query, key, value, enable_gqa)
    mask = None if attn_mask is None else _prepared_mask(attn_mask, query, (*query.shape[-rank:-1], k[-2]))
    out = _attend_batches(query, key, value, mask, common)
    return out[(0,) * (out.ndim - rank)]
