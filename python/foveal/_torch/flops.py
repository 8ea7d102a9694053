"""What torch's FlopCounterMode counts for attention. As for torch's own, hidden scores count too.

With chosen keys, a query counts those that its list has room for.
"""

import math
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from foveal._operations.operation import Call
from foveal._torch import schemas

_COUNTED = [name for name in schemas.SCHEMAS if name.startswith(("attention", "paged_attention"))]


def _lengths(boundaries: Tensor) -> list[int]:
    return [end - start for start, end in pairwise(boundaries.tolist())]


def _scores(call: Call) -> Any:
    """For one head. Where the lengths hold no data, the sequences are taken to be equal and their pages full."""
    q = call["q"]
    if (indices := call.get("indices")) is not None:
        chosen = math.prod(q.shape[:-2]) * indices.shape[-1] * int(call.get("index_block") or 1)
        return torch.sym_min(chosen, _scores(call | {"indices": None}))
    if "block_table" in call:
        lengths, boundaries, keys = call["seq_lens"], call["cu_seqlens_q"], call["key_cache"]
        if type(lengths) is not Tensor or lengths.is_meta:
            return q.shape[0] * call["block_table"].shape[1] * keys.shape[3 if keys.ndim == 5 else 1]
        queries = [1] * len(lengths) if boundaries is None else _lengths(boundaries)
        return sum(a * b for a, b in zip(queries, lengths.tolist(), strict=True))
    if "cu_seqlens_k" not in call:
        return q.shape[0] * q.shape[1] * call["k"].shape[1]
    boundaries = call["cu_seqlens_q"]
    if type(boundaries) is not Tensor or boundaries.is_meta:
        return q.shape[0] * call["k"].shape[0] // torch.sym_max(boundaries.shape[0] - 1, 1)
    return sum(a * b for a, b in zip(_lengths(boundaries), _lengths(call["cu_seqlens_k"]), strict=True))


def _count(name: str, *arguments: Any, out_val: Any = None) -> Any:
    call = schemas.to_call(name, arguments)
    heads, dim = call["q"].shape[-2:]
    if "backward" in name:  # The scores again, and the gradients of v, the weights, q and k.
        return 2 * heads * _scores(call) * (3 * dim + 2 * call["v"].shape[-1])
    return 2 * heads * _scores(call) * (dim + out_val[0].shape[-1])


def register() -> None:
    for name in _COUNTED:
        flop_counter.register_flop_formula(getattr(torch.ops.foveal, name), get_raw=True)(partial(_count, name))


def register_with_open_counters() -> None:
    """A counter copies the formulas when it is made, which may be before foveal's first call registers them."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", None), flop_counter.FlopCounterMode):
            for operator in (getattr(torch.ops.foveal, name) for name in _COUNTED):
                counter.flop_registry.setdefault(operator, flop_counter.flop_registry[operator])
