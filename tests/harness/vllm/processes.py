"""Gives each engine a process of its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from bench import vllm_jobs
from harness import ROOT
from harness.vllm import call

ON_GPU = torch.cuda.is_available()

needs_vllm = pytest.mark.skipif(not vllm_jobs.installed(), reason="vLLM is not installed; see `make test-vllm`")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="torch sees no CUDA device")

_WITHOUT_GPU = {
    "TRITON_INTERPRET": "1",  # The model runner's small kernels run in NumPy.
    "CUDA_VISIBLE_DEVICES": "",  # When it is empty, vLLM keeps Triton although it finds no driver.
}


def environment(folder):
    """What vLLM's processes need. foveal is built in place, so `folder` gets the entry points that pip would write."""
    import tomllib  # Python 3.10 lacks it, but has no vLLM either.

    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    if not ON_GPU:
        points["vllm.platform_plugins"] = {"tests": "vllm_without_gpu:platform"}
        (folder / "vllm_without_gpu.py").write_text("def platform(): return 'harness.vllm.cpu.WithoutKernels'")
    info = folder / "foveal-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: foveal\nVersion: 0\n")
    groups = (f"[{group}]\n" + "".join(f"{x} = {y}\n" for x, y in named.items()) for group, named in points.items())
    (info / "entry_points.txt").write_text("".join(groups))
    path = os.pathsep.join(filter(None, [str(folder), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": path, "VLLM_CACHE_ROOT": str(folder), "OMP_NUM_THREADS": "1"}
    return vllm_jobs.ENVIRONMENT | ({} if ON_GPU else _WITHOUT_GPU) | own


def process():
    """One process, forked with vLLM imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["harness.vllm.engine"])
    return ProcessPoolExecutor(1, context)


def start(name, *arguments, **keywords):
    """The future of `call`, in a new process."""
    pool = process()
    future = pool.submit(call, name, *arguments, **keywords)
    pool.shutdown(wait=False)
    return future


def run(name, *arguments, **keywords):
    return start(name, *arguments, **keywords).result()
