"""What runs in place of those of torch's Python functions whose attention need not reach SDPA's operator."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.nested._internal.sdpa import jagged_scaled_dot_product_attention
from torch.nn.attention import flex_attention as flex_module
from torch.nn.attention.bias import CausalBias, CausalVariant

from foveal._dropins import flex, sdpa
from foveal._operations.operation import Call
from foveal._patch.choice import serve, why_not
from foveal._patch.kernels import why_not_sdpa
from foveal._patch.multi_head import NEEDS_WEIGHTS
from foveal._patch.replace import copy_of

_torch_flex = copy_of(flex_module.flex_attention)
_torch_causal_bias = copy_of(CausalBias._dispatch)
_torch_jagged = copy_of(jagged_scaled_dot_product_attention)
_torch_multi_head = copy_of(torch.nn.functional.multi_head_attention_forward)
_NEED_WEIGHTS = list(inspect.signature(_torch_multi_head).parameters).index("need_weights")


def flex_attention(*arguments: Any, return_aux: Any) -> Any:
    query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, _ = arguments

    def on_foveal(options: Call) -> Any:
        options["scale"] = scale
        return flex.attend(query, key, value, score_mod, block_mask, enable_gqa, return_lse, return_aux, options)

    return serve(query, why_not(query, key, value), on_foveal, partial(_torch_flex, *arguments, return_aux=return_aux))


def causal_bias(*arguments: Any) -> Any:
    query, key, value, bias, dropout_p, is_causal, scale, enable_gqa = arguments
    if is_causal or bias.variant != CausalVariant.LOWER_RIGHT or bias.seq_len_q == bias.seq_len_kv:
        return _torch_causal_bias(*arguments)  # It raises an error, or calls SDPA with is_causal.

    def on_foveal(options: Call) -> Any:
        call = options | {"causal": True, "align": "bottom_right", "scale": scale, "dropout_p": dropout_p}
        return sdpa.attend(query, key, value, None, enable_gqa, call)

    reason = why_not(query, key, value) or why_not_sdpa(dropout_p, scale)
    if reason is None and (query.shape[-2:-1], key.shape[-2:-1]) != ((bias.seq_len_q,), (bias.seq_len_kv,)):
        reason = "the CausalBias is for other lengths"
    return serve(query, reason, on_foveal, partial(_torch_causal_bias, *arguments))


def jagged(*arguments: Any) -> Any:
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = arguments

    def on_foveal(options: Call) -> Any:
        call = options | {"causal": is_causal, "align": "top_left", "scale": scale, "dropout_p": dropout_p}
        return sdpa.attend(query, key, value, mask, enable_gqa, call)

    rows = [getattr(x, "_values", None) if getattr(x, "layout", None) == torch.jagged else x for x in arguments[:3]]
    reason = why_not(*rows) or why_not_sdpa(dropout_p, scale)
    return serve(query, reason, on_foveal, partial(_torch_jagged, *arguments))


def multi_head_attention_forward(*arguments: Any, **options: Any) -> Any:
    """Without the weights it calls SDPA. With them it has attention of its own, which is only counted."""
    on_torch = partial(_torch_multi_head, *arguments, **options)
    need_weights = arguments[_NEED_WEIGHTS] if len(arguments) > _NEED_WEIGHTS else options.get("need_weights", True)
    if not need_weights or torch.overrides.has_torch_function(arguments):  # The latter comes back here.
        return on_torch()
    return serve(arguments[0] if arguments else options.get("query"), NEEDS_WEIGHTS, on_torch, on_torch)
