"""Wrong forms of `indices` and `index_block`."""

import pytest
import torch

import foveal
from harness.errors import cases, indices, refusal

SHAPES = "indices must be [batch, seq_q, count] or [batch, seq_q, kv_heads, count], but is "


@cases(
    [
        ({"indices": torch.zeros(2, 6, 3)}, "indices must be int32 or int64, but is float32"),
        ({"indices": [[0]]}, "indices must be"),
        ({"indices": indices()}, SHAPES),
        ({"indices": indices(6, 3)}, f"{SHAPES}[6, 3]"),
        ({"indices": indices(2, 5, 3)}, f"{SHAPES}[2, 5, 3]"),
        ({"indices": indices(2, 6, 4, 3)}, f"{SHAPES}[2, 6, 4, 3], where q is [2, 6, 4, 8] and kv_heads is 2"),
        ({"indices": indices(1, 1, 1).expand(2, 6, 2**29)}, "a query may have at most 268435456 entries"),
        ({"index_block": 0}, "index_block must be at least 1, but is 0"),
        ({"index_block": 1.5}, "index_block must be an integer"),
    ]
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_wrong_arguments(changes, message, device):
    q, k = torch.zeros(2, 6, 4, 8, device=device), torch.zeros(2, 9, 2, 8, device=device)
    options = {"indices": indices(2, 6, 3)} | changes
    if device == "meta" and isinstance(lists := options["indices"], torch.Tensor):
        options["indices"] = torch.empty_like(lists, device=device)
    with refusal("attention", message):
        foveal.attention(q, k, k, **options)


def test_packed_lists_have_no_batch_axis():
    q, boundaries = torch.zeros(6, 2, 8), torch.tensor([0, 6])
    with refusal("attention_varlen", "indices must be [tokens, count] or [tokens, kv_heads, count]"):
        foveal.attention_varlen(q, q, q, boundaries, boundaries, indices=indices(1, 6, 3))
