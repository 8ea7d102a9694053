"""Tiny transformers models with seeded weights, with foveal's attention and with eager attention."""

import copy
import functools
import inspect

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, masking_utils

import foveal
import foveal.torch_ops
from foveal._dropins import small_sdpa
from foveal._operations.attention import ATTENTION, VARLEN

LENGTH, WINDOW, VOCABULARY = 19, 6, 96

TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Wide weights make the scores uneven, so that a wrong mask, cap or bias shows.
LAYERS = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
}
SMALL = TOKENS | LAYERS
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 16}
MIXED = GROUPED | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
LATENT = SMALL | {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "first_k_dense_replace": 2,
}
TWO_SIDED = TOKENS | {"d_model": 64, "init_std": 0.15, "decoder_start_token_id": 1}
for side in "encoder", "decoder":
    TWO_SIDED |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 64}
IMAGES = LAYERS | {"image_size": 32, "patch_size": 8}

DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "qwen3": MIXED | {"use_sliding_window": True},
    # With tied embeddings it would repeat its last token, whatever attention did.
    "gemma2": MIXED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 8, "tie_word_embeddings": False},
    "gemma3_text": MIXED,
    "gpt_oss": MIXED | EXPERTS,  # sinks
    "llama4_text": GROUPED | EXPERTS | {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 64},
    "phimoe": GROUPED | EXPERTS | {"sliding_window": WINDOW},  # a window in the mask alone
    "gpt2": SMALL | {"scale_attn_by_inverse_layer_idx": True},
    "deepseek_v3": LATENT,  # dim_v is not dim
    "deepseek_v32": LATENT | {"index_topk": 5, "index_head_dim": 16, "index_n_heads": 8},  # passes chosen keys
    "doge": GROUPED,  # works on the mask before it passes it
    "bloom": SMALL,  # takes the mask, but has its own attention
}
INDEXER = {"index_topk": 6, "index_head_dim": 16, "index_n_heads": 8}
ROUTED = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
LATENT_CHOOSER = LATENT | INDEXER | ROUTED
BUILDS_FROM_TOPK = hasattr(masking_utils, "build_attention_mask_from_topk")  # transformers 5.17 does not.
# There, MiniMax's indexer also scores the padding tokens, whose states differ from eager attention's after one layer.
_BLOCK_LAYERS = ["indexed_attention"] * 2 if BUILDS_FROM_TOPK else ["minimax_m3_sparse", "full_attention"]
# Their queries choose fewer keys than a text has. Older versions of transformers lack most of them.
CHOOSERS = {
    "deepseek_v32": DECODERS["deepseek_v32"],
    "glm_moe_dsa": LATENT_CHOOSER | {"indexer_types": ["full", "shared"]},  # The second layer has the first's indices.
    "axk2": LATENT_CHOOSER,
    "hy_v4": LATENT_CHOOSER,  # sinks
    "mistral_large4": {"text_config": LATENT_CHOOSER, "vision_config": IMAGES | {"head_dim": 16}},
    "qwen4_text": GROUPED
    | {"layer_types": ["indexed_attention"] * 2, "indexer_budget": 6, "indexer_compress_ratio": 2}
    | {"indexer_head_dim": 16},
    # It passes its mask, and no indices.
    "kolibri1_1": GROUPED
    | {"layer_types": ["indexed_attention"] * 2, "index_topk": 6, "index_num_heads": 2, "index_num_local_tokens": 2}
    | {"index_num_sink_tokens": 1, "mlp_only_intermediate_size": 16},
    # Each key head chooses blocks.
    "minimax_m3_vl_text": GROUPED
    | {"layer_types": _BLOCK_LAYERS, "mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 16}
    | {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 3, "index_topk_blocks": 2, "rotary_dim": 8},
    # A window, and compressed keys: chosen in the first layer, and all in the second.
    "deepseek_v4": SMALL
    | INDEXER
    | ROUTED
    | {"head_dim": 16, "partial_rotary_factor": 0.5, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"], "mlp_layer_types": ["moe"] * 2}
    | {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}}
    | {"sliding_window": WINDOW, "index_topk": 3, "hc_mult": 2, "hc_sinkhorn_iters": 2},
}
ENCODERS = {
    "bert": SMALL,
    "modernbert": SMALL
    | {"local_attention": WINDOW, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
}
TRANSLATORS = {
    "t5": TOKENS
    | {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1},
    "bart": TWO_SIDED,
}
OTHERS = {
    "vit": IMAGES,
    "whisper": TWO_SIDED | {"num_mel_bins": 8, "max_source_positions": 15},
    "gemma3": {
        "text_config": MIXED,
        "vision_config": IMAGES,
        "mm_tokens_per_image": 4,
        "image_token_index": VOCABULARY - 1,
    },
    "gemma4_text": MIXED
    | {
        "num_hidden_layers": 4,
        "layer_types": MIXED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "llava": {"text_config": GROUPED, "vision_config": IMAGES, "image_token_index": VOCABULARY - 1}
    | {"vision_feature_layer": -1},
    "qwen2_5_vl": {
        "text_config": GROUPED | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        "vision_config": LAYERS
        | {"depth": 2, "num_heads": 4, "out_hidden_size": 64, "patch_size": 2, "window_size": 8}
        | {"fullatt_block_indexes": [1]},
        "image_token_id": VOCABULARY - 1,
    },
    "t5gemma2": {
        "encoder": {"text_config": MIXED, "vision_config": IMAGES, "mm_tokens_per_image": 4},
        "decoder": MIXED,
    },
    "bridgetower": LAYERS | {"text_config": SMALL, "vision_config": IMAGES},
}
PADDING = {
    "none": None,
    "left": [[1] * LENGTH, [0] * 8 + [1] * (LENGTH - 8)],
    "right": [[1] * (LENGTH - 3) + [0] * 3, [1] * (LENGTH - 8) + [0] * 8],
    "holes": [[1] * 4 + [0] * 2 + [1] * (LENGTH - 6), [0, 1, 1, 0] + [1] * (LENGTH - 4)],
}

each_cache = pytest.mark.parametrize("cache", ["dynamic", "static"])


@functools.cache
def models(name, device="cpu", dtype=torch.float32):
    """The same weights, with foveal's attention and with eager attention."""
    foveal.transformers.register()
    kind = AutoModelForCausalLM if name in DECODERS else AutoModelForSeq2SeqLM if name in TRANSLATORS else AutoModel
    kind = AutoModelForCausalLM if name == "gemma4_text" or name in CHOOSERS else kind
    kind = transformers.AutoModelForImageTextToText if name == "mistral_large4" else kind
    settings = (DECODERS | CHOOSERS | ENCODERS | TRANSLATORS | OTHERS)[name]

    def build(implementation):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = kind.from_config(
                AutoConfig.for_model(name, **copy.deepcopy(settings)), attn_implementation=implementation
            )
        return model.eval().requires_grad_(False).to(device, dtype)

    return build("foveal"), build("eager")


def text(padding="none", device="cpu"):
    inputs = {"input_ids": torch.randint(3, VOCABULARY - 1, (2, LENGTH)).to(device)}
    if PADDING[padding]:
        inputs["attention_mask"] = torch.tensor(PADDING[padding], device=device)
    return inputs


def assert_close(actual, expected, inputs=None):
    """Padding tokens are left out: where one sees no key, eager attention gives the mean of the values."""
    if inputs and "attention_mask" in inputs:
        actual, expected = (x[inputs["attention_mask"].bool()] for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def assert_same_outputs(name, inputs, **more):
    ours, eager = (model(**inputs, **more)[0] for model in models(name))
    assert ours.isfinite().all()
    assert_close(ours, eager, inputs)


def gradients(model, inputs, checkpointed=False):
    model = copy.deepcopy(model).requires_grad_()
    if checkpointed:  # The method has its older name in transformers 5.17.
        getattr(model.train(), "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    out = model(**inputs)[0]
    out = out[inputs["attention_mask"].bool()] if "attention_mask" in inputs else out
    (out * torch.arange(out.numel()).view(out.shape).to(out.device).cos()).mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def generate(model, inputs, steps=9, **options):
    options |= {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False, "disable_compile": True}
    return torch.stack(model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options).logits)


def assert_same_generation(name, inputs, cache, **options):
    chunk_options = inspect.signature(masking_utils.create_chunked_causal_mask).parameters
    if (name, cache) == ("llama4_text", "static") and "block_sequence_ids" not in chunk_options:
        pytest.skip("this transformers cannot generate with chunks and a static cache, whatever the attention")
    pair = models(name, inputs["input_ids"].device.type) if inputs["input_ids"].is_cuda else models(name)
    assert_close(*(generate(model, inputs, cache_implementation=cache, **options) for model in pair))


@pytest.fixture
def calls(monkeypatch):
    """What each forward call asks of the core."""
    seen = []

    def watched(packed, kernel, adapter, call, results):
        if adapter.IS_TORCH:  # Not a check of shapes alone.
            seen.append({"packed": packed, "mask": call.get("mask"), "window": call["window"]})
        kernel(adapter, call, results)

    def watched_sdpa(ordinary, q, k, v, mask, dropout_p, causal, *others):
        if (out := ordinary(q, k, v, mask, dropout_p, causal, *others)) is not None:
            window = None, 0 if causal or q.shape[2] == 1 else None
            seen.append({"packed": False, "mask": mask, "window": window, "ordinary": True})
        return out

    monkeypatch.setattr(small_sdpa, "attend", functools.partial(watched_sdpa, small_sdpa.attend))
    for operation in ATTENTION, VARLEN:
        monkeypatch.setattr(operation, "kernel", functools.partial(watched, operation is VARLEN, operation.kernel))
    return seen


def positions(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in lengths]) for lengths in rows])


def attend(q, k, v, mask=None, **keywords):
    foveal.transformers.register()
    out, _ = transformers.AttentionInterface()["foveal"](torch.nn.Module(), q, k, v, mask, **keywords)
    assert out.is_contiguous()
    return out.transpose(1, 2)


@pytest.fixture
def qkv():
    foveal.transformers.register()
    return torch.randn(3, 2, 4, LENGTH, 16)


def compile_and_watch(function, fullgraph=True):
    """Also gives a list, to which each graph adds the shapes of the masks that it hands to foveal."""
    graphs = []

    def backend(graph, inputs):
        nodes = graph.graph.find_nodes(op="call_function", target=torch.ops.foveal.attention.default)
        graphs.append([node.args[3] and node.args[3].meta["example_value"].shape for node in nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return torch.compile(function, fullgraph=fullgraph, backend=backend), graphs
