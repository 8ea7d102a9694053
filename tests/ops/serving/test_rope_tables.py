"""`rope_tables`, and `rope` with them, against transformers."""

import copy
import importlib

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from transformers import AutoConfig, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

import foveal
from harness.accuracy import assert_identical
from harness.errors import cases, refusal
from harness.tracing import Module

CONTEXT = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, CONTEXT: 2048}
SCALINGS = {
    "plain": {"rope_type": "default", "rope_theta": 10000.0},
    "linear": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    "llama3": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, CONTEXT: 1024}
    | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": YARN,
    "yarn_untruncated": YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
    "yarn_mscale": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    "yarn_attention_factor": YARN | {"attention_factor": 1.3},
    "yarn_implied_factor": YARN | {"factor": None, "beta_fast": 0, "max_position_embeddings": 8192},
    "proportional": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.3, "factor": 2.0},
}
LENGTH = 8192


def longrope(pairs, **fields):
    lists = {"short_factor": np.linspace(1, 2, pairs).tolist(), "long_factor": np.linspace(1, 40, pairs).tolist()}
    return {"rope_type": "longrope", "rope_theta": 1e4, CONTEXT: 64} | lists | fields


def llama(scaling, dim, context=LENGTH):
    return LlamaConfig(head_dim=dim, max_position_embeddings=context, rope_parameters=dict(scaling))


def of_transformers(scaling, dim):
    return LlamaRotaryEmbedding(llama(scaling, dim))(torch.empty(0), torch.arange(LENGTH)[None])


def assert_close(tables, expected, base):
    """torch's power may be a last bit off, and then so is each angle of that pair."""
    length, pairs = expected[0].shape[1], expected[0].shape[2] // 2
    allowed = 1e-6 + 6e-7 * torch.arange(length)[:, None] * base ** (-torch.arange(pairs) / pairs)
    for table, doubled in zip(tables, expected, strict=True):
        assert (table.dtype, table.shape) == (torch.float32, (length, pairs))
        errors = (table - doubled[0, :, :pairs]).abs()
        assert (errors <= allowed).all()
        assert errors.amax(0).median() < 1e-6


@pytest.mark.parametrize("dim", [64, 80])
@pytest.mark.parametrize("name", SCALINGS)
def test_the_tables_match_transformers(name, dim):
    scaling = SCALINGS[name]
    assert_close(foveal.rope_tables(LENGTH, dim, scaling=scaling), of_transformers(scaling, dim), scaling["rope_theta"])


@pytest.mark.parametrize("length", [64, 65, 300])
@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.5}, 64),
        ({"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0, "partial_rotary_factor": 0.33}, 64),
        (longrope(32), 512),
        (longrope(32, factor=3.0), 512),
        (longrope(24, attention_factor=1.1, partial_rotary_factor=0.75), 512),
    ],
)
def test_types_that_depend_on_the_length(scaling, context, length):
    config = llama(scaling, 64, context)
    expected = LlamaRotaryEmbedding(config)(torch.empty(0), torch.arange(length)[None])
    assert_close(foveal.rope_tables(length, config=config), expected, 1e4)
    given = scaling | {"max_position_embeddings": context}
    assert_close(foveal.rope_tables(length, scaling=given, head_dim=64), expected, 1e4)


def rotary_module(folder, name, config):
    return getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), name)(config)


HUNYUAN = {"rope_type": "dynamic", "rope_theta": 1e4, "alpha": 1000.0, "factor": 1.0, "beta_fast": 32}
PHIMOE = longrope(64, short_mscale=1.1, long_mscale=1.2)


@pytest.mark.parametrize(
    ("model", "module", "layer_type", "changes"),
    [
        ("gpt_neox", "GPTNeoXRotaryEmbedding", None, {}),
        ("gpt_neox", "GPTNeoXRotaryEmbedding", None, {"hidden_size": 64 * 84}),  # It rotates 21 of 84, rounded up.
        ("gemma3", "Gemma3RotaryEmbedding", "sliding_attention", {}),
        ("gemma4", "Gemma4TextRotaryEmbedding", "sliding_attention", {}),
        ("gemma4", "Gemma4TextRotaryEmbedding", "full_attention", {}),
        ("deepseek_v3", "DeepseekV3RotaryEmbedding", None, {"rope_parameters": YARN}),
        ("ministral3", "Ministral3RotaryEmbedding", None, {}),
        ("phi3", "Phi3RotaryEmbedding", None, {"rope_parameters": longrope(48), CONTEXT: 32}),
        ("phimoe", "PhimoeRotaryEmbedding", None, {"rope_parameters": PHIMOE}),
        ("hunyuan_v1_dense", "HunYuanDenseV1RotaryEmbedding", None, {"rope_parameters": HUNYUAN, "head_dim": 64}),
    ],
)
def test_a_config_gives_the_tables_of_its_model(model, module, layer_type, changes):
    config = AutoConfig.for_model(model, **copy.deepcopy(changes))
    rotary = rotary_module(model, module, config.get_text_config())
    expected = rotary(torch.empty(0), torch.arange(100)[None], *[layer_type] * (layer_type is not None))
    assert_close(foveal.rope_tables(100, config=config, layer_type=layer_type), expected, 1e4)


def test_mrope_picks_a_row_for_each_pair():
    sections = [16, 24, 24]
    config = AutoConfig.for_model("qwen2_vl_text", rope_parameters={"type": "mrope", "mrope_section": sections})
    positions = torch.randint(20, (3, 7))
    expected = rotary_module("qwen2_vl", "Qwen2VLRotaryEmbedding", config)(torch.empty(0), positions[:, None])
    rows = positions.repeat_interleave(torch.tensor(sections), 0).T
    for table, doubled in zip(foveal.rope_tables(20, config=config), expected, strict=True):
        torch.testing.assert_close(table.gather(0, rows), doubled[0, :, :64])


def test_a_partial_factor_passes_where_it_is_shown_to_agree():
    part, expected = {"partial_rotary_factor": 0.25}, foveal.rope_tables(5, 16)
    assert_identical(foveal.rope_tables(5, 16, scaling=part, head_dim=64), expected)
    assert_identical(foveal.rope_tables(5, 16, scaling=part | {"mrope_section": [2, 3, 3]}), expected)
    assert_identical(foveal.rope_tables(5, 16, scaling={"partial_rotary_factor": 1.0}), expected)
    assert foveal.rope_tables(5, 16, scaling=longrope(8, factor=1.0) | part)[0].shape == (5, 8)


def test_a_scale_for_the_queries_is_named_where_it_applies():
    scaling = YARN | {"llama_4_scaling_beta": 0.1}
    with pytest.warns(UserWarning, match=r"llama_4_scaling_beta=0\.1 .* From position 2048 on"):
        tables = foveal.rope_tables(2049, 8, scaling=scaling)
    assert_identical(tables, foveal.rope_tables(2049, 8, scaling=YARN))


def test_the_rotation_matches_transformers():
    q, k = torch.randn(2, 2, 100, 3, 64)
    cos, sin = (table[:, :100] for table in of_transformers(YARN, 64))
    expected = apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2)
    result = foveal.rope_qk(q, k, *foveal.rope_tables(100, 64, scaling=YARN))
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4)


def test_the_base_and_the_older_key_for_the_kind():
    cos, sin = foveal.rope_tables(3, 4, base=100, scaling={"type": "linear", "factor": 2})
    angles = torch.tensor([[0, 0], [0.5, 0.05], [1, 0.1]])
    torch.testing.assert_close((cos, sin), (angles.cos(), angles.sin()))


def test_like_gives_the_kind_and_the_device(backend):
    assert all(x.device.type == backend.device for x in foveal.rope_tables(3, 4, like=backend.indices([])))
    cos, _ = foveal.rope_tables(3, 4, like=np.empty(0, np.float16))
    assert (type(cos), cos.dtype) == (np.ndarray, np.float32)


@pytest.mark.parametrize(("length", "dim"), [(0, 8), (5, 0)])
def test_empty_tables(length, dim):
    assert [x.shape for x in foveal.rope_tables(length, dim)] == [(length, dim // 2)] * 2


def test_numbers_may_be_arrays():
    scaling = {"rope_type": "linear", "factor": torch.tensor(2.0)}
    tables = foveal.rope_tables(torch.tensor(5), np.int64(8), base=np.float32(100), scaling=scaling)
    assert_identical(tables, foveal.rope_tables(5, 8, base=100, scaling=scaling | {"factor": 2}))


def test_like_may_hold_no_values():
    with FakeTensorMode():
        fake = torch.empty(3, dtype=torch.float16)
        inside = foveal.rope_tables(5, 8, like=fake)
    for table in *inside, *foveal.rope_tables(5, 8, like=fake):
        assert (type(table), table.shape, table.dtype) == (FakeTensor, (5, 4), torch.float32)
    with torch.device("meta"):
        cos, _ = foveal.rope_tables(5, 8)
    assert (cos.is_meta, cos.shape) == (True, (5, 4))


@pytest.mark.parametrize("source", ["config", "scaling"])
def test_one_graph_serves_all_lengths(source):
    given = {"config": llama(longrope(4), 8)} if source == "config" else {"rotary_dim": 8, "scaling": YARN}

    def rotate(x):
        return foveal.rope(x, *foveal.rope_tables(x.shape[0], like=x, **given))

    short, long = torch.randn(5, 2, 8), torch.randn(70, 2, 8)
    torch.compiler.reset()
    compiled = torch.compile(rotate, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_identical(compiled(short), rotate(short))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(compiled(long), rotate(long))
    program = torch.export.export(Module(rotate), (short,), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),))
    assert_identical(program.module()(long), rotate(long))


@cases(
    [
        ({"length": 2**40}, "length may be at most 16777216"),
        ({"length": 2**24, "rotary_dim": 256}, "but length is 16777216 and there are 128 pairs"),
        ({"length": 0, "rotary_dim": 2**40}, "rotary_dim may be at most 65536"),
        ({"length": 2.0}, "length must be an integer"),
        ({"rotary_dim": None}, "one of rotary_dim, head_dim and config is needed"),
        ({"scaling": {"partial_rotary_factor": 0.25}}, "rotary_dim is 64 and scaling has partial_rotary_factor=0.25"),
        ({"scaling": {"partial_rotary_factor": 0.25}, "head_dim": 64}, "partial_rotary_factor 0.25 makes it 16"),
        ({"scaling": {"partial_rotary_factor": torch.nan}}, "partial_rotary_factor must be from 0 to 1"),
        ({"scaling": {"rope_theta": 1e6}, "base": 1e4}, "base is 10000.0, but the rope_theta"),
        ({"scaling": {"rope_type": "dynamic", "factor": 2}}, "needs the model's max_position_embeddings"),
        ({"scaling": {"rope_type": "linear", "factor": "2"}}, "factor must be a number, but is '2'"),
        ({"scaling": longrope(8, factor=2)}, "short_factor must have a number for each of the 32 pairs, but has 8"),
        ({"scaling": longrope(32, factor=2, long_factor=3)}, "long_factor must be a list"),
        ({"scaling": {"a": YARN, "b": {}}}, "layer_type must be one of ['a', 'b'], but is None"),
        ({"layer_type": "a"}, "scaling is not nested by layer type"),
        ({"config": {"rope_theta": 1e4}}, "config must be a transformers config, but is dict"),
        ({"config": "llama"}, "rotary_dim is 64, but a head_dim of 128"),
        ({"config": "llama", "base": 1e4}, "config takes the place of base"),
        ({"config": "llama", "layer_type": "a"}, "layer_type must be None or one of"),
        ({"config": "gemma3"}, "layer_type must be one of"),
        ({"config": "bert"}, "BertConfig has none"),
        ({"config": "efficientloftr"}, "rows and columns of an image"),
        ({"scaling": {"rope_type": "axial"}}, "take the tables of its rotary module"),
    ]
)
def test_errors(changes, message):
    if isinstance(changes.get("config"), str):
        changes = changes | {"config": AutoConfig.for_model(changes["config"])}
    with refusal("rope_tables", message):
        foveal.rope_tables(**{"length": 4, "rotary_dim": 64} | changes)
