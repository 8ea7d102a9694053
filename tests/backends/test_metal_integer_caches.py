"""int8 and int4 caches where Metal has paths of its own. tests/cpp/metal/serving_counts_test.cpp counts their bytes."""

import pytest
import torch

import foveal
from foveal import _core
from harness.accuracy import assert_identical
from harness.integers import PAIR, IntegerBatch


@pytest.mark.parametrize("values_are_keys", [False, True], ids=["two_caches", "one_cache"])
def test_a_bad_page_spoils_only_the_rows_that_see_it(metal, values_are_keys):
    """With one slot in a page, the bad row shares its loads with a good one, and its tile with earlier queries."""
    batch = IntegerBatch(metal, torch.bfloat16, "int4", [40, 37], [2, 2], page=1)
    if values_are_keys:
        batch.caches.values = batch.caches.keys
    expected, _ = batch.check()
    batch.table[0, 39] = batch.table[1, 36] = 10**6
    out, _ = batch.attend()
    with pytest.raises(IndexError, match="block_table"):
        foveal.synchronize()
    assert out[1::2].isnan().all()
    assert_identical(out[::2], expected[::2])


def test_the_largest_shared_tile_and_split_own_keys(metal):
    batch = IntegerBatch(metal, torch.bfloat16, PAIR, [1700, *range(280, 300)], heads=7, kv_heads=1)
    batch.share(range(21), 272).check(share_prefixes=True)
    assert _core.last_kernel().endswith("splits paged, shared tiles of 256x32")
