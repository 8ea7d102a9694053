"""`merge_attention`."""

from math import inf, nan

import pytest
import torch

import foveal
from foveal import _core
from harness import reference
from harness.accuracy import assert_accurate, assert_identical
from harness.gradients import assert_gradients_accurate, random_upstream
from harness.memory import guarded_allocations
from harness.parameters import BOTH_WIDTHS, DTYPES, dtypes, with_dtypes

pytestmark = pytest.mark.dtypes_differ


def random_parts(backend, dtype, count, shape=(2, 37, 3, 64)):
    *batch, rows, heads, _ = shape
    outs = [backend.randn(*shape, dtype=dtype) for _ in range(count)]
    return outs, [3 * backend.randn(*batch, heads, rows) for _ in range(count)]


def check_merge(outs, lses):
    """The output is float32 arithmetic, rounded once."""
    with guarded_allocations():
        out, lse = foveal.merge_attention(outs, lses)
    expected_out, expected_lse = reference.merge_attention(outs, lses)
    assert (out.dtype, lse.dtype) == (outs[0].dtype, torch.float32)
    torch.testing.assert_close(
        out.double(), expected_out, rtol=torch.finfo(out.dtype).eps / 2, atol=3e-6, equal_nan=True
    )
    torch.testing.assert_close(lse.double(), expected_lse, rtol=5e-7, atol=2e-6, equal_nan=True)
    return out, lse


@with_dtypes("count", [1, 2, 3, 9, 70], gpu=DTYPES)
def test_any_number_of_parts(backend, count, dtype):
    check_merge(*random_parts(backend, dtype, count))
    assert not backend.is_gpu or _core.last_kernel().startswith("cuda merge")


SHAPES = [(300, 4, 64), (1, 1, 1, 1), (2, 5, 3, 7), (1, 9, 2, 576), (3, 1, 1000), (66000, 1, 1, 8)]


@with_dtypes("shape", [*SHAPES, (0, 5, 2, 8), (2, 0, 2, 8), (5, 0, 8)])
def test_shapes(backend, shape, dtype):
    check_merge(*random_parts(backend, dtype, 2, shape))


def strided_parts(backend, dtype):
    outs, lses = random_parts(backend, dtype, 4)
    outs[0] = outs[0].transpose(1, 2).contiguous().transpose(1, 2)
    outs[1] = backend.randn(2, 37, 3, 129, dtype=dtype)[..., 1::2]
    outs[2] = outs[2][:1].expand(2, -1, -1, -1)
    lses[1] = lses[1].mT.contiguous().mT
    lses[3] = lses[3][..., :1].expand(-1, -1, 37)
    return tuple(outs), tuple(lses)


@dtypes()
def test_each_part_has_its_own_strides(backend, dtype):
    check_merge(*strided_parts(backend, dtype))


EMPTY_ROWS = slice(0, 20), slice(10, 30), slice(15, 25)


def parts_with_empty_rows(backend, dtype):
    outs, lses = random_parts(backend, dtype, 3)
    for index, rows in enumerate(EMPTY_ROWS):
        lses[index][..., rows] = -inf
        outs[index][:, rows] = nan
    return outs, lses


@dtypes()
def test_a_part_that_saw_no_key_is_ignored(backend, dtype):
    out, lse = check_merge(*parts_with_empty_rows(backend, dtype))
    assert not out[:, 15:20].any()
    assert (lse[..., 15:20] == -inf).all()


EXTREME_LSES = [(1e30, 1e30), (-3.4e38, -3.4e38), (3.4e38, -3.4e38), (-500, 500), (1e4, 1e4 + 1)]


@with_dtypes("first, second", EXTREME_LSES)
def test_extreme_lses(backend, first, second, dtype):
    outs, lses = random_parts(backend, dtype, 2)
    out, _ = check_merge(outs, [lses[0].fill_(first), lses[1].fill_(second)])
    assert out.isfinite().all()


@dtypes()
def test_a_nan_reaches_the_output(backend, dtype):
    outs, lses = random_parts(backend, dtype, 2)
    lses[0][0, 0, 0] = lses[1][1, 2, 3] = outs[1][0, 5, 1, 9] = nan
    lses[1][0, 0, 0] = -inf
    out, _ = check_merge(outs, lses)
    assert out.isnan().sum() == 2 * 64 + 1


@dtypes()
def test_one_part_comes_back_unchanged(backend, dtype):
    outs, lses = random_parts(backend, dtype, 1)
    assert_identical(foveal.merge_attention(outs, lses)[0], outs[0])


def merged_causal_parts(q, k, v, sinks):
    def part(start, end, **options):
        keys = k[:, start:end], v[:, start:end]
        return foveal.attention(q, *keys, causal=True, q_offset=140 - start, return_lse=True, **options)

    outs, lses = zip(part(0, 100, sinks=sinks), part(100, 100), part(100, 230), part(230, 290), strict=True)
    return foveal.merge_attention(outs, lses)


@dtypes(gpu=BOTH_WIDTHS)
def test_parts_of_causal_attention_merge_into_the_whole(backend, dtype):
    q, k, v = backend.qkv(dtype)
    sinks = backend.randn(4) + 4
    result = merged_causal_parts(q, k, v, sinks)
    assert_accurate(result, lambda dtype: reference.attention(q, k, v, dtype, causal=True, sinks=sinks), v)


@dtypes(torch.float32)
def test_packed_parts_merge_into_the_whole(backend, dtype):
    q, k, v, cu_q, cu_k = backend.packed(dtype, [70, 90], [100, 60])
    parts = [foveal.attention_varlen(q, k[i::2], v[i::2], cu_q, cu_k // 2, return_lse=True) for i in range(2)]
    result = foveal.merge_attention(*zip(*parts, strict=True))
    assert_accurate(result, lambda dtype: reference.attention_varlen(q, k, v, cu_q, cu_k, dtype), v)


def check_merge_gradients(backend, outs, lses, to_out=True, to_lse=True):
    """Like the output, a gradient is float32 arithmetic, rounded once. Returns those of the outs and of the lses."""
    upstream = random_upstream(backend, outs[0], outs[0], lse=True)
    upstream = [x if wanted else torch.zeros_like(x) for x, wanted in zip(upstream, (to_out, to_lse), strict=True)]

    def differentiate(merge, parts, used):
        parts = [part.detach().requires_grad_() for part in parts]
        results = merge(parts[: len(outs)], parts[len(outs) :])
        gradients = [upstream[i].to(results[i].dtype) for i in used]
        return torch.autograd.grad([results[i] for i in used], parts, gradients)

    with guarded_allocations():
        gradients = differentiate(foveal.merge_attention, [*outs, *lses], [0] * to_out + [1] * to_lse)
    expected = differentiate(reference.merge_attention, [part.double() for part in (*outs, *lses)], [0, 1])
    for gradient, right, part in zip(gradients, expected, [*outs, *lses], strict=True):
        assert gradient.dtype == part.dtype
        terms = 1 if part.ndim == outs[0].ndim else outs[0].shape[-1]
        tolerances = {"rtol": torch.finfo(part.dtype).eps / 2 + 3e-6, "atol": 2e-6 * terms**0.5}
        torch.testing.assert_close(gradient.double(), right, **tolerances)
    return gradients[: len(outs)], gradients[len(outs) :]


@with_dtypes("count", [1, 2, 3, 9, 70])
def test_gradients_of_any_number_of_parts(backend, count, dtype):
    check_merge_gradients(backend, *random_parts(backend, dtype, count))


@with_dtypes("shape", [*SHAPES, (0, 5, 2, 8), (5, 0, 8)])
def test_gradients_of_any_shape(backend, shape, dtype):
    check_merge_gradients(backend, *random_parts(backend, dtype, 2, shape))


@pytest.mark.parametrize("source", ["out", "lse"])
@dtypes(gpu=BOTH_WIDTHS)
def test_gradients_from_one_result_to_parts_with_their_own_strides(backend, source, dtype):
    check_merge_gradients(backend, *strided_parts(backend, dtype), source == "out", source == "lse")


@dtypes()
def test_a_part_that_saw_no_key_gets_zero_gradients(backend, dtype):
    grad_outs, grad_lses = check_merge_gradients(backend, *parts_with_empty_rows(backend, dtype))
    for grad_out, grad_lse, rows in zip(grad_outs, grad_lses, EMPTY_ROWS, strict=True):
        assert not grad_out[:, rows].any()
        assert not grad_lse[..., rows].any()


@with_dtypes("first, second", EXTREME_LSES)
def test_gradients_at_extreme_lses(backend, first, second, dtype):
    outs, lses = random_parts(backend, dtype, 2)
    check_merge_gradients(backend, outs, [lses[0].fill_(first), lses[1].fill_(second)])


@dtypes(gpu=BOTH_WIDTHS)
def test_merged_parts_have_the_gradients_of_the_whole(backend, dtype):
    inputs = dict(zip("qkv", backend.qkv(dtype), strict=True)) | {"sinks": backend.randn(4) + 4}
    q, k, v, sinks = (x.clone().requires_grad_() for x in inputs.values())
    upstream = random_upstream(backend, q, v, lse=True)
    results = merged_causal_parts(q, k, v, sinks)
    gradients = dict(zip(inputs, torch.autograd.grad(results, (q, k, v, sinks), upstream), strict=True))
    options = {"causal": True, "sinks": inputs.pop("sinks")}
    assert_gradients_accurate([x.detach() for x in results], gradients, list(inputs.values()), options, upstream)
