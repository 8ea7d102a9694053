"""Tiny checkpoints with seeded weights, and what transformers' eager attention makes of them in float32."""

import re

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import foveal
from harness import integers

VOCABULARY, WINDOW, IMAGE_TOKENS, CHOSEN = 128, 24, 16, 32

# Wide weights make the scores uneven, so that a wrong mask, cap or bias shows.
_SMALL = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}
_GROUPED = _SMALL | {"num_key_value_heads": 2, "head_dim": 64}
_LATENT = _SMALL | {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "first_k_dense_replace": 2,
    "num_nextn_predict_layers": 0,
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_PATCHES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}

CONFIGS = {
    "llama": _GROUPED,
    "gemma2": _GROUPED | _MIXED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 32},
    "granite_swa": _SMALL | _MIXED | {"hidden_size": 256, "num_key_value_heads": 2, "attention_multiplier": 0.06},
    "bloom": {"vocab_size": VOCABULARY, "hidden_size": 256, "n_layer": 2, "n_head": 4, "initializer_range": 0.08},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | {"index_topk": CHOSEN},
    "modernbert": _SMALL | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2, "num_attention_heads": 2},
    "gemma3": {
        "text_config": _GROUPED | _MIXED | {"query_pre_attn_scalar": 32},
        "vision_config": _PATCHES | {"image_size": 32, "patch_size": 8},
        "mm_tokens_per_image": IMAGE_TOKENS,
        "boi_token_index": 3,
        "eoi_token_index": 4,
        "image_token_index": 5,
    },
}


def choices(positions, layer):
    """What stands in for an indexer's choices, since rounding would change those. It is unsorted, and has filler."""
    steps = torch.arange(CHOSEN, device=positions.device) * 13 % CHOSEN
    return (positions[..., None] - steps * (3 + layer + positions[..., None] % 5)).clamp(min=-1).int()


def build(name):
    """Its weights are bfloat16's, so that an engine in that dtype has the same."""
    config = AutoConfig.for_model(name, **CONFIGS[name])
    kind = {"modernbert": transformers.AutoModel, "gemma3": transformers.AutoModelForImageTextToText}
    torch.manual_seed(0)
    model = kind.get(name, AutoModelForCausalLM).from_config(config, attn_implementation="eager").eval()
    for path, weight in model.requires_grad_(False).named_parameters():
        if path.endswith(("sinks", "mm_input_projection_weight")):  # They start as zeros.
            weight.normal_(*((4, 1) if path.endswith("sinks") else (0, 0.1)))
        elif name == "modernbert" and weight.ndim == 2:
            weight.normal_(0, 0.1)
        weight.copy_(weight.bfloat16())
    for layer in model.transformer.h if name == "bloom" else ():
        layer.mlp.gelu_impl = torch.nn.GELU()  # as vLLM has it, where transformers approximates
    return model


def save(name, folder):
    model = build(name)
    model.save_pretrained(folder)
    if name == "gemma3":  # vLLM wants the names of the published checkpoints.
        weights = load_file(folder / "model.safetensors")
        tower = re.compile(r"vision_tower\.(?!vision_model)")
        renamed = {tower.sub("vision_tower.vision_model.", path): x.clone() for path, x in weights.items()}
        save_file(renamed, folder / "model.safetensors")
    return model


def tokenizer():
    """It has a word for each token, and Gemma 3's special ones."""
    special = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    words = ["<pad>", "<bos>", "<eos>", *special.values(), "\n", "\n\n", "\n\n\n", "\n\n\n\n"]
    words += [f"w{number}" for number in range(len(words), VOCABULARY)]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=special)


def image_processor():
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    return transformers.Gemma3Processor(images, tokenizer(), image_seq_length=IMAGE_TOKENS)


def log_probabilities(model, prompt, generated, **inputs):
    """The rows from which `generated` was chosen."""
    logits = model(input_ids=torch.tensor([prompt + generated[:-1]]), use_cache=False, **inputs).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)


def as_float8(dtype, scale):
    return lambda x: (x / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).to(x.dtype) * scale


def as_integers(name):
    def rounded(x):
        rows = x.reshape(-1, 1, x.shape[-1])
        caches = torch.empty(2, 1, len(rows), 1, foveal.cache_row_bytes(x.shape[-1], name), dtype=torch.uint8)
        foveal.reshape_and_cache_flash(rows, rows, *caches, torch.arange(len(rows)), name)
        return integers.decode(caches[0], name, x.shape[-1]).view(x.shape).to(x.dtype)

    return rounded


def as_served(model, keys=torch.clone, values=torch.clone):
    """Rounds what a cache would hold, with a function for each: the keys and values, or MLA's latents and its keys.

    A layer that has an indexer sees `choices`.
    """

    def attention(module, q, k, v, mask, scaling, **ignored):
        if rope := getattr(module, "qk_rope_head_dim", None):
            pairs = k[..., -rope:].unflatten(-1, (2, -1)).mT  # vLLM keeps a pair's columns side by side.
            k = torch.cat([k[..., :-rope], keys(pairs.flatten(-2)).view(pairs.shape).mT.flatten(-2)], -1)
        else:
            k, v = keys(k), values(v)
        positions = torch.arange(q.shape[2])
        seen = positions <= positions[:, None]
        if hasattr(module, "indexer"):
            seen = (choices(positions, module.layer_idx)[..., None] == positions).any(1)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None

    for path, module in model.named_modules():
        if path.endswith("kv_a_layernorm"):
            module.register_forward_hook(lambda module, inputs, latents: keys(latents))
    transformers.AttentionInterface.register("served", attention)
    transformers.AttentionMaskInterface.register("served", transformers.masking_utils.eager_mask)  # for an indexer
    model.set_attn_implementation("served")
    return model
