"""What runs in an engine's process. The fork server imports it, so that vLLM is imported once."""

import atexit
import gc
import importlib
import os
from dataclasses import dataclass

import pytest
import torch
import transformers
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.config import PoolerConfig
from vllm.platforms import current_platform
from vllm.v1.executor.abstract import Executor

from foveal._operations.attention import PAGED, VARLEN
from harness.spies import spy

if current_platform.is_cpu():  # A GPU's worker would start CUDA, which does not survive a fork.
    import vllm.v1.worker.cpu_worker  # noqa: F401

gc.freeze()  # vLLM collects several times as it starts.
atexit.register(gc.unfreeze)  # Otherwise extensions report their types as leaked.

_DEFAULTS = {
    "attention_backend": "FOVEAL",
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "max_num_seqs": 8,
    "block_size": 16,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.01,
    "max_logprobs": -1,
    "disable_log_stats": False,
    "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
}


@dataclass
class Engine:
    backends: set[str]  # the modules of its layers' implementations
    counters: dict[str, float]
    graphs: int  # CUDA graphs of the whole model that were replayed
    blocks: int  # of the cache
    precisions: set[str]  # that foveal was given


def _start(folder, graphs=None, compiled=False, invariant=False, scales=None, **options):
    architectures = transformers.AutoConfig.from_pretrained(folder).architectures
    for name in architectures:
        # vLLM would start another Python to inspect a class that it has not imported.
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    if "DeepseekV32ForCausalLM" in architectures:
        importlib.import_module("harness.vllm.indexer").replace()
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(invariant))
    if current_platform.is_cpu():
        compilation = {"mode": 0, "custom_ops": ["none"]}
    else:
        compilation = {"cudagraph_mode": graphs or "NONE", "cudagraph_capture_sizes": [1, 2, 4, 8, 32, 160]}
        compilation |= {} if compiled else {"mode": 0}
    if scales:
        _load_scales(scales)
    return LLM(str(folder), compilation_config=compilation, **_DEFAULTS | options)


def _load_scales(scales):
    """As a checkpoint's are, they must be set before graphs are captured: vLLM's writes leave out a scale of 1."""
    warm_up = Executor.compile_or_warm_up_model

    def load_and_warm_up(executor):
        for layer in _layers(executor):
            for name, scale in zip("kv", scales, strict=True):
                getattr(layer, f"_{name}_scale").fill_(scale)
                setattr(layer, f"_{name}_scale_float", scale)
        return warm_up(executor)

    Executor.compile_or_warm_up_model = load_and_warm_up


def _layers(engine):
    layers = engine.vllm_config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if hasattr(layer, "impl")]


def _count_replays():
    replays, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(replay(graph))
    return replays


def _finish(llm, replays=(), calls=()):
    import foveal

    foveal.synchronize()  # It raises what a kernel has found wrong, in vLLM's dummy batches too.
    backends = {base.__module__ for layer in _layers(llm.llm_engine) for base in type(layer.impl).__mro__}
    counters = {x.name.removeprefix("vllm:"): x.value for x in llm.get_metrics() if hasattr(x, "value")}
    blocks = llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
    return Engine(backends, counters, len(replays), blocks, {call["precision"] for call, _ in calls})


def generate(folder, rounds, count, logprobs=True, **options):
    """Each round is a batch. Gives each prompt's tokens, its greedy ones, and their rows of log-probabilities."""
    llm = _start(folder, **options)
    replays, calls = _count_replays(), spy(pytest.MonkeyPatch(), [PAGED, VARLEN])
    greedy = SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, logprobs=-1 if logprobs else None
    )
    results = []
    for result in (x for prompts in rounds for x in llm.generate(prompts, greedy, use_tqdm=False)):
        output = result.outputs[0]
        rows = [[row[token].logprob for token in range(len(row))] for row in output.logprobs or ()]
        results.append((list(result.prompt_token_ids), list(output.token_ids), rows))
    return results, _finish(llm, replays, calls)


def embed(folder, prompts, **options):
    """The last hidden state of every token."""
    pooler = PoolerConfig(task="token_embed", use_activation=False)
    llm = _start(folder, runner="pooling", pooler_config=pooler, skip_tokenizer_init=False, **options)
    results = llm.encode(prompts, pooling_task="token_embed", use_tqdm=False)
    return [result.outputs.data.tolist() for result in results], _finish(llm)


def forget_keys_before(count):
    """Breaks the plug-in in this process."""
    from foveal._vllm import backend

    backend.visibility = lambda *_: {"causal": True, "window": (count, 0)}
