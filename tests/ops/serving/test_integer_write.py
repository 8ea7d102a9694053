"""Writing int8 and int4 caches, and the bytes that they hold."""

import hashlib
import os
from math import inf, nan
from unittest import mock

import pytest
import torch

import foveal
from harness.accuracy import assert_identical
from harness.backends import CPU_BACKENDS
from harness.errors import assert_reported_once, cases, refusal
from harness.integers import NOISE, PAIR, both, decode, integer_caches
from harness.parameters import dtypes, with_dtypes

pytestmark = pytest.mark.dtypes_differ

HOST = CPU_BACKENDS[0]


def rows_of(backend, key, value=None, kv_cache_dtype=PAIR):
    """The rows that tokens become, on the host."""
    value = key if value is None else value
    sizes = {"blocks": 1, "page": len(key), "heads": key.shape[1], "dim": key.shape[2], "dim_v": value.shape[2]}
    caches = integer_caches(backend, kv_cache_dtype, **sizes)
    tokens = (x.to(backend.device) for x in (key, value))
    foveal.reshape_and_cache_flash(*tokens, *caches, backend.indices(range(len(key))), kv_cache_dtype)
    assert backend.ran("tokens")
    return [cache[0].cpu() for cache in caches]


def rows_on_the_cpu(*arguments):
    with mock.patch.dict(os.environ):
        os.environ.pop("FOVEAL_BACKEND", None)
        return rows_of(HOST, *arguments)


def relative_errors(rows, name, x):
    x = x.cpu().double()
    return (decode(rows, name, x.shape[-1]) - x).norm(dim=-1) / x.norm(dim=-1)


def test_the_sizes_of_rows():
    dims = 1, 32, 64, 80, 96, 128, 192, 256, 512, 576
    assert [foveal.cache_row_bytes(dim, "int8") for dim in dims] == [36, 36, 68, 100, 100, 136, 204, 272, 544, 612]
    assert [foveal.cache_row_bytes(dim, "int4") for dim in dims] == [20, 20, 40, 60, 60, 80, 120, 160, 320, 360]
    assert foveal.cache_row_bytes(128, PAIR) == (136, 80)
    assert foveal.cache_row_bytes(80, "fp8") == 80


@pytest.mark.parametrize(
    ("dim", "kv_cache_dtype", "message"),
    [
        (0, "int8", "dim must be from 1 to 1048576, but is 0"),
        (64.0, "int8", "dim must be an integer, but is 64.0"),
        (None, "int8", "dim must be an integer, but is None"),
        (64, "auto", "kv_cache_dtype must name a format"),
        (64, torch.int8, "'int8' or 'int4', but is torch.int8"),
    ],
)
def test_a_size_is_refused(dim, kv_cache_dtype, message):
    with refusal("cache_row_bytes", message):
        foveal.cache_row_bytes(dim, kv_cache_dtype)


@dtypes(torch.bfloat16)
def test_the_bytes_never_change(backend, dtype):
    """Users keep caches across upgrades. Never write these numbers anew."""
    ramp = (torch.arange(32) - 10).to(dtype).view(1, 1, 32)
    assert [bytes(rows.flatten().tolist()).hex() for rows in rows_of(backend, ramp)] == [
        "ec00f6f63b4e44a814271dcf9e8b957fb2b2b24eb2b2b24eb2b2b24e4e4e4eb20000523c",
        "cae6e719e2c3c43de5c6c63a1f3f3ec03f3e3bbe",
    ]
    # Whole numbers of 8 bits times powers of two, from below bfloat16's normal numbers to its largest
    index = torch.arange(263 * 2 * 200).view(263, 2, 200)
    exponents = torch.arange(-142, 121).view(-1, 1, 1) - index % 7 * (index // 200 % 2)
    x = ((index * index * 7919 % 10007 % 511 - 255) * 2.0 ** exponents.double()).to(dtype)
    assert [hashlib.sha256(rows.numpy().tobytes()).hexdigest()[:32] for rows in rows_of(backend, x)] == [
        "50fe208fe61e9a1c12804da6ddaabf0a",
        "cf3b98732f44295bb69b539bdae0230e",
    ]


@with_dtypes(
    "kv_cache_dtype, layout, heads, dim, dim_v, page",
    [
        (PAIR, "flash", 2, 128, 128, 16),
        ("int8", "heads_first", 3, 80, 80, 5),
        ("int4", "words", 9, 64, 32, 3),
        (("int4", "int8"), "one_allocation", 1, 5, 1120, 1),
        (PAIR, "flash", 1, 576, 512, 32),
    ],
    simulated=[(PAIR, "flash", 2, 128, 128, 16), (("int4", "int8"), "one_allocation", 1, 5, 1120, 1)],
)
def test_rows_hold_their_tokens(backend, kv_cache_dtype, layout, heads, dim, dim_v, page, dtype):
    """They are the CPU's bytes, and no others are written."""
    caches = integer_caches(backend, kv_cache_dtype, layout, blocks=40, page=page, heads=heads, dim=dim, dim_v=dim_v)
    tokens = [backend.randn(37, heads, n, dtype=dtype) for n in (dim, dim_v)]
    slots = backend.indices(torch.randperm(40 * page)[:35])
    slots[5::11] = -1
    rows = rows_on_the_cpu(*tokens, kv_cache_dtype)
    for stored, name, x in zip(rows, both(kv_cache_dtype), tokens, strict=True):
        errors = relative_errors(stored, name, x)
        assert errors.mean() < 1.05 * NOISE[name]
        assert errors.max() < 2 * NOISE[name]
    expected = caches.copy()
    for cache, stored in zip(expected, rows, strict=True):
        kept = slots[slots >= 0].long()
        cache[kept // page, kept % page] = stored.to(backend.device)[:35][slots >= 0]
    foveal.reshape_and_cache_flash(*tokens, *caches, slots, kv_cache_dtype, 0.5, 3.0)
    caches.assert_equal(expected)


@pytest.mark.not_simulated
@dtypes(torch.bfloat16)
def test_tokens_with_any_strides(backend, dtype):
    x = backend.randn(9, 2, 64, dtype=dtype)
    assert_identical(rows_of(backend, x.mT.contiguous().mT, x.repeat(1, 1, 2)[..., 3:67].copy_(x)), rows_on_the_cpu(x))


@dtypes(torch.bfloat16)
def test_rows_of_any_size_and_shape_keep_their_accuracy(backend, dtype):
    largest, x = torch.finfo(dtype).max, torch.randn(8, 2, 128)
    x[0] *= 1e-30
    x[1] = x[1].sign() * largest
    x[2] = largest * torch.tensor([-1.0 if 0x7888 >> i % 16 & 1 else 1.0 for i in range(128)])  # falls on one code
    x[3] = 3.0
    x[4, :, 1:] = 0
    x[5, :, 77] = 500
    x[6, :, 32:] = 0
    x[7] = 0
    x = x.to(dtype)
    rows = rows_of(backend, x)
    assert_identical(rows, rows_on_the_cpu(x))
    for stored, name in zip(rows, PAIR, strict=True):
        assert relative_errors(stored[:7], name, x[:7]).max() < 2 * NOISE[name]
        assert not decode(stored[7], name, 128).any()


@dtypes(torch.bfloat16)
def test_nan_and_infinity_stay_nan(backend, dtype):
    x = torch.randn(3, 1, 192).to(dtype)
    x[:, 0, 40] = torch.tensor([nan, inf, -inf])
    rows = rows_of(backend, x)
    assert_identical(rows, rows_on_the_cpu(x))
    for stored, name, lost in zip(rows, PAIR, (range(128), range(32, 64)), strict=True):
        assert_identical(
            decode(stored, name, 192).isnan(), torch.tensor([i in lost for i in range(192)]).expand(3, 1, -1)
        )


@with_dtypes("kv_cache_dtype", ["int8", "int4"], simulated=[])
def test_values_that_are_a_view_of_the_keys(backend, kv_cache_dtype, dtype):
    key = backend.randn(7, 1, 576, dtype=dtype)
    cache = integer_caches(backend, kv_cache_dtype, blocks=1, page=7, heads=1, dim=576).keys
    view = cache[..., : foveal.cache_row_bytes(512, kv_cache_dtype)]
    foveal.reshape_and_cache_flash(key, key[..., :512], cache, view, backend.indices(range(7)), kv_cache_dtype)
    assert_identical([cache[0].cpu(), view[0].cpu()], rows_on_the_cpu(key, key[..., :512], kv_cache_dtype))


def fused_inputs(backend, dtype):
    q, k, v = backend.randn(21, 8, 128, dtype=dtype).split([4, 2, 2], 1)
    weights = backend.randn(128, dtype=dtype), backend.randn(128, dtype=dtype)
    tables = (table.to(backend.device) for table in foveal.rope_tables(30, 128))
    return (q, k, v, *weights, *tables), backend.indices(torch.randperm(96)[:21]), backend.indices(range(9, 30))


@dtypes(torch.bfloat16)
def test_the_fused_write_is_its_two_steps(backend, dtype):
    (q, k, v, *rest), slots, positions = fused_inputs(backend, dtype)
    slots[3] = -1
    caches, expected = (integer_caches(backend, PAIR, dim=128) for _ in range(2))
    new_q = foveal.qk_norm_rope_and_cache(q, k, v, *rest, *caches, slots, positions=positions, kv_cache_dtype=PAIR)
    expected_q, new_k = foveal.qk_norm_rope(q, k, *rest, positions=positions)
    foveal.reshape_and_cache_flash(new_k, v, *expected, slots, PAIR)
    assert_identical(new_q, expected_q)
    caches.assert_equal(expected)


@dtypes(torch.bfloat16)
@pytest.mark.parametrize("name", ["slot_mapping", "positions"])
def test_a_token_with_a_bad_index_is_not_written(accelerator, name, dtype):
    inputs, slots, positions = fused_inputs(accelerator, dtype)
    caches, expected = (integer_caches(accelerator, PAIR, dim=128) for _ in range(2))
    skipping = slots.index_fill(0, accelerator.tensor([4]), -1)
    foveal.qk_norm_rope_and_cache(*inputs, *expected, skipping, positions=positions, kv_cache_dtype=PAIR)
    (slots if name == "slot_mapping" else positions)[4] = 96
    q = foveal.qk_norm_rope_and_cache(*inputs, *caches, slots, positions=positions, kv_cache_dtype=PAIR)
    assert_reported_once(name)
    assert q.isnan().all((1, 2)).nonzero().tolist() == [[4]]
    caches.assert_equal(expected)


def test_blocks_move_as_they_are(backend):
    caches = integer_caches(backend, PAIR, page=3, heads=1)
    for cache in caches:
        cache.copy_(torch.randint(256, cache.shape))
    expected, host = caches.copy(), torch.zeros_like(caches.values, device="cpu")
    foveal.copy_blocks([caches.keys], [caches.values], backend.indices([[1, 4]]))
    foveal.swap_blocks(caches.values, host, torch.tensor([[4, 0]]))
    foveal.synchronize()
    for cache in expected:
        cache[4] = cache[1]
    caches.assert_equal(expected)
    assert_identical(host[0], expected.values[1].cpu())


def empty(*shape, dtype=torch.uint8):
    return torch.zeros(2, 4, 2, *shape, dtype=dtype)


LATENT, LATENT_CACHE = torch.ones(3, 2, 96), empty(100)
REFUSALS = [
    ({"key_cache": empty(64)}, "the last axis of key_cache must be cache_row_bytes(64, 'int8') = 68, but the cache is"),
    ({"kv_cache_dtype": "int8"}, "value_cache"),
    ({"key_cache": empty(68, dtype=torch.float8_e4m3fn)}, "key_cache must be uint8 to hold int8, but is float8_e4m3"),
    ({"value_cache": empty(40)[:1]}, "value_cache must be [blocks, page, kv_heads, row bytes] = [2, 4, 2, 40]"),
    ({"key_cache": empty(70)[..., :68]}, "must be contiguous and start on 4 bytes, but key_cache has strides"),
    ({"key_cache": empty(72)[..., 1:69]}, "starts 1 bytes past"),
    ({"value_cache": empty(80)[..., ::2]}, "must be contiguous and start on 4 bytes, but value_cache"),
    (
        {"kv_cache_dtype": ("int8", "fp8")},
        "must have 'int8' or 'int4' for the keys and for the values, but is ('int8',",
    ),
    ({"kv_cache_dtype": ("int8",)}, "a pair for kv_cache_dtype must have"),
    ({"kv_cache_dtype": "int3"}, "'int8' or 'int4', but is 'int3'"),
]


def write_arguments():
    tokens = {"key": torch.ones(3, 2, 64), "value": torch.ones(3, 2, 64), "slot_mapping": torch.arange(3)}
    return tokens | {"key_cache": empty(68), "value_cache": empty(40), "kv_cache_dtype": PAIR}


@cases(
    [
        *REFUSALS,
        ({"value": torch.ones(3, 2, 48)}, "beside keys of dim 64 holds 64 columns, but dim_v is 48"),
        (
            {"key": LATENT, "value": LATENT[..., :64], "key_cache": LATENT_CACHE, "value_cache": LATENT_CACHE[..., :68]}
            | {"kv_cache_dtype": "int8"},
            "dim_v is dim or a smaller multiple of 128, but they are int8 of dim 96 and int8 of dim_v 64",
        ),
    ]
)
def test_a_refused_write_changes_nothing(changes, message):
    arguments = write_arguments() | changes
    with refusal("reshape_and_cache_flash", message):
        foveal.reshape_and_cache_flash(**arguments)
    assert not any(arguments[name].view(torch.uint8).any() for name in ("key_cache", "value_cache"))


@cases(REFUSALS)
def test_reading_is_refused_alike(changes, message):
    arguments = write_arguments() | changes
    caches, tables = (arguments["key_cache"], arguments["value_cache"]), (torch.zeros(3, 1).int(), torch.ones(3).int())
    with refusal("paged_attention", message):
        foveal.paged_attention(arguments["key"], *caches, *tables, kv_cache_dtype=arguments["kv_cache_dtype"])


def test_the_split_layout_is_refused():
    with refusal("reshape_and_cache", "an int8 cache has the flash layout, which reshape_and_cache_flash writes"):
        foveal.reshape_and_cache(**write_arguments())
