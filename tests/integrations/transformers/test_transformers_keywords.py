"""What a transformers layer may ask of the attention function."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import foveal
import foveal.torch_ops
from harness import hf
from harness.hf import LENGTH, WINDOW, assert_close, attend

calls, qkv = hf.calls, hf.qkv


@pytest.mark.parametrize("causal", [False, True])
def test_without_a_mask_the_keywords_count(qkv, causal):
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    visible = (distance.abs() < WINDOW) & ((distance >= 0) | (not causal))
    assert_close(attend(*qkv, is_causal=causal, sliding_window=WINDOW), scaled_dot_product_attention(*qkv, visible))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("queries", [1, 5, LENGTH])
def test_a_plain_layer_takes_the_route_of_sdpa_where_that_means_the_same(queries, heads_first, causal, calls):
    inputs = [torch.randn(2, *shape, 16).transpose(1, 2) for shape in ((queries, 4), (LENGTH, 2), (LENGTH, 2))]
    inputs = [(x.contiguous() if heads_first else x).requires_grad_() for x in inputs]
    visible = torch.ones(queries, LENGTH, dtype=torch.bool).tril(LENGTH - queries) if causal else None
    expected = scaled_dot_product_attention(*(x.double() for x in inputs), visible, scale=0.3, enable_gqa=True).float()
    out, upstream = attend(*inputs, is_causal=causal, scaling=0.3), torch.randn_like(expected)
    assert_close(out, expected)
    assert_close(torch.autograd.grad(out, inputs, upstream), torch.autograd.grad(expected, inputs, upstream))
    same = queries == 1 or not (heads_first or (causal and queries < LENGTH))
    assert ["ordinary" in call for call in calls] == [same]


def test_a_sink_for_each_token(qkv):
    (q, k, v), sinks = qkv, torch.randn(2, 4, LENGTH, 1) + 3
    assert_close(attend(q, k, v, sinks=sinks), torch.cat([q @ k.mT / 4, sinks], 3).softmax(3)[..., :-1] @ v)


def test_mixed_dtypes_are_promoted_and_autocast_is_followed(qkv):
    q, k, v = qkv[0], qkv[1], qkv[2].bfloat16()
    torch.testing.assert_close(attend(q, k, v), attend(q, k, v.float()).bfloat16(), rtol=0, atol=0)
    with torch.autocast("cpu", torch.bfloat16):
        cast = attend(q, k, v)
    torch.testing.assert_close(cast, attend(q.bfloat16(), k.bfloat16(), v), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["output_attentions", "head_mask", "block_indices", "block_table"])
def test_what_cannot_be_honoured_raises(qkv, name):
    with pytest.raises(NotImplementedError, match=name):
        attend(*qkv, **{name: True if name == "output_attentions" else torch.ones(1)})


def test_dropout_is_passed_on(qkv):
    torch.manual_seed(7)
    dropped = attend(*qkv, dropout=0.5)
    torch.manual_seed(7)
    assert_close(dropped, foveal.attention(*(x.transpose(1, 2) for x in qkv), dropout_p=0.5).transpose(1, 2))


def test_a_batch_of_one_is_broadcast(qkv):
    q, k, v = qkv
    assert_close(attend(q[:1], k, v), scaled_dot_product_attention(q[:1].expand_as(q), k, v))
    assert_close(attend(q, k[:1], v[:1]), scaled_dot_product_attention(q, k[:1].expand_as(k), v[:1].expand_as(v)))
