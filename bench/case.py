"""The description of one problem to time."""

from dataclasses import dataclass
from typing import Literal

import torch

_DTYPE_NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Case:
    batch: int
    length: int
    heads: int
    dim: int
    causal: bool = False
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    queries: int | None = None  # by default, `length`
    kv_heads: int | None = None  # by default, `heads`
    spread: float = 1  # the standard deviation of the scaled scores
    precision: Literal["full", "half", "8bit"] = "full"
    softcap: float | None = None
    window: tuple[int | None, int | None] | None = None
    alibi: bool = False
    sinks: bool = False
    # "keys" is boolean [batch, 1, 1, length]. "blocks" is boolean too, and leaves four squares on the diagonal.
    # "heads" is additive, and differs between the heads.
    mask: Literal["bool", "additive", "heads", "keys", "blocks"] | None = None
    key_ranges: bool = False
    packed: tuple[int, ...] = ()  # the lengths of the sequences, which add up to `length`, in a batch of 1
    backward: bool = False  # whether the backward pass is what is timed
    deterministic: bool = False
    page: int | None = None  # if given, the keys lie in a paged cache, whose pages are shuffled
    split: bool = False  # whether that cache has the split layout
    fp8: bool = False  # whether it holds e4m3
    uneven: bool = False  # whether sequence b of a decoding step has only length / (b + 1) keys in that cache
    drop_in: bool = False  # whether the call is foveal.scaled_dot_product_attention
    model: str = ""  # whose attention has this shape

    @property
    def seq_q(self) -> int:
        return self.queries or self.length

    @property
    def has_additive_mask(self) -> bool:
        return self.mask in ("additive", "heads")

    @property
    def key_counts(self) -> list[int]:
        return [self.length // (row + 1 if self.uneven else 1) for row in range(self.batch)]

    @property
    def key_bytes(self) -> int:
        """Of the keys and the values."""
        return 2 * sum(self.key_counts) * (self.kv_heads or self.heads) * self.dim * (self.fp8 or self.dtype.itemsize)

    @property
    def label(self) -> str:
        """Such as "bf16 4x4096x16x128 causal": batch x length x heads x dim, then what is special."""
        words = {
            f"{self.model}:": self.model,
            f"{_DTYPE_NAMES[self.dtype]} {self.batch}x{self.length}x{self.heads}x{self.dim}": True,
            "causal": self.causal,
            f"queries={self.queries}": self.queries,
            f"kv_heads={self.kv_heads}": self.kv_heads,
            f"spread={self.spread:g}": self.spread != 1,
            self.precision: self.precision != "full",
            "softcap": self.softcap,
            "window=" + ",".join(map(str, self.window or ())): self.window,
            "alibi": self.alibi,
            "sinks": self.sinks,
            f"mask={self.mask}": self.mask,
            "key_ranges": self.key_ranges,
            "packed": self.packed,
            "backward": self.backward,
            "deterministic": self.deterministic,
            f"page={self.page}": self.page,
            "split": self.split,
            "fp8": self.fp8,
            "uneven": self.uneven,
            "drop-in": self.drop_in,
        }
        return " ".join(word for word, applies in words.items() if applies)
