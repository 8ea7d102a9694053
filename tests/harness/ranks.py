"""Running test cases on several ranks of torch.distributed, which meet on this machine's loopback interface."""

import datetime
import gc
import multiprocessing
import os
import sys
import warnings

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def _run_rank(rank, ranks, store, function):
    os.environ.update(LOOPBACK)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.freeze()  # Visiting the modules' objects would copy every page that they are on.
    gc.set_threshold(50_000)
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", store.as_uri(), timeout, world_size=ranks, rank=rank)
    function()
    dist.destroy_process_group()


def on_ranks(function, ranks, folder):
    """Calls the function in so many processes, and raises the first error of any.

    They are forked from a process that has imported torch, which would otherwise take most of their time.
    """
    multiprocessing.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "torch.distributed.tensor"])
    torch.multiprocessing.start_processes(
        _run_rank, (ranks, folder / "store", function), ranks, start_method="forkserver"
    )
