"""What foveal needs from an array library."""

from collections.abc import Sequence
from typing import Any, Protocol

# DLPack's codes for the dtypes that not every library can lend.
DLPACK_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}


class Adapter(Protocol):
    """A module that serves one kind of array.

    torch's adds `current_stream`, `share_thread_count`, `workspace` and `LEAST_WORKSPACE`.
    """

    @property
    def Array(self) -> type[Any]: ...  # noqa: N802

    @property
    def IS_TORCH(self) -> bool:  # noqa: N802
        """Whether the bindings may ask the arrays about their storage, and read ordinary ones without `export`."""

    def export(self, value: object, /) -> object:
        """Returns what the bindings can read through DLPack, or else a string: what the value should have been.

        A dict describes a tensor with no address. A tuple has elements as unsigned integers, and their DLPack code.
        """

    def empty(self, like: Any, shape: Sequence[int], /) -> Any:
        """A contiguous array with the dtype and device of `like`."""

    def empty_output(self, q: Any, v: object, /) -> Any:
        """A contiguous array like q, with the last axis of v, which may yet prove to be no array."""

    def empty_transposed_output(self, q: Any, v: Any, /) -> Any:
        """The same for four axes, of which the middle two lie in memory in the other order."""

    def empty_float32(self, like: Any, shape: Sequence[int], /) -> Any: ...

    def empty_gradient(self, array: Any, /, float32: bool = False) -> Any:
        """Dense, with its axes in the array's order. In any other layout autograd would copy it."""

    def empty_on_host(self, shape: Sequence[int], /) -> Any:
        """It is float32."""

    def move_beside(self, array: Any, like: Any, /) -> Any:
        """The array, on the device of `like`."""

    def claim(self, operation: str, name: str, array: Any, /) -> None:
        """Raises unless the caller's array may be written in place."""

    def hold_until_copied(self, src: Any, dst: Any, /) -> None:
        """Keeps host memory from being reused while a copy between the two is still queued."""

    def wants_determinism(self) -> bool:
        """Whether the library is in a mode that asks for it."""

    def draw_seed(self, like: Any, /) -> Any:
        """A seed for dropout, from the library's generator for the device of `like`."""

    def autocast_dtype(self, like: Any, /) -> Any:
        """The dtype that the library wants matrix products on that array's device to run in, or None."""

    def cast(self, value: Any, dtype: Any, /) -> Any:
        """Leaves a value that foveal would refuse as it is, for the core to name."""
