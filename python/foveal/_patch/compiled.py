"""Keeps what torch.compile makes under a patch apart from what it makes without, or for another precision."""

import hashlib
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.guards import GuardManagerWrapper
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
from torch._subclasses.fake_tensor import FakeTensorMode

from foveal._patch.replace import replace_attribute
from foveal._torch import patch_state


@cache
def _source_digest() -> str:
    """Of foveal's Python, which decides what a traced call becomes."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _guard(guards: Any, precision: str | None) -> None:
    """Lets one of dynamo's compiled frames run only under patches of that precision, or for None under no patch."""
    if not hasattr(guards, "has_foveal_guard"):
        guards.has_foveal_guard = True
        state = "off" if precision is None else f"on, with precision={precision!r}"
        guards.root.add_lambda_guard(
            lambda _: patch_state.precision() == precision, [f"foveal.patch() is {state}"], None
        )


def install(undo: ExitStack) -> None:
    # Whatever has no guard yet was compiled with no patch. Nothing tells which of those frames hold attention.
    for reference in input_codes.seen:
        for entry in _debug_get_cache_entry_list(code) if (code := reference()) is not None else ():
            _guard(entry.guard_manager, None)
    finalize, describe = GuardManagerWrapper.finalize, AOTAutogradCacheDetails.__init__

    def finalize_with_guard(guards: Any) -> None:
        _guard(guards, patch_state.precision())
        finalize(guards)

    def describe_with_patch(details: Any, *arguments: Any, **options: Any) -> None:
        """The key of the cache on disk is dynamo's graph, which has torch's operator with or without a patch."""
        describe(details, *arguments, **options)
        if (precision := patch_state.precision()) is not None:
            details.foveal_patch = precision, _source_digest()

    replace_attribute(undo, GuardManagerWrapper, "finalize", finalize_with_guard)
    replace_attribute(undo, AOTAutogradCacheDetails, "__init__", describe_with_patch)
    FakeTensorMode.cache_clear()  # It keeps the strides of results.
    undo.callback(FakeTensorMode.cache_clear)
