"""Puts the hooks into torch while anything needs them, and takes them out again.

With no patch on, each hook hands its calls to torch. A checkpoint's recomputation may need them after its patch.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from torch._dynamo.convert_frame import compile_lock
from torch.utils import checkpoint

from foveal._patch import compiled, kernels, redirects, shortcut
from foveal._patch.replace import replace_attribute
from foveal._torch import patch_state

LOCK = compile_lock  # The hooks must not change under a compilation in another thread.
_holders = 0
_undo = contextlib.ExitStack()


def hold() -> None:
    global _holders, _undo
    with LOCK:
        if _holders == 0:
            with contextlib.ExitStack() as undo:
                for install in (
                    compiled.install,
                    kernels.install,
                    shortcut.install,
                    redirects.install,
                    _install_in_checkpoints,
                ):
                    install(undo)
                _undo = undo.pop_all()
        _holders += 1


def release() -> None:
    global _holders
    with LOCK:
        _holders -= 1
        if _holders == 0:
            _undo.close()


class _Recomputation:
    """Runs under the patches of the forward pass. The other kernel would save other tensors, and drop other weights."""

    def __init__(self, function: Callable[..., Any], patches: patch_state.Patches) -> None:
        self.function, self.patches = function, patches

    def __call__(self, *arguments: Any) -> Any:
        hold()
        try:
            with patch_state.in_this_thread(self.patches):
                return self.function(*arguments)
        finally:
            release()


def _as_recomputation(name: str) -> property:
    """For the attribute in which a checkpoint keeps its function. What is stored outlasts the property."""

    def store(owner: Any, function: Callable[..., Any]) -> None:
        vars(owner)[name] = _Recomputation(function, patch_state.active())

    def load(owner: Any) -> _Recomputation:
        function = vars(owner)[name]
        return function if isinstance(function, _Recomputation) else _Recomputation(function, ())

    return property(load, store)


def _install_in_checkpoints(undo: contextlib.ExitStack) -> None:
    reentrant = checkpoint.CheckpointFunction._backward_cls
    for owner, name in (checkpoint._CheckpointFrame, "recompute_fn"), (reentrant, "run_function"):
        replace_attribute(undo, owner, name, _as_recomputation(name))
