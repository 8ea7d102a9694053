"""Head sizes, lengths, head counts and sizes of zero."""

import pytest
import torch

from harness.accuracy import check_attention
from harness.options import EVERYTHING, make_options
from harness.parameters import BOTH_WIDTHS, dtypes, with_dtypes


@with_dtypes(
    "dim",
    [1, 2, 3, 8, 15, 16, 24, 17, 32, 40, 63, 48, 65, 100, 112, 160, 129, 200, 264, 576, 320, 512, 575],
    simulated=[1, 3, 16, 17, 40, 65, 112, 129, 264, 576, 575],
)
def test_head_size(backend, dim, dtype):
    check_attention(backend, *backend.qkv(dtype, batch=1, dim=dim), causal=True)


@pytest.mark.parametrize("causal", [False, True], ids=["plain", "causal"])
@with_dtypes("dim", [72, 80, 96, 128, 192, 256], gpu=[torch.bfloat16])
def test_common_head_size(backend, dim, causal, dtype):
    heads = {} if backend.is_gpu else {"heads": 2, "kv_heads": 1}
    for seq_q, seq_k in (197, 197), (385, 700):
        inputs = backend.qkv(dtype, batch=1, seq_q=seq_q, seq_k=seq_k, dim=dim, **heads)
        check_attention(backend, *inputs, causal=causal)


@with_dtypes("dim", [72, 80, 128, 256], gpu=[torch.float32], simulated=[72, 128])
def test_common_head_size_in_a_vision_model(backend, dim, dtype):
    check_attention(backend, *backend.qkv(dtype, seq_q=257, seq_k=257, heads=2, dim=dim))


@with_dtypes("dim, dim_v", [(192, 128), (1, 576), (64, 256), (256, 8), (576, 1), (576, 512), (72, 96), (33, 7)])
def test_dim_v(backend, dim, dim_v, dtype):
    check_attention(backend, *backend.qkv(dtype, batch=1, dim=dim, dim_v=dim_v))


@dtypes()
def test_every_head_size(cpu, dtype):
    for dim in range(1, 577):
        inputs = cpu.qkv(dtype, batch=1, seq_q=1 + dim % 19, seq_k=21, heads=2, kv_heads=1, dim=dim, dim_v=577 - dim)
        check_attention(cpu, *inputs)


LENGTHS = [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257, 383, 384, 385, 513]


@pytest.mark.parametrize("causal", [False, True], ids=["plain", "causal"])
@with_dtypes("seq_q", LENGTHS, gpu=[torch.bfloat16, torch.float32])
def test_lengths_around_tiles(backend, seq_q, causal, dtype):
    index = LENGTHS.index(seq_q)
    for seq_k in seq_q, LENGTHS[(index + 8) % len(LENGTHS)], LENGTHS[(index + 13) % len(LENGTHS)]:
        inputs = backend.qkv(dtype, batch=1, seq_q=seq_q, seq_k=seq_k, heads=2, kv_heads=1)
        check_attention(backend, *inputs, causal=causal)


@pytest.mark.parametrize("causal", [False, True], ids=["plain", "causal"])
@with_dtypes("dim", [128, 256], gpu=[torch.bfloat16])
def test_every_count_of_key_tiles_in_a_pipeline(backend, dim, causal, dtype):
    for seq_k in 1, 64, 80, 81, 128, 160, 161, 256, 321, 512, 641:
        inputs = backend.qkv(dtype, batch=1, seq_q=130, seq_k=seq_k, heads=1, kv_heads=1, dim=dim)
        check_attention(backend, *inputs, causal=causal)


@with_dtypes("heads, kv_heads", [(1, 1), (3, 3), (6, 2), (7, 1), (8, 4), (32, 2), (71, 1)], gpu=BOTH_WIDTHS)
def test_grouped_heads(backend, heads, kv_heads, dtype):
    for seq_q in 1, 5, 70:
        inputs = backend.qkv(dtype, seq_q=seq_q, seq_k=140, heads=heads, kv_heads=kv_heads)
        check_attention(backend, *inputs, causal=True)


@with_dtypes("seq_q, seq_k", [(1, 1023), (1, 1024), (1, 1025), (1, 8191), (2, 4097), (16, 3000)], gpu=BOTH_WIDTHS)
def test_decoding(backend, seq_q, seq_k, dtype):
    for batch, heads, kv_heads in (1, 1, 1), (2, 8, 2):
        inputs = backend.qkv(dtype, batch=batch, seq_q=seq_q, seq_k=seq_k, heads=heads, kv_heads=kv_heads, dim=128)
        check_attention(backend, *inputs, causal=True)


@with_dtypes("names", ["plain", "causal"], gpu=BOTH_WIDTHS)
def test_one_long_head(backend, names, dtype):
    q, k, v = backend.qkv(dtype, batch=1, seq_q=1500, seq_k=1500, heads=1, kv_heads=1)
    check_attention(backend, q, k, v, **make_options(backend, names, q, k))


@pytest.mark.large
@pytest.mark.parametrize(
    ("names", "dim", "dtype"),
    [
        ("plain", 64, torch.float16),
        ("causal", 64, torch.bfloat16),
        ("causal", 64, torch.float32),
        ("plain", 128, torch.bfloat16),
        ("causal", 128, torch.bfloat16),
        ("causal", 256, torch.bfloat16),
        ("causal+offsets+key_range", 64, torch.float16),
        (EVERYTHING, 64, torch.float16),
    ],
    ids=str,
)
def test_many_more_tiles_than_processors(backend, names, dim, dtype):
    """A persistent kernel carries its pipeline from tile to tile, and some of these tiles have no keys."""
    batch = 17 if backend.is_gpu else 2
    q, k, v = backend.qkv(dtype, batch=batch, seq_q=600, seq_k=300, heads=12, kv_heads=4, dim=dim)
    check_attention(backend, q, k, v, **make_options(backend, names, q, k))


@pytest.mark.large
@with_dtypes("dim, causal", [(64, True), (128, False), (128, True), (256, True)], gpu=[torch.bfloat16])
def test_long_sequences(gpu, dim, causal, dtype):
    check_attention(gpu, *gpu.qkv(dtype, batch=1, seq_q=4100, seq_k=4100, dim=dim), causal=causal)


@dtypes(gpu=BOTH_WIDTHS)
def test_more_heads_than_a_grid_axis_holds(backend, dtype):
    check_attention(backend, *backend.qkv(dtype, batch=1, seq_q=1, seq_k=2, heads=66000, kv_heads=66000, dim=8))


EMPTY = [{"batch": 0}, {"seq_q": 0}, {"seq_k": 0}, {"seq_q": 0, "seq_k": 0}, {"heads": 0}, {"heads": 0, "kv_heads": 0}]


@pytest.mark.parametrize("names", ["plain", "causal", "sinks", "bool_mask", "key_range"])
@with_dtypes("sizes", EMPTY, gpu=BOTH_WIDTHS)
def test_sizes_of_zero(backend, sizes, names, dtype):
    q, k, v = backend.qkv(dtype, **sizes)
    check_attention(backend, q, k, v, **make_options(backend, names, q, k))
