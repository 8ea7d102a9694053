"""A case's tensors, and what its options mean."""

import itertools
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import foveal
from bench.case import Case
from bench.gradients import Gradients
from bench.paged_cache import paginate
from bench.timing import Call


class Problem:
    """Seeded inputs, [batch, length, heads, dim], and foveal's call on them."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._generator = torch.Generator(case.device).manual_seed(0)
        kv_shape = case.batch, case.length, case.kv_heads or case.heads, case.dim
        self.q = self._normal(case.batch, case.seq_q, case.heads, case.dim).mul_(case.spread)
        self.k, self.v = self._normal(*kv_shape), self._normal(*kv_shape)
        self.options = self._options()
        self.boundaries = [0, *itertools.accumulate(case.packed)]
        if case.packed:
            self.cu_seqlens = torch.tensor(self.boundaries, dtype=torch.int32, device=case.device)
            self._packed = self.q[0], self.k[0], self.v[0], self.cu_seqlens, self.cu_seqlens
        if case.backward:
            self.upstream = self._normal(*self.q.shape)
        if case.page:
            stored = [x.to(torch.float8_e4m3fn if case.fp8 else case.dtype) for x in (self.k, self.v)]
            self.k, self.v = (x.to(case.dtype) for x in stored)
            lengths = torch.tensor(case.key_counts, dtype=torch.int32, device=case.device)
            self.paged = self.q.flatten(0, 1), *paginate(stored[0], stored[1], case.page, case.split), lengths
            if case.seq_q > 1:
                self.options["cu_seqlens_q"] = torch.arange(case.batch + 1, device=case.device).int() * case.seq_q

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self.case.dtype, device=self.case.device)

    def _options(self) -> dict[str, Any]:
        case = self.case
        options: dict[str, Any] = {
            "causal": case.causal,
            "precision": case.precision,
            "softcap": case.softcap,
            "window": case.window,
            "deterministic": case.deterministic,
        }
        if case.alibi:
            options["alibi_slopes"] = 2 ** (-8 * torch.arange(1, case.heads + 1, device=case.device) / case.heads)
        if case.sinks:
            options["sinks"] = self._normal(case.heads).float() + math.log(case.length)
        if case.mask == "blocks":
            quarter = torch.arange(case.length, device=case.device) * 4 // case.length
            options["mask"] = (quarter[-case.seq_q :, None] == quarter)[None, None]
        elif case.mask:
            heads = case.heads if case.mask == "heads" else 1
            shape = (case.batch, 1, 1, case.length) if case.mask == "keys" else (1, heads, case.seq_q, case.length)
            values = self._normal(*shape)
            options["mask"] = values if case.has_additive_mask else values > -1
        if case.key_ranges:
            padding = torch.arange(case.batch, device=case.device) * (case.length // 4) // case.batch
            options["key_start"], options["key_end"] = padding.int(), (case.length - padding).int()
        return options

    def _drop_in(self) -> partial[Tensor]:
        q, k, v = (x.transpose(1, 2) for x in (self.q, self.k, self.v))
        return partial(foveal.scaled_dot_product_attention, q, k, v, is_causal=self.case.causal)

    def run(self, out: Tensor | None = None) -> Any:
        if self.case.drop_in:
            result = self._drop_in()().transpose(1, 2)
            return result if out is None else out.copy_(result)
        if self.case.page:
            return foveal.paged_attention(*self.paged, out=None if out is None else out.flatten(0, 1), **self.options)
        if self.case.packed:
            return foveal.attention_varlen(*self._packed, out=None if out is None else out[0], **self.options)
        return foveal.attention(self.q, self.k, self.v, out=out, **self.options)

    def _forward(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        if self.case.packed:
            tensors = q.squeeze(0), k.squeeze(0), v.squeeze(0)  # Indexing would cost the backward pass a copy.
            return foveal.attention_varlen(*tensors, *self._packed[3:], **self.options).unsqueeze(0)
        return foveal.attention(q, k, v, **self.options)

    def backward(self) -> Gradients:
        return Gradients(self._forward, (self.q, self.k, self.v), self.upstream)

    def timed(self) -> Call:
        if self.case.drop_in:
            return self._drop_in()
        return self.backward() if self.case.backward else self.run

    def key_bounds(self) -> tuple[Tensor, Tensor]:
        """For each query, the keys [first, end) that its position lets it see. Both are [batch or 1, seq_q]."""
        case = self.case
        positions = torch.arange(case.length - case.seq_q, case.length, device=case.device)[None]
        first, end = torch.zeros_like(positions), torch.full_like(positions, case.length)
        left, right = case.window or (None, None)
        right = 0 if case.causal else right
        if left is not None:
            first = first.maximum(positions - left)
        if right is not None:
            end = end.minimum(positions + right + 1)
        if case.key_ranges:
            first, end = (
                first.maximum(self.options["key_start"][:, None]),
                end.minimum(self.options["key_end"][:, None]),
            )
        if case.uneven:
            end = end.minimum(torch.tensor(case.key_counts, device=case.device)[:, None])
            first = first.expand_as(end)
        if case.packed:
            sequence = torch.bucketize(positions, self.cu_seqlens.long(), right=True)
            first, end = first.maximum(self.cu_seqlens[sequence - 1]), end.minimum(self.cu_seqlens[sequence])
        return first, end

    def flops(self) -> float:
        """Those of the forward's two products or the backward's five, over `key_bounds`. A mask saves none."""
        first, end = self.key_bounds()
        pairs = (end - first).clamp_min(0).sum().item() * self.case.batch / len(first)
        return (10 if self.case.backward else 4) * pairs * self.case.heads * self.case.dim

    def bias(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """What all the options add to these queries' scores: [batch or 1, heads or 1, rows, length]."""
        case = self.case
        keys = torch.arange(case.length, device=case.device)
        first, end = (bound[:, None, rows, None] for bound in self.key_bounds())
        bias = torch.where((first <= keys) & (keys < end), 0, -math.inf).to(dtype)
        if case.alibi:
            distances = (keys - (rows[:, None] + case.length - case.seq_q)).abs()
            bias = bias - self.options["alibi_slopes"].to(dtype)[:, None, None] * distances
        if case.mask:
            mask = self.options["mask"].expand(-1, -1, case.seq_q, -1)[:, :, rows]
            bias = bias + (mask if case.has_additive_mask else torch.where(mask, 0, -math.inf))
        return bias
