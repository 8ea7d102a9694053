"""Serves small calls of SDPA before torch's dispatcher, whose way to a Python kernel takes longer than they do."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_flash_sdp_enabled

from foveal import _core
from foveal._arrays import torch as adapter
from foveal._patch.choice import why_not
from foveal._patch.replace import never_compiled
from foveal._torch import patch_state
from foveal._torch.dispatch import is_unobserved

_SDPA = torch._C._nn.scaled_dot_product_attention


@never_compiled
def _shortcut(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Tensor | None:
    """None leaves the call to the dispatcher, and so to kernels.py."""
    patches = patch_state.active()
    if not (patches and type(query) is Tensor and _get_flash_sdp_enabled() and is_unobserved()):
        return None
    try:
        out: Tensor | None = _core.small_sdpa(
            adapter,
            query,
            key,
            value,
            attn_mask,
            dropout_p,
            is_causal,
            scale,
            enable_gqa,
            patches[-1].precision,
            torch.is_grad_enabled(),
            False,
        )
    except RuntimeError:
        if why_not(query, key, value) is None:
            raise
        return None  # The GPU is too old, which is slower to ask first.
    if out is not None:
        for patch in patches:
            patch.served += 1
    return out


def install(undo: ExitStack) -> None:
    if _core.intercept(_SDPA, _shortcut):  # Where it cannot, the kernel serves these calls too.
        undo.callback(_core.intercept, _SDPA, None)
