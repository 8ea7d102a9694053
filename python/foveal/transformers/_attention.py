"""The attention function, which transformers calls once in each layer."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.utils.import_utils import is_tracing

from foveal._api.attention import merge_attention
from foveal._api.types import Precision
from foveal._arrays import torch as adapter
from foveal._dropins import small_sdpa
from foveal._operations.attention import ATTENTION, VARLEN
from foveal._operations.operation import Call
from foveal._torch import dispatch
from foveal.transformers import _chosen as chosen
from foveal.transformers._batching import continue_batch
from foveal.transformers._boundaries import Boundaries, boundaries_for
from foveal.transformers._integer_cache import Stored, attend_stored
from foveal.transformers._lazy_mask import LazyMask
from foveal.transformers._pattern import Pattern, same_sequence, within_sequences

# Keywords that change the result, and what they ask for.
_REFUSED = {
    "output_attentions": "the attention weights, which are never formed",
    "head_mask": "a mask on the attention weights, which are never formed",
    "block_table": "a cache write that transformers leaves to its flash implementations",
}


def _refuse_unsupported(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    for name in _REFUSED:
        if name in keywords and keywords[name] is not None and keywords[name] is not False:
            raise NotImplementedError(
                f'attn_implementation="foveal": {type(module).__name__} passes {name}, and so asks for '
                f'{_REFUSED[name]}; use attn_implementation="eager"'
            )


def _pattern(module: torch.nn.Module, mask: Tensor | None, sizes: tuple[int, ...], keywords: dict[str, Any]) -> Pattern:
    """As in eager attention, a mask says everything. Only without one do the layer's own settings count."""
    if isinstance(mask, LazyMask):
        return mask.pattern_for(*sizes)
    if mask is not None:
        return Pattern(mask=mask)
    causal, window = keywords.get("is_causal"), keywords.get("sliding_window")
    if causal is None:
        causal = getattr(module, "is_causal", False) and not getattr(module, "_foveal_ignores_is_causal", False)
    if window and not causal and hasattr(module, "_foveal_role"):
        window = None  # A model's layer that is given no mask sees every key, as in DiffusionGemma's decoder.
    left, right = window if isinstance(window, tuple) else (window, window)
    return Pattern(left=left - 1 if left else None, right=0 if causal else right - 1 if right else None)


def _combine(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Either may be boolean or additive."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else torch.where(first, second, -torch.inf)
    return _combine(second, first) if second.dtype == torch.bool else first + second


def _in_one_dtype(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if (lower := adapter.autocast_dtype(query)) is not None:
        query, key, value = (adapter.cast(x, lower) for x in (query, key, value))
    if query.dtype == key.dtype == value.dtype:
        return query, key, value
    dtype = torch.promote_types(torch.promote_types(query.dtype, key.dtype), value.dtype)
    return query.to(dtype), key.to(dtype), value.to(dtype)


def _with_boundaries(
    pattern: Pattern, given: Boundaries, sizes: tuple[int, int, int], batched: bool
) -> tuple[Pattern, Boundaries | None]:
    """Adds the caller's boundaries to the pattern. They are given back if the pattern cannot hold them."""
    (cu_seqlens_q, cu_seqlens_k), (_, queries, keys) = given, sizes
    if pattern.cu_seqlens is not None:  # A boundary that both name only adds an empty sequence.
        return pattern._replace(cu_seqlens=torch.cat([pattern.cu_seqlens, cu_seqlens_k]).sort().values), None
    if pattern.queries_sliced:
        return pattern._replace(cu_seqlens=cu_seqlens_k), None
    if queries < keys and not batched:
        only_queries = cu_seqlens_q[-1] == cu_seqlens_k[-1]
        if only_queries.is_meta or is_tracing(only_queries) or only_queries:
            if pattern.function is not None:
                pattern = Pattern(mask=pattern.visible(*sizes, cu_seqlens_q.device))
            own, described = pattern.within_own_sequence(cu_seqlens_q, *sizes), same_sequence(*given, *sizes)
            return pattern._replace(mask=_combine(pattern.mask, torch.where(only_queries, own, described))), None
    return pattern, given


def _as_ordinary_sdpa(q: Tensor, k: Tensor, v: Tensor, options: Call) -> Tensor | None:
    """For a call that at most a window hides keys from. SDPA's route costs the host less, which a decoding step shows.

    Gives None if that route does not take the call.
    """
    if is_compiling() or type(q) is not Tensor or "precision" in options:
        return None
    (left, right), queries = options["window"], q.shape[2]
    if left is not None or right or options["softcap"] is not None or options["sinks"] is not None:
        return None
    causal = right == 0 and queries > 1  # A single query is the last, and sees every key.
    # SDPA aligns its triangle at the top, and gives a contiguous query an output with the heads first.
    if (causal and queries != k.shape[2]) or (queries > 1 and q.is_contiguous()):
        return None
    out: Tensor | None = small_sdpa.attend(q, k, v, None, options["dropout_p"], causal, options["scale"], True)
    return out


def _run(
    tensors: tuple[Tensor, Tensor, Tensor],
    pattern: Pattern,
    boundaries: Boundaries | None,
    keywords: dict[str, Any],
    options: Call,
    lse: bool,
) -> Any:
    """Makes a packed call where sequences are all that hides keys, and otherwise a dense one."""
    q, k, v = tensors
    mask, cu_seqlens, function = pattern.mask, pattern.cu_seqlens, pattern.function
    if keywords.get("position_bias") is not None:
        mask = _combine(mask, keywords["position_bias"])
    dense_only = mask, function, pattern.key_start, pattern.key_end, pattern.q_offset, pattern.indices
    plain = not lse and all(value is None for value in dense_only)

    if cu_seqlens is not None:
        boundaries = pattern.query_boundaries(cu_seqlens, q.shape[2], k.shape[2]), cu_seqlens
    if boundaries is not None:
        if plain:
            call = {name: x.transpose(1, 2).flatten(0, 1) for name, x in zip("qkv", tensors, strict=True)}
            call |= {"cu_seqlens_q": boundaries[0], "cu_seqlens_k": boundaries[1]}
            out = dispatch.run(VARLEN, call | options, q)[0]
            return out.unflatten(0, (q.shape[0], q.shape[2]))
        function = within_sequences(function, *boundaries, q.shape[0], q.shape[2], k.shape[2])
    elif plain and (out := _as_ordinary_sdpa(q, k, v, options)) is not None:
        return out.transpose(1, 2)
    if function is not None:
        options = options | function._asdict()
    keys = {"mask": mask, "key_start": pattern.key_start, "key_end": pattern.key_end, "q_offset": pattern.q_offset}
    if pattern.indices is not None:
        options = options | chosen.as_arguments(pattern, k, v)
    results = dispatch.run(
        ATTENTION, {"q": q, "k": k, "v": v, "heads_first": True, "return_lse": lse, **keys, **options}, q
    )
    return (results[0].transpose(1, 2), results[1]) if lse else results[0].transpose(1, 2)


def _with_compressed_keys(
    part: tuple[Tensor, Tensor], tensors: tuple[Tensor, Tensor, Tensor], pattern: Pattern, options: Call
) -> Tensor:
    """Merges the output and log-sum-exp of a window, which has the sinks, with attention over these further keys."""
    other = _run(tensors, pattern, None, {}, options | {"window": None, "sinks": None}, lse=True)
    out: Tensor = merge_attention([part[0], other[0]], [part[1], other[1]])[0]
    return out


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    foveal_precision: Precision = "full",
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, seq, dim], and gives [batch, seq, heads, dim_v] and no weights."""
    _refuse_unsupported(module, keywords)
    if batched := keywords.get("read_index") is not None:
        key, value, keywords = continue_batch(module, key, value, keywords)
        attention_mask = None  # Any that the model built knows nothing of the cache.
    (batch, _, queries, _), (key_batch, _, keys, _) = query.shape, key.shape
    if batch != key_batch:  # Eager attention broadcasts, as over the learnt queries that a resampler has once.
        batch = key_batch if batch == 1 else batch
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
    compressed = None
    if (window_mask := keywords.get(chosen.WINDOW)) is not None:
        if window_mask.shape[-1] < keys:
            compressed = chosen.compressed_pattern(attention_mask, keywords)
        attention_mask, keys = window_mask, window_mask.shape[-1]
    sizes = batch, queries, keys
    pattern, boundaries = _pattern(module, attention_mask, sizes, keywords), None
    pattern = chosen.with_chosen_keys(module, pattern, attention_mask is not None, sizes, keywords)
    packed = "cu_seq_lens_q" in keywords or "cu_seq_lens_k" in keywords
    if packed and (given := boundaries_for(module, sizes, keywords)) is not None:
        given = given[0].to(query.device), given[1].to(query.device)
        pattern, boundaries = _with_boundaries(pattern, given, sizes, batched)
    token_sinks = keywords.get("sinks")  # [batch, heads, seq, 1], where s_aux has one for each head
    window, softcap, sinks = (pattern.left, pattern.right), keywords.get("softcap"), keywords.get("s_aux")
    options = {"scale": scaling, "window": window, "softcap": softcap, "sinks": sinks, "dropout_p": dropout}
    if foveal_precision != "full":
        options["precision"] = foveal_precision
    if isinstance(key, Stored) and isinstance(value, Stored):
        return attend_stored(query, key, value, pattern, keywords, options), None
    q, k, v = _in_one_dtype(query, key, value)
    if compressed is not None:
        part = _run((q, k[:, :, :keys], v[:, :, :keys]), pattern, boundaries, keywords, options, lse=True)
        out = _with_compressed_keys(part, (q, k[:, :, keys:], v[:, :, keys:]), compressed, options)
    elif token_sinks is not None:
        out, lse = _run((q, k, v), pattern, boundaries, keywords, options, lse=True)
        out = (out * (lse[..., None] - token_sinks).sigmoid().transpose(1, 2)).to(v.dtype).contiguous()
    else:
        out = _run((q, k, v), pattern, boundaries, keywords, options, lse=False)
    return (out.to(value.dtype) if v is not value and v.dtype.itemsize > value.dtype.itemsize else out), None


def attend_in_8_bits(module: torch.nn.Module, *arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
    if adapter.requires_gradient(*arguments, *keywords.values()):
        raise ValueError(
            f'attn_implementation="foveal_8bit" is for inference, but the inputs of {type(module).__name__} require a '
            'gradient; call the model under torch.no_grad(), or train it after set_attn_implementation("foveal")'
        )
    return attend(module, *arguments, foveal_precision="8bit", **keywords)
