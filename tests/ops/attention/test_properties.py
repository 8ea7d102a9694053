"""Random calls against the reference. `--hypothesis-profile=thorough` draws many more, and new ones each time."""

import functools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.accuracy import check_attention, check_varlen
from harness.gradients import check_gradients
from harness.options import EVERYTHING, PACKED_EVERYTHING, make_options
from harness.parameters import DTYPES, with_dtypes

lengths = st.integers(0, 20) | st.integers(0, 300) | st.sampled_from([63, 64, 65, 127, 128, 129, 255, 256, 257])
head_sizes = st.integers(1, 80) | st.sampled_from([64, 128, 256, 576])
seeds = st.integers(0, 2**31)


@st.composite
def heads(draw):
    kv_heads = draw(st.integers(1, 3))
    return {"heads": kv_heads * draw(st.integers(1, 4)), "kv_heads": kv_heads}


def any_of(*groups):
    """At most one name from each group."""
    return st.tuples(*(st.sampled_from(["plain", *group.split()]) for group in groups)).map("+".join)


POSITIONS = "causal", "top_left", "window window_left window_right"
SCORES = *POSITIONS, "scale", "softcap", "alibi alibi_by_row", "sinks", "dropout"
DENSE = *SCORES, "offset offsets", "bool_mask additive_mask float32_mask", "key_start key_end key_range"


def with_random_window(data, options):
    if "window" not in options:
        return options
    return options | {"window": tuple(side and data.draw(lengths) for side in options["window"])}


def check_random_dense(backend, data, names, dtype, check=check_attention, **sizes):
    torch.manual_seed(data.draw(seeds))
    sizes |= data.draw(heads())
    q, k, v = backend.qkv(
        dtype, batch=data.draw(st.integers(1, 3)), seq_q=data.draw(lengths), seq_k=data.draw(lengths), **sizes
    )
    check(backend, q, k, v, **with_random_window(data, make_options(backend, names, q, k)))


def check_random_packed(backend, data, names, dtype, check=check_varlen, **sizes):
    torch.manual_seed(data.draw(seeds))
    pairs = data.draw(st.lists(st.tuples(lengths, lengths), min_size=1, max_size=4))
    inputs = backend.packed(dtype, *zip(*pairs, strict=True), **data.draw(heads()), **sizes)
    check(backend, *inputs, **with_random_window(data, make_options(backend, names, *inputs[:2], len(pairs))))


@with_dtypes("names", ["causal", "window", EVERYTHING], simulated=["causal", EVERYTHING])
@given(data=st.data())
def test_dense_shapes(backend, names, dtype, data):
    check_random_dense(backend, data, names, dtype)


@with_dtypes("names", [PACKED_EVERYTHING, "causal"])
@given(data=st.data())
def test_packed_shapes(backend, names, dtype, data):
    check_random_packed(backend, data, names, dtype)


# On a GPU nearly every one of these examples would be a compile.
@given(data=st.data(), names=any_of(*DENSE), dtype=st.sampled_from(DTYPES), dim=head_sizes, dim_v=head_sizes)
def test_any_dense_call(cpu, data, names, dtype, dim, dim_v):
    check_random_dense(cpu, data, names, dtype, dim=dim, dim_v=dim_v)


@given(data=st.data(), names=any_of(*SCORES), dtype=st.sampled_from(DTYPES), dim=head_sizes, dim_v=head_sizes)
def test_any_packed_call(cpu, data, names, dtype, dim, dim_v):
    check_random_packed(cpu, data, names, dtype, dim=dim, dim_v=dim_v)


def any_gradients(data):
    return functools.partial(check_gradients, lse=data.draw(st.booleans()), deterministic=data.draw(st.booleans()))


fewer_examples = settings(max_examples=settings.default.max_examples // 3)


@with_dtypes("names", ["causal", EVERYTHING + "+dropout"])
@fewer_examples
@given(data=st.data())
def test_gradients_of_dense_shapes(backend, names, dtype, data):
    check_random_dense(backend, data, names, dtype, any_gradients(data))


@with_dtypes("names", [PACKED_EVERYTHING + "+dropout", "causal"])
@fewer_examples
@given(data=st.data())
def test_gradients_of_packed_shapes(backend, names, dtype, data):
    check_random_packed(backend, data, names, dtype, any_gradients(data))


@given(data=st.data(), names=any_of(*DENSE), dtype=st.sampled_from(DTYPES), dim=head_sizes, dim_v=head_sizes)
def test_gradients_of_any_dense_call(cpu, data, names, dtype, dim, dim_v):
    check_random_dense(cpu, data, names, dtype, any_gradients(data), dim=dim, dim_v=dim_v)


@fewer_examples
@given(data=st.data(), names=any_of(*SCORES), dtype=st.sampled_from(DTYPES), dim=head_sizes, dim_v=head_sizes)
def test_gradients_of_any_packed_call(cpu, data, names, dtype, dim, dim_v):
    check_random_packed(cpu, data, names, dtype, any_gradients(data), dim=dim, dim_v=dim_v)
