"""The plug-in's layers against float64, with the options of models that are too large to test, and its refusals."""

import pytest
import torch

from foveal import _vllm
from harness import ROOT
from harness.scripts import run_script
from harness.vllm import call, models
from harness.vllm.processes import ON_GPU, needs_vllm, process

DTYPE, TOLERANCE = (torch.bfloat16, 3e-2) if ON_GPU else (torch.float32, 1e-5)
LENGTHS, COUNTS, WINDOW = (200, 90, 41), [150, 1, 41], 20
IMAGES = {0: [(5, 20), (40, 75), (100, 110)], 2: [(0, 40)]}  # One began in an earlier chunk, and two pass the window.
SPARSE = {"use_mla": True, "head_size": 576, "use_sparse": True}


@pytest.fixture(scope="module")
def _pool():
    with process() as pool:
        yield pool


@pytest.fixture
def layers(_pool):
    """Calls a function of harness.vllm.layers. The tests share its process."""
    return lambda name, *arguments, **keywords: _pool.submit(call, f"layers.{name}", *arguments, **keywords).result()


def draw(lengths=LENGTHS, dim_v=64):
    return [[torch.randn(n, *shape).to(DTYPE) for shape in ((4, 64), (2, 64), (2, dim_v))] for n in lengths]


def check(outputs, sequences, visible, tolerance=TOLERANCE):
    for b, (out, sequence) in enumerate(zip(outputs, sequences, strict=True)):
        q, k, v = (x.double().transpose(0, 1) for x in sequence)
        position = torch.arange(q.shape[1])
        mask = visible(b, position[:, None], position)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1)
        torch.testing.assert_close(torch.tensor(out).double(), expected[-len(out) :], atol=tolerance, rtol=0)


@needs_vllm
@pytest.mark.parametrize("padding", [1, 3])
def test_a_padded_step_of_decoding(padding, layers):
    """The batch has one sequence of padding, and as many tokens or more."""
    sequences = draw()
    check(layers("attend", sequences, [1, 1, 1], padding=padding), sequences, lambda b, i, j: j <= i)


@needs_vllm
@pytest.mark.parametrize("causal", [False, torch.tensor([0, 1, 1, 0]).int()], ids=["none", "some"])
def test_sequences_that_are_not_causal(causal, layers):
    sequences, flags = draw(), torch.as_tensor(causal).expand(4).bool()
    outputs = layers("attend", sequences, COUNTS, step={"causal": causal}, sliding_window=WINDOW)
    check(outputs, sequences, lambda b, i, j: ((j <= i) | ~flags[b]) & ((i - j).abs() < WINDOW))


@needs_vllm
@pytest.mark.parametrize(("two_way", "clamped"), [(True, False), (True, True), (False, False)])
def test_images_and_a_window(two_way, clamped, layers):
    def visible(b, i, j):
        seen = (j <= i) & (i - j < WINDOW)
        for first, last in IMAGES.get(b, ()) if two_way else ():
            seen |= (first <= i) & (i <= last) & (first <= j) & (j <= last) & ((i - j < WINDOW) | (not clamped))
        return seen

    sequences, layer = draw(), {"use_mm_prefix": two_way, "mm_prefix_clamp_sliding_window": clamped}
    outputs = layers("attend", sequences, COUNTS, {"mm_req_doc_ranges": IMAGES}, layer, sliding_window=WINDOW)
    check(outputs, sequences, visible)


@needs_vllm
def test_a_scale_for_each_head_and_narrower_values(layers):
    sequences, scales = draw(dim_v=32), {"_k_scale": torch.tensor([0.5, 2**-8]), "_v_scale": torch.tensor([2**-9, 4.0])}
    outputs = layers("attend", sequences, COUNTS, layer=scales, kv_cache_dtype="fp8")

    def stored(x, scale):
        return (x / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale[:, None]

    rounded = [(q, stored(k, scales["_k_scale"]), stored(v, scales["_v_scale"])) for q, k, v in sequences]
    check(outputs, rounded, lambda b, i, j: j <= i)


@needs_vllm
@pytest.mark.parametrize(("cache", "dim_v"), [("int8", 64), ("int4", 64), ("int8_int4", 64), ("int8_int4", 32)])
def test_an_integer_cache(cache, dim_v, layers):
    sequences, formats = draw(dim_v=dim_v), cache.split("_")
    keys, values = models.as_integers(formats[0]), models.as_integers(formats[-1])
    rounded = [(q, keys(k), values(v)) for q, k, v in sequences]
    for counts in COUNTS, [1, 1, 1]:
        outputs = layers("attend", sequences, counts, padding=1, kv_cache_dtype=cache)
        check(outputs, rounded, lambda b, i, j: j <= i, 3e-2)  # The products may have bfloat16's precision.


@needs_vllm
def test_an_integer_cache_is_refused_where_it_would_be_misread(layers):
    with pytest.raises(ValueError, match=r"int4 is a format of foveal's, and needs --attention-backend FOVEAL"):
        layers("choose", None, kv_cache_dtype="int4")
    with pytest.raises(ValueError, match="multiple of 32, but they have 48 and 64 columns"):
        layers("attend", draw(dim_v=48), COUNTS, kv_cache_dtype="int8")
    triton, mla = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend", "foveal._vllm.mla.FovealMLABackend"
    for backend, reason in (triton, "has a back end of its own, TRITON_ATTN"), (mla, ".* writes its cache itself"):
        layers("build_beside", backend, "fp8")
        with pytest.raises(ValueError, match=f"int8 cannot serve this model: layers.3 {reason}"):
            layers("build_beside", backend, "int8")
    with pytest.raises(ValueError, match="--monokernel"):
        layers("build_beside", "foveal._vllm.backend.FovealBackend", "int8", monokernel=True)


@needs_vllm
@pytest.mark.parametrize(
    ("options", "invariant", "message"),
    [
        ("8bit", False, "must be like .*, but is '8bit'"),
        ({"precison": "8bit"}, False, "must be like .*precison"),
        ({"precision": "int8"}, False, "must be in .*'8bit'.*, but is 'int8'"),
        ({"precision": "8bit"}, True, "cannot be '8bit' with VLLM_BATCH_INVARIANT=1"),
    ],
)
def test_bad_options_of_foveal(options, invariant, message, layers):
    with pytest.raises(ValueError, match=f"--additional-config: .*{message}"):
        layers("attend", draw(), COUNTS, invariant=invariant, foveal=options)


@needs_vllm
def test_sparse_mla_with_sinks_and_stale_choices_in_its_padding(layers):
    q, latents, sinks = torch.randn(3, 4, 576).to(DTYPE), torch.randn(2, 64, 576).to(DTYPE), torch.randn(4) + 3
    indices = torch.rand(3, 64).argsort()[:, :20].int()
    chosen = latents.double()[torch.arange(2)[:, None], indices[:2]]
    scores = torch.cat([q[:2].double() @ chosen.mT / 24, sinks.expand(2, 4)[..., None]], -1)
    expected = scores.softmax(-1)[..., :-1] @ chosen[..., :512]
    out = torch.tensor(layers("decode_sparsely", q, latents, indices, sinks))
    torch.testing.assert_close(out.double(), expected, atol=TOLERANCE, rtol=0)


@needs_vllm
def test_an_invariant_query_has_the_same_bits_in_any_chunk_and_batch(layers):
    long, *others = draw((1300, 90, 41))
    (whole,) = layers("attend", [long], [1300], invariant=True)
    check([whole], [long], lambda b, i, j: j <= i)
    for count in 1, 3, 700:
        assert layers("attend", [*others, long], [90, 1, count], invariant=True)[-1] == whole[-count:]


@needs_vllm
@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"head_size": 640}, "head_size"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "the model's dtype, torch.bfloat16, but kv_cache_dtype is float16"),
        ({"block_size": 8}, "block_size"),
        ({"use_rswa": True}, "R-SWA"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
        ({"use_batch_invariant": True, "use_mm_prefix": True}, "invariance not supported with image"),
        ({"use_batch_invariant": True, "attn_type": "encoder_only"}, "invariance not supported in an encoder"),
        ({"use_sparse": True}, "sparse"),
        (SPARSE | {"kv_cache_dtype": "int8"}, "kv_cache_dtype"),
        (SPARSE | {"kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype"),
        (SPARSE | {"use_batch_invariant": True}, "batch invariance"),
        (SPARSE | {"use_hisparse": True}, "HiSparse"),
        ({"use_mla": True, "head_size": 576, "use_pcp": True}, "PCP"),
        ({"use_mla": True, "head_size": 576, "use_non_causal": True}, "non-causal"),
        ({"use_mla": True, "head_size": 576, "has_sliding_window": True}, "sliding window"),
        ({"use_mla": True, "head_size": 576, "kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"use_mla": True, "head_size": 576, "kv_cache_dtype": "int8_int4"}, "kv_cache_dtype"),
    ],
)
def test_a_refusal_gives_its_reason(layer, reason, layers):
    with pytest.raises(ValueError, match=f"FOVEAL cannot run this model: [^;]*{reason}[^;]*The layer"):
        layers("choose", **layer)


@needs_vllm
def test_an_option_of_another_back_end_is_refused(layers):
    with pytest.raises(NotImplementedError, match="chunk_lookback"):
        layers("attend", draw(), COUNTS, chunk_lookback=1)


@needs_vllm
def test_an_untested_release_stops_only_those_who_choose_foveal(layers):
    with pytest.raises(RuntimeError, match=f"tested with vLLM {_vllm.TESTED_RELEASE}, but this is vLLM 0.360.1"):
        layers("choose", version="0.360.1")
    assert layers("choose", None, version="0.360.1").startswith("vllm.")
    assert "FOVEAL is not available" in layers("register_without_a_registry")


# A new release of vLLM may add to these, and then the plug-in must pass the option on or refuse it.
PASSED_ON = """
    alibi_slopes attn_type block_size block_table_tensor causal dtype has_sink has_sliding_window head_size
    kv_cache_dtype logits_soft_cap max_query_len mm_req_doc_ranges num_actual_tokens num_heads num_kv_heads
    query_start_loc query_start_loc_cpu scale seq_lens seq_lens_cpu_upper_bound sinks sliding_window slot_mapping
    use_batch_invariant use_mla use_mm_prefix use_non_causal use_per_head_quant_scales use_sparse"""
REFUSED = """
    chunk_lookback dcp_local_seq_lens dcp_local_seq_lens_cpu_upper_bound req_idx rswa_prefix_lens use_alibi_sqrt use_dcp
    use_hisparse use_pcp use_rswa"""
# Hints, and what vLLM's own layers and wrappers act on.
NOT_NEEDED = """
    encoder_seq_lens encoder_seq_lens_cpu is_prefilling kv_sharing_target_layer_name logits_indices_padded
    mamba_prefill_checkpoints max_logits_per_req max_seq_len num_logits_indices num_reqs positions
    use_adaptive_verification use_kv_connector"""


@needs_vllm
def test_each_of_vllms_options_is_accounted_for(layers):
    assert layers("options") == set(f"{PASSED_ON} {REFUSED} {NOT_NEEDED}".split())


def test_the_tests_pin_the_release_that_the_plug_in_takes():
    assert f"\nvllm=={_vllm.TESTED_RELEASE}." in (ROOT / "tests/harness/vllm/requirements.txt").read_text()


def test_importing_foveal_and_its_entry_point_imports_no_framework():
    script = "import sys, foveal._vllm; print({'vllm', 'torch'} & set(sys.modules))"
    assert run_script(script).stdout.strip() == "set()"
