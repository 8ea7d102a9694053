"""One causal call through each of the interfaces that users call, small and large, against torch's SDPA."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import foveal
from bench import check, timing
from bench.case import Case
from bench.outcome import Figure, Outcome, say
from bench.problem import Problem
from foveal.flash_attn import flash_attn_func

_ROUNDS = 3


@dataclass(frozen=True)
class _Interface:
    name: str
    attend: Callable[..., Any]
    # From [batch, length, heads, dim] to the form that it takes. This is not timed.
    convert: Callable[[Tensor], Any] = lambda x: x
    context: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
    trains: bool = True


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


_TORCH = _Interface("sdpa", partial(scaled_dot_product_attention, is_causal=True), _heads_first)


def _interfaces(case: Case) -> Iterator[_Interface]:
    boundaries = torch.arange(case.batch + 1, dtype=torch.int32, device=case.device) * case.length
    packed = partial(foveal.attention_varlen, cu_seqlens_q=boundaries, cu_seqlens_k=boundaries, causal=True)
    yield _Interface("attention", partial(foveal.attention, causal=True))
    yield _Interface("attention_varlen", packed, lambda x: x.flatten(0, 1))
    yield _Interface("flash_attn_func", partial(flash_attn_func, causal=True))
    yield _Interface("the SDPA drop-in", partial(foveal.scaled_dot_product_attention, is_causal=True), _heads_first)
    yield replace(_TORCH, name="patch()", context=foveal.patch)
    if case.device == "cpu":
        yield _Interface("NumPy", partial(foveal.attention, causal=True), Tensor.numpy, trains=False)


def _call(interface: _Interface, problem: Problem) -> Callable[[], Sequence[Any]]:
    """It gives the output, or in training the gradients, with the forward pass included."""
    inputs = [interface.convert(x) for x in (problem.q, problem.k, problem.v)]
    if not problem.case.backward:
        return lambda: [interface.attend(*inputs)]
    leaves, upstream = [x.detach().requires_grad_() for x in inputs], interface.convert(problem.upstream)
    return lambda: torch.autograd.grad(interface.attend(*leaves), leaves, upstream)


def _time(interface: _Interface, problem: Problem, timer: timing.Timer) -> Figure:
    ours, theirs = _call(interface, problem), _call(_TORCH, problem)
    with interface.context():
        results = ours()
    for result, expected in zip(results, theirs(), strict=True):
        converted = torch.as_tensor(interface.convert(_heads_first(expected)))
        gap = check.worst_row(torch.as_tensor(result).float(), converted.float(), problem.case.backward)
        if gap > check.PEER_TOLERANCE:
            raise RuntimeError(f"through {interface.name}, a row differs from torch's by {gap:.2g}")
    seconds, peer_seconds = [], []
    for _ in range(_ROUNDS):
        with interface.context():
            seconds += timer([ours])
        peer_seconds += timer([theirs])
    label = replace(problem.case, backward=False).label + (" training" if problem.case.backward else "")
    return Figure(f"{interface.name}: {label}", min(seconds), "s", _TORCH.name, min(peer_seconds) / min(seconds))


def measure(size: str, case: Case, timer: timing.Timer) -> Outcome:
    figures = []
    for problem in Problem(case), Problem(replace(case, backward=True)):
        for interface in _interfaces(case):
            if interface.trains or not problem.case.backward:
                figures.append(figure := _time(interface, problem, timer))
                say(f"{figure.work}: {figure.value * 1e6:.1f} µs, ratio {figure.ratio:.2f}")
    title = f"a {size} call through each interface"
    return Outcome(f"{title}: {len(figures)} right", False, title, figures)


def run(device: str) -> list[Outcome]:
    small = Case(1, 24, 6, 64, causal=True)
    if device == "cuda":
        large = Case(3, 3000, 24, 128, causal=True)
        return [measure("small", small, timing.host_time), measure("large", large, timing.burst)]
    small, timer = replace(small, dtype=torch.float32, device=device), partial(timing.in_turn, budget=0.1)
    return [measure("small", small, timer), measure("large", replace(small, batch=2, length=900), timer)]
