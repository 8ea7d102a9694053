"""The cache and rotary operations under torch.compile and torch.export."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import foveal
import foveal.torch_ops
from harness.accuracy import assert_identical
from harness.tracing import Module, Recorder


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def serve(qkv, weight, tables, caches, split, host, scale):
    q, k, v = qkv.split([4, 2, 2], 1)
    slots, table = torch.arange(q.shape[0]), torch.tensor([[2, 1]])
    foveal.reshape_and_cache(k, v, *split, slots, "fp8", scale, 0.5)
    foveal.reshape_and_cache_flash(v, k, *caches, slots + 8)
    q = foveal.qk_norm_rope_and_cache(q, k, v, weight, None, *tables, *caches, slots, positions=slots + 1)
    foveal.copy_blocks(caches[:1], caches[1:], torch.tensor([[0, 2]]))
    foveal.swap_blocks(caches[0], host, torch.tensor([[2, 1]]))
    lengths = torch.full((1,), q.shape[0]), torch.arange(2) * q.shape[0]
    first = foveal.paged_attention(q, *caches, table, lengths[0], cu_seqlens_q=lengths[1], window=(2, 0))
    twins, options = (0 * table.expand(2, 2), lengths[0].expand(2)), {"k_scale": scale, "share_prefixes": True}
    return first, *foveal.paged_attention(q[:2], *split, *twins, return_lse=True, **options)


def serving_inputs(tokens=5):
    torch.manual_seed(0)
    caches = [torch.zeros(3, 8, 2, 16) for _ in range(2)]
    split = [torch.zeros(shape, dtype=torch.uint8) for shape in ((1, 2, 1, 8, 16), (1, 2, 16, 8))]
    small = torch.randn(tokens, 8, 16), torch.randn(16), foveal.rope_tables(9, 16)
    return *small, caches, split, torch.zeros(2, 8, 2, 16), torch.tensor([0.1, 0.2])


def rotate(q, k, weight, tables):
    q, k = foveal.qk_norm_rope(q, k, None, weight, *tables, weight_offset=1.0)
    q, k = foveal.rope_qk(q, k, *tables, pairing="interleaved")
    return foveal.rope(q, *tables, positions=torch.arange(q.shape[1]).flip(0)), k


def rotary_inputs(tokens=5):
    torch.manual_seed(0)
    shapes = (2, tokens, 4, 16), (2, tokens, 2, 16), (16,)
    return *(torch.randn(shape).bfloat16() for shape in shapes), foveal.rope_tables(9, 8)


def with_gradients(function, tokens=5):
    *leaves, tables = rotary_inputs(tokens)
    results = function(*(x.requires_grad_() for x in leaves), tables)
    return *results, *torch.autograd.grad(results, leaves, [x.detach().cos() for x in results])


def assert_serves(function, tokens):
    ours, eager = serving_inputs(tokens), serving_inputs(tokens)
    assert_identical(function(*ours), serve(*eager))
    assert_identical(ours, eager)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_graph_serves_all_steps_and_keeps_its_writes_in_order(compiler):
    function = torch.compile(serve, fullgraph=True, backend=compiler, dynamic=True)
    assert_serves(function, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_serves(function, 7)


def test_one_graph_gives_the_gradients_at_all_lengths():
    function = torch.compile(rotate, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens, stance in (5, "default"), (7, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_identical(with_gradients(function, tokens), with_gradients(rotate, tokens))


def exported(function, inputs, token_axes, strict):
    shapes, tokens = torch.export.ShapesCollection(), torch.export.Dim("tokens", min=2, max=8)
    for tensor, axis in zip(inputs, token_axes, strict=False):
        shapes[tensor] = {axis: tokens}
    return torch.export.export(Module(function), inputs, dynamic_shapes=shapes, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    program = exported(serve, serving_inputs(), [0], strict)
    assert_serves(program.module(), 7)
    assert_serves(program.run_decompositions({}).module(), 7)  # This takes the writes out of place.
    module = exported(rotate, rotary_inputs(), [1, 1], strict).module()
    assert_identical(with_gradients(module, 7), with_gradients(rotate, 7))


def test_rotating_in_place():
    x, tables = torch.randn(5, 2, 8), foveal.rope_tables(5, 8)
    expected = foveal.rope(x, *tables)
    torch.compile(lambda x: foveal.rope(x, *tables, out=x), fullgraph=True, backend="aot_eager")(x)
    assert_identical(x, expected)


def test_opcheck():
    inputs = serving_inputs()
    with Recorder() as recorder:
        serve(*inputs)
        with_gradients(rotate)
    assert len(recorder.calls) == 9
    for operator, arguments in recorder.calls.items():
        differentiable = operator.name() == "foveal::rope"
        arguments = tree_map_only(
            torch.Tensor, lambda x, wanted=differentiable: x.detach().requires_grad_(wanted and x.ndim == 4), arguments
        )
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def serve_integers(q, k, v, slots):
    formats = "int8", "int4"
    sizes = foveal.cache_row_bytes(k.shape[-1], formats[0]), foveal.cache_row_bytes(v.shape[-1], formats[1])
    caches = [torch.zeros(1, 8, 2, size, dtype=torch.uint8) for size in sizes]
    foveal.reshape_and_cache_flash(k, v, *caches, slots, formats)
    table, lengths = torch.zeros(1, 1).int(), torch.full((1,), len(k))
    return *caches, foveal.paged_attention(q, *caches, table, lengths, kv_cache_dtype=formats) + 1


def test_a_pair_of_integer_formats_is_traced():
    inputs = torch.randn(1, 4, 80), torch.randn(5, 2, 80), torch.randn(5, 2, 32), torch.arange(5)
    compiled = torch.compile(serve_integers, fullgraph=True, backend="aot_eager")
    assert_identical(compiled(*inputs), serve_integers(*inputs))
    exported = torch.export.export(Module(serve_integers), inputs).module()
    assert_identical(exported(*inputs), serve_integers(*inputs))
