"""A cache write has no gradient. A backward pass that needs one raises, and inference is not disturbed."""

import contextlib
import gc
import weakref
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal._torch import written
from foveal._torch.written import WRITTEN_WITH_GRADIENT
from harness.accuracy import assert_identical

SLOTS, TABLE, LENGTHS = torch.arange(3), torch.tensor([[0]]), torch.tensor([3])


def write_flash(k, v, dtype=torch.float32):
    caches = torch.zeros(2, 1, 4, 2, 8, dtype=dtype).unbind()
    foveal.reshape_and_cache_flash(k, v, *caches, SLOTS)
    return caches


def write_split(k, v):
    caches = torch.zeros(1, 2, 2, 4, 4), torch.zeros(1, 2, 8, 4)
    foveal.reshape_and_cache(k, v, *caches, SLOTS)
    return caches


def write_fused(k, v):
    caches = torch.zeros(2, 1, 4, 2, 8).unbind()
    foveal.qk_norm_rope_and_cache(k.detach(), k, v, None, None, *foveal.rope_tables(3, 8), *caches, SLOTS)
    return caches


def write_and_swap(k, v):
    caches = torch.zeros(1, 4, 2, 8), torch.zeros(1, 4, 2, 8)
    for source, destination in zip(write_flash(k, v), caches, strict=True):
        foveal.swap_blocks(source, destination, torch.tensor([[0, 0]]))
    return caches


def write_in_a_saved_graph(k, v):
    return make_fx(lambda k, v: write_flash(k, v))(k.detach(), v.detach())(k, v)


def paged(q, caches):
    return foveal.paged_attention(q, *caches, TABLE, LENGTHS)


def dense(q, caches):
    return foveal.attention(q[None], *(cache[:, :3] for cache in caches))


@pytest.mark.parametrize(
    ("write", "attend"),
    [
        *((write, paged) for write in (write_flash, write_split, write_fused, write_and_swap, write_in_a_saved_graph)),
        (lambda k, v: write_flash(k, v, torch.uint8), paged),
        (write_flash, dense),
    ],
)
@pytest.mark.parametrize("index", [0, 1], ids=["key", "value"])
def test_a_backward_pass_through_the_cache_raises(write, attend, index):
    q, tokens = torch.randn(1, 4, 8), list(torch.randn(2, 3, 2, 8))
    expected = attend(q, write(*tokens))
    leaf = tokens[index] = tokens[index].clone().requires_grad_()
    out = attend(q, write(*tokens))
    assert_identical(out, expected)
    with pytest.raises(NotImplementedError, match="has no gradient"):
        (out.sum() + leaf.sum()).backward()


VIEWS = {
    "copies": lambda pool: [part.clone() for part in pool],
    "select": lambda pool: [pool[index] for index in range(4)],
    "unbind": lambda pool: pool.unbind(),
    "chunk": lambda pool: pool.flatten(0, 1).chunk(4),
    "no_grad": torch.no_grad()(lambda pool: [pool[index] for index in range(4)]),
    "bytes": lambda pool: pool.view(torch.uint8).clone().view(pool.dtype).unbind(),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, partial(FlopCounterMode, display=False)])
@pytest.mark.parametrize("views", VIEWS)
def test_so_does_one_through_torchs_own_operations(views, mode):
    """Two layers share a pool, and take two steps."""
    k, caches = torch.randn(3, 2, 8, requires_grad=True), VIEWS[views](torch.zeros(4, 1, 4, 2, 8))
    with mode():
        for layer in (caches[:2], caches[2:]) * 2:
            foveal.reshape_and_cache_flash(k, k * 2, *layer, SLOTS)
            paged(torch.randn(1, 4, 8), layer)
    for cache, factor in zip(caches, (1, 2, 1, 2), strict=True):
        assert_identical(cache[TABLE[0], :3], k[None] * factor)
        for read in cache, written.owner_of(cache):
            with pytest.raises(NotImplementedError, match="has no gradient"):
                (read.sum() + k.sum()).backward()


def test_a_write_replaces_the_history_that_a_cache_had():
    k, start = torch.randn(3, 2, 8), torch.zeros(2, 1, 4, 2, 8, requires_grad=True)
    caches = start.clone().unbind()
    foveal.reshape_and_cache_flash(k, k, *caches, SLOTS)
    with pytest.raises(NotImplementedError, match="has no gradient"):
        caches[0].sum().backward()


@pytest.mark.parametrize("kind", ["was made in inference mode", "is a leaf that requires a gradient"])
def test_a_write_that_autograd_cannot_record_is_refused(kind):
    k = torch.randn(3, 2, 8, requires_grad=True)
    with torch.inference_mode("inference" in kind):
        pool = torch.zeros(2, 1, 4, 2, 8, requires_grad="leaf" in kind)
    with pytest.raises(ValueError, match=f"key_cache {kind}"):
        foveal.reshape_and_cache_flash(k, k, *pool, SLOTS)
    assert not pool.any()
    with torch.no_grad():
        foveal.reshape_and_cache_flash(k, k, *pool, SLOTS)
    assert pool.any()


@pytest.mark.parametrize("attend", [paged, dense])
def test_so_does_one_that_asks_for_the_keys_alone(attend):
    k = torch.randn(3, 2, 8, requires_grad=True)
    with pytest.raises(NotImplementedError, match="has no gradient"):
        torch.autograd.grad(attend(torch.randn(1, 4, 8), write_flash(k, k)).sum() + k.sum(), k)


def test_a_write_without_gradients_leaves_the_cache_a_constant():
    q, k = torch.randn(1, 4, 8, requires_grad=True), torch.randn(3, 2, 8, requires_grad=True)
    with torch.no_grad():
        caches = write_flash(k, k)
    dense(q, caches).sum().backward()
    assert q.grad.any()


def test_a_written_cache_keeps_no_graph_alive():
    gc.collect()
    before, activation = len(WRITTEN_WITH_GRADIENT), torch.randn(3, 2, 8, requires_grad=True) * 2
    caches, reference = write_flash(activation.sin(), activation.cos()), weakref.ref(activation.untyped_storage())
    del activation
    assert reference() is None
    del caches
    assert len(WRITTEN_WITH_GRADIENT) == before


def test_a_compiled_write_raises_at_once():
    k = torch.randn(3, 2, 8, requires_grad=True)
    torch.compiler.reset()
    with pytest.raises(Exception, match="reshape_and_cache_flash has no gradient"):
        torch.compile(write_flash, backend="aot_eager", fullgraph=True)(k, k)
