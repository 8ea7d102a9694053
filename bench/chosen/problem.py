"""A call with chosen keys: its description, its tensors, and the check of its results."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import foveal
from bench import check, timing
from bench.serving.batch import MLA_DIM, MLA_DIM_V

_QUERIES_ALIKE, _SAMPLED_QUERIES = 64, 8


@dataclass(frozen=True)
class Work:
    """In bfloat16, with one list for all the heads. Where `dim` is MLA's, the values are the keys' first columns."""

    queries: int
    heads: int
    kv_heads: int
    dim: int
    noise: float  # how much of a query's choice is its own; see `choose`
    block: int = 1
    keys: int = 32768
    chosen: int = 2048  # keys, for each query
    spread: int = 1  # The same choices lie this many times as far apart, among as many times the keys.
    page: int | None = None  # If set, each query is a sequence of its own in a paged cache.

    @property
    def dim_v(self) -> int:
        return MLA_DIM_V if self.dim == MLA_DIM else self.dim

    @property
    def flops(self) -> int:
        return 2 * self.queries * self.chosen * self.heads * (self.dim + self.dim_v)


def choose(work: Work, generator: torch.Generator) -> Tensor:
    """[queries, count], unsorted: the highest of `a + noise * b`. 64 queries share an `a`, and each has a `b`."""
    normal = partial(torch.randn, generator=generator, device=generator.device)
    blocks, lists = work.keys // work.block, []
    for first in range(0, work.queries, _QUERIES_ALIKE):
        scores = normal(blocks) + work.noise * normal(min(_QUERIES_ALIKE, work.queries - first), blocks)
        lists.append(scores.topk(work.chosen // work.block).indices)
    return (torch.cat(lists) * work.spread).int()


class Problem:
    """`q` is [queries, heads, dim], and `k` and `v` have a row for each key, or for each slot of the cache."""

    def __init__(self, work: Work, device: str) -> None:
        generator = torch.Generator(device).manual_seed(0)
        normal = partial(torch.randn, generator=generator, dtype=torch.bfloat16, device=device)
        keys = work.keys * work.spread
        rows = keys * (work.queries if work.page else 1)
        self.work, self.indices = work, choose(work, generator)
        self.q, self.k = normal(work.queries, work.heads, work.dim), normal(rows, work.kv_heads, work.dim)
        self.v = self.k[..., :MLA_DIM_V] if work.dim == MLA_DIM else normal(self.k.shape)
        self.upstream = normal(work.queries, work.heads, work.dim_v)
        self.sample = check.spread_over(work.queries, _SAMPLED_QUERIES)
        self.arguments = [self.q[None], self.k[None], self.v[None]]
        if work.page:
            self.table = torch.randperm(rows // work.page, generator=generator, device=device).view(work.queries, -1)
            caches = (x.unflatten(0, (-1, work.page)) for x in (self.k, self.v))
            lengths = torch.full((work.queries,), keys, dtype=torch.int32, device=device)
            self.arguments = [self.q, *caches, self.table.int(), lengths]
        self._lists = self.indices if work.page else self.indices[None]

    @property
    def chosen_bytes(self) -> int:
        """A key counts once for each query that chose it."""
        row = self.k[0].nbytes + (0 if self.work.dim == MLA_DIM else self.v[0].nbytes)
        return self.work.queries * self.work.chosen * row

    def run(self) -> Tensor:
        attend = foveal.paged_attention if self.work.page else foveal.attention
        out: Tensor = attend(*self.arguments, indices=self._lists, index_block=self.work.block)
        return out

    def run_dense(self) -> object:
        return foveal.attention(*self.arguments)

    def backward(self, upstream: Tensor) -> timing.Call:
        leaves = [x.detach().requires_grad_() for x in self.arguments]
        out = foveal.attention(*leaves, indices=self._lists, index_block=self.work.block)
        return partial(torch.autograd.grad, out, leaves, upstream[None], retain_graph=True)

    def _rows(self, query: int) -> Tensor:
        work = self.work
        keys = (self.indices[query, :, None] * work.block + torch.arange(work.block, device=self.q.device)).flatten()
        return self.table[query, keys // work.page] * work.page + keys % work.page if work.page else keys

    def _reference(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """For one query and its keys."""
        scores = torch.einsum("hgd,khd->hgk", q.unflatten(0, (self.work.kv_heads, -1)), k) / math.sqrt(self.work.dim)
        return torch.einsum("hgk,khd->hgd", scores.softmax(-1), v).flatten(0, 1)

    def _inputs(self, query: int) -> list[Tensor]:
        rows = self._rows(query)
        return [self.q[query].double(), self.k[rows].double(), self.v[rows].double()]

    def error(self) -> float:
        """The worst row's against float64, over a sample of the queries."""
        out = self.run().view(self.upstream.shape)
        return max(check.worst_row(out[query].double(), self._reference(*self._inputs(query))) for query in self.sample)

    def gradient_error(self) -> float:
        """The same for the gradients, where only those queries have an upstream one."""
        upstream = torch.zeros_like(self.upstream)
        upstream[self.sample] = self.upstream[self.sample]
        gradients = self.backward(upstream)()
        assert isinstance(gradients, tuple)
        rows, places = torch.stack([self._rows(query) for query in self.sample]).unique(return_inverse=True)
        q, k, v = leaves = [x.double().requires_grad_() for x in (self.q[self.sample], self.k[rows], self.v[rows])]
        out = torch.stack([self._reference(own, k[keys], v[keys]) for own, keys in zip(q, places, strict=True)])
        expected = torch.autograd.grad(out, leaves, upstream[self.sample].double())
        pairs = zip(gradients, (self.sample, rows, rows), expected, strict=True)
        return max(check.worst_row(ours[0, at].double(), theirs, gradient=True) for ours, at, theirs in pairs)
