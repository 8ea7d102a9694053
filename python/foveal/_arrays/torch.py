"""The adapter for torch tensors."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from foveal import _core
from foveal._arrays import mps

Array = Tensor
IS_TORCH = True
DTYPES = torch.float32, torch.float16, torch.bfloat16
# The types whose operations torch runs itself. Any other may wrap tensors, stand for them, or want to see the call.
PLAIN_TYPES: list[type] = [Tensor, torch.nn.Parameter]
# In bytes. A call's small scratch buffers share an allocation, unless torch is set up for a memory checker.
LEAST_WORKSPACE = 0 if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1" else 16384

# The public way builds a Stream object, which takes longer than a small kernel runs.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
# OpenMP keeps a count for each thread, which torch sets only when it is asked.
share_thread_count = torch.get_num_threads
empty_like = torch.empty_like
wants_determinism = torch.are_deterministic_algorithms_enabled


def not_dense(value: object) -> str | None:
    """What the value should have been, unless it is a tensor with sizes and strides."""
    if not isinstance(value, Tensor):
        return f"a torch tensor like the first argument, but is {type(value).__name__}"
    if value.is_nested or value.layout != torch.strided:
        return "a dense tensor in memory, but is " + ("nested" if value.is_nested else str(value.layout))
    return None


def unreadable(value: Any) -> str | None:
    """The same, or if it is a plain tensor whose memory is gone, on which torch's own operations would crash."""
    if type(value) is Tensor and not is_compiling() and _core.is_readable(value):
        return None
    fault = not_dense(value)
    if fault is not None or type(value) not in PLAIN_TYPES or is_compiling() or value._is_zerotensor():
        return fault
    return None if value.is_meta or torch._is_functional_tensor(value) else _core.missing_memory(value)


def export(value: Any) -> object:
    if (fault := not_dense(value)) is not None:
        return fault
    if value._is_zerotensor():  # Autograd makes these, which need no memory.
        value = value.new_zeros(value.shape)
    elif not value.is_meta and (fault := _core.missing_memory(value)) is not None:
        return fault
    if value.is_neg():  # DLPack would lose the pending negation.
        value = value.resolve_neg()
    if value.is_mps:
        return mps.describe(value)
    return value if value.is_cuda or value.is_cpu else f"on the CPU, a CUDA device or MPS, but is on {value.device}"


def empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty(*shape) if shape else like.new_empty(())  # torch parses a tuple more slowly.


def empty_output(q: Tensor, v: object) -> Tensor:
    if type(q) is Tensor and _core.is_output_like(q, v, False):
        return torch.empty_like(q)  # torch then has no sizes to parse.
    return empty(q, (*q.shape[:-1], *getattr(v, "shape", ())[-1:]))


def empty_transposed_output(q: Tensor, v: Tensor) -> Tensor:
    """It is no view, which autograd would mind."""
    if type(q) is Tensor and _core.is_output_like(q, v, True):
        return torch.empty_like(q)
    (batch, first, second, _), dim = q.shape, v.shape[3]
    return q.new_empty_strided((batch, first, second, dim), (first * second * dim, dim, first * dim, 1))


def empty_float32(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty(*shape, dtype=torch.float32) if shape else like.new_empty((), dtype=torch.float32)


def empty_gradient(tensor: Tensor, float32: bool = False) -> Tensor:
    return torch.empty_like(tensor, dtype=torch.float32) if float32 else torch.empty_like(tensor)


def workspace(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def empty_on_host(shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def move_beside(array: Tensor, like: Tensor) -> Tensor:
    return array.to(like.device)


def check_writable(operation: str, name: str, tensor: Tensor) -> None:
    if tensor.is_neg() or tensor._is_zerotensor():
        kind = "negated view; call resolve_neg()" if tensor.is_neg() else "made zero tensor; call clone()"
        raise ValueError(f"{operation}: {name} must not be a lazily {kind} on it")


def claim(operation: str, name: str, tensor: Tensor) -> None:
    check_writable(operation, name, tensor)
    torch.autograd.graph.increment_version(tensor)


def hold_until_copied(src: Tensor, dst: Tensor) -> None:
    """torch reuses freed pinned memory at once, unless a copy of its own is queued on it. So one element is copied."""
    host, cache = (dst, src) if src.is_cuda else (src, dst)
    if cache.is_cuda and host.is_cpu and host.numel() and host.is_pinned():
        host.new_empty((), device=cache.device).copy_(host.detach()[(0,) * host.ndim], non_blocking=True)


def draw_seed(like: Tensor) -> Tensor:
    """The seed stays on the device: nothing waits for it, and a CUDA graph draws it anew on each replay."""
    end = 2**31 - 1 if like.is_mps else 2**63 - 1  # MPS draws its integers as int32.
    return torch.randint(end, (), dtype=torch.int64, device=like.device)


def requires_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    if not (torch._C._is_any_autocast_enabled() or like.is_mps):  # The quickest check, but torch 2.11 leaves MPS out.
        return None
    device = like.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if unreadable(value) is None and value.dtype in DTYPES else value
