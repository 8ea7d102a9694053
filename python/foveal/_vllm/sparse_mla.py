"""The back end for sparse MLA, where the model's indexer chooses the keys of each query, as in DeepSeek V3.2.

Prompts and decoding alike attend over the cache's latent vectors.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend, MLACommonImpl, MLACommonMetadata
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

from foveal._vllm.latent import LatentAttention, Query
from foveal._vllm.paged import Batch
from foveal._vllm.support import FovealSupport


@dataclass(kw_only=True)
class FovealSparseMetadata(MLACommonMetadata[Any]):
    batch: Batch


class FovealSparseMetadataBuilder(AttentionMetadataBuilder[FovealSparseMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # vLLM's rule is that a query sees what it chose, whatever the length of its sequence. Rows that pad a CUDA
        # graph keep the choices of an earlier step, which foveal would refuse. So each sequence counts as the longest.
        rows = vllm_config.scheduler_config.max_num_batched_tokens
        self._lengths = torch.full((rows,), vllm_config.model_config.max_model_len, dtype=torch.int32, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> FovealSparseMetadata:
        step = common_attn_metadata
        lengths = self._lengths[: len(step.seq_lens)]
        return FovealSparseMetadata(
            num_reqs=step.num_reqs,
            max_query_len=step.max_query_len,
            max_seq_len=step.max_seq_len,
            num_actual_tokens=step.num_actual_tokens,
            query_start_loc=step.query_start_loc,
            slot_mapping=step.slot_mapping,
            num_decodes=step.num_reqs,  # To vLLM, a decode is what goes to forward_mqa.
            num_decode_tokens=step.num_actual_tokens,
            num_prefills=0,
            batch=Batch(step.block_table_tensor, lengths, step.query_start_loc, step.max_query_len),
        )

    def update_draft_decode_metadata(self, metadata: FovealSparseMetadata) -> None:
        pass


class FovealSparseMLAImpl(LatentAttention, MLACommonImpl[FovealSparseMetadata], SharedTopkIndicesBuffer):
    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(
        self,
        topk_indices_buffer: Tensor | None,
        index_group_builder: Any = None,  # With it, layers share the slots of their choices. foveal needs no slots.
        sinks: Tensor | None = None,
        **arguments: Any,
    ) -> None:
        # vLLM gives a layer that shares a cache the other's, and no writes. Its class for dense MLA would refuse it.
        super().__init__(**arguments | {"kv_sharing_target_layer_name": None})
        self.sinks = sinks
        self.init_topk_indices_buffer(arguments["indexer"], topk_indices_buffer)
        if self.topk_indices_buffer is not None:
            self.topk_indices_buffer.fill_(-1)  # The model leaves it uninitialised.

    def record_logical_topk_ready(self) -> None:
        """The model says that the choices are written. foveal reads them on the same stream, so it needs no event."""

    def forward_mqa(self, q: Query, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> tuple[Tensor, None]:
        indices = self.topk_indices_buffer[: attn_metadata.num_actual_tokens]
        options: dict[str, Any] = {"causal": False, "indices": indices, "sinks": self.sinks}
        return self._attend(q, kv_c_and_k_pe_cache, attn_metadata.batch, layer, **options), None


class FovealSparseMLABackend(FovealSupport, MLACommonBackend):
    """It takes no integer cache, since most of these models write their caches with kernels of their own."""

    @staticmethod
    def get_impl_cls() -> type[FovealSparseMLAImpl]:
        return FovealSparseMLAImpl

    @staticmethod
    def get_builder_cls() -> type[FovealSparseMetadataBuilder]:
        return FovealSparseMetadataBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False
