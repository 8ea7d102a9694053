"""`indices` in `paged_attention`."""

import pytest
import torch

import foveal
from harness.accuracy import assert_identical
from harness.chosen import choose_packed, out_of_range, untidy
from harness.functions import FUNCTIONS
from harness.integers import PAIR, IntegerBatch
from harness.options import PACKED_EVERYTHING, make_options
from harness.paging import FP8, Batch
from harness.parameters import dtypes, with_dtypes

# The keys and the queries of each sequence.
DECODE = [1, 16, 17, 700, 0, 129], None
MIXED = [600, 1, 290, 40, 0, 90], [1, 1, 40, 3, 0, 2]


def lists_for(backend, lengths, queries, count, block=1, heads=()):
    lists = choose_packed(queries or [1] * len(lengths), lengths, count, block, heads)
    untidied = untidy(lists)
    untidied[::3] = lists[::3]
    return {"indices": backend.indices(untidied), "index_block": block}


@dtypes(gpu=[torch.bfloat16])
@pytest.mark.parametrize("work", [DECODE, MIXED], ids=["decode", "mixed"])
def test_decoding_and_mixed_batches(backend, work, dtype):
    batch = Batch(backend, dtype, *work)
    batch.check(**lists_for(backend, *work, 300))
    batch.check(**lists_for(backend, *work, 9, 5, (2,)), causal=False)


@dtypes(torch.bfloat16)
@pytest.mark.parametrize("work", [DECODE, MIXED], ids=["decode", "mixed"])
def test_latent_attention(backend, work, dtype):
    batch = Batch(backend, dtype, *work, heads=16, kv_heads=1, dim=576, dim_v=512, page=64)
    batch.caches.values = batch.caches.keys[..., :512]
    batch.check(**lists_for(backend, *work, 100))


FORMS = [("split", 16, None), ("flash", 1, "e4m3"), ("heads_first", 3, "e5m2")]


@with_dtypes("layout, page, fp8", FORMS, gpu=[torch.bfloat16], simulated=FORMS[1:2])
def test_layouts_pages_and_fp8(backend, layout, page, fp8, dtype):
    form = {"stored": FP8[fp8], "scales": {"k_scale": 0.03, "v_scale": backend.tensor([0.02, 0.5])}} if fp8 else {}
    Batch(backend, dtype, *MIXED, layout=layout, page=page, **form).check(**lists_for(backend, *MIXED, 30, 4))


@with_dtypes("kv_cache_dtype", [PAIR, ("int4", "int8")], gpu=[torch.bfloat16], simulated=[PAIR])
def test_integer_caches(backend, kv_cache_dtype, dtype):
    for work in DECODE, MIXED:
        IntegerBatch(backend, dtype, kv_cache_dtype, *work, dim=128).check(**lists_for(backend, *work, 100))


@pytest.mark.not_simulated
@dtypes(torch.bfloat16)
def test_options_and_functions(backend, dtype):
    batch = Batch(backend, dtype, *MIXED)
    options = make_options(backend, PACKED_EVERYTHING, batch.q, batch.q, len(batch.seq_lens))
    batch.check(**lists_for(backend, *MIXED, 200), **options, **FUNCTIONS["per_head"](backend))


@dtypes(torch.bfloat16)
def test_permissions_change_nothing(backend, dtype):
    work = [300, 300, 290], None
    batch, options = Batch(backend, dtype, *work).share([0, 1, 2], 256), lists_for(backend, *work, 100)
    assert_identical(batch.attend(**options, share_prefixes=True, precision="8bit"), batch.check(**options))


@dtypes(torch.bfloat16)
def test_a_deterministic_sequence_ignores_the_rest_of_its_batch(backend, dtype):
    batch, lists = Batch(backend, dtype, *MIXED), lists_for(backend, *MIXED, 500)["indices"]
    together, _ = batch.check(indices=lists, deterministic=True)
    for sequence, rows in (0, slice(0, 1)), (2, slice(2, 42)):
        own = batch.table[sequence, None], batch.seq_lens[sequence, None]
        options = {"cu_seqlens_q": backend.boundaries([rows.stop - rows.start]), "deterministic": True}
        alone = foveal.paged_attention(batch.q[rows], *batch.caches, *own, indices=lists[rows], **options)
        assert_identical(alone, together[rows])


@dtypes(torch.bfloat16)
def test_only_the_pages_of_chosen_keys_must_exist(backend, dtype):
    batch, lists = Batch(backend, dtype, [100, 100]), backend.indices([[99, 3, -1], [40, 41, 3]])
    expected = batch.check(indices=lists)
    batch.table[0, 1:6], batch.table[1, 3:] = -1, 2**30
    assert_identical(batch.attend(indices=lists), expected)
    foveal.synchronize()
    lists[0, 2] = 16
    with out_of_range("block_table must lie from 0"):
        foveal.paged_attention(*batch.arguments, indices=lists)


@dtypes(torch.bfloat16)
def test_an_index_past_its_sequence(backend, dtype):
    batch = Batch(backend, dtype, [100, 20])
    with out_of_range(r"indices must lie below .* ha[sd] 20"):
        foveal.paged_attention(*batch.arguments, indices=backend.indices([[99, 3], [3, 20]]))
