"""Models whose queries choose their keys, as DeepSeek V3.2's do, reach `foveal.attention(indices=...)` with no mask.

transformers skips its dense mask only for implementations with "flash" in their names, and some layers keep from the
attention function what it needs. So the function that builds that mask is replaced in the model's Python module, and
hooks add the keywords below, which the layers pass on with any others.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from foveal.transformers._layers import Part, asks_for_foveal, globals_of, mentions, uses_registry
from foveal.transformers._lazy_mask import LazyMask
from foveal.transformers._pattern import Pattern

_BUILDER = "build_attention_mask_from_topk"
COUNTS = "foveal_counts"  # MiniMax M3: [batch, slots + 1], the running count of tokens that are not padding
WINDOW = "foveal_window"  # DeepSeek V4: the mask of the keys that come before the compressed ones
SELECTION = "foveal_selection"  # DeepSeek V4: a list, which gets the indices of the chosen compressed keys


def _lazily(original: Callable[..., Any]) -> Callable[..., Any]:
    def build(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Any:
        if not asks_for_foveal(config):
            return original(config, topk_indices, query_states, kv_length)
        shape = len(topk_indices), topk_indices.shape[1] if topk_indices.ndim == 4 else 1, topk_indices.shape[-2]
        pattern = Pattern().choosing(topk_indices)
        return LazyMask.of(pattern, (*shape, kv_length), query_states.dtype, query_states.device)

    vars(build)["foveal_original"] = original
    return build


def _with_counts(layer: Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    """The layer gives the attention function its blocks but no mask, and so would lose the padding."""
    counts = keywords.get("attention_mask")
    if not (asks_for_foveal(layer.config) and isinstance(counts, Tensor) and counts.ndim == 2):
        return None
    return arguments, keywords | {COUNTS: counts}


def _with_window_apart(layer: Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    """The layer joins the masks of its window and of its compressed keys. It gets no columns of the first to join."""
    masks = keywords.get("attention_mask")
    window = masks.get("sliding_attention") if isinstance(masks, dict) else None
    if not (asks_for_foveal(layer.config) and isinstance(masks, dict) and isinstance(window, LazyMask)):
        return None
    nothing = torch.empty((*window.shape[:3], 0), dtype=window.dtype, device=window.device)
    added = {"attention_mask": masks | {"sliding_attention": nothing}, WINDOW: window, SELECTION: []}
    return arguments, keywords | added


def _note_selection(indexer: Module, arguments: Any, keywords: dict[str, Any], indices: Tensor) -> None:
    if SELECTION in keywords:
        keywords[SELECTION].append(indices)


def let_layers_choose(parts: list[Part]) -> None:
    for layer, _, _, config in parts:
        if not (uses_registry(layer) and asks_for_foveal(config)):
            continue
        namespace = globals_of(layer)
        if _BUILDER in namespace and not hasattr(namespace[_BUILDER], "foveal_original"):
            namespace[_BUILDER] = _lazily(namespace[_BUILDER])
        compressor, hook = getattr(layer, "compressor", None), None
        if mentions(layer, "block_indices"):
            hook = _with_counts
        elif isinstance(compressor, Module) and mentions(layer, "compression"):
            hook = _with_window_apart
        if hook is None or hook in layer._forward_pre_hooks.values():
            continue
        layer.register_forward_pre_hook(hook, with_kwargs=True)
        if hook is _with_window_apart and isinstance(indexer := getattr(compressor, "indexer", None), Module):
            indexer.register_forward_hook(_note_selection, with_kwargs=True)


def _counted_pattern(counts: Tensor, queries: int, keys: int) -> Pattern:
    """The causal rule and the padding. Under a static cache the counts lie at the right, after negative numbers."""
    slots = (torch.arange(keys, device=counts.device) - counts[:, :1]).clamp_max(counts.shape[1] - 2)
    present = counts.diff().gather(1, slots) > 0
    return Pattern(right=0, q_offset=counts[0, 0] + counts.shape[1] - 1 - queries, mask=present[:, None, None])


def _refuse_blocks(layer: Module, missing: str) -> NoReturn:
    raise NotImplementedError(
        f'attn_implementation="foveal": {type(layer).__name__} passes block_indices, but not {missing}; '
        'switch the model with set_attn_implementation, or use "eager"'
    )


def with_chosen_keys(
    layer: Module, pattern: Pattern, has_mask: bool, sizes: tuple[int, int, int], keywords: dict[str, Any]
) -> Pattern:
    """Adds what the layer's keywords choose, unless its mask already has that."""
    indices, blocks = keywords.get("indices"), keywords.get("block_indices")
    if blocks is None:
        return pattern if indices is None or pattern.indices is not None else pattern.choosing(indices)
    if (size := getattr(getattr(layer, "indexer", None), "block_size", None)) is None:
        _refuse_blocks(layer, "the size of a block")
    if not has_mask and COUNTS in keywords:
        pattern = _counted_pattern(keywords[COUNTS], *sizes[1:])
    elif not has_mask and "cache_position" in keywords:
        _refuse_blocks(layer, "its padding")
    return pattern.choosing(blocks, size)


def compressed_pattern(bias: Tensor | None, keywords: dict[str, Any]) -> Pattern:
    """Of the keys that follow those of `WINDOW`. Where there is a selection, the bias says the same."""
    return Pattern().choosing(keywords[SELECTION][-1]) if keywords[SELECTION] else Pattern(mask=bias)


def as_arguments(pattern: Pattern, k: Tensor, v: Tensor) -> dict[str, Any]:
    """Those of the operation, for a pattern with indices. To transformers, an index past the keys is filler too."""
    assert pattern.indices is not None
    block = pattern.index_block or 1
    indices = pattern.indices.masked_fill(pattern.indices >= (k.shape[2] + block - 1) // block, -1)
    heads, kv_heads = indices.shape[1], k.shape[1]
    if heads > kv_heads:
        k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    elif 1 < heads < kv_heads:
        indices = indices.repeat_interleave(kv_heads // heads, 1)
    return {"k": k, "v": v, "indices": indices.transpose(1, 2), "index_block": block}
