"""One layer of the plug-in, without an engine, for what no small model asks of it."""

import dataclasses
import inspect
import pickle
from types import SimpleNamespace
from unittest import mock

import torch
import vllm
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import registry
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl
from vllm.v1.attention.selector import AttentionSelectorConfig

from foveal import _vllm
from foveal._vllm.backend import FovealBackend

PAGE = 16


def attend(sequences, counts, step=None, layer=None, invariant=False, padding=3, **options):
    """Writes each sequence's (q, k, v) to a cache, and attends from its last `counts` queries, in a padded batch."""
    device = torch.device(current_platform.device_type)
    (_, heads, dim), (_, kv_heads, dim_v) = sequences[0][0].shape, sequences[0][2].shape
    dtype = sequences[0][0].dtype
    with set_current_vllm_config(VllmConfig()), device, mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", invariant):
        impl = FovealBackend.get_impl_cls()(heads, dim, dim**-0.5, kv_heads, **options)

    def placed(values):
        return {name: x.to(device) if torch.is_tensor(x) else x for name, x in (values or {}).items()}

    plain = {"_k_scale": None, "_v_scale": None, "use_mm_prefix": True, "mm_prefix_clamp_sliding_window": False}
    layer = SimpleNamespace(**plain | placed(layer))
    pages = max(len(k) for _, k, _ in sequences) // PAGE + 1
    table = torch.randperm((len(sequences) + 1) * pages, dtype=torch.int32).view(-1, pages).to(device)
    stored = torch.uint8 if "kv_cache_dtype" in options else dtype
    cache = torch.zeros(table.numel(), PAGE, kv_heads, dim + dim_v, dtype=stored, device=device).transpose(1, 2)
    for row, (_, k, v) in zip(table, sequences, strict=False):
        positions = torch.arange(len(k), device=device)
        slots = row[positions // PAGE] * PAGE + positions % PAGE
        impl.do_kv_cache_update(layer, k.to(device), v.to(device), cache, slots)

    starts = torch.tensor([0, *counts, 0]).cumsum(0).int()
    lengths = torch.tensor([*(len(k) for _, k, _ in sequences), 0]).int()
    queries = [q[len(q) - count :] for (q, _, _), count in zip(sequences, counts, strict=True)]
    q = torch.cat([*queries, torch.zeros(padding, heads, dim, dtype=dtype)]).to(device)
    common = CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(device),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(lengths),
        num_actual_tokens=len(q),
        max_query_len=max(counts),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table,
        slot_mapping=None,
        **placed(step),
    )
    metadata = FovealBackend.get_builder_cls()(None, [], None, device).build(0, common)
    out = impl.forward(layer, q, None, None, cache, metadata, q.new_empty(len(q), heads, dim_v))
    return [x.float().tolist() for x in out[:-padding].split(counts)]


def choose(name="FOVEAL", version=None, **layer):
    """The class that vLLM gets for a layer, from a configuration that has been sent to another process."""
    load_general_plugins()
    backend = pickle.loads(pickle.dumps(name and registry.AttentionBackendEnum[name]))
    plain = {"head_size": 64, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": None}
    with mock.patch("vllm.__version__", version or vllm.__version__), set_current_vllm_config(VllmConfig()):
        config = AttentionSelectorConfig(**plain | layer)
        return current_platform.get_attn_backend_cls(backend, attn_selector_config=config, num_heads=None)


def register_without_a_registry():
    """What is logged."""
    with mock.patch.dict("sys.modules", {registry.__name__: None}), mock.patch("logging.Logger.warning") as warning:
        _vllm.register()
    text, *values = warning.call_args.args
    return text % tuple(values)


def options():
    """What vLLM tells a back end: of a layer as it chooses, as it builds the layer, and at each step."""
    built = list(inspect.signature(TritonAttentionImpl.__init__).parameters)[1:]
    step = [field.name for field in dataclasses.fields(CommonAttentionMetadata) if not field.name.startswith("_")]
    return {*AttentionSelectorConfig._fields, *built, *step}
