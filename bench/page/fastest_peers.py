"""The record of the H100's fastest attention kernels, and its page.

The benchmark does not run those kernels, so this record is edited by hand when they are timed again.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import record
from bench.case import Case
from bench.page import markdown

_PERFORMANCE = "../reference/performance.md#against-the-fastest-kernels"
_TOKENS, _WIDTH = 16384, 2048
_DENSE_SHAPES = (4096, False), (4096, True), (16384, False), (16384, True)  # length and causal, in a row's order


@dataclass(frozen=True)
class Comparison:
    group: str  # Those of a group share a row of the performance page.
    work: str
    peer: str
    peer_us: list[float]


def path() -> Path:
    return record.folder() / "h100-peers.json"


def _load() -> Any:
    return json.loads(path().read_text(encoding="utf-8"))


def comparisons() -> list[Comparison]:
    return [Comparison(**row) for table in _load()["tables"] for row in table["rows"]]


def dense_rates(group: str) -> dict[Case, float]:
    """The FLOP/s of a group of dense rows, counted as the benchmark counts."""
    rates = {}
    for row in (row for row in comparisons() if row.group == group):
        dim, backward = int(row.work.split()[-1]), group == "backward"
        for (length, causal), microseconds in zip(_DENSE_SHAPES, row.peer_us, strict=True):
            flops = (10 if backward else 4) * _TOKENS * _WIDTH * ((length + 1) / 2 if causal else length)
            case = Case(_TOKENS // length, length, _WIDTH // dim, dim, causal, backward=backward)
            rates[case] = flops / microseconds * 1e6
    return rates


def _cells(row: Comparison) -> list[str]:
    return [row.work, row.peer, "; ".join(map(str, row.peer_us))]


def blocks() -> Iterator[str]:
    content = _load()
    yield "# The fastest kernels on an H100"
    yield f"{content['setup']}. [The performance page]({_PERFORMANCE}) sets foveal's times against these."
    yield "\n".join(content["method"])
    for table in content["tables"]:
        yield f"## {table['title']}"
        yield "\n".join(table["method"])
        rows = (_cells(Comparison(**row)) for row in table["rows"])
        yield markdown.table(["Work", "Peer", "µs"], rows)
