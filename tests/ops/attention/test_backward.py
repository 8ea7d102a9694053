"""Gradients over shapes and options."""

import sys
from math import inf

import pytest
import torch

import foveal
from harness.accuracy import assert_identical
from harness.gradients import check_gradients, differentiate, random_upstream
from harness.options import COMBINED, EVERYTHING, PACKED, PACKED_EVERYTHING, SINGLE, make_options
from harness.parameters import BOTH_WIDTHS, dtypes, with_dtypes
from harness.scripts import run_script

ONE_GROUP = {"batch": 1, "heads": 2, "kv_heads": 1}
ONE_HEAD = {"batch": 1, "heads": 1, "kv_heads": 1}


def check_named(backend, names, dtype, lse=False, **sizes):
    q, k, v = backend.qkv(dtype, **sizes)
    return check_gradients(backend, q, k, v, lse=lse, **make_options(backend, names, q, k))


@dtypes()
def test_one_tile(backend, dtype):
    check_named(backend, "plain", dtype, seq_q=16, seq_k=16, **ONE_HEAD)


@with_dtypes("names", SINGLE + COMBINED)
def test_options(backend, names, dtype):
    check_named(backend, names, dtype, seq_q=70, seq_k=200)
    check_named(backend, names, dtype, lse=True, seq_q=200, seq_k=131, **ONE_GROUP)


@with_dtypes("dim, dim_v", [(128, 128), (64, 64), (256, 256), (320, 320), (192, 128)], simulated=[(64, 64), (320, 320)])
def test_everything_at_other_head_sizes(backend, dim, dim_v, dtype):
    check_named(backend, EVERYTHING + "+dropout", dtype, lse=True, heads=2, kv_heads=1, dim=dim, dim_v=dim_v)


@with_dtypes(
    "dim",
    [1, 3, 16, 32, 17, 40, 80, 72, 96, 128, 129, 192, 256, 576, 512, 575],
    simulated=[3, 80, 72, 128, 129, 256, 576],
)
def test_head_size(backend, dim, dtype):
    check_named(backend, "causal", dtype, seq_q=131, seq_k=150, dim=dim, **ONE_GROUP)


@with_dtypes(
    "dim, dim_v",
    [(192, 128), (1, 576), (64, 256), (256, 8), (576, 1), (576, 512), (33, 7)],
    simulated=[(1, 576), (256, 8), (33, 7)],
)
def test_dim_v(backend, dim, dim_v, dtype):
    check_named(backend, "plain", dtype, seq_q=70, seq_k=150, dim=dim, dim_v=dim_v, **ONE_GROUP)


@pytest.mark.large
def test_every_head_size(cpu):
    for dim in range(1, 577):
        dtype = BOTH_WIDTHS[dim // 2 % 2]
        check_named(cpu, "plain", dtype, seq_q=1 + dim % 19, seq_k=21, dim=dim, dim_v=577 - dim, **ONE_GROUP)


LENGTHS = [1, 2, 15, 16, 17, 31, 33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 256, 257, 385]


@with_dtypes("seq_q", LENGTHS, gpu=BOTH_WIDTHS)
def test_lengths_around_tiles(backend, seq_q, dtype):
    index = LENGTHS.index(seq_q)
    for names, step in ("causal", 0), ("plain", 7), ("causal", 12):
        check_named(backend, names, dtype, seq_q=seq_q, seq_k=LENGTHS[(index + step) % len(LENGTHS)], **ONE_HEAD)


@with_dtypes("dim", [128, 256], gpu=[torch.bfloat16], simulated=[128])
def test_every_count_of_query_tiles_in_a_pipeline(backend, dim, dtype):
    for seq_q in 64, 65, 129, 256, 321:
        check_named(backend, "plain", dtype, seq_q=seq_q, seq_k=130, dim=dim, **ONE_HEAD)


@with_dtypes("heads, kv_heads", [(3, 3), (6, 2), (7, 1), (32, 2), (71, 1)], gpu=BOTH_WIDTHS)
def test_grouped_heads(backend, heads, kv_heads, dtype):
    for seq_q in 1, 21:
        check_named(backend, "causal+sinks", dtype, seq_q=seq_q, seq_k=40, heads=heads, kv_heads=kv_heads)


@with_dtypes("seq_q, seq_k", [(1, 3000), (3000, 1), (2100, 20)], gpu=BOTH_WIDTHS)
def test_one_side_is_long(backend, seq_q, seq_k, dtype):
    check_named(backend, "sinks", dtype, lse=True, seq_q=seq_q, seq_k=seq_k, **ONE_GROUP)


@with_dtypes("names", ["causal", "plain"])
def test_one_long_head(backend, names, dtype):
    check_named(backend, names, dtype, seq_q=900, seq_k=900, **ONE_HEAD)


@pytest.mark.large
@pytest.mark.parametrize(
    ("names", "dim", "dtype"),
    [
        ("plain", 64, torch.float16),
        ("causal", 64, torch.float32),
        ("causal", 128, torch.bfloat16),
        ("causal", 256, torch.bfloat16),
        (EVERYTHING + "+dropout", 64, torch.float16),
    ],
    ids=str,
)
def test_many_more_tiles_than_processors(backend, names, dim, dtype):
    """A persistent kernel carries its pipeline from tile to tile, and some of these tiles have no work."""
    batch, kv_heads = (17, 4) if backend.is_gpu else (3, 1)
    check_named(
        backend, names, dtype, batch=batch, seq_q=600, seq_k=300, heads=3 * kv_heads, kv_heads=kv_heads, dim=dim
    )


@pytest.mark.large
@with_dtypes("names, dim", [("causal", 64), ("plain", 128), ("causal", 128), ("causal", 256)], gpu=[torch.bfloat16])
def test_long_sequences(gpu, names, dim, dtype):
    check_named(gpu, names, dtype, batch=1, seq_q=4100, seq_k=4100, dim=dim)


@pytest.mark.large
def test_more_heads_than_a_grid_axis_holds(backend):
    check_named(backend, "sinks", torch.bfloat16, batch=1, seq_q=1, seq_k=2, heads=66000, kv_heads=66000, dim=8)


EMPTY = [{"batch": 0}, {"seq_q": 0}, {"seq_k": 0}, {"seq_q": 0, "seq_k": 0}, {"heads": 0}, {"heads": 0, "kv_heads": 0}]


@with_dtypes("sizes", EMPTY, gpu=BOTH_WIDTHS)
def test_sizes_of_zero(backend, sizes, dtype):
    check_named(backend, "plain", dtype, **sizes)
    check_named(backend, "sinks+additive_mask", dtype, lse=True, **sizes)
    check_gradients(backend, *backend.qkv(dtype, **sizes), mask=backend.randn(1, 1, dtype=dtype), lse=True)


def mask_shape(axes):
    """Has the axes of "bhqk" that are named, and 1 for each dash."""
    return [{"b": 2, "h": 4, "q": 70, "k": 150, "-": 1}[axis] for axis in axes]


MASK_AXES = ["", "k", "q-", "qk", "h--", "h-k", "hq-", "hqk"]
MASK_AXES += ["b" + axes.rjust(3, "-") for axes in MASK_AXES]


@with_dtypes("axes", MASK_AXES)
def test_the_gradient_of_a_mask_is_summed_where_it_broadcasts(backend, axes, dtype):
    mask = backend.randn(*mask_shape(axes))
    check_gradients(backend, *backend.qkv(dtype, seq_q=70, seq_k=150), mask=mask, causal=True, lse=True)


@with_dtypes("axes", ["qk", "b--k", "hq-"])
def test_an_expanded_mask_gets_a_gradient_for_every_element(backend, axes, dtype):
    mask = backend.randn(*mask_shape(axes)).expand(mask_shape("bhqk"))
    check_gradients(backend, *backend.qkv(dtype, seq_q=70, seq_k=150), mask=mask)


@pytest.mark.dtypes_differ
@with_dtypes("other", ["float16", "bfloat16"], simulated=["bfloat16"])
def test_mask_and_sinks_may_have_any_floating_dtype(backend, other, dtype):
    mask, sinks = (backend.randn(*mask_shape(axes), dtype=getattr(torch, other)) for axes in ("qk", "h"))
    check_gradients(backend, *backend.qkv(dtype, seq_q=70, seq_k=150), mask=mask, sinks=sinks + 4)


@with_dtypes("kind", ["bool", "additive"])
def test_mask_hides_whole_tiles_and_rows(backend, kind, dtype):
    blocks = torch.tensor([[0, 0, 1, 0], [0, 0, 0, 0], [1, 0, 0, 1]], dtype=torch.bool)
    mask = backend.tensor(blocks.repeat_interleave(128, 0).repeat_interleave(128, 1))
    if kind == "additive":
        mask = torch.where(mask, 0.0, -inf).to(dtype)
    gradients = check_gradients(backend, *backend.qkv(dtype, seq_q=384, seq_k=512, **ONE_HEAD), mask=mask, lse=True)
    assert not any(gradients[name][:, 128:256].any() for name in "qkv")


@with_dtypes("frozen", ["mask sinks", "q k v sinks", "q k v mask", "q v mask"], gpu=[torch.float32])
def test_only_some_inputs_need_a_gradient(backend, frozen, dtype):
    q, k, v = backend.qkv(dtype, seq_q=70, seq_k=150, **ONE_GROUP)
    options = make_options(backend, "additive_mask+sinks", q, k)
    assert set(check_gradients(backend, q, k, v, frozen=frozen.split(), **options)).isdisjoint(frozen.split())


@dtypes(gpu=BOTH_WIDTHS)
def test_from_the_lse_alone(backend, dtype):
    q, k, v = backend.qkv(dtype, **ONE_GROUP)
    _, grad_lse = random_upstream(backend, q, v, lse=True)
    gradients = check_gradients(backend, q, k, v, upstream=(None, grad_lse), sinks=backend.randn(2) + 4)
    assert not gradients["v"].any()


@with_dtypes("names, dim", [("plain", 64), ("causal", 72), (EVERYTHING, 64)], gpu=[torch.float32])
def test_half_precision(backend, names, dim, dtype):
    q, k, v = backend.qkv(dtype, dim=dim, **ONE_GROUP)
    check_gradients(backend, q, k, v, precision="half", **make_options(backend, names, q, k))


def check_packed(backend, names, dtype, lengths_q, lengths_k, **sizes):
    inputs = backend.packed(dtype, lengths_q, lengths_k, **sizes)
    check_gradients(backend, *inputs, lse=True, **make_options(backend, names, *inputs[:2], len(lengths_q)))


@with_dtypes("names", PACKED)
def test_packed_options(backend, names, dtype):
    check_packed(backend, names, dtype, [70, 0, 1, 130, 9], [150, 20, 66, 130, 0])


@with_dtypes("dim, dim_v", [(128, 128), (33, 7), (256, 256)], simulated=[(128, 128)])
def test_packed_head_sizes(backend, dim, dim_v, dtype):
    check_packed(backend, "causal", dtype, [131, 5, 70], [150, 66, 9], heads=2, kv_heads=1, dim=dim, dim_v=dim_v)


PACKED_LENGTHS = {
    "whole_tiles": ([256, 128], [128, 256]),
    "decoding_beside_prefill": ([1, 1, 200, 1], [1500, 77, 200, 1]),
    "many_short": ([i % 7 for i in range(70)], [i % 5 for i in range(70)]),
    "empty_at_both_ends": ([0, 0, 100, 0], [0, 5, 100, 0]),
    "no_queries": ([0, 0], [4, 5]),
    "no_keys": ([100, 50], [0, 0]),
    "no_sequences": ([], []),
}


@with_dtypes("lengths", PACKED_LENGTHS, gpu=BOTH_WIDTHS)
def test_packed_lengths(backend, lengths, dtype):
    check_packed(backend, "causal+sinks", dtype, *PACKED_LENGTHS[lengths], heads=2, kv_heads=1)


@with_dtypes("first, lengths", [(0, [100, 30]), (150, [130, 120]), (5, [1]), (200, [])], gpu=BOTH_WIDTHS)
def test_tokens_in_no_sequence_get_zeros(backend, first, lengths, dtype):
    """The log-sum-exp of such a row is its sink, which thus gets a gradient from it."""
    q, k, v, _, _ = backend.packed(dtype, [400], [420], heads=2, kv_heads=1)
    cu_q = backend.boundaries(lengths, torch.int64, first)
    gradients = check_gradients(backend, q, k, v, cu_q, cu_q + 7, lse=True, sinks=backend.randn(2), max_seqlen_q=1)
    for name, start in ("q", first), ("k", first + 7), ("v", first + 7):
        assert not gradients[name][:start].any()
        assert not gradients[name][start + sum(lengths) :].any()


@pytest.mark.large
@with_dtypes("names", ["causal", PACKED_EVERYTHING], gpu=[torch.bfloat16])
def test_many_more_packed_tiles_than_processors(gpu, names, dtype):
    check_packed(gpu, names, dtype, *torch.randint(0, 600, (2, 40)).tolist(), heads=12, kv_heads=4)


def assert_repeats(backend, operation, inputs, options):
    upstream = random_upstream(backend, inputs[0], inputs[2], lse=True)
    options = options | {"deterministic": True}
    first = check_gradients(backend, *inputs, upstream=upstream, **options)
    for _ in range(10 if backend.is_gpu else 2):
        assert_identical(differentiate(backend, operation, inputs, options, upstream)[1], first)


@with_dtypes("axes", [None, "k", "hq-", "qk"])
def test_deterministic_gradients_repeat_bit_for_bit(backend, axes, dtype):
    """Many tiles add to each element of every gradient."""
    length = 1500 if backend.is_gpu else 200
    inputs = backend.qkv(dtype, seq_q=length, seq_k=length, heads=2, kv_heads=1)
    mask = axes and backend.randn(*({"h": 2, "-": 1}.get(axis, length) for axis in axes))
    assert_repeats(backend, foveal.attention, inputs, {"causal": True, "mask": mask, "sinks": backend.randn(2) + 4})


@dtypes(gpu=BOTH_WIDTHS)
def test_deterministic_packed_gradients_repeat_bit_for_bit(backend, dtype):
    lengths = [1500 if backend.is_gpu else 300, 0, 70, 9]
    inputs = backend.packed(dtype, lengths, lengths, heads=2, kv_heads=1)
    assert_repeats(backend, foveal.attention_varlen, inputs, {"causal": True, "sinks": backend.randn(2) + 4})


@dtypes(gpu=[torch.float16])
def test_training_changes_neither_the_results_nor_what_it_reads(backend, dtype):
    q, k, v = backend.qkv(dtype, **ONE_GROUP)
    options, upstream = make_options(backend, EVERYTHING, q, k), random_upstream(backend, q, v, lse=True)
    inputs = [q, k, v, *upstream, *(value for value in options.values() if isinstance(value, torch.Tensor))]
    copies = [value.clone() for value in inputs]
    results, _ = differentiate(backend, foveal.attention, (q, k, v), options, upstream)
    assert_identical(inputs, copies)
    assert_identical(results, foveal.attention(q, k, v, return_lse=True, **options))


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of peak memory")
def test_extra_memory_on_the_cpu_is_linear_in_the_length():
    length = 12288  # At a byte a score, one row would take six times what it is allowed.
    process = run_script(f"""
        import torch, foveal

        def peak_after_training(length):
            q, k, v = (torch.randn(1, length, 1, 8, requires_grad=True) for _ in range(3))
            mask = torch.randn(length, requires_grad=True)
            foveal.attention(q, k, v, causal=True, mask=mask, dropout_p=0.1, deterministic=True).sum().backward()
            return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))

        torch.set_num_threads(2)
        before = peak_after_training(1024)
        print(1024 * (peak_after_training({length}) - before))
    """)
    assert int(process.stdout) <= 2048 * length
