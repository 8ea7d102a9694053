"""`reshape_and_cache` and `reshape_and_cache_flash`."""

from math import inf, nan

import pytest
import torch

import foveal
from harness.accuracy import assert_identical
from harness.layouts import copy_among_nans
from harness.paging import FP8, Caches, bits, encode
from harness.parameters import BOTH_WIDTHS, dtypes, with_dtypes

pytestmark = pytest.mark.dtypes_differ

each_layout = pytest.mark.parametrize("layout", ["flash", "split"])


def tokens(backend, dtype, count=37, heads=2, dim=64, dim_v=None):
    return backend.randn(count, heads, dim, dtype=dtype), backend.randn(count, heads, dim_v or dim, dtype=dtype)


def some_slots(backend, count=37, among=96, dtype=torch.int64):
    slots = torch.randperm(among)[:count]
    slots[5::11] = -1
    return backend.indices(slots, dtype)


def check(backend, caches, key, value, slots, **scales):
    __tracebackhide__ = True
    expected = caches.copy().store(slots, key, value, **scales)
    assert caches.write(key, value, *caches, slots, **scales) is None
    assert backend.ran("tokens")
    caches.assert_equal(expected)


@with_dtypes("layout", ["flash", "split", "heads_first", "one_allocation", "unaligned", "split_unaligned"])
def test_layouts(backend, layout, dtype):
    check(backend, Caches(backend, dtype, layout), *tokens(backend, dtype), some_slots(backend))


@each_layout
@with_dtypes(
    "heads, dim, dim_v, page", [(1, 1, 1, 1), (3, 6, 10, 5), (9, 80, 80, 32), (1, 576, 512, 3), (2, 1100, 8, 2)]
)
def test_sizes(backend, layout, heads, dim, dim_v, page, dtype):
    caches = Caches(backend, dtype, layout, blocks=40, page=page, heads=heads, dim=dim, dim_v=dim_v)
    check(backend, caches, *tokens(backend, dtype, 37, heads, dim, dim_v), some_slots(backend, among=40 * page))


@dtypes(torch.bfloat16)
def test_a_prompt_into_the_split_layout(backend, dtype):
    """A GPU gives each of so many tokens fewer lanes, which go round a head several times."""
    caches = Caches(backend, dtype, "split", blocks=40, dim=144, dim_v=72)
    check(backend, caches, *tokens(backend, dtype, 515, 2, 144, 72), some_slots(backend, 515, among=640))


@with_dtypes("page, dim, dim_v", [(16, 64, 64), (11, 24, 13), (40, 8, 3)])
def test_runs_of_slots_in_the_split_layout(cpu, page, dim, dim_v, dtype):
    """A CPU copies the tokens of consecutive slots together."""
    slots = torch.cat([torch.arange(3, 70), torch.tensor([-1]), torch.arange(70, 79), torch.arange(90, 120)])
    caches = Caches(cpu, dtype, "split", blocks=12, page=page, dim=dim, dim_v=dim_v)
    check(cpu, caches, *tokens(cpu, dtype, len(slots), 2, dim, dim_v), slots)


@with_dtypes("x", [1, 2, 64])
def test_any_x(backend, x, dtype):
    check(backend, Caches(backend, dtype, "split", x=x), *tokens(backend, dtype), some_slots(backend))


@each_layout
@dtypes(torch.bfloat16)
def test_views_of_a_fused_qkv(backend, layout, dtype):
    _, key, value = backend.randn(37, 12, 64, dtype=dtype).split([8, 2, 2], 1)
    check(backend, Caches(backend, dtype, layout), key, value, some_slots(backend, dtype=torch.int32))


@with_dtypes("strides", ["heads_before_rows", "columns_outermost", "one_element_in", "every_second_column"])
def test_inputs_with_any_strides(backend, strides, dtype):
    key, value = (copy_among_nans(strides, x) for x in tokens(backend, dtype))
    check(backend, Caches(backend, dtype), key, value, some_slots(backend, 74)[::2])


@each_layout
@dtypes(torch.float16)
def test_only_the_named_slots_change(backend, layout, dtype):
    caches = Caches(backend, dtype, layout, blocks=1)
    key, value = tokens(backend, dtype, 3)
    check(backend, caches, key, value, backend.indices([2, -1, 7]))
    stored, _ = caches.load(backend.indices(range(16), torch.int64))
    assert_identical(stored[[2, 7]], key[[0, 2]])
    assert stored.isnan().all(2).all(1).sum() == 14


@pytest.mark.parametrize(("count", "mapped"), [(37, 9), (37, 0), (0, 0)])
@dtypes(torch.bfloat16)
def test_the_mapping_gives_the_number_of_tokens(backend, count, mapped, dtype):
    caches, slots, inputs = Caches(backend, dtype), some_slots(backend, mapped), tokens(backend, dtype, count)
    expected = caches.copy().store(slots, *inputs)
    caches.write(*inputs, *caches, slots)
    caches.assert_equal(expected)


@dtypes()
def test_every_bit_is_kept(backend, dtype):
    key, value = tokens(backend, dtype)
    for x in key, value:
        x.view(torch.uint8).random_(256)
    check(backend, Caches(backend, dtype), key, value, some_slots(backend))


@dtypes(torch.bfloat16)
def test_values_that_are_the_first_columns_of_the_keys(backend, dtype):
    caches, slots = Caches(backend, dtype, heads=1, dim=576), some_slots(backend)
    key = backend.randn(37, 1, 576, dtype=dtype)
    caches.values = caches.keys[..., :512]
    check(backend, caches, key, key[..., :512], slots)


@dtypes(gpu=BOTH_WIDTHS)
@pytest.mark.large
def test_many_tokens(backend, dtype):
    caches = Caches(backend, dtype, blocks=400, heads=19, dim=128)
    check(backend, caches, *tokens(backend, dtype, 6001, 19, 128), some_slots(backend, 6001, 6400))


@with_dtypes("form, layout", [(form, layout) for form in FP8 for layout in ("flash", "split")])
def test_fp8_with_a_scale_for_each_head(backend, form, layout, dtype):
    key, value = (x * backend.randn(*x.shape).mul(3).exp().clamp(max=9000).to(dtype) for x in tokens(backend, dtype))
    scales = {"k_scale": backend.tensor([0.3, 7.0]), "v_scale": backend.tensor([0.01, 1, 0.7], torch.bfloat16)[::2]}
    check(backend, Caches(backend, FP8[form], layout), key, value, some_slots(backend), **scales)


@dtypes(torch.bfloat16)
def test_fp8_with_scales_for_many_heads(backend, dtype):
    caches, scales = Caches(backend, FP8["e4m3"], heads=11), backend.rand(11) + 0.1
    check(backend, caches, *tokens(backend, dtype, heads=11), some_slots(backend), k_scale=scales, v_scale=2 * scales)


@pytest.mark.parametrize("shape", [None, (), (1,), (1, 1)], ids=str)
@dtypes(torch.bfloat16)
def test_fp8_with_one_scale(backend, shape, dtype):
    scale = 0.37 if shape is None else backend.tensor(0.37).reshape(shape)
    check(backend, Caches(backend, FP8["e4m3"]), *tokens(backend, dtype), some_slots(backend), v_scale=scale)


@pytest.mark.parametrize("form", FP8)
@dtypes(torch.float32)
def test_fp8_rounds_like_torch_around_every_code(backend, form, dtype):
    exact = torch.arange(256, dtype=torch.uint8).view(FP8[form]).float()
    exact = exact[exact.isfinite()].sort().values
    points = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, torch.tensor([inf, -inf, 1e38, 470, 61440, 1e-30, 1e-42])])
    points = torch.cat([points, points.nextafter(torch.tensor(inf)), points.nextafter(torch.tensor(-inf))])
    key = backend.tensor(points[torch.arange(37 * 128) % len(points)]).view(37, 2, 64)
    check(backend, Caches(backend, FP8[form]), key, -key, backend.indices(range(37)))


@pytest.mark.parametrize("form", FP8)
@dtypes(torch.float32)
def test_fp8_keeps_nan(backend, form, dtype):
    caches, slots = Caches(backend, FP8[form]), backend.indices([3], torch.int64)
    caches.buffer.zero_()
    key = backend.tensor([nan, 1] * 64).view(1, 2, 64)
    caches.write(key, -key, *caches, slots)
    assert_identical([x.float() for x in caches.load(slots)], [key, -key])


@each_layout
@dtypes(torch.float32)
def test_fp8_saturates(backend, layout, dtype):
    caches, slots = Caches(backend, torch.uint8, layout, heads=1), backend.indices([0, 1, 2], torch.int64)
    x = backend.tensor([1.0, 300, -1000]).view(3, 1, 1).repeat(1, 1, 64)
    caches.write(x, x, *caches, slots, "fp8", 0.5, 0.5)
    for codes in caches.load(slots):
        assert (codes == backend.tensor([0x40, 0x7E, 0xFE], torch.uint8).view(3, 1, 1)).all()


@pytest.mark.parametrize(("name", "form"), [("auto", "e4m3"), ("fp8_e4m3", "e4m3"), ("fp8_e5m2", "e5m2")])
@dtypes(torch.float32)
def test_what_a_uint8_cache_holds(backend, name, form, dtype):
    caches, slots, inputs = (
        Caches(backend, torch.uint8),
        backend.indices([9, 4], torch.int64),
        tokens(backend, dtype, 2),
    )
    foveal.reshape_and_cache_flash(*inputs, *caches, slots, name)
    assert_identical(caches.load(slots), [bits(encode(x, FP8[form])) for x in inputs])


@dtypes(torch.bfloat16)
def test_a_16_bit_cache_ignores_the_scales(backend, dtype):
    check(backend, Caches(backend, dtype), *tokens(backend, dtype), some_slots(backend), k_scale=2.0, v_scale=3.0)
