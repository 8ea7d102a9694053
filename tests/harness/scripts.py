"""Running Python in a new process, for what depends on the state of the whole process."""

import os
import subprocess
import sys
import textwrap

from harness import ROOT
from harness.ranks import LOOPBACK


def _run(arguments, environment):
    __tracebackhide__ = True
    command = [sys.executable, *arguments]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))  # for the harness
    environment = os.environ | {"PYTHONPATH": path} | environment
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def run_script(source, **environment):
    """Returns the finished process, with its output as text, or fails with that output."""
    __tracebackhide__ = True
    return _run(["-c", textwrap.dedent(source)], environment)


def torchrun(script, ranks):
    """Returns what the ranks printed. They meet on this machine's loopback interface."""
    __tracebackhide__ = True
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    return _run([*launch, script], LOOPBACK).stdout
