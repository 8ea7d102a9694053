"""MLA's cache of latent vectors, which is written and read as one wide key head."""

from typing import Any

import torch
from torch import Tensor

from foveal._api.cache import reshape_and_cache_flash
from foveal._vllm import NAME
from foveal._vllm.formats import as_stored, cache_options, row_size
from foveal._vllm.paged import Batch, PagedAttention

Query = Tensor | tuple[Tensor, Tensor]  # whole, or its latent and its rotated columns


class LatentAttention:
    """What the implementations of dense and sparse MLA share. It goes before vLLM's class among their bases."""

    supports_pcp = False
    kv_cache_dtype: str
    kv_lora_rank: int
    scale: float

    def __init__(self, **arguments: Any) -> None:
        lacking = [x for x in ("alibi_slopes", "sliding_window", "logits_soft_cap") if arguments[x] is not None]
        if lacking:
            raise NotImplementedError(f"--attention-backend {NAME} lacks this model's options {lacking} with MLA")
        super().__init__(**arguments)
        self.supports_quant_query_input = False
        self.paged = PagedAttention()
        self._value_size = row_size(self.kv_cache_dtype, self.kv_lora_rank)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """One head, whose values are the start of its keys."""
        keys = as_stored(self.kv_cache_dtype, kv_cache).unsqueeze(-2)
        return keys, keys[..., : self._value_size]

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # a hint that the scale is 1
    ) -> None:
        if kv_cache.numel():
            keys = torch.cat([kv_c_normed, k_pe.squeeze(1)], -1).unsqueeze(1)
            values, options = keys[..., : self.kv_lora_rank], cache_options(kv_cache_dtype, k_scale, k_scale)
            reshape_and_cache_flash(keys, values, *self._caches(kv_cache), slot_mapping.flatten(), **options)

    def _attend(self, q: Query, kv_cache: Tensor, batch: Batch, layer: Any, **options: Any) -> Tensor:
        query = q if isinstance(q, Tensor) else torch.cat(q, -1)
        out = query.new_empty(*query.shape[:2], self.kv_lora_rank)
        options |= cache_options(self.kv_cache_dtype, layer._k_scale, layer._k_scale)
        self.paged(query, self._caches(kv_cache), batch, out, scale=self.scale, **options)
        return out
