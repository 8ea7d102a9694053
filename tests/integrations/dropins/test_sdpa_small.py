"""Small calls of the SDPA drop-in, which remember their plans and have an autograd function of their own."""

import contextlib

import pytest
import torch
from torch.autograd.profiler import profile
from torch.utils.checkpoint import checkpoint

import foveal
from foveal import _core
from foveal import scaled_dot_product_attention as sdpa
from harness.accuracy import assert_identical
from harness.patching import devices, leaves, with_gradients
from harness.spies import FORWARD, spy

SHAPE = 2, 4, 40, 64


def usual(query, key, value, attn_mask=None, is_causal=False, scale=None):
    """The same call by the route of any other."""
    tensors = (x.transpose(1, 2) for x in (query, key, value))
    return foveal.attention(*tensors, mask=attn_mask, causal=is_causal, align="top_left", scale=scale).transpose(1, 2)


@devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_call_is_told_from_those_before_it(device, dtype):
    def new(*shape, offset=0):
        return torch.randn(torch.Size(shape).numel() + offset, device=device).to(dtype)[offset:].view(shape)

    changes = [
        lambda: {},
        lambda: {"key": new(*SHAPE, offset=1)},
        lambda: {"value": new(2, 40, 4, 64).transpose(1, 2)},
        lambda: {"query": new(2, 4, 39, 64)},
        lambda: {"is_causal": True},
        lambda: {"scale": 0.3},
        lambda: {"attn_mask": new(40, 40) > 0},
        lambda: {"attn_mask": (new(2, 1, 1, 40) > 0).expand(2, 1, 40, 40)},
    ]
    kept = []  # so that no tensor has the address of an earlier one
    for change in changes * 2:  # There are more than it remembers.
        for make in changes[0], change, change:
            kept.append(call := {name: new(*SHAPE) for name in ("query", "key", "value")} | make())
            out, kernel = sdpa(**call), _core.last_kernel()
            assert_identical(out, usual(**call))
            assert kernel == _core.last_kernel()


@devices
def test_settings_reach_a_repeated_call(device, monkeypatch, capfd):
    q = torch.randn(SHAPE, device=device)
    sdpa(q, q, q)
    kernel = _core.last_kernel()
    with monkeypatch.context() as settings:
        settings.setenv("FOVEAL_TILES", "16x16")
        sdpa(q, q, q)
        assert "16x16" in _core.last_kernel() != kernel
    monkeypatch.setenv("FOVEAL_LOG", "1")
    sdpa(q, q, q)
    log = capfd.readouterr().err
    usual(q, q, q)
    assert log == capfd.readouterr().err
    assert kernel in log


@devices
@pytest.mark.parametrize("wanted", ["qkv", "k"])
def test_gradients_are_those_of_any_call(device, wanted, monkeypatch):
    tensors = [torch.randn(SHAPE, device=device, requires_grad=name in wanted) for name in "qkv"]
    inputs, seen = [x for x in tensors if x.requires_grad], spy(monkeypatch, FORWARD)
    options = {"attn_mask": torch.randn(40, 40, device=device) > 0, "is_causal": True, "scale": 0.3}
    ours = with_gradients(sdpa(*tensors, **options), inputs)
    assert not seen
    torch.testing.assert_close(ours, with_gradients(usual(*tensors, **options), inputs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("changed", ["query", "mask", "out"])
def test_autograd_sees_a_change_in_place(changed):
    tensors = {"query": leaves(SHAPE)[0] + 1, "mask": torch.zeros(40, 40)}
    tensors["out"] = sdpa(*[tensors["query"]] * 3, tensors["mask"])
    tensors[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tensors["out"].sum().backward()


def test_a_second_derivative_is_refused():
    (q,) = leaves(SHAPE)
    (gradient,) = torch.autograd.grad(sdpa(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize("observed", ["forward", "backward"])
def test_a_checkpoint_may_recompute_by_another_route(observed):
    tensors, mask = leaves(SHAPE, SHAPE, SHAPE), torch.randn(40, 40)
    with profile() if observed == "forward" else contextlib.nullcontext():
        out = checkpoint(sdpa, *tensors, mask, use_reentrant=False)
    with profile() if observed == "backward" else contextlib.nullcontext():
        ours = with_gradients(out, tensors)
    torch.testing.assert_close(ours, with_gradients(usual(*tensors, mask), tensors), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32, torch.bfloat16], ids=str)
def test_under_autocast_only_a_call_with_nothing_to_cast_is_small(dtype, mask_dtype, monkeypatch):
    q, mask, seen = torch.randn(SHAPE).to(dtype), torch.randn(40, 40).to(mask_dtype), spy(monkeypatch, FORWARD)
    with torch.autocast("cpu", torch.bfloat16):
        out = sdpa(q, q, q, mask)
    assert bool(seen) == (torch.float32 in (dtype, mask_dtype))
    assert_identical(out, usual(*[q.bfloat16()] * 3, mask if mask_dtype == torch.bool else mask.bfloat16()))
