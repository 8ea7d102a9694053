"""`paged_attention`."""

from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import foveal
from foveal import _core
from harness import reference
from harness.accuracy import assert_accurate, assert_identical, run
from harness.backends import CPU_BACKENDS
from harness.layouts import copy_among_nans, laid_out
from harness.memory import POISON, assert_only_view_written
from harness.options import PACKED_EVERYTHING, make_options
from harness.paging import FP8, Batch, Caches
from harness.parameters import BOTH_WIDTHS, DTYPES, dtypes, with_dtypes

# The keys and the queries of each sequence.
BATCHES = {
    "decode": ([1, 16, 17, 300, 0, 129], None),
    "long_among_short": ([5, 4500, 33, 1, 700], None),
    "speculative": ([4, 130, 700], [4, 4, 4]),
    "prefill": ([333], [333]),
    "chunk": ([700], [150]),
    "mixed": ([600, 1, 290, 40, 0, 90, 131, 64], [1, 1, 140, 3, 0, 65, 0, 64]),
    "more_queries_than_keys": ([2, 0, 50], [5, 3, 90]),
    "many_short": ([i * 7 % 23 for i in range(70)], [i % 3 for i in range(70)]),
    "no_keys": ([0, 0], None),
    "no_sequences": ([], []),
}
MIXED = BATCHES["mixed"]


def options_for(batch, names):
    return make_options(batch.backend, names, batch.q, batch.q, len(batch.seq_lens))


@pytest.mark.dtypes_differ
@pytest.mark.parametrize("layout", ["flash", "split"])
@with_dtypes("name", BATCHES, gpu=BOTH_WIDTHS, simulated=())
def test_batches(backend, name, layout, dtype):
    Batch(backend, dtype, *BATCHES[name], layout=layout).check()


@pytest.mark.parametrize("name", BATCHES)
@dtypes(torch.bfloat16)
def test_batches_on_metal(metal, name, dtype):
    """In one dtype, to spare the simulator's compiler."""
    Batch(metal, dtype, *BATCHES[name]).check()


@with_dtypes(
    "names",
    ["window", "window_left", "softcap", "alibi_by_row", "sinks", PACKED_EVERYTHING],
    simulated=[PACKED_EVERYTHING],
)
def test_options(backend, names, dtype):
    batch = Batch(backend, dtype, *MIXED)
    batch.check(**options_for(batch, names))
    batch.check(causal=False, **options_for(batch, names))


@with_dtypes("layout", ["flash", "split"])
def test_options_when_decoding(backend, layout, dtype):
    batch = Batch(backend, dtype, [1500, 3, 77, 0], layout=layout)
    batch.check(**options_for(batch, PACKED_EVERYTHING) | {"window": (1001, 0)})


@pytest.mark.parametrize("layout", ["flash", "split"])
@with_dtypes("page", [1, 3, 8, 24, 32, 256, 1000], simulated=[3])
def test_any_page_size(backend, page, layout, dtype):
    Batch(backend, dtype, *MIXED, page=page, layout=layout).check(window=(201, 0))


@with_dtypes("layout", ["heads_first", "one_allocation", "unaligned", "split_unaligned"], simulated=["unaligned"])
def test_caches_with_any_strides(backend, layout, dtype):
    Batch(backend, dtype, *MIXED, layout=layout).check()


@pytest.mark.parametrize("layout", ["flash", "split"])
@with_dtypes(
    "heads, kv_heads, dim, dim_v",
    [(32, 8, 128, 128), (3, 3, 80, 80), (7, 1, 256, 256), (2, 1, 5, 301), (2, 2, 192, 128), (130, 1, 8, 8)],
    simulated=[(2, 1, 5, 301)],
)
def test_head_sizes(backend, heads, kv_heads, dim, dim_v, layout, dtype):
    sizes = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "dim_v": dim_v}
    Batch(backend, dtype, [600, 35, 90], [1, 2, 70], layout=layout, **sizes).check()


@pytest.mark.not_simulated
@pytest.mark.parametrize("layout", ["flash", "split"])
@pytest.mark.parametrize("stored", [None, "e4m3"])
@with_dtypes("dim, dim_v", [(128, 128), (96, 48), (16, 112)], gpu=[torch.bfloat16])
def test_decoding_at_common_head_sizes(backend, dim, dim_v, stored, layout, dtype):
    form = {"heads": 8, "dim": dim, "dim_v": dim_v, "layout": layout, "stored": FP8.get(stored)}
    Batch(backend, dtype, [1301, 1, 0, 62, 135], **form).check()
    Batch(backend, dtype, [700, 5, 2], [3, 3, 3], **form).check()


@with_dtypes(
    "stored, page, dim, dim_v",
    [(None, 1, 128, 128), (None, 5, 72, 200), ("e4m3", 16, 128, 128), ("e4m3", 3, 80, 48), ("e5m2", 64, 256, 192)],
    gpu=[torch.bfloat16],
)
def test_prefill_from_small_pages_and_fp8(gpu, stored, page, dim, dim_v, dtype):
    """There are more tiles than SMs, and some have one block while others have more than one segment."""
    form = {"heads": 8, "page": page, "dim": dim, "dim_v": dim_v, "stored": FP8.get(stored)}
    scales = {"k_scale": gpu.tensor([0.5, 1.7]), "v_scale": gpu.tensor([2.0**80, 0.01])} if stored else None
    batch = Batch(gpu, dtype, [17000, *range(30, 1200, 70)], [130, *range(65, 405, 20)], scales=scales, **form)
    batch.check()
    batch.check(mask_mod=lambda b, h, q, k: (k - q) % 5000 < 300)


GATHERED_FORMS = {
    "pages_of_1": {"page": 1},
    "fp8": {"stored": FP8["e4m3"]},
    "fp8_odd_sizes": {"stored": FP8["e5m2"], "page": 3, "dim": 40, "dim_v": 21, "layout": "unaligned"},
    "split": {"layout": "split"},
    "split_fp8": {"layout": "split", "stored": FP8["e4m3"], "page": 32},
}


def prompts(gpu, dtype, name, lengths, queries):
    form = GATHERED_FORMS[name]
    scales = {"k_scale": gpu.tensor([0.5, 1.7]), "v_scale": gpu.tensor([3, 0.01])} if "stored" in form else None
    return Batch(gpu, dtype, lengths, queries, heads=16, scales=scales, **form)


@with_dtypes("name", GATHERED_FORMS, gpu=[torch.bfloat16])
def test_long_prompts_from_caches_that_are_gathered_first(gpu, name, dtype):
    """Some rows are in no sequence, and pages before a window may have been freed."""
    batch = prompts(gpu, dtype, name, [3000, 700, 900, 129, 0, 300], [130, 1, 70, 150, 130, 160])
    batch.cu_seqlens_q[-1] -= 90
    batch.check()
    assert _core.last_kernel().endswith(", gathered") == _core.last_kernel().startswith("cuda hopper")
    expected = batch.check(window=(300, 0))
    batch.table[0, : (3000 - 130 - 300) // batch.caches.page] = -1
    assert_identical(batch.attend(window=(300, 0)), expected)
    prompts(gpu, dtype, name, [1500], [333]).check(causal=False)


@dtypes(gpu=[torch.bfloat16])
def test_prompts_that_the_scratch_cache_has_no_room_for(gpu, dtype):
    """With so narrow an output it holds about 8,000 keys: too few for the first prompt, or for both of the others."""
    lengths, queries = [9000, 5000, *[9] * 260, 1000, 5000], [130, 130, *[0] * 260, 140, 130]
    Batch(gpu, dtype, lengths, queries, heads=8, kv_heads=1, page=5, dim=256, dim_v=16).check()


@with_dtypes("name", ["pages_of_1", "split_fp8"], gpu=[torch.bfloat16])
def test_a_bad_page_of_a_gathered_prompt_is_reported(gpu, name, dtype):
    batch = prompts(gpu, dtype, name, [700, 500], [200, 300])
    expected, _ = batch.check()
    batch.table[1, 2] = 123456
    out = foveal.paged_attention(*batch.arguments, cu_seqlens_q=batch.cu_seqlens_q, **batch.scales)
    with pytest.raises(IndexError, match=r"block_table.*123456"):
        foveal.synchronize()
    assert_identical(out[:200], expected[:200])
    assert out[200:].isnan().all()


@with_dtypes("x", [1, 2, 64], simulated=[2])
def test_any_x(backend, x, dtype):
    Batch(backend, dtype, *BATCHES["decode"], layout="split", x=x).check()


@dtypes(torch.bfloat16)
def test_values_that_are_a_view_of_the_keys(backend, dtype):
    batch = Batch(backend, dtype, [700, 21], heads=16, kv_heads=1, dim=576)
    batch.caches.values = batch.caches.keys[..., :512]
    out, _ = batch.check()
    assert out.shape == (2, 16, 512)


@with_dtypes(
    "form, layout",
    [(form, layout) for form in FP8 for layout in ("flash", "split", "unaligned")],
    simulated=[("e4m3", "split"), ("e5m2", "flash")],
)
def test_fp8_with_a_scale_for_each_head(backend, form, layout, dtype):
    scales = {"k_scale": backend.tensor([0.03, 1.7]), "v_scale": backend.tensor([2, 0.01], torch.float16)}
    batch = Batch(backend, dtype, *MIXED, stored=FP8[form], scales=scales, layout=layout)
    batch.check(**options_for(batch, "softcap+sinks"))


@pytest.mark.parametrize("form", FP8)
@dtypes(torch.bfloat16)
def test_fp8_in_a_uint8_cache(backend, form, dtype):
    batch = Batch(backend, dtype, [40], stored=FP8[form], scales={"k_scale": 0.25, "v_scale": 0.5})
    expected = batch.check()
    batch.caches.keys, batch.caches.values = (cache.view(torch.uint8) for cache in batch.caches)
    assert_identical(batch.attend(kv_cache_dtype=f"fp8_{form}"), expected)


@pytest.mark.parametrize("form", FP8)
@dtypes(torch.bfloat16)
def test_every_fp8_code_is_read_exactly(backend, form, dtype):
    batch = Batch(backend, dtype, [1, 1], stored=FP8[form])
    codes = backend.tensor(range(256), torch.uint8).view(2, 2, 64)
    batch.caches.values.view(torch.uint8)[batch.table[:, 0].long(), 0] = codes
    out, _ = batch.attend()
    assert_identical(out, codes.view(FP8[form]).to(dtype).repeat_interleave(2, 1))


@pytest.mark.parametrize("form", FP8)
def test_every_fp8_code_is_read_exactly_from_a_whole_split_page(cpu, form):
    """The keys weigh the same and have the same values."""
    batch = Batch(cpu, torch.float32, [16, 16], stored=FP8[form], layout="split")
    codes = cpu.tensor(range(256), torch.uint8).view(2, 2, 64)
    batch.caches.values.view(torch.uint8)[batch.table[:, 0].long()] = codes[..., None]
    batch.q.zero_()
    out, _ = batch.attend()
    assert_identical(out, codes.view(FP8[form]).float().repeat_interleave(2, 1))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, FP8["e4m3"]], ids=str)
@pytest.mark.parametrize(("page", "dim_v"), [(16, 64), (5, 7), (11, 13), (40, 8)])
def test_both_layouts_give_the_same_bits(cpu, page, dim_v, stored):
    dtype = stored if stored.itemsize > 1 else torch.bfloat16 if page % 8 == 0 else torch.float32
    batch = Batch(cpu, dtype, *MIXED, stored=stored, page=page, dim_v=dim_v)
    expected = batch.check(window=(201, 0))
    slots, flash = batch.slots(), batch.caches
    batch.caches = Caches(cpu, stored, "split", blocks=len(flash.keys), page=page, dim_v=dim_v)
    batch.caches.store(slots, *flash.load(slots))
    assert_identical(batch.attend(window=(201, 0)), expected)


@dtypes(torch.float32)
def test_half_precision(backend, dtype):
    Batch(backend, dtype, *BATCHES["chunk"]).check(precision="half")


@dtypes(torch.bfloat16)
def test_any_strides_and_widths_of_the_other_arguments(backend, dtype):
    batch = Batch(backend, dtype, *MIXED)
    batch.q = copy_among_nans("some_heads", batch.q)
    batch.table = batch.table.long().T.contiguous().T
    batch.seq_lens = batch.seq_lens.long().repeat_interleave(2)[::2]
    batch.cu_seqlens_q = batch.cu_seqlens_q.long()
    out = laid_out("some_columns", batch.q, POISON)
    assert batch.check(out=out)[0] is out
    assert_only_view_written(out)


@dtypes(torch.bfloat16)
def test_queries_in_no_sequence_see_no_key(backend, dtype):
    batch = Batch(backend, dtype, [90, 200], [100, 170])
    batch.cu_seqlens_q = backend.indices([70, 71, 180])
    out, lse = batch.check()
    for outside in slice(70), slice(180, None):
        assert not out[outside].any()
        assert (lse[:, outside] == -inf).all()


@dtypes(torch.bfloat16)
def test_hints_change_no_result(backend, dtype):
    batch = Batch(backend, dtype, *MIXED)
    expected = batch.check()
    for hint in 140, 0, 1, 2**40:
        assert_identical(batch.attend(max_seqlen_q=hint), expected)


@dtypes(torch.bfloat16)
def test_sequences_may_share_blocks(backend, dtype):
    batch = Batch(backend, dtype, [100, 70, 40])
    batch.table[1:, :2] = batch.table[0, :2]
    batch.check()


@dtypes(torch.bfloat16)
def test_blocks_before_the_window_may_have_been_freed(backend, dtype):
    batch = Batch(backend, dtype, [600, 400], [1, 100])
    expected = batch.check(window=(100, 0))
    batch.table[0, : (600 - 101) // 16] = batch.table[1, : (300 - 100) // 16] = -1
    assert_identical(batch.attend(window=(100, 0)), expected)


@dtypes(torch.bfloat16)
def test_a_nan_reaches_just_the_rows_that_see_it(backend, dtype):
    batch = Batch(backend, dtype, [900, 30, 200], [1, 1, 100])
    for sequence, key in (0, 517), (2, 160):
        batch.caches.keys[batch.table[sequence, key // 16], key % 16, 1, 3] = nan
    out, _ = batch.check()
    assert out.isnan().any(2).sum() == 2 * (1 + 40)


@with_dtypes("queries", [1, 3, 150], gpu=BOTH_WIDTHS, simulated=[1])
def test_deterministic_results_do_not_depend_on_the_batch(backend, queries, dtype):
    batch = Batch(backend, dtype, [3000, 2000, *[40] * 30, 500], [queries, 1, *[2] * 30, 300], spare=40)
    out, lse = batch.check(deterministic=True)
    batch.q, batch.table, batch.seq_lens = batch.q[:queries], batch.table[:1, :188], batch.seq_lens[:1]
    batch.cu_seqlens_q = None if queries == 1 else batch.cu_seqlens_q[:2]
    assert_identical(batch.attend(deterministic=True), (out[:queries], lse[:, :queries]))


@pytest.mark.parametrize("layout", ["flash", "split"])
@dtypes(torch.bfloat16)
def test_writing_then_decoding(backend, layout, dtype):
    q, k, v = backend.qkv(dtype, batch=1, seq_q=1, seq_k=21)
    caches = Caches(backend, dtype, layout)
    caches.write(k[0], v[0], *caches, backend.indices([*range(64, 80), *range(16, 21)]))
    out, lse = run(backend, foveal.paged_attention, q[0], *caches, backend.indices([[4, 1]]), backend.indices([21]))
    assert _core.last_kernel().endswith(" paged")
    assert_accurate((out[None], lse[None]), lambda dtype: reference.attention(q, k, v, dtype), v)


@pytest.mark.large
@dtypes(gpu=BOTH_WIDTHS)
def test_a_large_uneven_batch(backend, dtype):
    lengths = [40000, *torch.randint(0, 900, (300 if backend.is_gpu else 40,)).tolist()]
    Batch(backend, dtype, lengths, heads=8).check()


@pytest.mark.large
def test_caches_past_4_gib(backend):
    """Only the pages that are touched take memory on the host."""
    caches = [torch.empty(131080, 16, 8, 128, dtype=torch.float16, device=backend.device) for _ in range(2)]
    watched = [0, 3, 131074, 131076, 131079]  # Offsets that wrap around at 2^31 elements or 2^32 bytes land in block 3.
    for cache in caches:
        cache[watched] = POISON
    q, k, v = backend.qkv(torch.float16, batch=1, seq_q=1, seq_k=5, heads=8, kv_heads=8, dim=128)
    foveal.reshape_and_cache_flash(k[0], v[0], *caches, backend.indices(range(131075 * 16, 131075 * 16 + 5)))
    foveal.copy_blocks(caches[:1], caches[1:], backend.indices([[131075, 131077]]))
    for block in 131075, 131077:
        out, lse = run(backend, foveal.paged_attention, q[0], *caches, backend.indices([[block]]), backend.indices([5]))
        assert_accurate((out[None], lse[None]), lambda dtype: reference.attention(q, k, v, dtype), v)
    assert all((cache[watched] == POISON).all() for cache in caches)


@pytest.mark.not_simulated
@given(data=st.data())
def test_random_batches(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    lengths = draw(st.lists(st.integers(0, 40) | st.integers(0, 1200), min_size=1, max_size=6))
    queries = [draw(st.integers(0, 3) | st.integers(0, 160)) for _ in lengths] if draw(st.booleans()) else None
    # On a GPU each kind of cache is a compile.
    few = backend not in CPU_BACKENDS
    form = {
        "layout": draw(st.sampled_from(["flash", "split"])),
        "page": draw(st.sampled_from([16, 48]) if few else st.integers(1, 70)),
        "dim": 64 if few else draw(st.integers(1, 140)),
        "heads": draw(st.sampled_from([2, 8])),
        "stored": draw(st.sampled_from([None, FP8["e4m3"]])),
    }
    batch = Batch(backend, torch.bfloat16 if few else draw(st.sampled_from(DTYPES)), lengths, queries, **form)
    batch.check(causal=draw(st.booleans()), window=(draw(st.none() | st.integers(0, 700)), None))


@pytest.mark.parametrize("as_array", [False, True])
def test_values_that_are_a_view_of_fp8_keys_share_their_scale(backend, as_array):
    q, k = backend.randn(1, 4, 64, dtype=torch.bfloat16), backend.randn(9, 1, 64, dtype=torch.bfloat16)
    keys, scale = backend.tensor(torch.zeros(1, 16, 1, 64), torch.uint8), backend.tensor([0.25]) if as_array else 0.25
    caches, pages = (keys, keys[..., :32]), (backend.indices([[0]]), backend.indices([9]))
    foveal.reshape_and_cache_flash(k, k[..., :32], *caches, backend.indices(range(9)), k_scale=scale)
    out = foveal.paged_attention(q, *caches, *pages, k_scale=scale)
    assert torch.equal(out, foveal.paged_attention(q, *caches, *pages, k_scale=scale, v_scale=scale))
    with pytest.raises(ValueError, match=r"v_scale must be left out or be k_scale, 0\.25, but is 2"):
        foveal.reshape_and_cache_flash(k, k[..., :32], *caches, backend.indices(range(9)), k_scale=0.25, v_scale=2.0)
