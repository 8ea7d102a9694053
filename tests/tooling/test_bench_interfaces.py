"""The benchmark of the interfaces."""

import pytest
import torch

import foveal
from bench import interfaces
from bench.case import Case

TINY = Case(2, 9, 2, 16, causal=True, dtype=torch.float32, device="cpu")


def test_every_interface_gives_a_figure():
    outcome = interfaces.measure("tiny", TINY, lambda calls: [1.0])
    assert [figure.ratio for figure in outcome.figures] == [1] * 11
    assert sum("training" in figure.work for figure in outcome.figures) == 5


def test_a_wrong_result_fails(monkeypatch):
    monkeypatch.setattr(foveal, "attention_varlen", lambda q, *_, **__: q)
    with pytest.raises(RuntimeError, match="through attention_varlen"):
        interfaces.measure("tiny", TINY, lambda calls: [1.0])
