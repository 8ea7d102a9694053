"""The adapter for torch tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from foveal import _mps
from foveal._adapter import DLPACK_CODES
from foveal._shapes import out_shape

Array = torch.Tensor

_HAS_EXCHANGE_API = type(getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)).__name__ == "PyCapsule"
DTYPES = torch.float32, torch.float16, torch.bfloat16

# The public way builds a Stream object, which takes longer than a small kernel runs.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def export(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return f"a torch tensor like the first argument, but is {type(value).__name__}"
    if value.is_neg():  # DLPack would lose the pending negation.
        value = value.resolve_neg()
    if not value.is_cuda:
        if value.is_mps:
            return _mps.describe(value)
        if not value.is_cpu:
            return f"on the CPU, a CUDA device or MPS, but is on {value.device}"
        torch.get_num_threads()  # OpenMP keeps a count for each thread, which torch sets only when it is asked.
    if _HAS_EXCHANGE_API:
        return value
    if value.itemsize == 1 and (code := DLPACK_CODES.get(str(value.dtype).removeprefix("torch."))):
        return to_dlpack(value.detach().view(torch.uint8)), code
    return to_dlpack(value.detach())


def empty(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return like.new_empty(*shape) if shape else like.new_empty(())  # torch parses a tuple more slowly.


def empty_output(q: torch.Tensor, v: object) -> torch.Tensor:
    rows, values = q.shape, getattr(v, "shape", ())
    if rows and values and rows[-1] == values[-1] and q.is_contiguous():
        return torch.empty_like(q)  # torch then has no sizes to parse.
    return empty(q, out_shape(tuple(rows), tuple(values)))


def empty_heads_first(q: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """[batch, seq, heads, dim], laid out with the heads before the tokens. It is no view, which autograd would mind."""
    (batch, seq, heads, _), dim = q.shape, v.shape[3]
    return q.new_empty_strided((batch, seq, heads, dim), (heads * seq * dim, dim, seq * dim, 1))


def empty_float32(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def workspace(like: torch.Tensor, size: int) -> torch.Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def empty_on_host(shape: Sequence[int]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def move_beside(array: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return array.to(like.device)


def wants_determinism() -> bool:
    return torch.are_deterministic_algorithms_enabled()


def claim_out(operation: str, out: torch.Tensor, name: str = "out") -> None:
    if out.is_neg():
        raise ValueError(f"{operation}: {name} must not be a lazily negated view; call resolve_neg() on it")
    if not out.is_inference():
        torch.autograd.graph.increment_version(out)


def draw_seed(like: torch.Tensor) -> torch.Tensor:
    """The seed stays on the device: nothing waits for it, and a CUDA graph draws it anew on each replay."""
    end = 2**31 - 1 if like.is_mps else 2**63 - 1  # MPS draws its integers as int32.
    return torch.randint(end, (), dtype=torch.int64, device=like.device)


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """None unless autocast is on for the tensor's device."""
    if not (torch._C._is_any_autocast_enabled() or tensor.is_mps):  # The quickest check, but torch 2.11 leaves MPS out.
        return None
    device = "cuda" if tensor.is_cuda else "mps" if tensor.is_mps else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(tensors: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    dtype = autocast_dtype(tensors[0])
    if dtype is None:
        return tensors
    q, k, v = (x.to(dtype) if isinstance(x, torch.Tensor) and x.dtype in DTYPES else x for x in tensors)
    return q, k, v


def needs_gradient(*values: object) -> bool:
    if torch.is_grad_enabled():
        for value in values:  # `any` over a generator is slower.
            if value is not None and getattr(value, "requires_grad", False):
                return True
    # A forward-mode tangent counts too, so that autograd refuses it and it is not lost.
    return forward_ad._current_level >= 0 and any(
        isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values
    )
