"""The attention operations. The C++ core checks their arguments."""

from collections.abc import Sequence
from typing import Any

from foveal._api.functions import trace
from foveal._api.functions.block_mask import as_mask_mod
from foveal._api.libraries import run
from foveal._api.types import Align, Array, MaskMod, Precision, ScoreMod, Window
from foveal._operations.attention import ATTENTION, VARLEN
from foveal._operations.merge import MERGE
from foveal._operations.operation import is_set


def _with_block_mask(mask_mod: MaskMod | None, block_mask: Any, q: Any, k: Any) -> MaskMod | None:
    if getattr(q, "ndim", 0) != 4 or getattr(k, "ndim", 0) != 4 or not (mask_mod is None or callable(mask_mod)):
        return mask_mod  # The call is refused for that.
    of_blocks = as_mask_mod("attention", block_mask, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]), q)
    return of_blocks if mask_mod is None else lambda *indices: of_blocks(*indices) & mask_mod(*indices)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    mask: Array | None = None,
    key_start: Array | None = None,
    key_end: Array | None = None,
    align: Align = "bottom_right",
    q_offset: int | Array | None = None,
    dropout_p: float = 0.0,
    seed: int | Array | None = None,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    indices: Array | None = None,
    index_block: int = 1,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    block_mask: Any = None,
    precision: Precision = "full",
    deterministic: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """Computes softmax(scale * q k^T) v for each head, in memory linear in the length.

    With torch, gradients reach q, k, v, a floating mask and sinks, from the output and from the log-sum-exp.

    Args:
        q: [batch, seq_q, heads, dim], in float32, float16 or bfloat16, with any strides.
        k: [batch, seq_k, kv_heads, dim], where kv_heads divides heads.
        v: [batch, seq_k, kv_heads, dim_v].
        causal: Hides the keys after the one that a query sits on.
        mask: Broadcasts to [batch, heads, seq_q, seq_k]. False or -inf hides a key; other numbers add to its score.
        key_start: [batch] indices. Hides the keys before these.
        key_end: [batch] indices. Hides the keys from these on.
        align: Whether the last query sits on the last key, or the first on the first.
        q_offset: A number or [batch] indices: query i sits on key i + q_offset, whatever `align` says.
        dropout_p: The chance that a weight is set to 0 after the softmax. The others are divided by 1 - dropout_p.
        seed: Chooses what dropout drops: a 64-bit integer, or an int32 or int64 array of one element on q's device.
            By default it is drawn from torch's generator for that device, or from NumPy's global one.
        scale: Multiplies q . k. The default is dim ** -0.5.
        window: (left, right): a query on key p sees keys p - left to p + right. None leaves a side open.
        softcap: Turns each score s into softcap * tanh(s / softcap).
        alibi_slopes: [heads] or [batch, heads]. Takes slope * distance from each score.
        sinks: [heads]. One more logit in each row's softmax, with no value.
        indices: [batch, seq_q, count] or [batch, seq_q, kv_heads, count]. Hides all keys but those that each query
            lists, in any order. A negative entry is filler. Time and memory follow count, and not seq_k.
        index_block: Entry n of `indices` shows the keys from n * index_block up to (n + 1) * index_block.
        score_mod: (score, b, h, q_idx, kv_idx) gives a visible key's new score, as in FlexAttention. It may read
            tensors, which get gradients.
        mask_mod: (b, h, q_idx, kv_idx) gives whether a key is visible. Blocks that it hides are skipped.
        block_mask: From foveal's `create_block_mask` or torch's. It applies on top of mask_mod.
        precision: "half" lets float32 inputs be rounded to float16 for the matrix units. "8bit" lets the CPU and CUDA
            multiply in 8 bits where that is faster, in a call that needs no gradient.
        deterministic: Makes the gradients repeat bit for bit. So does torch's deterministic mode.
        return_lse: Also returns each row's log-sum-exp, float32 [batch, heads, seq_q].
        out: Where to write the output, in a call that needs no gradient.

    Returns:
        The output, [batch, seq_q, heads, dim_v], of q's kind and dtype; or (output, log-sum-exp). A row that sees no
        key gives 0.
    """
    call = {
        "q": q,
        "k": k,
        "v": v,
        "mask": mask,
        "align": align,
        "dropout_p": dropout_p,
        "causal": causal,
        "scale": scale,
        "window": window,
        "precision": precision,
        "deterministic": deterministic,
        "return_lse": return_lse is not False and is_set("attention", "return_lse", return_lse),
    }
    # Each entry costs a small call time, so those that are seldom set are left out.
    if key_start is not None or key_end is not None or q_offset is not None or seed is not None:
        call |= {"key_start": key_start, "key_end": key_end, "q_offset": q_offset, "seed": seed}
    if softcap is not None or alibi_slopes is not None or sinks is not None or out is not None:
        call |= {"softcap": softcap, "alibi_slopes": alibi_slopes, "sinks": sinks, "out": out}
    if block_mask is not None:
        mask_mod = _with_block_mask(mask_mod, block_mask, q, k)
    if indices is not None:
        call |= {"indices": indices, "index_block": index_block}
    if score_mod is not None or mask_mod is not None:
        call |= trace("attention", score_mod, mask_mod, q, k)
    results = run(ATTENTION, call, q)
    return results[:2] if return_lse else results[0]


def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    causal: bool = False,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    align: Align = "bottom_right",
    dropout_p: float = 0.0,
    seed: int | Array | None = None,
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
    """Computes `attention` within each of several sequences that are packed end to end.

    q is [tokens, heads, dim], and k and v likewise. Sequence b has the queries from cu_seqlens_q[b] up to
    cu_seqlens_q[b + 1], and the keys that cu_seqlens_k gives it. Queries in no sequence see no key. The log-sum-exp
    is [heads, tokens]. The max_seqlen arguments are hints that change no result. `indices` is [tokens, count] or
    [tokens, kv_heads, count], and counts from the first key of each query's own sequence.
    """
    call = {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "align": align,
        "dropout_p": dropout_p,
        "seed": seed,
        "causal": causal,
        "scale": scale,
        "window": window,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "precision": precision,
        "deterministic": deterministic,
        "return_lse": return_lse is not False and is_set("attention_varlen", "return_lse", return_lse),
        "out": out,
    }
    if indices is not None:
        call |= {"indices": indices, "index_block": index_block}
    if score_mod is not None or mask_mod is not None:
        call |= trace("attention_varlen", score_mod, mask_mod, q, k)
    results = run(VARLEN, call, q)
    return results[:2] if return_lse else results[0]


def merge_attention(outs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """Combines attention over disjoint sets of keys into (output, log-sum-exp) over all of them.

    The parts are all dense or all packed. Sinks count in the log-sum-exp, so give them to one part only.
    """
    for name, parts in ("outs", outs), ("lses", lses):
        if not isinstance(parts, list | tuple):
            raise ValueError(f"merge_attention: {name} must be a list, but is {type(parts).__name__}")
        if not parts:
            raise ValueError(f"merge_attention: {name} must have at least one part, but is empty")
    out, lse = run(MERGE, {"outs": outs, "lses": lses}, outs[0])
    return out, lse
