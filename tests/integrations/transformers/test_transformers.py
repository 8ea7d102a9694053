"""attn_implementation="foveal" against transformers' eager attention, on tiny models with seeded weights."""

import copy

import pytest
import torch
import transformers

from harness import hf
from harness.backends import on_gpu
from harness.hf import (
    DECODERS,
    ENCODERS,
    LENGTH,
    PADDING,
    TRANSLATORS,
    VOCABULARY,
    assert_close,
    assert_same_generation,
    assert_same_outputs,
    each_cache,
    gradients,
    models,
    text,
)
from harness.spies import FORWARD, spy

calls = hf.calls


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
    spy(monkeypatch, FORWARD, changes=dropped)
    for test in (
        lambda: assert_same_outputs(name, text()),
        lambda: assert_same_generation(name, text(), "dynamic"),
        lambda: test_training_gives_the_gradients_of_eager_attention(name),
        lambda: test_generate_batch(name, [{"packed": True}]),
    ):
        with pytest.raises(AssertionError):
            test()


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


def test_a_layer_that_is_given_no_mask_has_no_window():
    layers = (model.model.layers[0].self_attn for model in models("mistral"))
    hidden, unrotated = torch.randn(2, LENGTH, 64), (torch.ones(1, LENGTH, 16), torch.zeros(1, LENGTH, 16))
    assert_close(*(layer(hidden, unrotated, None, is_causal=False)[0] for layer in layers))


def test_a_causal_flag_that_eager_attention_never_reads_is_ignored():
    assert_same_outputs("bridgetower", text(), pixel_values=torch.randn(2, 3, 32, 32))
