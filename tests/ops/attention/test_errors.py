"""Wrong arguments are refused before any work, in words that give the operation, the rule and what arrived."""

from math import inf, nan

import numpy as np
import pytest
import torch
from torch import zeros

import foveal
from harness.errors import cases, indices, refusal
from harness.memory import POISON


def dense_arguments():
    return {"q": zeros(2, 3, 4, 8), "k": zeros(2, 5, 2, 8), "v": zeros(2, 5, 2, 6)}


def packed_arguments():
    boundaries = {"cu_seqlens_q": torch.tensor([0, 1, 3]), "cu_seqlens_k": torch.tensor([0, 2, 5])}
    return {name: x[0] for name, x in dense_arguments().items()} | boundaries


COMMON = [
    ({"q": [1.0]}, "q must be a torch tensor or a NumPy array, but is list"),
    ({"k": None}, "k must be a torch tensor like the first argument, but is NoneType"),
    ({"v": np.zeros(3)}, "v must be a torch tensor like the first argument, but is ndarray"),
    ({"v": zeros(3, device="meta")}, "v must be on the CPU, a CUDA device or MPS, but is on meta"),
    ({"v": zeros(3).to_sparse()}, "v must be a dense tensor in memory"),
    ({"k": zeros([1] * 9)}, "k has too many axes: 9"),
    ({"k": zeros(3, dtype=torch.float64)}, "k is float64, but values must be float32, float16 or bfloat16"),
    ({"k": zeros(3, dtype=torch.complex64)}, "k is complex64, but"),
    ({"causal": "yes"}, "causal must be True or False, but is 'yes'"),
    ({"causal": zeros(3, 5)}, "causal must be True or False, but is"),
    ({"deterministic": None}, "deterministic must be True or False, but is None"),
    ({"align": "left"}, "align must be 'bottom_right' or 'top_left', but is 'left'"),
    ({"precision": 16}, "precision must be 'full', 'half' or '8bit', but is 16"),
    ({"scale": "1"}, "scale must be a number, but is '1'"),
    ({"scale": nan}, "scale must be finite in float32, but is nan"),
    ({"scale": 1e39}, "scale must be finite in float32, but is 1e+39"),
    ({"softcap": 0.0}, "softcap must be positive and finite in float32, but is 0"),
    ({"softcap": -1}, "softcap must be positive and finite in float32, but is -1"),
    ({"softcap": inf}, "softcap must be positive and finite in float32, but is inf"),
    ({"window": 4}, "window must be a pair (left, right), but is 4"),
    ({"window": (1, 2, 3)}, "window must be a pair (left, right), but is (1, 2, 3)"),
    ({"window": (1.5, 0)}, "the left side of window must be an integer, but is 1.5"),
    ({"window": (-1, -1)}, "the left side of window must not be negative, but is -1; leave it out (None)"),
    ({"window": (0, -2), "causal": True}, "the right side of window must not be negative, but is -2"),
    ({"alibi_slopes": zeros(2)}, "alibi_slopes must be [batch, heads] or [heads] = [4], but is [2]"),
    ({"alibi_slopes": zeros(3, 4)}, "alibi_slopes must be [heads] or [batch, heads] = [2, 4], but is [3, 4]"),
    ({"alibi_slopes": indices(4)}, "alibi_slopes must be float32, float16 or bfloat16, but is int32"),
    ({"alibi_slopes": 0.5}, "alibi_slopes must be a torch tensor like the first argument, but is float"),
    ({"sinks": zeros(2, 4)}, "sinks must be [heads] = [4], but is [2, 4]"),
    ({"sinks": indices(4)}, "sinks must be float32, float16 or bfloat16, but is int32"),
    ({"dropout_p": -0.1}, "dropout_p must be a number from 0 to 1, but is -0.1"),
    ({"dropout_p": 1.5}, "dropout_p must be a number from 0 to 1, but is 1.5"),
    ({"dropout_p": None}, "dropout_p must be a number, but is None"),
    ({"dropout_p": 0.1, "seed": 1.5}, "seed must be an integer of 64 bits or an array of q's kind, but is 1.5"),
    ({"dropout_p": 0.1, "seed": 2**64}, "seed must be an integer of 64 bits"),
    ({"dropout_p": 0.1, "seed": indices(2)}, "seed must have one element, but is [2]"),
    ({"dropout_p": 0.1, "seed": zeros(1)}, "seed must be int32 or int64, but is float32"),
    ({"out": [0.0]}, "out must be a torch tensor like the first argument, but is list"),
    ({"out": zeros(3, dtype=torch.float16)}, "out must have the dtype of q, float32, but is float16"),
]

TOO_LONG = zeros(2, 1, 2, 8).expand(2, 2**28 + 1, 2, 8)
DENSE = [
    ({"q": zeros(3, 4, 8)}, "q must be [batch, seq, heads, dim], but is [3, 4, 8]"),
    ({"q": zeros(())}, "q must be [batch, seq, heads, dim], but is []"),
    ({"k": zeros(5, 2, 8)}, "k must be [batch, seq, kv_heads, dim], but is [5, 2, 8]"),
    ({"v": zeros(1, 2, 5, 2, 6)}, "v must be [batch, seq, kv_heads, dim_v], but is [1, 2, 5, 2, 6]"),
    ({"q": indices(2, 3, 4, 8)}, "q must be float32, float16 or bfloat16, but is int32"),
    ({"k": zeros(2, 5, 2, 8).half()}, "k must have the dtype of q, float32, but is float16"),
    ({"v": zeros(2, 5, 2, 6).bfloat16()}, "v must have the dtype of q, float32, but is bfloat16"),
    ({"k": zeros(1, 5, 2, 8)}, "q and k must have the same batch, but q is [2, 3, 4, 8] and k is [1, 5, 2, 8]"),
    ({"k": zeros(2, 5, 2, 7)}, "q and k must have the same dim, but q is [2, 3, 4, 8] and k is [2, 5, 2, 7]"),
    (
        {"v": zeros(2, 5, 1, 6)},
        "k and v may differ only in their last axis, but k is [2, 5, 2, 8] and v is [2, 5, 1, 6]",
    ),
    ({"q": zeros(2, 3, 5, 8)}, "kv_heads must divide heads, but q [2, 3, 5, 8] has 5 heads and k [2, 5, 2, 8] has 2"),
    ({"k": zeros(2, 5, 0, 8), "v": zeros(2, 5, 0, 6)}, "kv_heads must divide heads"),
    ({"q": zeros(2, 3, 4, 0), "k": zeros(2, 5, 2, 0)}, "dim must be from 1 to 576, but q [2, 3, 4, 0] has 0"),
    ({"q": zeros(2, 3, 4, 577), "k": zeros(2, 5, 2, 577)}, "dim must be from 1 to 576, but q [2, 3, 4, 577] has 577"),
    ({"v": zeros(2, 5, 2, 577)}, "dim_v must be from 1 to 576, but v [2, 5, 2, 577] has 577"),
    ({"k": TOO_LONG, "v": TOO_LONG}, "a length may be at most 268435456, but"),
    ({"mask": indices(3, 5)}, "mask must be bool, float32, float16 or bfloat16, but is int32"),
    ({"mask": zeros(5, dtype=torch.uint8)}, "mask must be bool, float32, float16 or bfloat16, but is uint8"),
    ({"mask": zeros(2, 5)}, "mask must broadcast to [batch, heads, seq_q, seq_k] = [2, 4, 3, 5], but is [2, 5]"),
    ({"mask": zeros(2, 3, 5)}, "mask must broadcast to [batch, heads, seq_q, seq_k] = [2, 4, 3, 5], but is [2, 3, 5]"),
    ({"mask": zeros(1, 2, 4, 3, 5)}, "mask must broadcast to"),
    ({"key_start": indices(3)}, "key_start must be [batch] = [2], but is [3]"),
    ({"key_end": zeros(2)}, "key_end must be int32 or int64, but is float32"),
    ({"key_end": 4}, "key_end must be a torch tensor like the first argument, but is int"),
    ({"q_offset": 1.0}, "q_offset must be an integer, but is 1.0"),
    ({"q_offset": indices(2, 1)}, "q_offset must be [batch] = [2], but is [2, 1]"),
    ({"q_offset": 2**28 + 1}, "q_offset must lie from -268435456 to 268435456, but is 268435457"),
    ({"q_offset": -(2**70)}, "q_offset must lie from -268435456 to 268435456"),
    ({"out": zeros(2, 3, 4, 8)}, "out must be [batch, seq_q, heads, dim_v] = [2, 3, 4, 6], but is [2, 3, 4, 8]"),
    ({"out": zeros(6).expand(2, 3, 4, 6)}, "the elements of out must not share memory"),
    ({"out": zeros(200).as_strided((2, 3, 4, 6), (72, 24, 5, 1))}, "the elements of out must not share memory"),
]

PACKED = [
    ({"q": zeros(1, 3, 4, 8)}, "q must be [tokens, heads, dim], but is [1, 3, 4, 8]"),
    ({"v": zeros(6, 2, 6)}, "k and v may differ only in their last axis, but k is [5, 2, 8] and v is [6, 2, 6]"),
    ({"cu_seqlens_q": indices(0)}, "cu_seqlens_q must be [sequences + 1], but is [0]"),
    ({"cu_seqlens_q": indices(1, 3)}, "cu_seqlens_q must be [sequences + 1], but is [1, 3]"),
    ({"cu_seqlens_q": zeros(3)}, "cu_seqlens_q must be int32 or int64, but is float32"),
    ({"cu_seqlens_k": indices(4)}, "cu_seqlens_k must be [sequences + 1] = [3], but is [4]"),
    ({"cu_seqlens_k": [0, 2, 5]}, "cu_seqlens_k must be a torch tensor like the first argument, but is list"),
    ({"max_seqlen_q": -1}, "max_seqlen_q must not be negative, but is -1"),
    ({"max_seqlen_k": 2.5}, "max_seqlen_k must be an integer, but is 2.5"),
    ({"out": zeros(1, 3, 4, 6)}, "out must be [tokens, heads, dim_v] = [3, 4, 6], but is [1, 3, 4, 6]"),
]

OUT, LSE = zeros(2, 3, 4, 8), zeros(2, 4, 3)
MERGE = [
    ({"outs": OUT}, "outs must be a list, but is Tensor"),
    ({"lses": []}, "lses must have at least one part, but is empty"),
    ({"lses": [LSE]}, "outs and lses must have the same length, at least 1, but have 2 and 1"),
    ({"outs": [None, OUT]}, "outs[0] must be a torch tensor or a NumPy array, but is NoneType"),
    ({"outs": [OUT.int(), OUT]}, "outs[0] must be float32, float16 or bfloat16, but is int32"),
    (
        {"outs": [zeros(4, 8)] * 2},
        "outs[0] must be [batch, seq_q, heads, dim_v] or [tokens, heads, dim_v], but is [4, 8]",
    ),
    ({"outs": [OUT[..., :0]] * 2}, "dim_v must be at least 1, but outs[0] is [2, 3, 4, 0]"),
    ({"outs": [OUT, OUT.half()]}, "outs[1] must have the dtype of outs[0], float32, but is float16"),
    ({"outs": [OUT, OUT[0]]}, "outs[1] must have the shape of outs[0], [2, 3, 4, 8], but is [3, 4, 8]"),
    ({"lses": [LSE, LSE.half()]}, "lses[1] must be float32, but is float16"),
    ({"lses": [LSE.mT, LSE]}, "lses[0] must be [batch, heads, seq_q] = [2, 4, 3], but is [2, 3, 4]"),
    ({"lses": [LSE, LSE.numpy()]}, "lses[1] must be a torch tensor like the first argument, but is ndarray"),
]


@cases(COMMON + DENSE)
def test_attention(changes, message):
    out = torch.full((2, 3, 4, 6), POISON)
    with refusal("attention", message):
        foveal.attention(**dense_arguments() | {"out": out} | changes)
    assert (out == POISON).all()


@cases([case for case in DENSE if case[0].keys() & {"q", "k", "v"}])
def test_attention_names_the_input_when_it_makes_the_outputs(changes, message):
    with refusal("attention", message):
        foveal.attention(**dense_arguments() | changes, return_lse=True)


@cases(COMMON + PACKED)
def test_attention_varlen(changes, message):
    with refusal("attention_varlen", message):
        foveal.attention_varlen(**packed_arguments() | changes)


@cases(MERGE)
def test_merge_attention(changes, message):
    with refusal("merge_attention", message):
        foveal.merge_attention(**{"outs": [OUT, OUT], "lses": [LSE, LSE]} | changes)


@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "sinks", "key_end"])
def test_out_may_not_overlap_an_input(name):
    buffer = zeros(400)
    arguments = dense_arguments() | {"mask": zeros(3, 5), "sinks": zeros(4), "key_end": indices(2)}
    like = arguments[name]
    arguments[name] = buffer[143:][: like.numel()].view(like.dtype).view(like.shape)
    with refusal("attention", f"out must not overlap an input, but shares memory with {name}"):
        foveal.attention(**arguments, out=buffer[:144].view(2, 3, 4, 6))


def test_other_spellings_of_options_are_accepted():
    q, k, v = (torch.randn_like(x) for x in dense_arguments().values())
    expected = foveal.attention(q, k, v, causal=True, window=(1, 0), q_offset=1, scale=2.0)
    result = foveal.attention(q, k, v, causal=np.True_, window=[np.int64(1), 0], q_offset=np.int32(1), scale=2)
    assert torch.equal(result, expected)
