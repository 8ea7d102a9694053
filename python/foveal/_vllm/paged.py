"""A step's batch, and attention over vLLM's cache for it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config

from foveal._api.cache import paged_attention
from foveal._vllm.options import precision

_ROWS_AT_ONCE = 512  # It bounds the scratch memory and the copy of the block table.


@dataclass
class Batch:
    """In vLLM's names. A CUDA graph pads the batch, at its end, with sequences that have no queries and no keys."""

    block_table: Tensor
    seq_lens: Tensor
    query_start_loc: Tensor
    max_query_len: int


class PagedAttention:
    """`paged_attention` with the engine's settings. It is made while the model is built, when vLLM offers those."""

    def __init__(self) -> None:
        self.precision = precision()
        self.invariant = bool(envs.VLLM_BATCH_INVARIANT)
        # A captured graph keeps the option, so it cannot follow the batch. The groups are found anew at each replay.
        self.share_prefixes = bool(get_current_vllm_config().cache_config.enable_prefix_caching) and not self.invariant

    def __call__(self, q: Tensor, caches: Any, batch: Batch, out: Tensor, causal: bool, **options: Any) -> None:
        if self.invariant and causal:
            _query_by_query(q, caches, batch, out, options)
            return
        key_cache, value_cache = caches
        # Without boundaries, a step of decoding launches no list of tiles and no pass for prompts.
        one_each = batch.max_query_len == 1 and len(q) == len(batch.seq_lens)
        paged_attention(
            q,
            key_cache,
            value_cache,
            batch.block_table,
            batch.seq_lens,
            causal=causal,
            cu_seqlens_q=None if one_each else batch.query_start_loc,
            max_seqlen_q=batch.max_query_len,
            share_prefixes=self.share_prefixes,
            precision=self.precision,
            deterministic=self.invariant,
            out=out,
            **options,
        )


def _query_by_query(q: Tensor, caches: Any, batch: Batch, out: Tensor, options: dict[str, Any]) -> None:
    """Attends from each query as a decoding step of its own.

    `deterministic` frees a sequence's rounding from the other sequences, but not from its own number of queries. In
    vLLM that number depends on the batch too, through chunked prefill, prefix caching and speculation.
    """
    key_cache, value_cache = caches
    ends = batch.query_start_loc[1:]
    tokens = torch.arange(len(q), dtype=ends.dtype, device=q.device)
    sequence = torch.searchsorted(ends, tokens, right=True).clamp(max=len(ends) - 1)
    later = ends[sequence] - 1 - tokens  # negative for padding
    lengths = torch.where(later < 0, 0, batch.seq_lens[sequence] - later)
    for start in range(0, len(q), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        table = batch.block_table[sequence[rows]]
        paged_attention(
            q[rows], key_cache, value_cache, table, lengths[rows], deterministic=True, out=out[rows], **options
        )
