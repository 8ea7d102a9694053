"""The paged cache: writing it, moving its blocks, and attending over it. The C++ core checks the arguments."""

from collections.abc import Sequence
from typing import Any, overload

from foveal import _core
from foveal._api.functions import trace
from foveal._api.libraries import run
from foveal._api.types import Array, CacheDType, CacheFormat, IntegerFormat, MaskMod, Precision, ScoreMod, Window
from foveal._operations.attention import PAGED
from foveal._operations.cache import COPY_BLOCKS, SWAP_BLOCKS, WRITE_FLASH, WRITE_SPLIT
from foveal._operations.operation import Operation, is_set

_WRITE_ARGUMENTS = "key", "value", "key_cache", "value_cache", "slot_mapping", "kv_cache_dtype", "k_scale", "v_scale"


def _write(operation: Operation, *arguments: Any) -> None:
    run(operation, dict(zip(_WRITE_ARGUMENTS, arguments, strict=True)), arguments[0])


@overload
def cache_row_bytes(dim: int, kv_cache_dtype: CacheFormat) -> int: ...
@overload
def cache_row_bytes(dim: int, kv_cache_dtype: tuple[IntegerFormat, IntegerFormat]) -> tuple[int, int]: ...
def cache_row_bytes(dim: int, kv_cache_dtype: CacheDType) -> Any:
    """The last axis of a uint8 cache for heads of `dim` columns. A pair of formats gives a pair of sizes."""
    return _core.cache_row_bytes(dim, kv_cache_dtype)


# What torch.compiler.assume_constant_result sets, without importing torch
cache_row_bytes._dynamo_marked_constant = True  # type: ignore[attr-defined]


def reshape_and_cache(
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slot_mapping: Array,
    kv_cache_dtype: CacheDType = "auto",
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    interleaved_v: bool = False,
) -> None:
    """Writes tokens into caches of the split layout.

    Args:
        key: [tokens, kv_heads, dim], with any strides.
        value: [tokens, kv_heads, dim_v].
        key_cache: [blocks, kv_heads, dim / x, page, x], in the dtype of key, or float8 or uint8.
        value_cache: [blocks, kv_heads, dim_v, page].
        slot_mapping: Token t goes to slot slot_mapping[t], which is block * page + offset, unless that is negative.
            There may be fewer slots than tokens.
        kv_cache_dtype: What a uint8 cache holds. "auto" goes by the cache's dtype, and takes uint8 for e4m3.
        k_scale: An fp8 cache stores key / k_scale. A number, or an array with one element or one for each head.
        v_scale: Likewise for the values.
        interleaved_v: vLLM's switch for a layout that foveal does not have. It must be False.
    """
    if is_set("reshape_and_cache", "interleaved_v", interleaved_v):
        raise NotImplementedError(
            f"reshape_and_cache: interleaved_v must be False, but is {interleaved_v!r}; "
            "foveal keeps a split cache's values as [blocks, kv_heads, dim_v, page]"
        )
    _write(WRITE_SPLIT, key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale)


def reshape_and_cache_flash(
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slot_mapping: Array,
    kv_cache_dtype: CacheDType = "auto",
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
) -> None:
    """`reshape_and_cache` for caches that are [blocks, page, kv_heads, dim] and [blocks, page, kv_heads, dim_v].

    With a kv_cache_dtype of "int8" or "int4", or a pair of those for the keys and the values, the caches are uint8 and
    their last axis is `cache_row_bytes`. Each row holds its own scales, so k_scale and v_scale have no part.
    """
    _write(WRITE_FLASH, key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale)


def copy_blocks(key_caches: Sequence[Array], value_caches: Sequence[Array], block_mapping: Array) -> None:
    """Copies blocks within each cache of two lists, which have one for each layer.

    block_mapping is [pairs, 2] of (source, destination), on the caches' device or on the host. A source may repeat.
    Destinations are distinct, and are not sources.
    """
    for name, caches in ("key_caches", key_caches), ("value_caches", value_caches):
        if not isinstance(caches, list | tuple):
            raise ValueError(f"copy_blocks: {name} must be a list, but is {type(caches).__name__}")
    call = {"key_caches": key_caches, "value_caches": value_caches, "block_mapping": block_mapping}
    run(COPY_BLOCKS, call, block_mapping)


def swap_blocks(src: Array, dst: Array, block_mapping: Array) -> None:
    """Copies blocks of `src` to `dst`, on one device or between a device and the host.

    block_mapping is [pairs, 2] of (source, destination), and is on the host if either cache is. A copy to or from
    pinned memory is queued on the current stream, and is complete only after `foveal.synchronize()`.
    """
    run(SWAP_BLOCKS, {"src": src, "dst": dst, "block_mapping": block_mapping}, src)


def paged_attention(
    q: Array,
    key_cache: Array,
    value_cache: Array,
    block_table: Array,
    seq_lens: Array,
    *,
    causal: bool = True,
    cu_seqlens_q: Array | None = None,
    max_seqlen_q: int | None = None,
    share_prefixes: bool = False,
    kv_cache_dtype: CacheDType = "auto",
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    indices: Array | None = None,
    index_block: int = 1,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    precision: Precision = "full",
    deterministic: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """Computes `attention` for each sequence over its keys in a paged cache. There is no gradient.

    Args:
        q: [tokens, heads, dim]. A sequence's queries sit on its last keys.
        key_cache: In either layout; see `reshape_and_cache` and `reshape_and_cache_flash`, as for the formats.
        value_cache: In the same layout. It may be a view of key_cache.
        block_table: [sequences, pages]. Key j of sequence b is in slot j % page of block block_table[b, j // page].
        seq_lens: [sequences]. The keys of each, its queries' own included.
        cu_seqlens_q: [sequences + 1]. Where each sequence's queries start. Without it, each has one.
        max_seqlen_q: A hint that changes no result.
        share_prefixes: Sequences whose tables begin with the same pages read those pages once. The groups are found
            from the table at each call, and the result is the same up to rounding.
        indices: [tokens, count] or [tokens, kv_heads, count]. The keys that each query has chosen, by their places in
            its sequence and not by their slots.
        deterministic: Makes each sequence's result independent of the rest of the batch, bit for bit.

    Returns:
        The output, [tokens, heads, dim_v]; or with return_lse (output, log-sum-exp), which is [heads, tokens].
    """
    call = {
        "q": q,
        "key_cache": key_cache,
        "value_cache": value_cache,
        "block_table": block_table,
        "seq_lens": seq_lens,
        "kv_cache_dtype": kv_cache_dtype,
        "causal": causal,
        "scale": scale,
        "window": window,
        "precision": precision,
        "deterministic": deterministic,
        "return_lse": return_lse is not False and is_set("paged_attention", "return_lse", return_lse),
    }
    # Each entry costs a small call time, so those that a plain decoding step does not set are left out.
    if cu_seqlens_q is not None or max_seqlen_q is not None or k_scale is not None or v_scale is not None:
        call |= {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q, "k_scale": k_scale, "v_scale": v_scale}
    if softcap is not None or alibi_slopes is not None or sinks is not None or out is not None:
        call |= {"softcap": softcap, "alibi_slopes": alibi_slopes, "sinks": sinks, "out": out}
    if share_prefixes is not False:
        call["share_prefixes"] = share_prefixes
    if indices is not None:
        call |= {"indices": indices, "index_block": index_block}
    if score_mod is not None or mask_mod is not None:
        call |= trace("paged_attention", score_mod, mask_mod, q)
    results = run(PAGED, call, q)
    return results if return_lse else results[0]
