"""Fixtures and options. docs/internals/development.md describes the suite."""

import gc
import os
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, is_hypothesis_test, settings

import foveal

pytest.register_assert_rewrite("harness")

from harness import reuse  # noqa: E402
from harness.backends import BACKENDS, CPU_BACKENDS, GPU_BACKENDS, METAL_BACKENDS  # noqa: E402
from harness.relay import relayed  # noqa: E402
from harness.selection import affordable, by_case, case_of  # noqa: E402

_NOT_OPERATIONS = {"cache_row_bytes", "compute", "get_num_threads", "rope_tables", "set_num_threads", "synchronize"}

# The fixtures only set the environment, so examples can share them.
settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=2000, derandomize=False)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every test on every back end")


def pytest_configure(config):
    config.addinivalue_line("markers", "not_simulated: runs on the Metal simulator only with --exhaustive")
    config.addinivalue_line("markers", "dtypes_differ: the dtype is what is tested, so more of them run by default")
    config.addinivalue_line("markers", "exhaustive: other cases take the same paths, so it runs only with --exhaustive")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))
    # Otherwise Inductor first tries each vector extension, in a new process. Its own code's speed does not matter here.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    gc.set_threshold(50_000)  # torch's tracers allocate much, and leave few cycles.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and tests are millions of objects that last to the end. The garbage collector need not visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise extensions report their types as leaked.


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        chosen = affordable(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]
    items[:] = by_case(items)


def pytest_runtest_setup(item):
    # Hypothesis draws other examples for each back end.
    reuse.begin(None if is_hypothesis_test(item.function) else case_of(item))


def pytest_terminal_summary(terminalreporter):
    """A line for each reason to skip. pytest's own -rs gives one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:6} skipped: {reason.removeprefix('Skipped: ')}")


def _parameters(backends):
    def marks(backend):
        skip = [pytest.mark.skip(reason=backend.missing)] if backend.missing else []
        return [pytest.mark.gpu, *skip] if backend.is_gpu else skip

    return [pytest.param(backend, id=backend.name, marks=marks(backend)) for backend in backends]


def _use(backend, monkeypatch):
    for name in "FOVEAL_BACKEND", "FOVEAL_CPU_ISA", "FOVEAL_CUDA_FAMILY":
        monkeypatch.delenv(name, raising=False)
    for name, value in backend.environment.items():
        monkeypatch.setenv(name, value)
    if backend.relay:
        for name in set(foveal.__all__) - _NOT_OPERATIONS:
            monkeypatch.setattr(foveal, name, relayed(getattr(foveal, name), backend.relay))
    yield backend
    foveal.synchronize()  # A fault on the device fails the test that caused it.


@pytest.fixture(params=_parameters(BACKENDS))
def backend(request, monkeypatch):
    """Each back end in turn."""
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=_parameters(CPU_BACKENDS))
def cpu(request, monkeypatch):
    """Each instruction set in turn."""
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=_parameters(GPU_BACKENDS))
def gpu(request, monkeypatch):
    """Each CUDA back end in turn."""
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=_parameters(METAL_BACKENDS))
def metal(request, monkeypatch):
    """Each Metal back end in turn."""
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=_parameters(GPU_BACKENDS + METAL_BACKENDS))
def accelerator(request, monkeypatch):
    """Each CUDA and Metal back end in turn."""
    yield from _use(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _threads():
    """The kernels always share their work between threads, even where the reference has but one."""
    foveal.set_num_threads(2 if torch.get_num_threads() == 1 else 0)
