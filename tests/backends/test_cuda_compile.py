"""The CUDA kernels compile, and compile well, for each generation of GPU. This needs NVRTC but no GPU."""

import re
import sys

import pytest

from harness import _cuda_compiler, sass

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")

# SMs, and the shared memory that a CTA may have.
DEVICES = {80: (108, 163 << 10), 89: (128, 99 << 10), 90: (132, 227 << 10), 100: (148, 227 << 10), 120: (170, 99 << 10)}
PLAIN = {"batch": 4, "seq_q": 4096, "seq_k": 4096, "heads": 16, "dtype": "bfloat16", "misalignment": 0}
NO_OPTIONS = {"mask": None, "alibi": 0, "window": 0, "softcap": 0, "causal": 0, "dropout": 0, "deterministic": False}
ALL_OPTIONS = {"mask": "float32", "alibi": 1, "window": 100, "softcap": 30}


def name_of(variant):
    return "-".join(f"{k}={v}" for k, v in variant.items())


def cases(*variants, marks=()):
    return [pytest.param(variant, id=name_of(variant), marks=marks) for variant in variants]


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def in_turns(architectures, *variants):
    """Each variant for each architecture. By default an architecture takes every third variant, or one of two."""
    period = min(3, len(variants))
    return [
        pytest.param(
            architecture,
            variant,
            id=f"{name_of(variant)}-{architecture}",
            marks=[pytest.mark.exhaustive] if (row + column) % period else [],
        )
        for row, variant in enumerate(variants)
        for column, architecture in enumerate(architectures)
    ]


def arguments(architecture, variant, family):
    fields = PLAIN | NO_OPTIONS | variant
    return (
        {"dim_v": fields["dim"], "out_dtype": fields["dtype"]} | fields,
        (architecture, *DEVICES[architecture]),
        family,
    )


def compile_attention(architecture, variant, family=""):
    kernel, (report, cubin) = _cuda_compiler.attention(*arguments(architecture, variant, family))
    assert_clean(report)
    return kernel, cubin


def compile_backward(architecture, variant, folder, family=""):
    """The plan's name, and the loops of all its passes."""
    kernel, passes = _cuda_compiler.backward(*arguments(architecture, variant, family))
    for report, _ in passes:
        assert_clean(report)
    return kernel, [loop for _, cubin in passes for loop in sass.product_loops(cubin, folder)]


def assert_clean(report):
    assert "registers" in report  # or the checks below would pass on nothing
    assert not re.search(r"C75\d\d", report), "ptxas serialised wgmma or ignored setmaxnreg"
    assert "warning" not in report


def assert_no_spills(loop):
    assert not {"LDL", "STL"} & set(loop), f"{loop.count('LDL')} loads and {loop.count('STL')} stores of spills"


@pytest.mark.parametrize(
    "variant",
    cases(
        *({"dim": dim} for dim in (64, 72, 128, 192, 256)),
        {"dim": 128, "dtype": "float16"},
        {"dim": 80, "dtype": "float16", "out_dtype": "float32"},
        {"dim": 256, "window": 100, "softcap": 30},
        {"dim": 64, "alibi": 1},
        {"dim": 128, "mask": "bool"},
        {"dim": 192, "dim_v": 128},
        {"dim": 128, "dropout": 1},
        {"dim": 64, "mask": "bfloat16", "seq_k": 577},
        {"dim": 128} | ALL_OPTIONS,
    )
    + cases(
        *({"dim": dim} for dim in (32, 96, 112, 160)),
        *({"dim": dim, "dtype": "float16"} for dim in (64, 256)),
        {"dim": 64, "dtype": "float16", "out_dtype": "float32"},
        *({"dim": dim, "window": 100, "softcap": 30} for dim in (64, 128)),
        {"dim": 128, "alibi": 1},
        *({"dim": dim, "mask": "bool"} for dim in (64, 256)),
        {"dim": 128, "mask": "bfloat16"},
        marks=pytest.mark.exhaustive,
    ),
)
def test_the_hopper_main_loop_is_tight(variant, tmp_path):
    kernel, cubin = compile_attention(90, variant)
    assert kernel.startswith("cuda hopper")
    loop = sass.main_loop(cubin, tmp_path)
    assert "HGMMA" in loop
    assert_no_spills(loop)


@pytest.mark.parametrize(
    ("architecture", "variant"),
    in_turns(
        DEVICES,
        *({"dim": dim} for dim in (64, 128, 256)),
        *({"dim": dim, "dtype": "float32"} for dim in (64, 80)),
        {"dim": 128, "dtype": "float16", "batch": 1, "seq_q": 1},
    ),
)
def test_the_general_main_loop_is_tight(architecture, variant, tmp_path):
    kernel, cubin = compile_attention(architecture, variant, "general")
    assert kernel.startswith("cuda general")
    assert_no_spills(sass.main_loop(cubin, tmp_path))


@pytest.mark.parametrize(
    ("architecture", "variant"),
    in_turns(
        [80, 89, 90, 120],  # sm_100 has the shared memory of sm_90.
        {"dim": 576, "dtype": "float32", "mask": "bool"},
        {"dim": 3, "dim_v": 300, "misalignment": 2} | ALL_OPTIONS,
    ),
)
def test_the_extremes_compile(architecture, variant, tmp_path):
    _, cubin = compile_attention(architecture, variant)
    assert "HMMA" in sass.main_loop(cubin, tmp_path)


@pytest.mark.parametrize(
    ("variant", "count"),
    [
        ({"dim": 64}, 1),
        exhaustive({"dim": 80, "dtype": "float16", "causal": 1}, 1),
        ({"dim": 128, "causal": 1}, 1),
        ({"dim": 256, "causal": 1}, 3),
        exhaustive({"dim": 64, "deterministic": True}, 2),
        ({"dim": 128, "deterministic": True}, 2),
        ({"dim": 64, "dropout": 1, "mask": "bool"}, 1),
        ({"dim": 128, "window": 100, "softcap": 30}, 3),
    ],
    ids=str,
)
def test_the_hopper_backward_loops_are_tight(variant, count, tmp_path):
    kernel, loops = compile_backward(90, variant, tmp_path)
    assert kernel.startswith("cuda hopper")
    assert len(loops) == count
    for loop in loops:
        assert_no_spills(loop)
        assert "R2UR" not in loop


@pytest.mark.parametrize(
    ("architecture", "variant"),
    [
        exhaustive(80, {"dim": 64}),
        (80, {"dim": 128, "causal": 1}),
        exhaustive(89, {"dim": 128, "dtype": "float16"}),
        (90, {"dim": 80, "dtype": "float32"}),
        exhaustive(100, {"dim": 64}),
        (100, {"dim": 128, "causal": 1}),
        (120, {"dim": 128, "deterministic": True}),
        (80, {"dim": 256}),
    ],
    ids=str,
)
def test_the_general_backward_loops_are_tight(architecture, variant, tmp_path):
    kernel, loops = compile_backward(architecture, variant, tmp_path, "general")
    assert kernel.startswith("cuda general")
    assert len(loops) == (2 if "two-pass" in kernel or "paired" in kernel else 1)
    for loop in loops:
        assert_no_spills(loop)


@pytest.mark.parametrize(
    ("architecture", "variant"),
    [
        (89, {"dim": 576, "dtype": "float32"}),
        (80, {"dim": 1, "dtype": "float32"}),
        (120, {"dim": 3, "dim_v": 40, "misalignment": 2, "dropout": 1} | ALL_OPTIONS),
    ],
    ids=str,
)
def test_the_backward_extremes_compile(architecture, variant, tmp_path):
    _, loops = compile_backward(architecture, variant, tmp_path)
    assert len(loops) >= 2


@pytest.mark.parametrize(
    ("architecture", "variant"),
    [
        (90, {"dim": 64, "functions": "documents"}),
        exhaustive(90, {"dim": 128, "functions": "neighbourhood"}),
        (90, {"dim": 128, "functions": "buckets", "score_tables": True}),
        (80, {"dim": 128, "functions": "documents distance"}),
    ],
    ids=str,
)
def test_the_loops_are_tight_with_functions(architecture, variant, tmp_path):
    _, cubin = compile_attention(architecture, variant)
    _, loops = compile_backward(architecture, variant, tmp_path)
    for loop in sass.main_loop(cubin, tmp_path), *loops:
        assert_no_spills(loop)


def test_the_hopper_forward_splits_its_keys_in_a_tight_loop(tmp_path):
    variant = {"dim": 128, "batch": 1, "seq_q": 128, "seq_k": 32768}
    kernel, cubin = compile_attention(90, variant)
    assert kernel.startswith("cuda hopper")
    assert kernel.endswith("splits")
    assert_no_spills(sass.main_loop(cubin, tmp_path))
    assert_clean(_cuda_compiler.combine(*arguments(90, variant, ""))[0])


def test_query_heads_go_apart_in_a_tight_loop(tmp_path):
    kernel, (loop,) = compile_backward(90, {"dim": 128, "kv_heads": 4, "causal": 1}, tmp_path)
    assert "by query heads" in kernel
    assert_no_spills(loop)


@pytest.mark.parametrize(("architecture", "length"), [(89, 8), (90, 25), exhaustive(80, 77), exhaustive(120, 25)])
def test_short_sequences_fit_their_few_registers(architecture, length, tmp_path):
    variant = {"dim": 64, "batch": 100, "seq_q": length, "seq_k": length}
    assert compile_attention(architecture, variant)[0].startswith("cuda general")
    kernel, (loop,) = compile_backward(architecture, variant, tmp_path)
    assert kernel.endswith("fused backward")
    assert loop.count("LDL") + loop.count("STL") < len(loop) / 100  # More CTAs are worth a word or two.


def test_functions_compile_beside_every_option(tmp_path):
    variant = {"dim": 256, "dropout": 1, "functions": "documents table"} | ALL_OPTIONS
    kernel, loops = compile_backward(90, variant, tmp_path)
    assert kernel.endswith("two-pass backward")
    assert any(step.startswith("RED") for loop in loops for step in loop)


@pytest.mark.parametrize(
    ("architecture", "variant"),
    [
        (90, {"dim": 64, "mask": "bool"}),
        (90, {"dim": 64, "functions": "documents buckets", "score_tables": True}),
        (120, {"dim": 64, "mask": "float32", "functions": "documents table"}),
    ],
    ids=str,
)
def test_the_block_mask_builders_compile(architecture, variant):
    for report, _ in _cuda_compiler.block_masks(*arguments(architecture, variant, "")):
        assert_clean(report)
        assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= 32  # ptxas may spill a few words for occupancy.


@pytest.mark.parametrize(
    ("architecture", "variant"),
    [
        (90, {"dim": 128}),
        (90, {"dim": 64, "dtype": "float16", "window": 3000, "cache": ("float16", 16, False)}),
        (90, {"dim": 256, "causal": 1}),
        (90, {"dim": 128, "functions": "documents"}),
        (90, {"dim": 190, "dim_v": 125, "misalignment": 2}),
        (80, {"dim": 128}),
        (89, {"dim": 256, "dtype": "float16", "functions": "documents"}),
        (120, {"dim": 64, "cache": ("bfloat16", 16, False)}),
    ],
    ids=str,
)
def test_the_8_bit_kernels_compile(architecture, variant, tmp_path):
    kernels = _cuda_compiler.eight_bit(*arguments(architecture, variant, "hopper" if architecture == 90 else "general"))
    for report, _ in kernels:
        assert_clean(report)
    loop = sass.main_loop(kernels[0][1], tmp_path)
    assert ("QGMMA" if architecture == 90 else "IMMA") in loop
    assert loop.count("LDL") + loop.count("STL") <= (0 if architecture == 90 else len(loop) / 50)


DECODE = {"batch": 64, "seq_q": 1, "dim": 128}
MLA = {"dim": 576, "dim_v": 512, "values_in_keys": True}


@pytest.mark.parametrize(
    "variant",
    cases(
        DECODE | MLA | {"cache": ("bfloat16", 64, False)},
        DECODE | MLA | {"dtype": "float16", "cache": ("float8_e4m3", 1, False)},
        {"dim": 512, "causal": 1},
    ),
)
def test_the_grouped_loops_are_tight(variant, tmp_path):
    kernel, cubin = compile_attention(90, variant)
    assert kernel.startswith("cuda grouped")
    loops = sass.product_loops(cubin, tmp_path)
    for softmax in True, False:  # the score warpgroup, and the value warpgroup
        assert_no_spills(min((loop for loop in loops if ("F2FP" in loop) == softmax), key=len))


@pytest.mark.parametrize(
    ("architecture", "variant", "family"),
    [
        exhaustive(90, {"dim": 64, "causal": 1, "cache": ("bfloat16", 16, False)}, "hopper"),
        (90, {"dim": 128, "causal": 1, "cache": ("bfloat16", 16, False)}, "hopper"),
        (90, {"dim": 256, "causal": 1, "cache": ("bfloat16", 8, False)}, "hopper"),
        (90, {"dim": 128, "causal": 1, "cache": ("bfloat16", 1, False)}, "hopper"),
        (90, {"dim": 128, "causal": 1, "cache": ("float8_e4m3", 16, False)}, "hopper"),
        (90, DECODE | {"cache": ("bfloat16", 16, False)}, "general"),
        (90, DECODE | {"cache": ("bfloat16", 16, True)}, "general"),
        (90, DECODE | {"cache": ("int4", 16, False), "dtype": "float32", "rotates": True}, "general"),
        (90, DECODE | {"cache": ("int8", 8, False), "seq_q": 32}, "general"),
        exhaustive(80, DECODE | {"cache": ("int8", 16, False)}, "general"),
        (90, {"dim": 128, "causal": 1, "cache": ("int4", 16, False)}, "general"),
        (89, DECODE | MLA | {"cache": ("int8", 64, False)}, "general"),
        exhaustive(90, DECODE | {"cache": ("float8_e4m3", 16, False)}, "general"),
        (80, DECODE | MLA | {"cache": ("bfloat16", 64, False)}, "general"),
        exhaustive(89, DECODE | {"dim": 64, "cache": ("bfloat16", 16, False)}, "general"),
        (100, DECODE | {"cache": ("float8_e4m3", 16, False)}, "general"),
        (120, DECODE | {"cache": ("float8_e5m2", 16, False)}, "general"),
        (80, DECODE | {"dtype": "float16", "cache": ("float8_e4m3", 16, True)}, "general"),
        (89, {"dim": 128, "causal": 1, "cache": ("bfloat16", 1, False)}, "general"),
        (120, DECODE | {"dtype": "float32", "cache": ("float8_e5m2", 3, True)}, "general"),
    ],
    ids=str,
)
def test_the_paged_main_loop_is_tight(architecture, variant, family, tmp_path):
    kernel, cubin = compile_attention(architecture, variant)
    assert kernel.startswith(f"cuda {family}")
    assert kernel.endswith("paged")
    assert_no_spills(sass.main_loop(cubin, tmp_path))


@pytest.mark.parametrize(
    ("architecture", "variant"),
    [(90, {"cache": ("bfloat16", 16, False)}), (80, {"cache": ("float8_e4m3", 16, False), "alibi": 1})],
    ids=str,
)
def test_the_loops_are_tight_with_shared_prefixes(architecture, variant, tmp_path):
    for report, cubin in _cuda_compiler.sharing(*arguments(architecture, DECODE | variant, "")):
        assert_clean(report)
        assert_no_spills(sass.main_loop(cubin, tmp_path))


@pytest.mark.parametrize(
    "variant",
    cases(
        {"dim": 128, "cache": ("int4", 16, False)},
        {"dim": 80, "dim_v": 48, "cache": ("float8_e4m3", 16, True), "functions": "documents"},
    ),
)
def test_the_kernels_for_gathered_prompts_compile(variant, tmp_path):
    (gather, _), (attention, cubin) = _cuda_compiler.gather(*arguments(90, variant, ""))
    assert_clean(gather + attention)
    assert "0 bytes spill stores" in gather
    assert_no_spills(sass.main_loop(cubin, tmp_path))


@pytest.mark.parametrize(
    ("architecture", "program", "macros"),
    [
        (90, "tokens", {"ELEMENT": 2, "WIDTH": 8, "ROTATION": 0, "NORM": 0, "FP8_MANTISSA": 0}),
        (90, "tokens", {"ELEMENT": 2, "WIDTH": 8, "ROTATION": 1, "NORM": 1, "FP8_MANTISSA": 0}),
        (80, "tokens", {"ELEMENT": 1, "WIDTH": 8, "ROTATION": 2, "NORM": 1, "FP8_MANTISSA": 3}),
        (120, "tokens", {"ELEMENT": 0, "WIDTH": 1, "ROTATION": 2, "NORM": 0, "FP8_MANTISSA": 2}),
        (90, "integer_tokens", {"ELEMENT": 2, "WIDTH": 8, "ROTATION": 0, "KEY_FORMAT": 9, "VALUE_FORMAT": 10}),
        (90, "norm_backward", {"ELEMENT": 2, "WIDTH": 8, "ROTATION": 1}),
        (89, "norm_backward", {"ELEMENT": 0, "WIDTH": 1, "ROTATION": 2}),
        (90, "blocks", {"WIDTH": 16}),
        (80, "blocks", {"WIDTH": 1}),
        (90, "prefixes", {"TABLE": 4}),
        (80, "prefixes", {"TABLE": 5}),
        (90, "block_states", {}),
    ],
    ids=str,
)
def test_the_kernels_that_metal_shares_keep_to_registers(architecture, program, macros):
    report, _ = _cuda_compiler.shared(program, macros, architecture)
    assert_clean(report)
    # With both a norm and fp8, ptxas spills a few words to stay at 128 registers.
    allowed = 16 if macros.get("NORM") and macros["FP8_MANTISSA"] else 0
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", report))) <= allowed


@pytest.mark.parametrize("architecture", DEVICES)
def test_the_small_kernels_compile(architecture):
    for report, _ in _cuda_compiler.helpers(architecture):
        assert_clean(report)
        assert " 0 bytes stack frame" in report


CHOSEN = {"kv_heads": 2, "dim": 256, "index_block": 4}


@pytest.mark.parametrize(
    ("architecture", "variant", "family"),
    [
        (90, CHOSEN, "grouped"),
        (90, MLA | {"kv_heads": 1, "index_block": 1, "cache": ("bfloat16", 64, False)}, "grouped"),
        (89, CHOSEN | {"dim": 128, "alibi": 1, "dropout": 1}, "general"),
    ],
)
def test_the_loops_over_chosen_keys_are_tight(architecture, variant, family, tmp_path):
    kernel, cubin = compile_attention(architecture, variant)
    assert kernel.startswith(f"cuda {family}")
    assert "chosen" in kernel
    assert_no_spills(min((loop for loop in sass.product_loops(cubin, tmp_path) if "F2FP" in loop), key=len))


@pytest.mark.parametrize(
    ("architecture", "variant"), [(90, CHOSEN), (89, CHOSEN | {"dim": 576, "dtype": "float32", "deterministic": True})]
)
def test_the_backward_pass_over_chosen_keys_is_tight(architecture, variant, tmp_path):
    kernel, loops = compile_backward(architecture, variant, tmp_path)
    assert kernel.endswith("chosen backward")
    assert kernel.startswith("cuda hopper" if architecture == 90 else "cuda general")
    assert_no_spills(min(loops, key=len))


@pytest.mark.parametrize(
    "variant", cases(CHOSEN, CHOSEN | DECODE | {"index_block": 3, "cache": ("bfloat16", 16, False)})
)
def test_the_lists_of_chosen_keys_and_their_sums_compile(variant):
    for report, _ in _cuda_compiler.key_lists(*arguments(80, variant, "")):
        assert_clean(report)
