"""`vllm serve`, as a user starts it: the server, the engine and each rank in a process of its own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import torch

from harness.vllm import models
from harness.vllm.processes import ON_GPU, needs_vllm

pytestmark = needs_vllm

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serving(log, *arguments):
    """The address of a server on loopback, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments, "--host=127.0.0.1"]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    with log.open("w") as file:
        server = subprocess.Popen(
            [*command, f"--port={port}"], env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_server_with_two_ranks(tmp_path):
    """Each rank has half of the heads, and their sinks. With a single GPU there is one rank."""
    model, prompt = models.save("granite_swa", tmp_path), list(range(10, 90))
    models.tokenizer().save_pretrained(tmp_path)
    options = {
        "attention-backend": "FOVEAL",
        "tensor-parallel-size": min(2, torch.cuda.device_count()) if ON_GPU else 2,
        "dtype": "float32",
        "max-model-len": 128,
        "max-num-seqs": 2,
        "kv-cache-memory-bytes": 8 << 20,
        "gpu-memory-utilization": 0.01,
        "compilation-config": json.dumps({"mode": 0, "custom_ops": ["none"]}),
        "kernel-config": json.dumps({"enable_jit_warmup": False}),
    }
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    with serving(tmp_path / "log", str(tmp_path), *(f"--{name}={value}" for name, value in options.items())) as address:
        headers = {"Content-Type": "application/json"}
        with _DIRECT.open(urllib.request.Request(f"{address}/v1/completions", json.dumps(body).encode(), headers)) as x:
            (choice,) = json.load(x)["choices"]
    best, tokens = models.log_probabilities(model, prompt, choice["token_ids"]).max(-1)
    assert choice["token_ids"] == tokens.tolist()
    torch.testing.assert_close(torch.tensor(choice["logprobs"]["token_logprobs"]), best, atol=1e-4, rtol=0)
    assert "attention runs on foveal" in (tmp_path / "log").read_text()
