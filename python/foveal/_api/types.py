"""The types in the public signatures."""

from collections.abc import Callable
from typing import Any, Literal

Array = Any  # a torch tensor or a NumPy array; neither library need be installed
Align = Literal["bottom_right", "top_left"]
Precision = Literal["full", "half", "8bit"]
IntegerFormat = Literal["int8", "int4"]
CacheFormat = Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"] | IntegerFormat
CacheDType = CacheFormat | tuple[IntegerFormat, IntegerFormat]  # A pair is for the keys and the values.
Pairing = Literal["half", "interleaved", "half_head"]
Window = tuple[int | None, int | None]
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]  # score, b, h, q_idx, kv_idx
MaskMod = Callable[[Any, Any, Any, Any], Any]  # b, h, q_idx, kv_idx
