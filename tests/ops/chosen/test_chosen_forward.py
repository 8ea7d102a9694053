"""`indices` in `attention` and `attention_varlen`, against float64 under the mask that shows the same keys."""

from math import nan

import pytest
import torch

import foveal
from harness import reference
from harness.accuracy import assert_identical, check_attention, check_varlen, run
from harness.chosen import choose, choose_packed, out_of_range, untidy
from harness.functions import FUNCTIONS
from harness.options import EVERYTHING, make_options
from harness.parameters import dtypes, with_dtypes

SIZES = {"seq_q": 70, "seq_k": 290}


@dtypes(gpu=(torch.bfloat16, torch.float32))
@pytest.mark.parametrize("noise", [0.1, 100], ids=["alike", "unrelated"])
def test_lists_for_all_heads_and_for_each(backend, noise, dtype):
    qkv = backend.qkv(dtype, **SIZES)
    check_attention(backend, *qkv, indices=backend.indices(choose((2, 70), 290, 150, noise=noise)))
    check_attention(backend, *qkv, indices=backend.indices(untidy(choose((2, 70, 2), 290, 37, noise=noise))))


@dtypes(torch.bfloat16)
@pytest.mark.parametrize(("block", "count"), [(4, 20), (7, 50), (64, 3), (1000, 2)])
def test_blocks_of_keys_of_which_the_last_is_short(backend, block, count, dtype):
    lists = untidy(choose((2, 70, 2), 290, count, block, noise=1))
    lists[:, ::3, :, -1] = 289 // block
    check_attention(backend, *backend.qkv(dtype, **SIZES), indices=backend.indices(lists), index_block=block)


@dtypes(torch.bfloat16)
def test_few_queries_that_choose_many_keys(backend, dtype):
    for seq_q in 1, 3:
        qkv = backend.qkv(dtype, batch=1, seq_q=seq_q, seq_k=6000)
        check_attention(backend, *qkv, indices=backend.indices(choose((1, seq_q), 6000, 4500)))


@dtypes(torch.bfloat16)
def test_queries_that_choose_nothing(backend, dtype):
    q, k, v = backend.qkv(dtype, **SIZES)
    for count, keys in (0, 290), (5, 290), (5, 0):
        out, _ = check_attention(backend, q, k[:, :keys], v[:, :keys], indices=backend.indices([[[-1] * count]]))
        assert not out.any()


@dtypes(torch.bfloat16)
def test_any_form_of_the_same_lists(backend, dtype):
    qkv, lists = backend.qkv(dtype, **SIZES), backend.indices(untidy(choose((1, 70, 1), 290, 40)))
    expected = check_attention(backend, *qkv, indices=lists.repeat(2, 1, 1, 1))
    forms = [
        lists,
        lists[:, :, 0],
        lists.expand(2, 70, 2, 40),
        lists.long().masked_fill(lists < 0, -(2**32)),
        lists.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
        lists.repeat_interleave(3, -1)[..., 1::3],
    ]
    for form in forms:
        assert_identical(run(backend, foveal.attention, *qkv, indices=form), expected)
    check_attention(backend, *qkv, indices=lists[:, 5:6])
    check_attention(backend, *qkv, indices=lists[..., :1].expand(2, 70, 2, 1000))


# heads, kv_heads, dim, dim_v, index_block
SHAPES = {"mha": (3, 3, 80, 48, 1), "qwen4": (16, 2, 256, 256, 4), "mla": (16, 1, 576, 512, 1)}
SHAPES |= {"mla128": (128, 1, 576, 512, 1), "odd_group": (14, 2, 128, 128, 16)}


@pytest.mark.parametrize(
    "shape", [pytest.param(name, marks=[] if name == "mla" else pytest.mark.not_simulated) for name in SHAPES]
)
@dtypes(torch.bfloat16, torch.float32, gpu=[torch.bfloat16])
def test_head_shapes(backend, shape, dtype):
    heads, kv_heads, dim, dim_v, block = SHAPES[shape]
    q, k, v = backend.qkv(dtype, batch=1, seq_q=11, seq_k=290, heads=heads, kv_heads=kv_heads, dim=dim, dim_v=dim_v)
    v = k[..., :dim_v] if "mla" in shape else v
    lists = untidy(choose((1, 11), 290, 150 // block, block))
    check_attention(backend, q, k, v, indices=backend.indices(lists), index_block=block, causal=True)


OPTIONS = ["causal+window_left+sinks", EVERYTHING, "causal+bool_mask+dropout"]


@with_dtypes("names", OPTIONS, gpu=[torch.bfloat16], simulated=OPTIONS[1:])
def test_the_other_rules_still_hold(backend, names, dtype):
    q, k, v = backend.qkv(dtype, **SIZES)
    lists = backend.indices(untidy(choose((2, 70, 2), 290, 60, 2)))
    check_attention(backend, q, k, v, indices=lists, index_block=2, **make_options(backend, names, q, k))


@with_dtypes("name", ["per_head", "t5"], gpu=[torch.bfloat16], simulated=["per_head"])
def test_functions_see_the_keys_own_places(backend, name, dtype):
    lists = backend.indices(untidy(choose((2, 70), 290, 100)))
    check_attention(backend, *backend.qkv(dtype, **SIZES), indices=lists, **FUNCTIONS[name](backend))


@dtypes(torch.bfloat16)
@pytest.mark.parametrize(("block", "heads"), [(1, ()), (4, (2,))])
def test_packed_sequences(backend, block, heads, dtype):
    lengths_q, lengths_k = [40, 0, 1, 9, 3], [290, 20, 77, 9, 0]
    q, k, v, cu_q, cu_k = backend.packed(dtype, [*lengths_q, 2], [*lengths_k, 5])
    lists = untidy(choose_packed(lengths_q, lengths_k, 30, block, heads))
    unread = torch.full_like(lists[:2], 2**30)  # The last two queries are in no sequence.
    lists = backend.indices(torch.cat([lists, unread]))
    check_varlen(backend, q, k, v, cu_q[:-1], cu_k[:-1], indices=lists, index_block=block, causal=True)


@dtypes(torch.bfloat16)
@pytest.mark.parametrize("block", [1, 4])
def test_a_key_that_no_query_chose_reaches_nothing(backend, block, dtype):
    q, k, v = backend.qkv(dtype, **SIZES)
    lists = untidy(choose((2, 70, 2), 290, 40 // block, block, noise=0.1))
    options = {"indices": backend.indices(lists.masked_fill(lists == 0, -1)), "index_block": block}
    expected = check_attention(backend, q, k, v, **options)
    unchosen = ~reference.chosen(*options.values(), 2, 290).any(2).mT
    assert unchosen.float().mean() > 0.5
    k[unchosen], v[unchosen] = nan, nan
    assert_identical(run(backend, foveal.attention, q, k, v, **options), expected)


@dtypes(torch.bfloat16)
@pytest.mark.parametrize(("entry", "block"), [(290, 1), (73, 4), (2**31 - 1, 4), (2**32 + 5, 1), (2**62, 4)])
def test_an_index_past_the_keys(backend, entry, block, dtype):
    qkv = backend.qkv(dtype, **SIZES)
    lists = backend.indices(choose((2, 70), 290, 20, block), torch.int32 if entry < 2**31 else torch.int64)
    lists[1, 3, 7] = entry  # The causal rule would hide it.
    with out_of_range(f"indices must lie below .* ha[sd] {entry}"):
        foveal.attention(*qkv, indices=lists, index_block=block, causal=True)


@dtypes(torch.bfloat16)
def test_an_index_past_its_own_sequence(backend, dtype):
    lists = backend.indices(choose_packed([5, 5], [20, 90], 8))
    lists[4, 0] = 20
    with out_of_range(r"indices must lie below .* ha[sd] 20"):
        foveal.attention_varlen(*backend.packed(dtype, [5, 5], [20, 90]), indices=lists, causal=True)
