"""Wrong arguments to the cache and rotary operations are refused before any work, as in test_errors.py."""

import inspect
from math import inf, nan

import pytest
import torch
from torch import zeros

import foveal
from harness.errors import cases, indices, refusal
from harness.memory import POISON

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def poisoned(*shape):
    return torch.full(shape, POISON)


def good_arguments(operation):
    caches = {"key_cache": poisoned(3, 4, 2, 8), "value_cache": poisoned(3, 4, 2, 6)}
    if operation == "reshape_and_cache":
        caches = {"key_cache": poisoned(3, 2, 2, 4, 4), "value_cache": poisoned(3, 2, 6, 4)}
    everything = caches | {
        **dict.fromkeys(["q", "x"], zeros(5, 4, 8)),
        **dict.fromkeys(["k", "key"], zeros(5, 2, 8)),
        **dict.fromkeys(["v", "value"], zeros(5, 2, 6)),
        **dict.fromkeys(["cos", "sin"], zeros(9, 4)),
        **dict.fromkeys(["q_weight", "k_weight"], zeros(8)),
        "slot_mapping": torch.arange(5),
        "block_table": indices(5, 2),
        "seq_lens": indices(5),
        "key_caches": [caches["key_cache"]],
        "value_caches": [caches["value_cache"]],
        "src": zeros(7, 4, 2, 8),
        "dst": caches["key_cache"],
        "block_mapping": torch.tensor([[0, 1]]),
        "length": 4,
        "rotary_dim": 8,
    }
    names = inspect.signature(getattr(foveal, operation)).parameters
    return {name: value for name, value in everything.items() if name in names}, caches


def assert_refused(operation, changes, message):
    arguments, caches = good_arguments(operation)
    changes = {name: change(arguments) if callable(change) else change for name, change in changes.items()}
    with refusal(operation, message):
        getattr(foveal, operation)(**arguments | changes)
    assert all((cache == POISON).all() for cache in caches.values())


def fp8_caches(dtype=E4M3):
    return {"key_cache": zeros(3, 4, 2, 8, dtype=dtype), "value_cache": zeros(3, 4, 2, 6, dtype=dtype)}


CACHES = [
    ({"key_cache": None}, "key_cache must be a torch tensor like the first argument, but is NoneType"),
    ({"key_cache": zeros(3, 4, 2, 7)}, "key_cache must be [blocks, page, kv_heads, dim] = [3, 4, 2, 8], but is"),
    ({"value_cache": zeros(2, 4, 2, 6)}, "value_cache must be [blocks, page, kv_heads, dim_v] = [3, 4, 2, 6], but is"),
    (
        {"value_cache": zeros(3, 4, 2, 6).half()},
        "value_cache must have the dtype of key_cache, float32, but is float16",
    ),
    (fp8_caches(torch.float16), "key_cache must be float32 like the keys, or float8 or uint8, but is float16"),
    (fp8_caches(torch.float8_e4m3fnuz), "key_cache is float8, but"),
    ({"kv_cache_dtype": "int2"}, "must be 'auto', 'fp8', 'fp8_e4m3', 'fp8_e5m2', 'int8' or 'int4', but is 'int2'"),
    ({"kv_cache_dtype": "fp8"}, "key_cache must be float8_e4m3 or uint8 to suit kv_cache_dtype, but is float32"),
    (fp8_caches(E5M2) | {"kv_cache_dtype": "fp8"}, "or uint8 to suit kv_cache_dtype, but is float8_e5m2"),
    (fp8_caches() | {"k_scale": 0}, "k_scale must be positive and finite in float32, but is 0"),
    (fp8_caches() | {"v_scale": nan}, "v_scale must be positive and finite in float32, but is nan"),
    (fp8_caches() | {"v_scale": "1"}, "v_scale must be a number, but is '1'"),
    (fp8_caches() | {"k_scale": zeros(3)}, "k_scale must have one element or be [kv_heads] = [2], but is [3]"),
    (fp8_caches() | {"k_scale": indices(1)}, "k_scale must be float32, float16 or bfloat16, but is int32"),
]
SLOTS = [
    ({"slot_mapping": zeros(5)}, "slot_mapping must be int32 or int64, but is float32"),
    ({"slot_mapping": indices(6)}, "slot_mapping must be [tokens] or shorter, but is [6]"),
    ({"slot_mapping": indices(5, 1)}, "slot_mapping must be [tokens] or shorter, but is [5, 1]"),
    ({"key_cache": zeros(1, 4, 2, 8).expand(3, -1, -1, -1)}, "the elements of key_cache must not share memory"),
    ({"value_cache": lambda given: given["key_cache"][..., :6]}, "must not overlap"),
]
ROTATION = [
    ({"cos": zeros(9)}, "cos must be [rows, pairs], but is [9]"),
    ({"cos": indices(9, 4)}, "cos must be float32, float16 or bfloat16, but is int32"),
    ({"sin": zeros(9, 3)}, "sin must have the shape of cos, [9, 4], but is [9, 3]"),
    ({"sin": zeros(9, 4).half()}, "sin must be float32"),
    ({"cos": zeros(9, 8), "sin": zeros(9, 8)}, "cos may have dim / 2 pairs, each angle once, but is [9, 8]"),
    ({"cos": zeros(4, 4), "sin": zeros(4, 4)}, "without positions, cos needs a row for each token, but is [4, 4]"),
    ({"positions": zeros(5)}, "positions must be int32 or int64, but is float32"),
    ({"positions": indices(2, 5)}, "positions must broadcast to [..., tokens] = [5], but is [2, 5]"),
    ({"pairing": "neox"}, "pairing must be 'half', 'interleaved' or 'half_head', but is 'neox'"),
]
NORM = [
    ({"k": zeros(4, 2, 8)}, "q and k must have the same tokens, but are [5, 4, 8] and [4, 2, 8]"),
    ({"k": zeros(5, 2, 8).half()}, "k must have the dtype of q, float32, but is float16"),
    ({"q_weight": zeros(4, 8)}, "q_weight must be [dim] = [8], but is [4, 8]"),
    ({"k_weight": indices(8)}, "k_weight must be float32, float16 or bfloat16, but is int32"),
    ({"eps": -1}, "eps must be finite and not negative, but is -1"),
    ({"eps": None}, "eps must be a number, but is None"),
    ({"weight_offset": inf}, "weight_offset must be finite, but is inf"),
]
MAPPING = [
    ({"block_mapping": indices(2, 3)}, "block_mapping must be [pairs, 2], but is [2, 3]"),
    ({"block_mapping": zeros(1, 2)}, "block_mapping must be int32 or int64, but is float32"),
    ({"block_mapping": [[0, 1]]}, "block_mapping must be a torch tensor"),
    ({"block_mapping": torch.tensor([[0, 1], [2, 1]])}, "block_mapping has block 1 as a destination twice"),
]
CHAIN = (
    {"block_mapping": torch.tensor([[0, 1], [1, 2]])},
    "block_mapping has block 1 as both a source and a destination",
)


@cases(
    [
        *CACHES,
        *SLOTS,
        ({"key": zeros(1, 5, 2, 8)}, "key must be [tokens, heads, dim], but is [1, 5, 2, 8]"),
        ({"value": zeros(5, 1, 6)}, "key and value must have the same heads, but are [5, 2, 8] and [5, 1, 6]"),
        ({"key": lambda given: given["key_cache"].flatten(0, 1)[:5]}, "key_cache must not overlap an input"),
        (
            {"key_cache": zeros(3, 2, 2, 4, 4)},
            "key_cache must be [blocks, page, kv_heads, dim], but is [3, 2, 2, 4, 4]",
        ),
    ]
)
def test_the_flash_write(changes, message):
    assert_refused("reshape_and_cache_flash", changes, message)


@cases(
    [
        ({"key_cache": zeros(3, 4, 2, 8)}, "key_cache must be [blocks, kv_heads, dim / x, page, x]"),
        ({"key_cache": zeros(3, 2, 2, 4, 3)}, "where x divides dim 8, but is [3, 2, 2, 4, 3]"),
        ({"value_cache": zeros(3, 2, 4, 6)}, "value_cache must be [blocks, kv_heads, dim_v, page] = [3, 2, 6, 4], but"),
    ]
)
def test_the_split_write(changes, message):
    assert_refused("reshape_and_cache", changes, message)


@cases(
    [
        *MAPPING,
        CHAIN,
        ({"key_caches": zeros(3, 4)}, "key_caches must be a list, but is Tensor"),
        ({"value_caches": []}, "key_caches and value_caches must have the same length, but have 1 and 0"),
        ({"value_caches": [zeros(4, 4)]}, "every cache must have the same number of blocks"),
        ({"value_caches": [None]}, "value_caches[0] must be a torch tensor"),
        ({"value_caches": [zeros(())]}, "value_caches[0] must be [blocks, ...]"),
    ]
)
def test_copy_blocks(changes, message):
    assert_refused("copy_blocks", changes, message)


@cases(
    [
        *MAPPING,
        (CHAIN[0] | {"src": lambda given: given["dst"]}, CHAIN[1]),
        ({"src": zeros(7, 4, 2, 8).half()}, "dst must have the dtype of src, float16, but is float32"),
        ({"src": zeros(7, 4, 16)}, "src and dst may differ only in their number of blocks, but are [7, 4, 16] and"),
        ({"src": lambda given: given["dst"][1:]}, "dst must be src itself or lie apart from it"),
    ]
)
def test_swap_blocks(changes, message):
    assert_refused("swap_blocks", changes, message)


@cases(
    [
        *CACHES,
        ({"q": zeros(1, 5, 4, 8)}, "q must be [tokens, heads, dim], but is [1, 5, 4, 8]"),
        ({"q": zeros(5, 3, 8)}, "kv_heads must divide heads, but q [5, 3, 8] has 3 heads"),
        ({"q": zeros(5, 4, 577)}, "dim must be from 1 to 576"),
        (
            {"key_cache": zeros(3, 4, 8)},
            "key_cache must be [blocks, page, kv_heads, dim] or [blocks, kv_heads, dim / x",
        ),
        ({"value_cache": zeros(3)}, "value_cache must have 4 axes, but is [3]"),
        ({"block_table": indices(4, 2)}, "with 5 sequences, one for each token of q, but is [4, 2]"),
        ({"block_table": zeros(5, 2)}, "block_table must be int32 or int64, but is float32"),
        ({"seq_lens": indices(6)}, "seq_lens must be [sequences] = [5], but is [6]"),
        ({"cu_seqlens_q": indices(3)}, "with 2 sequences as in cu_seqlens_q, but is [5, 2]"),
        ({"max_seqlen_q": -1}, "max_seqlen_q must not be negative"),
        ({"window": (-1, 0)}, "the left side of window must not be negative"),
        ({"sinks": zeros(2)}, "sinks must be [heads] = [4], but is [2]"),
        ({"out": zeros(5, 4, 8)}, "out must be"),
        ({"out": lambda given: given["value_cache"].flatten()[:120].view(5, 4, 6)}, "shares memory with value_cache"),
        ({"q": zeros(5, 4, 8, requires_grad=True), "out": zeros(5, 4, 6)}, "out= is for inference"),
    ]
)
def test_paged_attention(changes, message):
    assert_refused("paged_attention", changes, message)


@cases(
    [
        *ROTATION,
        ({"x": zeros(5, 8)}, "x must be [..., tokens, heads, dim], but is [5, 8]"),
        ({"x": zeros(5, 4, 9), "pairing": "half_head"}, "pairing half_head needs an even dim, but x is [5, 4, 9]"),
        ({"out": zeros(5, 4, 6)}, "out must have the shape of x, [5, 4, 8], but is [5, 4, 6]"),
        ({"x": (x := zeros(6, 4, 8))[:5], "out": x[1:]}, "out must not overlap an input, but shares memory with x"),
        ({"x": zeros(5, 4, 8, requires_grad=True), "out": zeros(5, 4, 8)}, "out= is for inference"),
        ({"cos": zeros(9, 4, requires_grad=True)}, "cos requires a gradient, but only"),
    ]
)
def test_rope(changes, message):
    assert_refused("rope", changes, message)


@cases(
    [
        *ROTATION,
        *NORM,
        ({"k": zeros(5, 2, 10)}, "q and k must have the same dim, but are [5, 4, 8] and [5, 2, 10]"),
        ({"out": zeros(2, 5, 4, 8)}, "out must be a pair of arrays for q and k, but is Tensor"),
        ({"out": (zeros(5, 4, 8), None)}, "out[1] must be a torch tensor"),
        ({"k": lambda given: given["q"][:, :2], "out": lambda given: (given["q"], zeros(5, 2, 8))}, "memory with k"),
    ]
)
def test_qk_norm_rope(changes, message):
    assert_refused("qk_norm_rope", changes, message)


@cases([*ROTATION, *NORM, *CACHES, *SLOTS])
def test_the_fused_call(changes, message):
    assert_refused("qk_norm_rope_and_cache", changes, message)


@cases(
    [
        ({"length": -1}, "length must be an integer and not negative, but is -1"),
        ({"rotary_dim": 7}, "rotary_dim must be an even integer and not negative, but is 7"),
        ({"base": 0}, "base must be over 1 and finite, but is 0"),
        ({"base": 5e5, "scaling": {"rope_theta": 1e6}}, "base is 500000.0, but the rope_theta of scaling is 1000000.0"),
        ({"scaling": "yarn"}, "scaling must be a dict or None, but is str"),
        ({"scaling": {"rope_type": "cubic"}}, "the rope_type of scaling must be one of"),
        ({"scaling": {"factor": 2}}, "scaling has factor=2, which rope_type 'default' does not take"),
        ({"scaling": {"rope_type": "linear"}}, "factor must be a number, but is None"),
        ({"scaling": {"rope_type": "linear", "factor": 0}}, "factor must be positive and finite, but is 0"),
        ({"scaling": {"rope_type": "yarn", "factor": 2}}, "original_max_position_embeddings must be a number"),
        ({"like": 3}, "like must be a torch tensor or a NumPy array, but is int"),
    ]
)
def test_rope_tables(changes, message):
    assert_refused("rope_tables", changes, message)


@pytest.mark.parametrize("operation", ["paged_attention", "qk_norm_rope_and_cache"])
def test_a_gradient_is_refused_only_when_it_is_asked_for(operation):
    arguments, _ = good_arguments(operation)
    out = getattr(foveal, operation)(**arguments | {"q": zeros(5, 4, 8, requires_grad=True)})
    with pytest.raises(NotImplementedError, match=f"{operation} has no gradient"):
        out.sum().backward()
