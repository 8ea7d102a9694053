"""Which keys a layer's queries see in a step, as options of foveal."""

from typing import Any

from torch import Tensor

from foveal._api.types import MaskMod
from foveal._vllm.metadata import FovealMetadata


def two_way(sliding_window: int | None) -> tuple[int, int] | None:
    """vLLM's window counts the query's own key, and reaches as far on each side that is open."""
    return None if sliding_window is None else (sliding_window - 1, sliding_window - 1)


def visibility(layer: Any, step: FovealMetadata, sliding_window: int | None) -> dict[str, Any]:
    if isinstance(step.causal, Tensor):
        return {"causal": False, "window": two_way(sliding_window), "mask_mod": _causal_by_sequence(step, step.causal)}
    if step.image_keys is not None and layer.use_mm_prefix:
        clamped = sliding_window is not None and layer.mm_prefix_clamp_sliding_window
        return {
            "causal": False,
            "window": (sliding_window - 1, None) if sliding_window and clamped else None,
            "mask_mod": _causal_or_in_image(step, step.image_keys, None if clamped else sliding_window),
        }
    if step.causal:
        return {"causal": True, "window": None if sliding_window is None else (sliding_window - 1, 0)}
    return {"causal": False, "window": two_way(sliding_window)}


def _earlier_keys(step: FovealMetadata) -> Tensor:
    """For each sequence, the position of its first query in this step."""
    return step.seq_lens - step.query_start_loc.diff()


def _causal_by_sequence(step: FovealMetadata, causal: Tensor) -> MaskMod:
    earlier = _earlier_keys(step)
    return lambda b, h, q_idx, kv_idx: (causal[b] == 0) | (kv_idx <= earlier[b] + q_idx)


def _causal_or_in_image(step: FovealMetadata, image_keys: Tensor, sliding_window: int | None) -> MaskMod:
    """The window holds for the causal keys alone."""
    earlier, starts = _earlier_keys(step), step.query_start_loc

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        position, token = earlier[b] + q_idx, starts[b] + q_idx
        visible = kv_idx <= position
        if sliding_window is not None:
            visible = visible & (position - kv_idx < sliding_window)
        return visible | ((image_keys[token, 0] <= kv_idx) & (kv_idx <= image_keys[token, 1]))

    return mask_mod
