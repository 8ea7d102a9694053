"""int8 and int4 caches: a reader that follows docs/reference/cache.md, and batches in such caches."""

from math import inf

import torch

import foveal
from harness import reference
from harness.accuracy import assert_within, differences, semantic
from harness.paging import Batch, Caches

PAIR = ("int8", "int4")
# The error of a row of normal numbers, relative to its length
NOISE = {"int8": 0.0065, "int4": 0.065}


def both(kv_cache_dtype):
    return (kv_cache_dtype,) * 2 if isinstance(kv_cache_dtype, str) else kv_cache_dtype


_H = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(32)] for i in range(32)]).double()
_D = torch.tensor([-1.0 if 0x78887888 >> i & 1 else 1.0 for i in range(32)])


def decode(rows, name, dim):
    """[..., row bytes] as float64 [..., dim]."""
    device, rows, sections = rows.device, rows.cpu(), []
    for first in range(0, dim, 128):
        groups = min(-(-(dim - first) // 32), 4)
        length = groups * (32 if name == "int8" else 16)
        codes, rows = rows[..., :length].unflatten(-1, (groups, -1)), rows[..., length:]
        if name == "int8":
            scale = rows[..., :4].contiguous().view(torch.float32).double()
            sections.append(codes.view(torch.int8) * scale[..., None])
            rows = rows[..., 8 if groups == 4 else 4 :]
        else:
            ends = rows[..., : 4 * groups].contiguous()
            word, numbers = ends.view(torch.int32), ends.view(torch.bfloat16).double()
            column = word & 3 | word >> 14 & 12 | word >> 27 & 16
            levels = torch.cat([codes & 15, codes >> 4], -1).double() - 7.5
            sections.append(numbers[..., 1::2, None] * levels + numbers[..., 0::2, None] * _H[column])
            rows = rows[..., 4 * groups :]
    assert rows.shape[-1] == 0
    return (2 * torch.cat(sections, -2) @ _H * _D).flatten(-2)[..., :dim].to(device)


def integer_caches(backend, kv_cache_dtype, layout="flash", *, dim=64, dim_v=None, **form):
    """Beside the flash layouts of Caches there is "words", whose rows start on 4 bytes and no more."""
    sizes = [foveal.cache_row_bytes(n, name) for n, name in zip((dim, dim_v or dim), both(kv_cache_dtype), strict=True)]
    if layout != "words":
        return Caches(backend, torch.uint8, layout, dim=sizes[0], dim_v=sizes[1], **form)
    caches = Caches(backend, torch.uint8, dim=sizes[0] + 12, dim_v=sizes[1] + 12, **form)
    caches.keys, caches.values = (cache[..., 4:-8] for cache in caches)
    return caches


class IntegerBatch(Batch):
    """A Batch whose keys and values foveal has written to integer caches. `key` and `value` are those as given."""

    def __init__(self, backend, dtype, kv_cache_dtype, lengths, queries=None, *, layout="flash", **form):
        super().__init__(backend, dtype, lengths, queries, **form)
        self.kv_cache_dtype = kv_cache_dtype
        self.key, self.value = self.caches.load(self.slots())
        blocks, page, heads, dim = self.caches.keys.shape
        sizes = {"blocks": blocks, "page": page, "heads": heads, "dim": dim, "dim_v": self.value.shape[-1]}
        self.caches = integer_caches(backend, kv_cache_dtype, layout, **sizes)
        self.write()

    def write(self):
        """Stores `key` and `value` anew."""
        foveal.reshape_and_cache_flash(self.key, self.value, *self.caches, self.slots(), self.kv_cache_dtype)
        return self

    def attend(self, **options):
        return super().attend(kv_cache_dtype=self.kv_cache_dtype, **options)

    def expected(self, **options):
        """(out, lse) in float64, from what the caches hold."""
        dims = self.key.shape[-1], self.value.shape[-1]
        k, v = map(decode, self.caches.load(self.slots()), both(self.kv_cache_dtype), dims)
        cu_q = torch.arange(len(self.q) + 1) if self.cu_seqlens_q is None else self.cu_seqlens_q
        inputs = self.q, k, v, cu_q, self.backend.boundaries(self.seq_lens.tolist())
        return reference.attention_varlen(*inputs, torch.float64, **{"causal": True} | semantic(options))

    def check(self, **options):
        """A reader may multiply with 8 significant bits in any dtype, so errors are measured against a row's size."""
        __tracebackhide__ = True
        before = self.caches.copy()
        (out, lse), (expected, expected_lse) = self.attend(**options), self.expected(**options)
        assert (out.dtype, out.shape, lse.shape) == (self.q.dtype, expected.shape, expected_lse.shape)
        size = expected.nan_to_num(0).abs().amax(-1, keepdim=True)
        errors = differences(out, expected)
        relative = (errors / size).masked_fill(errors == 0, 0)
        assert_within("out, in units of its row's largest,", relative, 0.04, out, expected)
        assert not out.numel() or relative.mean() < 0.004
        assert_within("lse", differences(lse, expected_lse), 0.03, lse, expected_lse)
        assert not out.masked_fill((expected_lse != -inf).mT[..., None], 0).any(), "a row that sees nothing must be 0"
        self.caches.assert_equal(before)
        return out, lse
