"""`IntegerCache`, against eager attention over what such a cache holds."""

import copy

import pytest
import torch
import transformers

import foveal
from harness.integers import PAIR, both, decode


def model_of(kind="Llama", implementation="foveal", **fields):
    foveal.transformers.register()
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 99, "head_dim": 48}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0}
    config = getattr(transformers, f"{kind}Config")(**sizes | heads | fields)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


class Rounding(transformers.DynamicCache):
    """Holds, as floats, the rows of an integer cache that has had the same step."""

    def __init__(self, config, source, kv_cache_dtype):
        super().__init__(config=config)
        self.source, self.formats = source, both(kv_cache_dtype)

    def update(self, key, value, index, *arguments, **options):
        layer = self.source.layers[index]
        if layer.keys.dtype == torch.uint8:
            new = (rows[:, :, -key.shape[2] :] for rows in (layer.keys, layer.values))
            held = [decode(rows, name, 48).float() for rows, name in zip(new, self.formats, strict=True)]
            for rounded, given in zip(held, (key, value), strict=True):
                assert (rounded - given)[:, :, -1].norm() < 0.1 * given[:, :, -1].norm()
            key, value = held
        return super().update(key, value, index, *arguments, **options)


@pytest.mark.parametrize(
    ("kind", "kv_cache_dtype", "fields", "hidden"),
    [
        ("Llama", "int4", {}, slice(0)),
        ("Llama", PAIR, {}, slice(9)),
        ("Llama", "int8", {}, slice(3, 9)),
        ("Gemma2", "int8", {"sliding_window": 20, "attn_logit_softcapping": 1.0}, slice(9)),
    ],
    ids=["plain", "padding", "holes", "window-and-cap"],
)
@torch.no_grad()
def test_steps_across_a_page_with_reordering_and_cropping(kind, kv_cache_dtype, fields, hidden):
    ours, eager = (model_of(kind, name, **fields) for name in ("foveal", "eager"))
    cache = foveal.transformers.IntegerCache(ours.config, kv_cache_dtype)
    rounding, present = Rounding(eager.config, cache, kv_cache_dtype), torch.ones(2, 300, dtype=torch.long)
    present[1, hidden] = 0
    for step, count in enumerate([250, 1, 5, 3, 1]):
        if step == 2:
            for each in cache, rounding:
                each.reorder_cache(torch.tensor([1, 0]))
            present = present.flip(0)
        if step == 4 and kind == "Llama":
            for each in cache, rounding:
                each.crop(-2)
        inputs = {"input_ids": torch.randint(1, 99, (2, count))}
        inputs["attention_mask"] = present[:, : cache.get_seq_length() + count]
        logits, expected = (
            ours(**inputs, past_key_values=cache).logits,
            eager(**inputs, past_key_values=rounding).logits,
        )
        assert (logits - expected)[:, -200:].norm() < 0.02 * expected[:, -200:].norm()
    assert cache.layers[-1].values.shape[-1] == foveal.cache_row_bytes(48, both(kv_cache_dtype)[1])


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_and_a_copied_prefix(beams):
    model, prompt = model_of(), torch.randint(1, 99, (1, 12))
    options = {"max_new_tokens": 4, "do_sample": False, "num_beams": beams}
    cache = foveal.transformers.IntegerCache(model.config)
    with torch.no_grad():
        model(prompt[:, :8].expand(beams, -1), past_key_values=cache)
    expected = model.generate(prompt, **options)
    for each in copy.deepcopy(cache), cache, foveal.transformers.IntegerCache(model.config):
        assert torch.equal(model.generate(prompt, past_key_values=each, **options), expected)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_other_attention_is_refused(implementation):
    model = model_of(implementation=implementation)
    with pytest.raises(NotImplementedError, match='IntegerCache: only attn_implementation="foveal" can read'):
        model(torch.ones(1, 3).long(), past_key_values=foveal.transformers.IntegerCache(model.config))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="kv_cache_dtype must be 'int8', 'int4' or a pair of those, but is 'fp8'"):
        foveal.transformers.IntegerCache(transformers.LlamaConfig(), "fp8")
    with pytest.raises(ValueError, match="must have a layer of full attention, but has only DynamicSlidingWindowLayer"):
        foveal.transformers.IntegerCache(transformers.MistralConfig(sliding_window=8))
