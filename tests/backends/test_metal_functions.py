"""Score and mask functions where Metal has paths of its own. The tests share functions, each of which is a compile."""

import pytest
import torch

import foveal
from harness import reference
from harness.gradients import check_gradients
from harness.paging import Batch


def stripes(b, h, q, k):
    """Its bounds say nothing, so every block is visited."""
    return torch.sin((k - q / 2 + 50 * h) / 40) > 0.3


def bent(score, b, h, q, k):
    return score * torch.sigmoid(score)


def inputs(metal, **sizes):
    return metal.qkv(torch.float32, dim=16, **sizes)


@pytest.mark.parametrize(("batch", "budget"), [(1, "35"), (1, "20"), (2, "20")])
def test_the_block_map_is_filled_for_each_span_or_shared(metal, monkeypatch, batch, budget):
    """A row of the map has two words, and the window starts each tile's blocks at another key."""
    monkeypatch.setenv("FOVEAL_METAL_BUDGET", budget)
    check_gradients(
        metal, *inputs(metal, batch=batch, seq_q=35, seq_k=1200), window=(1100, 0), score_mod=bent, mask_mod=stripes
    )


@pytest.mark.parametrize("budget", ["35", "22"], ids=["by_the_sizes", "by_the_lengths"])
def test_each_packed_sequence_has_rows_of_its_own_length_in_the_map(metal, monkeypatch, budget):
    """In both passes some rows have two words, some one and some none."""
    monkeypatch.setenv("FOVEAL_METAL_BUDGET", budget)
    packed = metal.packed(torch.float32, [40, 0, 1030, 5, 33], [1100, 9, 20, 0, 70], heads=2, kv_heads=1, dim=16)
    check_gradients(metal, *packed, score_mod=bent, mask_mod=stripes)


def test_blocks_of_a_split_cache_start_on_a_quad_of_keys(metal):
    Batch(metal, torch.bfloat16, [402, 333, 7], dim=16, layout="split").check(window=(300, 0), mask_mod=stripes)


def test_eight_tensors_with_gradients_take_all_31_buffers(metal):
    """The head is wide enough to have slices, each of which has every score."""
    arguments = metal.qkv(torch.float32, batch=1, seq_q=20, seq_k=37, heads=2, kv_heads=1, dim=128)
    tables = [metal.randn(37).requires_grad_() for _ in range(8)]

    def score_mod(score, b, h, q, k):
        return score * tables[0][h] + sum(table[k] if i % 2 else table[q] * score for i, table in enumerate(tables[1:]))

    options = {"score_mod": score_mod, "mask_mod": stripes, "key_start": metal.indices([3])}
    out = foveal.attention(*arguments, **options)
    upstream = torch.randn_like(out)
    expected = torch.autograd.grad(reference.attention(*arguments, **options)[0], tables, upstream.double())
    torch.testing.assert_close(torch.autograd.grad(out, tables, upstream), expected, atol=2e-4, rtol=2e-5)
    with pytest.raises(ValueError, match="score_mod captures is added in no fixed order"):
        foveal.attention(*arguments, deterministic=True, **options).sum().backward()
