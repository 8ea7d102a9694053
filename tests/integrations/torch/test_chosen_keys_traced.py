"""`indices` under torch's tracers and transforms, and in NumPy."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import foveal
from harness.accuracy import assert_identical
from harness.operations import SAMPLES, map_tensors, with_gradients

ROWS = {"attention": (2, 6), "attention_varlen": (9,), "paged_attention": (2,)}
each_operation = pytest.mark.parametrize("name", ROWS)


def arguments_of(name, heads=(2,)):
    return SAMPLES[name].arguments() | {"indices": torch.randint(-1, 2, (*ROWS[name], *heads, 2)), "index_block": 2}


@each_operation
def test_compiled_with_any_count(name):
    sample = SAMPLES[name]
    compiled = sample._replace(
        function=torch.compile(sample.function, fullgraph=True, dynamic=True, backend="aot_eager")
    )
    arguments = arguments_of(name)
    assert_identical(with_gradients(compiled, arguments), with_gradients(sample, arguments))


@each_operation
def test_numpy_meta_and_a_tensor_for_the_block(name):
    sample, arguments = SAMPLES[name], arguments_of(name)
    expected = sample(arguments)
    assert_identical([torch.from_numpy(x) for x in sample(map_tensors(torch.Tensor.numpy, arguments))], expected)
    assert sample(map_tensors(lambda x: x.to("meta"), arguments))[0].shape == expected[0].shape
    arguments["index_block"] = torch.tensor(2)
    assert_identical(sample(arguments), expected)
    with FlopCounterMode(display=False):  # It goes through the operator.
        assert_identical(sample(arguments), expected)


@pytest.mark.parametrize("heads", [(), (2,)])
@pytest.mark.parametrize("mapped", ["q k v indices", "q k v", "indices"])
@pytest.mark.parametrize(("batch", "lists"), [(1, 1), (3, 1), (3, 3)])
def test_vmap(heads, mapped, batch, lists):
    shapes = {"q": (batch, 3, 4, 8), "k": (batch, 7, 2, 8), "v": (batch, 7, 2, 8)}
    all_calls = {name: torch.randn(3, *shape) for name, shape in shapes.items()}
    all_calls["indices"] = torch.randint(-1, 7, (3, lists, 3, *heads, 3))
    fixed = {name: all_calls.pop(name)[0] for name in list(all_calls) if name not in mapped.split()}

    def gradient(own):
        call = fixed | own
        return torch.func.grad(lambda q: foveal.attention(**call | {"q": q}).sin().sum())(call["q"])

    expected = torch.stack([gradient({name: x[i] for name, x in all_calls.items()}) for i in range(3)])
    torch.testing.assert_close(torch.vmap(gradient)(all_calls), expected)


@pytest.mark.parametrize(("count", "keys"), [(3, 6), (30, 20)])
def test_flops_follow_the_count(count, keys):
    q, k = torch.randn(2, 5, 4, 8), torch.randn(2, 20, 2, 8)
    with FlopCounterMode(display=False) as counter:
        foveal.attention(q, k, k, indices=torch.randint(10, (2, 5, count)), index_block=2)
    assert counter.get_total_flops() == 2 * (2 * 5 * 4) * keys * (8 + 8)
