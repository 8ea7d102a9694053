"""For tests of foveal.patch(), which compare a program under it with the same program without."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

import foveal
from harness.backends import on_gpu

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])


def leaves(*shapes, **options):
    return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


def with_gradients(out, inputs):
    """The output, then the gradients of those of the inputs that it depends on."""
    upstream = torch.arange(out.numel(), device=out.device).view(out.shape).cos().to(out.dtype)
    return [out, *(x for x in torch.autograd.grad(out, list(inputs), upstream, allow_unused=True) if x is not None)]


def assert_near(actual, expected, tolerance=1e-4):
    """Relative to the largest value of each tensor, or to 1 if that is less."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        scale = 1 if theirs is None or theirs.numel() == 0 else max(1, theirs.abs().max().item())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale)


def check_served(program, calls, tolerance=1e-4, expected=None):
    """All its attention runs on foveal, and gives what torch's does. `calls` may be None for any number but 0."""
    expected = program() if expected is None else expected
    with foveal.patch() as report:
        actual = program()
    assert not report.skipped
    assert report.served == (max(report.served, 1) if calls is None else calls)
    assert_near(actual, expected, tolerance)


def check_skipped(program, reason, tolerance=0):
    """Its one call goes to torch each time, with a warning for the first."""
    expected = program()
    with foveal.patch() as report, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_near(program(), expected, tolerance)
    ((found, count),) = report.skipped.items()
    assert (report.served, count) == (0, 2)
    assert reason in found
    assert [str(x.message) for x in caught if "foveal" in str(x.message)] == [
        f"foveal.patch() left a call to torch: {found}"
    ]
