"""Skips the trace of torch functions whose result is sure to be that of an earlier trace.

That is sure of a plain function that changes nothing, and that can reach only numbers, tensors, traceable operations
and other such functions, provided that it does nothing with a tensor but read elements at traced indices. Each call
still collects all that its functions can reach, and compares it. Any other function is traced every time.
"""

import dis
import functools
import math
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foveal import _core
from foveal._api.functions.symbol import Symbol, tape_in
from foveal._operations.operation import Call

_MOST_ENTRIES = 256
_MODULES = torch, math, torch.nn.functional
_BUILTINS = {"abs", "bool", "enumerate", "float", "int", "len", "list", "max", "min", "range", "sum", "tuple", "zip"}
_DTYPES = [name for name, value in vars(torch).items() if isinstance(value, torch.dtype)]
# The methods of a symbol are also the names of the functions that can be traced.
_ATTRIBUTES = {
    name for name in (*dir(Symbol), *dir(math), *_DTYPES, "nn", "functional", "append") if not name.startswith("_")
} - {"tape", "call"}
_WRITES = "STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR", "DELETE_DEREF", "IMPORT_NAME"

# By all that a call's functions can reach: their trace, with places among those tensors for its own; or one of these.
_MET_ONCE, _UNSURE = object(), object()
_entries: dict[tuple[Any, ...], Any] = {}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.lru_cache(_MOST_ENTRIES)
def _globals_read(code: CodeType) -> tuple[str, ...] | None:
    """None if the code may change something outside itself, or reach something through an unknown attribute."""
    read: dict[str, None] = {}  # an ordered set
    for step in _instructions(code):
        if step.opname in _WRITES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            return None
        if step.opname == "LOAD_GLOBAL":
            read[step.argval] = None
        elif step.opcode in dis.hasname and step.argval not in _ATTRIBUTES:
            return None
    return tuple(read)


def _is_operation(value: Any) -> bool:
    """Or a module of them."""
    if type(value) is ModuleType:
        return value in _MODULES
    is_builtin = type(value) is BuiltinFunctionType and value.__name__ in _ATTRIBUTES
    return is_builtin and any(getattr(module, value.__name__, None) is value for module in _MODULES)


class _Rules(NamedTuple):
    """What functions may reach beside None, numbers and tuples. bindings/reach.cpp walks by these."""

    tensor_types: tuple[type, ...] = Tensor, torch.nn.Parameter
    plain_types: tuple[type, ...] = bool, str, torch.dtype, torch.device
    function_type: type = FunctionType
    globals_read: Callable[[CodeType], tuple[str, ...] | None] = _globals_read
    builtins: set[str] = _BUILTINS
    is_operation: Callable[[Any], bool] = _is_operation


_RULES = _Rules()


def _place_of(tensor: Tensor, tensors: list[Tensor]) -> int | None:
    for place, known in enumerate(tensors):
        if known is tensor:
            return place
    return None


def _has_tensor(value: Any) -> bool:
    return any(map(_has_tensor, value)) if isinstance(value, (tuple, list)) else isinstance(value, Tensor)


class _Watch(TorchFunctionMode):
    """Tells whether all that torch was asked to do was on symbols alone, or read one element at a symbol."""

    is_sure = True

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        given = [*arguments, *(options or {}).values()]
        result = function(*arguments, **(options or {}))
        reads = getattr(function, "__name__", "") == "__getitem__" and type(result) is Symbol
        if tape_in(given) is None or _has_tensor(given[1:] if reads else given):
            self.is_sure = False
        return result


def _watched(trace: Callable[[], Call], tensors: list[Tensor]) -> tuple[Call, Any]:
    """A trace, and its entry."""
    with _Watch() as watch:
        watch.is_sure = torch._C._is_torch_function_mode_enabled()
        call = trace()
    places = [_place_of(tensor, tensors) for tensor in call["captured"]]
    return call, (call | {"captured": places} if watch.is_sure and None not in places else _UNSURE)


def trace_unless_repeated(trace: Callable[[], Call], score_mod: Any, mask_mod: Any, device: Any) -> Call:
    """`trace` runs the two functions, for a call on that device."""
    if (collected := _core.collect_reach((score_mod, mask_mod, device), _RULES)) is None:
        return trace()
    key, tensors = collected
    entry = _entries.get(key)
    if type(entry) is dict:
        return entry | {"captured": [tensors[place] for place in entry["captured"]]}
    # Watching is slow, so it is not done for functions whose numbers change with each call.
    call, entry = _watched(trace, tensors) if entry is _MET_ONCE else (trace(), entry or _MET_ONCE)
    if len(_entries) >= _MOST_ENTRIES:
        _entries.clear()
    _entries[key] = entry
    return call
