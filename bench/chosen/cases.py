"""The calls with chosen keys, and what each is held against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from bench.chosen.problem import Work
from bench.serving.batch import MLA_DIM


@dataclass(frozen=True)
class Case:
    """Against "forward" it is the backward pass that is timed."""

    label: str
    work: Work
    against: Literal["record", "dense", "read", "forward", "fewer keys"]
    floor: float | None = None
    record: tuple[str, float] | None = None  # the fastest peer on an H100, and its seconds


# By the share of their keys that neighbouring queries have in common
_NOISES = {"89%": 0.1, "69%": 0.3, "7%": 100}
_VLLM = "vLLM's Triton kernel", 2322e-6  # its best time of the three
_FLASH_MLA = {16: ("FlashMLA", 1456e-6), 128: ("FlashMLA", 3723e-6)}


def _qwen4(queries: int, shared: str) -> Work:
    return Work(queries, 16, 2, 256, _NOISES[shared], block=4)


def _mla(queries: int, shared: str, heads: int = 16) -> Work:
    return Work(queries, heads, 1, MLA_DIM, _NOISES[shared])


def _on_any_device(queries: int, sequences: int, decode: float | None, backward: float | None) -> Iterator[Case]:
    yield Case(f"decode mla 16 heads {sequences}x32k", replace(_mla(sequences, "7%"), page=64), "read", decode)
    for name, work in ("qwen4 69%", _qwen4(queries, "69%")), ("mla 16 heads 69%", _mla(queries, "69%")):
        yield Case(f"backward {name}", work, "forward", backward)
        yield Case(f"320k keys {name}", replace(work, spread=10), "fewer keys", 0.8)


def _on_gpu() -> Iterator[Case]:
    for shared, floor in zip(_NOISES, (2.5, 2, 0.9), strict=True):
        yield Case(f"qwen4 {shared}", _qwen4(4096, shared), "record", floor, _VLLM)
    for heads, floor in (16, 1.3), (128, 0.9):
        yield Case(f"mla {heads} heads 69%", _mla(4096, "69%", heads), "record", floor, _FLASH_MLA[heads])
    yield from _on_any_device(4096, 64, 0.7, 0.25)


def _on_cpu() -> Iterator[Case]:
    for shared in _NOISES:
        yield Case(f"qwen4 {shared}", _qwen4(512, shared), "dense", 5)
    for shared in "69%", "7%":
        yield Case(f"mla 16 heads {shared}", _mla(256, shared), "dense", 5)
    yield Case("mla 128 heads 69%", _mla(32, "69%", 128), "dense", 5)
    yield Case("16/16 heads of 128 89%", Work(512, 16, 16, 128, _NOISES["89%"]), "dense")
    yield from _on_any_device(512, 8, None, None)


def cases(device: str) -> list[Case]:
    return list(_on_gpu() if device == "cuda" else _on_cpu())
