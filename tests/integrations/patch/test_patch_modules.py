"""torch's own modules and flex_attention under foveal.patch()."""

import contextlib
import inspect

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention  # before any patch

import foveal
from harness.patching import assert_near, check_served, check_skipped, devices, leaves, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:flex_attention called")
BATCH, LENGTH, WIDTH, HEADS = 3, 10, 32, 2


def masks(device):
    """`attn_mask` and `key_padding_mask`, where True hides a key. Each row sees some key."""
    places = torch.arange(LENGTH, device=device)
    later, padding = places[:, None] < places, places >= torch.tensor([[10], [4], [7]], device=device)
    each_head = (torch.rand(BATCH * HEADS, LENGTH, LENGTH, device=device) < 0.5) & (places > 0)
    return {
        "none": (None, None),
        "padding": (None, padding),
        "padding on the left": (None, padding.flip(1)),
        "causal": (later, None),
        "float": (nn.Transformer.generate_square_subsequent_mask(LENGTH, device), None),
        "each head and padding": (each_head, padding),
    }


def with_biases(module, device):
    """MultiheadAttention's begin as zeros, which would hide their loss."""
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.3)
    return module.to(device)


def attention_module(device, **options):
    return with_biases(nn.MultiheadAttention(WIDTH, HEADS, **{"batch_first": True} | options), device)


def encoder(device, **options):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 48, 0.0, batch_first=True, **options)
    return with_biases(nn.TransformerEncoder(layer, 2, enable_nested_tensor=not options), device)


@devices
@pytest.mark.parametrize("mask", masks("cpu"))
@pytest.mark.parametrize("training", [False, True])
def test_multi_head_attention(device, mask, training):
    module, (x,) = attention_module(device).train(training), leaves((BATCH, LENGTH, WIDTH), device=device)
    attn_mask, padding = masks(device)[mask]

    @torch.set_grad_enabled(training)
    def program():
        out, weights = module(x, x, x, padding, False, attn_mask)
        assert weights is None
        return with_gradients(out, [x, *module.parameters()]) if training else out

    check_served(program, 1)


@pytest.mark.parametrize("options", [{"batch_first": False}, {"kdim": 8, "vdim": 8}, {"add_bias_kv": True}], ids=str)
def test_cross_attention(options):
    module, x, memory = (
        attention_module("cpu", **options),
        torch.randn(4, 4, WIDTH),
        torch.randn(4, 4, options.get("kdim", WIDTH)),
    )
    check_served(lambda: module(x, memory, memory, need_weights=False)[0], 1)


@devices
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("default_device", [False, True])
def test_a_call_for_the_weights_goes_to_torch(device, training, default_device):
    module, x = attention_module(device).train(training), torch.randn(BATCH, LENGTH, WIDTH, device=device)
    with torch.set_grad_enabled(training), torch.device(device) if default_device else contextlib.nullcontext():
        check_skipped(lambda: module(x, x, x), "pass need_weights=False")


@devices
@pytest.mark.parametrize("mask", masks("cpu"))
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}], ids=["nested", "dense"])
def test_an_encoder_in_inference(device, mask, options):
    """With padding on the right, torch packs the batch in a nested tensor, and gives zeros for the padding."""
    module, x, given = (
        encoder(device, **options).eval(),
        torch.randn(BATCH, LENGTH, WIDTH, device=device),
        masks(device)[mask],
    )
    with torch.inference_mode():
        check_served(lambda: module(x, *given), 2)


@devices
def test_an_encoder_takes_a_nested_tensor_and_autocast(device):
    module, x = encoder(device).eval(), torch.randn(BATCH, LENGTH, WIDTH, device=device)
    nested = torch.nested.nested_tensor([x[0], x[1, :1], x[2, :6]])
    with torch.no_grad():
        check_served(lambda: module(nested).to_padded_tensor(0), 2)
        with torch.autocast(device, torch.bfloat16):
            check_served(lambda: module(x), 2, tolerance=0.03)


@devices
@pytest.mark.parametrize("training", [False, True])
def test_a_whole_transformer(device, training):
    model = with_biases(nn.Transformer(WIDTH, HEADS, 2, 2, 48, 0.0, batch_first=True), device).train(training)
    source, target = torch.randn(2, BATCH, LENGTH, WIDTH, device=device)
    causal, padding = masks(device)["causal"][0], masks(device)["padding"][1]

    @torch.set_grad_enabled(training)
    def program():
        out = model(source, target, tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding)
        return with_gradients(out, model.parameters()) if training else out

    check_served(program, 6)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")
def test_a_module_can_be_scripted_under_the_patch():
    module, x = attention_module("cpu"), torch.randn(BATCH, LENGTH, WIDTH)
    with foveal.patch():
        scripted = torch.jit._script.script(module)
    check_served(lambda: scripted(x, x, x, need_weights=False)[0], 1)


def dense_flex(q, k, v, bias):
    places = torch.arange(q.shape[2], device=q.device)
    scores = (q @ k.mT * 0.2 + bias[:, None, None] * places).masked_fill(places[:, None] < places, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


@devices
def test_flex_attention(device):
    *qkv, bias = inputs = leaves(*[(2, 2, 40, 16)] * 3, 2, device=device)
    causal = create_block_mask(lambda b, h, q_idx, kv_idx: q_idx >= kv_idx, None, None, 40, 40, device)
    out, lse = dense_flex(*inputs)
    signature = inspect.signature(flex_attention)

    def program():
        assert inspect.signature(flex_attention) == signature
        out, aux = flex_attention(
            *qkv, lambda s, b, h, q_idx, kv_idx: s + bias[h] * kv_idx, causal, 0.2, return_aux=AuxRequest(lse=True)
        )
        return with_gradients(out, inputs), aux.lse

    check_served(program, 1, expected=(with_gradients(out, inputs), lse))


def test_a_function_that_foveal_cannot_trace_goes_to_torch():
    q = torch.randn(1, 2, 8, 16)
    check_skipped(lambda: flex_attention(q, q, q, lambda score, *indices: torch.lgamma(score.abs() + 1)), "score_mod")
    with foveal.patch() as report:
        assert_near(flex_attention(query=q, key=q, value=q), foveal.scaled_dot_product_attention(q, q, q), 0)
    assert report.served == 1
