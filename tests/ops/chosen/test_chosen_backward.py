"""The gradients of attention over chosen keys."""

from math import nan

import pytest
import torch

import foveal
from harness import reference
from harness.accuracy import assert_identical
from harness.chosen import choose, choose_packed, untidy
from harness.functions import FUNCTIONS, t5_bias
from harness.gradients import check_gradients, differentiate, random_upstream
from harness.options import EVERYTHING, make_options
from harness.parameters import dtypes, with_dtypes

SIZES = {"seq_q": 70, "seq_k": 290}


@dtypes(gpu=(torch.bfloat16, torch.float32))
@pytest.mark.parametrize("noise", [0.1, 100], ids=["alike", "unrelated"])
def test_lists_for_all_heads_and_for_each(backend, noise, dtype):
    qkv = backend.qkv(dtype, **SIZES)
    check_gradients(backend, *qkv, indices=backend.indices(choose((2, 70), 290, 150, noise=noise)), lse=True)
    lists = backend.indices(untidy(choose((2, 70, 2), 290, 9, 7, noise=noise)), torch.int64)
    check_gradients(backend, *qkv, indices=lists, index_block=7)


@dtypes(torch.bfloat16)
def test_queries_that_choose_nothing(backend, dtype):
    for count in 0, 5:
        gradients = check_gradients(backend, *backend.qkv(dtype, **SIZES), indices=backend.indices([[[-1] * count]]))
        assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.not_simulated
@pytest.mark.parametrize(("kv_heads", "dim", "dim_v", "block"), [(2, 256, 256, 4), (1, 576, 512, 1)])
@dtypes(torch.bfloat16)
def test_wide_heads(backend, kv_heads, dim, dim_v, block, dtype):
    q, k, v = backend.qkv(dtype, batch=1, seq_q=11, seq_k=290, heads=16, kv_heads=kv_heads, dim=dim, dim_v=dim_v)
    v = k[..., :dim_v] if dim_v < dim else v
    lists = untidy(choose((1, 11), 290, 150 // block, block))
    check_gradients(backend, q, k, v, indices=backend.indices(lists), index_block=block, causal=True)


@with_dtypes("names", [EVERYTHING, "causal+bool_mask+dropout"], gpu=[torch.bfloat16], simulated=[EVERYTHING])
def test_the_other_rules_still_hold(backend, names, dtype):
    q, k, v = backend.qkv(dtype, **SIZES)
    lists = backend.indices(untidy(choose((2, 70, 2), 290, 60, 2)))
    check_gradients(backend, q, k, v, indices=lists, index_block=2, **make_options(backend, names, q, k))


@pytest.mark.not_simulated
@dtypes(torch.bfloat16)
def test_functions(backend, dtype):
    lists = backend.indices(untidy(choose((2, 70), 290, 100)))
    check_gradients(backend, *backend.qkv(dtype, **SIZES), indices=lists, **FUNCTIONS["per_head"](backend))


@pytest.mark.not_simulated
def test_a_captured_tensor_gets_its_gradient(backend):
    qkv, table = backend.qkv(torch.float32, **SIZES), backend.randn(16, 4).requires_grad_()
    options = {"indices": backend.indices(untidy(choose((2, 70), 290, 100))), "score_mod": t5_bias(table)}
    upstream = backend.randn(2, 70, 4, 64)
    (gradient,) = torch.autograd.grad(foveal.attention(*qkv, **options), table, upstream)
    (expected,) = torch.autograd.grad(reference.attention(*qkv, **options)[0], table, upstream.double())
    torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=1e-4)


@dtypes(torch.bfloat16)
def test_packed_sequences(backend, dtype):
    lengths_q, lengths_k = [40, 0, 1, 9, 3], [290, 20, 77, 9, 0]
    q, k, v, cu_q, cu_k = backend.packed(dtype, [*lengths_q, 2], [*lengths_k, 5])
    lists = untidy(choose_packed(lengths_q, lengths_k, 30, 4, (2,)))
    lists = backend.indices(torch.cat([lists, torch.full_like(lists[:2], 2**30)]))
    check_gradients(backend, q, k, v, cu_q[:-1], cu_k[:-1], indices=lists, index_block=4, causal=True)


@dtypes(torch.bfloat16)
def test_deterministic_gradients_repeat_and_unchosen_keys_reach_none(backend, dtype):
    q, k, v = backend.qkv(dtype, **SIZES)
    lists = untidy(choose((2, 70, 2), 290, 40, noise=0.1))
    options = {"indices": backend.indices(lists.masked_fill(lists == 0, -1)), "deterministic": True}
    upstream = random_upstream(backend, q, v)
    expected = check_gradients(backend, q, k, v, upstream=upstream, **options)
    unchosen = ~reference.chosen(options["indices"], 1, 2, 290).any(2).mT
    k[unchosen], v[unchosen] = nan, nan
    assert_identical(differentiate(backend, foveal.attention, (q, k, v), options, upstream)[1], expected)
