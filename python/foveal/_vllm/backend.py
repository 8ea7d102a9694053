"""The back end for every layer but MLA's: decoders, encoders and cross-attention."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from foveal._api.attention import attention_varlen
from foveal._api.cache import reshape_and_cache_flash
from foveal._vllm import NAME
from foveal._vllm.formats import INTEGER_CACHES, as_stored, cache_options, row_size
from foveal._vllm.metadata import FovealMetadata, FovealMetadataBuilder
from foveal._vllm.paged import PagedAttention
from foveal._vllm.support import FovealSupport
from foveal._vllm.visibility import two_way, visibility

_WIDEST_HEAD = 576


class FovealImpl(AttentionImpl[FovealMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,  # vLLM gives such a layer the other's cache, and no writes.
        sinks: Tensor | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise NotImplementedError(f"--attention-backend {NAME} lacks this model's options {sorted(unknown)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self._sliding_window = sliding_window
        self._softcap = logits_soft_cap or None
        self._slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._key_size = row_size(kv_cache_dtype, head_size)
        self.paged = PagedAttention()

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """vLLM's [blocks, kv_heads, page, key and value], as two views in the flash layout."""
        return as_stored(self.kv_cache_dtype, kv_cache).transpose(1, 2).tensor_split((self._key_size,), -1)

    def _format(self, layer: Any) -> dict[str, Any]:
        return cache_options(self.kv_cache_dtype, layer._k_scale, layer._v_scale)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache and kv_cache.numel():
            key_cache, value_cache = self._caches(kv_cache)
            reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, **self._format(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: FovealMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError(f"--attention-backend {NAME} does not quantise its output")
        step = attn_metadata
        if step is None:  # vLLM is measuring the model's memory.
            return output.zero_()
        count = step.num_actual_tokens  # The tensors may be padded beyond it.
        options: dict[str, Any] = {
            "scale": self.scale,
            "softcap": self._softcap,
            "alibi_slopes": self._slopes,
            "sinks": self.sinks,
            "out": output[:count],
        }
        if self._has_cache:
            options |= self._format(layer) | visibility(layer, step, self._sliding_window)
            self.paged(query[:count], self._caches(kv_cache), step, **options)
        else:
            attention_varlen(
                query[:count],
                key[:count],
                value[:count],
                step.query_start_loc,
                step.query_start_loc,
                max_seqlen_q=step.max_query_len,
                max_seqlen_k=step.max_query_len,
                window=two_way(self._sliding_window),
                precision=self.paged.precision,
                **options,
            )
        return output


class FovealBackend(FovealSupport):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *FovealSupport.supported_kv_cache_dtypes,
        "fp8_e5m2",
        *INTEGER_CACHES,
    ]

    @staticmethod
    def get_impl_cls() -> type[FovealImpl]:
        return FovealImpl

    @staticmethod
    def get_builder_cls() -> type[FovealMetadataBuilder]:
        return FovealMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _WIDEST_HEAD

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= _WIDEST_HEAD

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
