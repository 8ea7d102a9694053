"""Chosen keys in the CPU's plans: any shape, any threads, and lists that a GPU would need more kernels for."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import foveal
from harness.accuracy import assert_identical, check_attention
from harness.chosen import choose, untidy
from harness.gradients import check_gradients
from harness.options import COMBINED, SINGLE, make_options
from harness.parameters import BOTH_WIDTHS, DTYPES, dtypes


@settings(max_examples=settings().max_examples // 2)
@given(
    dtype=st.sampled_from(DTYPES),
    seq_q=st.integers(1, 70),
    seq_k=st.integers(1, 700),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 8, 16, 20]),
    dim=st.sampled_from([5, 32, 70]),
    count=st.integers(1, 300),
    block=st.sampled_from([1, 1, 3, 32]),
    noise=st.sampled_from([0.02, 0.3, 100]),
    by_head=st.booleans(),
    names=st.sampled_from([*SINGLE, *COMBINED, "causal+dropout"]),
    threads=st.sampled_from([1, 2, 5]),
)
def test_any_call(cpu, dtype, seq_q, seq_k, kv_heads, group, dim, count, block, noise, by_head, names, threads):
    torch.manual_seed(seq_k)
    foveal.set_num_threads(threads)
    q, k, v = cpu.qkv(dtype, batch=1, seq_q=seq_q, seq_k=seq_k, heads=group * kv_heads, kv_heads=kv_heads, dim=dim)
    lists = choose((1, seq_q, kv_heads if by_head else 1), seq_k, count, block, noise)
    lists = untidy(lists) if count % 2 else lists
    check_gradients(cpu, q, k, v, indices=lists, index_block=block, lse=True, **make_options(cpu, names, q, k))


@dtypes(*BOTH_WIDTHS)
@pytest.mark.parametrize("noise", [0.1, 100], ids=["alike", "unrelated"])
def test_the_threads_change_no_bit(cpu, noise, dtype):
    qkv, lists = cpu.qkv(dtype, seq_q=40, seq_k=3000, dim=32), choose((2, 40), 3000, 1100, noise=noise)
    results = []
    for threads in 1, 7:
        foveal.set_num_threads(threads)
        results.append(foveal.attention(*qkv, indices=lists, causal=True))
    assert_identical(*results)


@dtypes(torch.bfloat16)
def test_more_heads_than_a_tile_has_rows(cpu, dtype):
    qkv = cpu.qkv(dtype, batch=1, seq_q=3, seq_k=50, heads=700, kv_heads=1, dim=8)
    check_gradients(cpu, *qkv, indices=choose((1, 3), 50, 9, noise=100))


def test_a_list_that_is_far_longer_than_the_sampled_one(cpu):
    lists = torch.full((1, 40, 9000), -1)
    lists[..., :600], lists[0, -1] = torch.arange(600), torch.randperm(9000)
    check_attention(cpu, *cpu.qkv(torch.float32, batch=1, seq_q=40, seq_k=9000, dim=8), indices=lists)


@dtypes(*BOTH_WIDTHS)
@pytest.mark.parametrize("noise", [0.1, 100], ids=["alike", "unrelated"])
def test_huge_scores_round_alike_in_both_passes(cpu, noise, dtype):
    q, k, v = cpu.qkv(dtype, batch=1, seq_q=20, seq_k=900, heads=8)
    check_gradients(cpu, q * 1e4, k * 1e4, v, indices=choose((1, 20), 900, 60, noise=noise))


def test_a_mask_whose_gradient_is_divided(cpu):
    q, k, v = cpu.qkv(torch.float32, batch=1, seq_q=200, seq_k=700, heads=3, kv_heads=1, dim=8)
    for noise in 0.1, 100:
        check_gradients(cpu, q, k, v, indices=choose((1, 200), 700, 40, noise=noise), mask=cpu.randn(200, 700))


@dtypes(*BOTH_WIDTHS)
def test_columns_that_are_not_contiguous(cpu, dtype):
    q, k, v = (x[..., ::2] for x in cpu.qkv(dtype, seq_q=3))
    check_gradients(cpu, q, k, v, indices=choose((2, 3), 290, 40, noise=100))


def test_lists_that_begin_alike_are_told_apart_by_functions(cpu):
    lists = torch.tensor([[[[0, 5, 9], [0, 6, 8]]]])
    options = {"score_mod": lambda s, b, h, q, k: s + (q - k) % 3, "mask_mod": lambda b, h, q, k: (q + k) % 4 != 1}
    check_attention(cpu, *cpu.qkv(torch.float32, batch=1, seq_q=1), indices=lists, **options)


def test_keys_that_would_not_fit_in_memory(cpu):
    q, k, v = cpu.qkv(torch.float32, batch=1, seq_q=40, seq_k=1)
    lists = torch.randint(2**28, (1, 40, 100))
    out = foveal.attention(q, k.expand(1, 2**28, -1, -1), v.expand(1, 2**28, -1, -1), indices=lists, causal=True)
    torch.testing.assert_close(out, v.repeat_interleave(2, 2).expand_as(out))
