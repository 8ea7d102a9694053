"""Running precision="8bit", and judging its results."""

import os
from pathlib import Path

import torch

import foveal
from foveal import _core
from harness import reference
from harness.accuracy import run

_CPU_INFO = Path("/proc/cpuinfo")
_CPU_FLAGS = _CPU_INFO.read_text().split() if _CPU_INFO.exists() else []


def in_e4m3():
    """Whether the Hopper family is forced. Its weights and values have only 4 significant bits."""
    return os.environ.get("FOVEAL_CUDA_FAMILY") == "hopper"


def force_a_family(backend, monkeypatch):
    """A GPU takes 8 bits for calls as small as a test's only if a family is forced."""
    if backend.name == "cuda":
        has_hopper = torch.cuda.get_device_capability() == (9, 0) and not os.environ.get("FOVEAL_CUDA_EMULATE")
        monkeypatch.setenv("FOVEAL_CUDA_FAMILY", "hopper" if has_hopper else "general")
    return backend


def usual_dtype(backend):
    return torch.bfloat16 if backend.is_gpu else torch.float32


def has_8_bits(backend, dtype=None):
    if backend.is_gpu:
        return dtype != torch.float32
    needs = {"cpu-avx2": "avx_vnni"} | dict.fromkeys(["cpu-avx512", "cpu-avx512_bf16", "cpu-amx"], "avx512_vnni")
    needs["cpu-neon"] = "asimddp"
    # AMX is so fast in bfloat16 that calls as small as a test's do not gain.
    return needs.get(backend.name) in _CPU_FLAGS and not (backend.name == "cpu-amx" and dtype == torch.bfloat16)


def assert_took_8_bits(backend, dtype, on_gpu=True):
    expected = has_8_bits(backend, dtype) and (on_gpu or not backend.is_gpu)
    assert ("8bit" in _core.last_kernel()) == expected or not _CPU_FLAGS


def attend(backend, *arguments, operation=foveal.attention, **options):
    result = run(backend, operation, *arguments, precision="8bit", **options)
    on_gpu = not {"softcap", "alibi_slopes", "mask", "score_mod"} & set(options) and arguments[0].shape[-1] <= 256
    assert_took_8_bits(backend, arguments[0].dtype, on_gpu)
    return result


def assert_near(result, expected, lse_error=0.1):
    """The manual's bounds on the whole, and looser ones on each row."""
    (out, lse), (right, right_lse) = result, expected
    size = right.abs().max()
    out, right = out.double() / size, right / size
    assert (out - right).abs().sum() <= (0.046 if in_e4m3() else 0.04) * right.abs().sum()
    assert torch.cosine_similarity(out.flatten(), right.flatten(), 0) >= (0.9989 if in_e4m3() else 0.999)
    assert ((out - right).norm(dim=-1) <= 0.2 * right.norm(dim=-1)).all()
    torch.testing.assert_close(lse.double(), right_lse, rtol=0, atol=lse_error)


def check(backend, q, k, v, **options):
    assert_near(attend(backend, q, k, v, **options), reference.attention(q, k, v, **options))
