"""Which of `foveal.patch()`'s patches are on, and their counts. The operators count here for compiled graphs."""

import contextlib
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator


class Patch:
    def __init__(self, precision: str) -> None:
        self.precision = precision
        self.served = 0
        self.skipped: Counter[str] = Counter()


Patches = tuple[Patch, ...]  # the latest last


class _Thread(threading.local):
    patches: Patches | None = None  # what this thread has in place of the process's


thread = _Thread()
in_process: Patches = ()


def active() -> Patches:
    """python/bindings/intercept.cpp reads the same."""
    own = thread.patches
    return in_process if own is None else own


def precision() -> str | None:
    """The latest patch's, or None if there is none."""
    patches = active()
    return patches[-1].precision if patches else None


@contextlib.contextmanager
def in_this_thread(patches: Patches) -> Iterator[None]:
    before, thread.patches = thread.patches, patches
    try:
        yield
    finally:
        thread.patches = before


def count_served() -> None:
    for patch in active():
        patch.served += 1


def _frames_to_caller() -> int:
    """The `stacklevel` of the first frame outside foveal and torch."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("foveal", "torch"):
        frame, level = frame.f_back, level + 1
    return level


def count_skipped(reason: str) -> None:
    patches = active()
    is_new = bool(patches) and not any(reason in patch.skipped for patch in patches)
    for patch in patches:
        patch.skipped[reason] += 1
    if is_new:
        warnings.warn(f"foveal.patch() left a call to torch: {reason}", stacklevel=_frames_to_caller())
