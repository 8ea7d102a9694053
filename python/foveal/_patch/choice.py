"""Whether a call that a hook has caught runs on foveal or on torch. Dynamo traces this module."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._C import _len_torch_dispatch_stack as _dispatch_modes
from torch._C._functorch import TransformType, get_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import assume_constant_result, is_dynamo_compiling

from foveal._arrays.torch import DTYPES
from foveal._operations.operation import Call
from foveal._torch import operators, patch_state  # noqa: F401  (The operators cannot be registered while tracing.)

# How the message begins when foveal turns down a call's arguments. Any other error is a fault, and is raised.
_REFUSALS = "attention: ", "attention_varlen: ", "scaled_dot_product_attention: ", "flex_attention: "
_DEFERRED = " earlier call"  # in the message of a fault that an earlier kernel found on a GPU


@torch.library.custom_op("foveal::count_skipped", mutates_args=())
def _count_skipped(like: Tensor, reason: str) -> Tensor:
    """Gives 1. A graph multiplies torch's result by that, or the compiler would drop the count."""
    patch_state.count_skipped(reason)
    return like.new_ones(())


@_count_skipped.register_fake
def _one(like: Tensor, reason: str) -> Tensor:
    return like.new_empty(())


def _is_for_torch_compile() -> bool:
    """Of a trace. Any other may run without foveal, and inductor's own rewriting is not the program's call."""
    frame, modules = inspect.currentframe(), set()
    while frame is not None:
        modules.add(frame.f_globals.get("__name__"))
        frame = frame.f_back
    in_compile = "torch._dynamo.convert_frame" in modules and not torch.compiler.is_exporting()
    return in_compile and "torch._inductor.pattern_matcher" not in modules


# What dynamo takes for constants here is guarded by compiled.py, or by dynamo itself.
@assume_constant_result  # type: ignore[untyped-decorator]
def _traced_precision() -> str | None:
    return patch_state.precision() if _is_for_torch_compile() else None


@assume_constant_result  # type: ignore[untyped-decorator]
def _why_not_transforms() -> str | None:
    kinds = [transform.key() for transform in get_interpreter_stack() or ()]
    if TransformType.Jvp in kinds or forward_ad._current_level >= 0:
        return "foveal has no forward mode"
    return "foveal has no second derivative" if kinds.count(TransformType.Grad) > 1 else None


@cache
def _is_supported_gpu(index: int) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(index) >= (8, 0)


@assume_constant_result  # type: ignore[untyped-decorator]
def _why_not_device(device: torch.device) -> str | None:
    if device.type == "cuda":
        return None if _is_supported_gpu(device.index) else "the GPU is not NVIDIA's sm_80 or later"
    return None if device.type in ("cpu", "mps") else f"the device is {device.type}"


def _has_own_kernels(kind: type) -> bool:
    """Such as a DTensor, whose attention may be split over devices in a way that only torch's operators are told."""
    if kind is Tensor or kind is FakeTensor or kind is FunctionalTensor:
        return False
    return getattr(kind, "__torch_dispatch__", None) is not Tensor.__torch_dispatch__


def why_not(query: Any, key: Any, value: Any, mask: Any = None) -> str | None:
    """What the operation does not refuse for itself, or in a compiled graph would refuse only when that runs."""
    if not (type(query) is type(key) is type(value) is Tensor and (mask is None or type(mask) is Tensor)):
        for tensor in (query, key, value) if mask is None else (query, key, value, mask):
            if _has_own_kernels(type(tensor)):
                return f"an argument is a {type(tensor).__name__}"
    dtype, device = query.dtype, query.device
    if dtype not in DTYPES:
        return f"the dtype is {dtype}"
    if key.dtype != dtype or value.dtype != dtype:
        return "query, key and value differ in dtype"
    if key.device != device or value.device != device or (mask is not None and mask.device != device):
        return "the tensors are on different devices"
    if mask is not None and mask.dtype not in (torch.bool, dtype, torch.float32):
        return f"the mask's dtype is {mask.dtype}"
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return _why_not_transforms() or _why_not_device(device)  # type: ignore[no-any-return]
    return None if query.is_cpu else _why_not_device(device)


def _skip(on_torch: Callable[[], Any], reason: str, traced: bool) -> Any:
    """A call that torch refuses too raises torch's error, and is not counted."""
    if is_dynamo_compiling():
        result = on_torch()
    else:
        with patch_state.in_this_thread(()):  # torch's way may lead to another hook.
            result = on_torch()
    if not traced:
        patch_state.count_skipped(reason)
        return result
    out = result[0] if isinstance(result, tuple) else result
    out = out * torch.ops.foveal.count_skipped(torch.empty(0, dtype=out.dtype, device=out.device), reason)
    return (out, *result[1:]) if isinstance(result, tuple) else out


def serve(query: Any, reason: str | None, on_foveal: Callable[[Call], Any], on_torch: Callable[[], Any]) -> Any:
    """Calls `on_foveal` with the patch's options for the operation, unless there is a reason not to or it refuses."""
    traced = is_dynamo_compiling() or ((type(query) is not Tensor or _dispatch_modes() > 0) and is_fake(query))
    precision = _traced_precision() if traced else patch_state.precision()
    if precision is None or (reason is not None and getattr(query, "is_meta", False)):
        return on_torch()
    if reason is None:
        # Dynamo fails to guard the result of `assume_constant_result`, but has no need to guard a new string.
        options = {"precision": f"{precision}", "patched": True} if traced else {"precision": precision}
        try:
            result = on_foveal(options)
        except ValueError as error:
            if not str(error).startswith(_REFUSALS) or _DEFERRED in str(error):
                raise
            reason = str(error).partition(": ")[2].partition(", but ")[0]
        else:
            if not traced:
                patch_state.count_served()
            return result
    return _skip(on_torch, reason, traced)
