"""Stands in for the indexer of vLLM's DeepSeek V3.2, whose kernels need DeepGEMM or vLLM's CPU build."""

import sys
from unittest import mock

from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.models import deepseek_v2
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform

from foveal._vllm.backend import FovealBackend
from harness.vllm.models import choices


def _choose(indexer, positions):
    chosen = choices(positions, extract_layer_index(indexer.prefix))
    indexer.topk_indices_buffer[: len(positions)] = chosen


def replace():
    """The choices become those of `models.choices`. The indexer's cache keeps its place among the layers' pages."""
    deepseek_v2.DeepseekV32IndexerCache.get_attn_backend = lambda cache: FovealBackend
    deepseek_v2.Indexer.forward = lambda indexer, hidden_states, q, positions, rope: _choose(indexer, positions)
    if not current_platform.is_cuda():
        return
    from vllm.models.deepseek_v32 import attention  # CUDA has a class of its own, which also writes the cache itself.

    # vLLM then rotates q in Triton, and needs no CuTe DSL.
    without_cute = mock.Mock(is_fused_q_cutedsl_supported=mock.Mock(return_value=False))
    sys.modules["vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"] = without_cute
    sparse_attn_indexer.has_deep_gemm = mock.Mock(return_value=True)
    attention.sparse_attn_indexer = lambda *arguments, **keywords: None
    attend = attention.DeepseekV32Attention._sparse_indexer_and_attn

    def choose_and_attend(layer, positions, *others):
        _choose(layer.indexer, positions)
        attend(layer, positions, *others)

    attention.DeepseekV32Attention._sparse_indexer_and_attn = choose_and_attend
