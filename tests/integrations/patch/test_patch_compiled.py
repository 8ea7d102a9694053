"""A compiled function runs on foveal exactly while a patch is on, whenever it was compiled."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import foveal
from harness.backends import on_gpu
from harness.patching import assert_near, check_served, check_skipped, devices, leaves, with_gradients
from harness.spies import FORWARD, spy
from harness.tracing import Module

SHAPE = 2, 4, 24, 16


@pytest.fixture(autouse=True)
def _no_compiled_frames():
    torch._dynamo.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def attend(x):
    return sdpa(x, x, x, is_causal=True)


@pytest.mark.parametrize("states", [(None, "full", None, "half", "full"), ("full", None, "full", None)], ids=str)
def test_a_function_follows_the_patches_and_is_compiled_once_for_each(states, monkeypatch):
    compiler, calls, (x,) = CompileCounterWithBackend("aot_eager"), spy(monkeypatch, FORWARD), leaves(SHAPE)
    function, expected = compiled(attend, compiler), with_gradients(attend(x), [x])
    for precision in states:
        report = precision and foveal.patch(precision=precision)
        out = function(x)
        if report:
            report.remove()
            assert report.served == 1
        assert_near(with_gradients(out, [x]), expected)
    assert [call["precision"] for call, _ in calls] == [precision for precision in states if precision]
    assert compiler.frame_count == len(set(states))


@pytest.fixture
def _empty_inductor_cache():
    with fresh_cache():
        yield


@devices
@pytest.mark.usefixtures("_empty_inductor_cache")
def test_inductor_keeps_its_caches_and_its_own_attention_apart(device, monkeypatch):
    def both(x):
        return attend(x), (x @ x.mT).div(4.0).softmax(-1) @ x  # Inductor makes SDPA of the second.

    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.float16, 1e-2)  # or it is left as written
    calls, x = spy(monkeypatch, FORWARD), torch.randn(SHAPE, dtype=dtype, device=device)
    expected = both(x)
    counters.clear()
    for _ in range(2):  # The second time, both come from the disk.
        torch._dynamo.reset()
        check_served(lambda: compiled(both, "inductor")(x), 1, tolerance, expected)
        torch._dynamo.reset()
        assert_near(compiled(both, "inductor")(x), expected, tolerance)
    assert len(calls) == 2
    assert counters["aot_autograd"]["autograd_cache_hit"] >= 2
    assert counters["inductor"]["fuse_attention"] > 0


def test_one_graph_serves_every_length_in_inference_mode_and_in_other_threads():
    compiler = CompileCounterWithBackend("aot_eager")
    function, inputs = compiled(attend, compiler, dynamic=True), [torch.randn(2, 4, length, 16) for length in (24, 50)]
    with ThreadPoolExecutor(1) as pool:
        check_served(
            lambda: list(pool.map(torch.inference_mode()(function), inputs)), 2, expected=[*map(attend, inputs)]
        )
    assert compiler.frame_count == 1


def test_a_frame_that_dynamo_leaves_to_python():
    (x,), function = leaves(SHAPE), torch.compiler.disable(lambda x: attend(x), recursive=False)
    check_served(lambda: torch.compile(lambda x: function(x) + 1, backend="eager")(x), 1)


def test_a_patch_inside_a_compiled_function():
    @torch.compile(backend="aot_eager")
    def function(x):
        with foveal.patch() as report:
            x = attend(x)
        return attend(x), report

    x = torch.randn(SHAPE)
    for _ in range(2):
        out, report = function(x)
        assert report.served == 1
        assert_near(out, attend(attend(x)))


@devices
def test_dropout_in_a_checkpoint_keeps_its_seed(device):
    """The output is linear in v, so it is the product of v with its gradient only if the same weights were dropped."""
    q, v = leaves(SHAPE, SHAPE, device=device)
    function = compiled(lambda q, v: checkpoint(lambda v: sdpa(q, q, v, dropout_p=0.5), v, use_reentrant=False).sum())
    with foveal.patch() as report:
        total = function(q, v)
    assert report.served == 1
    assert_near((torch.autograd.grad(total, v)[0] * v).sum(), total, 1e-3)


def test_a_checkpoint_around_a_compiled_function_outlasts_the_patch():
    (x,), function = leaves(SHAPE), compiled(attend)
    with foveal.patch():
        out = checkpoint(function, x, use_reentrant=False)
    assert_near(with_gradients(out, [x]), with_gradients(function(x), [x]))


def test_each_run_of_a_skipped_call_is_counted():
    (x,), function = leaves(SHAPE, dtype=torch.float64), compiled(attend)
    check_skipped(lambda: with_gradients(function(x), [x]), "float64")


def test_a_wrong_call_raises_what_torch_does():
    x = torch.randn(SHAPE)
    with foveal.patch(), pytest.raises(torch._dynamo.exc.TorchRuntimeError, match="to have the same dtype"):
        compiled(sdpa)(x, x.half(), x)


def test_a_causal_bias_and_jagged_tensors():
    q, k, bias = torch.randn(SHAPE), torch.randn(2, 4, 40, 16), causal_lower_right(24, 40)
    jagged = torch.nested.nested_tensor([k[0].transpose(0, 1), q[0].transpose(0, 1)], layout=torch.jagged).transpose(
        1, 2
    )

    def function(q, k, jagged):
        return sdpa(q, k, k, bias), sdpa(jagged, jagged, jagged).values()

    check_served(lambda: compiled(function)(q, k, jagged), 2, expected=function(q, k, jagged))


@pytest.mark.parametrize("training", [False, True])
def test_torchs_modules(training):
    layer, x = nn.TransformerEncoderLayer(32, 2, 48, 0.0, batch_first=True).train(training), torch.randn(3, 10, 32)

    @torch.set_grad_enabled(training)
    def program(layer):
        return with_gradients(layer(x), layer.parameters()) if training else layer(x)

    with foveal.patch():  # torch 2.11 makes a real call to learn the fused layer's shape.
        program(compiled(layer))
    check_served(lambda: program(compiled(layer)), 1, expected=program(layer))
    with torch.set_grad_enabled(training):
        check_skipped(lambda: compiled(layer.self_attn)(x, x, x), "need_weights", 1e-5)


@pytest.mark.filterwarnings("ignore:flex_attention called")
@pytest.mark.parametrize("inside", [False, True])
def test_flex_attention_compiled_beforehand(inside, monkeypatch):
    x, calls = torch.randn(SHAPE), spy(monkeypatch, FORWARD)
    causal = create_block_mask(lambda b, h, q_idx, kv_idx: q_idx >= kv_idx, None, None, 24, 24, "cpu")
    function = compiled(
        (lambda *qkv, **options: flex_attention(*qkv, **options)) if inside else flex_attention, "eager"
    )
    check_served(lambda: function(x, x, x, block_mask=causal), 1)
    assert_near(function(x, x, x, block_mask=causal), attend(x))
    assert len(calls) == 1


def test_a_compiled_function_that_foveal_cannot_trace_goes_to_torch():
    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.lgamma(score.abs() + 1)

    x = torch.randn(SHAPE)
    check_skipped(lambda: compiled(flex_attention, "eager")(x, x, x, score_mod), "score_mod")


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_no_foveal_in_it(strict):
    x = torch.randn(SHAPE)
    with foveal.patch() as report:
        program = torch.export.export(Module(attend), (x,), strict=strict)
        assert "foveal" not in program.run_decompositions({}).graph_module.code + program.graph_module.code
    assert (report.served, report.skipped) == (0, {})
    check_served(lambda: program.module()(x), 1)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=on_gpu)])
def test_inductors_graphs_are_replayed(device):
    function = torch.compile(attend, mode="reduce-overhead", fullgraph=True)
    inputs = torch.randn(4, *SHAPE, device=device)
    counters.clear()
    check_served(lambda: [function(x).clone() for x in inputs], 2)  # A warm-up and the capture.
    assert not counters["inductor"]["cudagraph_skips"]
