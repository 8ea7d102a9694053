"""A mean of finite values is finite and right, up to the largest of each dtype. Infinities and NaN still show."""

from math import inf, nan

import pytest
import torch

import foveal
from harness import reference
from harness.accuracy import assert_accurate, run
from harness.paging import FP8, Batch
from harness.parameters import dtypes, with_dtypes
from harness.profiles import inputs_with_scores

pytestmark = pytest.mark.dtypes_differ

prefill_and_decode = pytest.mark.parametrize(("seq_q", "seq_k"), [(130, 700), (1, 3000)], ids=["prefill", "decode"])


def fill_with_largest(v, dtype=None):
    """The columns take turns: the largest value, the lowest, either at random, and ordinary values."""
    largest = torch.finfo(dtype or v.dtype).max
    v[..., 0::4], v[..., 1::4] = largest, -largest
    v[..., 2::4] = v[..., 2::4].sign() * largest
    return v


def assert_close_by_column(out, expected, v, working_dtype=None):
    """Within a few roundings of the largest value in each column. Plain PyTorch overflows, and is no yardstick."""
    __tracebackhide__ = True
    size = v.double().nan_to_num(0, 0, 0).abs().flatten(0, -2).amax(0)
    tolerance = max(2 * torch.finfo(working_dtype or out.dtype).eps, 2e-5)
    torch.testing.assert_close(out.double() / size, expected / size, rtol=0, atol=tolerance, equal_nan=True)


def check(backend, q, k, v, **options):
    __tracebackhide__ = True
    out, _ = run(backend, foveal.attention, q, k, v, **options)
    assert_close_by_column(out, reference.attention(q, k, v, **options)[0], v)


@prefill_and_decode
@with_dtypes("sharpness", [0, 1, 3], gpu=[torch.bfloat16, torch.float16, torch.float32])
def test_the_largest_values(backend, sharpness, seq_q, seq_k, dtype):
    q, k, v = backend.qkv(dtype, batch=1, seq_q=seq_q, seq_k=seq_k, heads=2)
    check(backend, sharpness * q, k, fill_with_largest(v))
    check(backend, sharpness * q, k, v, causal=True, sinks=backend.randn(2))


@with_dtypes("dim", [33, 128, 256])
def test_the_largest_values_in_other_heads(backend, dim, dtype):
    q, k, v = backend.qkv(dtype, batch=1, seq_q=130, heads=1, kv_heads=1, dim=dim)
    check(backend, 3 * q, k, fill_with_largest(v))


@pytest.mark.parametrize("leaders", [slice(100, 101), slice(0, 150)], ids=["one", "many"])
@dtypes(torch.bfloat16, torch.float32)
def test_the_largest_values_at_keys_that_lead_by_any_margin(backend, leaders, dtype):
    """A softmax whose maximum is stale or guessed gives these keys weights over 1. Each query has its own margin."""
    q, k, v = backend.qkv(dtype, batch=1, seq_q=2000, seq_k=256, heads=1, kv_heads=1)
    q.zero_()[0, :, 0, 0] = backend.tensor(torch.arange(2000) // 32)
    k.zero_()[0, leaders, 0, 0] = 8
    fill_with_largest(v[:, leaders])
    check(backend, q, k, v)


@pytest.mark.large
@with_dtypes("seq_q", [1, 70], gpu=[torch.bfloat16, torch.float32])
def test_the_largest_values_in_rows_of_many_segments(backend, seq_q, dtype):
    """The last keys of each segment, which CUDA takes first, trail by as much as its optimistic softmax allows."""
    keys = torch.arange(6 * 16384)
    q, k, v = inputs_with_scores(backend, dtype, seq_q, -28 * (keys % 16384 >= 16384 - 128))
    q, k, v = q[:, :, :1], k[:, :, :1], fill_with_largest(v[:, :, :1])
    q[..., 1:] = 0
    q[0, :, 0, 0] = backend.tensor(torch.linspace(7.5, 8.5, seq_q))
    heads = 300 if backend.is_gpu else 1  # A GPU splits the keys of fewer rows.
    out, lse = run(backend, foveal.attention, q.repeat(1, 1, heads, 1), k, v)
    expected, expected_lse = reference.attention(q, k, v)
    assert_close_by_column(out[:, :, -1:], expected, v)
    torch.testing.assert_close(lse[:, -1:].double(), expected_lse, rtol=0, atol=1e-3)


@dtypes()
def test_the_largest_values_in_a_packed_batch(backend, dtype):
    q, k, v, *boundaries = backend.packed(dtype, [130, 1, 70], [300, 600, 70], heads=2)
    inputs = 3 * q, k, fill_with_largest(v), *boundaries
    out, _ = run(backend, foveal.attention_varlen, *inputs, causal=True)
    assert_close_by_column(out, reference.attention_varlen(*inputs, causal=True)[0], v)


def check_paged(batch, **options):
    __tracebackhide__ = True
    plain, v = batch.plain()
    assert_close_by_column(batch.attend(**options)[0], plain(torch.float64)[0], v)


@pytest.mark.parametrize("deterministic", [False, True])
@dtypes()
def test_the_largest_values_in_a_cache(backend, deterministic, dtype):
    batch = Batch(backend, dtype, [1500, 3, 300], [1, 2, 100])
    fill_with_largest(batch.caches.values)
    batch.q *= 3
    check_paged(batch, deterministic=deterministic)


@dtypes()
def test_an_fp8_cache_scaled_to_the_largest_values(backend, dtype):
    stored = FP8["e4m3"]
    scales = {"k_scale": 1.0, "v_scale": torch.finfo(dtype).max / 256}
    batch = Batch(backend, dtype, [1500, 300], [1, 100], stored=stored, scales=scales)
    batch.caches.values.copy_(torch.tensor([256.0, -256.0]).repeat(32))
    batch.q *= 3
    check_paged(batch)


def test_the_largest_float16_values_at_half_precision(backend):
    q, k, v = backend.qkv(torch.float32, batch=1)
    out, _ = run(backend, foveal.attention, q, k, fill_with_largest(v, torch.float16), precision="half")
    assert_close_by_column(out, reference.attention(q, k, v)[0], v, torch.float16)


@with_dtypes("count", [2, 40], gpu=[torch.bfloat16, torch.float16, torch.float32])
def test_merging_the_largest_values(backend, count, dtype):
    outs, lses = fill_with_largest(backend.randn(count, 50, 2, 64, dtype=dtype)), backend.randn(count, 2, 50)
    outs[0, 0, 0, :3] = backend.tensor([-inf, inf, nan])
    out, _ = foveal.merge_attention(outs.unbind(), lses.unbind())
    assert_close_by_column(out, reference.merge_attention(outs, lses)[0], outs)


@prefill_and_decode
@dtypes()
def test_infinities_and_nan_show_beside_the_largest_values(backend, seq_q, seq_k, dtype):
    q, k, v = backend.qkv(dtype, batch=1, seq_q=seq_q, seq_k=seq_k, heads=2)
    fill_with_largest(v)[0, 300, 1, 4:8] = backend.tensor([inf, -inf, nan, inf])
    out, _ = run(backend, foveal.attention, q / 4, k, v)
    expected, _ = reference.attention(q / 4, k, v)
    if backend.is_gpu and dtype == torch.float32:  # Splitting infinity into two TF32 parts gives NaN.
        expected[expected.isinf()] = nan
    assert_close_by_column(out, expected, v)


@dtypes()
def test_dropout_overflows_where_the_true_result_does(backend, dtype):
    q, k, v = backend.qkv(dtype, batch=1, seq_k=1)
    options = {"dropout_p": 0.5, "seed": 1}
    out, _ = run(backend, foveal.attention, q, k, v.fill_(torch.finfo(dtype).max), **options)
    assert torch.equal(out, reference.attention(q, k, v, **options)[0].to(dtype))
    assert out.isinf().any()


@prefill_and_decode
def test_room_for_the_largest_values_costs_tiny_ones_nothing(backend, seq_q, seq_k):
    q, k, v = backend.qkv(torch.float32, batch=1, seq_q=seq_q, seq_k=seq_k, heads=2)
    v *= 1e-28
    assert_accurate(run(backend, foveal.attention, q, k, v), lambda dtype: reference.attention(q, k, v, dtype), v)
