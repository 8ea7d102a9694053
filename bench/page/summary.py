"""The tables of the README and the performance page: which recorded figures each row sums up."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench import record
from bench.outcome import Figure, ratios_of
from bench.page import fastest_peers, markdown


@dataclass(frozen=True)
class Recorded:
    """Figures from a machine's record."""

    work: str
    peer: str
    machine: str
    titles: str  # a pattern for the whole titles of their tables
    only: str = ""  # a pattern to find in their shapes

    def figures(self) -> list[Figure]:
        path = record.path_of(self.machine)
        outcomes = [entry.outcome for entry in record.load(path) if re.fullmatch(self.titles, entry.outcome.title)]
        figures = [figure for outcome in outcomes for figure in outcome.figures if re.search(self.only, figure.work)]
        if not figures:
            raise LookupError(f"{path} has no figures for {self}")
        return figures

    def cells(self) -> dict[str, str]:
        figures = self.figures()
        ratios = ratios_of(figures)
        return {
            "Work": self.work,
            "foveal": markdown.amounts(figures),
            "Peer": self.peer,
            "Ratio": markdown.span(ratios),
            "Mean": markdown.digits(statistics.geometric_mean(ratios)) if len(ratios) > 1 else "",
        }


@dataclass(frozen=True)
class Fastest(Recorded):
    """Dense figures of the H100, against the recorded times of its fastest kernels. `only` is their group."""

    def figures(self) -> list[Figure]:
        rates = {case.label: rate for case, rate in fastest_peers.dense_rates(self.only).items()}
        ours = Recorded(self.work, self.peer, self.machine, self.titles).figures()
        return [replace(x, ratio=x.value / rates[key]) for x in ours if (key := x.work.removesuffix(" 8bit")) in rates]


def _fastest(work: str, group: str) -> Fastest:
    titles = "hopper backward, burst" if group == "backward" else "hopper, burst"
    return Fastest(work, "FlashAttention 3 and 4", "h100", titles, group)


_LLAMA, _FLEX, _FUNCTIONS = "a Llama .*", "options against FlexAttention", "score and mask functions"
_MODELS = "real models' shapes( backward)?, burst"
_UNMASKED = "^(?!.*(window=|short turn))"
_MASKS, _BIAS = "^(?!.*bias)", "bias"


def _serving(work: str, peer: str, only: str) -> Recorded:
    return Recorded(work, peer, "h100", "serving", only)


def _vllm(work: str, job: str) -> Recorded:
    return Recorded(work, "vLLM's default, FlashAttention 3", "h100", "vLLM .*", f"^{job}:")


def _patched(work: str, machine: str, only: str) -> Recorded:
    return Recorded(work, "torch, without `patch()`", machine, r"whole models under patch\(\)", only)


def _chosen(work: str, peer: str, only: str) -> Recorded:
    return Recorded(work, peer, "h100", "chosen keys", only)


def _eight_bits(work: str, peer: str, title: str) -> Recorded:
    return Recorded(work, peer, "h100", f"8 bits {title}, burst")


_README = [
    _vllm("H100, vLLM serving an 8B Llama: 128 requests after one long prompt", "shared"),
    _vllm("The same: prompts of 64k tokens", "long"),
    _vllm("The same: prompts of 64k tokens, with 8-bit attention", "long, 8bit"),
    _vllm("The same: 128 chats", "chat"),
    _patched("H100, a compiled step of Wan 1.3B at 32k tokens", "h100", "^Wan.*bfloat16$"),
    _patched("The same, with 8-bit attention", "h100", "^Wan.*8 bits$"),
    _patched("H100, ViT-B/16 at batch 256", "h100", "^ViT"),
    _patched("H100, MiniLM at batch 1", "h100", "^MiniLM"),
    Recorded("H100, a whole 1B Llama, training", "torch SDPA", "h100", _LLAMA, "training"),
    Recorded("H100, a whole 1B Llama, decoding", "torch SDPA", "h100", _LLAMA, "decoding"),
    _eight_bits("H100, 8-bit attention at 16k tokens", "torch SDPA with cuDNN, in bfloat16", "at 16k.*"),
    _fastest("H100, bfloat16, forward", "forward"),
    _fastest("H100, bfloat16, backward", "backward"),
    Recorded("H100, bfloat16, both passes", "torch SDPA with cuDNN", "h100", "hopper( backward)?, burst"),
    Recorded(
        "H100, real models' shapes that SDPA takes without a mask, both passes",
        "torch SDPA",
        "h100",
        _MODELS,
        _UNMASKED,
    ),
    Recorded("H100, masks as functions, both passes", "FlexAttention", "h100", f"{_FUNCTIONS}(, backward)?", _MASKS),
    _serving("H100, paged decode", "FlashInfer, FlashAttention 3", r"^(decode|wide|speculative) \d(?!.*int)"),
    _serving("H100, MLA decode", "FlashInfer, FlashAttention 3, FlashMLA", r"^mla \d"),
    _serving("H100, decode with a shared prefix", "FlashInfer's cascade", r"^shared \d"),
    _chosen("H100, 2,048 chosen keys of 32k, Qwen4's shape", "vLLM's Triton kernel", "^qwen4"),
    Recorded("General family on an H100, forward", "torch SDPA with FlashAttention 2", "h100", "general, burst"),
    Recorded("General family on an H100, backward", "The same", "h100", "general backward, burst"),
    Recorded("CPU with AVX2, float32, both passes", "torch SDPA", "zen3", "cpu float32( backward)?"),
    Recorded("CPU with AVX-512, float32, both passes", "torch SDPA", "epyc", "cpu float32( backward)?"),
    Recorded("CPU with AMX, bfloat16, both passes", "torch SDPA", "amx", "cpu bfloat16( backward)?"),
]

_VLLM = [
    _vllm("128 requests: 16,384 shared tokens and 64 of their own in, 128 out", "shared"),
    _vllm("2 requests: 65,536 tokens in, 64 out", "long"),
    _vllm('The same, with `precision="8bit"`', "long, 8bit"),
    _vllm("128 requests: 1,024 tokens in, 128 out", "chat"),
]

_FASTEST = [
    _fastest("Forward, heads of 64 to 256", "forward"),
    _fastest("Backward", "backward"),
    Fastest(
        'With `precision="8bit"`, against inputs already in fp8',
        "FlashAttention 3",
        "h100",
        "8 bits at .*",
        "forward in fp8",
    ),
    _serving("Paged decode", "FlashInfer, FlashAttention 3", r"^(decode|wide) \d(?!.*int)"),
    _serving("Speculative decode, 4 or 8 queries", "FlashAttention 3", r"^speculative \d(?!.*int)"),
    _serving("MLA decode, 16 heads", "FlashInfer", r"^mla \d.* 16 heads"),
    _serving("MLA decode, 128 heads", "FlashAttention 3, FlashMLA", r"^mla \d.* 128 heads"),
    _serving("Decode with a shared prefix", "FlashInfer's cascade", r"^shared \d"),
    _serving("Paged prefill, alone or among decodes", "FlashAttention 3", r"^(prefill \d+ on \d+$|mixed \d)"),
    _serving("Paged prefill from pages of 1", "FlashAttention 3", "^prefill.* page 1$"),
    _serving("Paged prefill from an fp8 cache", "FlashInfer", "^prefill.* fp8"),
    Recorded("Block-sparse, from a `BlockMask`", "FlashInfer, FlashAttention 4", "h100", "block-sparse .* fastest .*"),
    _chosen("Chosen keys, Qwen4's shape", "vLLM's Triton kernel", "^qwen4"),
    _chosen("Chosen keys, MLA", "FlashMLA", "^mla"),
]

_H100 = [
    Recorded("Forward", "SDPA, cuDNN", "h100", "hopper, burst"),
    Recorded("Backward", "SDPA, cuDNN", "h100", "hopper backward, burst"),
    Recorded("The shapes of real models, forward", "SDPA", "h100", "real models' shapes, burst"),
    Recorded("The same, backward", "SDPA", "h100", "real models' shapes backward, burst"),
    Recorded("Both, except those that SDPA takes as a mask", "SDPA", "h100", _MODELS, _UNMASKED),
    Recorded("Short packed sequences, both passes", "torch's flash kernel", "h100", "short packed sequences.*"),
    Recorded("Heads of 512, forward", "SDPA", "h100", "dim 512, burst"),
    Recorded("ViT shapes", "SDPA", "h100", "vit, burst"),
    Recorded("ViT shapes in float32", "SDPA", "h100", "float32, burst"),
    Recorded('The same with `precision="half"`', "SDPA in float32", "h100", "float32 with .*, burst"),
    Recorded("A window, softcap, ALiBi or documents, forward", "FlexAttention", "h100", f"{_FLEX}, burst"),
    Recorded("The same, backward", "FlexAttention", "h100", f"{_FLEX} backward, burst"),
    Recorded("Seven masks as functions, forward", "FlexAttention", "h100", _FUNCTIONS, _MASKS),
    Recorded("The same, backward", "FlexAttention", "h100", f"{_FUNCTIONS}, backward", _MASKS),
    Recorded("A learned relative bias, forward", "FlexAttention", "h100", _FUNCTIONS, _BIAS),
    Recorded("Documents at 128k tokens, from the function", "FlexAttention", "h100", "a document mask, .*"),
    Recorded("The host's time for a call with functions", "FlexAttention", "h100", "the host's time .* functions"),
    Recorded("Paged decode", "SDPA, cuDNN, unpaged", "h100", "paged decode, burst"),
    Recorded("The host's time for a call", "SDPA, flash", "h100", "overhead of a call, host time"),
    Recorded("A 1B Llama, training on 8,192 tokens", "SDPA", "h100", _LLAMA, "training"),
    Recorded("The same, decoding 16 sequences of 8,192", "SDPA", "h100", _LLAMA, "decoding"),
]

_INTEGERS = [
    _serving(f"{work} from {name}", "foveal, bfloat16 cache", f"^{label}.* {name}$")
    for work, label in (
        ("Decode, heads of 64 and 128,", "decode"),
        ("Speculative decode", "speculative"),
        ("Prefill", "prefill"),
    )
    for name in ("int8", "int4")
]

_CHOSEN = [
    _chosen("Decode of 64 sequences, MLA with 16 heads", "Only reading the chosen keys", "^decode"),
    _chosen("Backward, Qwen4's shape", "foveal's forward", "^backward qwen4"),
    _chosen("Backward, MLA with 16 heads", "foveal's forward", "^backward mla"),
    _chosen("The same choices among 320k keys", "foveal, among 32k", "^320k"),
]

_EIGHT_BITS = [
    _eight_bits("16k tokens, heads of 64 and 128", "SDPA, cuDNN", "at 16k"),
    _eight_bits("The same, heads of 256", "SDPA, cuDNN", "at 16k, dim 256"),
    _eight_bits("4k tokens, heads of 128", "SDPA, cuDNN", "at 4k(, causal)?"),
    _eight_bits("Other shapes, where the plan may keep 16 bits", "foveal, default", "on other shapes"),
    _eight_bits("The general family, 4k and 16k tokens", "the same in bfloat16", "in the general family"),
]

_PATCHED = [
    _patched("H100, Wan 1.3B, a compiled step at 32,760 tokens", "h100", "^Wan.*bfloat16$"),
    _patched('The same, with `precision="8bit"`', "h100", "^Wan.*8 bits$"),
    _patched("H100, ViT-B/16, batch 256", "h100", "^ViT"),
    _patched("H100, MiniLM, one sentence of 32 tokens", "h100", "^MiniLM.* bfloat16"),
    _patched("The same in float32", "h100", "^MiniLM.* float32"),
    _patched("Xeon with AMX on 16 threads, ViT-B/16, batch 256", "h100-host", "^ViT"),
    _patched("That Xeon, MiniLM, one sentence of 32 tokens", "h100-host", "^MiniLM.* bfloat16"),
    _patched("The same in float32", "h100-host", "^MiniLM.* float32"),
]

_OPERATIONS, _IN_PLACE_OF_SDPA = "^(attention|flash_attn|NumPy)", "^(the SDPA drop-in|patch)"
_INFERENCE, _TRAINING = "(?!.*training)", ".*training"


def _interfaces(name: str, machine: str) -> list[Recorded]:
    rows = [
        (f"{name}, a large call, alone or with its backward", "large", ""),
        ("A small call through the SDPA drop-in or `patch()`", "small", _IN_PLACE_OF_SDPA + _INFERENCE),
        ("The same with its backward", "small", _IN_PLACE_OF_SDPA + _TRAINING),
        ("A small call through the operations or `flash_attn_func`", "small", _OPERATIONS + _INFERENCE),
        ("The same with its backward", "small", _OPERATIONS + _TRAINING),
    ]
    return [Recorded(work, "SDPA", machine, f"a {size} call through each interface", only) for work, size, only in rows]


_INTERFACES = [*_interfaces("H100", "h100"), *_interfaces("EPYC", "epyc")]

_PEAKED = [
    Recorded(f"{name}, standard deviation 16", "SDPA, cuDNN", "h100", "peaked scores, burst", f"^{dtype} .*spread=16")
    for name, dtype in (("bfloat16", "bf16"), ("float16", "f16"))
]

_GENERAL = [
    Recorded("Forward", "SDPA, flash", "h100", "general, burst"),
    Recorded("Backward", "SDPA, flash", "h100", "general backward, burst"),
]

_EPYC = [
    Recorded("float32, forward", "SDPA", "epyc", "cpu float32"),
    Recorded("float32, forward", "ONNX Runtime", "epyc", "cpu float32 against ONNX Runtime"),
    Recorded("float32, backward", "SDPA", "epyc", "cpu float32 backward"),
    Recorded("bfloat16, forward", "SDPA", "epyc", "cpu bfloat16"),
    Recorded("bfloat16, backward", "SDPA", "epyc", "cpu bfloat16 backward"),
    Recorded("The shapes of real models, forward", "SDPA", "epyc", "real models' shapes"),
    Recorded("The same, backward", "SDPA", "epyc", "real models' shapes backward"),
    Recorded('bfloat16 with `precision="8bit"`, 2k and 8k', "foveal, default", "epyc", 'cpu bfloat16 with .*8bit"'),
    Recorded("2,048 chosen keys of 32,768, forward", "foveal, dense", "epyc", "chosen keys", r"^(qwen4|mla|16/16)"),
    Recorded("Eight patterns as functions, float32, forward", "FlexAttention", "epyc", _FUNCTIONS),
    Recorded("The same, backward, for each visible score", "foveal, dense", "epyc", f"{_FUNCTIONS}, backward"),
    Recorded("Paged decode", "SDPA, unpaged", "epyc", "paged decode"),
    Recorded("Paged decode", "Only reading the cache", "epyc", "paged decode against reading the cache"),
    Recorded("Paged decode from an fp8 cache", "foveal, bfloat16 cache", "epyc", "fp8 decode"),
    Recorded("Paged decode from an int8 or int4 cache", "foveal, bfloat16 cache", "epyc", "serving", "int[48]$"),
    Recorded("Decode with shared prefixes", "foveal, unshared", "epyc", "serving", "^shared"),
    Recorded("Paged decode from the split layout", "foveal, flash layout", "epyc", "split decode"),
    Recorded("A 135M Llama, training on 1,024 tokens", "SDPA", "epyc", _LLAMA, "training"),
    Recorded("The same, decoding after 4,096", "SDPA", "epyc", _LLAMA, "decoding"),
]

_OTHER_CPUS = [
    Recorded("Zen 3 with AVX2, float32, forward", "SDPA", "zen3", "cpu float32"),
    Recorded("The same, backward", "SDPA", "zen3", "cpu float32 backward"),
    Recorded("Xeon with AMX, float32, forward", "SDPA", "amx", "cpu float32"),
    Recorded("The same, backward", "SDPA", "amx", "cpu float32 backward"),
    Recorded("Xeon with AMX, bfloat16, forward", "SDPA", "amx", "cpu bfloat16"),
    Recorded("The same, backward", "SDPA", "amx", "cpu bfloat16 backward"),
    Recorded("That Xeon, the shapes of real models, forward", "SDPA", "amx", "real models' shapes"),
    Recorded("The same, backward", "SDPA", "amx", "real models' shapes backward"),
    Recorded('That Xeon, `precision="8bit"`, 2k and 8k', "foveal, default", "amx", 'cpu bfloat16 with .*8bit"'),
    Recorded("Xeon with AMX on 16 threads, bfloat16, forward", "SDPA", "h100-host", "cpu bfloat16"),
]

_BRIEF, _FULL = ("Work", "Peer", "Ratio"), ("Work", "foveal", "Peer", "Ratio", "Mean")

# By the name in a page's mark: the columns and the rows.
TABLES: dict[str, tuple[Sequence[str], Sequence[Recorded]]] = {
    "readme": (_BRIEF, _README),
    "vllm": (("Work", "foveal", "Peer", "Ratio"), _VLLM),
    "fastest": ((*_BRIEF, "Mean"), _FASTEST),
    "integers": (_BRIEF, _INTEGERS),
    "chosen": (_BRIEF, _CHOSEN),
    "8bit": (_FULL, _EIGHT_BITS),
    "h100": (_FULL, _H100),
    "patched": (("Work", "foveal", "Ratio"), _PATCHED),
    "interfaces": (("Work", "foveal", "Ratio"), _INTERFACES),
    "peaked": (_FULL, _PEAKED),
    "general": (_FULL, _GENERAL),
    "epyc": (_FULL, _EPYC),
    "other-cpus": (_FULL, _OTHER_CPUS),
}


def table(name: str) -> str:
    columns, rows = TABLES[name]
    cells = [row.cells() for row in rows]
    return markdown.table(columns, ([row[column] for column in columns] for row in cells))
