"""What all of the plug-in's back ends tell vLLM about themselves. A hook that is left out says no."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from foveal._vllm import NAME
from foveal._vllm.formats import is_integer, with_row_bytes


class FovealSupport(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    # vLLM's MLA layer takes every fp8 cache for e4m3.
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # Any size works, but vLLM picks among these for itself, and small pages are slow.

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return with_row_bytes(spec)

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability | None) -> bool:
        return capability is None or capability >= DeviceCapability(8, 0)  # A CPU has none.

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any, **named: Any
    ) -> str | None:
        if kv_cache_dtype in ("float16", "bfloat16") and dtype != getattr(torch, kv_cache_dtype):
            return f"an unquantised cache is in the model's dtype, {dtype}, but kv_cache_dtype is {kv_cache_dtype}"
        return None


def check_integer_caches(vllm_config: Any) -> None:
    """Refuses layers that would give foveal's rows to vLLM's own kernels. All the layers must have been built."""
    for name, layer in vllm_config.compilation_config.static_forward_context.items():
        if not is_integer(cache := getattr(layer, "kv_cache_dtype", None)):
            continue
        backend = layer.get_attn_backend()
        if backend.get_name() != NAME:
            reason = f"has a back end of its own, {backend.get_name()}"
        elif backend.is_mla() and type(layer) is not MLAAttention:
            reason = f"is a {type(layer).__name__}, which writes its cache itself"
        elif vllm_config.kernel_config.monokernel:
            reason = "may be decoded by the kernels of --monokernel"
        else:
            continue
        raise ValueError(f"--kv-cache-dtype {cache} cannot serve this model: {name} {reason}")
