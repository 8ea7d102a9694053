"""Serves small calls of SDPA before torch's dispatcher, whose way to a Python kernel takes longer than they do."""

from contextlib import ExitStack

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from foveal import _core
from foveal._dropins import small_sdpa  # noqa: F401  (It sets up the binding.)
from foveal._patch.choice import why_not
from foveal._torch import patch_state

_SDPA = torch._C._nn.scaled_dot_product_attention
# Functions, and what each must give. While dynamo looks for frames, it would compile those that the shortcut calls.
_CONDITIONS = (torch._C._get_flash_sdp_enabled, True), (get_eval_frame_callback, None)


def install(undo: ExitStack) -> None:
    # Where it cannot, the kernel serves these calls too.
    if _core.intercept_sdpa(_SDPA, _CONDITIONS, patch_state, why_not):
        undo.callback(_core.restore_sdpa, _SDPA)
