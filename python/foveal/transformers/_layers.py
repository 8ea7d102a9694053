"""Finds a model's attention layers. transformers keeps no list of them, so they are known by their code."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch.nn import Module
from transformers import PreTrainedModel

EIGHT_BIT = "foveal_8bit"
# transformers 5.17 wants the prefix for continuous batching. Later versions drop it.
NAMES = "foveal", "paged|foveal", EIGHT_BIT, f"paged|{EIGHT_BIT}"


class Part(NamedTuple):
    """A module of a model."""

    module: Module
    path: str
    stack: PreTrainedModel  # the innermost model that holds it: a tower, an encoder, a decoder
    config: Any  # its own, or else that of the nearest module above it


def parts_of(model: PreTrainedModel) -> list[Part]:
    def walk(part: Part) -> Iterator[Part]:
        yield part
        for name, child in part.module.named_children():
            stack = child if isinstance(child, PreTrainedModel) else part.stack
            yield from walk(Part(child, f"{part.path}.{name}", stack, getattr(child, "config", part.config)))

    return list(walk(Part(model, "", model, model.config)))


def asks_for_foveal(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) in NAMES


def _words_in(code: CodeType) -> Iterator[object]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)
        else:
            yield from constant if isinstance(constant, tuple) else [constant]


@functools.cache
def _words(kind: type) -> frozenset[object]:
    """The global names, attributes and keywords in the methods of a class."""
    words: set[object] = set()
    replaced: set[str] = set()
    for owner in (owner for owner in kind.__mro__ if owner not in PreTrainedModel.__mro__):
        for name, method in vars(owner).items():
            if name not in replaced and inspect.isfunction(method):
                found = set(_words_in(getattr(inspect.unwrap(method), "__code__", method.__code__)))
                words |= found
                if "super" not in found:
                    replaced.add(name)
    return frozenset(words)


def mentions(module: Module, word: str) -> bool:
    kind: type = type(module)
    return word in _words(kind)


def globals_of(module: Module) -> dict[str, Any]:
    """Those of the Python module that has its `forward`."""
    return getattr(inspect.unwrap(type(module).forward), "__globals__", {})


def is_attention(module: Module) -> bool:
    return uses_registry(module) or "Attention" in type(module).__name__


def uses_registry(module: Module) -> bool:
    """Whether it calls the attention function that its config names."""
    return mentions(module, "ALL_ATTENTION_FUNCTIONS")
