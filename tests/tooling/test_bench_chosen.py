"""That the benchmark of chosen keys makes the choices that it names, and notices a wrong result."""

from dataclasses import replace

import pytest
import torch

from bench import chosen
from bench.chosen.cases import Case, cases
from bench.chosen.problem import Work, choose
from foveal._operations.attention import ATTENTION, PAGED
from harness.spies import spy

SMALL = Work(9, 4, 2, 32, 0.3, block=4, keys=256, chosen=32)
CASES = [
    Case("dense", SMALL, "dense", 5),
    Case("decode", replace(SMALL, kv_heads=1, dim=576, block=1, page=16), "read"),
    Case("backward", SMALL, "forward"),
    Case("spread", replace(SMALL, spread=3), "fewer keys"),
]


def scripted_timer(calls):
    return [1e-6 * (1 + index) for index in range(len(calls))]


def test_ratios_floors_and_wrong_results(monkeypatch):
    monkeypatch.setattr(chosen, "_READ_BYTES", 9 * 32 * 1152 * 2)
    outcome = chosen.run("cpu", CASES, scripted_timer)
    assert outcome.summary == "chosen keys: 4 right\n  dense: 2.000 (floor 5: MISSED)"
    assert [figure.ratio for figure in outcome.figures] == pytest.approx([2, 1, 2, 2])
    spy(monkeypatch, [ATTENTION, PAGED], changes={"scale": 9.0})
    assert chosen.run("cpu", CASES, scripted_timer).summary == "chosen keys: 4 of 4 WRONG"


def test_neighbours_share_what_the_labels_say():
    for case in cases("cuda")[:5]:
        lists = choose(replace(case.work, queries=9), torch.Generator().manual_seed(0))
        shared = torch.stack([torch.isin(lists[query], lists[query + 1]) for query in range(8)]).float().mean()
        assert shared == pytest.approx(int(case.label.split()[-1].rstrip("%")) / 100, abs=0.025)
