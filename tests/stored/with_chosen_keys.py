"""A model whose queries choose their keys. The chosen-* files are its exports.

To add one, run this file as `python -m stored.with_chosen_keys`, under that release and the oldest supported torch.
"""

import sys

import torch

import foveal
from stored.every_operator import save
from stored.with_functions import inputs, run


class Model(torch.nn.Module):
    def forward(self, x, table, cache):
        lists = (torch.arange(12)[:, None] * torch.tensor([1, 5, 7])) % 4 - 1
        dense = foveal.attention(x, x, x, causal=True, sinks=table[:, 0], indices=lists[None], index_block=4)
        boundaries = torch.tensor([0, 5, 12])
        packed = foveal.attention_varlen(x[0], x[0], x[0], boundaries, boundaries, indices=lists)
        pages = torch.arange(4).view(2, 2), torch.tensor([5, 8])
        paged = foveal.paged_attention(x[:, 0].detach(), cache, cache, *pages, indices=lists[1:3], index_block=2)
        return dense, packed, paged


if __name__ == "__main__":
    save(sys.argv[1], Model(), inputs(), run(Model()))
