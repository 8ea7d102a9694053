"""Registers the operations as torch.library operators, which is how they appear to tracers, modes and subclasses."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foveal._arrays import torch as adapter
from foveal._operations.operation import Call, Operation, Results, arrays_in
from foveal._operations.registry import OPERATIONS
from foveal._torch import autograd, flops, patch_state, schemas, seeds, vmap
from foveal._torch.schemas import NUMBERS, NUMBERS_OR_ARRAYS, SCHEMAS
from foveal._torch.written import WRITTEN_WITH_GRADIENT

_library = torch.library.Library("foveal", "FRAGMENT")


def _operator_name(operation: Operation, call: Call) -> str:
    if operation.backward_of is not None and call.get("functions"):
        return f"{operation.name}_with_functions"
    return operation.name if operation.name in SCHEMAS else "rope"


def _operation_of(name: str, call: Call) -> Operation:
    """The three rotations share an operator, whose first argument tells them apart."""
    return OPERATIONS[call.get("operation", name.removesuffix("_with_functions"))]


def _to_results(returned: Any) -> Results:
    return () if returned is None else (returned,) if isinstance(returned, Tensor) else tuple(returned)


def _to_returned(name: str, results: Results) -> Any:
    """An operator's results cannot be optional, so those that are not wanted are empty."""
    filled = [results[0].new_empty(0, dtype=torch.float32) if result is None else result for result in results]
    returns = SCHEMAS[name][1]
    return None if returns == "()" else filled[0] if returns == "Tensor" else filled if "[]" in returns else (*filled,)


def run(operation: Operation, call: Call, leader: Tensor | None = None) -> Results:
    name = _operator_name(operation, call)
    return _to_results(getattr(torch.ops.foveal, name).default(*schemas.to_arguments(name, operation.name, call)))


def _kernel(name: str, *arguments: Any) -> Any:
    call = schemas.to_call(name, arguments)
    results = _operation_of(name, call).execute(adapter, call)
    if call.get("patched"):
        patch_state.count_served()
    return _to_returned(name, results)


def _fake_kernel(name: str, *arguments: Any) -> Any:
    call = schemas.to_call(name, arguments)
    operation = _operation_of(name, call)
    # One meta tensor among real ones brings the call here, and it would get results that hold anything.
    (first, place, leader), *others = arrays_in(call, Tensor)
    for argument, index, tensor in others:
        may_be_apart = argument in ("block_mapping", "window", *NUMBERS, *NUMBERS_OR_ARRAYS) and not tensor.is_meta
        if tensor.is_meta != leader.is_meta and not may_be_apart:
            raise ValueError(
                f"{operation.name}: {operation.name_of(argument, index)} must be on {leader.device}, "
                f"like {operation.name_of(first, place)}, but is on {tensor.device}"
            )
    return _to_returned(name, operation.allocate(adapter, call))


def _below_autograd(name: str, keys: Any, arguments: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return getattr(torch.ops.foveal, name).default.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _execute_below_autograd(name: str, keys: Any, operation: Operation, call: Call) -> Results:
    with contextlib.ExitStack() as stack:
        if (
            torch._C._are_functorch_transforms_active()
        ):  # An autograd function turns these off for the outer levels too.
            stack.enter_context(torch.enable_grad())
            stack.enter_context(forward_ad._set_fwd_grad_enabled(True))
        return _to_results(_below_autograd(name, keys, schemas.to_arguments(name, operation.name, call)))


def _autograd_kernel(name: str, keys: Any, *arguments: Any) -> Any:
    """In place of torch.library.register_autograd, whose kernel fails under torch.func.grad and drops tangents."""
    records = torch.is_grad_enabled() and (WRITTEN_WITH_GRADIENT or torch._C._any_requires_grad(*arguments))
    if records or forward_ad._current_level >= 0:
        call = schemas.to_call(name, arguments)
        operation = _operation_of(name, call)
        if forward_ad._current_level >= 0:
            autograd.refuse_tangents(operation, call)
        if records:
            route = autograd.Route(partial(_execute_below_autograd, name, keys), run)
            return _to_returned(name, autograd.record(operation, call, route))
    return _below_autograd(name, keys, arguments)


def _autocast_kernel(name: str, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Any:
    """For a saved program. torch.library.register_autocast would cast the mask too, to a dtype fixed in advance."""
    dtype = adapter.autocast_dtype(q)
    tensors = (q, k, v) if dtype is None else [adapter.cast(x, dtype) for x in (q, k, v)]
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
        return getattr(torch.ops.foveal, name).default(*tensors, *others)


def _vmap_rule(name: str, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    call = schemas.to_call(name, arguments)
    results = vmap.run(_operation_of(name, call), call, schemas.to_call(name, in_dims), info.batch_size, run)
    return _to_returned(name, results), 0 if results else None


_AUTOCAST = "AutocastCPU", "AutocastCUDA", "AutocastMPS"
_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
for _key in _AUTOCAST:
    _AUTOCAST_KEYS = _AUTOCAST_KEYS.add(getattr(torch._C.DispatchKey, _key))


def _register(name: str) -> None:
    arguments, returns = SCHEMAS[name]
    _library.define(f"{name}({arguments}) -> {returns}", tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, partial(_kernel, name), "CompositeExplicitAutograd")
    _library.impl(name, partial(_autograd_kernel, name), "Autograd", with_keyset=True)
    torch.library.register_fake(f"foveal::{name}", partial(_fake_kernel, name), lib=_library)
    torch.library.register_vmap(f"foveal::{name}", partial(_vmap_rule, name), lib=_library)
    if name in ("attention", "attention_varlen"):
        seeds.guard_against_recomputation(
            name, [parameter.name for parameter in schemas.PARAMETERS[name]].index("seeds")
        )
        for key in _AUTOCAST:
            _library.impl(name, partial(_autocast_kernel, name), key)


for _name in SCHEMAS:
    _register(_name)
flops.register()
