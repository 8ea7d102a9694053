"""Models whose queries choose their keys, against eager attention."""

import copy
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, masking_utils

from foveal.transformers._lazy_mask import LazyMask
from harness import hf
from harness.backends import on_gpu
from harness.hf import CHOOSERS, LENGTH, assert_close, attend, compile_and_watch, generate, gradients, models, text
from harness.spies import FORWARD, spy

qkv = hf.qkv
_BUILDER = "build_attention_mask_from_topk"
_IN_EVERY_VERSION = "deepseek_v32", "glm_moe_dsa", "hy_v4", "axk2", "minimax_m3_vl_text"


@pytest.fixture(params=CHOOSERS)
def name(request):
    if request.param not in _IN_EVERY_VERSION and not hf.BUILDS_FROM_TOPK:
        pytest.skip("this transformers lacks the model, or the model passes nothing but a dense mask")
    return request.param


def padding_for(name):
    """Under transformers 5.17, MiniMax's indexer chooses nothing but padding for the first tokens after it."""
    return "none" if name == "minimax_m3_vl_text" and not hf.BUILDS_FROM_TOPK else "left"


@pytest.mark.parametrize("padding", ["none", "left", "holes"])
def test_logits(name, padding):
    hf.assert_same_outputs(name, text(padding))


@hf.each_cache
def test_generation(name, cache):
    inputs = text(padding_for(name))
    ours, eager = (generate(model, inputs, steps=4, cache_implementation=cache) for model in models(name))
    assert_close(ours, eager)
    assert torch.equal(ours.argmax(2), eager.argmax(2))


def test_gradients(name):
    inputs = text("right") | {"use_cache": False}
    torch.testing.assert_close(*(gradients(x, inputs, checkpointed=True) for x in models(name)), rtol=1e-4, atol=1e-6)


def test_packed_sequences(name):
    if not hf.BUILDS_FROM_TOPK or name in ("kolibri1_1", "minimax_m3_vl_text"):
        pytest.skip("the model's eager attention ignores the boundaries")
    boundaries = torch.tensor([0, 11, LENGTH], dtype=torch.int32)
    packed = {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries, "max_length_q": 11, "max_length_k": 11}
    inputs = {"input_ids": text()["input_ids"][:1], "position_ids": hf.positions([11, 8]), "use_cache": False}
    hf.assert_same_outputs(name, inputs | packed)


def test_no_mask_of_queries_and_keys_is_built(name, monkeypatch):
    """DeepSeek V4 builds one for its compressed keys, which counts in the layers that choose none."""
    if not hf.BUILDS_FROM_TOPK:
        pytest.skip("this transformers' indexers read the mask")
    ours, seen = models(name)[0], spy(monkeypatch, FORWARD)
    monkeypatch.setattr(LazyMask, "materialize", None)
    monkeypatch.setattr(masking_utils, "build_selection_mask", None)
    ours(**text("left"))
    masks = [call["mask"].shape[2:] for call, _ in seen if call.get("mask") is not None]
    assert [shape for shape in masks if shape[0] > 1] == [(LENGTH, -(-LENGTH // 4))] * (name == "deepseek_v4")
    assert sum(call.get("indices") is not None for call, _ in seen) == (1 if name == "deepseek_v4" else 2)


def test_the_comparisons_would_show_dropped_indices(name, monkeypatch):
    spy(monkeypatch, FORWARD, changes={"indices": None, "window": (None, 0)})
    with pytest.raises(AssertionError):
        hf.assert_same_outputs(name, text())


@pytest.mark.parametrize("name", ["deepseek_v32", "minimax_m3_vl_text", "deepseek_v4"], indirect=True)
def test_switching_to_foveal_and_back(name):
    eager, inputs = models(name)[1], text("left")
    model, expected = copy.deepcopy(eager), eager(**inputs).logits
    for implementation in "foveal", "foveal", "eager":
        model.set_attn_implementation(implementation)
        assert_close(model(**inputs).logits, expected, inputs)


@pytest.mark.parametrize("name", ["kolibri1_1"], indirect=True)
def test_a_graph_has_no_mask(name, qkv):
    model, indices = models(name)[0], torch.randint(-1, LENGTH, (2, LENGTH, 5))
    build, function = getattr(sys.modules[type(model).__module__], _BUILDER), AttentionInterface()["foveal"]

    def layer(q, k, v):
        return function(model.model.layers[0].self_attn, q, k, v, build(model.config, indices, q, LENGTH))[0]

    compiled, graphs = compile_and_watch(layer)
    assert_close(compiled(*qkv), layer(*qkv))
    assert graphs == [[None]]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=on_gpu)])
@pytest.mark.parametrize("name", ["deepseek_v32", "minimax_m3_vl_text"], indirect=True)
def test_on_a_gpu(name, device):
    inputs = text(padding_for(name), device)
    assert_close(*(generate(model, inputs, steps=3) for model in models(name, device)))
    torch.testing.assert_close(*(gradients(x, inputs) for x in models(name, device)), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("heads", [None, 1, 2, 4])
@pytest.mark.parametrize("kv_heads", [2, 4])
def test_indices_for_any_number_of_heads_with_filler_on_both_sides(qkv, heads, kv_heads):
    q, k, v = qkv[0], *qkv[1:, :, :kv_heads]
    indices = torch.randint(-2, LENGTH + 2, (2, heads or 1, LENGTH, 9))
    visible = (indices[..., None] == torch.arange(LENGTH)).any(3).repeat_interleave(4 // (heads or 1), 1)
    out = attend(q, k, v, indices=indices if heads else indices[:, 0])
    assert_close(out, scaled_dot_product_attention(q, k, v, visible, enable_gqa=True))


@pytest.mark.parametrize("name", ["kolibri1_1"], indirect=True)
@pytest.mark.parametrize("heads", [(), (4,)])
def test_a_model_that_reads_the_mask_finds_that_of_eager_attention(name, heads, qkv):
    indices = torch.randint(-2, LENGTH + 2, (2, *heads, LENGTH, 5))
    ours, eager = (
        getattr(sys.modules[type(model).__module__], _BUILDER)(model.config, indices, qkv[0], LENGTH)
        for model in models(name)
    )
    assert isinstance(ours, LazyMask)
    assert torch.equal(ours[:, :, 3:, 1:], eager[:, :, 3:, 1:])
    assert_close(attend(*qkv, ours), scaled_dot_product_attention(*qkv, eager))


def test_blocks_without_their_padding_are_refused():
    if not hf.BUILDS_FROM_TOPK:
        pytest.skip("this transformers passes the padding")
    model = copy.deepcopy(models("minimax_m3_vl_text")[1])
    model.config._attn_implementation = "foveal"  # This gets round set_attn_implementation.
    with pytest.raises(NotImplementedError, match="passes block_indices, but not its padding"):
        model(**text())
