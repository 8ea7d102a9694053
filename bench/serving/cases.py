"""The batches, and what each is held against."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bench import record
from bench.serving.batch import MLA_DIM, Work


@dataclass(frozen=True)
class Case:
    label: str
    work: Work
    floor: float | None = None
    record: tuple[str, float] | None = None  # the fastest peer on an H100, and its seconds
    instead: tuple[str, Work] | None = None  # a batch of foveal's own that takes the place of a peer
    against_unshared: bool = False  # whether the peer is the same call without share_prefixes
    against_reading: bool = False  # whether the peer is a sum over as many bytes


def _uneven(sequences: int, mean: int) -> list[int]:
    """From a few keys to several times the mean."""
    draw = random.Random(sequences)
    lengths = [draw.expovariate(1) for _ in range(sequences)]
    return [16 + round(length / sum(lengths) * sequences * (mean - 16)) for length in lengths]


def _sharing(own: Sequence[int], groups: Sequence[tuple[Sequence[int], int]]) -> Work:
    prefixes = [max((keys for rows, keys in groups if row in rows), default=0) for row in range(len(own))]
    return Work([a + b for a, b in zip(prefixes, own, strict=True)], groups=groups, share_prefixes=True)


def _against_unshared(label: str, work: Work, floor: float | None = None) -> Case:
    return Case(label, work, floor, against_unshared=True)


def _in_integers(label: str, work: Work, floors: tuple[float | None, float | None] = (None, None)) -> Iterator[Case]:
    """Against a bfloat16 cache. The floors are those of int8 and of int4."""
    yield Case(f"{label} int8", replace(work, integers=("int8", "int8")), floors[0], instead=("bfloat16", work))
    yield Case(f"{label} int4", replace(work, integers=("int4", "int4")), floors[1], instead=("bfloat16", work))


_mla = partial(Work, kv_heads=1, dim=MLA_DIM, page=64)
_DECODE, _CHUNK = Work([4096] * 64), Work([6144], 2048)
_SHARED = _sharing([256] * 64, [(range(64), 8192)])
_GROUPS = _sharing(_uneven(64, 256), [(range(0, 64, 2), 8192), (range(1, 40, 2), 3008), (range(41, 56, 2), 12000)])
# A system prompt for all, and a longer one for each eight.
_NESTED = _sharing(_uneven(64, 256), [(range(64), 2048), *((range(row, row + 8), 6144) for row in range(0, 64, 8))])

# Each has its label, its work, its floor, and how the first row of h100-peers.json that records it begins.
_RECORDED = [
    *((f"decode {b}x{n}", Work([n] * b), 0.98, f"decode, {b}x{n}") for b, n in ((1, 1024), (8, 8192), (64, 4096))),
    ("decode 64x4096 64/4", replace(_DECODE, heads=64, kv_heads=4), 0.98, "decode, 64x4096, 64/4 heads"),
    ("decode 64x4096 fp8", replace(_DECODE, fp8=True), 0.98, "decode, 64x4096, fp8 cache"),
    *(
        (f"wide 64x4096 16/2 of {n}", Work([4096] * 64, 1, 16, 2, n), 0.98, f"decode, 64x4096, 16/2 heads of {n}")
        for n in (256, 512)
    ),
    *(
        (f"speculative 32x8192 64/8 q{n}", Work([8192] * 32, n, 64), 0.98, f"{n} queries each, 32x8192, 64/8 heads")
        for n in (4, 8)
    ),
    *(
        (f"mla 64x4096 {heads} heads q{n}", _mla([4096] * 64, n, heads), 0.95, f"MLA, 64x4096, {heads} heads, {n} quer")
        for heads in (16, 128)
        for n in (1, 2)
    ),
    ("shared 64x(8192+256)", _SHARED, 1.3, "64 sequences of 8,192 shared keys"),
    ("prefill 2048 on 6144", _CHUNK, 1.0, "prefill, 2,048 queries on 6,144 keys"),
    ("prefill 2048 on 6144 page 1", replace(_CHUNK, page=1), 1.0, "the same, in pages of 1"),
    ("prefill 2048 on 6144 fp8", replace(_CHUNK, fp8=True), 2.2, "the same in pages of 16, fp8 cache"),
    ("mixed 2048 on 6144 + 60x4096", Work([6144] + [4096] * 60, [2048] + [1] * 60), 1.2, "that prefill from"),
]


def _record(name: str) -> tuple[str, float]:
    tables = json.loads((record.folder() / "h100-peers.json").read_text())["tables"]
    row = next(row for table in tables for row in table["rows"] if row["work"].startswith(name))
    return row["peer"], row["peer_us"][0] / 1e6


def _on_gpu() -> Iterator[Case]:
    yield from (Case(label, work, floor, _record(name)) for label, work, floor, name in _RECORDED)
    yield _against_unshared("nothing shared 8x1024", Work([1024] * 8, share_prefixes=True))
    yield _against_unshared("nothing shared 64x4096", replace(_DECODE, share_prefixes=True))
    yield _against_unshared("nothing shared 64x1024 q2", Work([1024] * 64, 2, share_prefixes=True))
    yield _against_unshared("shared uneven groups", _GROUPS)
    yield _against_unshared("shared uneven nested", _NESTED)
    yield _against_unshared("shared uneven groups q4", replace(_GROUPS, queries=4))
    yield _against_unshared("shared uneven groups fp8", replace(_GROUPS, fp8=True))
    yield _against_unshared("shared uneven groups 28/4 page 32", replace(_GROUPS, heads=28, kv_heads=4, page=32))
    yield from _in_integers("decode 64x4096", _DECODE, (1.7, 2.6))
    yield from _in_integers("decode 8x32768", Work([32768] * 8), (1.7, 2.6))
    yield from _in_integers("decode 64x4096 of 64", replace(_DECODE, dim=64))
    yield from _in_integers("speculative 32x8192 64/8 q4", Work([8192] * 32, 4, 64))
    yield from _in_integers("prefill 2048 on 6144", _CHUNK)
    yield Case("decode uneven 64x4096", Work(_uneven(64, 4096)))
    yield Case("decode uneven 200x1000 28/4 page 32", Work(_uneven(200, 1000), heads=28, kv_heads=4, page=32))
    yield Case("wide uneven 64x4096 16/2 of 256", Work(_uneven(64, 4096), heads=16, kv_heads=2, dim=256))
    yield Case("speculative uneven 32x8192 64/8", Work(_uneven(32, 8192), [1 + row % 8 for row in range(32)], 64))
    yield Case("mla uneven 64x4096 32 heads page 16", _mla(_uneven(64, 4096), heads=32, page=16))
    yield Case("mla uneven 64x4096 128 heads fp8", _mla(_uneven(64, 4096), heads=128, fp8=True))
    yield Case("prefill uneven page 3", Work([5000, 900, 3000], [1200, 900, 333], page=3))
    yield Case("mixed uneven", Work([*_uneven(100, 2500), 5000, 700], [*[1] * 100, 1300, 700]))


def _on_cpu() -> Iterator[Case]:
    """But for the shared ones, the caches are far larger than a processor's own."""
    decode = Work([8192] * 8)
    yield Case("decode 8x8192", decode, 0.7, against_reading=True)
    yield Case("decode uneven 64x1024", Work(_uneven(64, 1024)), 0.7, against_reading=True)
    yield Case("decode 8x8192 fp8", replace(decode, fp8=True), 1.3, instead=("bfloat16", decode))
    yield from _in_integers("decode 8x8192", decode, (1.4, 1.7))
    yield Case("mla 32x4096 16 heads", _mla([4096] * 32, heads=16), against_reading=True)
    yield _against_unshared("shared 64x(8192+256)", _SHARED, 2.5)
    yield _against_unshared("shared uneven groups", _GROUPS)
    yield _against_unshared("nothing shared 8x8192", replace(decode, share_prefixes=True))


def cases(device: str) -> list[Case]:
    return list(_on_gpu() if device == "cuda" else _on_cpu())
