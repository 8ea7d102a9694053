"""Leads torch's Python functions to those in functions.py.

The stubs here become the code of torch's functions. They then have torch's globals and defaults, and so import for
themselves.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch.nested._internal.sdpa import jagged_scaled_dot_product_attention
from torch.nn.attention.bias import CausalBias
from torch.nn.attention.flex_attention import flex_attention

from foveal._patch import functions  # noqa: F401  (It copies torch's functions, before they are changed.)
from foveal._patch.replace import never_compiled, replace_code


def _flex_attention(  # type: ignore[no-untyped-def]
    query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, *, return_aux
):
    from foveal._patch.functions import flex_attention

    arguments = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
    return flex_attention(*arguments, return_aux=return_aux)


def _causal_bias(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa):  # type: ignore[no-untyped-def]
    from foveal._patch.functions import causal_bias

    return causal_bias(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


@never_compiled
def _jagged(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa):  # type: ignore[no-untyped-def]
    from foveal._patch.functions import jagged

    return jagged(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


@never_compiled
def _multi_head_attention_forward(*arguments: Any, **options: Any) -> Any:
    from foveal._patch.functions import multi_head_attention_forward

    return multi_head_attention_forward(*arguments, **options)


def install(undo: ExitStack) -> None:
    replace_code(undo, flex_attention, _flex_attention)
    replace_code(undo, CausalBias._dispatch, _causal_bias)
    replace_code(undo, jagged_scaled_dot_product_attention, _jagged)
    replace_code(undo, torch.nn.functional.multi_head_attention_forward, _multi_head_attention_forward)
