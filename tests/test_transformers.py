"""attn_implementation="foveal" against transformers' eager attention, on tiny models with seeded weights."""

import copy
import functools
import inspect
import subprocess
import sys

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, masking_utils

import foveal
import foveal.torch_ops
from foveal import _core, _forward
from foveal._options import CommonOptions
from foveal.transformers import _attention, _mask
from harness.backends import on_gpu

LENGTH, WINDOW, VOCABULARY = 19, 6, 96

TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Wide weights make the scores uneven, so that a wrong mask, cap or bias shows.
LAYERS = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
}
SMALL = TOKENS | LAYERS
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 16}
MIXED = GROUPED | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
LATENT = SMALL | {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "first_k_dense_replace": 2,
}
TWO_SIDED = TOKENS | {"d_model": 64, "init_std": 0.15, "decoder_start_token_id": 1}
for side in "encoder", "decoder":
    TWO_SIDED |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 64}
IMAGES = LAYERS | {"image_size": 32, "patch_size": 8}

DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "qwen3": MIXED | {"use_sliding_window": True},
    # With tied embeddings it would repeat its last token, whatever attention did.
    "gemma2": MIXED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 8, "tie_word_embeddings": False},
    "gemma3_text": MIXED,
    "gpt_oss": MIXED | EXPERTS,  # sinks
    "llama4_text": GROUPED | EXPERTS | {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 64},
    "phimoe": GROUPED | EXPERTS | {"sliding_window": WINDOW},  # a window in the mask alone
    "gpt2": SMALL | {"scale_attn_by_inverse_layer_idx": True},
    "deepseek_v3": LATENT,  # dim_v is not dim
    "deepseek_v32": LATENT | {"index_topk": 5, "index_head_dim": 16, "index_n_heads": 8},  # passes chosen keys
    "doge": GROUPED,  # works on the mask before it passes it
    "bloom": SMALL,  # takes the mask, but has its own attention
}
ENCODERS = {
    "bert": SMALL,
    "modernbert": SMALL
    | {"local_attention": WINDOW, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
}
TRANSLATORS = {
    "t5": TOKENS
    | {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1},
    "bart": TWO_SIDED,
}
OTHERS = {
    "vit": IMAGES,
    "whisper": TWO_SIDED | {"num_mel_bins": 8, "max_source_positions": 15},
    "gemma3": {
        "text_config": MIXED,
        "vision_config": IMAGES,
        "mm_tokens_per_image": 4,
        "image_token_index": VOCABULARY - 1,
    },
}
PADDING = {
    "none": None,
    "left": [[1] * LENGTH, [0] * 8 + [1] * (LENGTH - 8)],
    "right": [[1] * (LENGTH - 3) + [0] * 3, [1] * (LENGTH - 8) + [0] * 8],
    "holes": [[1] * 4 + [0] * 2 + [1] * (LENGTH - 6), [0, 1, 1, 0] + [1] * (LENGTH - 4)],
}

each_cache = pytest.mark.parametrize("cache", ["dynamic", "static"])


@functools.cache
def models(name, device="cpu", dtype=torch.float32):
    """The same weights, with foveal's attention and with eager attention."""
    foveal.transformers.register()
    kind = AutoModelForCausalLM if name in DECODERS else AutoModelForSeq2SeqLM if name in TRANSLATORS else AutoModel
    settings = (DECODERS | ENCODERS | TRANSLATORS | OTHERS)[name]

    def build(implementation):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = kind.from_config(AutoConfig.for_model(name, **settings), attn_implementation=implementation)
        return model.eval().requires_grad_(False).to(device, dtype)

    return build("foveal"), build("eager")


def text(padding="none", device="cpu"):
    inputs = {"input_ids": torch.randint(3, VOCABULARY - 1, (2, LENGTH)).to(device)}
    if PADDING[padding]:
        inputs["attention_mask"] = torch.tensor(PADDING[padding], device=device)
    return inputs


def assert_close(actual, expected, inputs=None):
    """Padding tokens are left out: where one sees no key, eager attention gives the mean of the values."""
    if inputs and "attention_mask" in inputs:
        actual, expected = (x[inputs["attention_mask"].bool()] for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def assert_same_outputs(name, inputs, **more):
    ours, eager = (model(**inputs, **more)[0] for model in models(name))
    assert ours.isfinite().all()
    assert_close(ours, eager, inputs)


def generate(model, inputs, steps=9, **options):
    options |= {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False, "disable_compile": True}
    return torch.stack(model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options).logits)


def assert_same_generation(name, inputs, cache, **options):
    chunk_options = inspect.signature(masking_utils.create_chunked_causal_mask).parameters
    if (name, cache) == ("llama4_text", "static") and "block_sequence_ids" not in chunk_options:
        pytest.skip("this transformers cannot generate with chunks and a static cache, whatever the attention")
    pair = models(name, inputs["input_ids"].device.type) if inputs["input_ids"].is_cuda else models(name)
    assert_close(*(generate(model, inputs, cache_implementation=cache, **options) for model in pair))


@pytest.fixture
def calls(monkeypatch):
    """What each forward call asks of the core."""
    seen = []

    def spy(function, packed, adapter, tensors, extra, common, results):
        seen.append({"packed": packed, "mask": None if packed else extra[0], "window": common.window})
        function(adapter, tensors, extra, common, results)

    for name, function in _forward._KERNELS.items():
        monkeypatch.setitem(_forward._KERNELS, name, functools.partial(spy, function, name == "attention_varlen"))
    monkeypatch.setattr(_core, "attention_heads_first", functools.partial(spy, _core.attention_heads_first, False))
    return seen


def test_importing_foveal_imports_no_framework():
    script = "import sys, foveal; foveal.transformers.register; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("name", DECODERS | ENCODERS)
def test_forward(name, padding, calls):
    assert_same_outputs(name, text(padding))
    assert len(calls) == (0 if name == "bloom" else 2)


@each_cache
@pytest.mark.parametrize("padding", ["none", "left", "holes"])
@pytest.mark.parametrize("name", DECODERS)
def test_generate(name, padding, cache):
    assert_same_generation(name, text(padding), cache)


@each_cache
@pytest.mark.parametrize("name", ["gemma2", "llama4_text"])
def test_generate_from_within_the_window_to_beyond_it(name, cache):
    tokens = torch.tensor([[5, 6, 7], [0, 8, 9]])
    assert_same_generation(name, {"input_ids": tokens, "attention_mask": (tokens > 0).long()}, cache)


@each_cache
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prefill_chunk_size": 4}])
def test_other_ways_to_generate(options, cache):
    assert_same_generation("gemma2", text("left"), cache, **options)


@each_cache
@pytest.mark.parametrize("padding", ["none", "right", "holes"])
@pytest.mark.parametrize("name", TRANSLATORS)
def test_encoder_and_decoder(name, padding, cache):
    assert_same_outputs(name, text(padding), decoder_input_ids=text()["input_ids"])
    assert_same_generation(name, text(padding), cache)


def test_vision(calls):
    assert_same_outputs("vit", {"pixel_values": torch.randn(2, 3, 32, 32)})
    assert [call["window"] for call in calls] == [(None, None)] * 2


def test_speech():
    assert_same_outputs("whisper", {"input_features": torch.randn(2, 8, 30), "decoder_input_ids": text()["input_ids"]})


def test_image_tokens_see_each_other():
    inputs = text("left")
    inputs["input_ids"][:, 10:14] = VOCABULARY - 1
    is_image = (inputs["input_ids"] == VOCABULARY - 1).long()
    assert_same_outputs("gemma3", inputs, pixel_values=torch.randn(2, 3, 32, 32), token_type_ids=is_image)


@each_cache
@pytest.mark.parametrize(("padding", "steps"), [("none", 9), ("left", 9), ("right", 1)])
def test_padding_windows_and_caches_need_no_mask(padding, steps, cache, calls):
    generate(models("gemma2")[0], text(padding), steps, cache_implementation=cache)
    assert {call["window"] for call in calls} == {(WINDOW - 1, 0), (None, 0)}
    assert all(call["mask"] is None for call in calls)


def test_holes_need_a_mask_over_the_keys_only(calls):
    models("modernbert")[0](**text("holes"))
    assert {call["window"] for call in calls} == {(WINDOW // 2, WINDOW // 2), (None, None)}
    assert {call["mask"].shape for call in calls} == {(2, 1, 1, LENGTH)}


def test_chunks_are_packed_sequences(calls):
    models("llama4_text")[0](**text())
    assert [call["packed"] for call in calls] == [True, True]


def positions(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in lengths]) for lengths in rows])


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "llama4_text"])
def test_rows_packed_by_their_positions(name, calls):
    assert_same_outputs(name, text(), position_ids=positions([8, 2, 9], [4, 15]), use_cache=False)
    assert name not in ("llama", "gemma2") or all(call["packed"] for call in calls)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
def test_rows_packed_by_their_boundaries(use_cache, padded):
    ours, eager = models("gemma2")
    tokens, boundaries = text()["input_ids"][:1], torch.tensor([0, 8, LENGTH], dtype=torch.int32)
    packing = {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries, "position_ids": positions([8, LENGTH - 8])}
    present = torch.tensor(PADDING["right"][:1]) if padded else None
    apart = torch.cat([eager(part).logits for part in tokens.tensor_split([8], dim=1)], dim=1)
    assert_close(ours(tokens, present, use_cache=use_cache, **packing).logits[:, :-3], apart[:, :-3])


@pytest.mark.parametrize("boolean", [False, True])
def test_a_users_own_mask_is_all_that_hides_keys(boolean):
    ours, eager = models("mistral")
    tokens, visible = text()["input_ids"], torch.rand(2, 1, LENGTH, LENGTH) > 0.4
    additive = torch.where(visible, 0, torch.finfo(torch.float32).min)
    assert_close(ours(tokens, visible if boolean else additive).logits, eager(tokens, additive).logits)


def masks(create, padding, **options):
    embeddings, present = torch.empty(2, LENGTH, 1), text(padding).get("attention_mask")
    return [create(model.config, embeddings, present, None, **options) for model in models("mistral")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"position_ids": positions([8, 11], [4, 15])},
        {"or_mask_function": lambda batch, head, query, key: key < 3},
        {"and_mask_function": lambda batch, head, query, key: key % 3 != 1},
    ],
)
@pytest.mark.parametrize("padding", PADDING)
def test_a_model_that_reads_the_mask_finds_eager_attentions(padding, options):
    ours, eager = masks(masking_utils.create_sliding_window_causal_mask, padding, **options)
    assert (ours.shape, ours.dtype, ours.device) == (eager.shape, eager.dtype, eager.device)
    assert torch.equal(ours.to("cpu"), eager)
    assert torch.equal(torch.cat([ours[:, :, 1:], 1 + ours], 2), torch.cat([eager[:, :, 1:], 1 + eager], 2))


@pytest.mark.parametrize("row", [[0, 0, 0, 0], [0, 1, 1, 0], [1, 0, 0, 1], [0, 0, 0, 1], [1, 0, 0, 0]])
def test_the_edges_of_padding(row):
    present = torch.tensor([row, [1] * 4])
    ours, eager = (
        masking_utils.create_bidirectional_mask(model.config, torch.empty(2, 4, 1), present) for model in models("bert")
    )
    assert (ours.pattern.mask is not None) == (row == [1, 0, 0, 1])
    assert torch.equal(ours, eager)


def attend(q, k, v, mask=None, **keywords):
    out, _ = transformers.AttentionInterface()["foveal"](torch.nn.Module(), q, k, v, mask, **keywords)
    assert out.is_contiguous()
    return out.transpose(1, 2)


@pytest.fixture
def qkv():
    foveal.transformers.register()
    return torch.randn(3, 2, 4, LENGTH, 16)


def test_a_model_may_write_to_the_mask(qkv):
    ours, eager = masks(masking_utils.create_causal_mask, "none")
    for mask in ours, eager:
        mask[:, :, :, :5] = 0
    assert_close(attend(*qkv, ours), scaled_dot_product_attention(*qkv, eager))


@pytest.mark.parametrize("causal", [False, True])
def test_without_a_mask_the_keywords_count(qkv, causal):
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    visible = (distance.abs() < WINDOW) & ((distance >= 0) | (not causal))
    assert_close(attend(*qkv, is_causal=causal, sliding_window=WINDOW), scaled_dot_product_attention(*qkv, visible))


def test_chosen_keys(qkv):
    q, k, v = qkv
    expected = scaled_dot_product_attention(q, k[:, :, [7, 2]], v[:, :, [7, 2]])
    assert_close(attend(q, k, v, indices=torch.tensor([7, -1, 2]).expand(2, LENGTH, 3)), expected)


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


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gemma2", "gpt_oss", "phimoe"])
def test_generate_batch(name, calls):
    """Steps of 16 tokens cut the longer prompts, and mix them with other requests' decoding."""
    ours, eager = models(name)
    prompts = [torch.randint(3, VOCABULARY, (length,)).tolist() for length in (3, 21, 9, 1, 14)]
    settings = transformers.GenerationConfig(max_new_tokens=12, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16)
    results = copy.deepcopy(ours).generate_batch(prompts, settings, sizes, progress_bar=False)
    assert {tuple(result.prompt_ids): result.generated_tokens for result in results.values()} == {
        tuple(prompt): eager.generate(torch.tensor([prompt]), settings)[0, len(prompt) :].tolist() for prompt in prompts
    }
    assert any(call["packed"] for call in calls)
    assert all(call.get("mask") is None for call in calls)


def test_generate_batch_treats_other_implementations_as_before():
    model = copy.deepcopy(models("llama")[1])
    sizes = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16)  # or it takes all free memory
    model.init_continuous_batching(transformers.GenerationConfig(eos_token_id=2), sizes)
    assert model.config._attn_implementation == "paged|eager"


def gradients(model, inputs, checkpointed=False):
    model = copy.deepcopy(model).requires_grad_()
    if checkpointed:  # The method has its older name in transformers 5.17.
        getattr(model.train(), "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    out = model(**inputs)[0]
    out = out[inputs["attention_mask"].bool()] if "attention_mask" in inputs else out
    (out * torch.arange(out.numel()).view(out.shape).cos()).mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def training_inputs(name):
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    if name == "whisper":
        return {"input_features": torch.randn(2, 8, 30), "decoder_input_ids": text()["input_ids"]}
    return text("right") | ({"decoder_input_ids": text()["input_ids"]} if name == "t5" else {})


@pytest.mark.parametrize("name", ["llama", "qwen3", "mistral", "gemma2", "gpt_oss", "t5", "bert", "vit", "whisper"])
def test_training_gives_the_gradients_of_eager_attention(name):
    """gpt-oss trains its sinks, and T5 its position bias."""
    inputs = training_inputs(name)
    both = (gradients(model, inputs, checkpointed=name == "llama") for model in models(name))
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        *[(name, {"window": (None, 0)}) for name in ("mistral", "qwen3", "gemma2", "gpt_oss")],
        ("gemma2", {"softcap": None}),
        ("gpt_oss", {"sinks": None}),
    ],
    ids=str,
)
def test_the_comparisons_would_show_a_dropped_option(name, dropped, monkeypatch):
    monkeypatch.setattr(_attention, "CommonOptions", lambda *fields: CommonOptions(*fields)._replace(**dropped))
    for test in (
        lambda: assert_same_outputs(name, text()),
        lambda: assert_same_generation(name, text(), "dynamic"),
        lambda: test_training_gives_the_gradients_of_eager_attention(name),
        lambda: test_generate_batch(name, [{"packed": True}]),
    ):
        with pytest.raises(AssertionError):
            test()


def test_dropout_is_passed_on(qkv):
    torch.manual_seed(7)
    dropped = attend(*qkv, dropout=0.5)
    torch.manual_seed(7)
    assert_close(dropped, foveal.attention(*(x.transpose(1, 2) for x in qkv), dropout_p=0.5).transpose(1, 2))


def test_a_loaded_model_can_switch(tmp_path, calls):
    eager, inputs = models("llama")[1], text("left")
    eager.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    model.set_attn_implementation("foveal")
    assert_close(model(**inputs).logits, eager(**inputs).logits, inputs)
    assert len(calls) == 2


def compile_and_watch(function, fullgraph=True):
    """Also gives a list, to which each graph adds the shapes of the masks that it hands to foveal."""
    graphs = []

    def backend(graph, inputs):
        nodes = graph.graph.find_nodes(op="call_function", target=torch.ops.foveal.attention)
        graphs.append([node.args[3] and node.args[3].meta["example_value"].shape for node in nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return torch.compile(function, fullgraph=fullgraph, backend=backend), graphs


@pytest.mark.parametrize("name", ["gemma2", "bert"])
def test_a_compiled_model_builds_no_quadratic_mask(name):
    (ours, eager), inputs = models(name), text("left")
    model, graphs = compile_and_watch(ours)
    assert_close(model(**inputs)[0], eager(**inputs)[0], inputs)
    rows = LENGTH if name == "gemma2" and torch.__version__ < "2.16" else 1  # An older compiler cannot find the window.
    assert graphs == [[(2, 1, rows, LENGTH), (2, 1, 1, LENGTH)]]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this compiler cannot read transformers' mask functions")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_training_on_packed_rows_builds_no_mask(fullgraph):
    """While it is compiled, transformers takes any batch with no padding mask and no cache to be packed."""
    ours, eager = (copy.deepcopy(model).requires_grad_() for model in models("gemma2"))
    model, graphs = compile_and_watch(ours, fullgraph)
    for rows in ([8, 2, 9], [4, 15]), ([LENGTH], [LENGTH]):
        inputs = text() | {"position_ids": positions(*rows), "use_cache": False}
        losses = [each(**inputs, labels=inputs["input_ids"]).loss for each in (model, eager)]
        assert_close(
            *(torch.autograd.grad(x, list(each.parameters())) for x, each in zip(losses, (ours, eager), strict=True))
        )
    assert graphs
    assert not any(graphs), "attention_varlen is to serve every layer"


def test_a_compiled_frame_tells_mask_functions_apart():
    """After a graph break, a mask function is an input of a frame, whose guards alone choose the compiled code."""
    functions = [
        masking_utils.causal_mask_function,
        masking_utils.bidirectional_mask_function,
        masking_utils.sliding_window_causal_mask_function(3),
        masking_utils.sliding_window_causal_mask_function(4),
        masking_utils.sliding_window_bidirectional_mask_function(3),
        masking_utils.and_masks(masking_utils.sliding_window_overlay(3), masking_utils.bidirectional_mask_function),
        lambda batch, head, query, key: key % 2 == 0,
    ]

    def full_mask(function):
        return _mask.build_mask(batch_size=1, q_length=7, kv_length=7, mask_function=function).pattern.additive(like)

    like = torch.empty(1, 1, 7, 7)
    for order in functions, functions[::-1]:
        torch.compiler.reset()
        compiled = torch.compile(full_mask, backend="eager")
        for function in order:
            assert_close(compiled(function), full_mask(function))


def test_one_compiled_step_serves_a_static_cache_with_no_mask():
    (ours, eager), inputs = models("llama"), text("left")
    model = copy.deepcopy(ours)
    model.forward, graphs = compile_and_watch(model.forward)
    assert_close(generate(model, inputs, cache_implementation="static"), generate(eager, inputs))
    assert graphs == [[None, None]] * 2  # the prompt's and the steps'


def test_export():
    (ours, eager), inputs = models("bert"), text("holes")
    assert_close(torch.export.export(ours, (), text("right")).module()(**inputs)[0], eager(**inputs)[0], inputs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_bfloat16_is_as_accurate_as_eager_attention(name, device):
    inputs = text("left", device)
    exact = models(name, device)[1](**inputs).logits
    present = inputs["attention_mask"].bool()
    ours, eager = ((model(**inputs).logits - exact)[present].norm() for model in models(name, device, torch.bfloat16))
    assert ours < 1.5 * eager


@each_cache
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=on_gpu)])
def test_generate_on_a_gpu(device, cache):
    assert_same_generation("llama", text("left", device), cache)
