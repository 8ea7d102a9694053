"""That the README and the performance pages show what the benchmark recorded, and nothing else."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import foveal
from bench import Case, Sdpa, Table, page, record, run_table
from bench import __main__ as command
from bench.__main__ import main
from bench.outcome import Figure, Outcome
from bench.page import fastest_peers, summary

OVERHEAD = ["overhead", "--device", "cpu", "--seconds", "0", "--record", "box", "--commit", "abc1234"]
MARK = "<!-- figures: box, written by `python -m bench.page` -->"


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """A project with no machine's record and no git history."""
    peers = fastest_peers.path()
    monkeypatch.setattr(record, "ROOT", tmp_path)
    record.folder().mkdir(parents=True)
    (tmp_path / "docs/reference").mkdir()
    shutil.copy(peers, record.folder())
    for name in "README.md", "docs/reference/performance.md", "docs/benchmarks/README.md":
        (tmp_path / name).write_text("# A page\n")
    return tmp_path / "docs"


def entry(suite, *figures):
    return record.Entry(suite, "abc1234", "a box", Outcome("", title=f"{suite} table", figures=figures))


def test_the_readme_and_the_pages_agree_with_the_records():
    texts = page.texts()
    for path, text in texts.items():
        assert path.read_text() == text, "run `python -m bench.page`"
    for name in summary.TABLES:
        assert sum(text.count(summary.table(name)) for text in texts.values()) == 1, name


def test_no_ratio_is_typed_by_hand():
    speed = re.search(r"^## Speed$(.*?)^## ", (record.ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)[1]
    for text in speed, (record.ROOT / "docs/reference/performance.md").read_text():
        assert not re.findall(r"\d\.\d+|^\|.*", page._MARKED.sub("", text), re.MULTILINE)


def test_each_record_names_its_commit():
    entries = [entry for path in record.folder().glob("*.jsonl") for entry in record.load(path)]
    assert entries
    assert [entry.commit for entry in entries if not re.search(r"\b[0-9a-f]{7,40}\b", entry.commit)] == []


def test_the_headline_suites_are_those_that_the_pages_quote():
    rows = [row for _, rows in summary.TABLES.values() for row in rows if isinstance(row, summary.Recorded)]
    entries = [(row, entry) for row in rows for entry in record.load(record.path_of(row.machine))]
    assert {entry.suite for row, entry in entries if re.fullmatch(row.titles, entry.outcome.title)} == set(
        command._HEADLINE
    )


def test_a_ratio_below_one_is_a_faster_peer(docs):
    """The peer's record for this shape is 1,272 µs."""
    flops = 10 * 4 * 16 * 128 * 4096 * 4097 / 2
    ours = Figure(Case(4, 4096, 16, 128, causal=True, backward=True).label, flops / 2544e-6, "FLOP/s")
    record.update(record.path_of("box"), [entry("dense", ours, Figure("another shape", 1, "FLOP/s"))])
    (figure,) = summary.Fastest("work", "peer", "box", "dense table", "backward").figures()
    assert figure.ratio == pytest.approx(0.5, rel=1e-3)


def test_a_table_gives_arithmetic_bytes_or_time():
    case = Case(2, 100, 4, 32, dtype=torch.float32, device="cpu")
    table = Table("small", [case, replace(case, queries=1), replace(case, sinks=True)], Sdpa())

    def figures(table):
        outcome = run_table(table, lambda calls: [2.0, 6.0][: len(calls)])
        return [(round(x.value), x.unit, x.ratio and round(x.ratio, 6)) for x in outcome.figures]

    flops, key_bytes = 4 * 2 * 100 * 100 * 4 * 32, 2 * 2 * 100 * 4 * 32 * 4
    assert figures(table) == [(flops / 2, "FLOP/s", 3), (key_bytes / 2, "B/s", 3), (flops / 2, "FLOP/s", None)]
    assert figures(replace(table, cases=[case], as_time=True)) == [(2, "s", 3)]


def test_figures_stand_beside_their_peer_and_the_ceiling(docs):
    grid = [
        Figure(f"f32 1x{n}x8x64 causal", x * 1e9, "FLOP/s", "sdpa", y) for n, x, y in ((197, 40, 0.5), (512, 360, 8))
    ]
    entries = [
        entry("ceiling", Figure("multiply-adds", 400e9, "FLOP/s"), Figure("reads", 40e9, "B/s")),
        entry("cpu", *grid),
        entry("paged", Figure("decode", 30e9, "B/s", "read", 0.7), Figure("tiny", 12.34e-6, "s")),
    ]
    record.update(record.path_of("box"), entries)
    lines = page.texts()[docs / "benchmarks/box.md"].splitlines()
    assert "The ceiling is 400 GFLOP/s in multiply-adds and 40.0 GB/s in reads. Commit: abc1234." in lines
    assert "| `cpu` | cpu table | 2.00 | 0.50 | 30% | abc1234 |" in lines
    assert "| f32, `dim` 64 causal | 40.0 (0.50, 10%) | 360 (8.00, 90%) |" in lines
    assert "| decode | 30.0 GB/s | read | 0.70 | 75% |" in lines
    assert "| tiny | 12.3 µs | none |  |  |" in lines


def test_a_suite_replaces_only_its_own_figures_and_the_words_around_a_table_stay(docs, monkeypatch):
    pytest.importorskip("matplotlib")
    row = summary.Recorded("Some work", "SDPA", "box", "a table", only="kept")
    monkeypatch.setitem(summary.TABLES, "box", (["Work", "foveal", "Ratio", "Mean"], [row]))
    path, readme = record.path_of("box"), docs.parent / "README.md"
    readme.write_text(f"Before.\n{MARK}\n| stale |\n<!-- end -->\nAfter.\n")
    record.update(path, [entry(suite, Figure("old", 1, "s", "sdpa", 2)) for suite in ("a", "a", "b")])
    with pytest.raises(LookupError, match=r"no figures for .*Some work"):
        page.write()
    figures = (
        Figure("kept", 1, "s", "sdpa", 8),
        Figure("kept too", 3, "s", "sdpa", 0.5),
        Figure("not", 9, "s", "sdpa", 9),
    )
    record.update(path, [entry("a", *figures)])
    page.write()
    assert [(x.suite, x.outcome.figures[0].work) for x in record.load(path)] == [("a", "kept"), ("b", "old")]
    lines = readme.read_text().splitlines()
    assert lines[:2] == ["Before.", MARK]
    assert lines[5:] == ["| Some work | 1.00 to 3.00 s | 0.50 to 8.00 | 2.00 |", "", "<!-- end -->", "After."]
    assert "b table" in path.with_suffix(".svg").read_text()


def test_the_command_records_right_results_only(docs, monkeypatch):
    pytest.importorskip("matplotlib")
    assert main(OVERHEAD) == 0
    assert re.search(r"`overhead` \| overhead of a call .* abc1234", (docs / "benchmarks/box.md").read_text())
    before = record.path_of("box").read_text()
    monkeypatch.setattr(foveal, "attention", lambda *inputs, **options: None)
    assert main(OVERHEAD) == 1
    assert record.path_of("box").read_text() == before


def test_a_run_that_is_cut_short_keeps_its_finished_suites(docs, monkeypatch):
    monkeypatch.setitem(command._MEASUREMENTS, "model", sys.exit)
    with pytest.raises(SystemExit):
        main(["overhead", "model", *OVERHEAD[1:]])
    assert [entry.suite for entry in record.load(record.path_of("box"))] == ["overhead"]


def test_a_gpu_suite_ends_with_its_sustained_figures_after_every_burst(monkeypatch):
    titles = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(command, "run_table", lambda table, timer: titles.append(table.title) or table.title)
    suites = list(command._run(command._parse(["vit", "ragged", "overhead", "--headline", "--jobs", "1"])))
    assert titles == ["vit, burst", "overhead of a call, host time", "vit, sustained"]
    assert suites == [("overhead", [titles[1]]), ("vit", [titles[0], titles[2]])]


def test_figures_are_kept_without_matplotlib(docs, monkeypatch, capsys):
    monkeypatch.delattr(page, "plot", raising=False)
    monkeypatch.delitem(sys.modules, "bench.page.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(OVERHEAD) == 0
    assert "needs matplotlib" in capsys.readouterr().out
    assert len(record.load(record.path_of("box"))[0].outcome.figures) == 4


@pytest.mark.skipif(not shutil.which("git"), reason="git is missing")
def test_the_commit_is_the_checkouts(docs):
    def git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
        return subprocess.check_output(["git", *identity, *arguments], cwd=record.ROOT, text=True)

    git("init", "-q")
    git("commit", "-q", "--allow-empty", "--no-verify", "-m", "Start")
    commit = git("rev-parse", "--short", "HEAD").strip()
    assert command._parse(OVERHEAD[:-2]).commit == commit
    (record.ROOT / "kernel.cpp").touch()
    assert command._parse(OVERHEAD[:-2]).commit == f"{commit} with local changes"


@pytest.mark.parametrize(
    "more",
    [["--only", "causal"], ["--no-peer"], ["--record", "../box"], ["--record", "README"], ["--commit", ""]],
    ids=str,
)
def test_what_cannot_be_recorded_is_refused(more, docs, capsys):
    with pytest.raises(SystemExit):
        main([*OVERHEAD, *more])
    assert "error: --record" in capsys.readouterr().err
