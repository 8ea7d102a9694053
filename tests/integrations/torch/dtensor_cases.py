"""DTensors and the results of functional collectives. test_distributed.py runs this on four ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.utils._pytree import tree_map_only

import foveal
from harness.operations import SAMPLES, map_tensors, with_gradients

WHOLE = Replicate()
# For each operation, the batch axis and the head axis of the arguments that a model would shard.
ROWS, PACKED, CACHE = (0, 2), (None, 1), (None, 2)
AXES = {
    "attention": dict.fromkeys("qkv", ROWS) | {"sinks": (None, 0)},
    "attention_varlen": dict.fromkeys("qkv", PACKED),
    "merge_attention": {"outs": ROWS, "lses": (0, 1)},
    "paged_attention": {"q": PACKED, "key_cache": CACHE, "value_cache": CACHE},
    "reshape_and_cache": dict.fromkeys(("key", "value", "key_cache", "value_cache"), PACKED),
    "reshape_and_cache_flash": {"key": (0, 1), "value": PACKED, "key_cache": CACHE, "value_cache": CACHE},
    "copy_blocks": {"key_caches": CACHE, "value_caches": CACHE},
    "swap_blocks": {"src": CACHE, "dst": CACHE},
    "rope": {"x": ROWS},
    "rope_qk": {"q": (1, 2), "k": (1, 2)},
    "qk_norm_rope": {"q": ROWS, "k": ROWS},
    "qk_norm_rope_and_cache": dict.fromkeys("qkv", PACKED) | {"key_cache": CACHE, "value_cache": CACHE},
    "scaled_dot_product_attention": dict.fromkeys(("query", "key", "value"), (0, 1)),
    "flash_attn_func": dict.fromkeys("qkv", ROWS),
}


def spread(tensors, mesh, axes):
    placements = [WHOLE if axis is None else Shard(axis) for axis in axes]
    return map_tensors(lambda x: distribute_tensor(x, mesh, placements, src_data_rank=None), tensors)


def gathered(tree):
    return tree_map_only(DTensor, DTensor.full_tensor, tree)


def every_operation(mesh):
    for name, sample in SAMPLES.items():
        expected = with_gradients(sample, sample.arguments())
        for others in "plain", "replicated":
            arguments = sample.arguments()
            for argument, value in arguments.items():
                if argument in AXES[name] or others == "replicated":
                    arguments[argument] = spread(value, mesh, AXES[name].get(argument, (None, None)))
            results = with_gradients(sample, arguments)
            assert isinstance(results[0], DTensor)
            torch.testing.assert_close(gathered(results), expected, msg=lambda text, name=name: f"{name}: {text}")


def check_drop_in(mesh, shapes, axes, function=foveal.scaled_dot_product_attention):
    def with_gradient(attend, tensors):
        out = attend(*(x.requires_grad_() for x in tensors), is_causal=True, enable_gqa=True)
        return [out, *torch.autograd.grad(out.sin().sum(), tensors)]

    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in shapes]
    results = with_gradient(function, spread(tensors, mesh, axes))
    torch.testing.assert_close(gathered(results), with_gradient(torch_sdpa, tensors))
    return results[0].placements


def any_sharding(mesh):
    usual = (2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 8)
    assert check_drop_in(mesh, usual, (0, 1)) == (Shard(0), Shard(1))
    assert check_drop_in(mesh, usual, (1, 1)) == (Shard(1), WHOLE)  # Four ranks would cut a group.
    assert check_drop_in(mesh, usual, (2, 3)) == (WHOLE, WHOLE)
    assert check_drop_in(mesh, usual, (0, 0)) == (Shard(0), Shard(0))  # Two ranks have no rows.
    assert check_drop_in(mesh, [(3, 5, 6, 8)] * 3, (0, 1)) == (Shard(0), Shard(1))
    assert check_drop_in(mesh, [(2, 4, 6, 8), (2, 1, 6, 8), (2, 1, 6, 8)], (None, 1)) == (WHOLE, Shard(1))
    assert check_drop_in(mesh, [(4, 6, 8)] * 3, (None, 0)) == (WHOLE, Shard(0))
    q = DTensor.from_local(torch.ones(1, 3, 2, 8), mesh, [Partial(), WHOLE])
    torch.testing.assert_close(foveal.attention(q, q, q).full_tensor(), torch.full(q.shape, 2.0))


def shards_need_no_communication(mesh):
    leaves = [x.requires_grad_() for x in spread(list(torch.ones(3, 2, 6, 4, 8)), mesh, ROWS)]
    with CommDebugMode() as mode:
        out = foveal.attention(*leaves)
        out.backward(out.detach())
    assert mode.get_total_counts() == 0


def chosen_keys_follow_their_rows_and_heads(mesh):
    for name, rows in ("attention", (2, 6)), ("attention_varlen", (9,)), ("paged_attention", (2,)):
        for heads in (), (2,):
            sample = SAMPLES[name]
            arguments = sample.arguments() | {"indices": torch.randint(-1, 3, (*rows, *heads, 2))}
            expected = with_gradients(sample, arguments)
            sharded = {argument: spread(arguments[argument], mesh, axes) for argument, axes in AXES[name].items()}
            torch.testing.assert_close(gathered(with_gradients(sample, arguments | sharded)), expected)


def compiled(mesh):
    function = torch.compile(foveal.scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    assert check_drop_in(mesh, [(2, 4, 6, 8)] * 3, (0, 1), function) == (Shard(0), Shard(1))


def replicas_drop_alike_and_shards_do_not(mesh):
    q = spread(torch.ones(1, 16, 2, 8), mesh, (None, 2))
    torch.manual_seed(dist.get_rank())
    outs = [torch.empty(1, 16, 1, 8) for _ in range(4)]
    dist.all_gather(outs, foveal.attention(q, q, q, dropout_p=0.5).to_local())
    assert [torch.equal(outs[0], out) for out in outs] == [True, False, True, False]


def errors_quote_whole_shapes(mesh):
    q, k = spread([torch.ones(4, 6, 2, 8), torch.ones(3, 6, 2, 8)], mesh, ROWS)
    with pytest.raises(ValueError, match=r"q is \[4, 6, 2, 8\] and k is \[3, 6, 2, 8\]"):
        foveal.attention(q, k, k)
    arguments = SAMPLES["reshape_and_cache_flash"].arguments()
    with pytest.raises(ValueError, match="key_cache is written in place, so must be placed"):
        foveal.reshape_and_cache_flash(**arguments | {"key_cache": spread(arguments["key_cache"], mesh, (0, None))})


def results_of_collectives(mesh):
    torch.manual_seed(dist.get_rank())
    q, sent = torch.randn(3, 4, 16, 32), torch.randn(2, 4, 4, 16, 32)

    def received():
        return [collectives.all_to_all_single(x, None, None, dist.group.WORLD) for x in sent]

    expected = torch_sdpa(q, *(x.wait()[1:] for x in received()))
    torch.testing.assert_close(foveal.scaled_dot_product_attention(q, *(x[1:] for x in received())), expected)


CASES = [
    every_operation,
    any_sharding,
    shards_need_no_communication,
    chosen_keys_follow_their_rows_and_heads,
    compiled,
    replicas_drop_alike_and_shards_do_not,
    errors_quote_whole_shapes,
    results_of_collectives,
]


def run_cases():
    grid = init_device_mesh("cpu", (2, 2))
    for case in CASES:
        case(grid)
        dist.barrier()
