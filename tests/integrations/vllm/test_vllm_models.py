"""Tiny models in vLLM's engine give what transformers gives, so no option is dropped on the way to foveal.

Without a GPU the engine runs in float32. On one it runs in bfloat16, and must be as close as vLLM's own back end.
"""

import random

import numpy as np
import pytest
import torch
from PIL import Image

from harness.vllm import models
from harness.vllm.processes import ON_GPU, needs_gpu, needs_vllm, run, start

pytestmark = needs_vllm

STEPS, CHUNK = 5, 160
MOST = 0.06  # the error allowed in bfloat16
DTYPE = "bfloat16" if ON_GPU else "float32"


def tokens(count, seed):
    return random.Random(seed).choices(range(10, models.VOCABULARY), k=count)


# A prompt in chunks among decodes. Then prompts that find it in the prefix cache, and share its pages as they decode.
DOCUMENT = tokens(300, 0)
PROMPTS = [[tokens(1, 1), DOCUMENT, tokens(9, 2)], [DOCUMENT[:288] + tokens(n, n) for n in (3, 140, 20)]]
ROUNDS = [[{"prompt_token_ids": prompt} for prompt in prompts] for prompts in PROMPTS]


def distance(ours, theirs):
    """The root mean square of the difference."""
    return torch.cat([torch.as_tensor(x) - torch.as_tensor(y) for x, y in zip(ours, theirs, strict=True)]).std().item()


def check(function, arguments, error_of, peer=None, tolerance=2e-5, own=None, most=MOST, **options):
    """Gives foveal's results, its engine, and the error that was allowed. The peer lacks the options in `own`."""
    options |= {"dtype": DTYPE}
    theirs = ON_GPU and peer is not False and start(function, *arguments, **options, attention_backend=peer)
    results, engine = run(function, *arguments, **options, **own or {})
    assert {"foveal._vllm.backend", "foveal._vllm.latent"} & engine.backends
    error = error_of(results)
    print(f"\nfoveal is {error:.2e} from transformers")
    if theirs:
        peer_results, peer_engine = theirs.result()
        peer_names = [name for name in peer_engine.backends if ".backends." in name]
        print(f"{peer_names} is {error_of(peer_results):.2e} from transformers")
        tolerance = min(1.5 * error_of(peer_results), most)  # The peer may be wrong too.
    assert error < tolerance
    return results, engine, tolerance


def error_from(model):
    return lambda results: distance(
        [rows for _, _, rows in results], [models.log_probabilities(model, *result[:2]) for result in results]
    )


def check_generation(folder, model, **options):
    options = {"max_num_batched_tokens": CHUNK, "graphs": "FULL_DECODE_ONLY"} | options
    results, engine, tolerance = check("engine.generate", (folder, ROUNDS, STEPS), error_from(model), **options)
    assert engine.counters["prefix_cache_hits"] >= 3 * 256
    assert engine.graphs or not ON_GPU
    assert engine.precisions <= {"full"}  # A step that a graph replays makes no call.
    return results, engine, tolerance


def no_window(model):
    model.config.get_text_config().sliding_window = 1000


def no_softcap(model):
    for layer in model.model.layers:
        layer.self_attn.attn_logit_softcapping = None


def no_sinks(model):
    for layer in model.model.layers:
        layer.self_attn.sinks.fill_(-100)


def no_alibi(model):
    for layer in model.transformer.h:
        layer.self_attention.register_forward_pre_hook(
            lambda _, arguments, named: (arguments, named | {"alibi": 0 * named["alibi"]}), with_kwargs=True
        )


@pytest.mark.parametrize(
    ("name", "omissions", "peer"),
    [
        pytest.param("gemma2", [no_window, no_softcap], None, id="window-softcap"),
        pytest.param("granite_swa", [no_window, no_sinks], None, id="window-sinks"),
        pytest.param("bloom", [no_alibi], "TRITON_ATTN", id="alibi"),  # FlashAttention 3 lacks it.
        pytest.param("deepseek_v3", [], None, id="mla", marks=needs_gpu),
    ],
)
def test_a_decoder(name, omissions, peer, tmp_path):
    results, _, tolerance = check_generation(tmp_path, models.save(name, tmp_path), peer=peer)
    for omit in omissions:  # Each option matters to this model.
        omit(model := models.build(name))
        assert error_from(model)(results) > 2 * tolerance


@pytest.mark.parametrize(
    ("name", "cache", "scales", "peer"),
    [
        pytest.param("llama", "fp8", (0.0037, 0.11), None, id="e4m3"),
        pytest.param("llama", "fp8_e5m2", (0.37, 0.11), None, id="e5m2"),
        pytest.param("deepseek_v3", "fp8", (0.37, 0.37), "TRITON_MLA", id="mla"),
    ],
)
def test_an_fp8_cache(name, cache, scales, peer, tmp_path):
    if ON_GPU and cache == "fp8_e5m2":
        pytest.skip("vLLM's own back ends read e5m2 only with FlashInfer")
    model = models.save(name, tmp_path)
    dtype = torch.float8_e5m2 if cache == "fp8_e5m2" else torch.float8_e4m3fn
    models.as_served(model, *(models.as_float8(dtype, scale) for scale in scales))
    # A difference in a key's last bit may round it to another of fp8's few values.
    results, *_ = check_generation(tmp_path, model, kv_cache_dtype=cache, scales=scales, peer=peer, tolerance=2e-3)
    assert error_from(models.build(name))(results) > (error_from(model)(results) if ON_GPU else 1e-2)


@pytest.mark.parametrize(
    ("name", "cache", "token_bytes"), [("llama", "int8_int4", 2 * 2 * (68 + 40)), ("deepseek_v3", "int8", 2 * 612)]
)
def test_an_integer_cache(name, cache, token_bytes, tmp_path):
    formats, memory = cache.split("_"), 4 << 20
    model = models.save(name, tmp_path)
    models.as_served(model, models.as_integers(formats[0]), models.as_integers(formats[-1]))
    options = {"own": {"kv_cache_dtype": cache}, "kv_cache_memory_bytes": memory}
    options["most"] = 0.1 if "int4" in formats else MOST  # bfloat16's rounding changes some of int4's coarse codes.
    results, engine, tolerance = check_generation(tmp_path, model, tolerance=1e-2, **options)
    assert engine.blocks == memory // (16 * token_bytes)
    if "int4" in formats and not ON_GPU:
        assert error_from(models.build(name))(results) > 2 * tolerance


def test_8_bits_reach_prefill_and_decoding(tmp_path):
    """MLA takes a prompt to attention_varlen, and the rest to paged_attention."""
    model = models.save("deepseek_v3", tmp_path)
    own = {"additional_config": {"foveal": {"precision": "8bit"}}}
    _, engine, _ = check("engine.generate", (tmp_path, ROUNDS[:1], 2), error_from(model), tolerance=0.03, own=own)
    assert engine.precisions == {"8bit"}


def test_a_draft_model(tmp_path):
    """The model drafts for itself, so most drafts are accepted."""
    draft = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    _, engine, _ = check_generation(tmp_path, models.save("llama", tmp_path), speculative_config=draft)
    assert engine.counters["spec_decode_num_accepted_tokens"] > 0.7 * engine.counters["spec_decode_num_draft_tokens"]


def test_mla_with_speculation(tmp_path):
    """The longer chunks of prompts take the prefill back end, with and without earlier keys."""
    ngrams = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    _, engine, _ = check_generation(tmp_path, models.save("deepseek_v3", tmp_path), speculative_config=ngrams)
    assert engine.counters["spec_decode_num_draft_tokens"]


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_sparse_mla(cache, tmp_path):
    """It has no peer, as vLLM's own back ends want lists of a multiple of 128."""
    model = models.save("deepseek_v32", tmp_path)
    rounded = models.as_float8(torch.float8_e4m3fn, 0.37) if cache == "fp8" else torch.clone
    models.as_served(model, rounded, rounded)
    tolerance = MOST if ON_GPU else 2e-3 if cache == "fp8" else 2e-5
    options = {"kv_cache_dtype": cache, "scales": (0.37, 0.37), "block_size": 64, "tolerance": tolerance}
    results, *_ = check_generation(tmp_path, model, peer=False, **options)
    assert error_from(models.build("deepseek_v32"))(results) > 2 * tolerance


@needs_gpu
def test_graphs_of_mixed_batches(tmp_path):
    _, engine, _ = check_generation(tmp_path, models.save("llama", tmp_path), graphs="FULL")
    assert engine.graphs > 2 * STEPS  # more than the decoding steps


@needs_gpu
def test_compiled_as_vllm_is_by_default(tmp_path):
    check_generation(tmp_path, models.save("llama", tmp_path), graphs="FULL_AND_PIECEWISE", compiled=True)


@needs_gpu  # vLLM has no invariant matrix products for a CPU.
@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_batch_invariance(name, tmp_path):
    """The same prompt alone, in other chunks among other prompts, and from the prefix cache."""
    model = models.save(name, tmp_path)
    document, salted = ROUNDS[0][1], ROUNDS[0][1] | {"cache_salt": "not cached"}
    rounds = [[document], [*ROUNDS[1][:2], {"prompt_token_ids": tokens(77, 3)}, salted], [document]]
    options = {"max_num_batched_tokens": CHUNK, "graphs": "FULL_DECODE_ONLY", "invariant": True}
    results, *_ = check("engine.generate", (tmp_path, rounds, STEPS), error_from(model), **options)
    assert results[0] == results[4] == results[5]


def test_an_encoder_with_a_window(tmp_path):
    model = models.save("modernbert", tmp_path)
    models.tokenizer().save_pretrained(tmp_path)
    prompts = [tokens(length, length) for length in (70, 1, 200, 9)]

    def error_of(states):
        return distance(states, [model(torch.tensor([prompt])).last_hidden_state[0] for prompt in prompts])

    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    states, _, tolerance = check("engine.embed", (tmp_path, inputs), error_of)
    model.config.sliding_window = 1000
    assert error_of(states) > 2 * tolerance


def test_image_tokens_see_each_other(tmp_path):
    model, processor = models.save("gemma3", tmp_path), models.image_processor()
    processor.save_pretrained(tmp_path)
    images = [Image.fromarray(x) for x in np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)]
    shown, image = [[], images[:2], images[2:]], [model.config.boi_token_index]
    texts = [tokens(9, 0), tokens(30, 1) + image + tokens(5, 2) + image + tokens(2, 3), image + tokens(1, 4)]
    prompts = [
        {"prompt_token_ids": text} | ({"multi_modal_data": {"image": some}} if some else {})
        for text, some in zip(texts, shown, strict=True)
    ]

    def error_of(results, two_way=True):
        expected = []
        for (prompt, generated, _), some in zip(results, shown, strict=True):
            inputs = {"pixel_values": processor.image_processor(some, return_tensors="pt").pixel_values} if some else {}
            in_image = torch.tensor([prompt + generated[:-1]]) == model.config.image_token_index
            inputs["token_type_ids"] = (in_image & two_way).long()
            expected.append(models.log_probabilities(model, prompt, generated, **inputs))
        return distance([rows for _, _, rows in results], expected)

    options = {"skip_tokenizer_init": False, "max_num_batched_tokens": 64, "mm_encoder_attn_backend": "TORCH_SDPA"}
    arguments = tmp_path, [prompts], STEPS
    results, _, tolerance = check("engine.generate", arguments, error_of, "TRITON_ATTN", graphs="FULL", **options)
    assert error_of(results, two_way=False) > 2 * tolerance
