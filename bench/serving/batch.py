"""A batch as an engine would run it: its description, its tensors, and the check of its output."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import foveal
from bench import check
from foveal._api.types import IntegerFormat

MLA_DIM, MLA_DIM_V = 576, 512
_SAMPLED_SEQUENCES, _SAMPLED_QUERIES = 4, 8


@dataclass(frozen=True)
class Work:
    """In bfloat16. Where `dim` is MLA's, the values are the first columns of the keys."""

    keys: Sequence[int]  # of each sequence
    queries: int | Sequence[int] = 1
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page: int = 16
    fp8: bool = False
    groups: Sequence[tuple[Sequence[int], int]] = ()  # each as its sequences, and the keys that they share
    share_prefixes: bool = False
    integers: tuple[IntegerFormat, IntegerFormat] | None = None  # the formats of the keys and the values

    @property
    def is_mla(self) -> bool:
        return self.dim == MLA_DIM

    @property
    def dim_v(self) -> int:
        return MLA_DIM_V if self.is_mla else self.dim

    @property
    def query_counts(self) -> Sequence[int]:
        return [self.queries] * len(self.keys) if isinstance(self.queries, int) else self.queries

    @property
    def flops(self) -> float:
        scores = sum(q * (k - (q - 1) / 2) for q, k in zip(self.query_counts, self.keys, strict=True))
        return 2 * scores * self.heads * (self.dim + self.dim_v)


def _table(work: Work) -> Tensor:
    """The pages are shuffled, and the cache has no others."""
    pages = torch.tensor([-(-keys // work.page) for keys in work.keys])
    table = torch.arange(len(pages) * int(pages.max())).view(len(pages), -1)
    for sequences, keys in work.groups:
        table[list(sequences), : keys // work.page] = table[sequences[0], : keys // work.page].clone()
    used = torch.arange(table.shape[1]) < pages[:, None]
    blocks, places = table[used].unique(return_inverse=True)
    order = torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))
    return torch.zeros_like(table).masked_scatter(used, order[places]).int()


def _to_integers(keys: Tensor, values: Tensor, formats: tuple[IntegerFormat, IntegerFormat]) -> tuple[Tensor, Tensor]:
    sizes = foveal.cache_row_bytes(keys.shape[-1], formats)
    key_cache, value_cache = (keys.new_empty((*keys.shape[:-1], size), dtype=torch.uint8) for size in sizes)
    slots = torch.arange(keys.shape[0] * keys.shape[1], device=keys.device)
    foveal.reshape_and_cache_flash(keys.flatten(0, 1), values.flatten(0, 1), key_cache, value_cache, slots, formats)
    return key_cache, value_cache


class Batch:
    def __init__(self, work: Work, device: str) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)

        self.work, self.table = work, _table(work).to(device)
        shape = int(self.table.max()) + 1, work.page, work.kv_heads, work.dim
        stored = torch.float8_e4m3fn if work.fp8 else torch.bfloat16
        self.keys = normal(*shape).to(stored)
        self.values = self.keys[..., :MLA_DIM_V] if work.is_mla else normal(*shape).to(stored)
        self.caches = _to_integers(self.keys, self.values, work.integers) if work.integers else (self.keys, self.values)
        self.q = normal(sum(work.query_counts), work.heads, work.dim)
        self.seq_lens = torch.tensor(work.keys, dtype=torch.int32, device=device)
        self.first_queries = list(itertools.accumulate(work.query_counts, initial=0))
        self.cu_seqlens_q = torch.tensor(self.first_queries, dtype=torch.int32, device=device)

    @cached_property
    def cache_bytes(self) -> int:
        """Shared pages count once."""
        return self.caches[0].nbytes + (0 if self.work.is_mla else self.caches[1].nbytes)

    def run(self, may_share: bool = True) -> Tensor:
        out: Tensor = foveal.paged_attention(
            self.q,
            *self.caches,
            self.table,
            self.seq_lens,
            cu_seqlens_q=None if self.work.queries == 1 else self.cu_seqlens_q,
            max_seqlen_q=max(self.work.query_counts),
            share_prefixes=self.work.share_prefixes and may_share,
            kv_cache_dtype=self.work.integers or "auto",
        )
        return out

    def _reference(self, sequence: int, queries: Tensor) -> Tensor:
        work, length = self.work, self.work.keys[sequence]
        pages = self.table[sequence, : -(-length // work.page)].long()
        k, v = (
            x.view(torch.uint8)[pages].view(x.dtype).flatten(0, 1)[:length].double() for x in (self.keys, self.values)
        )
        q = self.q[self.first_queries[sequence] + queries].double().unflatten(1, (work.kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", q, k) / math.sqrt(work.dim)
        hidden = torch.arange(length, device=q.device) > (length - work.query_counts[sequence] + queries)[:, None]
        return torch.einsum("hgqk,khd->qhgd", scores.masked_fill(hidden, -math.inf).softmax(-1), v).flatten(1, 2)

    def error(self, out: Tensor) -> float:
        """The worst row's against float64, over a sample of the queries of a sample of the sequences."""
        errors = []
        for sequence in check.spread_over(len(self.work.keys), _SAMPLED_SEQUENCES):
            sample = check.spread_over(self.work.query_counts[sequence], _SAMPLED_QUERIES)
            queries = torch.tensor(sample, device=out.device)
            rows = out[self.first_queries[sequence] + queries].double()
            errors.append(check.worst_row(rows, self._reference(sequence, queries)))
        return max(errors)
