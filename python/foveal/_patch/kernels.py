"""Kernels in torch's dispatcher, which see SDPA and the fused path of nn.MultiheadAttention whoever calls them."""

import math
import warnings
from collections import deque
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _get_cudnn_sdp_enabled, _get_flash_sdp_enabled, _get_mem_efficient_sdp_enabled

from foveal._dropins import sdpa
from foveal._operations.operation import Call
from foveal._patch import multi_head
from foveal._patch.choice import serve, why_not
from foveal._patch.replace import never_compiled

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_MULTI_HEAD = torch.ops.aten._native_multi_head_attention.default
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
# torch's SDPA is a composite, which runs at the first of these keys that a call has. BackendSelect is for calls without
# autograd. A kernel for the CPU or CUDA would do too, but tracers would then no longer look inside the operator.
_SDPA_KEYS = (
    "FuncTorchVmapMode",
    *(f"Autograd{x}" for x in ("CPU", "CUDA", "MPS", "XPU", "NestedTensor")),
    "BackendSelect",
)
# Another thread may be inside a kernel, waiting for the GIL, when that is removed. So the latest stay alive.
_recent: deque[Any] = deque(maxlen=1024)


def why_not_sdpa(dropout_p: float, scale: float | None) -> str | None:
    if not (_get_flash_sdp_enabled() or _get_mem_efficient_sdp_enabled() or _get_cudnn_sdp_enabled()):
        return "sdpa_kernel allows no fused kernel"
    if not 0 <= dropout_p <= 1:
        return "dropout_p is not from 0 to 1"
    return None if scale is None or math.isfinite(scale) else "the scale is not finite"


def _torch_sdpa(query: Tensor, *arguments: Any, **options: Any) -> Any:
    key = getattr(DispatchKey, torch._C._dispatch_key_for_device(query.device.type), _COMPOSITE)
    has_own = torch._C._dispatch_has_kernel_for_dispatch_key(_SDPA.name(), key)  # as some accelerators' plug-ins do
    return _SDPA._op_dk(key if has_own else _COMPOSITE, query, *arguments, **options)


@never_compiled
def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    def on_foveal(call: Call) -> Tensor:
        call["causal"], call["align"], call["scale"], call["dropout_p"] = is_causal, "top_left", scale, dropout_p
        return sdpa.attend(query, key, value, attn_mask, enable_gqa, call)

    def on_torch() -> Any:
        return _torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    return serve(query, why_not(query, key, value, attn_mask) or why_not_sdpa(dropout_p, scale), on_foveal, on_torch)


@never_compiled
def _multi_head(keys: Any, *arguments: Any) -> Any:
    def on_torch() -> Any:
        return _MULTI_HEAD.redispatch(
            keys & torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect), *arguments
        )

    call = multi_head.Arguments(*arguments)
    if call.query.is_meta:  # A compiled graph keeps the operator whole, and comes here again when it runs.
        return on_torch()
    return serve(call.query, call.why_not(), call.run, on_torch)


def install(undo: ExitStack) -> None:
    for operator in _SDPA, _MULTI_HEAD:  # Tracers dispatch in Python, and remember where that led.
        operator._dispatch_cache.clear()
        undo.callback(operator._dispatch_cache.clear)
    library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")  # vmap's
        for key in _SDPA_KEYS:
            library.impl(_SDPA, _sdpa, key)
            _recent.append(torch.library.get_kernel(_SDPA, key))
    library.impl(_MULTI_HEAD, _multi_head, "BackendSelect", with_keyset=True)
    _recent.append(torch.library.get_kernel(_MULTI_HEAD, "BackendSelect"))
    if _COMPOSITE not in _SDPA.py_kernels:  # Without autograd, a dispatch mode gets the call first, and decomposes it.
        _SDPA.py_impl(_COMPOSITE)(_sdpa)
        undo.callback(_SDPA.py_kernels.pop, _COMPOSITE, None)
