"""The batches that engines run, against the fastest serving kernels.

A peer that is installed is timed live. Without one, on an H100, the ratio is to the peer's recorded time.
"""

import re
from collections.abc import Sequence
from functools import partial

import torch

from bench import check, timing
from bench.outcome import Figure, Outcome, against_floor, say
from bench.serving import peers
from bench.serving.batch import Batch
from bench.serving.cases import Case, cases
from foveal import _core

_TOLERANCE = check.TOLERANCES[torch.bfloat16]
# The reference has the keys and values as they were given, so an integer cache adds its own error.
_FORMAT_TOLERANCES = {"int8": 0.01, "int4": 0.08}


def _rivals(case: Case, batch: Batch, device: str) -> list[tuple[str, timing.Call]]:
    if case.against_unshared:
        return [("unshared", partial(batch.run, may_share=False))]
    if case.instead:
        return [(case.instead[0], Batch(case.instead[1], device).run)]
    if case.against_reading:
        return [("read", torch.ones(batch.cache_bytes // 4, device=device).sum)]
    return list(peers.installed(batch, check.PEER_TOLERANCE)) if device == "cuda" else []


def _measure(case: Case, device: str, timer: timing.Timer, with_peers: bool) -> Figure | None:
    """None stands for a wrong result."""
    batch = Batch(case.work, device)
    error, kernel = batch.error(batch.run()), _core.last_kernel()
    rivals = _rivals(case, batch, device) if with_peers else []
    seconds, *others = timer([batch.run, *(call for _, call in rivals)])
    fastest = min(zip((name for name, _ in rivals), others, strict=True), key=lambda rival: rival[1], default=None)
    if not fastest and case.record and "H100" in torch.cuda.get_device_name():
        fastest = f"{case.record[0]}, recorded", case.record[1]
    peer, ratio = (fastest[0], fastest[1] / seconds) if fastest else (None, None)
    ours = f"{seconds * 1e6:9.1f} {batch.cache_bytes / seconds / 1e9:6.0f} {case.work.flops / seconds / 1e12:7.2f}"
    theirs = f"{peer:>26} {ratio * seconds * 1e6:9.1f} {ratio:6.3f}" if ratio else f"{'':43}"
    wrong = not error <= _TOLERANCE + sum(_FORMAT_TOLERANCES[name] for name in case.work.integers or ())
    say(f"{case.label:36}{ours} {theirs} {error:7.1e}  {kernel}{'  WRONG' * wrong}")
    return None if wrong else Figure(case.label, seconds, "s", peer, ratio)


def run(
    device: str,
    chosen: Sequence[Case] | None = None,
    timer: timing.Timer | None = None,
    only: re.Pattern[str] | None = None,
    with_peers: bool = True,
) -> Outcome:
    chosen = [case for case in chosen or cases(device) if not only or only.search(case.label)]
    timer = timer or (timing.replayed if device == "cuda" else timing.in_turn)
    say(f"\n== serving\n{'':36}       us   GB/s TFLOP/s {'peer':>26}        us  ratio   error  kernel")
    results = [_measure(case, device, timer, with_peers) for case in chosen]
    figures = [figure for figure in results if figure]
    wrong = len(results) - len(figures)
    lines = [f"serving: {wrong} of {len(results)} WRONG" if wrong else f"serving: {len(results)} right"]
    for case, figure in zip(chosen, results, strict=True):
        if figure and figure.ratio and case.floor:
            lines.append(against_floor(f"  {case.label}:", figure.ratio, case.floor))
    return Outcome("\n".join(lines), wrong > 0, "serving", figures)
