"""SmolLM2's greedy tokens in vLLM are those of transformers."""

import pytest
import torch
import transformers

from harness.vllm import models
from harness.vllm.processes import needs_vllm, run

pytestmark = needs_vllm

NAME, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 10
STORY = (
    "The keeper of the old lighthouse lived on a rock seven miles from the coast. Each evening she climbed ninety-one "
    "steps, trimmed the wick and wrote the weather in a green book. Her only company was a grey cat called Biscuit. "
)
ROUNDS = [
    ["The capital of France is", f"{STORY}Question: What was the cat called? Answer:", "def fibonacci(n):"],
    [f"{STORY}One stormy night,", f"{STORY}Each evening she", "Hi"],
]


def test_greedy_tokens_with_chunked_prefill_prefix_caching_and_speculation():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32", attn_implementation="eager")
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    rounds = [[{"prompt_token_ids": tokenizer.encode(text)} for text in texts] for texts in ROUNDS]
    ngrams = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    options = {"dtype": "float32", "max_num_batched_tokens": 48, "max_model_len": 128, "speculative_config": ngrams}
    results, engine = run("engine.generate", NAME, rounds, STEPS, logprobs=False, **options)
    assert "foveal._vllm.backend" in engine.backends
    assert engine.counters["prefix_cache_hits"]
    assert engine.counters["spec_decode_num_accepted_tokens"]
    with torch.no_grad():
        for prompt, generated, _ in results:
            assert generated == models.log_probabilities(model, prompt, generated).argmax(-1).tolist()
