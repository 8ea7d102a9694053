"""Rotary embeddings and QK-norm. The C++ core checks the arguments."""

from foveal._api.libraries import run
from foveal._api.types import Array, CacheDType, Pairing
from foveal._operations.operation import Call, Operation
from foveal._operations.rope import QK_NORM_ROPE, ROPE, ROPE_AND_WRITE, ROPE_QK


def _rotate_pair(operation: Operation, q: Array, k: Array, call: Call) -> tuple[Array, Array]:
    out = call["out"]
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise ValueError(f"{operation.name}: out must be a pair of arrays for q and k, but is {type(out).__name__}")
    q, k = run(operation, {"operation": operation.name, "inputs": (q, k), **call}, q)
    return q, k


def rope(
    x: Array,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    pairing: Pairing = "half",
    out: Array | None = None,
) -> Array:
    """Turns pairs of each head's elements by their token's angles: (a, b) becomes (a cos - b sin, b cos + a sin).

    Args:
        x: [..., tokens, heads, dim], in float32, float16 or bfloat16, with any strides.
        cos: [rows, pairs], with each angle once, in any of those dtypes. Elements in no pair pass through.
        sin: Likewise.
        positions: Each token's row of the tables. It broadcasts to x.shape[:-2], and defaults to 0 .. tokens - 1.
        pairing: Pair j is the elements (j, j + pairs) for "half", (2j, 2j + 1) for "interleaved", and
            (j, j + dim / 2) for "half_head".
        out: Where to write the result, in a call that needs no gradient. It may be x.
    """
    call = {"operation": "rope", "inputs": (x,), "cos": cos, "sin": sin, "positions": positions, "pairing": pairing}
    return run(ROPE, call if out is None else call | {"out": (out,)}, x)[0]


def rope_qk(
    q: Array,
    k: Array,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    pairing: Pairing = "half",
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """`rope` of two arrays that differ only in their heads, in one launch."""
    return _rotate_pair(ROPE_QK, q, k, {"cos": cos, "sin": sin, "positions": positions, "pairing": pairing, "out": out})


def qk_norm_rope(
    q: Array,
    k: Array,
    q_weight: Array | None,
    k_weight: Array | None,
    cos: Array,
    sin: Array,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    positions: Array | None = None,
    pairing: Pairing = "half",
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """`rope_qk` after an RMS norm of each head, in one launch and with one rounding.

    A head becomes x / sqrt(mean(x ** 2) + eps) * (weight + weight_offset), in float32. Each weight is [dim], and one
    that is None leaves its array without a norm.
    """
    call = {
        "q_weight": q_weight,
        "k_weight": k_weight,
        "cos": cos,
        "sin": sin,
        "eps": eps,
        "weight_offset": weight_offset,
        "positions": positions,
        "pairing": pairing,
        "out": out,
    }
    return _rotate_pair(QK_NORM_ROPE, q, k, call)


def qk_norm_rope_and_cache(
    q: Array,
    k: Array,
    v: Array,
    q_weight: Array | None,
    k_weight: Array | None,
    cos: Array,
    sin: Array,
    key_cache: Array,
    value_cache: Array,
    slot_mapping: Array,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    positions: Array | None = None,
    pairing: Pairing = "half",
    kv_cache_dtype: CacheDType = "auto",
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    out: Array | None = None,
) -> Array:
    """`qk_norm_rope` of [tokens, heads, dim] arrays, then a write of k and v to caches of either layout, in one call.

    Returns the new q, and leaves k as it is. There is no gradient.
    """
    call = {
        "q": q,
        "k": k,
        "v": v,
        "key_cache": key_cache,
        "value_cache": value_cache,
        "slot_mapping": slot_mapping,
        "kv_cache_dtype": kv_cache_dtype,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "q_weight": q_weight,
        "k_weight": k_weight,
        "cos": cos,
        "sin": sin,
        "eps": eps,
        "weight_offset": weight_offset,
        "positions": positions,
        "pairing": pairing,
        "out": out,
    }
    return run(ROPE_AND_WRITE, call, q)[0]
