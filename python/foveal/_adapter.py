"""What foveal needs from an array library, and the choice of library for a call."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

# DLPack's codes for the dtypes that not every library can lend.
DLPACK_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}


class Adapter(Protocol):
    """A module that serves one kind of array. torch's adds `current_stream`, `workspace` and `empty_heads_first`."""

    @property
    def Array(self) -> type: ...  # noqa: N802

    def export(self, value: object, /) -> object:
        """Returns what the bindings can read through DLPack, or else a string: what the value should have been.

        An MPS tensor is described by a dict. A tuple holds the elements as unsigned integers, and their DLPack code.
        """

    def empty(self, like: Any, shape: Sequence[int], /) -> Any:
        """A contiguous array with the dtype and device of `like`."""

    def empty_output(self, q: Any, v: object, /) -> Any:
        """A contiguous array like q, with the last axis of v, which may yet prove to be no array."""

    def empty_float32(self, like: Any, shape: Sequence[int], /) -> Any: ...

    def empty_on_host(self, shape: Sequence[int], /) -> Any:
        """It is float32."""

    def move_beside(self, array: Any, like: Any, /) -> Any:
        """The array, on the device of `like`."""

    def claim_out(self, operation: str, out: Any, name: str = "out", /) -> None:
        """Raises unless the caller's `out` may be written in place."""

    def wants_determinism(self) -> bool:
        """Whether the library is in a mode that asks for it."""

    def draw_seed(self, like: Any, /) -> Any:
        """A seed for dropout, from the library's generator for the device of `like`."""

    def autocast(self, tensors: tuple[Any, Any, Any], /) -> tuple[Any, Any, Any]:
        """q, k and v in the dtype that the library wants matrix products to run in."""

    def needs_gradient(self, *values: object) -> bool:
        """Whether the library is tracking gradients, and any of the values is an array that requires one."""


_ADAPTERS: dict[type, Adapter] = {}


def adapter_for(operation: str, name: str, value: object) -> Adapter:
    adapter = _ADAPTERS.get(type(value))
    if adapter is None:
        adapter = _ADAPTERS[type(value)] = _import_adapter(operation, name, value)
    return adapter


def _import_adapter(operation: str, name: str, value: object) -> Adapter:
    # A library that has not been imported cannot have made the value, so neither is imported here.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        import foveal._torch

        return foveal._torch
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray):
        import foveal._numpy

        return foveal._numpy
    raise ValueError(f"{operation}: {name} must be a torch tensor or a NumPy array, but is {type(value).__name__}")


def is_traced(value: object) -> bool:
    """Whether torch is recording this call, and so must see an operator. That costs too much to do every time."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and isinstance(value, torch.Tensor)
        and (torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing())
    )
