"""Masks that hide whole blocks or leave them alone, in calls large enough for a GPU to look for such blocks."""

from math import inf, nan

import pytest
import torch

import foveal
from harness.accuracy import assert_identical, check_attention
from harness.gradients import check_gradients
from harness.parameters import dtypes, with_dtypes

pytestmark = pytest.mark.large


def patchwork(backend, *shape, side=300):
    """Squares that are hidden or not, in which a few single scores are the other way."""
    squares = backend.rand(*shape[:-2], *(-(-length // side) for length in shape[-2:])) < 0.4
    mask = squares.repeat_interleave(side, -2).repeat_interleave(side, -1)[..., : shape[-2], : shape[-1]]
    return mask ^ (backend.rand(*shape) < 1e-5)


def as_dtype(mask, dtype):
    return mask if dtype == torch.bool else torch.where(mask, 0, -inf).to(dtype)


@pytest.mark.parametrize("seq_k", [2048, 2101])
@with_dtypes("mask_dtype", ["bool", "float32", "bfloat16", "float16"], gpu=[torch.bfloat16])
def test_each_dtype_of_mask(gpu, mask_dtype, seq_k, dtype):
    mask = as_dtype(patchwork(gpu, 1100, seq_k), getattr(torch, mask_dtype))
    if mask.is_floating_point():
        mask[::401, ::509] = 7
    check_attention(gpu, *gpu.qkv(dtype, seq_q=1100, seq_k=seq_k), mask=mask)


@pytest.mark.parametrize("shape", [(2, 4, 1100, 2048), (4, 1100, 2048), (2, 1, 1, 2048), (1100, 1)], ids=str)
@dtypes(torch.bfloat16)
def test_each_broadcast(backend, shape, dtype):
    check_attention(backend, *backend.qkv(dtype, seq_q=1100, seq_k=2048), mask=patchwork(backend, *shape))


def test_gradients_of_keys_that_later_queries_return_to(cpu, monkeypatch):
    """The CPU stores dK and dV as soon as no query tile is left that sees their keys."""
    monkeypatch.setenv("FOVEAL_TILES", "48x32")
    query, key = torch.arange(700)[:, None], torch.arange(700)
    mask = ((query - key).abs() < 40) & (key // 64 != 7) | (query // 50 == 9) & (key // 20 == 10)
    check_gradients(cpu, *cpu.qkv(torch.float32, seq_q=700, seq_k=700, heads=4, kv_heads=4, dim=16), mask=mask)


@with_dtypes("dim", [64, 128, 256], gpu=[torch.bfloat16])
def test_with_other_ways_to_hide_keys(gpu, dim, dtype):
    inputs, mask = gpu.qkv(dtype, seq_q=1500, seq_k=1600, dim=dim), patchwork(gpu, 1500, 1600)
    check_attention(gpu, *inputs, mask=mask, causal=True)
    check_attention(gpu, *inputs, mask=mask, causal=True, q_offset=gpu.indices([-333, 517]))
    ranges = {"key_start": gpu.indices([0, 777]), "key_end": gpu.indices([1203, 1600])}
    check_attention(gpu, *inputs, mask=mask.T.contiguous().T, window=(901, 55), **ranges)


@with_dtypes("dim", [64, 128], gpu=[torch.bfloat16])
def test_gradients(gpu, dim, dtype):
    inputs = gpu.qkv(dtype, seq_q=2500, seq_k=2560, dim=dim)
    check_gradients(gpu, *inputs, mask=patchwork(gpu, 4, 2500, 2560))
    check_gradients(gpu, *inputs, mask=patchwork(gpu, 2, 1, 1, 2560))
    ranges = {"key_start": gpu.indices([0, 777]), "key_end": gpu.indices([1203, 2560])}
    check_gradients(gpu, *inputs, mask=patchwork(gpu, 2500, 2560), window=(901, 55), **ranges)


@dtypes(torch.bfloat16)
def test_long_rows_that_see_only_a_few_stretches(gpu, dtype):
    mask = torch.zeros(400, 30000, dtype=torch.bool, device=gpu.device)
    mask[:130, :200] = mask[100:250, 16000:17000] = mask[5, -1] = True
    check_attention(gpu, *gpu.qkv(dtype, batch=3, seq_q=400, seq_k=30000), mask=mask)


@dtypes(torch.bfloat16)
def test_a_nan_in_a_hidden_block_reaches_its_row(backend, dtype):
    mask = as_dtype(torch.arange(2048, device=backend.device).expand(1100, -1) < 500, dtype)
    mask[700, 1500] = nan
    out, _ = check_attention(backend, *backend.qkv(dtype, seq_q=1100, seq_k=2048), mask=mask)
    assert out.isnan().any(3).sum() == 2 * 4


@pytest.mark.parametrize(("seq_q", "batch"), [(1100, 2), (3, 700)], ids=["prefill", "decode"])
@with_dtypes("mask_dtype", ["bool", "bfloat16"], gpu=[torch.bfloat16])
def test_hidden_blocks_are_never_loaded(gpu, mask_dtype, seq_q, batch, dtype):
    """A NaN in a value that is only masked reaches its rows, so this fails unless its block is skipped."""
    q, k, v = gpu.qkv(dtype, batch=batch, seq_q=seq_q, seq_k=2048)
    keys = torch.arange(2048, device=gpu.device).expand(seq_q, -1)
    mask = as_dtype((keys < 500) | (keys >= 1700), getattr(torch, mask_dtype))
    expected, _ = check_attention(gpu, q, k, v, mask=mask)
    v[:, 800:1400] = nan
    assert_identical(foveal.attention(q, k, v, mask=mask), expected)


@dtypes(torch.bfloat16)
def test_the_gradient_of_a_mask_that_hides_blocks(gpu, dtype):
    inputs = gpu.qkv(dtype, seq_q=1100, seq_k=2048)
    ranges = {"key_start": gpu.indices([0, 777]), "key_end": gpu.indices([1203, 2048]), "window": (901, 55)}
    for shape, options in ((4, 1100, 2048), {}), ((1100, 2048), ranges):
        check_gradients(gpu, *inputs, mask=gpu.randn(*shape).masked_fill(~patchwork(gpu, *shape), -inf), **options)


def test_a_graph_follows_a_changed_mask(gpu):
    inputs, mask = gpu.qkv(torch.bfloat16, seq_q=1100, seq_k=2048), patchwork(gpu, 1100, 2048)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = foveal.attention(*inputs, mask=mask)
    mask.logical_not_()
    graph.replay()
    assert_identical(out, check_attention(gpu, *inputs, mask=mask)[0])
