"""torch's jagged nested tensors, which are packed sequences in another form."""

from typing import Any

import torch
from torch import Tensor

from foveal._operations.attention import VARLEN
from foveal._operations.operation import Call
from foveal._torch import dispatch


def is_packed(tensor: Any) -> bool:
    """Whether it is [batch, heads, ragged, dim], with nothing between its sequences."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.jagged or tensor.ndim != 4:
        return False
    nested: Any = tensor
    return bool(nested._ragged_idx == 2 and nested.lengths() is None)


def attend(query: Any, key: Any, value: Any, call: Call) -> Tensor:
    q, k, v = (x.transpose(1, 2).values() for x in (query, key, value))
    packed = {"q": q, "k": k, "v": v, "cu_seqlens_q": query.offsets(), "cu_seqlens_k": key.offsets()}
    out = dispatch.run(VARLEN, packed | call, q)[0]
    lengths = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    # The public nested_tensor_from_jagged refuses to run while a compiled graph is traced.
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets

    nested: Tensor = nested_view_from_values_offsets(out, query.offsets(), **lengths)
    return nested.transpose(1, 2)
