import pytest

from harness.vllm import processes


@pytest.fixture(scope="session")
def _vllm_environment(tmp_path_factory):
    return processes.environment(tmp_path_factory.mktemp("vllm"))


@pytest.fixture(autouse=True)
def _for_vllm(_vllm_environment, monkeypatch):
    for name, value in _vllm_environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(_vllm_environment["VLLM_CACHE_ROOT"])  # A forked process takes this one's path.
