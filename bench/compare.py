"""Checks and times one case."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from bench import check
from bench.case import Case
from bench.peers import Peer
from bench.problem import Problem
from bench.timing import Timer
from foveal import _core


@dataclass(frozen=True)
class Result:
    case: Case
    kernel: str
    error: float  # the worst sampled row's, relative, against float64
    fault: str | None  # why the output or the gradients are wrong, if they are
    seconds: float
    speed: float  # TFLOP/s
    peer: str | None = None
    peer_seconds: float = math.nan
    peer_speed: float = math.nan

    @property
    def ratio(self) -> float:
        return self.speed / self.peer_speed


def _poisoned(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def filled(*arguments: Any, **options: Any) -> torch.Tensor:
        tensor = allocate(*arguments, **options)
        return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

    return filled


def _results(problem: Problem) -> tuple[torch.Tensor, ...]:
    """The output, or the gradients. Fresh memory could still hold an earlier, right result, so it is filled first."""
    if not problem.case.backward:
        out = torch.full_like(problem.q, math.nan)
        problem.run(out)
        return (out,)
    # `last_kernel` knows only of its own thread's calls.
    with (
        mock.patch.object(torch.Tensor, "new_empty", _poisoned(torch.Tensor.new_empty)),
        mock.patch.object(torch, "empty_like", _poisoned(torch.empty_like)),
        torch.autograd.set_multithreading_enabled(False),
    ):
        return problem.backward()()


def compare(case: Case, peer: Peer | None, timer: Timer) -> Result:
    problem = Problem(case)
    results = _results(problem)
    kernel, flops = _core.last_kernel(), problem.flops()
    error = check.sampled_gradient_error(problem, results) if case.backward else check.sampled_error(problem, *results)
    faults = []
    if error > check.tolerance(case):
        faults.append(f"error above {check.tolerance(case):g}")
    if not all(result.isfinite().all() for result in results):
        faults.append("not finite")

    call, other = problem.timed(), peer(problem) if peer else None
    call()
    if other is None:
        (seconds,) = timer([call])
    else:
        with other.context():
            if other.results:
                pairs = zip(results, other.results(), strict=True)
                gap = max(check.worst_row(ours.float(), theirs.float(), case.backward) for ours, theirs in pairs)
                if gap > max(check.PEER_TOLERANCE, 2 * check.tolerance(case) * (case.precision == "8bit")):
                    faults.append(f"a row differs from the peer's by {gap:.2g}")
            seconds, peer_seconds = timer([call, other.call])
    must_repeat = case.deterministic or not case.backward
    if must_repeat and not faults and not all(map(torch.equal, results, _results(problem))):
        faults.append("not repeatable")

    ours = case, kernel, error, ", ".join(faults) or None, seconds, flops / seconds / 1e12
    return Result(*ours, other.name, peer_seconds, other.flops / peer_seconds / 1e12) if other else Result(*ours)
