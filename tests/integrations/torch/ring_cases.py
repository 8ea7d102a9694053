"""What each rank runs for test_distributed.py. Each has the whole problem, and passes its shard."""

import pytest
import torch
import torch.distributed as dist

import foveal
from foveal._operations.attention import ATTENTION
from foveal.distributed._ring import Transfer
from harness.accuracy import assert_identical
from harness.backends import CPU_BACKENDS
from harness.gradients import assert_gradients_accurate, random_upstream

HOST = CPU_BACKENDS[0]


def tokens_of(lengths, layout):
    """Each rank's tokens, as the documentation has them."""
    if layout == "contiguous":
        return torch.arange(sum(lengths)).split(lengths)
    halves = [length // 2 for length in lengths]
    parts = torch.arange(sum(lengths)).split(halves + halves[::-1])
    return [torch.cat([parts[rank], parts[-1 - rank]]) for rank in range(len(lengths))]


def run(qkv, upstream, lengths_q, lengths_k, layout, group=None, function=None, **options):
    """The results and gradients of all the ranks, put together."""
    rank, rows, keys = dist.get_rank(group), tokens_of(lengths_q, layout), tokens_of(lengths_k, layout)

    def whole(part, tokens, axis=1):
        parts = [None] * len(tokens)
        dist.all_gather_object(parts, part.detach(), group)
        return torch.cat(parts, axis).index_select(axis, torch.cat(tokens).argsort())

    owners = dict(zip("qkv", (rows, keys, keys), strict=True))
    leaves = {name: x[:, owners[name][rank]].requires_grad_() for name, x in zip("qkv", qkv, strict=True)}
    if "sinks" in options:
        leaves["sinks"] = options.pop("sinks").clone().requires_grad_()
    out, lse = (function or foveal.distributed.attention)(
        **leaves, group=group, layout=layout, return_lse=True, **options
    )
    torch.autograd.backward([out, lse], [upstream[0][:, rows[rank]], upstream[1][:, :, rows[rank]]])
    gradients = {name: whole(leaves[name].grad, owners[name]) for name in "qkv"}
    if "sinks" in leaves:
        dist.all_reduce(gradients.setdefault("sinks", leaves["sinks"].grad), group=group)
    return (whole(out, rows), whole(lse, rows, 2)), gradients


def problem(dtype, lengths_q, lengths_k, size=1):
    torch.manual_seed(0)
    q, k, v = HOST.qkv(dtype, seq_q=sum(lengths_q), seq_k=sum(lengths_k), dim=32, dim_v=24)
    return (q * size, k, v), random_upstream(HOST, q, v, lse=True)


def check(dtype, lengths_q, lengths_k, layout, size=1, group=None, **options):
    qkv, upstream = problem(dtype, lengths_q, lengths_k, size)
    results, gradients = run(qkv, upstream, lengths_q, lengths_k, layout, group, **options)
    assert_gradients_accurate(results, gradients, qkv, options, upstream)
    return results


def options_and_dtypes(ranks, layout):
    even = [40] * ranks
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        for causal in False, True:
            check(dtype, even, even, layout, causal=causal)
    check(torch.float32, even, even, layout, causal=True, window=(25, 0), softcap=2.0, sinks=torch.linspace(-1, 4, 4))
    check(torch.float32, even, even, layout, window=(1, 21), alibi_slopes=torch.linspace(0, 0.2, 4), scale=0.3)
    check(torch.float32, even, even, layout, size=1e4, causal=True)


def uneven_shards(ranks, layout):
    """With more queries than keys, some rows see nothing."""
    short, long = [14, 0, 6, 20][:ranks], [32, 50, 2, 18][:ranks]
    for lengths in (short, long), (long, short):
        for align in "bottom_right", "top_left":
            check(torch.float32, *lengths, layout, causal=True, align=align, window=(9, None))
    check(torch.float32, long, short, layout, causal=True, sinks=torch.ones(4))


def it_matches_one_device(ranks, layout):
    even = [64] * ranks
    out, _ = check(torch.float32, even, even, layout, causal=True)
    torch.testing.assert_close(out, foveal.attention(*problem(torch.float32, even, even)[0], causal=True))


def subgroups(ranks, layout):
    for members in [[rank] for rank in range(ranks)], [list(range(first, ranks, 2)) for first in range(2)]:
        group, _ = dist.new_subgroups_by_enumeration(members)
        check(torch.float32, [20] * group.size(), [30] * group.size(), layout, group=group, causal=True)


def dropout(ranks, layout):
    """With equal scores and an identity for v, the output shows which weights were kept."""
    even, length = [16] * ranks, 16 * ranks
    q, v = torch.zeros(1, length, 1, 8), torch.eye(length)[None, :, None]
    upstream = torch.arange(length**2).sin().view(v.shape), torch.zeros(1, 1, length)
    torch.manual_seed(0)  # Even from one seed, no two blocks may drop alike.
    (out, _), gradients = run((q, q, v), upstream, even, even, layout, dropout_p=0.5)
    weights = out[0, :, 0]
    torch.testing.assert_close(weights, (weights > 0) * 2 / length)
    assert 0.4 < (weights > 0).float().mean() < 0.6
    blocks = (weights > 0).unfold(0, 8, 8).unfold(1, 8, 8).reshape(-1, 64)
    assert len(blocks.unique(dim=0)) == len(blocks)
    torch.testing.assert_close(gradients["v"][0, :, 0], weights.T @ upstream[0][0, :, 0])


def transfers_overlap_compute(ranks, layout):
    """And zigzag gives every rank the same causal work."""
    events, scores = [], []

    def spy(owner, name, note):
        def call(*arguments, **options):
            note(*arguments)
            return original(*arguments, **options)

        original = getattr(owner, name)
        patch.setattr(owner, name, call)

    def computed(adapter, call, results):
        if call["q"].numel():
            events.append("compute")
            scores.append(call["q"].shape[1] * call["k"].shape[1])

    with pytest.MonkeyPatch.context() as patch:
        spy(dist, "batch_isend_irecv", lambda operations: events.append("send"))
        spy(Transfer, "wait", lambda transfer: events.append("wait"))
        spy(ATTENTION, "kernel", computed)
        foveal.distributed.attention(*torch.ones(3, 1, 16, 1, 8), layout=layout, causal=layout == "zigzag")
    distinct = [event for event, before in zip(events, [None, *events], strict=False) if event != before]
    assert distinct == ["send", "compute", "wait"] * (ranks - 1) + ["compute"]
    assert sum(scores) == (8 * 8 * (2 * ranks + 1) if layout == "zigzag" else 16 * 16 * ranks)


def compiled(ranks, layout):
    function = torch.compile(foveal.distributed.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in (10, "default"), (26, "fail_on_recompile"):
        even = [length] * ranks
        arguments = *problem(torch.float32, even, even), even, even, layout
        with torch.compiler.set_stance(stance):
            assert_identical(*(run(*arguments, function=f, causal=True, sinks=torch.ones(4)) for f in (function, None)))
    numbers = {"scale": 0.25, "softcap": 2.0, "dropout_p": 0.0, "window": (7, 3)}
    tensors = {name: torch.tensor(value) for name, value in numbers.items()}
    assert_identical(run(*arguments, function=function, **tensors), run(*arguments, **numbers))


def one_ranks_fault_raises_on_all(ranks, layout):
    x, last = torch.ones(1, 4, 2, 8), ranks - 1
    faults = [
        ({"k": x[..., :4]}, f"same dim.*on rank {last}"),
        ({"k": x[:, :2]}, "as many values as keys"),
        ({"k": x[..., :4]}, r"q is \[1, 4, 2, 8\]"),
        ({"k": x.numpy()}, "k must be a torch tensor, but is ndarray"),
        ({"window": (1.5, 0)}, "a side of window must be an integer"),
        ({"window": torch.tensor([3, 1])}, "window must be the same"),
        ({"dropout_p": 2.0}, "dropout_p must be"),
        ({"causal": "no"}, "causal must be True or False"),
        ({"scale": torch.ones((), requires_grad=True)}, "scale requires a gradient"),
        ({"softcap": -1.0}, "softcap must be"),
        ({"layout": "striped"}, "layout must be"),
        ({"layout": "zigzag", "q": x[:, :3]}, "q has 3 tokens"),
        ({"causal": True}, f"causal must be the same on every rank, but is False on rank 0 and True on rank {last}"),
        ({"v": x[..., :4]}, "dim_v must be the same"),
        (dict.fromkeys("qkv", x.half()), "dtype must be the same"),
    ]
    for changes, message in faults:
        arguments = {"q": x, "k": x, "v": x, "layout": layout} | (changes if dist.get_rank() == last else {})
        with pytest.raises(ValueError, match=f"^distributed.attention: .*{message}"):
            foveal.distributed.attention(**arguments)
    assert_identical(foveal.distributed.attention(x, x, x, layout=layout), x)


CASES = [
    options_and_dtypes,
    uneven_shards,
    it_matches_one_device,
    subgroups,
    dropout,
    transfers_overlap_compute,
    compiled,
    one_ranks_fault_raises_on_all,
]


def run_cases():
    for case in CASES:
        for layout in "contiguous", "zigzag":
            case(dist.get_world_size(), layout)
        dist.barrier()
