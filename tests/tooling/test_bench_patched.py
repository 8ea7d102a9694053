"""The benchmark of whole models under foveal.patch()."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from bench import patched
from foveal import _core


def attention(dtype):
    x = torch.randn(1, 2, 8, 16, dtype=dtype)
    return lambda: sdpa(x, x, x)


def run(make):
    return patched.run("cpu", [patched.Job("tiny", make, torch.float32)], budget=0)


def test_a_job_gives_a_figure():
    outcome = patched.run("cpu", patched.JOBS["cpu"][1:2], budget=0)
    assert not outcome.failed
    assert [(figure.work, figure.ratio > 0) for figure in outcome.figures] == [
        ("MiniLM, batch 1 of 32 tokens, float32", True)
    ]


def test_a_wrong_result_fails(monkeypatch):
    assert not run(attention).failed
    monkeypatch.setattr(_core, "small_sdpa", lambda adapter, query, *others: query)
    assert run(attention).failed


@pytest.mark.filterwarnings("ignore:foveal.patch")
def test_a_job_that_foveal_does_not_serve_fails():
    assert "float64" in run(lambda dtype: attention(torch.float64)).summary
    assert run(lambda dtype: lambda: torch.ones(1)).failed
