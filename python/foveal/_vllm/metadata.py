"""What the layers need to know of a step, from what vLLM's model runner knows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges

from foveal._vllm.paged import Batch
from foveal._vllm.support import check_integer_caches


@dataclass
class FovealMetadata(Batch):
    num_actual_tokens: int
    slot_mapping: Tensor  # Cross-attention layers put their own here.
    causal: bool | Tensor  # or one flag for each sequence
    # [tokens, 2]: the first and the last key of the image that a query is in, or -1. None if no query is in one.
    image_keys: Tensor | None


class FovealMetadataBuilder(AttentionMetadataBuilder[FovealMetadata]):
    """foveal plans on the device, from the runner's own tensors, so a CUDA graph needs nothing built for a replay."""

    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        check_integer_caches(vllm_config)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        # A graph is captured without images, so it must not be replayed for a prompt that may have some.
        images = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_BATCH if images else AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> FovealMetadata:
        step = common_attn_metadata
        return FovealMetadata(
            block_table=step.block_table_tensor,
            seq_lens=step.seq_lens,
            query_start_loc=step.query_start_loc,
            max_query_len=step.max_query_len,
            num_actual_tokens=step.num_actual_tokens,
            slot_mapping=step.slot_mapping,
            causal=step.causal,
            image_keys=self._image_keys(step),
        )

    def update_draft_decode_metadata(self, metadata: FovealMetadata) -> None:
        pass

    def _image_keys(self, step: CommonAttentionMetadata) -> Tensor | None:
        if step.causal is not True or not any((step.mm_req_doc_ranges or {}).values()):
            return None
        keys = np.full((step.num_actual_tokens, 2), -1, np.int32)
        if not fill_mm_prefix_query_ranges(
            keys, step.mm_req_doc_ranges, step.query_start_loc_cpu, step.seq_lens_cpu_upper_bound
        ):
            return None
        on_device: Tensor = async_tensor_h2d(keys, self.device)
        return on_device
