"""Attention kernels with one API and one set of results on the CPU, CUDA and Metal."""

import importlib
from typing import TYPE_CHECKING, Any

from foveal import compute
from foveal import transformers as transformers  # not in __all__, where it would shadow the real one
from foveal._api.attention import attention, attention_varlen, merge_attention
from foveal._api.cache import (
    cache_row_bytes,
    copy_blocks,
    paged_attention,
    reshape_and_cache,
    reshape_and_cache_flash,
    swap_blocks,
)
from foveal._api.functions.block_mask import create_block_mask
from foveal._api.rope import qk_norm_rope, qk_norm_rope_and_cache, rope, rope_qk
from foveal._api.rope_tables import rope_tables
from foveal._api.runtime import get_num_threads, set_num_threads, synchronize

if TYPE_CHECKING:
    from foveal import distributed as distributed
    from foveal import flash_attn as flash_attn
    from foveal._dropins.flex import flex_attention as flex_attention
    from foveal._dropins.sdpa import scaled_dot_product_attention as scaled_dot_product_attention
    from foveal._patch import patch as patch

__version__ = "0.1.0"
__all__ = [
    "attention",
    "attention_varlen",
    "cache_row_bytes",
    "compute",
    "copy_blocks",
    "create_block_mask",
    "get_num_threads",
    "merge_attention",
    "paged_attention",
    "qk_norm_rope",
    "qk_norm_rope_and_cache",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rope",
    "rope_qk",
    "rope_tables",
    "set_num_threads",
    "swap_blocks",
    "synchronize",
]

# These import torch, so they are loaded on first use, and `from foveal import *` leaves them out.
_LAZY = {
    "distributed": "distributed",
    "flash_attn": "flash_attn",
    "flex_attention": "_dropins.flex",
    "patch": "_patch",
    "scaled_dot_product_attention": "_dropins.sdpa",
}

if not TYPE_CHECKING:  # A checker would take any name for valid.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'foveal' has no attribute {name!r}")
        module = importlib.import_module(f"foveal.{_LAZY[name]}")
        globals()[name] = module if _LAZY[name] == name else getattr(module, name)
        return globals()[name]
