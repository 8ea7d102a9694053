"""torch.vmap over the operators. The mapped axis joins the batch where that is free, and is otherwise a loop."""

from typing import Any

import torch
from torch import Tensor

from foveal._operations.attention import may_drop
from foveal._operations.operation import Call, Operation, Results, Run, arrays_in, with_arrays
from foveal._torch.axes import axes_of

# These may be far larger than the output, so they are never repeated in memory.
_LARGE = "k", "v", "mask", "indices"


def _joined(operation: Operation, call: Call, mapped: set[str], size: int) -> Call | None:
    """The one dense call that does the work of all, if there is one. Mapped tensors have that axis first."""
    # Dropout and functions depend on the batch row, and the gradients of masks and sinks are summed over the batch.
    if may_drop(call) or call.get("functions") or call.get("to_mask") or call.get("to_sinks"):
        return None
    axes, batch = axes_of(operation, call, mapped).arguments, call["q"].shape[-4]
    if not all(axes.get(name, "").startswith("b") for name in mapped):
        return None
    joined = dict(call)
    for name, _, tensor in arrays_in(call, Tensor):
        if not axes.get(name, "").startswith("b"):
            continue
        rank = len(axes[name])
        if name not in mapped and (tensor.ndim < rank or (name in ("mask", "indices") and tensor.shape[0] == 1)):
            continue  # It broadcasts as it is.
        tensor = tensor if name in mapped else tensor[None]
        tensor = tensor[(slice(None), *[None] * (rank + 1 - tensor.ndim))]
        if name in _LARGE and batch != 1 and (name not in mapped or tensor.shape[1] != batch):
            return None
        joined[name] = tensor.expand(size, batch, *tensor.shape[2:]).flatten(0, 1)
    return joined


def run(operation: Operation, call: Call, in_dims: Call, size: int, run_operator: Run) -> Results:
    """`in_dims` has each argument's mapped axis or None. The results have theirs first."""
    places: list[Any] = []
    for name, index, tensor in arrays_in(call, Tensor):
        axis = in_dims[name] if index is None else in_dims[name][index] if index < len(in_dims[name]) else None
        if axis is not None:
            places.append((name, index, tensor.movedim(axis, 0)))
        elif name in operation.writes:
            raise ValueError(f"{operation.name}: under vmap {name} must be mapped, since every call would write to it")
    tensors = [tensor for _, _, tensor in places]
    call = with_arrays(call, places, tensors)
    if operation.name in ("attention", "attention_backward"):
        joined = _joined(operation, call, {name for name, _, _ in places}, size)
        if joined is not None:
            batch = call["q"].shape[-4]
            results = run_operator(operation, joined, None)
            return tuple(x.unflatten(0, (size, batch)) if x.ndim > 1 else x.expand(size, 0) for x in results)
    if size == 0:
        raise ValueError(f"{operation.name}: vmap needs an axis of at least one entry, but it has 0")
    # Autograd refuses writes to the views that `unbind` makes, and has a quadratic backward pass for separate ones.
    parts = [[x[i] for i in range(size)] if operation.writes else x.unbind() for x in tensors]
    each = [run_operator(operation, with_arrays(call, places, one), None) for one in zip(*parts, strict=True)]
    return tuple(torch.stack(same) for same in zip(*each, strict=True))
