"""The options of `attention`, alone and together."""

from math import inf

import pytest
import torch

import foveal
from harness.accuracy import assert_identical, check_attention, run
from harness.options import COMBINED, EVERYTHING, SINGLE, make_options
from harness.parameters import BOTH_WIDTHS, dtypes, with_dtypes


def check_both_ways(backend, names, dtype, **sizes):
    for seq_q, seq_k in (150, 290), (300, 131):
        q, k, v = backend.qkv(dtype, seq_q=seq_q, seq_k=seq_k, **sizes)
        check_attention(backend, q, k, v, **make_options(backend, names, q, k))


@pytest.mark.dtypes_differ
@with_dtypes("names", SINGLE, gpu=BOTH_WIDTHS)
def test_alone(backend, names, dtype):
    check_both_ways(backend, names, dtype)


@with_dtypes("names", COMBINED, gpu=[torch.float16])
def test_combined(backend, names, dtype):
    check_both_ways(backend, names, dtype)


@with_dtypes(
    "dim, dim_v",
    [(128, 128), (64, 64), (80, 80), (256, 256), (320, 320), (192, 128)],
    simulated=[(128, 128), (320, 320), (192, 128)],
)
def test_everything_at_other_head_sizes(backend, dim, dim_v, dtype):
    check_both_ways(backend, EVERYTHING, dtype, dim=dim, dim_v=dim_v)


@with_dtypes("seq_q", [1, 7], gpu=[torch.float16, torch.float32])
def test_everything_while_decoding(backend, seq_q, dtype):
    q, k, v = backend.qkv(dtype, batch=3, seq_q=seq_q, seq_k=3000, heads=8)
    options = make_options(backend, EVERYTHING, q, k)
    options |= {"window": (2000, 500), "alibi_slopes": options["alibi_slopes"] / 100}
    check_attention(backend, q, k, v, **options)


@with_dtypes("seq_q, dim", [(1, 128), (3, 72)], gpu=[torch.bfloat16], simulated=())
def test_everything_but_a_mask_while_decoding(backend, seq_q, dim, dtype):
    q, k, v = backend.qkv(dtype, batch=3, seq_q=seq_q, seq_k=3000, heads=8, dim=dim)
    options = make_options(backend, EVERYTHING, q, k)
    options |= {"mask": None, "window": (2001, 500), "alibi_slopes": options["alibi_slopes"] / 100}
    check_attention(backend, q, k, v, **options)


MASK_SHAPES = [(), (290,), (150, 1), (150, 290), (4, 1, 290), (4, 150, 290), (2, 1, 1, 290), (2, 1, 150, 290)]


@pytest.mark.parametrize("kind", ["bool", "additive"])
@with_dtypes("shape", [*MASK_SHAPES, (2, 4, 1, 1)], gpu=BOTH_WIDTHS)
def test_mask_broadcasts(backend, kind, shape, dtype):
    mask = backend.rand(*shape) < 0.7 if kind == "bool" else backend.randn(*shape, dtype=dtype)
    check_attention(backend, *backend.qkv(dtype), mask=mask)


@pytest.mark.dtypes_differ
@with_dtypes("mask_dtype", ["float16", "bfloat16"])
def test_mask_may_have_any_floating_dtype(backend, mask_dtype, dtype):
    check_attention(backend, *backend.qkv(dtype), mask=backend.randn(150, 290, dtype=getattr(torch, mask_dtype)))


@pytest.mark.parametrize("kind", ["bool", "additive"])
@dtypes(gpu=BOTH_WIDTHS)
def test_mask_hides_whole_tiles_and_rows(backend, kind, dtype):
    blocks = torch.tensor([[0, 0, 1, 0, 1], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0], [0, 0, 0, 0, 1]], dtype=torch.bool)
    mask = backend.tensor(blocks.repeat_interleave(128, 0).repeat_interleave(128, 1))
    if kind == "additive":
        mask = torch.where(mask, 0.0, -inf).to(dtype)
    check_attention(backend, *backend.qkv(dtype, batch=1, seq_q=512, seq_k=640, heads=2), mask=mask)


@with_dtypes("name", ["alibi_slopes", "sinks"], gpu=[torch.bfloat16])
def test_per_head_options_in_the_dtype_of_q(backend, name, dtype):
    values = backend.tensor([0.5, 0.01, -0.02, 6.0], dtype)
    check_attention(backend, *backend.qkv(dtype), **{name: values})


@dtypes(gpu=BOTH_WIDTHS)
def test_sinks_of_any_size(backend, dtype):
    check_attention(backend, *backend.qkv(dtype), sinks=backend.tensor([-inf, -1e30, 300.0, 1e30]))


@dtypes(gpu=[torch.float16, torch.float32])
def test_a_row_that_sees_nothing_gives_its_sink(backend, dtype):
    q, k, v = backend.qkv(dtype, seq_q=400, seq_k=100)
    sinks = backend.tensor([-inf, -3.0, 0.0, 2.5])
    out, lse = check_attention(backend, q, k, v, causal=True, window=(45, None), sinks=sinks)
    assert not out[:, :300].any()
    torch.testing.assert_close(lse[..., :300], sinks[:, None].expand(2, 4, 300), rtol=1e-6, atol=1e-6)


@with_dtypes("softcap", [1e-3, 30.0, 1e4, 1e30], gpu=BOTH_WIDTHS)
def test_softcap_of_any_size(backend, softcap, dtype):
    q, k, v = backend.qkv(dtype)
    check_attention(backend, 3 * q, k, v, softcap=softcap)


@dtypes(gpu=BOTH_WIDTHS)
def test_int64_indices(backend, dtype):
    q, k, v = backend.qkv(dtype)
    options = make_options(backend, "offsets+key_range", q, k)
    check_attention(backend, q, k, v, causal=True, **{name: value.long() for name, value in options.items()})


@dtypes(gpu=BOTH_WIDTHS)
def test_q_offset_may_be_a_tensor_with_no_axes(backend, dtype):
    check_attention(backend, *backend.qkv(dtype), causal=True, q_offset=backend.indices(17))


@dtypes(gpu=BOTH_WIDTHS)
def test_q_offset_overrides_align(backend, dtype):
    check_attention(backend, *backend.qkv(dtype), causal=True, q_offset=60, align="top_left")


@pytest.mark.dtypes_differ
@with_dtypes("names, dim", [("plain", 64), ("causal", 72), (EVERYTHING, 64)], gpu=[torch.float32])
def test_half_precision(backend, names, dim, dtype):
    q, k, v = backend.qkv(dtype, dim=dim)
    check_attention(backend, q, k, v, precision="half", **make_options(backend, names, q, k))


@dtypes(torch.bfloat16)
def test_half_precision_leaves_16_bit_inputs_alone(backend, dtype):
    q, k, v = backend.qkv(dtype)
    v *= 1e20  # beyond float16
    assert_identical(foveal.attention(q, k, v, precision="half"), foveal.attention(q, k, v))


@with_dtypes("batch, seq_q, seq_k", [(3, 300, 700), (1, 1, 5000)], gpu=BOTH_WIDTHS)
def test_repeats_bit_for_bit(backend, batch, seq_q, seq_k, dtype):
    q, k, v = backend.qkv(dtype, batch=batch, seq_q=seq_q, seq_k=seq_k)
    first = run(backend, foveal.attention, q, k, v, causal=True)
    for deterministic in False, True, False, False:
        assert_identical(run(backend, foveal.attention, q, k, v, causal=True, deterministic=deterministic), first)


@dtypes()
def test_the_output_is_the_same_without_lse(backend, dtype):
    q, k, v = backend.qkv(dtype)
    with_lse, _ = run(backend, foveal.attention, q, k, v)
    out = foveal.attention(q, k, v)
    assert out.is_contiguous()
    assert_identical(out, with_lse)


@dtypes(gpu=[torch.float16, torch.float32])
def test_inputs_are_left_unchanged(backend, dtype):
    q, k, v = backend.qkv(dtype)
    options = make_options(backend, EVERYTHING, q, k)
    inputs = [q, k, v, *(value for value in options.values() if isinstance(value, torch.Tensor))]
    copies = [value.clone() for value in inputs]
    run(backend, foveal.attention, q, k, v, **options)
    assert_identical(inputs, copies)
