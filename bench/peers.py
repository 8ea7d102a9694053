"""What foveal is timed against."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bench.gradients import Gradients
from bench.problem import Problem
from bench.timing import Call, rough_time

_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_MOST_CALLS = 64  # With more packed sequences, a call for each is far slower on a GPU than one for all.


@dataclass(frozen=True)
class Contender:
    name: str
    call: Call
    flops: float
    results: Callable[[], Sequence[Tensor]] | None = None  # in foveal's layout, if they should equal foveal's
    context: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext  # entered outside the timing


Peer = Callable[[Problem], Contender | None]


class Sdpa:
    """torch's scaled_dot_product_attention at its best: the fastest of the named back ends, or of all fused ones."""

    def __init__(self, *backends: str) -> None:
        self.backends = backends

    def __call__(self, problem: Problem) -> Contender | None:
        if problem.case.softcap or problem.case.sinks:
            return None
        working = [contender for contender in self._variants(problem) if _runs(contender)]
        if not working:
            raise RuntimeError(f"torch's SDPA has no kernel for this among {self.backends or tuple(_BACKENDS)}")
        if len(working) == 1:
            return working[0]

        def seconds(contender: Contender) -> float:
            with contender.context():
                return rough_time(contender.call, problem.case.device)

        return min(working, key=seconds)

    def _variants(self, problem: Problem) -> Iterator[Contender]:
        views = [x.transpose(1, 2) for x in (problem.q, problem.k, problem.v)]
        if problem.case.device == "cpu":  # One fused kernel, whose speed depends on the layout.
            variants = [("sdpa", "flash", views), ("sdpa bhsd", "flash", [x.contiguous() for x in views])]
        else:
            variants = [(backend, backend, views) for backend in self.backends or _BACKENDS]
        if problem.case.packed and problem.case.device == "cuda":
            yield _flash_varlen(problem)
            if len(problem.case.packed) > _MOST_CALLS:
                return
        sdpa, flops = partial(scaled_dot_product_attention, **_sdpa_options(problem)), problem.flops()
        # Packed sequences take a call each. Joining their results is left out of the timing.
        spans = [slice(*span) for span in itertools.pairwise(problem.boundaries)] or [slice(None)]
        for name, backend, tensors in variants:
            calls: list[Callable[[], Any]] = []
            for span in spans:
                part = [x[:, :, span] for x in tensors]
                if problem.case.backward:
                    calls.append(Gradients(sdpa, part, problem.upstream[:, span].transpose(1, 2)))
                else:
                    calls.append(partial(sdpa, *part))
            call = calls[0] if len(calls) == 1 else partial(_call_all, calls)
            yield Contender(name, call, flops, partial(joined, calls), partial(sdpa_kernel, _BACKENDS[backend]))


def _flash_varlen(problem: Problem) -> Contender:
    """One call of torch's kernel for a packed batch, which is what SDPA runs on nested tensors."""
    case = problem.case
    lengths = problem.cu_seqlens, problem.cu_seqlens, max(case.packed), max(case.packed)

    def attend(*tensors: Tensor) -> Tensor:
        packed = (x.squeeze(0) for x in tensors)
        out: Tensor = torch.ops.aten._flash_attention_forward(*packed, *lengths, 0.0, case.causal, False)[0]
        return out.unsqueeze(0)

    tensors = problem.q, problem.k, problem.v
    if case.backward:
        gradients = Gradients(attend, tensors, problem.upstream)
        return Contender("flash varlen", gradients, problem.flops(), gradients)
    return Contender("flash varlen", partial(attend, *tensors), problem.flops(), lambda: [attend(*tensors)])


def _call_all(calls: list[Callable[[], Any]]) -> list[Any]:
    return [call() for call in calls]


def joined(calls: list[Callable[[], Any]]) -> list[Tensor]:
    results = [(result,) if isinstance(result, Tensor) else result for result in _call_all(calls)]
    return [torch.cat(parts, dim=2).transpose(1, 2) for parts in zip(*results, strict=True)]


def _sdpa_options(problem: Problem) -> dict[str, Any]:
    """Any mask is built ahead, and is additive and as small as it can be, so that SDPA need not convert it."""
    case = problem.case
    options: dict[str, Any] = {"enable_gqa": problem.k.shape[2] != case.heads}
    by_row = case.window or case.alibi or case.mask not in (None, "keys")
    if by_row or case.mask or case.key_ranges or case.uneven or (case.causal and case.seq_q != case.length):
        rows = torch.arange(case.seq_q if by_row or case.causal else 1, device=case.device)
        return options | {"attn_mask": problem.bias(rows, torch.float32).to(case.dtype)}
    return options | {"is_causal": case.causal}


def _runs(contender: Contender) -> bool:
    with contender.context(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A back end that declines a problem warns of each reason.
        try:
            contender.call()
        except RuntimeError:
            return False
    return True


@dataclass(frozen=True)
class RoundShape:
    """foveal itself, with the length rounded to a multiple of `step` and a key head for each query head."""

    step: int = 1024

    def __call__(self, problem: Problem) -> Contender:
        length = max(1, round(problem.case.length / self.step)) * self.step
        contender = Variant(f"at {length}", length=length, kv_heads=None)(problem)
        return dataclasses.replace(contender, results=None)


class Variant:
    """foveal itself, on the case with these fields changed."""

    def __init__(self, name: str, **changes: Any) -> None:
        self.name, self.changes = name, changes

    def __call__(self, problem: Problem) -> Contender:
        other = Problem(dataclasses.replace(problem.case, **self.changes))
        call = other.timed()
        call()
        return Contender(self.name, call, other.flops(), call if isinstance(call, Gradients) else None)


default_backward = Variant("default", deterministic=False)


def plain_read(problem: Problem) -> Contender:
    """Only reads the keys and values, by summing them as float32."""
    words = torch.stack([problem.k, problem.v]).view(torch.float32)
    return Contender("read", words.sum, problem.flops())
