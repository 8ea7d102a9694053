"""The benchmark of whole models under foveal.patch()."""

import re

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from bench import patched
from bench.__main__ import main


def attention(dtype):
    x = torch.randn(1, 2, 8, 16, dtype=dtype)
    return lambda: sdpa(x, x, x)


def run(make):
    return patched.run("cpu", [patched.Job("tiny", make, torch.float32)], budget=0)


def test_a_job_gives_a_figure():
    outcome = patched.run("cpu", patched.matching("cpu", re.compile("MiniLM.*float32")), budget=0)
    assert not outcome.failed
    assert [(figure.work, figure.ratio > 0) for figure in outcome.figures] == [
        ("MiniLM, batch 1 of 32 tokens, float32", True)
    ]


def test_only_the_jobs_that_match_are_run(capsys):
    assert main(["patch", "--device", "cpu", "--only", "GPT"]) == 2
    assert "No shape matches 'GPT'" in capsys.readouterr().out


def test_a_wrong_result_fails():
    assert not run(attention).failed
    scales = iter([1.0, 2.0])
    x = torch.randn(1, 2, 8, 16)
    assert run(lambda dtype: lambda: sdpa(x, x, x, scale=next(scales, 1.0))).failed


@pytest.mark.filterwarnings("ignore:foveal.patch")
def test_a_job_that_foveal_does_not_serve_fails():
    assert "float64" in run(lambda dtype: attention(torch.float64)).summary
    assert run(lambda dtype: lambda: torch.ones(1)).failed
