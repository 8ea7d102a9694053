"""`paged_attention` over int8 and int4 caches, against float64 over what they hold."""

from math import inf, nan

import pytest
import torch

import foveal
from foveal import _core
from harness.accuracy import assert_identical
from harness.integers import NOISE, PAIR, IntegerBatch, both
from harness.options import PACKED_EVERYTHING, make_options
from harness.parameters import dtypes, with_dtypes

FORMATS = ["int8", "int4", PAIR]
# The keys and the queries of each sequence.
DECODE = [1, 16, 17, 700, 0, 129], None
MIXED = [600, 1, 290, 40, 0, 90, 131, 64], [1, 1, 140, 3, 0, 65, 0, 64]
SHORT = [150, 35, 90], [1, 2, 70]


@pytest.mark.parametrize("dim", [64, pytest.param(128, marks=pytest.mark.not_simulated)])
@with_dtypes("kv_cache_dtype", FORMATS, simulated=["int8", "int4"])
def test_decoding(backend, kv_cache_dtype, dim, dtype):
    IntegerBatch(backend, dtype, kv_cache_dtype, *DECODE, heads=8, dim=dim).check()
    IntegerBatch(backend, dtype, kv_cache_dtype, [700, 5, 2], [3, 3, 3], heads=8, dim=dim).check()


@with_dtypes("kv_cache_dtype", FORMATS, simulated=[PAIR])
def test_mixed_batches(backend, kv_cache_dtype, dtype):
    IntegerBatch(backend, dtype, kv_cache_dtype, *MIXED, dim=128).check()


@with_dtypes("kv_cache_dtype", [PAIR, ("int4", "int8")], gpu=[torch.bfloat16])
def test_prompts_that_are_gathered_first(gpu, kv_cache_dtype, dtype):
    form = {"layout": "words", "heads": 8, "dim": 150, "dim_v": 96}
    IntegerBatch(gpu, dtype, kv_cache_dtype, [700, 35, 300], [100, 2, 300], **form).check()


SHAPES = [
    (PAIR, "heads_first", 3, 3, 80, 80, 32),
    (("int4", "int8"), "words", 4, 2, 128, 128, 8),
    ("int4", "flash", 4, 1, 96, 32, 16),
    ("int8", "one_allocation", 7, 1, 256, 256, 3),
    ("int4", "flash", 2, 2, 192, 128, 1),
    (("int4", "int8"), "flash", 2, 1, 5, 320, 16),
]


@with_dtypes("kv_cache_dtype, layout, heads, kv_heads, dim, dim_v, page", SHAPES, simulated=SHAPES[:1])
def test_head_sizes_pages_and_strides(backend, kv_cache_dtype, layout, heads, kv_heads, dim, dim_v, page, dtype):
    form = {"layout": layout, "heads": heads, "kv_heads": kv_heads, "dim": dim, "dim_v": dim_v, "page": page}
    IntegerBatch(backend, dtype, kv_cache_dtype, *SHORT, **form).check()
    IntegerBatch(backend, dtype, kv_cache_dtype, [531, 35], **form).check()


# With one key head, an int8 row's place within 16 bytes changes from slot to slot.
FEW_QUERIES = [
    ("int8", "flash", 7, 1, 64, 64, 8, [4, 4, 4]),
    ("int4", "words", 16, 2, 128, 128, 24, [7, 7, 7]),
    (PAIR, "one_allocation", 6, 2, 256, 160, 16, [1, 9, 2]),
    (("int4", "int8"), "heads_first", 2, 1, 150, 256, 32, [1, 1, 1]),
    ("int4", "flash", 8, 8, 64, 64, 8, None),
]


@with_dtypes("kv_cache_dtype, layout, heads, kv_heads, dim, dim_v, page, queries", FEW_QUERIES, simulated=[])
def test_few_queries(gpu, kv_cache_dtype, layout, heads, kv_heads, dim, dim_v, page, queries, dtype):
    form = {"layout": layout, "heads": heads, "kv_heads": kv_heads, "dim": dim, "dim_v": dim_v, "page": page}
    batch = IntegerBatch(gpu, dtype, kv_cache_dtype, [2500, 9, 77], queries, **form)
    batch.check(window=(2000, 0), sinks=gpu.randn(heads))
    assert "decode" in _core.last_kernel() or gpu.device != "cuda"


@with_dtypes("kv_cache_dtype", ["int8", "int4"], simulated=[])
def test_values_that_are_a_view_of_the_keys(backend, kv_cache_dtype, dtype):
    batch = IntegerBatch(backend, dtype, kv_cache_dtype, *SHORT, heads=16, kv_heads=1, dim=576, dim_v=512)
    batch.caches.values = batch.caches.keys[..., : foveal.cache_row_bytes(512, kv_cache_dtype)]
    batch.check()


@pytest.mark.not_simulated
@dtypes(torch.bfloat16)
def test_options(backend, dtype):
    batch = IntegerBatch(backend, dtype, PAIR, *MIXED)
    batch.check(**make_options(backend, PACKED_EVERYTHING, batch.q, batch.q, len(batch.seq_lens)))


@pytest.mark.not_simulated
@dtypes(torch.bfloat16)
def test_functions(backend, dtype):
    batch = IntegerBatch(backend, dtype, PAIR, *SHORT)
    out, lse = batch.attend(score_mod=lambda score, b, h, i, j: 2 * score, mask_mod=lambda b, h, i, j: j >= 0)
    expected, expected_lse = batch.expected(scale=2 / 8)
    torch.testing.assert_close((out.double(), lse.double()), (expected, expected_lse), atol=0.06, rtol=0)


@dtypes(torch.bfloat16)
def test_q_and_out_with_any_strides(backend, dtype):
    batch = IntegerBatch(backend, dtype, "int8", *DECODE, heads=8)
    expected = batch.attend()
    batch.q, out = batch.q.mT.contiguous().mT, torch.empty_like(expected[0].mT.contiguous()).mT
    assert_identical(batch.attend(out=out), expected)


@with_dtypes("kv_cache_dtype", ["int8", "int4"], simulated=["int4"])
def test_shared_prefixes(backend, kv_cache_dtype, dtype):
    batch = IntegerBatch(backend, dtype, kv_cache_dtype, [600, 530, 40, 700, 513], heads=8)
    batch.share([0, 1, 3, 4], 512).check(share_prefixes=True)
    assert "shar" in _core.last_kernel()


@pytest.mark.not_simulated
@dtypes(torch.bfloat16)
def test_a_deterministic_sequence_is_the_same_in_any_batch(backend, dtype):
    batch = IntegerBatch(backend, dtype, "int4", *DECODE, heads=8)
    out, _ = batch.check(deterministic=True)
    batch.q, batch.table, batch.seq_lens = batch.q[3:4], batch.table[3:4], batch.seq_lens[3:4]
    assert_identical(batch.attend(deterministic=True)[0], out[3:4])


@dtypes(torch.bfloat16)
@pytest.mark.parametrize("kv_cache_dtype", ["int8", "int4"])
def test_a_nan_reaches_only_its_own_rows(backend, kv_cache_dtype, dtype):
    batch = IntegerBatch(backend, dtype, kv_cache_dtype, [100, 100, 100, 100], heads=8)
    batch.key[50, 0, 3], batch.value[150, 1, 60], batch.q[2, 5, 9] = inf, nan, nan
    out, _ = batch.write().attend()
    lost = torch.zeros(4, 8, dtype=torch.bool)
    lost[0, :4] = lost[1, 4:] = lost[2, 5] = True
    assert_identical(out[..., 60].isnan().cpu(), lost)
    assert out.cpu()[~lost].isfinite().all()


@pytest.mark.not_simulated
def test_a_bad_page_spoils_only_its_own_sequence(gpu):
    batch = IntegerBatch(gpu, torch.bfloat16, "int8", *DECODE, heads=8)
    expected, _ = batch.attend()
    batch.table[3, 20] = 123456
    out = foveal.paged_attention(*batch.arguments, kv_cache_dtype="int8")
    with pytest.raises(IndexError, match=r"block_table.*123456"):
        foveal.synchronize()
    assert out[3].isnan().all()
    assert_identical((out[:3], out[4:]), (expected[:3], expected[4:]))


@pytest.mark.dtypes_differ
@pytest.mark.parametrize("kv_cache_dtype", ["int8", "int4"])
@dtypes(torch.bfloat16, torch.float16, gpu=[torch.bfloat16, torch.float16])
def test_the_whole_range_of_a_dtype(backend, kv_cache_dtype, dtype):
    largest = torch.finfo(dtype).max
    for queries, keys, values in (
        (1e-30, 1e30, largest / 8),
        (1e30, 1e-30, 1e-20),
        (1e-4, 1e4, largest / 8),
        (1e4, 1e-4, 1e-3),
    ):
        if max(queries, keys) < largest:
            batch = IntegerBatch(backend, dtype, kv_cache_dtype, [600, 2], heads=8)
            batch.q, batch.key, batch.value = batch.q * queries, batch.key * keys, batch.value * values
            batch.write().check()
    batch.value = largest * batch.value[:1].sign().expand_as(batch.value)
    out, _ = batch.write().attend()
    errors = out.double().unflatten(1, (2, 4)) / batch.value[0, :, None].double() - 1
    assert errors.square().mean().sqrt() < 2 * NOISE[kv_cache_dtype]


@with_dtypes("kv_cache_dtype", FORMATS, gpu=[torch.bfloat16], simulated=["int4"])
def test_a_planted_key_is_retrieved(backend, kv_cache_dtype, dtype):
    """Each query head looks for one key among many, all of which have the same loud channels."""
    length = 1 << 17 if backend.is_gpu else 3000
    batch = IntegerBatch(backend, dtype, kv_cache_dtype, [length], heads=8, dim=64)
    places = [0, 1, length // 3, length // 2, length - 17, length - 1, *torch.randint(length, (2,)).tolist()]
    batch.key[..., 29] += 10
    for head, place in enumerate(places):
        batch.key[place, head // 4] += 4 * batch.q[0, head]
    out, _ = batch.write().attend()
    planted = torch.stack([batch.value[place, head // 4] for head, place in enumerate(places)]).double()
    assert ((out[0] - planted).norm(dim=1) / planted.norm(dim=1)).max() < 2 * NOISE[both(kv_cache_dtype)[1]]
