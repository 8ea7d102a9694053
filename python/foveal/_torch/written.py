"""The caches that were written from tensors that require a gradient.

A write has no gradient, so a backward pass that runs into such a cache must raise and not just stop. torch's way to say
so, a new grad_fn, is closed to a cache that holds integers, and does not reach an alias that autograd knows nothing of.
So the write is also noted against the cache's storage, and calls that read that storage later look it up.
"""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from foveal._arrays.torch import PLAIN_TYPES


class Write(NamedTuple):
    operation: str
    # What required the gradient. Strong references would keep a whole graph alive for as long as the cache.
    sources: list[weakref.ref[Tensor]]


# The last such write, by the id of the storage.
WRITTEN_WITH_GRADIENT: dict[int, Write] = {}


def owner_of(cache: Tensor) -> Tensor:
    """The tensor whose history the cache shares with every other view of it."""
    return cache if cache._base is None else cache._base


def needs_mark(operation: str, name: str, cache: Tensor) -> bool:
    """Whether torch's operations could carry a gradient to the cache. Raises if it could not be given a grad_fn."""
    if type(cache) not in PLAIN_TYPES or torch._is_functional_tensor(cache) or not cache.is_floating_point():
        return False
    owner = owner_of(cache)
    if owner.is_inference() or (owner.requires_grad and owner.is_leaf):
        kind = "was made in inference mode" if owner.is_inference() else "is a leaf that requires a gradient"
        raise ValueError(
            f"{operation}: {name} {kind}, so autograd cannot record the write; call it under torch.no_grad()"
        )
    return True


def follow_base(tensor: Tensor) -> None:
    """Lets a view take its history from its base.

    Autograd forbids that to some views, such as those from `unbind`, lest it skip their own backward pass. That cannot
    matter where the base's history only raises.
    """
    if tensor._base is not None:
        torch._C._autograd._set_creation_meta(tensor, torch._C._autograd.CreationMeta.DEFAULT)


def note(operation: str, caches: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    write = Write(operation, [weakref.ref(source) for source in sources])
    for cache in caches:
        storage = cache.untyped_storage()
        if id(storage) not in WRITTEN_WITH_GRADIENT:
            weakref.finalize(storage, WRITTEN_WITH_GRADIENT.pop, id(storage), None)
        WRITTEN_WITH_GRADIENT[id(storage)] = write


def find(tensors: Iterable[Tensor]) -> Write | None:
    """A noted write to any of the tensors."""
    for tensor in tensors:
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        if torch._C._has_storage(tensor) and (write := WRITTEN_WITH_GRADIENT.get(id(tensor.untyped_storage()))):
            return write
    return None
