"""The back end for multi-head latent attention.

vLLM splits a step in two. Sequences with few queries attend over the cache's latent vectors as one wide key head.
For the rest it projects keys and values for every head, and gives them to a prefill back end.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from foveal._api.attention import attention_varlen
from foveal._api.cache import reshape_and_cache_flash
from foveal._vllm import NAME
from foveal._vllm.paged import Batch, PagedAttention, cache_format
from foveal._vllm.support import FovealSupport


@dataclass
class _Decodes(MLACommonDecodeMetadata):
    batch: Batch


class FovealMLAPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise NotImplementedError(f"--attention-backend {NAME} does not quantise its output")
        starts, longest = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        hints: dict[str, Any] = {"max_seqlen_q": longest, "max_seqlen_k": longest}
        return attention_varlen(
            q, k, v, starts, starts, causal=True, scale=self.scale, return_lse=return_softmax_lse, out=out, **hints
        )

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        hints: dict[str, Any] = {"max_seqlen_q": chunk.max_query_len, "max_seqlen_k": chunk.max_seq_len}
        return attention_varlen(
            q, k, v, chunk.query_start_loc, chunk.cu_seq_lens, scale=self.scale, return_lse=True, out=out, **hints
        )


class FovealMLAMetadataBuilder(MLACommonMetadataBuilder[MLACommonMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_draft_decode_metadata_update = True
    # At DeepSeek's sizes, projecting a cached key costs the arithmetic that about 170 queries save by it.
    reorder_batch_threshold = 128

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        # The two ways round differently. And on a CPU, vLLM cannot gather an fp8 cache to project it.
        if envs.VLLM_BATCH_INVARIANT or (device.type == "cpu" and kv_cache_spec.dtype.itemsize == 1):
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if vllm_config.attention_config.mla_prefill_backend is None:
            layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
            sizes = layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim
            self._prefill_backend = FovealMLAPrefill(layer.num_heads, layer.scale, *sizes, vllm_config)

    @staticmethod
    def determine_prefill_query_data_type(vllm_config: Any, model_dtype: torch.dtype) -> torch.dtype:
        return model_dtype  # never fp8

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        max_query_len: int,
        **host_copies_and_context_parallelism: Any,
    ) -> _Decodes:
        batch = Batch(block_table_tensor, seq_lens_device, query_start_loc_device, max_query_len)
        return _Decodes(block_table_tensor, seq_lens_device, None, batch)

    def update_draft_decode_metadata(self, metadata: MLACommonMetadata) -> None:
        pass


class FovealMLAImpl(MLACommonImpl[MLACommonMetadata]):
    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        lacking = [x for x in ("alibi_slopes", "sliding_window", "logits_soft_cap") if arguments[x] is not None]
        if lacking:
            raise NotImplementedError(f"--attention-backend {NAME} lacks this model's options {lacking} with MLA")
        super().__init__(**arguments)
        self.supports_quant_query_input = False
        self._paged = PagedAttention()

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def _keys_and_values(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """One head, whose values are the start of its keys."""
        keys = latents.unsqueeze(-2)
        return keys, keys[..., : self.kv_lora_rank]

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # a hint that the scale is 1
    ) -> None:
        if kv_cache.numel():
            new = self._keys_and_values(torch.cat([kv_c_normed, k_pe.squeeze(1)], -1))
            options = cache_format(kv_cache_dtype, k_scale, k_scale)
            reshape_and_cache_flash(*new, *self._keys_and_values(kv_cache), slot_mapping.flatten(), **options)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        query = q if isinstance(q, Tensor) else torch.cat(q, -1)
        out = query.new_empty(*query.shape[:2], self.kv_lora_rank)
        options = cache_format(self.kv_cache_dtype, layer._k_scale, layer._k_scale)
        caches = self._keys_and_values(kv_c_and_k_pe_cache)
        self._paged(query, caches, attn_metadata.decode.batch, out, causal=True, scale=self.scale, **options)
        return out, None


class FovealMLABackend(FovealSupport, MLACommonBackend):
    # vLLM's MLA layer takes every fp8 cache for e4m3.
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_impl_cls() -> type[FovealMLAImpl]:
        return FovealMLAImpl

    @staticmethod
    def get_builder_cls() -> type[FovealMLAMetadataBuilder]:
        return FovealMLAMetadataBuilder
