"""Attention over chosen keys: each query chooses 2,048 of 32,768. A percentage is what neighbours have in common.

The time is that of the whole call, from unsorted `indices`.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from bench import check, timing
from bench.chosen.cases import Case, cases
from bench.chosen.problem import Problem
from bench.outcome import Figure, Outcome, against_floor, say
from foveal import _core

_TOLERANCE = check.TOLERANCES[torch.bfloat16]
_READ_BYTES = 1 << 30


def _times(case: Case, problem: Problem, device: str, timer: timing.Timer, with_peers: bool) -> list[float]:
    """foveal's, and then the peer's if there is one."""
    ours = problem.backward(problem.upstream) if case.against == "forward" else problem.run
    if not with_peers:
        return timer([ours])
    if case.against == "record":
        return timer([ours]) + ([case.record[1]] if case.record and "H100" in torch.cuda.get_device_name() else [])
    if case.against == "read":
        seconds, read = timer([ours, torch.ones(_READ_BYTES // 4, device=device).sum])
        return [seconds, read * problem.chosen_bytes / _READ_BYTES]
    if case.against == "fewer keys":
        return timer([ours, Problem(replace(case.work, spread=1), device).run])
    return timer([ours, problem.run_dense if case.against == "dense" else problem.run])


def _measure(case: Case, device: str, timer: timing.Timer | None, with_peers: bool) -> Figure | None:
    """None stands for a wrong result."""
    problem, backward = Problem(case.work, device), case.against == "forward"
    with torch.autograd.set_multithreading_enabled(False):  # The name of the last kernel belongs to a thread.
        error, kernel = problem.gradient_error() if backward else problem.error(), _core.last_kernel()
    timer = timer or (timing.in_turn if device == "cpu" else timing.replayed if case.work.page else timing.burst)
    seconds, *others = _times(case, problem, device, timer, with_peers)
    name = f"{case.record[0]}, recorded" if case.record else case.against
    peer, ratio = (name, others[0] / seconds) if others else (None, None)
    ours = f"{seconds * 1e6:10.1f} {case.work.flops * (2.5 if backward else 1) / seconds / 1e12:7.2f}"
    theirs = f"{peer:>30} {ratio * seconds * 1e6:10.1f} {ratio:6.3f}" if ratio else f"{'':48}"
    wrong = not error <= _TOLERANCE * (4 if backward else 1)
    say(f"{case.label:30}{ours} {theirs} {error:7.1e}  {kernel}{'  WRONG' * wrong}")
    return None if wrong else Figure(case.label, seconds, "s", peer, ratio)


def run(
    device: str,
    given: Sequence[Case] | None = None,
    timer: timing.Timer | None = None,
    only: re.Pattern[str] | None = None,
    with_peers: bool = True,
) -> Outcome:
    kept = [case for case in given or cases(device) if not only or only.search(case.label)]
    say(f"\n== chosen keys\n{'':30}        us TFLOP/s {'peer':>30}         us  ratio   error  kernel")
    results = [_measure(case, device, timer, with_peers) for case in kept]
    figures = [figure for figure in results if figure]
    wrong = len(results) - len(figures)
    lines = [f"chosen keys: {wrong} of {len(results)} WRONG" if wrong else f"chosen keys: {len(results)} right"]
    for case, figure in zip(kept, results, strict=True):
        if figure and figure.ratio and case.floor:
            lines.append(against_floor(f"  {case.label}:", figure.ratio, case.floor))
    return Outcome("\n".join(lines), wrong > 0, "chosen keys", figures)
