"""Includes and imports run one way. docs/internals/architecture.md has the layers."""

import ast
import graphlib
import re

import pytest

from harness import ROOT

_BELOW_BACK_ENDS = {"base", "variant", "problem", "runtime"}
# What each folder of src may include, besides itself and the public headers.
INCLUDES = {
    "base": set(),
    "variant": {"base"},
    "problem": {"base", "variant"},
    "runtime": {"base"},
    "backends/cpu": {"base", "variant", "problem"},
    "backends/gpu_common": _BELOW_BACK_ENDS,
    "backends/cuda": _BELOW_BACK_ENDS | {"backends/gpu_common"},
    "backends/metal": _BELOW_BACK_ENDS | {"backends/gpu_common"},
    "metal_sim": {"base", "runtime"},
}
INCLUDES["ops"] = set(INCLUDES)
# Each package or module of foveal imports only from those before it. Those in one group keep apart.
IMPORTS = [
    {"_core"},
    {"_arrays"},
    {"_operations", "compute"},
    {"_torch"},
    {"_api"},
    {"_dropins"},
    {"_patch", "_vllm", "distributed", "flash_attn", "torch_ops", "transformers"},
    {"__init__"},
    {"check"},
]


def layer_of(path):
    return next((layer for layer in INCLUDES if path.startswith(f"{layer}/")), None)


def test_includes_run_one_way():
    wrong = []
    for path in (ROOT / "src").rglob("*.*"):
        name = path.relative_to(ROOT / "src").as_posix()
        own = layer_of(name)
        assert own is not None, f"{name} is in no layer"
        for included in re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE):
            if ".." in included or layer_of(included) not in (None, own, *INCLUDES[own]):
                wrong.append(f"{name} includes {included}")
    assert not wrong


def test_a_cuda_family_is_known_only_to_its_own_folder():
    cuda = ROOT / "src/backends/cuda"
    families = {path.parent.name for path in cuda.glob("*/family.cpp")}
    assert families
    for path in cuda.rglob("*.*"):
        own = path.relative_to(cuda).parts[0]
        included = set(re.findall(r'^#include "backends/cuda/(\w+)/', path.read_text(), re.MULTILINE))
        assert included & families <= {own}, path
        assert own != "driver" or included <= {own}, path


def _imports():
    """The modules of foveal that each one imports, at its top or inside a function."""
    paths = {}
    for path in (ROOT / "python").rglob("*.py*"):
        if path.suffix in (".py", ".pyi"):
            paths[".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(".__init__")] = path
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())) if path.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names} & paths.keys()
            elif isinstance(node, ast.ImportFrom) and node.module in paths:
                modules = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[name] |= {module if module in paths else node.module for module in modules}
    return graph


def test_imports_run_one_way():
    def package(module):
        return [*module.split("."), "__init__"][1]

    height = {name: number for number, group in enumerate(IMPORTS) for name in group}
    wrong = [
        f"{module} imports {other}"
        for module, others in _imports().items()
        for other in others
        if package(other) != package(module) and height[package(other)] >= height[package(module)]
    ]
    assert not wrong


def test_no_imports_go_round_in_a_circle():
    try:
        assert list(graphlib.TopologicalSorter(_imports()).static_order())
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))
