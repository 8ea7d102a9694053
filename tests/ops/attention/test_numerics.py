"""Scores that fit float32 give a finite, right result, however large, negative or uneven, and however long the row."""

import math

import pytest
import torch

import foveal
from harness import reference
from harness.accuracy import assert_accurate, check_attention, run
from harness.backends import SIMULATOR
from harness.options import make_options
from harness.parameters import dtypes, with_dtypes
from harness.profiles import PROFILES, inputs_with_scores

pytestmark = pytest.mark.dtypes_differ

WIDE_RANGE = (torch.bfloat16, torch.float32)
prefill_and_decode = pytest.mark.parametrize(("seq_q", "seq_k"), [(150, 700), (1, 3000)], ids=["prefill", "decode"])


def assert_mean_of_v(out, v):
    """For heads that are not grouped."""
    mean = v.double().mean(1, keepdim=True).expand_as(out)
    torch.testing.assert_close(out.double(), mean, rtol=torch.finfo(v.dtype).eps, atol=2e-6)


@prefill_and_decode
@pytest.mark.parametrize("sign", [1, -1], ids=["positive", "negative"])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.bfloat16, 1e5), (torch.float32, 1e5), (torch.float16, 6e4), (torch.bfloat16, 1e17), (torch.float32, 1e17)],
    ids=str,
)
def test_huge_equal_scores(backend, dtype, value, sign, seq_q, seq_k):
    """With scale * s - scale * max as one fused step, the rounding of the second product overflows the exponential."""
    q, k, v = backend.qkv(dtype, seq_q=seq_q, seq_k=seq_k, heads=2)
    q.fill_(value)
    k.fill_(sign * value)
    out, lse = run(backend, foveal.attention, q, k, v)
    assert_mean_of_v(out, v)
    score = 8 * q.flatten()[0].item() * k.flatten()[0].item()
    torch.testing.assert_close(lse, torch.full_like(lse, score), rtol=4e-6, atol=0)


@prefill_and_decode
@pytest.mark.parametrize("causal", [False, True], ids=["plain", "causal"])
@with_dtypes("low, high", [(-9e30, -2e30), (2e30, 9e30), (-3.3e38, -2.5e38), (-3.3e38, 3.3e38)], gpu=WIDE_RANGE)
def test_scores_at_the_ends_of_float32(backend, low, high, causal, seq_q, seq_k, dtype):
    """No finite stand-in for -inf lies below these, and the last two overflow when multiplied by log2(e)."""
    q, k, v = backend.qkv(dtype, batch=1, seq_q=seq_q, seq_k=seq_k, heads=2)
    q.zero_()[..., 0] = 2.0**10
    k[..., 0] = (low + (high - low) * backend.rand(seq_k, 2).double()) / 2.0**115
    check_attention(backend, q, k, v, causal=causal, scale=2.0**105)


@prefill_and_decode
@dtypes(*WIDE_RANGE)
def test_products_below_minus_1e30(backend, seq_q, seq_k, dtype):
    q, k, v = backend.qkv(dtype, batch=1, seq_q=seq_q, seq_k=seq_k, heads=2)
    q.zero_()[..., 0] = 2.0**55
    k[..., 0] = -(2.0**50) * torch.randint(1, 200, (seq_k, 2)).to(k)
    check_attention(backend, q, k, v, causal=True)


@prefill_and_decode
@pytest.mark.parametrize(
    ("dtype", "mask_dtype"),
    [(torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.float32, torch.float32)],
    ids=str,
)
def test_a_mask_of_the_lowest_value_hides_nothing(backend, dtype, mask_dtype, seq_q, seq_k):
    q, k, v = backend.qkv(dtype, batch=3, seq_q=seq_q, seq_k=seq_k, heads=2)
    mask = torch.full((3, 1, 1, seq_k), torch.finfo(mask_dtype).min, dtype=mask_dtype, device=backend.device)
    mask[1, ..., :100] = 0
    mask[2, ..., -100:] = 0
    out, _ = check_attention(backend, q, k, v, mask=mask)
    assert_mean_of_v(out[:1], v[:1])


@dtypes(gpu=[torch.float16])
def test_a_mask_of_the_lowest_value_does_not_reveal_hidden_keys(backend, dtype):
    q, k, v = backend.qkv(dtype)
    mask = torch.full((290,), torch.finfo(torch.float32).min, device=backend.device)
    check_attention(backend, q, k, v, mask=mask, causal=True)


@dtypes(gpu=WIDE_RANGE)
def test_a_mask_of_the_highest_value_picks_its_keys(backend, dtype):
    mask = (backend.rand(150, 290) < 0.02).float() * torch.finfo(torch.float32).max
    check_attention(backend, *backend.qkv(dtype), mask=mask)


@prefill_and_decode
@pytest.mark.parametrize("profile", PROFILES)
@dtypes()
def test_the_maximum_moves_along_the_row(backend, profile, seq_q, seq_k, dtype):
    inputs = inputs_with_scores(backend, dtype, seq_q, PROFILES[profile](torch.arange(seq_k)))
    check_attention(backend, *inputs)
    check_attention(backend, *inputs, causal=True)


@with_dtypes("dim, sharpness", [(64, 4), (64, 40), (128, 10), (256, 10)], gpu=[torch.bfloat16])
def test_sharply_peaked_scores(backend, dim, sharpness, dtype):
    q, k, v = backend.qkv(dtype, batch=1, seq_k=900, dim=dim)
    check_attention(backend, sharpness * q, k, v)


@dtypes()
def test_rows_of_very_different_sizes_share_a_tile(backend, dtype):
    q, k, v = backend.qkv(dtype)
    loud = q.clone()
    loud[:, 1::2] *= 1000
    out, lse = run(backend, foveal.attention, loud, k, v)
    assert out.isfinite().all()
    assert_accurate((out[:, ::2], lse[..., ::2]), lambda dtype: reference.attention(q[:, ::2], k, v, dtype), v)


@pytest.mark.parametrize("names", ["plain", "causal", "additive_mask", "softcap", "sinks"])
@with_dtypes("scale", [0.0, -0.125, -30.0, 1e-30], gpu=WIDE_RANGE)
def test_zero_negative_and_tiny_scales(backend, scale, names, dtype):
    q, k, v = backend.qkv(dtype, batch=1)
    check_attention(backend, q, k, v, scale=scale, **make_options(backend, names, q, k))


@dtypes(gpu=WIDE_RANGE)
def test_softcap_saturates_huge_scores(backend, dtype):
    q, k, v = backend.qkv(dtype)
    q.zero_()[..., 0] = 1
    check_attention(backend, q, k, v, scale=1e30, softcap=5.0)


@dtypes(gpu=WIDE_RANGE)
def test_steep_alibi_slopes(backend, dtype):
    slopes = backend.tensor([50.0, -50.0, 1e30, 0.0])
    check_attention(backend, *backend.qkv(dtype), alibi_slopes=slopes)


@with_dtypes("factor", [2.0**-60, 2.0**60], gpu=WIDE_RANGE)
def test_q_and_k_of_opposite_magnitudes(backend, factor, dtype):
    q, k, v = backend.qkv(dtype)
    factor = factor if dtype != torch.float16 else factor**0.1
    check_attention(backend, q * factor, k / factor, v)


@prefill_and_decode
@pytest.mark.parametrize("profile", ["creeping", "small_steps", "steps_near_overflow", "all_low"])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float16, 1e4),
        (torch.bfloat16, 1e30),
        (torch.float32, 1e30),
        (torch.bfloat16, 1e-25),
        (torch.float32, 1e-25),
    ],
    ids=str,
)
def test_large_and_small_values(backend, dtype, size, profile, seq_q, seq_k):
    """Weights taken against a stale or guessed maximum leave less room for the values."""
    q, k, v = inputs_with_scores(backend, dtype, seq_q, PROFILES[profile](torch.arange(seq_k)))
    check_attention(backend, q, k, v * size)


def check_long_rows(backend, q, k, v):
    """For one head. A GPU splits the keys of a few long rows, so there it also runs as many heads, which are not."""
    check_attention(backend, q, k, v)
    if backend.is_gpu and q.shape[1] > 1:
        out, lse = run(backend, foveal.attention, q.repeat(1, 1, 300, 1), k, v)
        assert_accurate((out[:, :, -1:], lse[:, -1:]), lambda dtype: reference.attention(q, k, v, dtype), v)


@pytest.mark.large
@with_dtypes("seq_q", [1, 70], gpu=[torch.bfloat16, torch.float32, torch.float16])
def test_very_long_rows(backend, seq_q, dtype):
    """Values with a mean show a sum that stalls or drifts, which zero-mean values would hide."""
    q, k, v = backend.qkv(dtype, batch=1, seq_q=seq_q, seq_k=300_000, heads=1, kv_heads=1)
    check_long_rows(backend, q, k, v + 1)


@pytest.mark.large
@dtypes()
def test_many_small_weights_add_up(backend, dtype):
    """One key leads by 10, and the rest together outweigh it. Their weights are below float16's normal range."""
    q, k, v = inputs_with_scores(backend, dtype, 70, 10 * (torch.arange(30_000) == 0))
    check_long_rows(backend, q[:, :, :1], k[:, :, :1], v[:, :, :1] + 1)


@pytest.mark.large
@pytest.mark.parametrize("leader", [0, -1])
def test_float32_keeps_weights_too_small_for_the_running_sum(backend, leader):
    """Dozens of the other keys together are below the sum's last bit. There are too many rows for keys to be split."""
    keys, behind = 65536, 19.0
    queries = 256 if backend is SIMULATOR else 20000  # Metal splits these keys the same way for both.
    q, k, v = (backend.tensor(torch.zeros(1, rows, 1, 8)) for rows in (queries, keys, keys))
    q[..., 0], k[:, leader, :, 0] = 1, behind
    v[..., 0], v[:, leader, :, 0], v[..., 1] = 1, 0, 1
    out, lse = foveal.attention(q, k, v, scale=1.0, return_lse=True)
    rest = (keys - 1) * math.exp(-behind)
    assert (out[..., 0] * (1 + rest) / rest - 1).abs().max() < 1e-5
    assert (out[..., 1] - 1).abs().max() < 1e-5
    assert (lse - behind - math.log1p(rest)).abs().max() < 2e-5
