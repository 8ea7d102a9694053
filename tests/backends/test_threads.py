"""Python threads, kernel threads and forks."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import foveal
from harness.accuracy import assert_identical, check_attention
from harness.backends import SIMULATOR, on_gpu
from harness.gradients import check_gradients
from harness.parameters import dtypes
from harness.scripts import run_script


@pytest.fixture(autouse=True)
def _threads():
    """In place of the suite's own fixture: here foveal follows torch's count, as it does by default."""
    count = torch.get_num_threads()
    torch.set_num_threads(max(2, count))
    foveal.set_num_threads(0)
    yield
    foveal.set_num_threads(0)
    torch.set_num_threads(count)


@pytest.mark.parametrize("length", [64, 130])
def test_calls_from_several_threads(backend, length):
    problems = [
        backend.qkv(dtype, batch=1, seq_q=length, seq_k=length) for dtype in [torch.bfloat16, torch.float32] * 2
    ]
    calls = range(10 if backend is SIMULATOR else 100)  # Its calls are long enough to overlap anyway.
    # The threads make the first calls, so that on a GPU they also race to load the kernels.
    with ThreadPoolExecutor(len(problems)) as pool:
        results = list(pool.map(lambda inputs: torch.stack([foveal.attention(*inputs) for _ in calls]), problems))
    for inputs, outs in zip(problems, results, strict=True):
        assert_identical(outs, foveal.attention(*inputs).expand_as(outs))


def test_a_call_releases_the_gil():
    """Another thread can only see `out` half written if it runs during the call."""
    foveal.set_num_threads(1)
    x = np.ones((1, 1024, 8, 64), np.float32)

    def seen_half_written(pool):
        out = np.zeros_like(x)
        call = pool.submit(foveal.attention, x, x, x, out=out)
        while not call.done():
            first, last, first_again = (out[0, 0, head, 0] for head in (0, -1, 0))
            if first > last or last > first_again:
                return True
        return False

    with ThreadPoolExecutor(1) as pool:
        assert any(seen_half_written(pool) for _ in range(20))


@pytest.mark.parametrize("count", [1, 2, 3, 16])
@dtypes(torch.float32, torch.bfloat16)
def test_any_thread_count_is_right(cpu, count, dtype):
    foveal.set_num_threads(count)
    assert foveal.get_num_threads() == count
    for seq_q, seq_k in (500, 500), (1, 6000):
        check_attention(cpu, *cpu.qkv(dtype, batch=1, seq_q=seq_q, seq_k=seq_k, heads=1, kv_heads=1), causal=True)


@pytest.mark.parametrize("count", [1, 3, 16])
@pytest.mark.parametrize("mask_shape", [None, (500,), (300, 1)], ids=str)
def test_any_thread_count_gives_the_right_gradients(cpu, count, mask_shape):
    """With one group of heads, threads must share the sums."""
    foveal.set_num_threads(count)
    inputs = cpu.qkv(torch.float32, batch=1, seq_q=300, seq_k=500, heads=2, kv_heads=1, dim=16)
    mask = mask_shape and cpu.randn(*mask_shape)
    check_gradients(cpu, *inputs, causal=True, mask=mask, sinks=cpu.randn(2) + 4, lse=True)


def test_backward_passes_from_several_threads(backend):
    def gradients(inputs):
        out = foveal.attention(*inputs, deterministic=True)
        return [torch.autograd.grad(out, inputs, inputs[0], retain_graph=True) for _ in range(5)]

    problems = [[x.requires_grad_() for x in backend.qkv(torch.bfloat16, batch=1, seq_q=70)] for _ in range(3)]
    with ThreadPoolExecutor(len(problems)) as pool:
        assert_identical(list(pool.map(gradients, problems)), [gradients(inputs) for inputs in problems])


def test_the_thread_count_follows_torch_until_it_is_set():
    for count in 1, 3:
        torch.set_num_threads(count)
        assert foveal.get_num_threads() == count
    foveal.set_num_threads(2)
    assert (foveal.get_num_threads(), torch.get_num_threads()) == (2, 3)
    foveal.set_num_threads(0)
    assert foveal.get_num_threads() == 3


def test_a_new_thread_follows_torch_too():
    torch.set_num_threads(5)
    x = torch.ones(1, 1, 1, 1)

    def count_after_a_call():
        foveal.attention(x, x, x)
        return foveal._core.get_num_threads()

    for count in foveal.get_num_threads, count_after_a_call:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(count).result() == 5


def test_the_thread_count_follows_openmp_without_torch():
    assert run_script("import foveal; print(foveal.get_num_threads())", OMP_NUM_THREADS="3").stdout == "3\n"


@pytest.mark.parametrize("count", [-1, 4097, 2**40, 2.0, None])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(ValueError, match=f"^set_num_threads: count must be .*, but is {count}"):
        foveal.set_num_threads(count)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.parametrize(
    "parent",
    ["import foveal; foveal.set_num_threads(4)", "import torch; torch.set_num_threads(4); torch.ones(10**6).exp()"],
    ids=["alone", "after_torch"],
)
def test_a_forked_child_gets_the_same_result(parent):
    process = run_script(f"""
        {parent}
        import os, signal, foveal, numpy as np
        q, k, v = np.random.default_rng(0).standard_normal((3, 1, 512, 8, 64), np.float32)
        expected = foveal.attention(q, k, v)
        if os.fork() == 0:
            signal.alarm(120)  # A child that hangs must not outlive the test.
            os._exit(0 if np.array_equal(foveal.attention(q, k, v), expected) else 1)
        print(os.wait()[1], np.array_equal(foveal.attention(q, k, v), expected))
    """)
    assert process.stdout == "0 True\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])
def test_forked_data_loader_workers_compute_on_the_cpu(device):
    """They inherit a parent that has used its threads, and perhaps its GPU."""
    foveal.set_num_threads(4)
    tables = foveal.rope_tables(300, 64)

    def transform(x):
        return foveal.attention(foveal.rope(x, *tables), x, x, causal=True)

    items = torch.randn(4, 1, 300, 4, 64)
    foveal.attention(*items[:3].to(device))
    expected = [transform(x) for x in items]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = torch.utils.data.DataLoader(items, batch_size=None, collate_fn=transform, **options)
    torch.testing.assert_close(list(loader), expected)
