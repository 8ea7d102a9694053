"""attn_implementation="foveal_8bit"."""

import copy

import pytest
import torch
import transformers

import foveal
from harness.accuracy import assert_identical
from harness.hf import VOCABULARY, compile_and_watch, models, positions, text
from harness.spies import FORWARD, spy


@pytest.fixture
def model():
    model = copy.deepcopy(models("llama")[0])
    model.set_attn_implementation("foveal_8bit")
    return model


def precisions(seen):
    return {call.get("precision", "full") for call, _ in seen}


def test_a_layer_gives_what_the_option_does(model):
    q, k, v = torch.randn(3, 1, 2, 1500, 64)
    out, _ = transformers.AttentionInterface()["foveal_8bit"](torch.nn.Module(), q, k, v, None, is_causal=True)
    assert_identical(out, foveal.attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=True, precision="8bit"))


def test_every_kind_of_call_has_the_option_until_the_model_is_switched_back(model, monkeypatch):
    seen, tokens = spy(monkeypatch, FORWARD), text()["input_ids"]
    model.generate(**text("left"), max_new_tokens=2)
    model(tokens, position_ids=positions([9, 10], [19]), use_cache=False)
    model(tokens, past_key_values=foveal.transformers.IntegerCache(model.config))
    settings = transformers.GenerationConfig(max_new_tokens=2, eos_token_id=-1, pad_token_id=0)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16)
    model.generate_batch([[3, 4, VOCABULARY - 1]], settings, sizes, progress_bar=False)
    compile_and_watch(model)[0](tokens, use_cache=False)
    assert len(seen) >= 12
    assert precisions(seen) == {"8bit"}
    seen.clear()
    model.set_attn_implementation("foveal")
    model(**text("left"))  # A call without padding goes round the spy.
    assert precisions(seen) == {"full"}


def test_training_is_refused(model):
    model.requires_grad_()
    with pytest.raises(ValueError, match=r'"foveal_8bit" is for inference, but the inputs of LlamaAttention require a'):
        model(**text())
    with torch.no_grad():
        assert model(**text()).logits.isfinite().all()
