"""Whole models of other libraries, with seeded weights, under foveal.patch() and without it."""

import contextlib
import math
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

import foveal
from bench.outcome import Figure, Outcome, against_floor, say

TITLE = "whole models under patch()"
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.05}
_TURN_SECONDS = 0.025
_LEAST_ROUNDS = 2

Step = Callable[[], Tensor]


def _wan(dtype: torch.dtype) -> Step:
    """Wan 2.1's 1.3B transformer, on the latents of 81 frames of 480 by 832."""
    from diffusers import WanTransformer3DModel

    model: Any = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)  # type: ignore[no-untyped-call]
    torch.nn.Module.to(model, dtype).eval()
    model.compile_repeated_blocks(fullgraph=True)
    latents, text = torch.randn(1, 16, 21, 60, 104, dtype=dtype), torch.randn(1, 512, 4096, dtype=dtype)
    timestep = torch.tensor([500])
    return lambda: model(latents, timestep, text).sample


def _vit(dtype: torch.dtype) -> Step:
    import timm

    model: Any = timm.create_model("vit_base_patch16_224").to(dtype).eval()
    images = torch.randn(256, 3, 224, 224, dtype=dtype)
    return lambda: model(images)


def _mini_lm(dtype: torch.dtype) -> Step:
    """As all-MiniLM-L6-v2. One short sentence takes so little arithmetic that the host's time for a call shows."""
    import transformers

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    config = transformers.AutoConfig.for_model("bert", **sizes)
    model = transformers.AutoModel.from_config(config, dtype=dtype).eval()  # type: ignore[no-untyped-call]
    tokens = torch.randint(config.vocab_size, (1, 32))
    return lambda: model(tokens).last_hidden_state


@dataclass(frozen=True)
class Job:
    name: str
    make: Callable[[torch.dtype], Step]
    dtype: torch.dtype
    floor: float = 0.99
    precision: Literal["full", "8bit"] = "full"

    @property
    def label(self) -> str:
        return f"{self.name}, {str(self.dtype).removeprefix('torch.')}" + ", 8 bits" * (self.precision == "8bit")

    def step(self, device: str) -> Step:
        torch.manual_seed(0)
        with torch.device(device):
            return self.make(self.dtype)


_EVERYWHERE = [
    Job("ViT-B/16, batch 256", _vit, torch.bfloat16),
    Job("MiniLM, batch 1 of 32 tokens", _mini_lm, torch.float32),
    Job("MiniLM, batch 1 of 32 tokens", _mini_lm, torch.bfloat16),
]
_WAN = Job("Wan 1.3B, compiled, 32,760 tokens", _wan, torch.bfloat16, 1.08)
JOBS = {
    "cpu": _EVERYWHERE,
    "cuda": [_WAN, replace(_WAN, floor=1.35, precision="8bit"), *_EVERYWHERE],
}


def matching(device: str, only: re.Pattern[str]) -> list[Job]:
    return [job for job in JOBS[device] if only.search(job.label)]


def _turn(step: Step, device: str) -> float:
    """The best of as many steps as fit in a turn, each until the device has finished."""
    best, end = math.inf, time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < end or best == math.inf:
        step()
        if device == "cuda":
            torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return best


def _in_turn(job: Job, step: Step, device: str, budget: float) -> tuple[float, float]:
    """The best time under the patch, and the median over the rounds of the time without it over the time with it.

    The patch goes on and comes off between the turns, as a program would have it throughout. The two sides' best steps
    of all would not do for a ratio: each is one lucky step, and they wander by more than the 1% that the floor allows.
    """
    rounds: list[list[float]] = []
    end = time.perf_counter() + budget
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < end:
        rounds.append([])
        for patched in True, False:
            with foveal.patch(precision=job.precision) if patched else contextlib.nullcontext():
                rounds[-1].append(_turn(step, device))
    return min(ours for ours, _ in rounds), statistics.median(theirs / ours for ours, theirs in rounds)


@torch.no_grad()
def run(device: str, jobs: Sequence[Job] | None = None, budget: float = 3.0) -> Outcome:
    say(f"\n== {TITLE}")
    parts, figures, failed = [], [], False
    for job in jobs or JOBS[device]:
        name, step = job.label, job.step(device)
        with foveal.patch(precision=job.precision) as report:
            ours = step().float()
        theirs = step().float()
        error = float((ours - theirs).norm() / theirs.norm())
        wrong = not error <= _TOLERANCES[job.dtype] or report.served == 0 or bool(report.skipped)
        failed |= wrong
        seconds, ratio = _in_turn(job, step, device, budget)
        verdict = f"WRONG: {report}" if wrong else against_floor("ratio", ratio, job.floor)
        say(f"{name:46}{seconds * 1e3:10.3f} ms; off by {error:.1e}  {verdict}")
        parts.append(f"patch, {name}: {verdict}")
        figures.append(Figure(name, seconds, "s", "unpatched", ratio))
    return Outcome("\n".join(parts), failed, TITLE, figures)
