"""Whether an output, or a set of gradients, is right."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bench.case import Case
from bench.problem import Problem

_SAMPLED_ROWS = 64
_SAMPLED_HEADS = 4
_SAMPLED_KV_HEADS = 2
_ROWS_AT_ONCE = 512
_FIRST_ROWS = 16
TOLERANCES = {torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
_HALF_PRECISION_TOLERANCE = 3e-3
_8_BIT_TOLERANCES = {"cpu": 0.05, "cuda": 0.08}

# Two sound kernels differ by far less, and a wrong row by far more.
PEER_TOLERANCE = 0.1


def tolerance(case: Case) -> float:
    factor = 4 if case.backward else 1  # The rounding of the output reaches the gradients too.
    if case.precision == "8bit":
        return _8_BIT_TOLERANCES[case.device] * max(1, case.spread)
    if case.dtype == torch.float32 and case.precision == "half":
        return factor * _HALF_PRECISION_TOLERANCE * max(1, case.spread)
    return factor * TOLERANCES[case.dtype]


def worst_row(out: Tensor, expected: Tensor, gradient: bool = False) -> float:
    """The largest relative error of any row; infinite if anything is NaN.

    A gradient's row may be a small difference of large terms, so it counts as no smaller than a typical row.
    """
    return _worst(out, expected, float(expected.norm(dim=-1).square().mean().sqrt()) if gradient else 1e-3)


def _worst(out: Tensor, expected: Tensor, floor: float | Tensor) -> float:
    sizes = expected.norm(dim=-1).clamp_min(floor)
    return float(((out - expected).norm(dim=-1) / sizes).nan_to_num(math.inf, math.inf).max())


def spread_over(size: int, count: int) -> list[int]:
    """Up to `count` indices, the first and the last among them."""
    return sorted({index * (size - 1) // (count - 1) for index in range(count)})


def sampled_rows(case: Case) -> Tensor:
    return torch.tensor(spread_over(case.seq_q, _SAMPLED_ROWS), device=case.device)


def _reference(problem: Problem, batch: int, head: int, rows: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """These rows of one head's output, from its float64 inputs."""
    case = problem.case
    scores = q[rows] @ k.T / math.sqrt(case.dim)
    if case.softcap:
        scores = case.softcap * (scores / case.softcap).tanh()
    scores = scores + problem.bias(rows, torch.float64).expand(case.batch, case.heads, -1, -1)[batch, head]
    # With a last score that is always finite, a row that sees nothing needs no special case.
    sink = problem.options["sinks"][head].double() if case.sinks else scores.new_tensor(torch.finfo(scores.dtype).min)
    return torch.cat([scores, sink.expand(len(rows), 1)], dim=1).softmax(1)[:, :-1] @ v


def sampled_error(problem: Problem, out: Tensor) -> float:
    """The worst row's error against float64, over a sample of the rows of a sample of the heads."""
    case, rows, errors = problem.case, sampled_rows(problem.case), []
    for index in spread_over(case.batch * case.heads, _SAMPLED_HEADS):
        batch, head = divmod(index, case.heads)
        inputs = (x[batch, :, head * x.shape[2] // case.heads].double() for x in (problem.q, problem.k, problem.v))
        errors.append(worst_row(out[batch, rows, head].double(), _reference(problem, batch, head, rows, *inputs)))
    return max(errors)


def sampled_gradient_error(problem: Problem, gradients: Sequence[Tensor], rows: Tensor | None = None) -> float:
    """The worst row's error against float64, over a sample of the key heads and all their query heads.

    If `rows` are given, the upstream gradient must be zero elsewhere.
    """
    case, kv_heads = problem.case, problem.k.shape[2]
    group = case.heads // kv_heads
    rows = torch.arange(case.seq_q, device=case.device) if rows is None else rows
    pairs = []
    for index in spread_over(case.batch * kv_heads, _SAMPLED_KV_HEADS):
        batch, kv_head = divmod(index, kv_heads)
        k, v = (x[batch, :, kv_head].double().requires_grad_() for x in (problem.k, problem.v))
        for head in range(kv_head * group, (kv_head + 1) * group):
            q = problem.q[batch, :, head].double().requires_grad_()
            for some in rows.split(_ROWS_AT_ONCE):
                out = _reference(problem, batch, head, some, q, k, v)
                torch.autograd.backward(out, problem.upstream[batch, some, head].double())
            pairs.append((gradients[0][batch, rows, head], _gradient_of(q)[rows]))
        pairs += [
            (gradients[1][batch, :, kv_head], _gradient_of(k)),
            (gradients[2][batch, :, kv_head], _gradient_of(v)),
        ]
    return max(_worst_of_head(actual.double(), expected) for actual, expected in pairs)


def _worst_of_head(gradient: Tensor, expected: Tensor) -> float:
    """Under the causal rule the first rows have far larger terms than a typical one. They may be judged by those."""
    floors = expected.norm(dim=1).square().mean().sqrt().repeat(len(expected))
    floors[:_FIRST_ROWS].clamp_(min=expected[:_FIRST_ROWS].norm(dim=1).square().mean().sqrt())
    return _worst(gradient, expected, floors)


def _gradient_of(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad
