"""flash_attn_with_kvcache against a loop over the batch's rows."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import foveal
from foveal import _core
from foveal.flash_attn import flash_attn_with_kvcache
from harness import reference
from harness.accuracy import assert_accurate, assert_identical
from harness.backends import CPU_BACKENDS
from harness.errors import cases, refusal
from harness.tracing import Module

HOST = CPU_BACKENDS[0]
CAPACITY, PAGE = 48, 16
ADDRESSING = {
    "rows": {},
    "padded": {"cache_leftpad": [4, 0, 3]},
    "indexed": {"cache_batch_idx": [4, 0, 2]},
    "indexed_and_padded": {"cache_batch_idx": [4, 0, 2], "cache_leftpad": [4, 0, 3]},
    "paged": {"block_table": [[7, 2, 5], [1, -1, -1], [0, 8, 3]]},
}


def place(arguments, row, position):
    if "block_table" in arguments:
        return int(arguments["block_table"][row, position // PAGE]), position % PAGE
    return int(arguments["cache_batch_idx"][row]) if "cache_batch_idx" in arguments else row, position


def held(arguments, row, new=0):
    start = int(arguments["cache_leftpad"][row]) if "cache_leftpad" in arguments else 0
    return [place(arguments, row, position) for position in range(start, int(arguments["cache_seqlens"][row]) + new)]


def problem(backend, dtype, addressing, queries=3, new=3, rotary=True):
    """The caches are NaN wherever they hold no token."""
    arguments = {name: backend.indices(values) for name, values in ADDRESSING[addressing].items()}
    arguments |= {"q": backend.randn(3, queries, 4, 64, dtype=dtype), "cache_seqlens": backend.indices([30, 0, 45])}
    shape = (9, PAGE) if addressing == "paged" else (5 if "indexed" in addressing else 3, CAPACITY)
    for name in "k", "v":
        cache = arguments[f"{name}_cache"] = backend.randn(*shape, 2, 64, dtype=dtype).fill_(torch.nan)
        for slot in [slot for row in range(3) for slot in held(arguments, row)]:
            cache[slot] = backend.randn(2, 64, dtype=dtype)
        if new:
            arguments[name] = backend.randn(3, new, 2, 64, dtype=dtype)
    if new and rotary:
        cos, sin = foveal.rope_tables(64, 32, like=arguments["q"])
        arguments |= {"rotary_cos": cos.to(dtype), "rotary_sin": sin.to(dtype)}
    return arguments


def copied(arguments):
    return {name: value.clone() for name, value in arguments.items()}


def check(backend, arguments, causal=False, window=(None, None), interleaved=True, **options):
    expected, new = copied(arguments), arguments["k"].shape[1] if "k" in arguments else 0
    q, k = expected["q"], expected.get("k")
    if "rotary_cos" in arguments:

        def rotated(x, step):
            positions = arguments["cache_seqlens"][:, None] + step * torch.arange(x.shape[1], device=x.device)
            tables = arguments["rotary_cos"], arguments["rotary_sin"]
            return foveal.rope(x, *tables, positions=positions, pairing="interleaved" if interleaved else "half")

        q, k = rotated(q, int(causal or window != (None, None))), rotated(k, 1)
    for row in range(3):
        for token, slot in enumerate(held(arguments, row, new)[len(held(arguments, row)) :]):
            expected["k_cache"][slot], expected["v_cache"][slot] = k[row, token], expected["v"][row, token]

    def plain(dtype):
        parts = []
        for row in range(3):
            slots = torch.tensor(held(arguments, row, new), dtype=torch.int64).view(-1, 2).unbind(1)
            own = {name: value[row] if name == "alibi_slopes" else value for name, value in options.items()}
            keys, values = (expected[name][slots][None] for name in ("k_cache", "v_cache"))
            parts.append(reference.attention(q[None, row], keys, values, dtype, causal=causal, window=window, **own))
        return [torch.cat(each) for each in zip(*parts, strict=True)]

    out, lse = backend.relayed(flash_attn_with_kvcache)(
        **arguments,
        causal=causal,
        window_size=[-1 if side is None else side for side in window],
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
        **{"softmax_scale" if name == "scale" else name: value for name, value in options.items()},
    )
    assert _core.last_kernel().startswith(backend.kernel)
    assert_identical(arguments, expected)
    assert (lse != -torch.inf).all()
    assert_accurate((out, lse.masked_fill(lse == torch.inf, -torch.inf)), plain, expected["v_cache"])


@pytest.mark.parametrize("addressing", ADDRESSING)
def test_every_back_end(backend, addressing):
    check(backend, problem(backend, torch.bfloat16, addressing), causal=True)


@pytest.mark.parametrize("addressing", ADDRESSING)
@given(data=st.data())
def test_any_options(addressing, data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    arguments = problem(HOST, torch.float32, addressing, one_of(1, 3, 5), one_of(0, 1, 3), one_of(True, False))
    scores = one_of({}, {"scale": 0.3, "softcap": 2.0}, {"alibi_slopes": torch.rand(3, 4)})
    window = one_of((None, None), (None, None), (7, None), (2, 1))
    check(HOST, arguments, one_of(True, False), window, one_of(True, False), **scores)


@pytest.mark.parametrize("addressing", ["rows", "indexed"])
def test_the_length_may_be_a_number_or_none(addressing):
    q, k, v = HOST.qkv(torch.float32, seq_q=2, seq_k=9)
    caches = (k, v) if addressing == "rows" else (k.flip(0), v.flip(0))
    options = {} if addressing == "rows" else {"cache_batch_idx": torch.tensor([1, 0]), "num_splits": 1}
    for length in 5, torch.tensor(5), np.int32(5), None:
        out = flash_attn_with_kvcache(q, *caches, cache_seqlens=length, causal=True, **options)
        torch.testing.assert_close(out, foveal.attention(q, k[:, :length], v[:, :length], causal=True))


def test_a_cache_may_have_more_rows_than_the_batch():
    arguments = problem(HOST, torch.float32, "rows")
    check(HOST, arguments | {name: arguments[name].repeat(2, 1, 1, 1) for name in ("k_cache", "v_cache")})


@pytest.mark.parametrize("addressing", ADDRESSING)
def test_a_cache_with_its_heads_first_is_not_copied(addressing):
    arguments = problem(HOST, torch.float32, addressing)
    for name in "k_cache", "v_cache":
        arguments[name] = arguments[name].transpose(1, 2).contiguous().transpose(1, 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        flash_attn_with_kvcache(**arguments)
    assert max(event.cpu_memory_usage for event in profile.events()) < arguments["k_cache"].nbytes / 2
    check(HOST, arguments, causal=True, alibi_slopes=torch.rand(3, 4))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["q", "k"])
def test_a_gradient_is_refused_only_when_it_is_asked_for(name, compiled):
    torch.compiler.reset()
    function = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager", disable=not compiled)
    arguments = problem(HOST, torch.bfloat16, "paged")
    expected = flash_attn_with_kvcache(**copied(arguments))
    out = function(**arguments | {name: arguments[name].requires_grad_()})
    assert_identical(out.detach(), expected)
    with pytest.raises(NotImplementedError, match="flash_attn_with_kvcache has no gradient"):
        out.sum().backward()


def test_a_compiled_graph_follows_numbers_in_tensors():
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    for window in (7, 1), (-1, -1):
        ours = problem(HOST, torch.float32, "paged")
        expected = flash_attn_with_kvcache(**copied(ours), window_size=window, num_splits=1)
        assert_identical(compiled(**ours, window_size=torch.tensor(window), num_splits=torch.tensor(1)), expected)


@pytest.mark.parametrize(
    ("addressing", "name", "values"),
    [
        *[(addressing, "cache_seqlens", [30, 0, length]) for addressing in ADDRESSING for length in (46, -1)],
        ("paged", "cache_seqlens", [30, 14, 45]),  # The next page has no block.
        ("indexed", "cache_batch_idx", [4, 0, 5]),
        ("indexed", "cache_batch_idx", [4, 0, -1]),
    ],
)
def test_an_append_outside_the_cache_writes_nothing(addressing, name, values):
    arguments = problem(HOST, torch.float32, addressing, rotary=False) | {name: HOST.indices(values)}
    before = copied(arguments)
    with pytest.raises(IndexError, match=f"^flash_attn_with_kvcache: .*{name}"):
        flash_attn_with_kvcache(**arguments)
    assert_identical(arguments, before)


@pytest.mark.parametrize(
    "addressing",
    [x if x in ("indexed_and_padded", "paged") else pytest.param(x, marks=pytest.mark.exhaustive) for x in ADDRESSING],
)
def test_one_compiled_graph_serves_all_lengths(addressing):
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in 3, 2:
        ours = problem(HOST, torch.float32, addressing, length + 4, length)
        eager = copied(ours)
        assert_identical(compiled(**ours, causal=True), flash_attn_with_kvcache(**eager, causal=True))
        assert_identical(ours, eager)


@pytest.mark.parametrize("addressing", ADDRESSING)
def test_export(addressing):
    example, ours = (problem(HOST, torch.float32, addressing, length + 4, length) for length in (3, 2))
    eager, shapes = copied(ours), torch.export.ShapesCollection()
    for name in "qkv":
        shapes[example[name]] = {1: torch.export.Dim.DYNAMIC}
    module = Module(lambda arguments: flash_attn_with_kvcache(**arguments, causal=True))
    assert_identical(torch.export.export(module, (example,), dynamic_shapes=shapes).module()(ours), module(eager))
    assert_identical(ours, eager)


@pytest.mark.parametrize("addressing", ADDRESSING)
def test_a_graph_follows_changed_lengths(gpu, addressing):
    arguments = problem(gpu, torch.bfloat16, addressing, 1, 1)
    flash_attn_with_kvcache(**copied(arguments))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn_with_kvcache(**arguments)
    for _ in range(2):
        eager = copied(arguments)
        graph.replay()
        assert_identical((out, arguments), (flash_attn_with_kvcache(**eager), eager))
        arguments["cache_seqlens"] += 1


@cases(
    [
        ({"v": None}, "k needs v"),
        ({"cache_seqlens": None}, "k needs cache_seqlens"),
        ({"k": None, "v": None}, "rotary_cos needs k"),
        ({"rotary_sin": None}, "rotary_cos needs rotary_sin"),
        ({"cache_leftpad": torch.zeros(3).int()}, "cache_leftpad cannot be combined with block_table"),
        ({"cache_batch_idx": torch.zeros(3).int()}, "cache_batch_idx cannot be combined with block_table"),
        ({"cache_seqlens": torch.zeros(2).int()}, "cache_seqlens must be int32 or int64 [3] on cpu, but is int32 [2]"),
        ({"cache_seqlens": 2.0}, "cache_seqlens must be"),
        ({"block_table": torch.zeros(3, 3)}, "block_table must be int32 or int64 [3, pages]"),
        ({"k_cache": torch.zeros(9, 16, 128)}, "k_cache must be a tensor"),
        ({"v": torch.zeros(3, 2, 2, 64)}, "k and v must have the batch of q and one length"),
        ({"v_cache": torch.zeros(9, 16, 2, 64).half()}, "v_cache"),
        ({"rotary_cos": torch.zeros(64, 33), "rotary_sin": torch.zeros(64, 33)}, "rotary_cos"),
        ({"q": torch.zeros(3, 3, 3, 64)}, "q is float32 [3, 3, 3, 64], k_cache is float32 [9, 16, 2, 64]"),
        ({"k": torch.zeros(3, 3, 1, 64)}, "k is float32 [3, 3, 1, 64]"),
        ({"alibi_slopes": torch.zeros(3)}, "alibi_slopes must be [heads] or [batch, heads]"),
        ({"block_table": torch.zeros(3, 1).int().expand(3, 2**40)}, "an axis may have at most"),
        ({"num_splits": -1}, "num_splits must be"),
    ]
)
def test_errors(changes, message):
    with refusal("flash_attn_with_kvcache", message):
        flash_attn_with_kvcache(**problem(HOST, torch.float32, "paged") | changes)
