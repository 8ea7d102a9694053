"""The shapes that are timed, their peers and their floors. Each suite takes a device and gives tables."""

from collections.abc import Callable
from dataclasses import replace

import torch

from bench.case import Case
from bench.flex import Flex
from bench.model_shapes import cases as real_cases
from bench.model_shapes import packed_cases
from bench.peers import Contender, RoundShape, Sdpa, Variant, default_backward, plain_read
from bench.problem import Problem
from bench.table import Table

_BOTH = False, True
_GENERAL_FAMILY = {"FOVEAL_CUDA_FAMILY": "general"}
_VIT_SHAPES = (256, 197, 12, 64), (32, 577, 16, 64), (32, 729, 16, 72), (8, 4096, 16, 80)


def _shape(device: str, length: int, dim: int, causal: bool = False) -> Case:
    """Enough work to fill the device: on a GPU, 16,384 tokens of 2,048 values each."""
    tokens, width = (16384, 2048) if device == "cuda" else (4096 * max(1, torch.get_num_threads() // 4), 512)
    return Case(max(1, round(tokens / length)), length, width // dim, dim, causal, device=device)


def _gpu_grid() -> list[Case]:
    lengths = 1024, 4096, 16384
    return [_shape("cuda", length, dim, causal) for dim in (64, 128, 256) for causal in _BOTH for length in lengths]


def hopper(device: str) -> list[Table]:
    return [Table("hopper", _gpu_grid(), Sdpa("cudnn"), mean_floor=1.15, lowest_floor=1.0)]


def general(device: str) -> list[Table]:
    return [Table("general", _gpu_grid(), Sdpa("flash"), 1.08, 0.9, environment=_GENERAL_FAMILY)]


def wide(device: str) -> list[Table]:
    cases = [_shape("cuda", length, 512, causal) for causal in _BOTH for length in (1024, 4096, 16384)]
    return [Table("dim 512", [*cases, replace(cases[4], page=16)], Sdpa())]


def vit(device: str) -> list[Table]:
    return [Table("vit", [Case(*shape) for shape in _VIT_SHAPES], Sdpa(), mean_floor=1.25)]


def float32(device: str) -> list[Table]:
    cases = [Case(*shape, dtype=torch.float32) for shape in _VIT_SHAPES]
    return [
        Table("float32", cases, Sdpa(), mean_floor=1.3),
        Table('float32 with precision="half"', [replace(x, precision="half") for x in cases], Sdpa(), mean_floor=4),
    ]


def cpu(device: str) -> list[Table]:
    lengths = 197, 512, 1024, 4096
    cases = [_shape("cpu", length, dim, causal) for dim in (64, 128) for causal in _BOTH for length in lengths]
    return [
        Table(f"cpu {name}", [replace(case, dtype=dtype) for case in cases], Sdpa(), mean_floor=1.3)
        for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16))
    ]


def cpu_8bit(device: str) -> list[Table]:
    def cases(*lengths: int) -> list[Case]:
        shapes = [_shape("cpu", length, dim, causal) for dim in (64, 128) for causal in _BOTH for length in lengths]
        return [replace(shape, precision="8bit") for shape in shapes]

    default, long = Variant("default", precision="full"), cases(2048, 8192)
    usual = long[4]
    others = [replace(usual, window=(width, 0)) for width in (256, 1024)]
    others += [replace(usual, queries=count) for count in (1, 128, 512)]
    others += [
        replace(usual, dim=32),
        replace(usual, dim=256),
        replace(usual, kv_heads=1),
        replace(usual, mask="blocks"),
    ]
    others += [replace(usual, causal=True, page=16)]
    in_float32 = [replace(case, dtype=torch.float32) for case in cases(197, 512, 2048)]
    return [
        Table('cpu bfloat16 with precision="8bit"', long, default, lowest_floor=1.3),
        Table('cpu precision="8bit" on other shapes', cases(197, 512, 1024) + others, default, lowest_floor=0.98),
        Table('cpu float32 with precision="8bit"', in_float32, default, lowest_floor=0.98),
    ]


def gpu_8bit(device: str) -> list[Table]:
    def cases(length: int, *dims: int) -> list[Case]:
        return [replace(_shape("cuda", length, dim, causal), precision="8bit") for dim in dims for causal in _BOTH]

    cudnn, default = Sdpa("cudnn"), Variant("default", precision="full")
    plain, causal = cases(4096, 128)
    others = [case for length in (1024, 1700, 3000) for case in cases(length, 64, 128, 256)] + cases(4096, 72, 96, 160)
    others += [replace(case, kv_heads=4) for case in cases(1024, 128) + cases(2048, 128)]
    others += [replace(plain, queries=count, batch=8) for count in (128, 1024, 1500)]
    others += [replace(plain, batch=1, heads=heads) for heads in (2, 5)] + [replace(plain, key_ranges=True)]
    others += [replace(cases(16384, 128)[1], window=(width, 0)) for width in (1024, 2048)]
    others += [replace(causal, batch=1, length=16384, packed=(500, 7000, 884, 8000))]
    others += [replace(causal, batch=1, length=8192, queries=2048, heads=32, kv_heads=8, page=16)]
    general = cases(4096, 64, 128, 256) + cases(16384, 64, 128, 256)
    return [
        Table("8 bits at 16k", cases(16384, 64, 128), cudnn, lowest_floor=1.9),
        Table("8 bits at 16k, dim 256", cases(16384, 256), cudnn, lowest_floor=1.6),
        Table("8 bits at 4k", [plain], cudnn, lowest_floor=1.6),
        Table("8 bits at 4k, causal", [causal], cudnn, lowest_floor=1.45),
        Table("8 bits on other shapes", others, default, lowest_floor=0.98),
        Table("8 bits in the general family", general, default, lowest_floor=1.3, environment=_GENERAL_FAMILY),
    ]


def _onnx_runtime(problem: Problem) -> Contender:
    try:
        from bench.onnx_runtime import fastest
    except ModuleNotFoundError as error:
        raise RuntimeError(f"{error.name} is missing; install the bench extra") from None
    return fastest(problem)


def onnx(device: str) -> list[Table]:
    return [Table("cpu float32 against ONNX Runtime", cpu(device)[0].cases, _onnx_runtime)]


def ragged(device: str) -> list[Table]:
    dims = (64, 128, 256) if device == "cuda" else (64, 128)
    cases = [_shape(device, 4099, dim, causal) for dim in dims for causal in _BOTH]
    if device == "cuda":
        cases += [_shape(device, length, 128, causal) for length in (4001, 16001) for causal in _BOTH]
    plain = [_shape(device, 4096, dim, causal) for dim in (64, 128) for causal in _BOTH]
    cases += [replace(case, kv_heads=case.heads // 4) for case in plain]
    return [Table("ragged lengths and GQA against the round shape", cases, RoundShape(), lowest_floor=0.9)]


def between(device: str) -> list[Table]:
    """Whether the gains on the usual grids hold off them."""
    if device == "cuda":
        lengths, dims, dtype, peer = (1500, 2900, 9000), [64, 128, 256], torch.bfloat16, Sdpa("cudnn")
    else:
        lengths, dims, dtype, peer = (350, 750, 2500), [64, 128], torch.float32, Sdpa()
    shapes = [_shape(device, length, dim, causal) for dim in dims for causal in _BOTH for length in lengths]
    cases = [replace(shape, dtype=dtype) for shape in shapes]
    grouped = [replace(case, kv_heads=case.heads // 4) for case in cases if case.length == lengths[1]]
    forward = [Table("lengths in between", cases, peer), Table("GQA", grouped, peer)]
    return forward + [_backward(table) for table in forward]


def peaked(device: str) -> list[Table]:
    length, peer = (4096, Sdpa("cudnn")) if device == "cuda" else (1024, Sdpa())
    dtypes = torch.bfloat16, torch.float16 if device == "cuda" else torch.float32
    cases = [
        replace(_shape(device, length, dim), dtype=dtype, spread=spread)
        for dim in (64, 128)
        for dtype in dtypes
        for spread in (1, 4, 16)
    ]
    return [Table("peaked scores", cases, peer)]


def options(device: str) -> list[Table]:
    length = 4096 if device == "cuda" else 1024
    full = _shape(device, length, 128)
    causal = replace(full, causal=True)
    sequences = (length // 8, length - length // 8, length // 4 - 24, length - length // 4 + 24) * (full.batch // 2)
    cases = [
        replace(causal, softcap=30.0),
        replace(causal, window=(length // 4 - 1, 0)),
        replace(causal, alibi=True),
        replace(causal, sinks=True),
        replace(full, mask="bool"),
        replace(full, mask="additive"),
        replace(full, mask="keys"),
        replace(full, key_ranges=True),
        replace(causal, batch=1, length=sum(sequences), packed=sequences),
        replace(full, dim=72),
        replace(full, dim=80),
    ]
    blocks = [replace(full, mask="blocks")]
    return [
        Table("options", cases, Sdpa()),
        Table("a mask that hides most tiles", blocks, Sdpa(), mean_floor=2 if device == "cuda" else None),
    ]


def flex(device: str) -> list[Table]:
    causal, documents = _shape("cuda", 8192, 128, causal=True), (5000, 300, 1900, 77, 4096, 2500, 811, 1700)
    cases = [
        replace(causal, window=(1023, 0)),
        replace(causal, softcap=30.0),
        replace(causal, alibi=True),
        replace(causal, batch=1, length=sum(documents), packed=documents),
    ]
    forward = Table("options against FlexAttention", cases, Flex(), mean_floor=1.5)
    return [forward, _backward(forward, mean_floor=1.5)]


def decode(device: str) -> list[Table]:
    sizes = [(1, 128), (1, 4096), (1, 32768), (8, 1024)]
    if device == "cuda":
        sizes += [(64, 1024), (32, 8192)]
    cases = [Case(batch, length, 32, 128, device=device, queries=1, kv_heads=8) for batch, length in sizes]
    return [Table("decode", cases, Sdpa())]


def _paged(device: str, batch: int, length: int, queries: int = 1) -> Case:
    return Case(batch, length, 32, 128, causal=queries > 1, device=device, queries=queries, kv_heads=8, page=16)


def _evened(problem: Problem) -> Contender | None:
    """SDPA would have to read an uneven batch's padding, so it gets as many keys in equal lengths."""
    case = problem.case
    even = Problem(replace(case, uneven=False, page=None, length=sum(case.key_counts) // case.batch))
    contender = Sdpa()(even)
    return contender and replace(contender, results=None)


def paged(device: str) -> list[Table]:
    if device == "cuda":
        cases = [_paged(device, *size) for size in ((1, 32768), (8, 8192), (64, 4096), (256, 1024))]
        tables = [Table("paged decode", cases, Sdpa("cudnn"), lowest_floor=0.95)]
        one, prompts = cases[2], [_paged(device, *size, 4096) for size in ((1, 4096), (4, 4096), (1, 16384))]
    else:
        # The caches are far larger than a processor's own.
        cases = [_paged(device, *size) for size in ((1, 65536), (8, 8192), (64, 1024))]
        both = cases + [replace(case, dtype=torch.float32) for case in cases]
        tables = [
            Table("paged decode", both, Sdpa(), lowest_floor=1.5),
            Table("paged decode against reading the cache", both, plain_read, lowest_floor=0.5),
        ]
        one, prompts = cases[1], [_paged(device, 1, 1024, 1024), _paged(device, 1, 4096, 512)]

    def against_ours(title: str, cases: list[Case], peer: Variant, gpu_floor: float) -> Table:
        return Table(title, cases, peer, lowest_floor=gpu_floor if device == "cuda" else None)

    uneven = replace(_paged(device, 64, 32768 if device == "cuda" else 4096), uneven=True)
    return [
        *tables,
        Table("uneven paged decode", [uneven], _evened),
        against_ours("fp8 decode", [replace(one, fp8=True)], Variant("bfloat16", fp8=False), 1.6),
        against_ours("split decode", [replace(one, split=True)], Variant("flash", split=False), 0.8),
        against_ours("paged prefill", prompts, Variant("dense", page=None), 0.85),
    ]


def overhead(device: str) -> list[Table]:
    cases = [Case(1, 16, 2, 64, device=device, queries=1), Case(1, 16, 2, 64, causal=True, device=device)]
    cases += [replace(case, drop_in=True) for case in cases]
    floor = 1.0 if device == "cuda" else None
    return [Table("overhead of a call", cases, Sdpa("flash"), lowest_floor=floor, as_time=True)]


def _backward(table: Table, mean_floor: float | None = None, lowest_floor: float | None = None) -> Table:
    cases = [replace(case, backward=True) for case in table.cases]
    return replace(
        table, title=f"{table.title} backward", cases=cases, mean_floor=mean_floor, lowest_floor=lowest_floor
    )


def hopper_backward(device: str) -> list[Table]:
    return [_backward(table, mean_floor=1.1, lowest_floor=0.9) for table in hopper(device)]


def deterministic(device: str) -> list[Table]:
    cases = [replace(case, backward=True, deterministic=True) for case in _gpu_grid()]
    return [Table("deterministic against the default backward", cases, default_backward, mean_floor=0.7)]


def general_backward(device: str) -> list[Table]:
    return [_backward(table, 1.0, 0.9) for table in general(device)]


def cpu_backward(device: str) -> list[Table]:
    return [_backward(table, mean_floor=1.2) for table in cpu(device)]


def model_shapes(device: str) -> list[Table]:
    mean, lowest = (1.6, 1.0) if device == "cuda" else (None, 1.1)
    forward = Table("real models' shapes", real_cases(device), Sdpa(), mean, lowest)
    packed = Table("short packed sequences", packed_cases(device), Sdpa(), lowest_floor=lowest)
    return [forward, _backward(forward, mean, lowest), packed, _backward(packed, lowest_floor=lowest)]


def regression(device: str) -> list[Table]:
    """A shape or two for each main kernel, few enough for `bench.builds` to time in about a minute."""
    if device == "cuda":
        dense = [_shape(device, 4096, dim, causal) for dim, causal in ((64, False), (128, True), (256, True))]
        steps = [_paged(device, 64, 4096), _paged(device, 1, 32768)]
        prompt = _paged(device, 1, 4096, 4096)
    else:
        shapes = _shape(device, 1024, 64), _shape(device, 1024, 128, causal=True)
        dense = [replace(shape, dtype=dtype) for dtype in (torch.float32, torch.bfloat16) for shape in shapes]
        steps = [_paged(device, 8, 2048)]
        prompt = _paged(device, 1, 1024, 256)
    backward = [replace(case, backward=True) for case in dense]
    tiny = Case(1, 16, 2, 64, causal=True, device=device)
    calls = [tiny, replace(tiny, drop_in=True), replace(tiny, backward=True), _paged(device, 1, 16)]
    tables = [
        Table("forward and backward", dense + backward, None),
        Table("paged", [*steps, replace(steps[0], fp8=True), prompt], None),
        Table("host time", calls, None, as_time=True),
    ]
    if device == "cuda":
        tables.append(Table("general family", [dense[1], backward[1]], None, environment=_GENERAL_FAMILY))
    return tables


_FORWARD = hopper, general, wide, vit, float32, cpu, onnx, ragged, peaked, options, flex, decode, paged, overhead
_BACKWARD = hopper_backward, deterministic, general_backward, cpu_backward, between, model_shapes
SUITES: dict[str, Callable[[str], list[Table]]] = {
    suite.__name__.replace("_", "-"): suite for suite in (*_FORWARD, cpu_8bit, gpu_8bit, *_BACKWARD)
}
