"""The kernels that only some sizes get. Each test says which, so that a change of plan cannot leave one untested."""

import os
from math import inf, nan

import pytest
import torch

import foveal
from foveal import _core
from harness.accuracy import assert_identical, check_attention, check_varlen
from harness.gradients import check_gradients
from harness.options import EVERYTHING, make_options


def assert_plan(gpu, words, family="hopper"):
    """Hopper's plans go by an H100's number of SMs. The general family's are the same on every GPU."""
    device = torch.cuda.get_device_properties()
    is_h100 = (device.major, device.multi_processor_count) == (9, 132) and not os.environ.get("FOVEAL_CUDA_EMULATE")
    if family == "general" or (is_h100 and gpu.name == "cuda"):
        assert _core.last_kernel().startswith(f"cuda {family}")
        assert words in _core.last_kernel()


def options_for(gpu, names, q, k):
    """A padding mask hides the same keys from all of a sequence's queries."""
    if not names.endswith("padding"):
        return make_options(gpu, names, q, k)
    visible = gpu.rand(len(q), 1, 1, k.shape[1]) < 0.8
    bias = gpu.randn(*visible.shape, dtype=q.dtype).masked_fill(~visible, -inf)
    return {"mask": bias if names == "additive_padding" else visible}


@pytest.mark.parametrize(
    ("names", "dim", "dtype", "rows"),
    [
        ("plain", 64, torch.bfloat16, 256),
        ("causal+sinks", 64, torch.float16, 256),
        ("window+softcap+key_range", 64, torch.bfloat16, 256),
        ("causal+alibi", 64, torch.bfloat16, 192),
        ("dropout", 64, torch.bfloat16, 192),
        ("bool_mask", 64, torch.bfloat16, 192),
        ("padding", 64, torch.bfloat16, 192),
        ("additive_padding", 64, torch.float16, 192),
        ("causal+offsets", 128, torch.bfloat16, 192),
    ],
)
def test_a_call_that_fills_the_gpu_has_tall_tiles(gpu, names, dim, dtype, rows):
    q, k, v = gpu.qkv(dtype, batch=66, seq_q=rows - 14, seq_k=570, dim=dim)
    options = options_for(gpu, names, q, k)
    check_attention(gpu, q, k, v, **options)
    assert_plan(gpu, f" {rows}x")
    check_gradients(gpu, q, k, v, lse=True, **options)


@pytest.mark.parametrize(
    ("names", "dim", "seq_k", "dtype"),
    [
        ("plain", 128, 9001, torch.bfloat16),
        ("causal+sinks", 128, 9001, torch.bfloat16),
        ("causal+offsets+key_range", 128, 9001, torch.bfloat16),
        ("causal+alibi+dropout", 64, 9001, torch.float16),
        ("padding", 72, 9002, torch.bfloat16),
    ],
)
def test_few_tiles_split_their_keys(gpu, names, dim, seq_k, dtype):
    q, k, v = gpu.qkv(dtype, seq_k=seq_k, dim=dim)
    options = options_for(gpu, names, q, k)
    check_attention(gpu, q, k, v, **options)
    assert_plan(gpu, "splits")
    check_gradients(gpu, q, k, v, **options)


@pytest.mark.large
def test_a_split_may_have_several_segments(gpu):
    check_attention(gpu, *gpu.qkv(torch.bfloat16, batch=1, seq_q=65, seq_k=70000, heads=33, kv_heads=1, dim=128))
    assert_plan(gpu, "in 4 splits")


def test_splits_keep_the_largest_values_finite(gpu):
    q, k, v = gpu.qkv(torch.bfloat16, seq_k=9001, dim=128)
    largest = torch.finfo(v.dtype).max
    out = foveal.attention(8 * q, k, v.fill_(largest))
    assert (out.double() / largest - 1).abs().max() <= torch.finfo(v.dtype).eps
    assert_plan(gpu, "splits")


@pytest.mark.parametrize(
    ("names", "seq_q", "seq_k", "dim", "kv_heads"),
    [
        ("plain", 7, 7, 64, 4),
        ("causal", 25, 25, 64, 4),
        ("causal+offsets+key_range+sinks", 50, 50, 64, 2),
        ("additive_mask", 49, 49, 32, 4),
        ("padding", 30, 32, 32, 4),
        ("window+dropout", 64, 64, 80, 4),
        (EVERYTHING, 20, 60, 64, 2),
    ],
)
def test_many_short_sequences(gpu, names, seq_q, seq_k, dim, kv_heads):
    q, k, v = gpu.qkv(torch.bfloat16, batch=200, seq_q=seq_q, seq_k=seq_k, dim=dim, kv_heads=kv_heads)
    options = options_for(gpu, names, q, k)
    check_attention(gpu, q, k, v, **options)
    assert_plan(gpu, f"x{max(16, 1 << (seq_k - 1).bit_length())}", "general")
    check_gradients(gpu, q, k, v, lse=True, **options)
    assert_plan(gpu, "fused backward", "general")


@pytest.mark.parametrize(
    ("names", "longest", "dim", "kv_heads"),
    [("plain", 30, 32, 16), ("causal+dropout", 90, 64, 8), ("window+sinks", 110, 80, 16)],
)
def test_short_packed_sequences_have_a_pass_of_their_own(gpu, names, longest, dim, kv_heads):
    """Long ones lie among them, and some rows are in no sequence."""
    lengths = [70, 700, 64, 65, *(i * 37 % longest for i in range(260)), 3]
    keys = [*lengths[:5], 300, *lengths[6:]]
    q, k, v, *boundaries = gpu.packed(torch.bfloat16, lengths, keys, heads=16, kv_heads=kv_heads, dim=dim)
    inputs = q, k, v, *(x[1:-1] for x in boundaries)
    options = make_options(gpu, names, q, k, len(lengths) - 2)
    check_varlen(gpu, *inputs, **options)
    assert_plan(gpu, " 128x64")
    check_gradients(gpu, *inputs, **options)


@pytest.mark.parametrize(
    ("batch", "seq_q", "seq_k", "dim"), [(200, 77, 77, 64), (200, 90, 90, 40), (200, 128, 128, 64), (2, 3000, 77, 96)]
)
def test_a_tile_with_all_the_keys_gives_repeatable_gradients(gpu, batch, seq_q, seq_k, dim):
    inputs = gpu.qkv(torch.float16, batch=batch, seq_q=seq_q, seq_k=seq_k, dim=dim)
    upstream = torch.randn_like(inputs[0]), None
    first = check_gradients(gpu, *inputs, upstream=upstream, causal=True, deterministic=True)
    assert_plan(gpu, "fused backward", "general")
    assert_identical(check_gradients(gpu, *inputs, upstream=upstream, causal=True, deterministic=True), first)


def test_queries_before_the_first_key_get_no_gradient_from_a_nan_in_it(gpu):
    q, k, v = (x.requires_grad_() for x in gpu.qkv(torch.bfloat16, seq_q=300, seq_k=44))
    out = foveal.attention(q, k.index_fill(1, gpu.indices([0], torch.int64), nan), v, causal=True)
    (gradient,) = torch.autograd.grad(out, q, torch.ones_like(out))
    assert not gradient[:, :256].any()
    assert gradient[:, 256:].isnan().all()


@pytest.mark.parametrize(("names", "dim", "dim_v"), [("causal", 128, 128), ("causal+key_range", 56, 40)])
def test_the_query_heads_of_a_long_causal_group_go_apart(gpu, names, dim, dim_v):
    q, k, v = gpu.qkv(torch.bfloat16, seq_q=1300, seq_k=1300, heads=18, kv_heads=3, dim=dim, dim_v=dim_v)
    check_gradients(gpu, q, k, v, **make_options(gpu, names, q, k))
    assert_plan(gpu, "by query heads")


def test_they_go_apart_in_a_packed_batch(gpu):
    inputs = gpu.packed(torch.bfloat16, [1500, 1400], [1500, 1400], heads=12, kv_heads=3, dim=128)
    check_gradients(gpu, *inputs, causal=True)
    assert_plan(gpu, "by query heads")
