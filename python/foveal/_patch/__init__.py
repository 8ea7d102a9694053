"""`foveal.patch()`, which runs torch's own attention on foveal. docs/internals/patch.md says how."""

from typing import get_args

import torch

from foveal._api.types import Precision
from foveal._patch import hooks
from foveal._torch import patch_state


class Report(patch_state.Patch):
    """A patch, and what it has done so far.

    Attributes:
        served: How many calls ran on foveal.
        skipped: How many went to torch, for each reason.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def remove(self) -> None:
        """Takes this patch off, if it is still on. Any others stay on."""
        with hooks.LOCK:
            if self in patch_state.in_process:
                patch_state.in_process = tuple(patch for patch in patch_state.in_process if patch is not self)
                hooks.release()

    def __enter__(self) -> "Report":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        lines = [f"foveal.patch(): {self.served} served, {self.skipped.total()} skipped"]
        return "\n".join(lines + [f"  {count}: {reason}" for reason, count in self.skipped.most_common()])


def patch(*, precision: Precision = "full") -> Report:
    """Runs torch's attention on foveal, in every thread, until the `with` block ends or the report is removed.

    That is `scaled_dot_product_attention`, `flex_attention`, `nn.MultiheadAttention` and `nn.Transformer`, eager or
    compiled. A call that foveal cannot take goes to torch, with one warning for each reason.

    Args:
        precision: As for `attention`. Where several patches are on, the latest one's holds.
    """
    if not isinstance(precision, str) or precision not in get_args(Precision):
        raise ValueError(f"patch: precision must be one of {get_args(Precision)}, but is {precision!r}")
    report: Report = _put_on(precision)
    return report


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _put_on(precision: Precision) -> Report:
    report = Report(precision)
    with hooks.LOCK:
        hooks.hold()
        patch_state.in_process += (report,)
    return report
