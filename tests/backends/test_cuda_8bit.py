"""precision="8bit" on a GPU: many tiles for each CTA, the choices that the device makes, and bad indices."""

import random
from math import inf, nan

import pytest
import torch

import foveal
from foveal import _core
from harness import reference
from harness.accuracy import assert_identical
from harness.eight_bit import assert_near, attend, force_a_family
from harness.paging import Batch

DTYPE = torch.bfloat16


@pytest.fixture
def forced(gpu, monkeypatch):
    return force_a_family(gpu, monkeypatch)


@pytest.fixture
def unforced(gpu):
    if gpu.name != "cuda":
        pytest.skip("a forced family takes 8 bits wherever it can")
    return gpu


def plant_outliers(k, v):
    for key in 0, -2:
        k[:, key] *= 12
    v[:, k.shape[1] // 2] *= 8


@pytest.mark.parametrize(("dim", "dim_v"), [(64, 64), (128, 128), (256, 256)])
def test_ragged_shapes_and_windows(forced, dim, dim_v):
    pick = random.Random(dim)
    for trial in range(8):
        seq_q, seq_k = (
            pick.choice([pick.randint(65, 1200), 256 * pick.randint(1, 3) + pick.randint(-1, 1)]) for _ in "qk"
        )
        q, k, v = forced.qkv(DTYPE, batch=pick.randint(1, 9), seq_q=seq_q, seq_k=seq_k, heads=6, dim=dim, dim_v=dim_v)
        if trial % 2:
            plant_outliers(k, v)
        window = pick.choice([(5000, 0), (5000, 5000), (pick.randint(0, 600), pick.randint(0, 300))])
        assert_near(attend(forced, q, k, v, window=window), reference.attention(q, k, v, window=window), lse_error=0.4)


def test_results_repeat_beside_other_work_and_in_a_replay(forced):
    q, k, v = forced.qkv(DTYPE, batch=3, seq_q=2100, seq_k=2100, heads=8, kv_heads=4)
    plant_outliers(k, v)
    first = attend(forced, q, k, v, causal=True)
    assert_near(first, reference.attention(q, k, v, causal=True))
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        results.append(foveal.attention(q, k, v, causal=True, precision="8bit", return_lse=True))
    for _ in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            results += [foveal.attention(q, k, v, causal=True, precision="8bit", return_lse=True) for _ in range(3)]
        graph.replay()
    torch.cuda.synchronize()
    assert_identical(results, [first] * len(results))


def test_keys_outside_the_range_reach_nothing(forced):
    q, k, v = forced.qkv(DTYPE, batch=4, seq_q=300, seq_k=900)
    options = {"key_start": forced.indices([0, 301, 400, 7]), "key_end": forced.indices([900, 777, 400, 8])}
    options |= {"window": (350, 100), "sinks": forced.randn(4)}
    expected = reference.attention(q, k, v, **options)
    for x in k, v:
        x[1, :301], x[1, 777:], x[2] = nan, inf, nan
    assert_near(attend(forced, q, k, v, **options), expected)


def test_an_outlier_that_no_query_wants_hides_no_other_key(forced):
    """The early rows see only keys far below the centre, which is where a key that is left out might seem to be."""
    q, k, v = forced.qkv(DTYPE, batch=1, seq_q=512, seq_k=512)
    q[..., 0], k[:, :256, :, 0], k[:, 256:, :, 0], k[:, 3, :, 0] = 16, -12, 12, -1000
    out, _ = attend(forced, q, k, v, causal=True)
    expected, _ = reference.attention(q, k, v, causal=True)
    assert (out - expected)[:, :256].abs().sum() <= 0.06 * expected[:, :256].abs().sum()


@pytest.mark.parametrize("heads", [2, 16])  # Many heads share stored masks.
def test_block_lists_over_several_segments(forced, heads):
    q, k, v = forced.qkv(DTYPE, batch=2, seq_q=1100, seq_k=9000, heads=heads, kv_heads=1)
    plant_outliers(k, v)

    def visible(b, h, row, key):
        return (row // 256 != 2) & (((key - 8 * row).abs() < 300) | (key < 3) | (key > 8700))

    mask = visible(0, 0, torch.arange(1100, device="cuda")[:, None], torch.arange(9000, device="cuda"))
    out, lse = attend(forced, q, k, v, mask_mod=visible)
    assert_near((out[:, :, :2], lse[:, :2]), reference.attention(q[:, :, :2], k, v, mask=mask))


@pytest.mark.parametrize("page", [1, 16, 48])
def test_paged_prompts_in_a_window(forced, page):
    batch = Batch(forced, DTYPE, [2000, 90, 1300, 70, 0], [150, 1, 700, 70, 0], page=page)
    expected = batch.plain(window=(500, 0))[0](torch.float64)
    batch.table[0, : 1300 // page] = -1  # No query sees these pages.
    result = batch.attend(precision="8bit", window=(500, 0))
    assert "8bit" in _core.last_kernel()
    assert_near(result, expected)


def test_a_bad_index_spoils_only_its_sequence(forced):
    batch = Batch(forced, DTYPE, [700, 600, 500], [150, 200, 100])
    expected, _ = batch.attend(precision="8bit", window=(5000, 0))
    batch.table[0, 5], batch.seq_lens[2] = 10**6, 10**6
    out = foveal.paged_attention(*batch.arguments, cu_seqlens_q=batch.cu_seqlens_q, precision="8bit", window=(5000, 0))
    with pytest.raises(IndexError, match="block_table"):
        foveal.synchronize()
    assert out[:150].isnan().all()
    assert out[350:].isnan().all()
    assert_identical(out[150:350], expected[150:350])


def took_8_bits(operation, *arguments, **options):
    """For each query row."""
    exact, out = (operation(*arguments, precision=precision, **options).float() for precision in ("full", "8bit"))
    error = (out - exact).flatten(-2).norm(dim=-1) / exact.flatten(-2).norm(dim=-1)
    assert error.max() < 0.08
    return error > 0.008


def test_the_device_gives_8_bits_to_the_sequences_that_gain(unforced):
    lengths = [100, 14000, 300, 9000]
    packed = unforced.packed(DTYPE, lengths, lengths, heads=8, kv_heads=2, dim=128)
    took = took_8_bits(foveal.attention_varlen, *packed).split(lengths)
    assert [float(rows.float().mean()) for rows in took] == [0, 1, 0, 1]

    batch = Batch(
        unforced, DTYPE, [300, 12000, 5000], [300, 4000, 1], heads=8, dim=128, page=1
    )  # The first is gathered.
    took = took_8_bits(foveal.paged_attention, *batch.arguments, cu_seqlens_q=batch.cu_seqlens_q).split([300, 4000, 1])
    assert [float(rows.float().mean()) for rows in took] == [0, 1, 0]


def test_the_device_keeps_16_bits_where_few_keys_are_visible(unforced):
    q, k, v = unforced.qkv(DTYPE, batch=1, seq_q=8192, seq_k=8192, heads=8, kv_heads=8, dim=128)
    for keys, gains in (200, False), (8000, True):
        limit = unforced.indices([keys])
        for options in {"key_end": limit}, {"mask_mod": lambda b, h, row, key: key < limit[0]}:  # noqa: B023
            assert (took_8_bits(foveal.attention, q, k, v, **options) == gains).all()


@pytest.mark.parametrize("dim", [40, 128])
def test_extra_memory_is_within_the_size_of_k_and_v(unforced, dim):
    q, k, v = unforced.qkv(DTYPE, batch=1, seq_q=30_000, seq_k=30_000, heads=4, kv_heads=4, dim=dim)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = foveal.attention(q, k, v, precision="8bit")
    assert "8bit" in _core.last_kernel()
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + k.nbytes + v.nbytes
