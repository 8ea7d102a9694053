"""precision="8bit": its error against float64, what it may never do, and where the plan takes it."""

from math import inf, log, nan

import pytest
import torch

import foveal
from harness import reference
from harness.accuracy import assert_identical
from harness.eight_bit import (
    assert_near,
    assert_took_8_bits,
    attend,
    check,
    force_a_family,
    has_8_bits,
    in_e4m3,
    usual_dtype,
)
from harness.layouts import copy_among_nans
from harness.options import make_options
from harness.paging import Batch

pytestmark = pytest.mark.dtypes_differ

DTYPES = torch.float32, torch.float16, torch.bfloat16
# Enough scores for 8 bits to be faster in float32, and ragged
SIZES = {"batch": 1, "seq_q": 203, "seq_k": 491, "heads": 2, "kv_heads": 1}


@pytest.fixture
def backend(backend, monkeypatch):
    return force_a_family(backend, monkeypatch)


@pytest.mark.not_simulated
def test_each_dtype(backend):
    for dtype in DTYPES:
        check(backend, *backend.qkv(dtype, **SIZES | {"seq_k": 701}))


@pytest.mark.parametrize(
    "names", ["causal", "causal+offset", "key_range", "softcap", "alibi", "sinks", "bool_mask", "causal+bool_mask"]
)
@pytest.mark.extra_kernel
def test_options(backend, names):
    q, k, v = backend.qkv(usual_dtype(backend), **SIZES | {"seq_q": 331, "seq_k": 803})
    options = make_options(backend, names, q, k)
    if "key_start" in options:
        options["key_start"], options["key_end"] = options["key_start"] // 2, options["key_end"] // 2 + 400
    check(backend, q, k, v, **options)


@pytest.mark.parametrize(("dim", "dim_v"), [(40, 33), (72, 96), (128, 128), (192, 128), (256, 256), (576, 512)])
@pytest.mark.extra_kernel
def test_head_sizes_in_a_window(backend, dim, dim_v):
    q, k, v = backend.qkv(usual_dtype(backend), **SIZES | {"heads": 4, "seq_k": 601}, dim=dim, dim_v=dim_v)
    check(backend, q, k, v, window=(401, 3), scale=-(dim**-0.5))


@pytest.mark.parametrize("scored", [False, True])
@pytest.mark.extra_kernel
def test_functions_and_block_lists(backend, scored):
    q, k, v = backend.qkv(usual_dtype(backend), **SIZES | {"seq_k": 1100})
    rows, keys = torch.arange(203, device=q.device)[:, None], torch.arange(1100, device=q.device)

    def visible(b, h, row, key):
        return (key < 50) | (key > 650 + row)

    bias = torch.where(visible(0, 0, rows, keys), (keys % 3).float() * scored, -inf)
    expected = reference.attention(q, k, v, mask=bias)
    # Most keys are hidden, and must not set the rounding of the rest. On a GPU they would for those of their own block.
    k[:, 128 if backend.is_gpu else 64 : 640] = 1e6
    k[:, 55], v[:, 640] = nan, nan if has_8_bits(backend) and not scored else 0
    options = {"score_mod": lambda score, b, h, row, key: score + key % 3} if scored else {}
    assert_near(attend(backend, q, k, v, mask_mod=visible, **options), expected)


@pytest.mark.not_simulated
def test_one_sequence_never_affects_another(backend):
    q, k, v, *bounds = backend.packed(usual_dtype(backend), [203, 1, 150], [491, 300, 600], heads=2, kv_heads=1)
    result = attend(backend, q, k, v, *bounds, operation=foveal.attention_varlen)
    assert_near(result, reference.attention_varlen(q, k, v, *bounds))
    q[203:], k[491:], v[491:] = 100 * q[203:] + 7, 100 * k[491:] - 5, nan
    out, lse = attend(backend, q, k, v, *bounds, operation=foveal.attention_varlen)
    assert_identical((out[:203], lse[:, :203]), (result[0][:203], result[1][:, :203]))


@pytest.mark.parametrize("layout", ["flash", "split"])
@pytest.mark.not_simulated
def test_paged_prefill_beside_decode(backend, layout):
    batch = Batch(backend, usual_dtype(backend), [700, 90, 1300], [150, 1, 203], layout=layout)
    result = batch.attend(precision="8bit")
    assert_took_8_bits(backend, batch.q.dtype, on_gpu=layout == "flash")
    assert_near(result, batch.plain()[0](torch.float64))


@pytest.mark.parametrize("layout", ["odd_pitch", "columns_outermost"])
@pytest.mark.not_simulated
def test_any_strides(backend, layout):
    q, k, v = backend.qkv(usual_dtype(backend), **SIZES, dim=40, dim_v=33)
    check(backend, *(copy_among_nans(layout, x) for x in (q, k, v)), window=(401, 3))


def test_strides_and_threads_change_no_bit(cpu):
    q, k, v = cpu.qkv(torch.float32, **SIZES | {"seq_q": 700, "seq_k": 703})
    threads, results = foveal.get_num_threads(), []
    try:
        for count, layout in (1, "odd_pitch"), (3, "columns_outermost"), (7, "every_second_column"):
            foveal.set_num_threads(count)
            results.append(attend(cpu, *(copy_among_nans(layout, x) for x in (q, k, v)), window=(333, 2)))
    finally:
        foveal.set_num_threads(threads)
    assert_identical(results[1:], results[:1] * 2)


@pytest.mark.parametrize(
    "kind", ["loud keys", "loud queries", "loud values", "offset keys", "sink", "late sinks", "loud token"]
)
@pytest.mark.extra_kernel
def test_uneven_activations(backend, kind):
    q, k, v = backend.qkv(usual_dtype(backend), **SIZES, dim=128)
    loud = q.new_ones(128).index_fill(0, backend.indices([5, 62, 63, 127], torch.int64), 30)
    match kind:
        case "loud keys":
            q, k = q / loud, k * loud
        case "loud queries":
            q, k = q * loud, k / loud
        case "loud values":
            v = v * loud
        case "offset keys":
            k = k + 10 * loud
        case "sink":  # It takes most of the weight, by a channel that no other key uses.
            q[..., 7], k[..., 7], k[:, 0, :, 7], v[:, 0] = 3, 0, 30, v[:, 0] / 20
        case "late sinks":
            q[..., 7], k[..., 7], k[:, 300:302, :, 7], v[:, 300:302] = 3, 0, 25, v[:, 300:302] / 20
        case "loud token":  # No query attends to it.
            q[..., 7], k[:, 0, :, 7], v[:, 0] = 3, -1e4, 1e4
    out, lse = attend(backend, q, k, v)
    expected, expected_lse = reference.attention(q, k, v)
    quieten = loud if kind == "loud values" else 1
    assert_near((out / quieten, lse), (expected / quieten, expected_lse), 0.3 if kind == "late sinks" else 0.1)


@pytest.mark.parametrize("size", [1, 1e34])
def test_scores_that_rise_or_fall(cpu, size):
    """A CPU raises the row max only in the rows whose weights would grow too large."""
    q, k, v = cpu.qkv(torch.float32, **SIZES | {"seq_k": 1100, "heads": 4})
    check(cpu, q, k, v * size, alibi_slopes=torch.tensor([-0.03, 0.01, 0.04, 0.5]))


@pytest.mark.parametrize("size", [1e-25, 1e25])
@pytest.mark.not_simulated
def test_tiny_and_huge_inputs(backend, size):
    q, k, v = backend.qkv(usual_dtype(backend), **SIZES)
    check(backend, q * size, k / size, v * size)


@pytest.mark.not_simulated
def test_the_largest_values_stay_finite(backend):
    for dtype in DTYPES:
        q, k, v = backend.qkv(dtype, **SIZES | {"seq_k": 701})
        largest = torch.finfo(dtype).max
        out, _ = attend(backend, q, k, v.fill_(largest))
        assert (out.double() / largest - 1).abs().max() < 0.02


@pytest.mark.parametrize("bad", [nan, inf])
@pytest.mark.not_simulated
def test_what_is_not_finite_reaches_the_rows_that_see_it(backend, bad):
    q, k, v = backend.qkv(usual_dtype(backend), **SIZES | {"seq_q": 491})
    expected, _ = reference.attention(q, k, v, causal=True)
    for which, token in (0, 0), (1, 0), (1, 401), (2, 0), (2, 402):
        inputs = [q.clone(), k.clone(), v.clone()]
        inputs[which][0, token, :, 9] = bad
        out, _ = attend(backend, *inputs, causal=True)
        right, _ = reference.attention(*inputs, causal=True)
        seen = torch.arange(491, device=q.device) >= token if which else torch.arange(491, device=q.device) == token
        assert not (out.isfinite() & ~right.isfinite())[0, seen].any()
        if which < 2 or has_8_bits(backend):  # Other kernels may spread a hidden value's NaN.
            assert (out - expected)[0, ~seen].abs().sum() <= 0.046 * expected[0, ~seen].abs().sum()


LONG = 131_072


@pytest.mark.large
@pytest.mark.parametrize("period", [LONG, 128])
def test_a_flat_tail_keeps_its_weight(backend, period):
    """Each weight of the tail is under half a code of a sink's."""
    q, k, v = (torch.zeros(1, n, 1, 64, device=backend.device, dtype=usual_dtype(backend)) for n in (160, LONG, LONG))
    q[..., 0], k[:, ::period, :, 0], v[..., 0] = 8, log(max(period, 1000)), 1
    v[:, ::period, :, :2] = backend.tensor([0.0, 1.0])
    out = attend(backend, q, k, v)[0].double()
    tail = (period - 1) / (period - 1 + k[0, 0, 0, 0].double().exp())
    assert (out[..., 0] - tail).abs().max() <= 0.02 * (tail if period == LONG else 1 - tail)
    assert (out[..., 1] - (1 - tail)).abs().max() <= 0.02 * (1 - tail)


@pytest.mark.large
def test_a_key_planted_anywhere_is_retrieved(backend):
    q, k, v = backend.qkv(usual_dtype(backend), batch=1, seq_q=160, seq_k=LONG, heads=1, kv_heads=1)
    places = torch.linspace(0, LONG - 1, 160).long()
    q = 8 * torch.nn.functional.normalize(q, dim=-1)
    k[:, places] = 4 * q
    out, _ = attend(backend, q, k, v)
    assert (out - v[:, places]).abs().max() < (0.07 * v.abs().max() if in_e4m3() else 0.05)


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ({"seq_q": 1}, {}, "too few query rows"),
        ({"seq_k": 40}, {}, "too few scores"),
        ({}, {"window": (20, 0)}, "too few scores"),
        ({"dim": 16}, {}, "too small"),
        ({}, {"dropout_p": 0.3, "seed": 1}, "dropout"),
        ({}, {"mask": torch.zeros(491)}, "floating"),
    ],
)
def test_the_default_kernel_runs_where_8_bits_would_not_gain(cpu, sizes, options, reason, monkeypatch, capfd):
    q, k, v = cpu.qkv(torch.float32, **SIZES | sizes)
    expected = foveal.attention(q, k, v, **options)
    monkeypatch.setenv("FOVEAL_LOG", "1")
    assert_identical(foveal.attention(q, k, v, precision="8bit", **options), expected)
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "passed over cpu prefill_8bit" in line]
    assert (reason if has_8_bits(cpu) else "no dot products of bytes") in line


def test_the_log_says_why_the_default_kernel_runs(backend, monkeypatch, capfd):
    q, k, v = backend.qkv(torch.bfloat16, batch=1, seq_q=3, seq_k=5)
    expected = foveal.attention(q, k, v)
    monkeypatch.setenv("FOVEAL_LOG", "1")
    assert_identical(foveal.attention(q, k, v, precision="8bit"), expected)
    reason = {"cpu": "prefill_8bit: ", "cuda": "8bit: gains nothing with few queries", "metal": "8 bits: Metal has no"}
    assert reason[backend.kernel.split()[0]] in capfd.readouterr().err


def test_a_gradient_is_refused():
    q, k, v = torch.randn(3, 1, 4, 2, 8)
    bounds, batch = torch.tensor([0, 4]), (torch.tensor([[0]]), torch.tensor([4]))
    v.requires_grad_()
    for call in (
        lambda: foveal.attention(q, k, v, precision="8bit"),
        lambda: foveal.attention_varlen(q[0], k[0], v[0], bounds, bounds, precision="8bit"),
        lambda: foveal.paged_attention(q[:, 0], k, v, *batch, precision="8bit"),
        lambda: torch.vmap(lambda q: foveal.attention(q, k, v, precision="8bit"))(q[None]),
    ):
        with pytest.raises(ValueError, match=r'precision="8bit" is for inference, but v\w* requires a gradient'):
            call()
        with torch.no_grad():
            assert call().isfinite().all()
