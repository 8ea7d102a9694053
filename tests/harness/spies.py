"""Watches, or spoils, what the operations hand to the core."""

from foveal._operations import attention

FORWARD = attention.ATTENTION, attention.VARLEN
BACKWARD = attention.ATTENTION_BACKWARD, attention.VARLEN_BACKWARD


def spy(monkeypatch, operations, *, changes=None, after=None):
    """Gives a list that gets each (call, results). `changes` go into every call, and `after` takes its results."""
    seen = []

    def watched(kernel):
        def run(adapter, call, results):
            kernel(adapter, call | (changes or {}), results)
            if adapter.IS_TORCH:  # Not a check of shapes alone.
                seen.append((call, results))
                if after:
                    after(*results)

        return run

    for operation in operations:
        monkeypatch.setattr(operation, "kernel", watched(operation.kernel))
    return seen
