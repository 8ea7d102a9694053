"""The formats of a cache: vLLM's names for them, the size of their rows, and foveal's options for them."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config.cache import get_kv_cache_dtype_handler, is_known_kv_cache_dtype, register_kv_cache_dtype
from vllm.v1.kv_cache_interface import KVQuantMode

from foveal._api.cache import cache_row_bytes
from foveal._api.types import IntegerFormat
from foveal._vllm import NAME


class IntegerCache(NamedTuple):
    formats: tuple[IntegerFormat, IntegerFormat]  # of the keys and the values
    # What vLLM allocates. When it asks for the size of a page, this is all that tells the formats apart. None is uint8,
    # which vLLM's own kernels would take for fp8.
    storage: torch.dtype


INTEGER_CACHES = {
    "int8": IntegerCache(("int8", "int8"), torch.int8),
    "int8_int4": IntegerCache(("int8", "int4"), torch.int16),
    "int4": IntegerCache(("int4", "int4"), torch.int32),
}


class _Handler:
    name: str

    def torch_dtype(self) -> torch.dtype:
        return INTEGER_CACHES[self.name].storage

    def quant_mode(self) -> Any:
        return KVQuantMode.CUSTOM


def register() -> None:
    """Makes them choices of `--kv-cache-dtype`. A name that another plug-in has taken stays its own."""
    for name in INTEGER_CACHES:
        if not is_known_kv_cache_dtype(name):
            register_kv_cache_dtype(name)(type(name, (_Handler,), {"name": name}))


def is_integer(kv_cache_dtype: str | None) -> bool:
    return isinstance(get_kv_cache_dtype_handler(kv_cache_dtype), _Handler)


def cache_options(kv_cache_dtype: str, k_scale: Tensor, v_scale: Tensor) -> dict[str, Any]:
    """foveal's options for a cache that vLLM describes so."""
    if kv_cache_dtype.startswith("fp8"):
        return {"kv_cache_dtype": kv_cache_dtype, "k_scale": k_scale, "v_scale": v_scale}
    if kv_cache_dtype in INTEGER_CACHES:
        return {"kv_cache_dtype": INTEGER_CACHES[kv_cache_dtype].formats}
    return {}


def row_size(kv_cache_dtype: str, dim: int) -> int:
    """The elements that `dim` columns of a key take in the cache, as `as_stored` gives it."""
    integers = INTEGER_CACHES.get(kv_cache_dtype)
    return cache_row_bytes(dim, integers.formats[0]) if integers else dim


def as_stored(kv_cache_dtype: str, cache: Tensor) -> Tensor:
    return cache.view(torch.uint8) if kv_cache_dtype in INTEGER_CACHES else cache


def with_row_bytes(spec: Any) -> Any:
    """Gives vLLM's description of a layer's pages the true size of a token's key and value."""
    if spec.kv_quant_mode != KVQuantMode.CUSTOM:
        return spec
    keys, values = next(cache.formats for cache in INTEGER_CACHES.values() if cache.storage == spec.dtype)
    dim, dim_v = spec.head_size, spec.head_size_v  # MLA's values are a part of its keys, so its dim_v is 0.
    value_bytes = dim_v and cache_row_bytes(dim_v, values)
    if dim_v != dim and (dim_v % 32 or value_bytes == cache_row_bytes(dim, values)):
        raise ValueError(
            f"--attention-backend {NAME} cannot keep this model's cache in integers: heads of values must be as wide "
            f"as those of keys, or another multiple of 32, but they have {dim_v} and {dim} columns"
        )
    return replace(spec, state_content_bytes=cache_row_bytes(dim, keys) + value_bytes)
