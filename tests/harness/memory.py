"""Poison and guard regions, which show a kernel that writes too little or too much."""

import contextlib
import math
from unittest import mock

import torch

from foveal._arrays import torch as adapter

POISON = -7168.0  # exact in every dtype, and not NaN, which is at times the right result
_GUARD = 256  # elements; a multiple of any alignment that a kernel wants


@contextlib.contextmanager
def guarded_allocations():
    """Poisons all that foveal allocates, and checks the memory around it.

    A recycled buffer could otherwise hold the right result from the last back end.
    """
    guards = []

    def allocate(like, shape, dtype, poison=POISON):
        buffer = like.new_full((math.prod(shape) + 2 * _GUARD,), poison, dtype=dtype)
        guards.append((buffer, poison))
        return buffer[_GUARD:-_GUARD].view(shape)

    def allocate_gradient(like, float32=False):
        strides = torch.empty_like(like, device="meta").stride()
        return allocate(like, like.shape, torch.float32 if float32 else like.dtype).as_strided(like.shape, strides)

    with mock.patch.multiple(
        adapter,
        empty=lambda like, shape: allocate(like, shape, like.dtype),
        empty_output=lambda q, v: allocate(q, (*q.shape[:-1], v.shape[-1]), q.dtype),
        empty_float32=lambda like, shape: allocate(like, shape, torch.float32),
        empty_gradient=allocate_gradient,
        workspace=lambda like, size: allocate(like, (size,), torch.uint8, 0xFF),
        LEAST_WORKSPACE=0,  # Each buffer gets its own guards.
    ):
        yield
    for buffer, poison in guards:
        assert (torch.cat([buffer[:_GUARD], buffer[-_GUARD:]]) == poison).all(), "wrote outside an allocation"


def assert_only_view_written(view):
    """For a view of a buffer that was filled with POISON."""
    buffer = view._base.clone()
    buffer.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(POISON)
    assert (buffer == POISON).all(), "wrote outside out"
