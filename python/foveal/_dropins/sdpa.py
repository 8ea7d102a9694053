"""The drop-in for torch.nn.functional.scaled_dot_product_attention."""

import sys
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from foveal import _core
from foveal._api.types import Align
from foveal._arrays import torch as adapter
from foveal._dropins import sdpa_jagged, small_sdpa
from foveal._dropins.errors import as_passed, describe
from foveal._dropins.sdpa_broadcast import attend_broadcast, broadcast, unexpanded, with_rank
from foveal._operations.attention import ATTENTION
from foveal._operations.operation import Call, is_set
from foveal._torch import dispatch
from foveal._torch.symbols import surely

_OPERATION = "scaled_dot_product_attention"
_NAMES = {"causal": "is_causal", "q": "query", "k": "key", "v": "value", "mask": "attn_mask"}


def _refuse(rule: str, **values: Any) -> NoReturn:
    found = " and ".join(f"{name} is {describe(value)}" for name, value in values.items())
    raise ValueError(f"{_OPERATION}: {rule}, but {found}")


def _check_memory(name: str, tensor: Tensor) -> None:
    if (fault := adapter.unreadable(tensor)) is not None:
        raise ValueError(f"{_OPERATION}: {name} must be {fault}")


def is_contiguous(tensor: Tensor) -> bool:
    """Asks nothing of a traced size that depends on data, as `is_contiguous` would."""
    step = 1
    for axis in reversed(range(tensor.ndim)):
        if not surely(tensor.shape[axis] == 1) and surely(tensor.stride(axis) != step):
            return False
        step *= tensor.shape[axis]
    return True


def _attend(call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """For a part of the call that is [batch, heads, seq, dim]."""
    part = {"q": query, "k": key, "v": value, "mask": mask}
    layout = {"heads_first": True, "heads_first_in_memory": is_contiguous(query)}
    out: Tensor = dispatch.run(ATTENTION, call | part | layout, query)[0]
    call["patched"] = False  # However many parts a call has, it counts once.
    return out


def _casts(mask: Any, query: Tensor) -> bool:
    return adapter.autocast_dtype(query) is not None and getattr(mask, "dtype", None) != torch.bool


def _prepared_mask(mask: Any, query: Tensor, scores: tuple[int, ...]) -> Tensor:
    if not isinstance(mask, Tensor) or adapter.not_dense(mask) or mask.dtype not in (torch.bool, *adapter.DTYPES):
        _refuse("attn_mask must be a dense tensor of bool, float32, float16 or bfloat16", attn_mask=mask)
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(surely(size != 1) and surely(size != full) for size, full in sizes):
        _refuse(f"attn_mask must broadcast to {list(scores)}", attn_mask=mask)
    _check_memory("attn_mask", mask)
    return unexpanded(mask, mask.ndim).to(adapter.autocast_dtype(query)) if _casts(mask, query) else mask


def _check_sizes(query: Any, key: Any, value: Any) -> None:
    """All that the core would refuse about a shape, here so that errors quote the shapes that were passed."""
    given = {"query": query, "key": key, "value": value}
    for name, tensor in given.items():
        if adapter.not_dense(tensor) or tensor.ndim < 2:
            _refuse(f"{name} must be a dense torch tensor of at least two axes", **{name: tensor})
        _check_memory(name, tensor)
        if surely(tensor.shape[-1] < 1) or surely(tensor.shape[-1] > _core.MAX_HEAD_DIM):
            _refuse(f"the last axis of {name} must be from 1 to {_core.MAX_HEAD_DIM}", **{name: tensor})
    if surely(query.shape[-1] != key.shape[-1]):
        _refuse("query and key must have the same last axis", query=query, key=key)
    if surely(key.shape[-2] != value.shape[-2]):
        _refuse("key and value must have the same length", key=key, value=value)


def _heads(given: dict[str, Tensor], counts: list[int], enable_gqa: bool) -> int:
    heads = broadcast(counts)
    if heads is not None:
        return heads
    if not enable_gqa:
        _refuse("the numbers of heads must be equal or 1, unless enable_gqa is set", **given)
    if any(count == 0 or counts[0] % count != 0 for count in counts[1:]):
        _refuse("the heads of key and of value must each divide those of query", **given)
    return counts[0]


def _attend_any_rank(query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool, call: Call) -> Tensor:
    _check_sizes(query, key, value)
    given = {"query": query, "key": key, "value": value}
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = [with_rank(x, max(rank, 4)) for x in (query, key, value)]
    if rank < 4 and mask is None and usual_layout(q, k, v, None, enable_gqa) is not None:
        return attend(q, k, v, None, enable_gqa, call)[(0,) * (4 - rank)]
    batch: list[Any] = [broadcast((q.shape[i], k.shape[i], v.shape[i])) for i in range(q.ndim - 3)]
    if any(size is None for size in batch):
        _refuse("the axes before the heads must broadcast", **given)
    heads = _heads(given, [x.shape[-3] for x in (q, k, v)], enable_gqa)
    if mask is not None:
        mask = _prepared_mask(mask, q, (*batch, heads, q.shape[-2], k.shape[-2])[-rank:])
        mask = with_rank(unexpanded(mask, mask.ndim), q.ndim)
    if (dtype := adapter.autocast_dtype(q)) is not None:  # Once, and before the keys are expanded.
        q, k, v = (adapter.cast(x, dtype) for x in (q, k, v))
    out = attend_broadcast(partial(_attend, call), q.expand(*q.shape[:-3], heads, -1, -1), k, v, mask)
    return out[(0,) * (out.ndim - rank)] if rank < 4 else out


def _attend_jagged(query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool, call: Call) -> Tensor:
    given = {"query": query, "key": key, "value": value}
    if not all(sdpa_jagged.is_packed(x) for x in given.values()) or mask is not None:
        _refuse(
            "nested tensors must be jagged, [batch, heads, ragged, dim] and without gaps, and have no mask", **given
        )
    if key.shape[:3] != value.shape[:3]:
        _refuse("key and value must have the same heads and offsets", key=key, value=value)
    _heads(given, [x.shape[1] for x in given.values()], enable_gqa)
    return sdpa_jagged.attend(query, key, value, call)


def usual_layout(query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool) -> bool | None:
    """Whether the query is contiguous, if the core takes the tensors as they are. Most are, so this must be quick."""
    if type(query) is not Tensor or is_compiling() or (mask is not None and _casts(mask, query)):
        return None
    return _core.usual_layout(query, key, value, mask, enable_gqa)


def attend(query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool, call: Call) -> Tensor:
    """The drop-in's work. `call` has the options by foveal's names, and is added to."""
    contiguous = usual_layout(query, key, value, mask, enable_gqa)
    if contiguous is not None:
        call["q"], call["k"], call["v"], call["mask"] = query, key, value, mask
        # As in torch, the output is contiguous if the query is.
        call["heads_first"], call["heads_first_in_memory"] = True, contiguous
        out: Tensor = dispatch.run_eagerly(ATTENTION, call, query)[0]
        return out
    if isinstance(query, Tensor) and query.is_nested:
        return _attend_jagged(query, key, value, mask, enable_gqa, call)
    return _attend_any_rank(query, key, value, mask, enable_gqa, call)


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
    if type(query) is Tensor and not is_compiling():
        out: Tensor | None = small_sdpa.attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        if out is not None:
            return out
    align = None if attn_mask is None else _alignment_of(attn_mask)
    if align is not None:
        if is_set(_OPERATION, "is_causal", is_causal):
            raise ValueError(f"{_OPERATION}: attn_mask is a CausalBias, so is_causal must be False, but is True")
        attn_mask, is_causal = None, True
    enable_gqa = enable_gqa is not False and is_set(_OPERATION, "enable_gqa", enable_gqa)
    if type(query) is not Tensor and isinstance(query, torch.fx.Proxy) and align is None:
        whole = query, key, value, attn_mask, dropout_p, is_causal  # It has no shape yet, so the graph gets the call.
        keywords = {"scale": scale, "enable_gqa": enable_gqa}
        return query.__torch_function__(scaled_dot_product_attention, (), whole, keywords)
    call = {"causal": is_causal, "align": align or "top_left", "scale": scale, "dropout_p": dropout_p}
    try:
        return attend(query, key, value, attn_mask, enable_gqa, call)
    except ValueError as error:
        if str(error).startswith(_OPERATION):
            raise
        raise as_passed(error, _OPERATION, _NAMES, {"q": query, "k": key, "v": value, "mask": attn_mask}) from None
