"""Shrinks an architecture's default config, and builds a model from it."""

import contextlib
import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 30_000_000

# The first pattern that matches a whole name bounds that number, or each number in that list.
_COUNTS = {
    r".*vocab_size.*|ngram_vocab.*|.*group_vocab|text_vocab.*": 256,
    r".*(experts_per_tok.*|top_k_experts|moe_topk|moe_k|moe_top_k|selected_experts)|top_k": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|first_k_dense_replace": 1,
    r"depths|.*_per_stage|stage_numb_of_layers": 1,
    r".*experts": 4,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": 6,
    r"(mamba_)?chunk_size|index_topk": 8,
    r"index_kpool": 2,
    r"codebook_size": 256,
    r"num_queries|max_num_patches": 16,
    r"max_source_positions": 16,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r".*(feature|timestamp)_layers?|deepstack_visual_indexes|fullatt_block_indexes|global_attn_indexes": 1,
    r".*(intermediate|ffn|d_ff|d_inner|n_inner|mlp_dim|feedforward|feed_forward_size).*": 64,
}
_HEADS = r".*(n_heads?|_heads)"
_WIDTHS = {
    _HEADS: 4,
    r"upsample_groups|decoder_dim|d_latents": 64,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_(dim|size)|d_kv|d_head|kv_channels|.*lora_rank|.*state_size|.*d_state": 16,
    r"(?!.*(image_size|patch|window|kernel|hop|feature_size|input_dim|codebook_size|sample_|chunk|block_size|mel))"
    r".*(size|dim|channels|width|d_model|n_embd|d_embed|filters|text_embed).*": 64,
}
# For what a default config leaves as None, and its model needs.
_MISSING = {
    r"head_dim": 16,
    r"num_key_value_heads|.*experts": 4,
    r"num_experts_per_tok|top_k_experts|prediction_length": 2,
    r"(moe|shared_expert)_intermediate_size": 64,
    r"vocab_size": 256,
    r"indexer_(n_heads|kv_heads)": 1,
    r"indexer_(head_dim|budget)": 16,
    r"indexer_compress_ratio": 2,
    r"default_language": "en_XX",
    r"image_token_(id|index)": 255,
    r"pad_token_id": 0,
    r"sliding_window": 6,
    r"vocabulary_map": {"<image>": 255, "<|extra_200|>": 254},
}
_MAMBA = {"mamba_d_head": 32}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32, "num_hidden_layers": 3}
_ZAMBA |= {"layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
# What the rules above cannot work out.
_SPECIAL = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "falcon_h1": {"mamba_d_head": 16, "mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"head_dim": 32},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"], "index_topk_blocks": 2}
    | {"index_block_size": 2},
    "mistral4": {"head_dim": 16},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"mamba_headdim": 32, "hybrid_layer_ids": [1, 2]},
}
_DEPTH = r"(?!.*shared)(.*_)?(layers|n_layer|depth|num_blocks)"


def _look_up(table, name):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


def _fewer_layers(settings, name):
    """Two layers, or one of each kind. Lists with an entry for each layer keep those layers' entries."""
    depth = settings[name]
    lists = {key: value for key, value in settings.items() if isinstance(value, list) and len(value) == depth}
    kinds = lists.get("layer_types") or lists.get("layers_block_type") or [0]
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) > 1 else [0, 1]
    return {name: len(kept)} | {key: [value[i] for i in kept] for key, value in lists.items()}


def _bounded(name, value, bounds):
    if isinstance(value, list | tuple):
        return type(value)(_bounded(name, each, bounds) for each in value)
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)$|^(pad|bos|eos|unk|mask)_index$", name):
        return value if value < 100 else 200 + sum(name.removesuffix("index").removesuffix("id").encode()) % 53
    bound = _look_up(bounds, name)
    if value == 3 and bound and re.fullmatch(_HEADS, name):
        return min(bound, 2)  # The heads must divide the width.
    return value if bound is None or value < bound else bound


def _shrink(settings, bounds, fill, shallow):
    small = dict(settings)
    for name, value in settings.items():
        if shallow and type(value) is int and value > 2 and re.fullmatch(_DEPTH, name):
            small |= _fewer_layers(settings, name)
    for name, value in small.items():
        if isinstance(value, dict):
            small[name] = _shrink(value, bounds, fill, shallow) if all(isinstance(key, str) for key in value) else value
        else:
            small[name] = _look_up(_MISSING, name) if fill and value is None else _bounded(name, value, bounds)
    if settings.get("num_key_value_heads") not in (None, 1, settings.get("num_attention_heads")):
        small["num_key_value_heads"] = min(small["num_key_value_heads"], 2)
    if type(small.get("image_size")) is type(small.get("patch_size")) is int and "depths" not in small:
        small["image_size"] = min(small["image_size"], 4 * small["patch_size"])
    if "image_embedding_size" in small:
        small["image_embedding_size"] = 4
    if small.get("qk_rope_head_dim"):  # Latent attention has a key for each query head.
        small |= {"num_key_value_heads": small.get("num_attention_heads"), "head_dim": small["qk_rope_head_dim"]}
        small.pop("qk_head_dim", None)
    for name in "out_features", "out_indices", "stage_names", "per_layer_config":
        small.pop(name, None)
    return small


def _with_sections(settings, sections):
    """Multimodal RoPE shares a head's pairs out among time, height and width."""
    for name, value in settings.items():
        if isinstance(value, dict):
            _with_sections(value, sections)
        if isinstance(value, dict) and "rope_type" in value and name != "vision_config":
            value["mrope_section"] = sections
    return settings


def configs(name):
    """Functions that give a config. The first whose model builds and runs is used."""
    kind = transformers.CONFIG_MAPPING[name]
    default = kind().to_dict()

    def settings(bounds, fill, shallow=True):
        return _shrink(copy.deepcopy(default), bounds, fill, shallow) | _SPECIAL.get(name, {})

    narrow = _COUNTS | _WIDTHS
    yield lambda: kind(**settings(narrow, False))
    yield lambda: kind(**settings(narrow, True))
    for sections in [2, 3, 3], [3, 3, 2], [1, 1, 2]:
        yield lambda sections=sections: kind(**_with_sections(settings(narrow, True), sections))
    yield lambda: kind(**settings(narrow, True, shallow=False))
    yield lambda: kind(**settings(narrow | {_HEADS: 1}, False))
    yield lambda: kind(**settings(_COUNTS, False))
    yield kind


def model_classes():
    """For each architecture, the class that generates if there is one, and otherwise the bare model."""
    classes = {}
    tasks = "SEMANTIC_SEGMENTATION", "DEPTH_ESTIMATION", "KEYPOINT_MATCHING", "TEXT_TO_WAVEFORM", "PRETRAINING"
    generating = "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"
    for task in *(f"_FOR_{task}" for task in tasks), "", *(f"_FOR_{task}" for task in generating):
        for name, kind in getattr(modeling_auto, f"MODEL{task}_MAPPING_NAMES").items():
            is_encoder = name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and task == "_FOR_CAUSAL_LM"
            if not is_encoder:
                classes[name] = kind if isinstance(kind, str) else kind[0]
    return dict(sorted(classes.items()))


@contextlib.contextmanager
def _bounded_size():
    """Stops a large model before its weights are written."""
    total = 0

    def count(module, name, parameter):
        nonlocal total
        total += parameter.numel()
        if total > MOST_PARAMETERS:
            raise MemoryError(f"more than {MOST_PARAMETERS} parameters, at {type(module).__name__}")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def build(kind, config, implementation):
    """The weights are the same for every implementation, and wide enough for a wrong mask to show."""
    torch.manual_seed(0)
    with _bounded_size():
        model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    torch.manual_seed(0)
    for parameter in model.eval().requires_grad_(False).parameters():
        if parameter.is_floating_point() and parameter.ndim > 1 and parameter.numel():
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        elif parameter.is_floating_point() and not parameter.any():
            parameter.normal_(0, 0.2)  # Opens the gates that start at 0.
    return model
