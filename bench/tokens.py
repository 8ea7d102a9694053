"""The cache writes, block copies and rotary operations, which memory bounds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import foveal
from bench import check, timing
from bench.outcome import Figure, Outcome, against_floor, say
from bench.paged_cache import to_split
from foveal._api.types import CacheFormat

_HEADS, _KV_HEADS, _DIM, _PAGE, _LAYERS = 32, 8, 128, 16, 4
_COPY_FLOOR, _FUSED_FLOOR = 0.85, 1.2  # on a GPU
_CACHE_TOLERANCES: dict[CacheFormat, float] = {"fp8": 0.15, "int8": 0.05, "int4": 0.5}

Results = Sequence[Tensor]


@dataclass(frozen=True)
class _Job:
    name: str
    call: timing.Call
    results: Callable[[], Results]  # once it has been called
    expected: Callable[[], Results]
    floor: float | None = None
    peer: tuple[str, timing.Call] | None = None  # by default, a copy of as many bytes as the results have
    tolerance: float = 0.01


def _rotated(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
    wide = x.float()
    if weight is not None:
        wide = wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight.float()
    a, b = wide.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class _Step:
    """One layer's tensors for some tokens, in bfloat16. q, k and v are views of one projection."""

    def __init__(self, device: str, tokens: int) -> None:
        generator = torch.Generator(device).manual_seed(0)
        self.normal = partial(torch.randn, generator=generator, dtype=torch.bfloat16, device=device)
        self.q, self.k, self.v = self.normal(tokens, _HEADS + 2 * _KV_HEADS, _DIM).split(
            [_HEADS, _KV_HEADS, _KV_HEADS], 1
        )
        self.weight = self.normal(_DIM)
        self.cos, self.sin = foveal.rope_tables(tokens, _DIM, like=self.q)
        self.positions = torch.arange(tokens, device=device)
        self.blocks = torch.randperm(2 * tokens // _PAGE, generator=generator, device=device)
        self.slots = self.blocks[self.positions // _PAGE] * _PAGE + self.positions % _PAGE

    def caches(self) -> tuple[Tensor, Tensor]:
        keys, values = (self.q.new_zeros(len(self.blocks), _PAGE, _KV_HEADS, _DIM) for _ in range(2))
        return keys, values

    def stored(self, k: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys.view(-1, _KV_HEADS, _DIM)[self.slots], values.view(-1, _KV_HEADS, _DIM)[self.slots] = k, self.v
        return keys, values

    def rotated(self, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        cos, sin = self.cos[self.positions, None], self.sin[self.positions, None]
        return _rotated(self.q, weight, cos, sin), _rotated(self.k, weight, cos, sin)

    def all_steps(self, keys: Tensor, values: Tensor) -> Tensor:
        q, k = self.rotated(self.weight)
        self.stored(k, keys, values)
        return q


def _writes(step: _Step) -> Iterator[_Job]:
    flash, split, used = step.caches(), to_split(*step.caches()), step.blocks[: len(step.blocks) // 2]
    expected = [cache[used] for cache in step.stored(step.k, *step.caches())]
    write = partial(foveal.reshape_and_cache_flash, step.k, step.v, *flash, step.slots)
    yield _Job("reshape_and_cache_flash", write, lambda: [x[used] for x in flash], lambda: expected, _COPY_FLOOR)
    write = partial(foveal.reshape_and_cache, step.k, step.v, *split, step.slots)
    yield _Job("reshape_and_cache", write, lambda: [x[used] for x in split], lambda: to_split(*expected))


def _quantised_write(step: _Step, kv_cache_dtype: CacheFormat) -> _Job:
    """It is checked by attending to each page."""
    plain, table = step.caches(), step.blocks[: len(step.blocks) // 2, None].int()
    shape = *plain[0].shape[:3], foveal.cache_row_bytes(_DIM, kv_cache_dtype)
    caches = step.q.new_zeros(shape, dtype=torch.uint8), step.q.new_zeros(shape, dtype=torch.uint8)
    write = partial(foveal.reshape_and_cache_flash, step.k, step.v)
    attend = partial(foveal.paged_attention, step.q[: len(table)])
    lengths = torch.full_like(table[:, 0], _PAGE)
    return _Job(
        f"reshape_and_cache_flash to {kv_cache_dtype}",
        partial(write, *caches, step.slots, kv_cache_dtype),
        lambda: [attend(*caches, table, lengths, kv_cache_dtype=kv_cache_dtype)],
        lambda: [attend(*step.stored(step.k, *plain), table, lengths)],
        peer=("bfloat16", partial(write, *plain, step.slots)),
        tolerance=_CACHE_TOLERANCES[kv_cache_dtype],
    )


def _copy(step: _Step, layers: int) -> _Job:
    caches = [step.normal(len(step.blocks), _PAGE, _KV_HEADS, _DIM) for _ in range(2 * layers)]
    pairs = step.blocks.view(-1, 2)
    return _Job(
        f"copy_blocks, {layers} layer{'s' * (layers > 1)}",
        partial(foveal.copy_blocks, caches[:layers], caches[layers:], pairs),
        lambda: [cache[pairs[:, 1]] for cache in caches],
        lambda: [cache[pairs[:, 0]] for cache in caches],
        _COPY_FLOOR,
    )


def _rotations(step: _Step) -> Iterator[_Job]:
    out, tables = (torch.zeros_like(step.q), torch.zeros_like(step.k)), (step.cos, step.sin)
    call = partial(foveal.rope_qk, step.q, step.k, *tables, positions=step.positions, out=out)
    yield _Job("rope_qk", call, lambda: out, partial(step.rotated, None), _COPY_FLOOR)
    weights = step.weight, step.weight
    call = partial(foveal.qk_norm_rope, step.q, step.k, *weights, *tables, positions=step.positions, out=out)
    yield _Job("qk_norm_rope", call, lambda: out, partial(step.rotated, step.weight), _COPY_FLOOR)


def _fused(step: _Step) -> _Job:
    ours, theirs, used = step.caches(), step.caches(), step.blocks[: len(step.blocks) // 2]
    inputs = step.q, step.k, step.v, step.weight, step.weight, step.cos, step.sin
    call = partial(foveal.qk_norm_rope_and_cache, *inputs, *ours, step.slots, positions=step.positions)
    peer = partial(torch.compile(step.all_steps, fullgraph=True, dynamic=False), *theirs)
    return _Job(
        f"qk_norm_rope_and_cache, {len(step.q)} tokens",
        call,
        lambda: [call(), *(x[used] for x in ours)],
        lambda: [peer(), *(x[used] for x in theirs)],
        _FUSED_FLOOR,
        ("torch.compile", peer),
    )


def _jobs(device: str, tokens: int) -> Iterator[_Job]:
    step = _Step(device, tokens)
    yield from _writes(step)
    yield from (_quantised_write(step, kv_cache_dtype) for kv_cache_dtype in _CACHE_TOLERANCES)
    yield from (_copy(step, layers) for layers in (1, _LAYERS))
    yield from _rotations(step)
    yield from (_fused(step), _fused(_Step(device, 32)))


def run(device: str, tokens: int = 16384, timer: timing.Timer | None = None) -> Outcome:
    timer = timer or (timing.burst if device == "cuda" else timing.in_turn)
    say(f"\n== cache and rotary operations on {tokens} tokens, {_HEADS} + {_KV_HEADS} heads of {_DIM}, bfloat16")
    parts, figures, failed = [], [], False
    for job in _jobs(device, tokens):
        job.call()
        results = job.results()
        error = max(check.worst_row(a.float(), b.float()) for a, b in zip(results, job.expected(), strict=True))
        source = torch.ones(sum(result.nbytes for result in results), dtype=torch.uint8, device=device)
        peer, peer_call = job.peer or ("a copy", partial(source.clone().copy_, source))
        seconds, peer_seconds = timer([job.call, peer_call])
        wrong = not error <= job.tolerance
        failed |= wrong
        ratio = against_floor("ratio", peer_seconds / seconds, job.floor if device == "cuda" else None)
        verdict = "WRONG" if wrong else ratio
        rate = "" if job.peer else f"{2 * len(source) / seconds / 1e9:.0f} GB/s"
        say(f"{job.name:38}{seconds * 1e6:10.1f} us {rate:>10}; {peer:>13}{peer_seconds * 1e6:10.1f} us  {verdict}")
        parts.append(f"{job.name}: {verdict}")
        figures.append(Figure(job.name, seconds, "s", peer, peer_seconds / seconds))
    return Outcome("\n".join(parts), failed, "cache and rotary operations", figures)
