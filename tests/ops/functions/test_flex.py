"""The FlexAttention drop-in, and block masks."""

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

import foveal
from harness import reference
from harness.accuracy import assert_accurate, assert_identical
from harness.backends import CPU_BACKENDS
from harness.functions import FUNCTIONS, t5_bias
from harness.parameters import BOTH_WIDTHS, dtypes

CPU = CPU_BACKENDS[0]


def check(backend, q, k, v, block_mask, **meant):
    """`meant` says the same as the block mask, to the reference."""
    inputs = [x.transpose(1, 2) for x in (q, k, v)]
    out, lse = backend.relayed(foveal.flex_attention)(*inputs, block_mask=block_mask, enable_gqa=True, return_lse=True)
    assert_accurate((out.transpose(1, 2), lse), lambda dtype: reference.attention(q, k, v, dtype, **meant), v)


def causal(b, h, q, k):
    return q >= k


def from_lists(backend, counts, indices, **options):
    lists = [backend.indices(x)[None, None] for x in (counts, indices)]
    return flex.BlockMask.from_kv_blocks(*lists, compute_q_blocks=False, **options)


@dtypes(torch.bfloat16)
@pytest.mark.parametrize("size", [128, (48, 20)])
def test_a_block_mask_of_either_library_and_any_size(backend, size, dtype):
    inputs, mask_mod = backend.qkv(dtype), FUNCTIONS["documents"](backend)["mask_mod"]
    for create in foveal.create_block_mask, flex.create_block_mask:
        check(backend, *inputs, create(mask_mod, 2, None, 150, 290, backend.device, size), mask_mod=mask_mod)


@dtypes(torch.bfloat16)
def test_lists_hide_and_show_whatever_the_function_says(backend, dtype):
    block_mask = from_lists(backend, [1, 2], [[0, 9, 9], [2, 1, -7]], BLOCK_SIZE=100, seq_lengths=(150, 290))
    block_mask.mask_mod = lambda b, h, q, k: (q + k) % 3 > 0
    block_mask.full_kv_num_blocks, block_mask.full_kv_indices = backend.indices([[[1, 0]]]), block_mask.kv_indices + 2
    mask = (torch.arange(150)[:, None] + torch.arange(290)) % 3 > 0
    mask[:100, 100:200], mask[:100, 200:], mask[100:, :100] = False, True, False
    check(backend, *backend.qkv(dtype), block_mask, mask=mask.to(backend.device))


@dtypes(torch.bfloat16)
@pytest.mark.parametrize(("counts", "last"), [([1, 2], 3), ([1, 2], -1), ([1, 4], 1), ([-1, 2], 1)])
def test_a_bad_entry_raises(backend, counts, last, dtype):
    block_mask = from_lists(backend, counts, [[0, 1, 2], [0, last, 2]], BLOCK_SIZE=100, seq_lengths=(150, 290))
    with pytest.raises(IndexError, match="block_mask"):  # noqa: PT012
        foveal.attention(*backend.qkv(dtype), block_mask=block_mask)
        foveal.synchronize()


@dtypes(torch.bfloat16)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_lists_for_each_head_are_read_anew_in_each_call(backend, index_dtype, dtype):
    q, k, v = backend.qkv(dtype)
    with torch.inference_mode():  # where no version counts the edits
        indices = torch.rand(145, 3, q.shape[2], 2).argsort(0).to(backend.device, index_dtype).permute(3, 2, 1, 0)
        counts = torch.zeros_like(indices[..., 0])
        block_mask = flex.BlockMask.from_kv_blocks(
            counts, indices, BLOCK_SIZE=(50, 2), seq_lengths=(150, 290), compute_q_blocks=False
        )
        for _ in range(2):
            counts.copy_(torch.randint(120, 146, counts.shape))
            listed = indices.argsort() < counts[..., None]
            check(backend, q, k, v, block_mask, mask=listed.repeat_interleave(50, 2).repeat_interleave(2, 3))


@dtypes(*BOTH_WIDTHS)
def test_max_scores(backend, dtype):
    q, k, v = (x.transpose(1, 2) for x in backend.qkv(dtype, kv_heads=4))
    block_mask = foveal.create_block_mask(lambda b, h, q, k: q > k, None, None, 150, 290)
    _, aux = backend.relayed(foveal.flex_attention)(
        q, k, v, lambda s, b, h, q, k: s - k / 64, block_mask, return_aux=flex.AuxRequest(max_scores=True)
    )
    scores = (q.cpu().double() @ k.cpu().double().mT / 8 - torch.arange(290) / 64).masked_fill(
        torch.ones(150, 290, dtype=torch.bool).triu(), -torch.inf
    )
    assert aux.lse is None
    torch.testing.assert_close(aux.max_scores.cpu().double(), scores.amax(-1), rtol=0, atol=2e-5)


def model(attention, create, max_scores=True):
    def forward(q, k, v, table):
        block_mask = create(causal, q.shape[0], None, q.shape[2], k.shape[2], "cpu", 16)
        return attention(q, k, v, t5_bias(table), block_mask, 0.3, True, return_aux=flex.AuxRequest(True, max_scores))

    return forward


def trained(forward):
    torch.manual_seed(0)
    leaves = [
        torch.randn(shape, requires_grad=True) for shape in ((2, 4, 40, 8), (1, 2, 50, 8), (1, 2, 50, 8), (16, 4))
    ]
    out, aux = forward(*leaves)
    return out, *aux, *torch.autograd.grad(out.sin().sum() + aux.lse.sum(), leaves)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_it_gives_what_torchs_does():
    results = trained(model(foveal.flex_attention, foveal.create_block_mask))
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in ((2, 4, 40, 8), (1, 2, 50, 8), (1, 2, 50, 8), (16, 4))]
    out, aux = model(flex.flex_attention, flex.create_block_mask, max_scores=False)(*inputs)
    torch.testing.assert_close(results[:2], (out, aux.lse))
    assert results[0].stride() == out.stride()


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.exhaustive), True])
@pytest.mark.parametrize("maker", ["inside", "foveal", "torch"])
def test_compiled(maker, dynamic):
    torch.compiler.reset()
    made = (flex if maker == "torch" else foveal).create_block_mask(causal, 2, None, 40, 50, "cpu", 16)
    forward = model(foveal.flex_attention, foveal.create_block_mask if maker == "inside" else lambda *_: made)
    compiled = torch.compile(forward, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(trained(compiled), trained(forward))


def test_foveals_block_mask_answers_as_torchs(monkeypatch):
    monkeypatch.setattr("foveal._api.functions.block_lists._MOST_SCORES", 10_000)
    mask_mod = FUNCTIONS["documents"](CPU)["mask_mod"]
    ours, theirs = (library.create_block_mask(mask_mod, 2, None, 150, 290, "cpu", 32) for library in (foveal, flex))
    assert (ours.shape, ours.sparsity(), ours.to_string()) == (theirs.shape, theirs.sparsity(), theirs.to_string())
    assert_identical(ours[1].to_dense(), theirs[1].to_dense())
    assert_identical(ours.full_q_indices, theirs.full_q_indices)
    ours.kv_num_blocks.zero_()
    ours.full_kv_num_blocks.zero_()
    assert not foveal.attention(*CPU.qkv(torch.float32), block_mask=ours).any()


def test_with_numpy_and_a_mask_function_too():
    inputs, ids = [x.numpy() for x in CPU.qkv(torch.float32)], np.arange(290) // 70
    block_mask = foveal.create_block_mask(lambda b, h, q, k: ids[q] == ids[k], None, None, np.int64(150), 290)
    out = foveal.attention(*inputs, block_mask=block_mask, mask_mod=causal)
    expected = foveal.attention(*inputs, mask=ids[:150, None] == ids, causal=True, align="top_left")
    np.testing.assert_allclose(out, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_mask": foveal.create_block_mask(causal, 3, 1, 5, 5)}, r"of \[3, 1, 5, 5\], but .* \[2, 4, 5, 5\]"),
        ({"block_mask": foveal.create_block_mask(causal, 1, 1, 5, 6)}, r"of \[1, 1, 5, 6\]"),
        ({"block_mask": torch.ones(5, 5)}, "block_mask must be a BlockMask or None, but is Tensor"),
        ({"key": torch.ones(2, 2, 5, 8)}, "unless enable_gqa is set"),
        ({"value": torch.ones(2, 4, 6, 8)}, r"value .*\[2, 4, 6, 8\]"),
        ({"return_lse": True, "return_aux": flex.AuxRequest()}, "take the place of return_lse"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=f"flex_attention: .*{message}"):
        foveal.flex_attention(**dict.fromkeys(("query", "key", "value"), torch.ones(2, 4, 5, 8)) | changes)
