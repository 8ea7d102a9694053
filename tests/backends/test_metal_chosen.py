"""Chosen keys where Metal has paths of its own, or promises more. The tests share kernels, to compile few."""

from math import inf, nan

import pytest
import torch

import foveal
from harness import reference
from harness.accuracy import assert_identical, check_attention, run
from harness.chosen import choose, choose_packed, out_of_range, untidy
from harness.gradients import check_gradients, differentiate, random_upstream
from harness.paging import Batch

QUERIES, KEYS = 37, 90


def inputs(metal, **sizes):
    return metal.qkv(torch.float32, **{"seq_q": QUERIES, "seq_k": KEYS, "dim": 16} | sizes)


@pytest.mark.parametrize("bad", [nan, inf])
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_bad_number_reaches_only_the_queries_that_chose_it_and_their_keys(metal, name, bad):
    q, k, v = inputs(metal, batch=1, heads=2, kv_heads=1)
    lists = choose((1, QUERIES), KEYS, 6, noise=100)
    options, upstream = {"indices": metal.indices(lists)}, random_upstream(metal, q, v)
    (clean, _), clean_gradients = differentiate(metal, foveal.attention, (q, k, v), options, upstream)
    key = lists[0, 5, 0]
    {"k": k, "v": v}[name][0, key, 0, 3] = bad
    (out, _), gradients = differentiate(metal, foveal.attention, (q, k, v), options, upstream)

    choosers = (lists == key).any(-1)
    assert not gradients["q"][choosers].isfinite().all(-1).any()
    assert_identical((out[~choosers], gradients["q"][~choosers]), (clean[~choosers], clean_gradients["q"][~choosers]))
    apart = ~torch.isin(torch.arange(KEYS), lists[choosers])
    assert clean_gradients["k"][0, apart].any()
    for each in "kv":
        assert_identical(gradients[each][0, apart], clean_gradients[each][0, apart])


def test_the_order_of_the_entries_changes_no_bit(metal):
    qkv, lists = inputs(metal), metal.indices(untidy(choose((2, QUERIES, 2), KEYS, 50)))
    expected = check_attention(metal, *qkv, indices=lists)
    assert_identical(run(metal, foveal.attention, *qkv, indices=lists.sort(-1).values), expected)


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (6, 2), (40, 1), (64, 1)])
def test_tiles_that_cut_through_a_query_or_share_its_list(metal, heads, kv_heads):
    lengths_q, lengths_k = [1, 35 if heads < 40 else 3, 2], [50, 70, 9]
    packed = metal.packed(torch.float32, lengths_q, lengths_k, heads=heads, kv_heads=kv_heads, dim=16)
    lists = metal.indices(untidy(choose_packed(lengths_q, lengths_k, 5, 3, noise=1)))
    check_gradients(metal, *packed, indices=lists, index_block=3, window=(40, 1))


def test_the_budget_changes_no_result(metal, monkeypatch):
    q, k, v = inputs(metal)
    options = {"indices": metal.indices(untidy(choose((2, QUERIES, 2), KEYS, 40)))}
    arguments = metal, foveal.attention, (q, k, v), options, random_upstream(metal, q, v)
    results, gradients = differentiate(*arguments)
    monkeypatch.setenv("FOVEAL_METAL_BUDGET", "16")
    cut_results, cut_gradients = differentiate(*arguments)
    assert_identical(cut_results, results)
    assert_identical(cut_gradients, gradients)


@pytest.mark.parametrize("shape", [(2, 4, QUERIES, KEYS), (QUERIES, KEYS), (2, 1, 1, KEYS), (4, QUERIES, 1)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_mask_of_any_shape_gets_its_gradient(metal, shape, deterministic):
    lists = metal.indices(untidy(choose((2, QUERIES), KEYS, 20)))
    check_gradients(metal, *inputs(metal), indices=lists, mask=metal.randn(*shape), deterministic=deterministic)


def test_a_function_reads_only_at_chosen_keys(metal):
    """The table is too short for the last keys. The mask is the same for all keys, yet needs the scores."""
    qkv, table = inputs(metal), metal.randn(KEYS - 10)
    lists = metal.indices(choose((2, QUERIES), KEYS - 10, 20))
    options = {"indices": lists, "mask": metal.randn(QUERIES, 1).requires_grad_()}
    out = foveal.attention(*qkv, **options, score_mod=lambda score, b, h, q, k: score * table[k])
    foveal.synchronize()
    whole = torch.cat([table, table[:10]])
    expected, _ = reference.attention(*qkv, **options, score_mod=lambda score, b, h, q, k: score * whole[k])
    results = [(x.float(), *torch.autograd.grad(x.sum(), options["mask"])) for x in (out, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)

    options["score_mod"] = lambda score, b, h, q, k: score * table[k]
    with pytest.raises(ValueError, match="the same for all keys is added in no fixed order"):
        foveal.attention(*qkv, **options, deterministic=True).sum().backward()
    lists[1, 30, 4] = KEYS - 1
    with out_of_range(f"q_idx 30.* {KEYS - 1}"):
        foveal.attention(*qkv, **options)


def test_an_index_past_the_keys_spoils_only_its_own_query(metal):
    qkv, lists = inputs(metal), metal.indices(choose((2, QUERIES), KEYS, 20))
    expected, _ = check_attention(metal, *qkv, indices=lists)
    lists[1, 3, 7], expected[1, 3], out = KEYS, nan, torch.empty_like(expected)
    with out_of_range(f"query row {QUERIES + 3} had {KEYS}"):
        foveal.attention(*qkv, indices=lists, out=out)
    torch.testing.assert_close(out, expected, equal_nan=True)


def test_a_split_cache_gives_up_its_quads_of_keys(metal):
    lengths = [70, 33]
    lists = metal.indices(choose_packed([1, 1], lengths, 9))
    Batch(metal, torch.bfloat16, lengths, dim=16, layout="split").check(indices=lists)


def test_what_is_past_the_limits_is_refused(metal, monkeypatch):
    qkv, lists = inputs(metal), metal.indices([[[0]]])
    with pytest.raises(ValueError, match="on Metal a query may have 65536 entries in indices, but has 65537"):
        foveal.attention(*qkv, indices=lists.repeat(1, 1, 2**16 + 1))
    monkeypatch.setenv("FOVEAL_TILES", "64x32")
    with pytest.raises(ValueError, match="FOVEAL_TILES is 64x32, but with indices Metal takes up to 32 of each"):
        foveal.attention(*qkv, indices=lists)
