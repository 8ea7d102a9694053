"""Lists of chosen keys, as `indices` takes them."""

import contextlib

import pytest
import torch

import foveal


@contextlib.contextmanager
def out_of_range(message):
    """The CPU raises at once, and a GPU when it is next waited for."""
    with pytest.raises(IndexError, match=message):  # noqa: PT012
        yield
        foveal.synchronize()


def choose(shape, keys, count, block=1, noise=0.3):
    """[*shape, count]: each list's highest `a + noise * b`, where `a` is common to the queries and `b` is its own.

    The lists are unsorted, and end in filler where there are too few keys.
    """
    blocks = -(-keys // block)
    scores = torch.randn(blocks) + noise * torch.randn(*shape, blocks)
    lists = scores.topk(min(count, blocks)).indices
    return torch.nn.functional.pad(lists, (0, count - lists.shape[-1]), value=-1).int()


def untidy(lists):
    """With filler anywhere, repeats, lists that are all one entry, and lists that are all filler."""
    lists = torch.where(torch.rand(lists.shape) < 0.2, lists.flip(-1), lists)
    lists = torch.where(torch.rand(lists.shape) < 0.1, torch.randint_like(lists, -(2**31), 0), lists)
    kind = torch.rand(*lists.shape[:-1], 1)
    return torch.where(kind < 0.1, -1, torch.where(kind > 0.9, lists[..., :1], lists))


def choose_packed(lengths_q, lengths_k, count, block=1, heads=(), noise=0.3):
    """[tokens, *heads, count]"""
    pairs = zip(lengths_q, lengths_k, strict=True)
    return torch.cat([choose((queries, *heads), keys, count, block, noise) for queries, keys in pairs])
