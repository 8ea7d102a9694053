"""Attention as the contract defines it, in plain PyTorch. In float64 it is the reference; in less, the yardstick."""

import itertools
from math import inf

import torch

from harness import dropout
from harness.reuse import reused


def _matmul(a, b):
    # PyTorch sums 16-bit products in float32 and rounds once. This does the same, many times faster on most CPUs.
    return (a.float() @ b.float()).to(a.dtype) if a.itemsize == 2 else a @ b


def _by_batch(indices):
    return indices.long().reshape(-1, 1, 1, 1) if isinstance(indices, torch.Tensor) else indices


def by_head(x, heads, key_start=None, key_end=None):
    """Keys or values as [batch, heads, seq_k, dim], with zeros outside the key range."""
    x = x.transpose(1, 2).repeat_interleave(heads // max(x.shape[2], 1), 1)
    if key_start is None and key_end is None:
        return x
    return x.masked_fill(~_in_range(x.shape[2], key_start, key_end, x.device).mT, 0)


def _in_range(seq_k, key_start, key_end, device):
    key = torch.arange(seq_k, device=device).reshape(1, 1, 1, seq_k)
    start, end = 0 if key_start is None else _by_batch(key_start), seq_k if key_end is None else _by_batch(key_end)
    return (key >= start) & (key < end)


def chosen(indices, index_block, heads, seq_k):
    """The boolean mask, [batch, heads, seq_q, seq_k], that shows the keys which `indices` lists."""
    lists = (indices[:, None] if indices.ndim == 3 else indices.transpose(1, 2)).long()
    blocks = -(-seq_k // index_block)
    shown = lists.new_zeros(*lists.shape[:3], blocks + 1, dtype=torch.bool)
    shown.scatter_(-1, lists.masked_fill((lists < 0) | (lists > blocks), blocks), True)
    shown = shown[..., torch.arange(seq_k, device=lists.device) // index_block]
    return shown.repeat_interleave(heads // lists.shape[1], 1)


def _softmax(scores):
    """Returns (weights, lse). Both have the right gradient where a row is all -inf, or all huge."""
    empty = (scores == -inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
    top = wide.detach().amax(-1, keepdim=True).nan_to_num(0, 0, 0)
    lse = top + (wide - top).logsumexp(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(empty, 0), lse.masked_fill(empty, -inf)[..., 0]


def weights(
    q,
    k,
    dtype=torch.float64,
    *,
    causal=False,
    mask=None,
    key_start=None,
    key_end=None,
    align="bottom_right",
    q_offset=None,
    scale=None,
    window=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    indices=None,
    index_block=1,
    score_mod=None,
    mask_mod=None,
    dropout_p=0.0,
    seed=None,
    first_batch_row=0,
):
    """Returns the keys' weights [batch, heads, seq_q, seq_k], the same after dropout, the sinks' weights, and lse."""
    batch, seq_q, heads, dim = q.shape
    seq_k = k.shape[1]
    q, k = q.to(dtype).transpose(1, 2), by_head(k.to(dtype), heads, key_start, key_end)

    if q_offset is None:
        q_offset = seq_k - seq_q if align == "bottom_right" else 0
    key = torch.arange(seq_k, device=q.device).reshape(1, 1, 1, seq_k)
    distance = key - (torch.arange(seq_q, device=q.device).reshape(1, 1, seq_q, 1) + _by_batch(q_offset))

    scores = _matmul(q, k.mT) * (dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[..., None, None] * distance.abs()).to(dtype)
    if mask is not None and mask.is_floating_point():
        scores = scores + mask.to(dtype)

    visible = _in_range(seq_k, key_start, key_end, q.device)
    left, right = window or (None, None)
    if left is not None:
        visible = visible & (distance >= -left)
    if causal or right is not None:
        visible = visible & (distance <= (0 if causal else right))
    if mask is not None:
        visible = visible & (mask != -inf if mask.is_floating_point() else mask)
    if indices is not None:
        visible = visible & chosen(indices, index_block, heads, seq_k)
    rows, per_head = torch.arange(batch, device=q.device) + first_batch_row, torch.arange(heads, device=q.device)
    indices = rows[:, None, None, None], per_head[:, None, None], torch.arange(seq_q, device=q.device)[:, None], key
    if mask_mod is not None and scores.numel():
        visible = visible & mask_mod(*indices)
    if score_mod is not None and scores.numel():
        wide = scores.masked_fill(~visible, 1).to(torch.promote_types(dtype, torch.float32))
        scores = score_mod(wide, *indices).to(dtype).expand(scores.shape)
    scores = scores.masked_fill(~visible, -inf)

    sink = scores.new_full((heads,), -inf) if sinks is None else sinks.to(dtype)
    shares, lse = _softmax(torch.cat([scores, sink.reshape(heads, 1, 1).expand(batch, heads, seq_q, 1)], -1))
    before = after = shares[..., :-1]
    if dropout_p:
        kept = dropout.kept(dropout_p, seed, range(first_batch_row, first_batch_row + batch), heads, seq_q, seq_k)
        after = before * kept.to(q.device) * (1 / (1 - dropout_p) if dropout_p < 1 else 0)
    return before, after, shares[..., -1], lse


@reused
def attention(q, k, v, dtype=torch.float64, **options):
    """Returns (out, lse), with every step rounded to `dtype`."""
    _, after_dropout, _, lse = weights(q, k, dtype, **options)
    v = by_head(v.to(dtype), q.shape[2], options.get("key_start"), options.get("key_end"))
    return _matmul(after_dropout, v).transpose(1, 2), lse


def sequences(cu_seqlens_q, cu_seqlens_k, options):
    """A packed call as dense ones: (queries, keys, options) for each sequence, and for the rows before and after."""
    ends_q, ends_k = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
    slopes = options.get("alibi_slopes")
    no_keys = options | {"alibi_slopes": None, "indices": None}
    yield slice(ends_q[0]), slice(0), no_keys
    for index, (rows, keys) in enumerate(zip(itertools.pairwise(ends_q), itertools.pairwise(ends_k), strict=True)):
        own = {"alibi_slopes": slopes[index] if slopes is not None and slopes.ndim == 2 else slopes}
        if (lists := options.get("indices")) is not None:
            own["indices"] = lists[None] if len(lists) == 1 else lists[None, slice(*rows)]
        yield slice(*rows), slice(*keys), options | own | {"first_batch_row": index}
    yield slice(ends_q[-1], None), slice(0), no_keys


def attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, dtype=torch.float64, **options):
    parts = [
        attention(q[None, rows], k[None, keys], v[None, keys], dtype, **own)
        for rows, keys, own in sequences(cu_seqlens_q, cu_seqlens_k, options)
    ]
    return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], -1)


def merge_attention(outs, lses):
    """Returns (out, lse) in float64."""
    outs, lses = torch.stack(list(outs), -1).double(), torch.stack(list(lses), -1).double()
    shares, lse = _softmax(lses)
    shares, unused = (x.transpose(-2, -3)[..., None, :] for x in (shares, lses == -inf))
    return (shares * outs.masked_fill(unused, 0)).sum(-1), lse
