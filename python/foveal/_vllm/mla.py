"""The back end for multi-head latent attention.

vLLM splits a step in two. Sequences with few queries attend over the cache's latent vectors as one wide key head.
For the rest it projects keys and values for every head, and gives them to a prefill back end.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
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
from foveal._api.types import Precision
from foveal._vllm import NAME
from foveal._vllm.formats import is_integer
from foveal._vllm.latent import LatentAttention, Query
from foveal._vllm.paged import Batch
from foveal._vllm.support import FovealSupport, check_integer_caches


@dataclass
class _Decodes(MLACommonDecodeMetadata):
    batch: Batch


class FovealMLAPrefill(MLAPrefillBackend):
    precision: Precision = "full"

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
        options = self._options(longest, longest)
        return attention_varlen(q, k, v, starts, starts, causal=True, return_lse=return_softmax_lse, out=out, **options)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        options = self._options(chunk.max_query_len, chunk.max_seq_len)
        return attention_varlen(q, k, v, chunk.query_start_loc, chunk.cu_seq_lens, return_lse=True, out=out, **options)

    def _options(self, queries: int, keys: int) -> dict[str, Any]:
        return {"scale": self.scale, "precision": self.precision, "max_seqlen_q": queries, "max_seqlen_k": keys}


class FovealMLAMetadataBuilder(MLACommonMetadataBuilder[MLACommonMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_draft_decode_metadata_update = True
    # At DeepSeek's sizes, projecting a cached key costs the arithmetic that about 170 queries save by it.
    reorder_batch_threshold = 128

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        check_integer_caches(vllm_config)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        # To project earlier keys, vLLM must read them from the cache. And the two ways round differently.
        cache = layer.kv_cache_dtype
        unreadable = is_integer(cache) or (device.type == "cpu" and cache.startswith("fp8"))
        if unreadable or envs.VLLM_BATCH_INVARIANT:
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if vllm_config.attention_config.mla_prefill_backend is None:
            sizes = layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim
            self._prefill_backend = FovealMLAPrefill(layer.num_heads, layer.scale, *sizes, vllm_config)
            self._prefill_backend.precision = layer.impl.paged.precision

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


class FovealMLAImpl(LatentAttention, MLACommonImpl[MLACommonMetadata]):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        if not is_integer(self.kv_cache_dtype):
            return
        if self.kv_lora_rank % 128:
            raise ValueError(
                f"--kv-cache-dtype {self.kv_cache_dtype} needs a kv_lora_rank that is a multiple of 128, "
                f"but this model's is {self.kv_lora_rank}"
            )
        # The pass would put vLLM's own kernel in place of do_kv_cache_update.
        get_current_vllm_config().compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False

    def forward_mqa(self, q: Query, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> tuple[Tensor, None]:
        return self._attend(q, kv_c_and_k_pe_cache, attn_metadata.decode.batch, layer, causal=True), None


class FovealMLABackend(FovealSupport, MLACommonBackend):
    # The values are a part of the keys, so they have no format of their own.
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*FovealSupport.supported_kv_cache_dtypes, "int8", "int4"]

    @staticmethod
    def get_impl_cls() -> type[FovealMLAImpl]:
        return FovealMLAImpl

    @staticmethod
    def get_builder_cls() -> type[FovealMLAMetadataBuilder]:
        return FovealMLAMetadataBuilder
