"""The lazy mask: it equals eager attention's, and is built only if its elements are read."""

import contextlib
import copy
import pickle

import pytest
import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils

import foveal
from foveal.transformers import _mask
from foveal.transformers._pattern import Pattern
from harness import hf
from harness.hf import (
    LENGTH,
    PADDING,
    WINDOW,
    assert_close,
    assert_same_generation,
    attend,
    each_cache,
    generate,
    models,
    positions,
    text,
)

calls, qkv = hf.calls, hf.qkv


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


def test_a_model_may_write_to_the_mask(qkv):
    ours, eager = masks(masking_utils.create_causal_mask, "none")
    for mask in ours, eager:
        mask[:, :, :, :5] = 0
    assert_close(attend(*qkv, ours), scaled_dot_product_attention(*qkv, eager))


@pytest.fixture
def built(monkeypatch):
    """The sizes of the dense masks that are built."""
    sizes, visible = [], Pattern.visible
    monkeypatch.setattr(Pattern, "visible", lambda pattern, *each: sizes.append(each[:3]) or visible(pattern, *each))
    return sizes


def after_a_cache(padding):
    """The masks of five tokens that follow the others, in a static cache."""
    present = text(padding)["attention_mask"].bool()
    options = {"batch_size": 2, "q_length": 5, "kv_length": LENGTH + 3, "attention_mask": present}
    builders = _mask.build_mask, masking_utils.eager_mask
    return [build(**options, q_offset=torch.tensor(LENGTH - 5)) for build in builders]


SIZES = {"batch_size": 2, "q_length": LENGTH - 2, "kv_length": LENGTH, "q_offset": torch.tensor(2)}
IMAGES = torch.arange(2 * LENGTH).view(2, -1) // 4 % 3 - 1
CHUNKS_AND_BLOCKS = masking_utils.or_masks(
    masking_utils.chunked_causal_mask_function(6, torch.tensor([0, 3])),
    lambda b, h, q, k: (IMAGES[b, q] == IMAGES[b, k]) & (IMAGES[b, q] >= 0),
)
KINDS = {
    "causal": lambda: masks(masking_utils.create_causal_mask, "none"),
    "window and padding": lambda: masks(masking_utils.create_sliding_window_causal_mask, "left"),
    "holes": lambda: masks(masking_utils.create_bidirectional_mask, "holes"),
    "packed": lambda: masks(masking_utils.create_causal_mask, "none", position_ids=positions([8, 9, 2], [4, 15])),
    "unknown": lambda: masks(masking_utils.create_causal_mask, "right", or_mask_function=lambda b, h, q, key: key < 3),
    "chunks, image blocks and padding": lambda: [
        build(**SIZES, attention_mask=text("left")["attention_mask"].bool(), mask_function=CHUNKS_AND_BLOCKS)
        for build in (_mask.build_mask, masking_utils.eager_mask)
    ],
    "static cache": lambda: after_a_cache("left"),
}
STEPS = {
    "float": lambda mask: mask.bfloat16().float(),
    "half": lambda mask: mask.to("cpu", non_blocking=True).half(),
    "to": lambda mask: mask.to(device="cpu", dtype=torch.bfloat16, memory_format=torch.channels_last).cpu(),
    "type": lambda mask: mask.type(torch.bfloat16).type_as(torch.empty(1)),
    "copies": lambda mask: copy.deepcopy(torch.clone(mask.detach().contiguous()).data.to("cpu", copy=True)),
    "pytree": lambda mask: tree_map(lambda x: x.detach().requires_grad_(False), {"masks": [mask]})["masks"][0],
    "last row": lambda mask: mask[:, :, -1:, :],
    "last rows": lambda mask: mask[..., -4:, :].contiguous(),
    "middle rows": lambda mask: mask[:, :, 1:4],
    "first keys": lambda mask: mask[..., :12],
    "all keys": lambda mask: mask[:, :, :, :1000],
    "block": lambda mask: mask[1:, :, 1:, 3:][..., :3, 2:-2],
    "narrow": lambda mask: torch.narrow(mask.narrow(-2, -3, 2), 3, 1, 17),
    "chunk": lambda mask: mask.chunk(2)[1],
    "split": lambda mask: torch.split(mask, 3, dim=2)[1],
    "expand": lambda mask: mask[1:].expand(3, 4, -1, -1)[:, :1],
    "heads": lambda mask: mask.repeat(1, 2, 1, 1).repeat_interleave(2, dim=1),
    "beams": lambda mask: mask.repeat_interleave(2, 0)[torch.tensor([3, 0, 2])].index_select(0, torch.tensor([1, 0])),
    "repeat": lambda mask: mask.repeat(2, 1, 1, 1),
    "view": lambda mask: mask.view(2, 1, -1, mask.shape[3]).reshape_as(mask),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_mask_stays_lazy_and_right(kind, built):
    for name, step in STEPS.items():
        ours, eager = (step(mask) for mask in KINDS[kind]())
        batch, _, queries, keys = eager.shape
        q, (k, v) = torch.randn(batch, 4, queries, 16), torch.randn(2, batch, 4, keys, 16)
        out = attend(q, k, v, ours)
        assert not built, name
        assert_close(out, scaled_dot_product_attention(q, k, v, eager == 0))
        assert ours.dtype == eager.dtype
        assert torch.equal(ours.clone(), eager), name
        assert torch.equal(ours, eager), name
        built.clear()


def test_other_patterns_build_no_dense_mask(calls):
    ours, _ = KINDS["chunks, image blocks and padding"]()
    attend(torch.randn(2, 4, LENGTH - 2, 16), *torch.randn(2, 2, 4, LENGTH, 16), ours)
    assert [call["mask"] for call in calls] == [None]


def test_such_a_mask_may_be_given_to_a_compiled_graph():
    ours, eager = KINDS["chunks, image blocks and padding"]()
    q, (k, v) = torch.randn(2, 4, LENGTH - 2, 16), torch.randn(2, 2, 4, LENGTH, 16)
    foveal.transformers.register()
    attention = transformers.AttentionInterface()["foveal"]

    def layers(module, mask):
        whole, part = attention(module, q, k, v, mask), attention(module, q[1:, :, 3:], k[1:], v[1:], mask[1:, :, 3:])
        return whole[0], part[0], mask + 0

    torch.compiler.reset()
    results = torch.compile(layers, fullgraph=True, backend="aot_eager")(torch.nn.Module(), ours)
    torch.testing.assert_close(results, (*layers(torch.nn.Module(), eager == 0)[:2], eager))


def test_a_function_that_cannot_be_traced_says_so():
    with pytest.warns(RuntimeWarning, match="builds a dense mask.* calls i0"):
        ours, eager = masks(masking_utils.create_causal_mask, "left", or_mask_function=lambda b, h, q, k: k.i0() < 2)
    assert torch.equal(ours, eager)


def test_a_compiled_graph_may_take_the_same_steps():
    steps = [step for name, step in STEPS.items() if name != "copies"] + [lambda mask: torch.clone(mask).data]
    ours, eager = KINDS["window and padding"]()
    torch.compiler.reset()
    results = torch.compile(lambda mask: [step(mask) + 0 for step in steps], fullgraph=True, backend="eager")(ours)
    torch.testing.assert_close(results, [step(eager) for step in steps], rtol=0, atol=0)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_questions_build_nothing(mode, built):
    def ask(mask):
        sizes = len(mask), torch.numel(mask), mask.nelement(), mask.ndimension(), mask.element_size(), mask.nbytes
        kinds = torch.is_floating_point(mask), torch.is_complex(mask), mask.type(), torch.result_type(mask, 1)
        others = mask.new_zeros(2).dtype, torch.ones(1, dtype=torch.half).to(mask).dtype, torch.ones_like(mask).shape
        return (
            sizes,
            kinds,
            others,
            torch.ones(1).type_as(mask).expand_as(mask).shape,
            mask.get_device(),
            mask in {mask},
        )

    with mode():
        ours, eager = KINDS["window and padding"]()
        assert ask(ours) == ask(eager)
    assert not built


@pytest.mark.parametrize(
    "step",
    [
        lambda mask: mask.bool(),
        lambda mask: mask[:, 0, -1],
        lambda mask: mask[..., ::2],
        lambda mask: mask[:, :, 4:2],
        lambda mask: mask[None],
        lambda mask: mask[:, :, -1:].expand(-1, -1, 3, -1),
        lambda mask: mask.view(torch.int32),
        lambda mask: mask.repeat(1, 1, 2, 1),
        lambda mask: mask.index_select(3, torch.tensor([9, 1])),
        lambda mask: pickle.loads(pickle.dumps(mask)),
        # These bypass __torch_function__.
        pytest.param(torch.tensor, marks=pytest.mark.filterwarnings("ignore:To copy construct")),
        lambda mask: torch.asarray(mask[1:].half(), copy=True),
        lambda mask: torch.as_tensor(mask, dtype=torch.float64),
        lambda mask: mask.as_subclass(torch.Tensor),
        torch.vmap(torch.neg),
        lambda mask: torch.func.grad(lambda x, mask: (x * mask.exp()).sum())(torch.ones(mask.shape), mask),
    ],
)
def test_what_a_pattern_cannot_say_is_still_right(step):
    assert torch.equal(*(step(mask) for mask in KINDS["window and padding"]()))


def test_writes_reach_views_but_not_copies(qkv):
    def write(mask):
        earlier, copied = mask[:, :, 2:], mask.clone()
        mask.detach()[..., 5:9].fill_(0)
        return mask, earlier, copied

    q, k, v = qkv
    for ours, eager in zip(*(write(mask) for mask in KINDS["causal"]()), strict=True):
        last = q[:, :, -eager.shape[2] :]
        assert_close(attend(last, k, v, ours), scaled_dot_product_attention(last, k, v, eager))


@pytest.mark.parametrize("offload", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_builds_no_mask(reentrant, offload, qkv, built):
    ours, eager = KINDS["window and padding"]()
    qkv.requires_grad_()
    with offload():
        checkpoint(lambda qkv, mask: attend(*qkv, mask), qkv, ours, use_reentrant=reentrant).square().sum().backward()
    assert not built
    assert_close(qkv.grad, torch.autograd.grad(scaled_dot_product_attention(*qkv, eager == 0).square().sum(), qkv)[0])


def test_fsdp_in_mixed_precision_builds_no_mask(tmp_path, built, calls):
    model, inputs = copy.deepcopy(models("llama")[0]).requires_grad_(), text("left")
    expected = model(**inputs).logits
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for module in *model.model.layers, model:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        logits = model(**inputs).logits
        logits.sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert (logits - expected).norm() < 0.05 * expected.norm()
    assert not built
    assert [call["mask"] for call in calls] == [None] * 4


@each_cache
@pytest.mark.parametrize("padding", ["none", "left"])
def test_layers_that_share_keys_slice_the_mask_and_build_none(padding, cache, built, calls):
    assert_same_generation("gemma4_text", text(padding), cache)
    assert not built
    assert all(call["mask"] is None for call in calls)
