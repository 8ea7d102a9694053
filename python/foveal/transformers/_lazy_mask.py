"""A tensor that carries a `Pattern` through a model, and through what models and their wrappers do to a mask."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from foveal.transformers._pattern import Pattern


class LazyMask(Tensor):
    """To a model, this is the additive [batch, 1, queries, keys] mask of eager attention. It holds only a `Pattern`.

    Most models hand their mask to the attention function, which takes the pattern. Casts, copies, slices and repeats on
    the way give another lazy mask. Any other use of the elements builds the dense mask, which from then on stands in
    for this one and for its views, since the model may write to it. Chosen keys go straight from a layer to its
    attention, so a mask that has them does not stay lazy through anything.
    """

    pattern: Pattern
    hidden: Tensor | None  # 0-d: what a cast has made of a hidden key's value. None is the dtype's lowest finite one.
    dense: Tensor | None
    base: "LazyMask | None"  # the mask that this is a view of
    region: tuple[slice, ...]  # The view is base[region].expand(self.shape).

    @staticmethod
    def of(
        pattern: Pattern,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device | str,
        hidden: Tensor | None = None,
    ) -> Tensor:
        mask: LazyMask
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            strides, device = (0,) * len(shape), torch.device(device)
            mask = Tensor._make_wrapper_subclass(_DispatchedMask, shape, strides, dtype=dtype, device=device)
        else:
            blank = _blank(shape, dtype, device)
            if type(blank) is not Tensor:  # A tracer's stand-in for a tensor cannot change its class.
                return _additive(pattern, blank, hidden)
            mask = blank.as_subclass(LazyMask) if torch.compiler.is_compiling() else _seen_by_dispatcher(blank)
        mask.pattern, mask.hidden, mask.dense, mask.base = pattern, hidden, None, None
        return mask

    def is_lazy(self) -> bool:
        """Whether the pattern still says all."""
        return self.dense is None and (self.base is None or self.base.is_lazy())

    def pattern_for(self, batch: int, queries: int, keys: int) -> Pattern:
        """What the attention function is to apply to scores of these sizes."""
        with torch._C.DisableTorchFunctionSubclass():  # Every layer asks, and the override is slow.
            rows, _, height, width = self.shape
        if height == queries and width == keys and self.is_lazy():
            if rows == batch:
                return self.pattern
            if rows == 1:
                return self.pattern.with_batch(
                    lambda field: field.expand(batch, *field.shape[1:]), 1, keys, self.device
                )
        return Pattern(mask=self.materialize())

    def materialize(self) -> Tensor:
        if self.dense is None:
            if self.base is None:
                self.dense = _additive(self.pattern, self, self.hidden)
            else:
                self.dense = self.base.materialize()[self.region].expand(self.shape)
        return self.dense

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        mask = args[0] if args and isinstance(args[0], LazyMask) else None
        if _reads_no_elements(name, args):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if (
            name in _STAY_LAZY
            and mask is not None
            and mask.is_lazy()
            and mask.pattern.indices is None
            and "out" not in kwargs
        ):
            result = _STAY_LAZY[name](func, *args, **kwargs)
            if result is not None:
                return result
        args, kwargs = tree_map_only(LazyMask, LazyMask.materialize, (args, kwargs))
        return func(*args, **kwargs)


class _DispatchedMask(LazyMask):
    """Also catches what bypasses __torch_function__, such as `torch.tensor(mask)` and the transforms of torch.func.

    In torch.export it has no memory at all, and so leaves no step in the graph, whose own tensors cannot be masks.
    """

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default and args[0].is_lazy() and not torch.compiler.is_exporting():
            return _alias(func, args[0])  # Autograd does this to a tensor that it saves.
        stand_in = _blank_like if _reads_no_elements(func.overloadpacket.__name__, args) else LazyMask.materialize
        args, kwargs = tree_map_only(LazyMask, stand_in, (args, kwargs or {}))
        return func(*args, **kwargs)


def _seen_by_dispatcher(blank: Tensor) -> LazyMask:
    """torch.compile takes no input whose class has __torch_dispatch__. The dispatcher looks for it on the object."""
    mask: Any = Tensor._make_subclass(_DispatchedMask, blank)
    mask.__class__, mask.__torch_dispatch__ = LazyMask, _DispatchedMask.__torch_dispatch__
    return mask  # type: ignore[no-any-return]


def _blank(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Code that got round every hook would read NaN, not a plausible mask."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


def _blank_like(mask: LazyMask) -> Tensor:
    return _blank(mask.shape, mask.dtype, mask.device)


def _reads_no_elements(name: str, args: Any) -> bool:
    return name in _READ_NO_ELEMENTS or (name in _IMITATE and not (args and isinstance(args[0], LazyMask)))


def _name_of(func: Any) -> str:
    """A property counts as a method of its kind."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return "size" if func in _PROPERTIES else "detach" if func in _DATA else name
    return name


def _hidden_value(like: Tensor, hidden: Tensor | None) -> Tensor:
    if hidden is not None:
        return hidden
    return torch.full((), torch.finfo(like.dtype).min, dtype=like.dtype, device=like.device)


def _additive(pattern: Pattern, like: Tensor, hidden: Tensor | None) -> Tensor:
    batch, _, queries, keys = like.shape
    visible = pattern.visible(batch, queries, keys, like.device).expand(like.shape)
    return torch.where(visible, 0.0, _hidden_value(like, hidden)).contiguous()


def _derived(mask: LazyMask, pattern: Pattern, shape: tuple[int, ...], region: tuple[slice, ...] | None = None) -> Any:
    """A copy, or with `region` a view."""
    result = LazyMask.of(pattern, shape, mask.dtype, mask.device, mask.hidden)
    if region is not None and isinstance(result, LazyMask):
        result.base, result.region = mask, region
    return result


def _result_on_meta(func: Callable[..., Any], mask: LazyMask, *args: Any, **kwargs: Any) -> Any:
    """Lets torch check the arguments and work out the shape."""
    with torch._C.DisableTorchFunctionSubclass():  # The other of `expand_as` may be lazy too.
        return func(torch.empty(mask.shape, device="meta"), *args, **kwargs)


# Each of the following gives what `func` does, as a lazy mask, or None if a pattern cannot say that. None of them
# applies a tensor's method to the mask: torch.compile would not send that through __torch_function__ again.


def _copy(func: Any, mask: LazyMask, *args: Any, **kwargs: Any) -> Any:
    return _derived(mask, mask.pattern, mask.shape)


def _alias(func: Any, mask: LazyMask) -> Any:
    return _derived(mask, mask.pattern, mask.shape, ())


def _contiguous(func: Any, mask: LazyMask, *args: Any, **kwargs: Any) -> Any:
    """generate() calls this on every mask that it builds ahead."""
    return mask if mask.base is None else _copy(func, mask)


def _cast(func: Any, mask: LazyMask, *args: Any, **kwargs: Any) -> Any:
    """Casts or moves the value of a hidden key in place of the whole mask."""
    before = _hidden_value(mask, mask.hidden)
    kwargs.pop("memory_format", None)  # There are no elements to lay out.
    after = func(before, *args, **kwargs)
    if not isinstance(after, Tensor):  # mask.type() gives a name.
        return after
    if after is before:
        return mask
    if not after.is_floating_point():
        return None
    return LazyMask.of(mask.pattern.to(after.device), mask.shape, after.dtype, after.device, after)


def _bounded(part: slice, size: int) -> slice:
    """`part.indices(size)`, which torch.compile cannot follow for a symbolic size."""

    def bound(value: Any, default: int) -> Any:
        return default if value is None else max(value + size, 0) if value < 0 else min(value, size)

    start = bound(part.start, 0)
    return slice(start, max(start, bound(part.stop, size)))


def _getitem(func: Any, mask: LazyMask, index: Any) -> Any:
    if type(index) is Tensor and index.ndim == 1:  # as when beams are reordered
        return _repeat_or_select(lambda field: field[index], mask)
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((axis for axis, part in enumerate(parts) if part is Ellipsis), len(parts))
    before, after = parts[:at], parts[at + 1 :]
    parts = before + [slice(None)] * (4 - len(before) - len(after)) + after
    if len(parts) != 4 or not all(isinstance(part, slice) and part.step in (None, 1) for part in parts):
        return None
    if any(isinstance(bound, Tensor) for part in parts for bound in (part.start, part.stop)):
        return None
    parts = [_bounded(part, size) for part, size in zip(parts, mask.shape, strict=True)]
    shape = tuple(part.stop - part.start for part in parts)
    if 0 in shape:
        return torch.empty(shape, dtype=mask.dtype, device=mask.device)
    pattern = mask.pattern
    if shape[2:] != mask.shape[2:]:
        pattern = pattern.sliced(mask.shape, parts[2], parts[3], mask.device)
    if shape[0] != mask.shape[0]:
        pattern = pattern.with_batch(lambda field: field[parts[0]], mask.shape[0], shape[3], mask.device)
    return _derived(mask, pattern, shape, tuple(parts))


def _part(mask: LazyMask, dim: int, start: int, length: int) -> Any:
    return _getitem(None, mask, (*[slice(None)] * (dim % 4), slice(start, start + length)))


def _narrow(func: Any, mask: LazyMask, dim: int, start: int, length: int) -> Any:
    _result_on_meta(func, mask, dim, start, length)
    return _part(mask, dim, start + mask.shape[dim] if start < 0 else start, length)


def _split(func: Any, mask: LazyMask, *args: Any, **kwargs: Any) -> Any:
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    lengths = [part.shape[dim] for part in _result_on_meta(func, mask, *args, **kwargs)]
    if sum(lengths) != mask.shape[dim]:  # tensor_split's parts can overlap.
        return None
    return tuple(_part(mask, dim, sum(lengths[:i]), length) for i, length in enumerate(lengths))


def _expand(func: Any, mask: LazyMask, *args: Any, **kwargs: Any) -> Any:
    shape = _result_on_meta(func, mask, *args, **kwargs).shape
    if shape[2:] != mask.shape[2:]:
        return None
    return _derived(mask, mask.pattern_for(shape[0], shape[2], shape[3]), shape, ())


def _reshape(func: Any, mask: LazyMask, *args: Any, **kwargs: Any) -> Any:
    result = _result_on_meta(func, mask, *args, **kwargs)
    to_other_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return _alias(func, mask) if result.shape == mask.shape and not to_other_dtype else None


def _repeat_or_select(choose: Callable[[Tensor], Tensor], mask: LazyMask, heads: int | None = None) -> Any:
    """A copy with the rows of the batch that `choose` makes of a vector."""
    rows = choose(torch.arange(mask.shape[0], device=mask.device))
    pattern = mask.pattern.with_batch(lambda field: field[rows], mask.shape[0], mask.shape[3], mask.device)
    return _derived(mask, pattern, (len(rows), mask.shape[1] if heads is None else heads, *mask.shape[2:]))


def _repeat(func: Any, mask: LazyMask, *args: Any, **kwargs: Any) -> Any:
    shape = _result_on_meta(func, mask, *args, **kwargs).shape
    if shape[2:] != mask.shape[2:]:
        return None
    return _repeat_or_select(lambda rows: rows.repeat(shape[0] // len(rows)), mask, shape[1])


def _repeat_interleave(func: Any, mask: LazyMask, repeats: Any, dim: int | None = None, **kwargs: Any) -> Any:
    if dim in (0, -4):
        return _repeat_or_select(lambda rows: rows.repeat_interleave(repeats, **kwargs), mask)
    if dim in (1, -3) and isinstance(repeats, int):
        return _repeat_or_select(lambda rows: rows, mask, mask.shape[1] * repeats)
    return None


def _index_select(func: Any, mask: LazyMask, dim: int, index: Tensor) -> Any:
    return _repeat_or_select(lambda rows: rows.index_select(0, index), mask) if dim in (0, -4) else None


def _getters() -> list[Any]:
    """Those of the properties that give no view of the elements."""
    views = "data", "real", "imag", "T", "H", "mT", "mH"
    members = (getattr(Tensor, name) for name in dir(Tensor) if name not in views)
    return [member.__get__ for member in members if inspect.isgetsetdescriptor(member)]


# Checkpointing sets requires_grad.
_PROPERTIES = frozenset([*_getters(), inspect.getattr_static(Tensor, "requires_grad").__set__])
_DATA = frozenset([inspect.getattr_static(Tensor, "data").__get__])
# A name stands for a method and for its twin in torch's namespace.
_READ_NO_ELEMENTS = frozenset(
    name
    for names in (
        "size dim ndimension numel nelement __len__ stride storage_offset dim_order untyped_storage",
        "is_floating_point is_complex is_signed element_size result_type get_device is_same_size",
        "is_contiguous is_inference is_conj is_neg is_pinned is_shared _is_view __dir__",
        "requires_grad_ detach_ record_stream",
        "new_empty new_zeros new_ones new_full empty_like zeros_like ones_like full_like",
    )
    for name in names.split()
)
_IMITATE = "to", "type_as", "expand_as", "view_as", "reshape_as"  # These read none of a second tensor's elements.
_STAY_LAZY: dict[str, Any] = {
    name: handler
    for names, handler in (
        ("to type type_as float double half bfloat16 cpu cuda pin_memory", _cast),
        ("clone __deepcopy__", _copy),
        ("detach", _alias),
        ("contiguous", _contiguous),
        ("__getitem__ getitem", _getitem),
        ("narrow", _narrow),
        ("split chunk tensor_split", _split),
        ("expand expand_as broadcast_to", _expand),
        ("view view_as reshape reshape_as", _reshape),
        ("repeat tile", _repeat),
        ("repeat_interleave", _repeat_interleave),
        ("index_select", _index_select),
    )
    for name in names.split()
}
