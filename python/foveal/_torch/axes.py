"""The axes along which a call falls into independent parts. vmap and DTensor both work from them.

A letter names each axis, from the last one backwards: b for the batch, t for tokens, h for heads, and a dot for an axis
that cannot be cut. Axes that a tensor lacks at the front, or has with size 1, broadcast.
"""

from collections.abc import Container
from typing import NamedTuple

from foveal._operations.operation import Call, Operation


class Axes(NamedTuple):
    leader: str  # the argument whose sharding the others follow
    arguments: dict[str, str]  # those that are left out are needed whole
    results: tuple[str, ...]  # the last serves for any further ones


_ROWS = "b.h."
_PER_HEAD = {"alibi_slopes": "bh", "sinks": "h", "k_scale": "h", "v_scale": "h"}
_DENSE = {
    **dict.fromkeys(("q", "k", "v", "out", "grad_out"), _ROWS),
    **dict.fromkeys(("key_start", "key_end", "q_offset"), "b"),
    **{"mask": "bh..", "grad_lse": "bh.", "saved": "bh.."},
    **_PER_HEAD,
}


def _caches(call: Call) -> dict[str, str]:
    is_split = call["key_cache"].ndim == 5
    return {"key_cache": "h...", "value_cache": "h.."} if is_split else {"key_cache": "h.", "value_cache": "h."}


def _lists(call: Call, mapped: Container[str]) -> dict[str, str]:
    """Chosen keys have an axis for the heads only if they have as many axes as q."""
    if call.get("indices") is None:
        return {}
    q_rank, rank = (call[name].ndim - (name in mapped) for name in ("q", "indices"))
    return {"indices": _ROWS if rank == q_rank else "b.."}


def axes_of(operation: Operation, call: Call, mapped: Container[str] = ()) -> Axes:
    """Where there is a cache it leads, since it is too large to move and is written in place.

    The arguments in `mapped` have vmap's axis before their own.
    """
    name = operation.name
    if name in ("attention", "attention_varlen"):
        return Axes("q", _DENSE | _lists(call, mapped), (_ROWS, "bh.", "bh.."))
    if name == "attention_backward":
        return Axes("q", _DENSE | _lists(call, mapped), (_ROWS,))
    if name == "merge_attention":
        return Axes("outs", {"outs": "bth.", "lses": "bht"}, ("bth.", "bht"))
    if "inputs" in call:  # Without positions, a token's angle comes from its place.
        rows = _ROWS if call.get("positions") is None else "bth."
        return Axes("inputs", {"inputs": rows, "positions": "bt"}, (rows,))
    tokens = {"q": "h.", "k": "h.", "v": "h.", "key": "h.", "value": "h."}
    return Axes("key_cache", tokens | _caches(call) | _lists(call, mapped) | _PER_HEAD, ("h.", "h."))
