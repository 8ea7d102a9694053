"""Which keys each query sees, in foveal's terms, and a tensor that carries this through a model."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Pattern(NamedTuple):
    """A key is visible if every field allows it. The fields mean what they do in `foveal.attention`."""

    left: int | None = None
    right: int | None = None
    q_offset: Tensor | None = None  # 0-d
    key_start: Tensor | None = None
    key_end: Tensor | None = None
    mask: Tensor | None = None
    cu_seqlens: Tensor | None = (
        None  # of sequences packed along the batch's rows, laid end to end; needs no other tensor
    )

    def additive(self, like: Tensor) -> Tensor:
        """The pattern in full, as eager attention has it: 0, or else the lowest finite value."""
        (batch, _, queries, keys), dtype, device = like.shape, like.dtype, like.device
        offset = keys - queries if self.q_offset is None else self.q_offset
        row, column = torch.arange(queries, device=device)[:, None] + offset, torch.arange(keys, device=device)
        visible = torch.ones(batch, 1, queries, keys, dtype=torch.bool, device=device)
        if self.left is not None:
            visible &= column >= row - self.left
        if self.right is not None:
            visible &= column <= row + self.right
        if self.key_start is not None:
            visible &= column >= self.key_start.view(-1, 1, 1, 1)
        if self.key_end is not None:
            visible &= column < self.key_end.view(-1, 1, 1, 1)
        if self.mask is not None:
            visible &= self.mask
        if self.cu_seqlens is not None:
            visible &= same_sequence(self.cu_seqlens, self.cu_seqlens, batch, queries, keys)
        return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)

    def to(self, device: torch.device) -> "Pattern":
        return Pattern(*(field.to(device) if isinstance(field, Tensor) else field for field in self))  # type: ignore[arg-type]


def same_sequence(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """Boolean [batch, 1, queries, keys]."""

    def sequences(cu_seqlens: Tensor, length: int) -> Tensor:
        return torch.bucketize(torch.arange(batch * length, device=cu_seqlens.device), cu_seqlens, right=True)

    return sequences(cu_seqlens_q, queries).view(batch, 1, -1, 1) == sequences(cu_seqlens_k, keys).view(batch, 1, 1, -1)


class LazyMask(Tensor):
    """To a model, this is the additive [batch, 1, queries, keys] mask of eager attention. It holds only a `Pattern`.

    Most models just hand their mask to the attention function, which takes the pattern. Some add it to scores of their
    own, slice it or extend it: the first such use builds the real mask, which from then on stands in for this one.
    """

    pattern: Pattern
    dense: Tensor | None

    @staticmethod
    def of(pattern: Pattern, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
        # Code that got round __torch_function__ would read NaN, not a plausible mask.
        blank = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
        if type(blank) is not Tensor:  # torch.export's stand-ins for tensors cannot change their class.
            return pattern.additive(blank)
        mask = blank.as_subclass(LazyMask)
        mask.pattern = pattern
        mask.dense = None
        return mask

    def stands_for(self, shape: tuple[int, ...]) -> bool:
        """Whether the pattern still says all, of a mask of this shape."""
        with torch._C.DisableTorchFunctionSubclass():  # Every layer asks, and the override is slow.
            return self.dense is None and self.shape == shape

    def materialize(self) -> Tensor:
        if self.dense is None:
            self.dense = self.pattern.additive(self)
        return self.dense

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is Tensor.contiguous:  # generate() calls this on every mask that it builds ahead.
            return args[0]
        if func is Tensor.to and isinstance(args[0], LazyMask) and args[0].dense is None:
            mask = args[0]
            like = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
            if like.dtype == mask.dtype:  # A model spread over devices moves each layer's arguments.
                return LazyMask.of(mask.pattern.to(like.device), mask.shape, mask.dtype, like.device)
        args, kwargs = tree_map_only(LazyMask, LazyMask.materialize, (args, kwargs))
        return func(*args, **kwargs)


def _metadata_readers() -> frozenset[object]:
    """What models and torch.compile ask of a tensor without reading its elements."""
    properties = (
        getattr(Tensor, name) for name in dir(Tensor) if name not in ("data", "real", "imag", "T", "H", "mT", "mH")
    )
    getters = [member.__get__ for member in properties if inspect.isgetsetdescriptor(member)]
    sizes = Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.storage_offset, Tensor.untyped_storage
    flags = Tensor.is_floating_point, Tensor.is_contiguous, Tensor.is_inference, Tensor.is_conj, Tensor.is_neg
    return frozenset([*getters, *sizes, *flags, Tensor._is_view])


_METADATA = _metadata_readers()
