"""Which keys each query sees, in foveal's terms."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.transformers._function import Function, hides_nothing


class Pattern(NamedTuple):
    """A key is visible if every field allows it. The fields mean what they do in `foveal.attention`."""

    left: int | None = None
    right: int | None = None
    q_offset: Tensor | None = None  # 0-d
    key_start: Tensor | None = None
    key_end: Tensor | None = None
    mask: Tensor | None = None  # 4-D
    # Where packed sequences start among the keys, with the batch's rows laid end to end. A query belongs to the
    # sequence of the key that it sits on.
    cu_seqlens: Tensor | None = None
    # True once a model has sliced queries away, so that a caller's cu_seq_lens_q no longer describes them.
    queries_sliced: bool | None = None
    function: Function | None = None
    indices: Tensor | None = None  # [batch, heads or 1, queries, count]. Any that is out of range is filler.
    index_block: int | None = None

    def choosing(self, indices: Tensor, block: int = 1) -> "Pattern":
        """`indices` may lack the axis of heads."""
        return self._replace(indices=indices if indices.ndim == 4 else indices[:, None], index_block=block)

    def offset(self, queries: int, keys: int) -> int | Tensor:
        """The key that the first query sits on."""
        return keys - queries if self.q_offset is None else self.q_offset

    def visible(self, batch: int, queries: int, keys: int, device: torch.device) -> Tensor:
        """The pattern in full: boolean [batch, 1 or the heads of `indices`, queries, keys]."""
        row = torch.arange(queries, device=device)[:, None] + self.offset(queries, keys)
        column = torch.arange(keys, device=device)
        visible = torch.ones(batch, 1, queries, keys, dtype=torch.bool, device=device)
        if self.left is not None:
            visible &= column >= row - self.left
        if self.right is not None:
            visible &= column <= row + self.right
        if self.key_start is not None:
            visible &= column >= self.key_start.view(-1, 1, 1, 1)
        if self.key_end is not None:
            visible &= column < self.key_end.view(-1, 1, 1, 1)
        if self.mask is not None:
            visible &= self.mask
        if self.function is not None:
            rows, query = (torch.arange(size, device=device) for size in (batch, queries))
            visible &= self.function(rows.view(-1, 1, 1, 1), rows.new_zeros(()), query[:, None], column)
        if self.cu_seqlens is not None:
            cu_seqlens_q = self.query_boundaries(self.cu_seqlens, queries, keys)
            visible &= same_sequence(cu_seqlens_q, self.cu_seqlens, batch, queries, keys)
        if self.indices is not None:
            block = column // (self.index_block or 1)
            places = self.indices.masked_fill((self.indices < 0) | (self.indices > keys), keys).long()
            visible = visible & visible.new_zeros((*places.shape[:3], keys + 1)).scatter(3, places, True)[..., block]
        return visible

    def query_boundaries(self, cu_seqlens_k: Tensor, queries: int, keys: int) -> Tensor:
        """Where the keys' sequences start among the queries that sit on them."""
        if self.q_offset is None and queries == keys:
            return cu_seqlens_k
        return cu_seqlens_k // keys * queries + (cu_seqlens_k % keys - self.offset(queries, keys)).clamp(0, queries)

    def within_own_sequence(self, cu_seqlens_q: Tensor, batch: int, queries: int, keys: int) -> Tensor:
        """Boolean [batch, 1, queries, keys], for boundaries that describe only the keys that the queries sit on.

        The other keys, such as a learnt prefix or a compressed history, belong to every sequence.
        """
        offset = self.offset(queries, keys)
        if self.right is None and self.mask is not None and self.mask.shape[-1] == keys:
            # A dense mask does not say whether they come first. If they do, the first query sees the key after them.
            seen = self.mask[..., 0, keys - queries]
            offset = (seen if seen.dtype == torch.bool else seen > torch.finfo(seen.dtype).min).any() * offset
        sequences = _sequence_numbers(cu_seqlens_q, batch, queries)
        query = torch.arange(keys, device=sequences.device) - offset
        same = sequences[:, None, :, None] == sequences[:, None, None, query.clamp(0, queries - 1)]
        return same | (query < 0) | (query >= queries)

    def to(self, device: torch.device) -> "Pattern":
        fields: list[Any] = [field.to(device) if isinstance(field, Tensor) else field for field in self]
        function = self.function and self.function.with_tensors(lambda tensor: tensor.to(device))
        return Pattern(*fields)._replace(function=function)

    def with_batch(self, choose: Callable[[Tensor], Tensor], batch: int, keys: int, device: torch.device) -> "Pattern":
        """`choose` slices, repeats or reorders the first axis of a tensor, which has `batch` rows."""

        def chosen(field: Tensor | None) -> Tensor | None:
            return None if field is None else choose(field.expand(batch, *field.shape[1:]))

        cu_seqlens = self.cu_seqlens
        if cu_seqlens is not None:
            cu_seqlens = boundaries_of(choose(_sequence_numbers(cu_seqlens, batch, keys)))
        function = whole = self.function
        if whole is not None:
            rows = choose(torch.arange(batch, device=device))
            function = Function.of(lambda b, h, q, k: whole(rows[b], h, q, k), device)
        return self._replace(
            function=function,
            key_start=chosen(self.key_start),
            key_end=chosen(self.key_end),
            mask=chosen(self.mask),
            cu_seqlens=cu_seqlens,
        )

    def sliced(self, shape: tuple[int, ...], rows: slice, columns: slice, device: torch.device) -> "Pattern":
        """The part of a mask of this shape. The slices have a start and a stop within it, and no step."""
        batch, _, queries, keys = shape
        height, width = rows.stop - rows.start, columns.stop - columns.start
        mask, cu_seqlens = self.mask, self.cu_seqlens
        if mask is not None:
            mask = mask[:, :, rows if mask.shape[2] > 1 else slice(None), columns if mask.shape[3] > 1 else slice(None)]
        if cu_seqlens is not None and width != keys:  # Some queries may now sit on no key.
            of_queries = _sequence_numbers(self.query_boundaries(cu_seqlens, queries, keys), batch, queries)
            same = of_queries[:, None, rows, None] == _sequence_numbers(cu_seqlens, batch, keys)[:, None, None, columns]
            mask, cu_seqlens = same if mask is None else mask & same, None
        offset = self.offset(queries, keys) + rows.start - columns.start
        aligned = not isinstance(offset, Tensor) and offset == width - height
        key_start, key_end = (
            None if bound is None else (bound - columns.start).clamp(0, width)
            for bound in (self.key_start, self.key_end)
        )
        function = whole = self.function
        if whole is not None:
            function = Function.of(lambda b, h, q, k: whole(b, h, q + rows.start, k + columns.start), device)
        return self._replace(
            function=function,
            q_offset=None if aligned else torch.zeros((), dtype=torch.int64, device=device) + offset,
            key_start=key_start,
            key_end=key_end,
            mask=mask,
            cu_seqlens=cu_seqlens,
            queries_sliced=self.queries_sliced or height != queries,
        )


def boundaries_of(sequences: Tensor) -> Tensor:
    """Turns [batch, tokens], with a number for each token's sequence, into cu_seqlens over the rows laid end to end."""
    starts = torch.nn.functional.pad(sequences.diff() != 0, (1, 0), value=True)
    return torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten()


def _sequence_numbers(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, device=cu_seqlens.device)
    return torch.bucketize(tokens, cu_seqlens, right=True).view(batch, length)


def within_sequences(
    function: Function | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, batch: int, queries: int, keys: int
) -> Function:
    """`same_sequence` as a function, on top of any other."""
    of_queries, of_keys = _sequence_numbers(cu_seqlens_q, batch, queries), _sequence_numbers(cu_seqlens_k, batch, keys)
    return (hides_nothing() if function is None else function).and_equal(of_queries, of_keys)


def same_sequence(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """Boolean [batch, 1, queries, keys]."""
    of_queries, of_keys = _sequence_numbers(cu_seqlens_q, batch, queries), _sequence_numbers(cu_seqlens_k, batch, keys)
    return of_queries[:, None, :, None] == of_keys[:, None, None, :]
