"""`attention_varlen`."""

from math import inf

import pytest
import torch

import foveal
from harness import reference
from harness.accuracy import assert_accurate, assert_identical, check_varlen, run
from harness.options import PACKED, PACKED_EVERYTHING, make_options
from harness.parameters import BOTH_WIDTHS, dtypes, with_dtypes

LENGTHS_Q = [130, 1, 0, 257, 64, 9, 0, 70]
LENGTHS_K = [130, 300, 17, 100, 0, 129, 0, 385]


def check(backend, names, dtype, lengths_q=LENGTHS_Q, lengths_k=LENGTHS_K, **sizes):
    inputs = backend.packed(dtype, lengths_q, lengths_k, **sizes)
    return check_varlen(backend, *inputs, **make_options(backend, names, *inputs[:2], len(lengths_q)))


@with_dtypes("names", PACKED, gpu=BOTH_WIDTHS)
def test_options(backend, names, dtype):
    check(backend, names, dtype)


@with_dtypes(
    "dim, dim_v",
    [(80, 80), (72, 72), (128, 128), (256, 256), (5, 300), (192, 128)],
    simulated=[(80, 80), (128, 128), (5, 300)],
)
def test_head_sizes(backend, dim, dim_v, dtype):
    check(backend, "causal", dtype, dim=dim, dim_v=dim_v)


LENGTHS = {
    "one_sequence": ([333], [333]),
    "whole_tiles": ([256, 128, 256], [128, 256, 384]),
    "decoding": ([1] * 5, [3000, 1, 40, 1025, 0]),
    "decoding_beside_prefill": ([1, 1, 400, 1], [2000, 77, 500, 1]),
    "many_short": ([i % 7 for i in range(70)], [i % 5 for i in range(70)]),
    "empty_at_both_ends": ([0, 0, 200, 0], [0, 5, 200, 0]),
    "no_queries": ([0, 0], [4, 5]),
    "no_keys": ([100, 50], [0, 0]),
    "no_sequences": ([], []),
}


@pytest.mark.parametrize("names", ["plain", "causal"])
@with_dtypes("lengths", LENGTHS, gpu=BOTH_WIDTHS)
def test_lengths(backend, lengths, names, dtype):
    check(backend, names, dtype, *LENGTHS[lengths])


@pytest.mark.large
@with_dtypes("names", ["causal", PACKED_EVERYTHING], gpu=[torch.bfloat16])
def test_many_more_tiles_than_processors(backend, names, dtype):
    lengths_q, lengths_k = torch.randint(0, 600, (2, 40 if backend.is_gpu else 8)).tolist()
    check(backend, names, dtype, lengths_q, lengths_k, heads=12, kv_heads=4)


@dtypes(gpu=BOTH_WIDTHS)
def test_thousands_of_sequences(backend, dtype):
    """Equal lengths make it a dense batch, which is quick to check."""
    q, k, v = backend.qkv(dtype, batch=2100, seq_q=3, seq_k=5, heads=2, kv_heads=1)
    boundaries = backend.boundaries([3] * 2100), backend.boundaries([5] * 2100)
    out, lse = run(backend, foveal.attention_varlen, *(x.flatten(0, 1) for x in (q, k, v)), *boundaries, causal=True)
    result = out.view(q.shape), lse.view(2, 2100, 3).transpose(0, 1)
    assert_accurate(result, lambda dtype: reference.attention(q, k, v, dtype, causal=True), v)


@pytest.mark.parametrize("names", ["plain", "sinks", PACKED_EVERYTHING])
@with_dtypes("first, lengths", [(0, [100, 30]), (300, [130, 170]), (5, [1]), (200, [])], gpu=BOTH_WIDTHS)
def test_queries_in_no_sequence_see_no_key(backend, first, lengths, names, dtype):
    q, k, v, _, _ = backend.packed(dtype, [600], [620])
    boundaries = backend.boundaries(lengths, first=first)
    options = make_options(backend, names, q, k, len(lengths))
    out, lse = check_varlen(backend, q, k, v, boundaries, boundaries + 7, **options)
    for outside in slice(first), slice(first + sum(lengths), None):
        assert not out[outside].any()
        assert "sinks" in options or (lse[:, outside] == -inf).all()


@with_dtypes("q_bits, k_bits", [(64, 64), (32, 64)], gpu=[torch.bfloat16])
def test_int64_boundaries(backend, q_bits, k_bits, dtype):
    q, k, v, cu_q, cu_k = backend.packed(dtype, LENGTHS_Q, LENGTHS_K)
    check_varlen(backend, q, k, v, cu_q.to(getattr(torch, f"int{q_bits}")), cu_k.to(getattr(torch, f"int{k_bits}")))


@dtypes(gpu=BOTH_WIDTHS)
def test_hints_change_no_result(backend, dtype):
    inputs = backend.packed(dtype, LENGTHS_Q, LENGTHS_K)
    expected = check_varlen(backend, *inputs, causal=True)
    for hint_q, hint_k in (
        (257, 385),
        (0, 0),
        (1, 1),
        (64, None),
        (None, 3),
        (2**40, 2**70),
        (inputs[3][1], inputs[4][1]),
    ):
        result = run(backend, foveal.attention_varlen, *inputs, causal=True, max_seqlen_q=hint_q, max_seqlen_k=hint_k)
        assert_identical(result, expected)


@dtypes(torch.float32)
def test_half_precision(backend, dtype):
    check_varlen(backend, *backend.packed(dtype, LENGTHS_Q, LENGTHS_K), precision="half")


@dtypes(gpu=BOTH_WIDTHS)
def test_the_output_is_the_same_without_lse(backend, dtype):
    inputs = backend.packed(dtype, LENGTHS_Q, LENGTHS_K)
    with_lse, _ = run(backend, foveal.attention_varlen, *inputs)
    assert_identical(foveal.attention_varlen(*inputs), with_lse)
