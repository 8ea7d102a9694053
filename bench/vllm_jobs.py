"""Whole jobs in vLLM's engine, on a Llama with seeded weights, with foveal's back end and with vLLM's default."""

import importlib.metadata
import json
import os
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bench.child import new_process
from bench.outcome import Figure, Outcome, against_floor, say
from foveal import _vllm
from foveal._api.types import Precision

# The engine runs in the calling process, stays on loopback, and reports to no one.
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Each of these would build an extension.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
}
_TOLERANCE = 0.25  # how far below the peer's best logit foveal's token may be, in standard deviations of the logits

Tokens = list[int]


@dataclass(frozen=True)
class Job:
    name: str
    requests: int
    shared: int  # the tokens that every prompt starts with
    own: int
    new: int
    floor: float | None = None
    precision: Precision = "full"  # foveal's

    @property
    def label(self) -> str:
        prompt = f"{self.shared} shared + {self.own}" if self.shared else self.own
        name = self.name if self.precision == "full" else f"{self.name}, {self.precision}"
        return f"{name}: {self.requests} x ({prompt} in, {self.new} out)"

    def prompts(self, vocabulary: int) -> list[Tokens]:
        draw, words = random.Random(self.label).choices, range(vocabulary)
        start = draw(words, k=self.shared)
        return [start + draw(words, k=self.own) for _ in range(self.requests)]


@dataclass(frozen=True)
class Size:
    config: dict[str, int]
    engine: dict[str, Any]
    warm_ups: Sequence[Job]
    jobs: Sequence[Job]
    peer: str | None = None  # by default, vLLM's own choice


LLAMA_8B = Size(
    {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "vocab_size": 128256,
    },
    {
        "dtype": "bfloat16",
        "max_model_len": 66000,
        "max_num_seqs": 128,
        "kv_cache_memory_bytes": 18500 << 20,  # It holds each job whole, and two such engines fit in 80 GB.
        "gpu_memory_utilization": 0.4,
        "compilation_config": {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 64, 128],
        },
    },
    [
        Job("chat", 24, 0, 1024, 6),
        Job("long", 1, 0, 20000, 6),
        Job("long", 1, 0, 20000, 6, precision="8bit"),
        Job("shared", 100, 2048, 64, 6),
        Job("one", 1, 0, 40, 6),
    ],
    [
        Job("chat", 128, 0, 1024, 128, 1.0),
        Job("long", 2, 0, 65536, 64, 1.08),
        Job("long", 2, 0, 65536, 64, 1.2, "8bit"),
        Job("shared", 128, 16384, 64, 128, 2.0),
    ],
)

_engine: Any = None  # of this process


def _seed_weights(model: torch.nn.Module) -> None:
    """Attention decides the tokens, with scores of standard deviation 3, and the logits have one of 1.

    Later layers add less and less, or the model would magnify a rounding until no two back ends agreed.
    """
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data.fill_(1)
            continue
        gain = weight.shape[1] ** 0.5 if "embed_tokens" in name else 3**0.5 if "qkv_proj" in name else 1
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            gain /= 1 + int(name.split(".")[2])
        weight.data.normal_(0, gain / weight.shape[1] ** 0.5)


def _start(size: Size, backend: str | None) -> str:
    """Gives the name of the back end that the layers have."""
    global _engine
    os.environ.update(ENVIRONMENT)
    import vllm
    from vllm.model_executor.models.llama import LlamaForCausalLM

    _vllm.register()  # A build in place has no entry point.
    vllm.ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)  # or another Python would inspect it
    fixed = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 131072}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(size.config | fixed | {"rope_theta": 5e5}))
        _engine = vllm.LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            attention_backend=backend,
            kernel_config={"enable_jit_warmup": False},
            **size.engine,
        )
    _engine.apply_model(_seed_weights)
    for job in size.warm_ups:
        _set_precision(job.precision)
        _generate(job.prompts(size.config["vocab_size"]), job.new)
    return ", ".join({layer.attn_backend.get_name() for layer in _layers()})


def _layers() -> Any:
    return _engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()


def _set_precision(precision: Precision) -> None:
    """What `--additional-config` sets, since a third engine would not fit. Decoding, in its graphs, is the same."""
    for layer in _layers():
        if layer.attn_backend.get_name() == _vllm.NAME:
            layer.impl.paged.precision = precision


def _generate(prompts: Sequence[Tokens], count: int, logprobs: int | None = None) -> list[Any]:
    import vllm

    greedy = vllm.SamplingParams(temperature=0, max_tokens=count, logprobs=logprobs, ignore_eos=True, detokenize=False)
    results = _engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    return [result.outputs[0] for result in results]


def _time(prompts: Sequence[Tokens], count: int) -> tuple[float, list[Tokens]]:
    _engine.reset_prefix_cache()
    start = time.perf_counter()
    outputs = _generate(prompts, count)
    return time.perf_counter() - start, [list(output.token_ids) for output in outputs]


def _shortfall(prompts: Sequence[Tokens], answers: Sequence[Tokens]) -> float:
    """How far below this engine's best logit another's tokens fall, at worst, on a sample of them.

    Greedy texts part at their first near tie, so each token is judged after the text that it followed.
    """
    rows, length = range(0, len(prompts), -(-len(prompts) // 8)), len(answers[0])
    worst = 0.0
    for step in sorted({0, 1, length // 2, length - 1}):
        outputs = _generate([prompts[row] + answers[row][:step] for row in rows], 1, logprobs=20)
        for row, output in zip(rows, outputs, strict=True):
            best = {token: entry.logprob for token, entry in output.logprobs[0].items()}
            worst = max(worst, max(best.values()) - best.get(answers[row][step], -torch.inf))
    return worst


def installed() -> bool:
    return any(importlib.metadata.distributions(name="vllm"))


def run(device: str, size: Size = LLAMA_8B, process: Callable[[], Executor] = new_process) -> Outcome:
    if not installed():
        raise RuntimeError(f"it needs vLLM {_vllm.TESTED_RELEASE}")
    layers, width = size.config["num_hidden_layers"], size.config["hidden_size"]
    title = f"vLLM {importlib.metadata.version('vllm')} on a Llama of {layers} layers of width {width}"
    parts, figures, failed = [], [], False
    with process() as ours, process() as theirs:
        starts = ours.submit(_start, size, _vllm.NAME), theirs.submit(_start, size, size.peer)
        _, peer = (start.result() for start in starts)
        say(f"\n== {title}")
        for job in size.jobs:
            prompts = job.prompts(size.config["vocab_size"])
            peer_seconds, _ = theirs.submit(_time, prompts, job.new).result()
            ours.submit(_set_precision, job.precision).result()
            seconds, answers = ours.submit(_time, prompts, job.new).result()
            shortfall = theirs.submit(_shortfall, prompts, answers).result()
            failed |= (wrong := not shortfall <= _TOLERANCE)
            verdict = "WRONG" if wrong else against_floor("ratio", peer_seconds / seconds, job.floor)
            say(f"{job.label:48}{seconds:7.2f} s; {peer}{peer_seconds:7.2f} s; shortfall {shortfall:.2f}  {verdict}")
            parts.append(f"vllm, {job.label}: {verdict}")
            figures.append(Figure(job.label, seconds, "s", peer, peer_seconds / seconds))
    return Outcome("\n".join(parts), failed, title, figures)
