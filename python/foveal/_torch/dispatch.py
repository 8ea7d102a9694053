"""The choice of route for a call on torch tensors.

An ordinary eager call goes straight to the core, since torch's dispatcher takes longer than a small kernel runs. That
is safe only if every tensor is plain memory and nothing is watching torch's operations. Any other call becomes a call
of an operator, which subclasses, modes, tracers and transforms all know how to handle.
"""

import contextlib
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
)
from torch._C import _len_torch_dispatch_stack as _dispatch_modes
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.utils._device import DeviceContext

from foveal import _core
from foveal._arrays import torch as adapter
from foveal._arrays.torch import PLAIN_TYPES
from foveal._operations.operation import Call, Operation, Results, arrays_in, with_arrays
from foveal._torch import autograd, shape_check
from foveal._torch.schemas import NUMBERS
from foveal._torch.written import WRITTEN_WITH_GRADIENT

# Functions, and what each gives when an eager call on plain tensors has nothing to do but run and be recorded.
UNOBSERVED = (
    (_dispatch_modes, 0),
    (_is_torch_function_mode_enabled, False),
    (_are_functorch_transforms_active, False),
    (_is_tracing, False),
    (partial(getattr, profiler, "_is_profiler_enabled"), False),
    (partial(getattr, forward_ad, "_current_level"), -1),
    (WRITTEN_WITH_GRADIENT.__len__, 0),
)


def run(operation: Operation, call: Call, leader: Tensor) -> Results:
    return (_run_as_operator if is_compiling() else run_eagerly)(operation, call, leader)


def run_eagerly(operation: Operation, call: Call, leader: Tensor) -> Results:
    """For a caller that knows that nothing is being compiled."""
    if _dispatch_modes() or _are_functorch_transforms_active() or _is_tracing():
        return _run_as_operator(operation, call, leader)
    is_plain, requires_gradient = _core.classify_tensors(call, Tensor, PLAIN_TYPES)
    if not is_plain or leader.is_meta:
        return _run_as_operator(operation, call, leader)
    if _is_torch_function_mode_enabled() or profiler._is_profiler_enabled:
        return _run_observed(operation, call, leader, requires_gradient)
    return _run_directly(operation, call, requires_gradient)


def _run_observed(operation: Operation, call: Call, leader: Tensor, requires_gradient: bool) -> Results:
    modes = torch.overrides._get_current_function_mode_stack() if _is_torch_function_mode_enabled() else ()
    if not all(isinstance(mode, DeviceContext) for mode in modes):
        return _run_as_operator(operation, call, leader)
    with contextlib.ExitStack() as stack:
        if modes:  # A default device means nothing to the call, but would slow each question that it asks of a tensor.
            stack.enter_context(torch._C.DisableTorchFunction())
        if profiler._is_profiler_enabled:
            tensors = [tensor for _, _, tensor in arrays_in(call, Tensor)]
            stack.enter_context(torch._C._profiler._RecordFunctionFast(f"foveal::{operation.name}", tensors))
        return _run_directly(operation, call, requires_gradient)


def _run_directly(operation: Operation, call: Call, requires_gradient: bool) -> Results:
    try:
        call = operation.prepare(adapter, call)
        if forward_ad._current_level >= 0:
            autograd.refuse_tangents(operation, call)
        if (requires_gradient or WRITTEN_WITH_GRADIENT) and torch.is_grad_enabled():
            return autograd.record(operation, call, _DIRECT)
        return operation.execute(adapter, call)
    except RuntimeError:
        # torch's own errors, from allocating results like a sparse q or one of absurd size, name no argument.
        if operation.backward_of is None:
            shape_check.check(operation, call)
        raise


def _execute(operation: Operation, call: Call) -> Results:
    return operation.execute(adapter, call)


def run_backward(operation: Operation, call: Call, leader: Tensor) -> Results:
    """`autograd.grad(is_grads_batched=True)` has a vmap of its own, which shows only in the gradients."""
    upstream = call.get("upstream") or (call["grad_out"], call["grad_lse"])
    if is_compiling() or not any(x is not None and is_legacy_batchedtensor(x) for x in upstream):
        return run(operation, call, leader)
    level = torch._C._vmapmode_decrement_nesting() + 1
    try:
        places = [place for place in arrays_in(call, Tensor) if is_legacy_batchedtensor(place[2])]
        batches = [torch._remove_batch_dim(tensor, level, 1, 0) for _, _, tensor in places]
        calls = [with_arrays(call, places, one) for one in zip(*batches, strict=True)]
        each = zip(*[run_backward(operation, one, leader) for one in calls], strict=True)
        return tuple(None if same[0] is None else torch._add_batch_dim(torch.stack(same), 0, level) for same in each)
    finally:
        torch._C._vmapmode_increment_nesting()


def _plain(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple([_plain(item) for item in value])
    if not hasattr(value, "shape"):
        return value
    return value.item() if all(size == 1 for size in value.shape) else _plain(value.tolist())


def _with_plain_numbers(call: Call) -> Call:
    """Copies the options that came in lists, arrays or tensors, except the tensors that a kernel reads."""
    return call | {
        name: _plain(value)
        for name, value in call.items()
        if type(value) not in _IMMUTABLE and (name in NUMBERS or not isinstance(value, (Tensor, tuple, list)))
    }


_IMMUTABLE = {type(None), bool, int, float, str}
_DIRECT = autograd.Route(_execute, run_backward, _with_plain_numbers)


def _run_as_operator(operation: Operation, call: Call, leader: Tensor) -> Results:
    from foveal._torch import operator_calls  # Registering the operators takes a while, so it waits for the first need.

    call = operator_calls.prepare(operation, call)
    if "torch.distributed.tensor" in sys.modules:
        from foveal._torch import dtensor

        if dtensor.has_dtensor(call):
            return operator_calls.with_usual_form(operation, call, lambda usual: dtensor.run(operation, usual, run))
    return operator_calls.with_usual_form(operation, call, lambda usual: operator_calls.run(operation, usual, leader))
