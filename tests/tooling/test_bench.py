"""That the benchmark counts the right work, gives its peer the same problem, and notices a wrong result."""

import os
from dataclasses import replace

import pytest
import torch

import foveal
from bench import Case, RoundShape, Sdpa, Table, ceiling, compare, memory, model, run_table, tokens
from bench.__main__ import main
from bench.flex import Flex
from bench.peers import Variant, default_backward, plain_read
from bench.problem import Problem
from bench.suites import SUITES
from harness.spies import BACKWARD, FORWARD, spy

SMALL = Case(2, 200, 4, 32, dtype=torch.float32, device="cpu")
VARIANTS = [
    {},
    {"causal": True, "kv_heads": 2, "spread": 16, "dtype": torch.bfloat16},
    {"causal": True, "queries": 3},
    {"window": (20, 5)},
    {"causal": True, "alibi": True},
    {"softcap": 2.0},
    {"sinks": True},
    {"mask": "bool"},
    {"mask": "additive"},
    {"mask": "keys"},
    {"mask": "blocks"},
    {"mask": "heads"},
    {"queries": 300},
    {"key_ranges": True},
    {"causal": True, "batch": 1, "packed": (30, 100, 70)},
]


def scripted_timer(calls):
    """foveal takes one second and its peer two."""
    return [1.0, 2.0][: len(calls)]


@pytest.mark.parametrize("changes", VARIANTS, ids=lambda changes: replace(SMALL, **changes).label)
@pytest.mark.parametrize("backward", [False, True])
def test_foveal_the_reference_and_the_peer_agree(changes, backward):
    result = compare(replace(SMALL, **changes, backward=backward), Sdpa(), scripted_timer)
    assert result.fault is None
    assert result.kernel.startswith("cpu ")
    assert ("backward" in result.kernel) == backward
    assert result.peer is None if changes.keys() & {"softcap", "sinks"} else result.ratio == pytest.approx(2)


@pytest.mark.parametrize(
    ("changes", "pairs"),
    [
        ({}, 2 * 200 * 200),
        ({"causal": True}, 2 * 200 * 201 // 2),
        ({"causal": True, "queries": 1}, 2 * 200),
        ({"backward": True}, 2.5 * 2 * 200 * 200),
        ({"window": (1, 0)}, 2 * 399),
        ({"queries": 1, "page": 8, "uneven": True}, 200 + 100),
        ({"key_ranges": True}, 200 * (200 + 150)),
        ({"batch": 1, "packed": (50, 150)}, 50**2 + 150**2),
    ],
)
def test_only_visible_pairs_count_as_work(changes, pairs):
    assert Problem(replace(SMALL, **changes)).flops() == 4 * pairs * 4 * 32


@pytest.mark.parametrize("changes", [{"queries": 1}, {"causal": True, "split": True}, {"fp8": True}], ids=str)
@pytest.mark.parametrize("peer", [Sdpa(), Variant("dense", page=None), plain_read], ids=["sdpa", "dense", "read"])
def test_a_paged_case(changes, peer):
    result = compare(replace(SMALL, page=8, **changes), peer, scripted_timer)
    assert (result.fault, result.ratio) == (None, pytest.approx(2))
    assert result.kernel.endswith("paged")


def test_the_cache_and_rotary_operations_are_checked(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    assert not tokens.run("cpu", 64, scripted_timer).failed
    for name in "copy_blocks", "reshape_and_cache_flash", "reshape_and_cache":
        monkeypatch.setattr(foveal, name, lambda *arguments: None)
    assert tokens.run("cpu", 64, scripted_timer).failed
    assert capsys.readouterr().out.count("  WRONG") == 7


def test_a_ragged_shape_is_compared_per_flop():
    assert compare(SMALL, RoundShape(step=256), scripted_timer).ratio == pytest.approx(2 * (200 / 256) ** 2)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda out: out.mul_(1.001), "error above"),
        (lambda out: out[0, 1, 1].zero_(), "differs from the peer's"),  # a row outside the sample
        (lambda out: out[0, 1, 1].fill_(torch.nan), "not finite"),
        (lambda out: out.add_(1e-7 * torch.randn_like(out)), "not repeatable"),
    ],
)
def test_a_wrong_output_is_found_and_earns_no_ratio(spoil, fault, monkeypatch, capsys):
    attention = foveal.attention
    monkeypatch.setattr(foveal, "attention", lambda *inputs, **options: spoil(attention(*inputs, **options)))
    outcome = run_table(Table("spoiled", [SMALL], Sdpa()), scripted_timer)
    assert outcome.failed
    assert "mean" not in outcome.summary
    assert fault in capsys.readouterr().out


@pytest.mark.parametrize(
    ("spoil", "peer", "fault"),
    [
        (lambda q, k, v: q.mul_(1.001), default_backward, "error above"),
        (lambda q, k, v: k[0, 77, 0].zero_(), default_backward, "error above"),
        (lambda q, k, v: v[0, 1, 1].zero_(), Sdpa(), "differs from the peer's"),  # a head outside the sample
        (lambda q, k, v: v.add_(1e-7 * torch.randn_like(v)), default_backward, "not repeatable"),
    ],
)
def test_a_wrong_gradient_is_found(spoil, peer, fault, monkeypatch):
    spy(monkeypatch, BACKWARD, after=lambda *gradients: spoil(*gradients[:3]))
    assert fault in compare(replace(SMALL, backward=True, deterministic=True), peer, scripted_timer).fault


def test_the_memory_of_a_backward_pass(monkeypatch):
    monkeypatch.setattr(memory, "_LENGTHS", [300])
    monkeypatch.setattr(memory, "in_new_process", lambda function, case: function(case))
    outcome = memory.run("cpu", backward=True)
    assert not outcome.failed
    assert outcome.summary.count("MiB at 300") == 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "changes",
    [
        {"causal": True, "queries": 30, "alibi": True, "softcap": 2.0, "kv_heads": 2},
        {"batch": 1, "packed": (30, 100, 70), "window": (20, 5)},
    ],
    ids=["scores", "keys"],
)
def test_flex_attention_gets_the_same_problem(changes):
    result = compare(replace(SMALL, **changes), Flex(compiled=False), scripted_timer)
    assert (result.fault, result.peer) == (None, "flex")


@pytest.mark.parametrize("changes", [{}, {"causal": True}, {"causal": True, "kv_heads": 2}], ids=str)
def test_each_operator_of_onnx_runtime_gets_the_same_problem(changes):
    pytest.importorskip("onnxruntime")
    from bench import onnx_runtime

    problem = Problem(replace(SMALL, **changes))
    for operator in onnx_runtime._operators(problem):
        torch.testing.assert_close(onnx_runtime._contender(problem, *operator).results(), [problem.run()])
    assert compare(problem.case, onnx_runtime.fastest, scripted_timer).peer.startswith("ort")


def test_an_uneven_batch_and_its_peers():
    case = replace(SMALL, batch=3, queries=1, page=8, uneven=True)
    evened = SUITES["paged"]("cpu")[2].peer
    for peer, ratio in (Sdpa(), 2), (evened, 2 * (200 + 100 + 66) / (3 * 122)):
        result = compare(case, peer, scripted_timer)
        assert (result.fault, result.ratio) == (None, pytest.approx(ratio))


def test_the_whole_model(monkeypatch):
    size = model.Size(2, 32, 4, 2, 32, 64, torch.float32, (1, 20), (2, 30))
    assert model.run("cpu", size, scripted_timer).summary.count("ratio 2.000") == 2
    monkeypatch.setattr("foveal._dropins.small_sdpa.attend", lambda *arguments: None)  # It would go round the spy.
    spy(monkeypatch, FORWARD, changes={"scale": 9.0})
    assert model.run("cpu", size, scripted_timer).summary.count("WRONG") == 2


def test_the_ceiling(monkeypatch):
    monkeypatch.setattr(ceiling, "_READ_BYTES", 4000)
    monkeypatch.setattr(ceiling, "_STEPS", 1000)
    assert ceiling._multiply_add_loop()() in [2 * 1000 * floats for floats in (16 * 24, 8 * 12, 4 * 24, 4 * 12)]
    assert ceiling.run("cpu", lambda calls: [1e-6]).summary.endswith("multiply-adds; reads 4 GB/s")


def test_floors_and_the_environment(monkeypatch, capsys):
    monkeypatch.delenv("FOVEAL_CPU_ISA", raising=False)
    table = Table("small", [SMALL], Sdpa(), mean_floor=3, lowest_floor=1, environment={"FOVEAL_CPU_ISA": "portable"})
    summary = run_table(table, scripted_timer).summary
    assert summary == "small: 1 right, geometric mean 2.000 (floor 3: MISSED), lowest 2.000 (floor 1: met)"
    assert "cpu portable" in capsys.readouterr().out
    assert "FOVEAL_CPU_ISA" not in os.environ


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("suite", SUITES)
def test_labels_tell_a_tables_shapes_apart(suite, device):
    for table in SUITES[suite](device):
        assert len({case.label for case in table.cases}) == len(table.cases) > 0


def test_the_command(monkeypatch, capsys):
    command = ["overhead", "--device", "cpu", "--only", "causal", "--seconds", "0"]
    assert main(command) == 0
    assert "part of overhead of a call: 2 right, geometric mean" in capsys.readouterr().out
    monkeypatch.setattr(foveal, "attention", lambda *inputs, **options: None)  # writes nothing
    assert main(command) == 1


@pytest.mark.parametrize("arguments", [["nonsense"], ["hopper", "--device", "cpu"]])
def test_a_suite_that_cannot_run_is_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert repr(arguments[0]) in capsys.readouterr().err
