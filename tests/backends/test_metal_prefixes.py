"""Shared prefixes where Metal has paths of its own. tests/cpp/metal/serving_counts_test.cpp counts what they read."""

from math import nan

import pytest
import torch

import foveal
from foveal import _core
from harness.accuracy import assert_accurate, assert_identical
from harness.paging import Batch


def two_groups(metal, **form):
    batch = Batch(metal, torch.bfloat16, [900, 300, 610, 0, 330, 880], **form)
    return batch.share((0, 2, 5), 592).share((5, 0), 864).share((1, 4), 288)


@pytest.mark.parametrize("budget", ["20", "23"])
def test_a_long_shared_tile_takes_several_launches(metal, monkeypatch, budget):
    monkeypatch.setenv("FOVEAL_METAL_BUDGET", budget)
    two_groups(metal).check(share_prefixes=True)
    assert _core.last_kernel().endswith("shared tiles of 32x32")


@pytest.mark.parametrize("budget", ["35", "24"])
def test_a_simd_group_takes_two_row_tiles_of_narrow_heads(metal, monkeypatch, budget):
    """The larger group ends within the second of them, and the smaller within the first."""
    monkeypatch.setenv("FOVEAL_METAL_BUDGET", budget)
    batch = Batch(metal, torch.bfloat16, [*range(290, 520, 10), 330, 300], heads=7, kv_heads=1)
    batch.share(range(23), 288).share((23, 24), 272).check(share_prefixes=True, alibi_slopes=metal.rand(25, 7) / 50)
    assert _core.last_kernel().endswith("shared tiles of 256x32")


def test_own_keys_that_are_split_are_combined_with_the_prefix(metal):
    Batch(metal, torch.bfloat16, [1000, 290]).share((0, 1), 272).check(share_prefixes=True)


def test_the_largest_values_do_not_overflow_in_a_shared_tile(metal):
    """Its rows' sequences differ in length, and so in the power of two that guards their sums."""
    batch = two_groups(metal)
    largest = torch.finfo(batch.q.dtype).max
    batch.q.zero_()
    batch.caches.values.fill_(largest)
    out, _ = batch.attend(share_prefixes=True)
    assert (out[batch.seq_lens > 0] == largest).all()


def test_index_tensors_may_be_strided_and_wide(metal):
    batch = two_groups(metal)
    expected = batch.attend(share_prefixes=True)
    batch.table, batch.seq_lens = batch.table.long().T.contiguous().T, batch.seq_lens.long().repeat_interleave(2)[::2]
    assert_identical(batch.attend(share_prefixes=True), expected)


def test_a_mask_function_skips_blocks_of_a_prefix_and_reports_its_faults(metal):
    batch = two_groups(metal)
    starts = metal.indices([410, 3, 450, 0, 100, 401])
    places = metal.indices(range(900))

    def mask_mod(b, h, q, k):
        return places[places[k]] >= starts[b]

    plain, v = batch.plain(mask_mod=mask_mod)
    batch.caches.values[batch.table[0, :23].long()] = nan  # hidden from the whole group
    assert_accurate(batch.attend(share_prefixes=True, mask_mod=mask_mod), plain, v)

    places[500] = 900  # Only a shared tile has this key.
    with pytest.raises(IndexError, match="out of range"):  # noqa: PT012
        batch.attend(share_prefixes=True, mask_mod=mask_mod)
        foveal.synchronize()
