"""Inputs that have broken other attention kernels, at the sizes that did."""

from math import inf, nan

import pytest
import torch

import foveal
from harness import reference
from harness.accuracy import assert_accurate, assert_identical, check_attention, run
from harness.backends import CPU_BACKENDS, SIMULATOR
from harness.gradients import check_gradients, random_upstream


def assert_near(result, expected):
    torch.testing.assert_close(result, torch.as_tensor(expected).to(result).expand_as(result), rtol=2e-6, atol=2e-6)


def assert_attention_over(result, q, k, v, **options):
    assert_accurate(result, lambda dtype: reference.attention(q, k, v, dtype, **options), v)


def equal_scores(backend, seq_q, values):
    q, k, v = backend.qkv(torch.float32, batch=1, seq_q=seq_q, seq_k=len(values), heads=1, kv_heads=1, dim=8)
    return q.zero_(), k, v.copy_(backend.tensor(values)[:, None, None])


def test_a_nan_query_gives_a_nan_row_and_changes_no_other(backend):
    q, k, v = backend.qkv(torch.float32, batch=2, seq_q=16, seq_k=16, heads=4, kv_heads=4, dim=8)
    expected, _ = run(backend, foveal.attention, q, k, v)
    q[1, 5, 2] = expected[1, 5, 2] = nan
    assert_identical(run(backend, foveal.attention, q, k, v)[0], expected)


def test_float32_is_not_rounded_to_fewer_bits(backend):
    q, k, v = backend.qkv(torch.float32, batch=1, seq_q=128, seq_k=128, heads=2, kv_heads=2)
    out, _ = check_attention(backend, q, k, v)
    expected, _ = reference.attention(q, k, v)
    assert (out - expected).norm() / expected.norm() < 1.5e-6


def test_leading_tiles_hidden_by_an_additive_mask(backend):
    q, k, v = backend.qkv(torch.float32, seq_q=4, seq_k=1024)
    mask = backend.tensor([-inf] * 600 + [0.0] * 424)
    assert_attention_over(run(backend, foveal.attention, q, k, v, mask=mask), q, k[:, 600:], v[:, 600:])


def test_a_nan_key_hidden_by_a_boolean_mask(backend):
    q, k, v = backend.qkv(torch.float32, seq_q=3, seq_k=4, dim=8)
    k[:, 2] = nan
    mask = backend.tensor([True, True, False, True])
    assert_attention_over(run(backend, foveal.attention, q, k, v, mask=mask), q, k[:, mask], v[:, mask])


def test_a_mask_row_that_is_all_false(backend):
    mask = backend.rand(6, 10) < 0.8
    mask[-1] = False
    out, lse = check_attention(backend, *backend.qkv(torch.float32, seq_q=6, seq_k=10, dim=8), mask=mask)
    assert (out[:, -1] == 0).all()
    assert (lse[..., -1] == -inf).all()


def test_a_mask_row_that_is_all_false_adds_to_no_gradient(backend):
    q, k, v = backend.qkv(torch.float32, seq_q=6, seq_k=10, dim=8)
    mask = backend.rand(6, 10) < 0.8
    mask[-1] = False
    upstream = random_upstream(backend, q, v, lse=True)
    gradients = check_gradients(backend, q, k, v, mask=mask, upstream=upstream)
    assert not gradients["q"][:, -1].any()
    upstream[0][:, -1] = upstream[1][..., -1] = 1e30
    assert_identical(check_gradients(backend, q, k, v, mask=mask, upstream=upstream), gradients)


def test_causal_with_more_queries_than_keys(backend):
    out, lse = run(backend, foveal.attention, *equal_scores(backend, 5, [1, 3]), causal=True)
    assert_near(out[0, :, 0].T, [0, 0, 0, 1, 2])
    assert (lse[..., :3] == -inf).all()


def test_gradients_of_causal_with_more_queries_than_keys(backend):
    gradients = check_gradients(backend, *equal_scores(backend, 5, [1, 3]), causal=True, lse=True)
    assert not gradients["q"][:, :3].any()


@pytest.mark.parametrize(("align", "expected"), [("bottom_right", [1.5, 2]), ("top_left", [0, 0.5])])
def test_causal_with_fewer_queries_than_keys(backend, align, expected):
    out, _ = run(backend, foveal.attention, *equal_scores(backend, 2, range(5)), causal=True, align=align)
    assert_near(out[0, :, 0].T, expected)


def test_a_window_of_two_sees_three_keys(backend):
    out, _ = run(backend, foveal.attention, *equal_scores(backend, 6, range(6)), window=(2, 0))
    assert_near(out[0, :, 0].T, [0, 0.5, 1, 2, 3, 4])


@pytest.mark.large
def test_more_batch_rows_than_a_grid_axis_holds(backend):
    dim = 8 if backend in CPU_BACKENDS else 64
    check_attention(backend, *backend.qkv(torch.float16, batch=65536, seq_q=4, seq_k=4, heads=2, dim=dim))


@pytest.mark.large
def test_gradients_of_more_batch_rows_than_a_grid_axis_holds(backend):
    check_gradients(backend, *backend.qkv(torch.float16, batch=65536, seq_q=4, seq_k=4, heads=1, kv_heads=1, dim=8))


def test_k_and_v_of_different_lengths(backend):
    with pytest.raises(ValueError, match=r"k is \[1, 5, 1, 8\] and v is \[1, 6, 1, 8\]"):
        foveal.attention(backend.randn(1, 3, 1, 8), backend.randn(1, 5, 1, 8), backend.randn(1, 6, 1, 8))


def test_the_default_scale_comes_from_dim_not_dim_v(backend):
    q, k, v = backend.qkv(torch.float32, batch=1, seq_q=12, seq_k=12, heads=2, dim=32, dim_v=24)
    result = run(backend, foveal.attention, q, k, v)
    assert result[0].shape == (1, 12, 2, 24)
    assert_attention_over(result, q, k, v, scale=32**-0.5)


@pytest.mark.parametrize("seq_q", [64, 130])
def test_key_positions_beyond_16_bits(backend, seq_q):
    heads = 40 if backend.is_gpu else 1  # enough to take the kernel for long prompts
    q, k, v = backend.qkv(torch.bfloat16, batch=1, seq_q=seq_q, seq_k=33024, heads=heads, kv_heads=1)
    mask = backend.tensor([-inf] * 32824 + [0.0] * 200, torch.bfloat16)
    assert_attention_over(run(backend, foveal.attention, q, k, v, mask=mask), q, k[:, -200:], v[:, -200:])


def test_every_second_element_of_the_last_axis(backend):
    views = [backend.randn(2, 9, 2, 32)[..., ::2] for _ in range(3)]
    assert_near(check_attention(backend, *views)[0], foveal.attention(*(x.contiguous() for x in views)))


def test_k_and_v_as_halves_with_a_mask_off_alignment(backend):
    q = backend.randn(1, 1, 1, 128)
    k, v = backend.randn(1, 19, 1, 256).chunk(2, -1)
    mask = backend.randn(20)[1:]
    out, _ = check_attention(backend, q, k, v, mask=mask)
    assert_near(out, foveal.attention(q, k.contiguous(), v.contiguous(), mask=mask.clone()))


@pytest.mark.large
def test_mask_entries_past_2_to_the_31(backend):
    if backend is SIMULATOR:
        pytest.skip("half a billion matrix operations; test_metal.py reaches such offsets with few")
    length = 46400
    q, k, v = backend.qkv(torch.float16, batch=1, seq_q=length, seq_k=length, heads=1, kv_heads=1)
    mask = torch.zeros(1, 1, length, length, dtype=torch.bool, device=backend.device)
    mask[..., -100:, :] = backend.rand(100, length) < 0.5
    out, lse = run(backend, foveal.attention, q, k, v, mask=mask)
    assert_attention_over((out[:, -100:], lse[..., -100:]), q[:, -100:], k, v, mask=mask[..., -100:, :])
    assert not out[:, :-100].any()


def test_a_batch_row_taken_from_larger_tensors(backend):
    views = [x[1:] for x in backend.qkv(torch.float16, batch=2, seq_q=8, seq_k=8, heads=2)]
    assert_identical(check_attention(backend, *views)[0], foveal.attention(*(x.clone() for x in views)))


def test_a_float32_mask_under_bfloat16_autocast(backend):
    q, k, v = backend.qkv(torch.bfloat16, batch=1, seq_q=64, seq_k=64, heads=8, kv_heads=8, dim=32)
    mask = backend.randn(64, 64)
    with torch.autocast(backend.device, torch.bfloat16):
        result = run(backend, foveal.attention, q, k, v, mask=mask)
    assert_attention_over(result, q, k, v, mask=mask)
