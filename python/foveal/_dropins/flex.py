"""The drop-in for torch.nn.attention.flex_attention.flex_attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest

from foveal._api.functions import trace
from foveal._api.functions.block_mask import as_mask_mod
from foveal._api.types import ScoreMod
from foveal._arrays import torch as adapter
from foveal._dropins.errors import as_passed, describe
from foveal._dropins.sdpa import is_contiguous, usual_layout
from foveal._operations.attention import ATTENTION
from foveal._operations.operation import Call, is_set
from foveal._torch import dispatch

_OPERATION = "flex_attention"
# With its scores multiplied by this, a row's log-sum-exp is the same multiple of its largest score, to within
# log(keys) / _SHARPNESS.
_SHARPNESS = 2.0**24


def _check(given: dict[str, Any], enable_gqa: bool) -> None:
    for name, tensor in given.items():
        if (fault := adapter.unreadable(tensor)) is not None:
            raise ValueError(f"{_OPERATION}: {name} must be {fault}")
        if tensor.ndim != 4:
            raise ValueError(f"{_OPERATION}: {name} must be [batch, heads, seq, dim], but is {describe(tensor)}")
    if not enable_gqa and given["query"].shape[1] != given["key"].shape[1]:
        raise ValueError(
            f"{_OPERATION}: the numbers of heads must be equal, unless enable_gqa is set, but query is "
            f"{describe(given['query'])} and key is {describe(given['key'])}"
        )


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None,
    block_mask: Any,
    enable_gqa: bool,
    return_lse: bool,
    return_aux: AuxRequest | None,
    options: Call,
) -> Any:
    """The drop-in's work. `options` go to the operation, by foveal's names."""
    enable_gqa = enable_gqa is not False and is_set(_OPERATION, "enable_gqa", enable_gqa)
    k, v, contiguous = key, value, usual_layout(query, key, value, None, enable_gqa)
    if contiguous is None:
        _check({"query": query, "key": key, "value": value}, enable_gqa)
        batch, contiguous = query.shape[0], is_contiguous(query)
        k, v = [x.expand(batch, -1, -1, -1) if x.shape[0] == 1 and batch != 1 else x for x in (key, value)]
    return_lse = return_lse is not False and is_set(_OPERATION, "return_lse", return_lse)
    if return_aux is not None and (return_lse or not isinstance(return_aux, AuxRequest)):
        raise ValueError(
            f"{_OPERATION}: return_aux must be an AuxRequest and take the place of return_lse, but they are "
            f"{return_aux!r} and {return_lse}"
        )
    batch, heads, queries, _ = query.shape
    sizes = batch, heads, queries, key.shape[2]
    mask_mod = None if block_mask is None else as_mask_mod(_OPERATION, block_mask, sizes, query)

    def run(function: Any, with_lse: bool, more: Call) -> Any:
        call = more | {"q": query, "k": k, "v": v, "return_lse": with_lse, "heads_first": True}
        call["heads_first_in_memory"] = contiguous
        if function is not None or mask_mod is not None:
            call |= trace(_OPERATION, function, mask_mod, query, key)
        return dispatch.run(ATTENTION, call, query)

    out, lse = run(score_mod, return_lse or (return_aux is not None and return_aux.lse), options)[:2]
    if return_aux is None:
        return (out, lse) if return_lse else out

    def sharpened(score: Any, *indices: Any) -> Any:
        return (score if score_mod is None else score_mod(score, *indices)) * _SHARPNESS

    with torch.no_grad():
        max_scores = (
            run(sharpened, True, options | {"patched": False})[1] / _SHARPNESS if return_aux.max_scores else None
        )
    return out, AuxOutput(lse=lse, max_scores=max_scores)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """torch's `flex_attention`, which here needs no `torch.compile`, and trains on every device.

    Args:
        query: [batch, heads, seq_q, dim].
        key: [batch or 1, kv_heads, seq_k, dim].
        value: [batch or 1, kv_heads, seq_k, dim_v].
        score_mod: (score, b, h, q_idx, kv_idx) gives a visible key's new score.
        block_mask: From foveal's `create_block_mask` or torch's.
        scale: The default is dim ** -0.5.
        enable_gqa: Lets kv_heads be any number that divides heads.
        return_lse: Also returns each row's log-sum-exp.
        kernel_options: Tunes torch's kernels, and has no effect here.
        return_aux: Also returns an AuxOutput. Its max_scores take a second pass, and have no gradient.
    """
    try:
        return attend(query, key, value, score_mod, block_mask, enable_gqa, return_lse, return_aux, {"scale": scale})
    except ValueError as error:
        if not str(error).startswith("attention: "):  # It is in this function's words already, or is the caller's own.
            raise
        names = {"q": "query", "k": "key", "v": "value"}
        raise as_passed(error, _OPERATION, names, {"q": query, "k": key, "v": value}) from None
