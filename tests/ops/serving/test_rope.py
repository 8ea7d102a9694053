"""The rotary operations, QK-norm, and their gradients."""

from math import nan

import pytest
import torch

import foveal
from harness import rotary
from harness.accuracy import assert_identical
from harness.layouts import copy_among_nans, laid_out
from harness.memory import POISON, assert_only_view_written, guarded_allocations
from harness.paging import FP8, Caches
from harness.parameters import BOTH_WIDTHS, dtypes, with_dtypes
from harness.rotary import PAIRINGS, assert_rounded_once, random_tables

pytestmark = pytest.mark.dtypes_differ

SIZES = [(64, 32), (128, 32), (80, 12), (2, 1), (6, 1), (70, 35), (64, 0), (576, 32), (1100, 550)]
FEW_SIZES = [(64, 32), (80, 12), (1100, 550)]


def qk(backend, dtype, *leading, dim=64, heads=(5, 2)):
    return [backend.randn(*leading, count, dim, dtype=dtype) for count in heads]


def weights(backend, dim=64, dtype=torch.float32):
    return [1 + backend.randn(dim, dtype=dtype) / 4 for _ in range(2)]


def some_positions(backend, *shape, rows=50, dtype=torch.int64):
    return backend.indices(torch.randint(rows, shape), dtype)


def check_rope(backend, x, tables, out=None, **options):
    __tracebackhide__ = True
    expected = rotary.rope(x, *tables, **options)
    with guarded_allocations():
        result = foveal.rope(x, *tables, out=out, **options)
    assert x.numel() == 0 or backend.ran("tokens")
    assert result.dtype == x.dtype
    assert_rounded_once(result, expected)
    return result


def check_norm(backend, inputs, weights, tables, out=None, **options):
    __tracebackhide__ = True
    expected = [rotary.rope(x, *tables, weight, **options) for x, weight in zip(inputs, weights, strict=True)]
    with guarded_allocations():
        results = foveal.qk_norm_rope(*inputs, *weights, *tables, out=out, **options)
    assert backend.ran("tokens")
    for name, result, wanted in zip("qk", results, expected, strict=True):
        assert_rounded_once(result, wanted, name)
    return results


@pytest.mark.parametrize("pairing", PAIRINGS)
@with_dtypes("dim, pairs", SIZES, simulated=FEW_SIZES)
def test_pairings_and_sizes(backend, pairing, dim, pairs, dtype):
    x = backend.randn(19, 3, dim, dtype=dtype)
    check_rope(backend, x, random_tables(backend, 50, pairs), positions=some_positions(backend, 19), pairing=pairing)


def test_known_values(backend):
    """A quarter turn, and a half turn."""
    x, cos, sin = backend.tensor([[[1.0, 2, 3, 4, 5, 6]]]), backend.tensor([[0.0, -1]]), backend.tensor([[1.0, 0]])
    for pairing, expected in {
        "half": [-3, -2, 1, -4, 5, 6],
        "interleaved": [-2, 1, -3, -4, 5, 6],
        "half_head": [-4, -2, 3, 1, -5, 6],
    }.items():
        assert foveal.rope(x, cos, sin, pairing=pairing).flatten().tolist() == expected


@pytest.mark.parametrize(
    ("leading", "shape"),
    [((7,), None), ((2, 3, 7), None), ((3, 7), (7,)), ((3, 7), (3, 7)), ((3, 7), (3, 1)), ((7,), ()), ((2, 0), None)],
    ids=str,
)
@dtypes(torch.bfloat16)
def test_leading_axes_and_positions(backend, leading, shape, dtype):
    positions = None if shape is None else some_positions(backend, *shape, dtype=torch.int32)
    check_rope(
        backend, backend.randn(*leading, 2, 64, dtype=dtype), random_tables(backend, 50, 32), positions=positions
    )


@pytest.mark.parametrize("of_tables", [torch.float16, torch.bfloat16], ids=str)
@dtypes(torch.bfloat16)
def test_tables_in_16_bits_and_as_views(backend, of_tables, dtype):
    both = torch.cat(random_tables(backend, 50, 32, of_tables), 1)
    check_rope(backend, backend.randn(9, 2, 64, dtype=dtype), both.chunk(2, 1))


@with_dtypes("strides", ["heads_before_rows", "some_heads", "pitch_of_8_bytes", "one_element_in", "columns_outermost"])
def test_any_strides(backend, strides, dtype):
    x, tables = copy_among_nans(strides, backend.randn(2, 9, 3, 64, dtype=dtype)), random_tables(backend, 9, 24)
    out = laid_out(strides, x, POISON)
    assert check_rope(backend, x, tables, out) is out
    assert_only_view_written(out)


@pytest.mark.parametrize("pairing", PAIRINGS)
@with_dtypes("dim, pairs", FEW_SIZES, simulated=FEW_SIZES[:1])
def test_in_place_in_a_fused_qkv(backend, pairing, dim, pairs, dtype):
    q, k, v = backend.randn(19, 9, dim, dtype=dtype).split([5, 2, 2], 1)
    values, tables = v.clone(), random_tables(backend, 19, pairs)
    expected = tuple(check_rope(backend, x, tables, pairing=pairing) for x in (q, k))
    assert_identical(foveal.rope_qk(q, k, *tables, pairing=pairing), expected)
    results = foveal.rope_qk(q, k, *tables, pairing=pairing, out=(q, k))
    assert all(result is x for result, x in zip(results, (q, k), strict=True))
    assert_identical((q, k, v), (*expected, values))


@dtypes(torch.bfloat16)
def test_a_nan_stays_within_its_pair(backend, dtype):
    x = backend.randn(3, 2, 64, dtype=dtype)
    x[1, 1, 5] = x[2, 0, 60] = nan
    assert check_rope(backend, x, random_tables(backend, 3, 16)).isnan().sum() == 3


def test_autocast_changes_nothing(backend):
    x = backend.randn(1, 1, 4, 64).repeat(1, 2, 1, 1)
    tables, positions = foveal.rope_tables(8194, 64, like=x), backend.indices([8192, 8193])
    expected = check_rope(backend, x, tables, positions=positions)
    with torch.autocast(backend.device, torch.bfloat16):
        assert_identical(foveal.rope(x, *tables, positions=positions), expected)
    assert not torch.allclose(expected[0, 0], expected[0, 1], atol=0.1)


@pytest.mark.parametrize("pairing", PAIRINGS[:2])
@with_dtypes("dim, pairs", [*SIZES, (7, 3)], simulated=FEW_SIZES)
def test_the_norm(backend, pairing, dim, pairs, dtype):
    inputs, tables = qk(backend, dtype, 2, 9, dim=dim), random_tables(backend, 50, pairs)
    options = {"positions": some_positions(backend, 2, 9), "pairing": pairing, "eps": 0.1, "weight_offset": 0.5}
    check_norm(backend, inputs, weights(backend, dim, dtype), tables, **options)


@with_dtypes("dim, pairs", FEW_SIZES, simulated=FEW_SIZES[2:])
def test_the_norm_in_place(backend, dim, pairs, dtype):
    inputs = qk(backend, dtype, 9, dim=dim)
    check_norm(backend, inputs, weights(backend, dim), random_tables(backend, 9, pairs), out=inputs)


@pytest.mark.parametrize("kept", ["q", "k", ""])
@dtypes(torch.bfloat16)
def test_a_missing_weight_skips_its_norm(backend, kept, dtype):
    some = [weight if name == kept else None for name, weight in zip("qk", weights(backend), strict=True)]
    check_norm(backend, qk(backend, dtype, 9), some, random_tables(backend, 9, 32))


@dtypes(torch.bfloat16)
def test_a_partial_rotation_after_the_norm(backend, dtype):
    inputs = qk(backend, dtype, 512, dim=128, heads=(32, 8))
    check_norm(backend, inputs, weights(backend, 128, dtype), random_tables(backend, 512, 32))


@dtypes(torch.float16)
def test_the_norm_of_squares_past_float16(backend, dtype):
    x, ones = backend.tensor([[[300.0] * 128]], dtype), backend.tensor([1.0] * 128, dtype)
    for result in foveal.qk_norm_rope(x, x, ones, ones, ones[None, :64], 0 * ones[None, :64]):
        assert (result == 1).all()


@with_dtypes(
    "layout, form, dim, dim_v",
    [("flash", None, 128, 128), ("split", None, 64, 80), ("split", "e4m3", 64, 64), ("flash", "e5m2", 1100, 12)],
)
def test_the_fused_call_equals_its_steps(backend, layout, form, dim, dim_v, dtype):
    caches = Caches(backend, FP8.get(form, dtype), layout, dim=dim, dim_v=dim_v)
    (q, k), v = qk(backend, dtype, 21, dim=dim), backend.randn(21, 2, dim_v, dtype=dtype)
    norm, tables = weights(backend, dim), random_tables(backend, 50, 24)
    slots = backend.indices([*range(70, 86), -1, 3])  # The last tokens have none, and are still rotated.
    options, scales = {"positions": some_positions(backend, 21)}, {"k_scale": backend.tensor([0.1, 0.3]), "v_scale": 3}
    new_q, new_k = check_norm(backend, (q, k), norm, tables, **options)
    expected, old_k = caches.copy().store(slots, new_k, v, **scales), k.clone()
    with guarded_allocations():
        result = foveal.qk_norm_rope_and_cache(q, k, v, *norm, *tables, *caches, slots, **options, **scales)
    assert_rounded_once(result, rotary.rope(q, *tables, norm[0], **options))
    assert_identical((result, k), (new_q, old_k))
    caches.assert_equal(expected)


@dtypes(torch.bfloat16)
def test_the_fused_call_in_place_and_without_a_norm(backend, dtype):
    q, k, v = backend.randn(21, 9, 64, dtype=dtype).split([5, 2, 2], 1)
    caches, tables, slots = Caches(backend, dtype), random_tables(backend, 21, 32), backend.indices(range(21))
    new_q, new_k = foveal.rope_qk(q, k, *tables)
    expected = caches.copy().store(slots, new_k, v)
    assert foveal.qk_norm_rope_and_cache(q, k, v, None, None, *tables, *caches, slots, out=q) is q
    assert_identical(q, new_q)
    caches.assert_equal(expected)


def check_gradients(backend, operation, plain, leaves):
    """Both take the leaves, and give a tuple."""
    __tracebackhide__ = True
    leaves = [x.detach().requires_grad_() for x in leaves]
    wide = [x.detach().double().requires_grad_() for x in leaves]
    with guarded_allocations(), torch.autograd.set_multithreading_enabled(False):
        results = operation(*leaves)
        upstream = [backend.randn(*x.shape, dtype=x.dtype) for x in results]
        gradients = torch.autograd.grad(results, leaves, upstream)
    assert backend.ran("tokens")
    expected = torch.autograd.grad(plain(*wide), wide, [x.double() for x in upstream])
    for index, (leaf, gradient, wanted) in enumerate(zip(leaves, gradients, expected, strict=True)):
        assert gradient.dtype == leaf.dtype
        assert_rounded_once(gradient, wanted, f"gradient {index}")


@with_dtypes("pairing", PAIRINGS)
def test_the_gradients_of_a_rotation(backend, pairing, dtype):
    tables, options = random_tables(backend, 50, 24), {"positions": some_positions(backend, 9), "pairing": pairing}

    def plain(*inputs):
        return [rotary.rope(x, *tables, **options) for x in inputs]

    inputs = qk(backend, dtype, 2, 9)
    check_gradients(backend, lambda x: [foveal.rope(x, *tables, **options)], plain, inputs[:1])
    check_gradients(backend, lambda q, k: foveal.rope_qk(q, k, *tables, **options), plain, inputs)


def check_norm_gradients(backend, inputs, norm, tables, **options):
    def plain(q, k, q_weight, k_weight=None):
        return rotary.rope(q, *tables, q_weight, **options), rotary.rope(k, *tables, k_weight, **options)

    def ours(q, k, q_weight, k_weight=None):
        return foveal.qk_norm_rope(q, k, q_weight, k_weight, *tables, **options)

    check_gradients(backend, ours, plain, [*inputs, *norm])


@with_dtypes(
    "dim, pairs, pairing",
    [(64, 32, "half"), (80, 12, "interleaved"), (6, 2, "half_head"), (1100, 500, "half"), (7, 3, "interleaved")],
)
def test_the_gradients_of_the_norm(backend, dim, pairs, pairing, dtype):
    options = {"positions": some_positions(backend, 3, 11), "pairing": pairing, "eps": 0.1, "weight_offset": 0.5}
    inputs, tables = qk(backend, dtype, 3, 11, dim=dim), random_tables(backend, 50, pairs)
    check_norm_gradients(backend, inputs, weights(backend, dim, dtype), tables, **options)


@dtypes(torch.bfloat16)
def test_the_gradients_with_one_weight(backend, dtype):
    check_norm_gradients(backend, qk(backend, dtype, 9), weights(backend)[:1], random_tables(backend, 9, 32))


@pytest.mark.large
@dtypes(gpu=BOTH_WIDTHS)
def test_the_gradients_over_many_tokens(backend, dtype):
    tokens = 7001 if backend.is_gpu else 301
    inputs = qk(backend, dtype, 3, tokens, dim=128, heads=(17, 3))
    check_norm_gradients(backend, inputs, weights(backend, 128), random_tables(backend, tokens, 64))


@dtypes(torch.bfloat16)
def test_an_expanded_upstream_gradient_and_an_unused_result(backend, dtype):
    (q, k), norm, tables = qk(backend, dtype, 9), weights(backend), random_tables(backend, 9, 32)
    leaves = [x.requires_grad_() for x in (q, k, *norm)]
    wide = q.detach().double().requires_grad_()
    foveal.qk_norm_rope(*leaves, *tables)[0].sum().backward()
    rotary.rope(wide, *tables, norm[0].detach()).sum().backward()
    assert_rounded_once(q.grad, wide.grad)
    assert not k.grad.any()
    assert not norm[1].grad.any()


@dtypes(torch.bfloat16)
def test_without_tokens_the_weights_get_zeros(backend, dtype):
    leaves = [x.requires_grad_() for x in (*qk(backend, dtype, 0), *weights(backend))]
    with guarded_allocations():
        sum(x.sum() for x in foveal.qk_norm_rope(*leaves, *random_tables(backend, 9, 32))).backward()
    assert all(x.grad.shape == x.shape and not x.grad.any() for x in leaves)


def test_a_second_derivative_is_refused():
    x = torch.randn(3, 2, 8, requires_grad=True)
    out = foveal.rope(x, *foveal.rope_tables(3, 8))
    (gradient,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="rope: foveal has no second derivative"):
        gradient.sum().backward()
