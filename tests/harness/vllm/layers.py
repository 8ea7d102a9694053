"""One layer of the plug-in, without an engine, for what no small model asks of it."""

import dataclasses
import inspect
import pickle
from types import SimpleNamespace
from unittest import mock

import torch
import vllm
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import registry
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

from foveal import _vllm, synchronize
from foveal._vllm.backend import FovealBackend
from foveal._vllm.sparse_mla import FovealSparseMLABackend

PAGE = 16


def _cache(blocks, kv_heads, dim, dim_v, name, dtype):
    """As vLLM allocates it, with pages that are padded to the size of other layers'."""
    load_general_plugins()
    stored = dtype if name == "auto" else STR_DTYPE_TO_TORCH_DTYPE[name]
    shape = {"block_size": PAGE, "num_kv_heads": kv_heads, "head_size": dim, "head_size_v": dim_v}
    spec = FovealBackend.customize_spec(AttentionSpec(**shape, dtype=stored, kv_quant_mode=get_kv_quant_mode(name)))
    pages = torch.zeros(blocks, spec.page_size_bytes + 256, dtype=torch.uint8, device=current_platform.device_type)
    return pages[:, :-256].view(stored).unflatten(1, (PAGE, kv_heads, -1)).transpose(1, 2)


def _step(table, lengths, counts, tokens, **fields):
    """It ends with a sequence of padding."""
    starts, lengths = torch.tensor([0, *counts, 0]).cumsum(0).int(), torch.tensor([*lengths, 0]).int()
    return CommonAttentionMetadata(
        query_start_loc=starts.to(table.device),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(table.device),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(lengths),
        num_actual_tokens=tokens,
        max_query_len=max(counts),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table,
        slot_mapping=None,
        **fields,
    )


def attend(sequences, counts, step=None, layer=None, invariant=False, padding=3, foveal=None, **options):
    """Writes each sequence's (q, k, v) to a cache, and attends from its last `counts` queries, in a padded batch."""
    device = torch.device(current_platform.device_type)
    (_, heads, dim), (_, kv_heads, dim_v) = sequences[0][0].shape, sequences[0][2].shape
    dtype = sequences[0][0].dtype
    config = VllmConfig(additional_config={} if foveal is None else {"foveal": foveal})
    with set_current_vllm_config(config), device, mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", invariant):
        impl = FovealBackend.get_impl_cls()(heads, dim, dim**-0.5, kv_heads, **options)

    def placed(values):
        return {name: x.to(device) if torch.is_tensor(x) else x for name, x in (values or {}).items()}

    plain = {"_k_scale": None, "_v_scale": None, "use_mm_prefix": True, "mm_prefix_clamp_sliding_window": False}
    layer = SimpleNamespace(**plain | placed(layer))
    pages = max(len(k) for _, k, _ in sequences) // PAGE + 1
    table = torch.randperm((len(sequences) + 1) * pages, dtype=torch.int32).view(-1, pages).to(device)
    cache = _cache(table.numel(), kv_heads, dim, dim_v, impl.kv_cache_dtype, dtype)
    for row, (_, k, v) in zip(table, sequences, strict=False):
        positions = torch.arange(len(k), device=device)
        slots = row[positions // PAGE] * PAGE + positions % PAGE
        impl.do_kv_cache_update(layer, k.to(device), v.to(device), cache, slots)

    queries = [q[len(q) - count :] for (q, _, _), count in zip(sequences, counts, strict=True)]
    q = torch.cat([*queries, torch.zeros(padding, heads, dim, dtype=dtype)]).to(device)
    common = _step(table, [len(k) for _, k, _ in sequences], counts, len(q), **placed(step))
    metadata = FovealBackend.get_builder_cls()(None, [], config, device).build(0, common)
    out = impl.forward(layer, q, None, None, cache, metadata, q.new_empty(len(q), heads, dim_v))
    return [x.float().tolist() for x in out[:-padding].split(counts)]


def decode_sparsely(q, latents, indices, sinks):
    """A step of sparse MLA, in a layer that shares another's cache. The last row of q and of indices is padding."""
    device = torch.device(current_platform.device_type)
    q, latents, indices, sinks = (x.to(device) for x in (q, latents, indices, sinks))
    (sequences, length, dim), config = latents.shape, VllmConfig()
    arguments = dict.fromkeys(list(inspect.signature(MLACommonImpl.__init__).parameters)[1:])
    arguments |= {"num_heads": q.shape[1], "head_size": dim, "scale": dim**-0.5, "kv_lora_rank": dim - 64}
    arguments |= {"kv_cache_dtype": "auto", "kv_sharing_target_layer_name": "layers.0", "sinks": sinks}
    with set_current_vllm_config(config):
        impl = FovealSparseMLABackend.get_impl_cls()(**arguments, topk_indices_buffer=torch.empty_like(indices))
    impl.topk_indices_buffer = indices  # as a draft model takes its target's
    config.model_config = SimpleNamespace(max_model_len=length)
    table = torch.arange(sequences * length // PAGE, dtype=torch.int32, device=device).view(sequences, -1)
    step = _step(torch.cat([table, 0 * table[:1]]), [length] * sequences, [1] * sequences, len(q))
    metadata = FovealSparseMLABackend.get_builder_cls()(None, [], config, device).build(0, step)
    out, _ = impl.forward_mqa(q, latents.view(-1, PAGE, dim), metadata, SimpleNamespace(_k_scale=None))
    synchronize()
    return out[:-1].float().tolist()


def choose(name="FOVEAL", version=None, **layer):
    """The class that vLLM gets for a layer, from a configuration that has been sent to another process."""
    load_general_plugins()
    backend = pickle.loads(pickle.dumps(name and registry.AttentionBackendEnum[name]))
    plain = {"head_size": 64, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": None}
    with mock.patch("vllm.__version__", version or vllm.__version__), set_current_vllm_config(VllmConfig()):
        config = AttentionSelectorConfig(**plain | layer)
        return current_platform.get_attn_backend_cls(backend, attn_selector_config=config, num_heads=None)


def build_beside(backend, kv_cache_dtype, monokernel=False):
    """Starts the plug-in in a model that has a layer of a class of its own, with that back end."""
    load_general_plugins()
    config = VllmConfig()
    config.kernel_config.monokernel = monokernel
    layer = SimpleNamespace(kv_cache_dtype=kv_cache_dtype, get_attn_backend=lambda: resolve_obj_by_qualname(backend))
    config.compilation_config.static_forward_context["layers.3"] = layer
    FovealBackend.get_builder_cls()(None, [], config, None)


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
