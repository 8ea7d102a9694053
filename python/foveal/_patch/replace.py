"""Changes to torch's objects that can be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])


def replace_attribute(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def copy_of(function: Any) -> Callable[..., Any]:
    """It goes on doing what the function did, once `replace_code` has changed that."""
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    return copy


def replace_code(undo: ExitStack, function: Any, stub: Callable[..., Any]) -> None:
    """The function stays the same object, so this reaches whoever has imported or compiled it.

    The stub's code runs with the function's globals and defaults.
    """
    original = copy_of(function)
    replace_attribute(undo, function, "__wrapped__", original)  # for `inspect`
    replace_attribute(undo, function, "__prepare_scriptable__", lambda: original)  # for TorchScript
    undo.callback(setattr, function, "__code__", function.__code__)
    function.__code__ = stub.__code__


def never_compiled(function: _Function) -> _Function:
    """As `torch.compiler.disable` for a function that dynamo never inlines, but at no cost to a call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
