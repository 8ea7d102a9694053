"""Records calls in torch's autograd. Eager calls and the operators both come here."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from foveal._operations.operation import Call, Operation, Results, Run, arrays_in, with_arrays
from foveal._torch import written

_Places = Sequence[tuple[str, int | None, Tensor]]


def refuse_gradient(operation: str) -> NoReturn:
    raise NotImplementedError(f"{operation} has no gradient, but one is wanted of it; call it under torch.no_grad()")


def refuse_second_derivative(operation: str) -> NoReturn:
    raise NotImplementedError(f"{operation}: foveal has no second derivative, but its gradients were differentiated")


def refuse_tangents(operation: Operation, call: Call) -> None:
    for argument, index, tensor in arrays_in(call, Tensor):
        if forward_ad.unpack_dual(tensor).tangent is not None:
            name = operation.name_of(argument, index)
            raise NotImplementedError(f"{operation.name}: foveal has no forward mode, but {name} has a tangent")


def check_precision(operation: str, precision: object, name: str) -> None:
    """For a call whose argument of that name requires a gradient."""
    if isinstance(precision, str) and precision == "8bit":
        raise ValueError(
            f'{operation}: precision="8bit" is for inference, but {name} requires a gradient; '
            "leave it out or call under torch.no_grad()"
        )


def check_differentiable(operation: Operation, call: Call, wanted: Sequence[str]) -> None:
    """`wanted` names the arguments that require a gradient."""
    if operation.takes_out and call.get("out") is not None:
        raise ValueError(
            f"{operation.name}: out= is for inference, but an argument requires a gradient; "
            "leave it out or call under torch.no_grad()"
        )
    for name in wanted:
        check_precision(operation.name, call.get("precision"), name)
        if operation.gradient is not None and name not in operation.gradient.inputs:
            *others, last = (x.replace("captured", "what score_mod captures") for x in operation.gradient.inputs)
            raise ValueError(
                f"{operation.name}: {name} requires a gradient, but only {', '.join(others)} and {last} get one; "
                "detach it"
            )


class Route(NamedTuple):
    """How a recorded call runs: directly, or as an operator."""

    execute: Callable[[Operation, Call], Results]
    run_backward: Run
    # The call, once it has run, in a form that the caller cannot change before the backward pass.
    settle: Callable[[Call], Call] = dict


class _Step(NamedTuple):
    operation: Operation
    call: Call
    places: _Places  # of the tensors that require a gradient
    route: Route


def remember(ctx: Any, call: Call) -> None:
    """Every tensor goes through save_for_backward, so that version checks and checkpointing see it."""
    places = arrays_in(call, Tensor)
    ctx.constants, ctx.saved_places = with_arrays(call, places, [None] * len(places)), [place[:2] for place in places]
    ctx.save_for_backward(*[place[2] for place in places])


def recall(ctx: Any) -> Call:
    return with_arrays(ctx.constants, ctx.saved_places, ctx.saved_tensors)


def _forward(ctx: Any, step: _Step, *tensors: Tensor) -> Results:
    operation, call, places, (execute, ctx.run_backward, settle) = step
    ctx.operation, ctx.places, ctx.count = operation, [place[:2] for place in places], len(tensors)
    gradient = operation.gradient
    if gradient is None:
        return execute(operation, call)
    results = execute(operation, call | {"save": True} if gradient.saves else call)
    if gradient.saves:
        ctx.mark_non_differentiable(results[-1])
    remember(ctx, gradient.remember(settle(call), results))
    ctx.set_materialize_grads(gradient.needs_zeros)
    return results


def _backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    operation: Operation = ctx.operation
    if operation.backward_of is not None:
        refuse_second_derivative(operation.backward_of)
    if operation.gradient is None:
        refuse_gradient(operation.name)
    wanted: dict[str, list[int | None]] = {}
    for name, index in ctx.places:
        wanted.setdefault(name, []).append(index)
    by_name = operation.gradient.compute(ctx.run_backward, recall(ctx), upstream, wanted)
    gradients = [by_name[name] if index is None else by_name[name][index] for name, index in ctx.places]
    return None, *gradients, *[None] * (ctx.count - len(gradients))


def _forward_of_write(ctx: Any, operation: str, *sources: Tensor) -> Tensor:
    ctx.operation = operation
    return sources[0].new_empty(0)


def _forward_of_cache(ctx: Any, cache: Tensor, operation: str, anchor: Tensor) -> Tensor:
    ctx.operation = operation
    ctx.mark_dirty(cache)
    return cache


def _backward_of_write(ctx: Any, gradient: Tensor) -> NoReturn:
    refuse_gradient(ctx.operation)


def _function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an autograd function that also works inside an operator under torch.func."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    ordinary: Any = type(name, (torch.autograd.Function,), methods)
    # A transform calls an operator's autograd kernel once for each level, and this kind records on that one alone.
    one_level: Any = type(name, (_SingleLevelFunction,), methods)

    def apply(*arguments: Any) -> Any:
        if not torch._C._are_functorch_transforms_active():
            return ordinary.apply(*arguments)
        with enable_single_level_autograd_function():
            return one_level.apply(*arguments)

    return apply


_apply = _function("Foveal", _forward, _backward)
_apply_write = _function("FovealCacheWrite", _forward_of_write, _backward_of_write)
_apply_to_cache = _function("FovealCacheWrite", _forward_of_cache, _backward_of_write)


def _mark(operation: str, cache: Tensor) -> None:
    """Gives a written cache's owner a grad_fn that raises, so that torch's operations see it through any view."""
    owner = written.owner_of(cache)
    if type(owner.grad_fn).__name__ != "FovealCacheWriteBackward":
        _apply_to_cache(owner, operation, torch.empty(0, device="cpu", requires_grad=True))
    written.follow_base(cache)


def _dead_end(write: written.Write) -> Tensor:
    """A tensor that stands for a written cache in the graph, and raises when a backward pass reaches it."""
    sources = [tensor for source in write.sources if (tensor := source()) is not None]
    result: Tensor = _apply_write(write.operation, torch.empty(0, device="cpu", requires_grad=True), *sources)
    return result


def record(operation: Operation, call: Call, route: Route) -> Results:
    """Runs a call with gradients enabled, and ties its results to what they depend on."""
    tensors = arrays_in(call, Tensor)
    places = [place for place in tensors if place[2].requires_grad]
    inputs = [tensor for _, _, tensor in places]
    earlier = None
    if written.WRITTEN_WITH_GRADIENT:
        earlier = written.find(tensor for name, _, tensor in tensors if name not in operation.writes and name != "out")
        for tensor in inputs:
            if written.find([tensor]):  # It may be one layer's part of a pool that another layer has written to.
                written.follow_base(tensor)
    if not places and earlier is None:
        return route.execute(operation, call)
    check_differentiable(operation, call, [name for name, _, _ in places])
    if operation.writes and torch._C._are_functorch_transforms_active():
        refuse_gradient(operation.name)
    marked = [
        cache
        for name, _, cache in tensors
        if name in operation.writes and written.needs_mark(operation.name, name, cache)
    ]
    ends = [] if earlier is None else [_dead_end(earlier)]
    results: Results = _apply(_Step(operation, call, places, route), *inputs, *ends)
    if operation.writes:
        written.note(operation.name, (tensor for name, _, tensor in tensors if name in operation.writes), inputs)
    for cache in marked:
        _mark(operation.name, cache)
    return results
