"""torch's fused operator for the inference of nn.MultiheadAttention and nn.TransformerEncoderLayer."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from foveal._dropins import sdpa
from foveal._dropins.sdpa_broadcast import unexpanded
from foveal._operations.attention import VARLEN
from foveal._operations.operation import Call
from foveal._patch.choice import why_not
from foveal._torch import dispatch

NEEDS_WEIGHTS = "MultiheadAttention returns its weights, which foveal never forms; pass need_weights=False"
_PADDING = 1  # the `mask_type` of a mask that is [batch, keys]


class Arguments(NamedTuple):
    """Those of `aten::_native_multi_head_attention`."""

    query: Tensor  # [batch, seq, width], and nested if the sequences differ in length
    key: Tensor
    value: Tensor
    width: int
    heads: int
    qkv_weight: Tensor
    qkv_bias: Tensor
    proj_weight: Tensor
    proj_bias: Tensor
    mask: Tensor | None = None  # Whatever its dtype, any entry but 0 hides a key.
    need_weights: bool = True
    average_attn_weights: bool = True
    mask_type: int | None = None

    def why_not(self) -> str | None:
        if self.need_weights:
            return NEEDS_WEIGHTS
        query, key, value, width, heads = self[:5]
        if query.is_nested:
            fits = query is key is value and self.mask is None
        else:
            fits = query.shape == key.shape == value.shape and query.numel() > 0
        fits = fits and query.ndim == 3 and query.size(2) == width and heads > 0 and width % heads == 0
        if not fits or self.qkv_weight.shape != (3 * width, width) or self.qkv_weight.dtype != query.dtype:
            return "MultiheadAttention's inputs are empty, or do not fit its weights"
        return why_not(query, key, value)

    def run(self, options: Call) -> tuple[Tensor, None]:
        return self._run_nested(options) if self.query.is_nested else self._run_dense(options), None

    def _run_dense(self, options: Call) -> Tensor:
        query, key, value = self[:3]
        if query is key is value:
            parts = (
                linear(query, self.qkv_weight, self.qkv_bias).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            )
            q, k, v = parts.unbind()
        else:
            each = map(linear, (query, key, value), self.qkv_weight.chunk(3), self.qkv_bias.chunk(3))
            q, k, v = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in each)
        visible = None if self.mask is None else unexpanded(self.mask, self.mask.ndim) == 0
        if visible is not None and self.mask_type == _PADDING and visible.ndim == 2:
            visible = visible[:, None, None]
        out = sdpa.attend(q, k, v, visible, False, options)
        return linear(out.transpose(1, 2).flatten(2), self.proj_weight, self.proj_bias)

    def _run_nested(self, options: Call) -> Tensor:
        nested = self.query.contiguous()
        sizes, strides = nested._nested_tensor_size(), nested._nested_tensor_strides()
        boundaries = pad(sizes[:, 0].cumsum(0), (1, 0))
        rows = nested.values()[: int(boundaries[-1]) * self.width].view(-1, self.width)
        q, k, v = linear(rows, self.qkv_weight, self.qkv_bias).unflatten(1, (3, self.heads, -1)).unbind(1)
        on_device, longest = boundaries.to(q.device, non_blocking=True), int(sizes[:, 0].max())
        call = {"q": q, "k": k, "v": v, "cu_seqlens_q": on_device, "cu_seqlens_k": on_device}
        out = dispatch.run(VARLEN, options | call | {"max_seqlen_q": longest, "max_seqlen_k": longest}, q)[0]
        out = linear(out.flatten(1), self.proj_weight, self.proj_bias)
        return torch._nested_view_from_buffer(out.flatten(), sizes, strides, boundaries[:-1] * self.width)
