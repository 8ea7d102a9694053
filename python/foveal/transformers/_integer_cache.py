"""A cache for `generate` that holds keys and values as int8 or int4, and attention over it."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from foveal._api.cache import cache_row_bytes, paged_attention, reshape_and_cache_flash
from foveal._api.types import IntegerFormat, MaskMod
from foveal.transformers._pattern import Pattern

_Formats = tuple[IntegerFormat, IntegerFormat]
_PAGE = 256  # A layer grows by whole pages, and so is copied once in so many steps.


def _refuse(use: str) -> NoReturn:
    raise NotImplementedError(
        f'IntegerCache: only attn_implementation="foveal" can read its keys and values, but the model {use}; '
        "choose that implementation, or another cache"
    )


class Stored:
    """What a layer hands to attention in place of its keys, or its values. Any other use of it is refused."""

    def __init__(self, pages: Tensor, formats: _Formats, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.pages, self.formats = pages, formats
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, pages.device

    def to(self, device: Any) -> "Stored":
        """Layers that share another's keys move them to their own device."""
        if not isinstance(device, (str, int, torch.device)):
            _refuse("casts them")
        return Stored(self.pages.to(device), self.formats, self.shape, self.dtype)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse(f"asks for their {name}")

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse("indexes them")

    @classmethod
    def __torch_function__(cls, function: Any, *arguments: Any, **options: Any) -> NoReturn:
        _refuse(f"passes them to {function.__name__}")


class _IntegerLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """`keys` and `values` are uint8 [batch, heads, seq, row bytes], which the base class crops and reorders."""

    keys: Any
    values: Any

    def __init__(self, formats: _Formats) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._formats = formats
        self._rooms: list[Tensor] = []  # [batch, whole pages, heads, row bytes]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        self.keys, self.values = (
            x.new_empty((*x.shape[:2], 0, cache_row_bytes(x.shape[3], name)), dtype=torch.uint8)
            for x, name in zip((key_states, value_states), self._formats, strict=True)
        )
        self.is_initialized = True

    def _has_room(self, length: int) -> bool:
        """Reordering or offloading leaves the keys in a tensor of their own."""
        if not self._rooms or self.keys.data_ptr() != self._rooms[0].data_ptr():
            return False
        return len(self.keys) == len(self._rooms[0]) and length <= self._rooms[0].shape[1]

    def _make_room(self, length: int) -> None:
        self._rooms = []
        for held in self.keys, self.values:
            batch, heads, known, size = held.shape
            self._rooms.append(held.new_empty((batch, -(-length // _PAGE) * _PAGE, heads, size)))
            self._rooms[-1][:, :known] = held.transpose(1, 2)

    def update(self, key_states: Tensor, value_states: Tensor, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        if self.get_seq_length() == 0:
            self.lazy_initialization(key_states, value_states)
        if key_states.shape[:2] != self.keys.shape[:2]:
            raise ValueError(
                f"IntegerCache: a layer holds [batch, heads] = {list(self.keys.shape[:2])}, but the new keys are "
                f"{list(key_states.shape)}"
            )
        (batch, heads, new, _), known = key_states.shape, self.keys.shape[2]
        if not self._has_room(known + new):
            self._make_room(known + new)
        capacity = self._rooms[0].shape[1]
        slots = torch.arange(batch, device=self.device)[:, None] * capacity
        slots = (slots + torch.arange(known, known + new, device=self.device)).flatten()
        # Under autocast the rotary embedding may leave the keys wider than the values.
        key, value = (x.transpose(1, 2).flatten(0, 1).to(key_states.dtype) for x in (key_states, value_states))
        pages = [room.view(-1, _PAGE, *room.shape[2:]) for room in self._rooms]
        reshape_and_cache_flash(key, value, pages[0], pages[1], slots, self._formats)
        self.keys, self.values = (room[:, : known + new].transpose(1, 2) for room in self._rooms)
        keys, values = (
            Stored(stored, self._formats, (batch, heads, known + new, x.shape[3]), x.dtype)
            for stored, x in zip(pages, (key_states, value_states), strict=True)
        )
        return keys, values

    def reset(self) -> None:
        self.keys = self.values = None
        self._rooms, self.is_initialized = [], False


class IntegerCache(DynamicCache):
    """A `DynamicCache` that holds keys and values as "int8" or "int4", or a pair of those for the keys and the values.

    Pass it as `past_key_values` to a model with `attn_implementation="foveal"`. Layers with a sliding window, which
    hold few keys, and those without attention keep their usual caches.
    """

    def __init__(self, config: PreTrainedConfig, kv_cache_dtype: IntegerFormat | _Formats = "int8") -> None:
        formats: Any = (kv_cache_dtype,) * 2 if isinstance(kv_cache_dtype, str) else kv_cache_dtype
        if (
            not isinstance(formats, (tuple, list))
            or len(formats) != 2
            or any(x not in ("int8", "int4") for x in formats)
        ):
            raise ValueError(
                f"IntegerCache: kv_cache_dtype must be 'int8', 'int4' or a pair of those, but is {kv_cache_dtype!r}"
            )
        super().__init__(config=config)
        if not any(type(layer) is DynamicLayer for layer in self.layers):
            kinds = ", ".join(sorted({type(layer).__name__ for layer in self.layers}))
            raise ValueError(f"IntegerCache: config must have a layer of full attention, but has only {kinds}")
        self.layers = [_IntegerLayer(tuple(formats)) if type(x) is DynamicLayer else x for x in self.layers]


def _functions(pattern: Pattern, sizes: tuple[int, int, int, int]) -> dict[str, Any]:
    """What the pattern says beyond its window, which a paged call takes only as functions."""
    start, end, function = pattern.key_start, pattern.key_end, pattern.function
    mask = None if pattern.mask is None else pattern.mask.expand(sizes)
    rules: list[MaskMod] = []
    if start is not None:
        rules.append(lambda b, h, q, k: k >= start[b])
    if end is not None:
        rules.append(lambda b, h, q, k: k < end[b])
    if function is not None:
        rules.append(function.__call__)
    functions = {}
    if mask is not None and mask.dtype == torch.bool:
        rules.append(lambda b, h, q, k: mask[b, h, q, k])
    elif mask is not None:
        functions["score_mod"] = lambda score, b, h, q, k: score + mask[b, h, q, k]

    def mask_mod(*place: Any) -> Any:
        visible = rules[0](*place)
        for rule in rules[1:]:
            visible = visible & rule(*place)
        return visible

    return functions | {"mask_mod": mask_mod} if rules else functions


def attend_stored(
    query: Tensor, key: Stored, value: Stored, pattern: Pattern, keywords: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    """Takes [batch, heads, seq, dim], and gives [batch, seq, heads, dim_v]."""
    unserved = {name: keywords.get(name) for name in ("position_bias", "sinks", "cu_seq_lens_k")}
    unserved |= {"packed sequences": pattern.cu_seqlens, "queries that are not the newest": pattern.q_offset}
    unserved |= {"indices": pattern.indices, "dropout": options["dropout_p"] or None}
    for name, given in unserved.items():
        if given is not None:
            raise NotImplementedError(f"IntegerCache: a layer asks for {name}, which needs another cache")
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    index: dict[str, Any] = {"dtype": torch.int32, "device": query.device}
    out: Tensor = paged_attention(
        query.transpose(1, 2).flatten(0, 1),
        key.pages,
        value.pages,
        torch.arange(len(key.pages), **index).view(batch, -1),
        torch.full((batch,), keys, **index),
        causal=False,
        cu_seqlens_q=None if queries == 1 else torch.arange(0, (batch + 1) * queries, queries, **index),
        kv_cache_dtype=key.formats,
        **{name: given for name, given in options.items() if name != "dropout_p"},
        **_functions(pattern, (batch, heads, queries, keys)),
    )
    return out.view(batch, queries, heads, -1).to(value.dtype)
