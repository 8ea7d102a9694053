"""The switch itself, and SDPA under it."""

import contextlib
import inspect
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa  # before any patch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal import _core
from foveal._arrays import torch as adapter
from foveal._operations.attention import ATTENTION
from harness.accuracy import assert_identical
from harness.backends import on_gpu
from harness.patching import assert_near, check_served, check_skipped, devices, leaves, with_gradients
from harness.spies import FORWARD, spy

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:.*jit.script.* deprecated")
SHAPE = 2, 4, 24, 16


def torch_state():
    """All that a patch could leave changed: the operators' kernels, and the contents of the modules that it hooks."""
    names = "scaled_dot_product_attention", "_native_multi_head_attention"
    state = {
        name: (torch._C._dispatch_dump(f"aten::{name}"), {**getattr(torch.ops.aten, name).default.py_kernels})
        for name in names
    }
    modules = (
        torch.nn.functional,
        torch.nn.attention.bias,
        torch.nn.attention.flex_attention,
        torch.nested._internal.sdpa,
        torch.utils.checkpoint,
        torch._dynamo.guards,
        torch._functorch._aot_autograd.autograd_cache,
    )
    objects = [x for module in modules for x in vars(module).values() if type(x) is type or inspect.isfunction(x)]
    objects += [torch.nn.attention.bias.CausalBias._dispatch, torch.utils.checkpoint.CheckpointFunction._backward_cls]
    objects.remove(torch.utils.checkpoint.DefaultDeviceType)  # torch itself writes to this.
    return state | {x: (dict(vars(x)), getattr(x, "__code__", None)) for x in objects}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_removal_in_any_order_restores_torch(order, monkeypatch):
    foveal.patch().remove()  # This imports the modules.
    (q,), precisions, calls = leaves(SHAPE), ["half", "full", "half"], spy(monkeypatch, FORWARD)
    before, expected = torch_state(), sdpa(q, q, q)
    reports = [foveal.patch(precision=precision) for precision in precisions]
    assert torch_state() != before
    for count, place in enumerate(order, 1):
        torch.ops.aten.scaled_dot_product_attention(q, q, q)
        assert calls[-1][0]["precision"] == precisions[max(order[count - 1 :])]
        sdpa(q, q, q)  # This takes the shortcut.
        reports[place].remove()
        reports[place].remove()
    assert torch_state() == before
    assert_identical(sdpa(q, q, q), expected)
    assert [reports[place].served for place in order] == [2, 4, 6]
    assert len(calls) == 3


def test_an_exception_removes_the_patch():
    q = torch.randn(SHAPE)
    with pytest.raises(KeyError), foveal.patch() as report:
        raise KeyError
    sdpa(q, q, q)
    assert report.served == 0


def test_8_bits_are_passed_on_and_a_call_that_needs_a_gradient_goes_to_torch():
    for q in torch.randn(1, 1, 300, 64), torch.randn(1, 8, 1500, 64):  # The first takes the shortcut.
        expected = foveal.attention(*[q.transpose(1, 2)] * 3, precision="8bit").transpose(1, 2)
        with foveal.patch(precision="8bit") as report:
            assert_identical(sdpa(q, q, q), expected)
        assert report.served == 1
    (q,) = leaves(SHAPE)
    with foveal.patch(precision="8bit"), pytest.warns(UserWarning, match='precision="8bit" is for inference'):
        out = sdpa(q, q, q)
    assert_identical(out, sdpa(q, q, q))


def test_a_wrong_precision_is_refused():
    with pytest.raises(ValueError, match=r"patch: precision must be one of .*, but is 'fast'"):
        foveal.patch(precision="fast")


def test_the_report_prints_its_counts_and_the_warning_names_the_caller():
    q = torch.randn(SHAPE)
    with foveal.patch() as report, pytest.warns(UserWarning, match="float64") as caught:
        _ = [sdpa(x, x, x) for x in (q, q.double(), q.double())]
    assert str(report) == "foveal.patch(): 1 served, 2 skipped\n  2: the dtype is torch.float64"
    assert [warning.filename for warning in caught] == [__file__]


CALLS = {
    "plain": ([SHAPE] * 3, {}),
    "causal": ([SHAPE, (2, 4, 40, 16), (2, 4, 40, 16)], {"is_causal": True, "scale": 0.3}),
    "gqa": ([SHAPE, (2, 2, 24, 16), (2, 2, 24, 8)], {"enable_gqa": True}),
    "learnt mask": ([SHAPE] * 3 + [(4, 24, 24)], {}),
    "three axes": ([SHAPE[1:]] * 3, {}),
    "several parts": ([SHAPE, (2, 2, 24, 16), (2, 4, 24, 16)], {"enable_gqa": True}),
    "upper left": ([SHAPE, (2, 4, 40, 16), (2, 4, 40, 16)], {"attn_mask": causal_upper_left(24, 40)}),
    "lower right": ([SHAPE, (2, 4, 40, 16), (2, 4, 40, 16)], {"attn_mask": causal_lower_right(24, 40)}),
}


@devices
@pytest.mark.parametrize("case", CALLS)
def test_sdpa_and_its_gradients(device, case):
    shapes, options = CALLS[case]
    inputs = leaves(*shapes, device=device)
    check_served(lambda: with_gradients(sdpa(*inputs, **options), inputs), 1)


class Tagged(torch.Tensor):
    """A subclass with no kernels of its own."""


CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "a default device": partial(torch.device, "cpu"),
    "a dispatch mode": partial(FlopCounterMode, display=False),
    "one fused kernel": partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]),
}


@devices
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("context", CONTEXTS)
def test_every_way_to_the_operator(device, context, inference):
    def program():
        with torch.inference_mode(inference), CONTEXTS[context]():
            q = torch.arange(2 * 4 * 24 * 16, device=device).view(SHAPE).sin()
            ways = sdpa, torch._C._nn.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention
            return [way(q, q, q) for way in ways], sdpa(q.as_subclass(Tagged), q, q)

    check_served(program, 4)


@devices
def test_autocast(device):
    inputs = leaves(SHAPE, SHAPE, SHAPE, (24, 24), device=device)

    def program():
        with torch.autocast(device, torch.bfloat16):
            return with_gradients(sdpa(*inputs), inputs)

    check_served(program, 1, tolerance=0.03)


@devices
def test_jagged_tensors(device):
    (rows,), offsets = leaves((30, 4, 16), device=device), torch.tensor([0, 11, 30], device=device)

    def program():
        x = torch.nested.nested_tensor_from_jagged(rows, offsets).transpose(1, 2)
        return with_gradients(sdpa(x, x, x).transpose(1, 2).values(), [rows])

    check_served(program, 1)


@devices
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_transforms(device):
    x = torch.randn(3, *SHAPE, device=device)

    def loss(q):
        return sdpa(q, q, q).square().sum()

    for program in (
        torch.vmap(loss),
        torch.vmap(torch.func.grad(loss)),
        torch.func.grad(lambda x: torch.vmap(loss)(x).sum()),
    ):
        with sdpa_kernel(SDPBackend.MATH):  # On CUDA, torch's fused kernel fails at the gradient of a vmap.
            expected = program(x)
        check_served(partial(program, x), 1, expected=expected)


def second_derivative():
    q = torch.arange(48.0).view(1, 2, 6, 4).sin().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        (gradient,) = torch.autograd.grad(sdpa(q, q, q).square().sum(), q, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), q)


def attend(x):
    return sdpa(x, x, x)


def narrow(x):
    """With narrower values torch's CPU takes its unfused way, which has every derivative."""
    return sdpa(x, x, x[..., :2])


X = torch.arange(48.0).view(2, 6, 4).sin()
SKIPPED = {
    "the dtype is torch.float64": lambda: attend(X.double()),
    "must be from 1 to 576": lambda: attend(X.repeat(1, 1, 150)),
    "allows no fused kernel": second_derivative,
    "no forward mode": lambda: torch.func.jvp(narrow, (X,), (X,)),
    "no second derivative": lambda: torch.func.grad(lambda x: torch.func.grad(lambda y: narrow(y).sum())(x).sum())(X),
    "is a TwoTensor": lambda: attend(TwoTensor(X, -X)).b,
    "nested tensors must be jagged": lambda: attend(torch.nested.nested_tensor([X, X[:, :3]])).to_padded_tensor(0),
}


@pytest.mark.parametrize("reason", SKIPPED)
def test_what_foveal_cannot_take_goes_to_torch(reason):
    check_skipped(SKIPPED[reason], reason)


Q = X[None]
WRONG = {
    "widths": lambda: sdpa(Q, Q[..., :3], Q),
    "heads": lambda: sdpa(Q.repeat(1, 2, 1, 1), Q, Q),
    "dtypes": lambda: sdpa(Q, Q.bfloat16(), Q),
    "mask's shape": lambda: sdpa(Q, Q, Q, torch.ones(5, 6)),
    "mask's dtype": lambda: sdpa(Q, Q, Q, torch.ones(6, 6).half()),
    "a keyword": lambda: sdpa(Q, Q, Q, causal=True),
    "a flag's type": lambda: sdpa(Q, Q, Q, is_causal=1),
    "an array": lambda: sdpa(Q, Q.numpy(), Q),
    "bools": lambda: attend(Q > 0),
    "dropout": lambda: sdpa(Q, Q, Q, dropout_p=1.5),
    "causal twice": lambda: sdpa(Q, Q, Q, causal_lower_right(6, 7), is_causal=True),
    "flex's heads": lambda: flex_attention(Q.repeat(1, 2, 1, 1), Q, Q),
    "flex's array": lambda: flex_attention(Q.numpy(), Q, Q),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_call_raises_what_torch_does(case):
    with pytest.raises((RuntimeError, ValueError, TypeError, AttributeError)) as expected:
        WRONG[case]()
    with foveal.patch() as report, pytest.raises(expected.type) as actual:
        WRONG[case]()
    assert str(actual.value) == str(expected.value)
    assert (report.served, report.skipped) == (0, {})


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("broken"),
        ValueError("broken"),
        NotImplementedError("attention: broken"),
        ValueError("attention: an earlier call on a GPU had a bad value in a tensor"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("function", [sdpa, torch.ops.aten.scaled_dot_product_attention, flex_attention])
def test_a_fault_of_foveal_is_raised(monkeypatch, error, function):
    def broken(*arguments):
        raise error

    monkeypatch.setattr(ATTENTION, "kernel", broken)
    monkeypatch.setattr(adapter, "share_thread_count", broken)  # The shortcut calls this.
    with foveal.patch() as report, pytest.raises(type(error)) as raised:
        function(Q, Q, Q)
    assert raised.value is error
    assert (report.served, report.skipped) == (0, {})


@devices
@pytest.mark.parametrize("precision", ["full", "half"])
def test_small_calls_skip_the_dispatcher_and_give_the_same(device, precision, monkeypatch):
    """A GPU keeps float32 for as few queries as a decode has, whatever the precision."""
    q, k = torch.randn(2, 100, 4, 64, device=device).transpose(1, 2), torch.randn(2, 2, 40, 64, device=device)
    padding = torch.arange(40, device=device) < torch.tensor([40, 7], device=device).view(2, 1, 1, 1)
    calls = [
        ((q, k, k, padding), {"enable_gqa": True}),
        ((q.contiguous(), k, k[..., :32], None, 0, True), {"enable_gqa": True, "scale": 0.3}),
        ((q[..., :32], q[..., 32:], q, torch.randn(100, 100, device=device)), {}),
    ]
    known, seen = {sdpa: "by its hash"}, spy(monkeypatch, FORWARD)
    with foveal.patch(precision=precision) as report:
        assert sdpa in known
        for arguments, options in calls:
            ours, kernel = sdpa(*arguments, **options), _core.last_kernel()
            expected = torch.ops.aten.scaled_dot_product_attention(*arguments, **options)
            assert_identical(ours, expected)
            assert (ours.stride(), kernel) == (expected.stride(), _core.last_kernel())
            assert ("from float32" in kernel) == (device == "cuda" and precision == "half")
    assert (report.served, len(seen)) == (6, 3)


def test_an_error_of_the_core_is_raised_by_the_shortcut(monkeypatch):
    monkeypatch.setenv("FOVEAL_TILES", "small")
    with foveal.patch() as report, pytest.raises(ValueError, match="FOVEAL_TILES must be"):
        sdpa(Q, Q, Q)
    assert (report.served, report.skipped) == (0, {})


def test_the_shortcut_reads_arguments_as_torch_does():
    check_served(lambda: sdpa(value=Q + 1, query=Q, key=-Q, scale=0.5, is_causal=True), 1)
    check_served(lambda: sdpa(Q, Q, Q, **{"_".join(["is", "causal"]): True}), 1)  # This name is not interned.
    wrong = [((Q, Q), {}), ((Q, Q, Q), {"key": Q}), ((Q, Q, Q), {"causal": True}), ((Q, Q, Q, None, 0, False, 1.0), {})]
    for arguments, options in wrong:
        with foveal.patch(), pytest.raises(TypeError, match="scaled_dot_product_attention"):
            sdpa(*arguments, **options)


def test_a_lazily_negated_view_is_read_as_negated():
    check_served(lambda: sdpa(Q, Q, torch._neg_view(Q)), 1)


def test_meta_tensors_are_not_counted():
    with foveal.patch() as report, torch.inference_mode():
        assert attend(Q.to("meta")).shape == Q.shape
    assert (report.served, report.skipped) == (0, {})


def test_other_threads_are_served():
    with ThreadPoolExecutor(3) as pool:
        check_served(lambda: list(pool.map(attend, [Q] * 30)), 30)


def test_patches_come_and_go_while_another_thread_attends():
    expected, done = attend(Q), threading.Event()

    def work():
        while not done.is_set():
            assert_near(attend(Q), expected)

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        try:
            for _ in range(50):
                with foveal.patch():
                    attend(Q)
        finally:
            done.set()
        worker.result()


@devices
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("in_forward", "in_backward"), [(True, True), (True, False), (False, True)])
def test_a_checkpoint_recomputes_what_its_forward_pass_did(device, reentrant, in_forward, in_backward):
    """foveal and torch drop other weights for a seed, so the wrong one's gradient would be far off."""

    def gradient(run):
        torch.manual_seed(0)
        (x,) = leaves(SHAPE, device=device)
        with foveal.patch() if in_forward else contextlib.nullcontext():
            out = run(lambda x: sdpa(x, x, x, dropout_p=0.5).sin(), x)
        with foveal.patch() if in_backward else contextlib.nullcontext():
            out.sum().backward()
        return x.grad

    foveal.patch().remove()
    before = torch_state()
    assert_near(gradient(partial(checkpoint, use_reentrant=reentrant)), gradient(lambda function, x: function(x)))
    assert torch_state() == before


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=on_gpu)])
def test_a_graph_replays_after_the_patch(device):
    q, graph = torch.randn(SHAPE, device=device), torch.cuda.CUDAGraph()
    with foveal.patch() as report:
        attend(q)
        with torch.cuda.graph(graph):
            out = attend(q)
    q.normal_()
    graph.replay()
    assert report.served == 2
    assert_identical(out, foveal.scaled_dot_product_attention(q, q, q))
