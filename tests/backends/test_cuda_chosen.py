"""Chosen keys on CUDA: what follows from the lists that a tile's queries share, and from their limits."""

from math import inf, nan

import pytest
import torch

import foveal
from harness import reference
from harness.accuracy import assert_identical, check_attention
from harness.chosen import choose, out_of_range, untidy
from harness.gradients import check_gradients, differentiate, random_upstream

DTYPE = torch.bfloat16
# heads, kv_heads, dim
SHAPES = [(4, 2, 64), (16, 2, 256)]


def inputs(gpu, shape=SHAPES[0], **sizes):
    return gpu.qkv(DTYPE, **dict(zip(("heads", "kv_heads", "dim"), shape, strict=True)), **sizes)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("seq_k", "count"), [(290, 20), (4000, 300)], ids=["whole", "split"])
def test_what_only_a_neighbour_chose_reaches_nothing(gpu, shape, seq_k, count):
    q, k, v = inputs(gpu, shape, batch=1, seq_q=40, seq_k=seq_k)
    lists = choose((1, 40), seq_k, count, 4).clamp(min=2)
    lists[0, 3, 0], lists[0, 37, 0] = 0, 1
    options, upstream = {"indices": gpu.indices(lists), "index_block": 4}, random_upstream(gpu, q, v)
    (expected, _), expected_gradients = differentiate(gpu, foveal.attention, (q, k, v), options, upstream)
    k[0, 1], v[0, 2], v[0, 5, :, 7] = nan, nan, inf
    (out, _), gradients = differentiate(gpu, foveal.attention, (q, k, v), options, upstream)
    others = [query for query in range(40) if query not in (3, 37)]
    torch.testing.assert_close(out[0, others], expected[0, others], rtol=0, atol=2e-2)
    torch.testing.assert_close(gradients["q"][0, others], expected_gradients["q"][0, others], rtol=0, atol=2e-2)
    assert out[0, 3].isnan().all()
    assert (out[0, 37, :, 7] == inf).all()
    assert out[0, 37, :, 8:].isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "dim", "dim_v"),
    [
        (torch.float16, 3, 3, 192, 128),
        (torch.bfloat16, 14, 2, 75, 41),
        (torch.bfloat16, 130, 1, 328, 72),
        (torch.float32, 16, 1, 576, 512),
    ],
    ids=str,
)
def test_head_shapes_that_fill_no_tile(gpu, dtype, heads, kv_heads, dim, dim_v):
    qkv = gpu.qkv(dtype, batch=1, seq_q=70, heads=heads, kv_heads=kv_heads, dim=dim, dim_v=dim_v)
    lists = gpu.indices(untidy(choose((1, 70, kv_heads), 290, 12, 12)))
    check_gradients(gpu, *qkv, indices=lists, index_block=12, causal=True, sinks=gpu.randn(heads))


def test_more_keys_than_one_bitmap_covers(gpu):
    q, k, v = inputs(gpu, batch=1, seq_q=5, seq_k=900_001)
    lists = torch.cat([torch.randint(300_000, (1, 5, 90)), torch.randint(899_950, 900_001, (1, 5, 60))], -1)
    check_gradients(gpu, q, k, v, indices=gpu.indices(untidy(lists)))


def test_lists_longer_than_a_segment_whose_members_take_turns_in_shared_memory(gpu):
    lists = choose((1, 40), 40_000, 5000, noise=100)
    check_gradients(gpu, *inputs(gpu, batch=1, seq_q=40, seq_k=40_000), indices=gpu.indices(lists))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_blocks_that_windows_and_key_ranges_cut(gpu, shape):
    q, k, v = inputs(gpu, shape, seq_q=70, seq_k=601)
    k[0, :6], v[0, :6], k[1, 599:], v[1, 599:] = nan, nan, nan, nan
    rules = {"key_start": gpu.indices([6, 0]), "key_end": gpu.indices([601, 599]), "window": (550, 9)}
    lists = gpu.indices(untidy(choose((2, 70, 2), 601, 120, 4, noise=1)))
    out = foveal.attention(q, k, v, indices=lists, index_block=4, **rules)
    expected, _ = check_attention(gpu, q, k.nan_to_num(), v.nan_to_num(), indices=lists, index_block=4, **rules)
    assert_identical(out, expected)


def test_deterministic_gradients_repeat_over_many_tiles(gpu):
    q, k, v = inputs(gpu, batch=1, seq_q=3000, seq_k=700)
    options = {"indices": gpu.indices(untidy(choose((1, 3000, 2), 700, 40))), "deterministic": True}
    upstream = random_upstream(gpu, q, v)
    expected = check_gradients(gpu, q, k, v, upstream=upstream, **options)
    assert_identical(differentiate(gpu, foveal.attention, (q, k, v), options, upstream)[1], expected)


def test_a_bias_gets_its_gradient(gpu):
    qkv, lists = inputs(gpu, seq_q=70), gpu.indices(untidy(choose((2, 70), 290, 100)))
    check_gradients(gpu, *qkv, indices=lists, mask=gpu.randn(4, 1, 290))
    with pytest.raises(ValueError, match="the gradient of a mask that is broadcast"):
        check_gradients(gpu, *qkv, indices=lists, mask=gpu.randn(4, 1, 290), deterministic=True)
    check_gradients(gpu, *qkv, indices=lists, mask=gpu.randn(4, 1, 290).expand(2, 4, 70, 290), deterministic=True)


def test_a_function_may_be_out_of_range_only_at_keys_that_were_not_chosen(gpu):
    qkv, lists, table = inputs(gpu, seq_q=70), gpu.indices(choose((2, 70), 200, 100)), gpu.randn(200)
    out = foveal.attention(*qkv, indices=lists, score_mod=lambda s, b, h, q, k: s + table[k])
    expected, _ = reference.attention(*qkv, indices=lists, mask=torch.cat([table, table.new_zeros(90)]))
    torch.testing.assert_close(out.double(), expected, atol=3e-2, rtol=0)
    lists[1, 33, 5] = 210
    with out_of_range("q_idx 33 and kv_idx 210"):
        foveal.attention(*qkv, indices=lists, score_mod=lambda s, b, h, q, k: s + table[k])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_graph_reads_the_lists_anew_and_a_bad_index_spoils_only_its_query(gpu, shape):
    qkv, lists = inputs(gpu, shape, seq_q=70), gpu.indices(choose((2, 70), 290, 20, 4))
    foveal.attention(*qkv, indices=lists, index_block=4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = foveal.attention(*qkv, indices=lists, index_block=4)
    lists.copy_(untidy(choose((2, 70), 290, 20, 4)))
    lists[1, 9] = -1
    expected, _ = check_attention(gpu, *qkv, indices=lists, index_block=4)
    lists[1, 9, 3], expected[1, 9] = 73, nan
    with out_of_range("query row 79 had 73"):
        graph.replay()
    assert_identical(out, expected)
