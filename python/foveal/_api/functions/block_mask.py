"""Block masks, foveal's and torch's. Either becomes a mask function, from which the back ends find their own blocks."""

# The arguments have torch's names.
# ruff: noqa: N803

import contextlib
import operator
from typing import Any

from foveal._api.types import MaskMod


def _size(name: str, value: Any, least: int) -> Any:
    if type(value).__name__ == "SymInt":
        return value
    if not isinstance(value, int):
        with contextlib.suppress(TypeError, RuntimeError):
            value = operator.index(value)
    if not isinstance(value, int) or value < least:
        raise ValueError(f"create_block_mask: {name} must be an integer of at least {least}, but is {value!r}")
    return value


class BlockMask:
    """A mask function and the sizes that it is for. It also answers to the rest of torch's BlockMask."""

    __slots__ = "BLOCK_SIZE", "device", "lists", "mask_mod", "seq_lengths", "shape"

    def __init__(self, mask_mod: MaskMod, shape: tuple[int, ...], device: Any, block_size: tuple[int, ...]) -> None:
        self.mask_mod, self.shape, self.device, self.BLOCK_SIZE = mask_mod, shape, device, block_size
        self.seq_lengths = shape[2:]
        self.lists: Any = None  # torch's BlockMask, once a tensor of it has been handed out, and so may be edited

    def to(self, device: Any) -> Any:
        return self.lists.to(device) if self.lists else BlockMask(self.mask_mod, self.shape, device, self.BLOCK_SIZE)

    def to_torch(self) -> Any:
        from foveal._api.functions.block_lists import list_blocks

        return self.lists or list_blocks(self.mask_mod, self.shape, self.device, self.BLOCK_SIZE)

    def __getattr__(self, name: str) -> Any:
        if name.endswith(("_num_blocks", "_indices")):
            self.lists = self.to_torch()
        elif name not in ("as_tuple", "numel", "sparsity", "to_dense", "to_string", "_adjust"):
            raise AttributeError(f"a BlockMask has no attribute {name!r}")
        return getattr(self.to_torch(), name)

    def __getitem__(self, index: Any) -> Any:
        return self.to_torch()[index]

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, BLOCK_SIZE={self.BLOCK_SIZE}, mask_mod={self.mask_mod!r})"


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
) -> BlockMask:
    """FlexAttention's `create_block_mask`. It computes nothing, since each call finds the blocks that it can skip.

    B and H may be None or 1, which fit any call. `device` and BLOCK_SIZE matter only if the lists are asked for.
    """
    if not callable(mask_mod):
        raise ValueError(f"create_block_mask: mask_mod must be a function, but is {type(mask_mod).__name__}")
    sizes = {"B": 1 if B is None else B, "H": 1 if H is None else H, "Q_LEN": Q_LEN, "KV_LEN": KV_LEN}
    sides = BLOCK_SIZE if isinstance(BLOCK_SIZE, (tuple, list)) and len(BLOCK_SIZE) == 2 else (BLOCK_SIZE, BLOCK_SIZE)
    shape = tuple([_size(name, size, 0) for name, size in sizes.items()])
    return BlockMask(mask_mod, shape, device, tuple([_size("BLOCK_SIZE", side, 1) for side in sides]))


def as_mask_mod(operation: str, block_mask: Any, sizes: tuple[int, ...], q: Any) -> MaskMod:
    """`sizes` are the call's batch, heads, queries and keys."""
    if not isinstance(block_mask, BlockMask) and not hasattr(block_mask, "full_kv_indices"):
        raise ValueError(f"{operation}: block_mask must be a BlockMask or None, but is {type(block_mask).__name__}")
    batch, heads, queries, keys = (1, 1, *block_mask.shape)[-4:]
    if (batch != 1 and batch != sizes[0]) or (heads != 1 and heads != sizes[1]) or (queries, keys) != sizes[2:]:
        raise ValueError(
            f"{operation}: block_mask is for a batch, heads, queries and keys of {[batch, heads, queries, keys]}, "
            f"but the call has {list(sizes)}"
        )
    lists = block_mask.lists if isinstance(block_mask, BlockMask) else block_mask
    function: MaskMod = block_mask.mask_mod
    if lists is None:
        return function
    # A `from` statement would cost each call more.
    import foveal._api.functions.block_lists as block_lists

    return block_lists.within_lists(operation, function, lists, q)
