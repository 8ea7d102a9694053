"""Mask tensors that hide whole blocks on Metal. tests/cpp/metal/counts_test.cpp counts the work that this saves."""

from math import inf, nan

import pytest
import torch

import foveal
from harness.accuracy import assert_identical, check_attention
from harness.gradients import check_gradients


def patchwork(metal, shape, mask_dtype):
    """Squares that are hidden or not, in which a few single scores are the other way."""
    squares = metal.rand(*shape[:-2], *(-(-length // 50) for length in shape[-2:])) < 0.4
    shown = squares.repeat_interleave(50, -2).repeat_interleave(50, -1)[..., : shape[-2], : shape[-1]]
    shown = shown ^ (metal.rand(*shape) < 3e-4)
    return shown if mask_dtype == torch.bool else torch.where(shown, metal.randn(*shape), -inf)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(2, 2, 101, 140), (101, 140), (2, 2, 1, 140), (2, 1, 101, 1)], ids=str)
def test_each_broadcast(metal, shape, mask_dtype):
    inputs = metal.qkv(torch.float32, seq_q=101, seq_k=140, heads=2, kv_heads=1)
    check_gradients(metal, *inputs, mask=patchwork(metal, shape, mask_dtype))


@pytest.mark.parametrize(("seq_q", "budget"), [(20, "35"), (70, "20")], ids=["heads_share_a_tile", "many_launches"])
def test_with_other_ways_to_hide_keys(metal, monkeypatch, seq_q, budget):
    """No block then starts on a multiple of its size, but for those of the mask's gradient."""
    monkeypatch.setenv("FOVEAL_METAL_BUDGET", budget)
    inputs = metal.qkv(torch.float32, seq_q=seq_q, seq_k=200, heads=2, kv_heads=1)
    mask = patchwork(metal, (2, 200, seq_q), torch.float32).mT
    check_gradients(metal, *inputs, mask=mask, window=(111, 9), key_start=metal.indices([0, 77]))


@pytest.mark.parametrize("long_axis", ["keys", "queries"])
def test_splits_follow_the_visible_blocks(metal, long_axis):
    """The heads see different blocks, some of them past the 32 words that a SIMD group reads at once."""
    shown = torch.zeros(1, 2, 9, 34000, dtype=torch.bool)
    shown[0, 0, :, 700:1500] = shown[0, 1, 1:, 32500:33100] = shown[0, :, 2, ::3001] = True
    mask = shown if long_axis == "keys" else shown.mT
    seq_q, seq_k = mask.shape[2:]
    inputs = metal.qkv(torch.float32, batch=1, seq_q=seq_q, seq_k=seq_k, heads=2, kv_heads=1)
    check_gradients(metal, *inputs, mask=mask)


def test_one_entry_counts_in_a_bias_that_is_otherwise_zero(metal):
    mask = torch.zeros(70, 140)
    mask[31, 63], mask[40, 100], mask[69, 139] = 5, -inf, -3
    check_gradients(metal, *metal.qkv(torch.float32, batch=1, seq_q=70, seq_k=140, heads=2), mask=mask)


def test_a_nan_in_a_block_that_is_otherwise_hidden_reaches_its_row(metal):
    mask = torch.where(torch.arange(140).expand(70, -1) < 30, 0, -inf)
    mask[63, 127] = nan
    out, _ = check_attention(metal, *metal.qkv(torch.float32, batch=1, seq_q=70, seq_k=140, heads=2), mask=mask)
    assert out.isnan().any(3).sum() == 2


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32], ids=str)
def test_hidden_blocks_are_not_read(metal, mask_dtype):
    """A NaN among values that were read would spread, even with a weight of zero."""
    q, k, v = metal.qkv(torch.float32, batch=1, seq_q=70, seq_k=140, heads=2)
    shown = (torch.arange(140) // 32 != 2).expand(70, -1)
    mask = shown if mask_dtype == torch.bool else torch.where(shown, 0, -inf)
    expected = foveal.attention(q, k, v, mask=mask)
    v[:, 64:96] = nan
    assert_identical(foveal.attention(q, k, v, mask=mask), expected)
