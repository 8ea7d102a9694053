"""examples/cache_formats.py, on its own architecture cut down to a toy."""

import importlib

import pytest

from harness import ROOT


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    module = importlib.import_module("cache_formats")
    toy = {"num_hidden_layers": 1, "intermediate_size": 32, "vocab_size": 256, "initializer_range": 0.1}
    monkeypatch.setitem(module.ARCHITECTURES, module.LANGUAGE_MODEL, module.ARCHITECTURES[module.LANGUAGE_MODEL] | toy)
    monkeypatch.setattr(module, "CHUNK", 16)
    return lambda *arguments: module.main(
        ["--seeded", "--device", "cpu", "--passages", "2", "--batch", "2", *arguments]
    )


def test_fewer_bits_cost_more(example, capsys):
    example("--tokens", "40")
    *lines, kernel = capsys.readouterr().out.splitlines()
    rows = [line[18:].split() for line in lines[-5:]]
    assert [row[3] for row in rows] == ["16.00", "16.00", "8.50", "6.75", "5.00"]
    exact, eight_bit, int8, pair, int4 = (float(row[-1]) for row in rows)
    assert exact == 0 < int8 < pair < int4
    assert eight_bit < int4
    assert all(float(speedup.removesuffix("x")) > 0 for row in rows for speedup in row[:2])
    assert "foveal_8bit ran cpu" in kernel


def test_a_text_that_is_too_short_is_refused(example, tmp_path):
    (tmp_path / "text").write_text("Too short")
    with pytest.raises(SystemExit, match="2 passages of 2048 tokens do not fit in 9"):
        example("--text", str(tmp_path / "text"))
