"""Checks an installed foveal, in an environment with NumPy alone, or with torch too if the argument is "torch"."""

import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path

import numpy as np

import foveal

with_torch = sys.argv[1:] == ["torch"]
assert (importlib.util.find_spec("torch") is not None) == with_torch
assert Path(foveal.__file__).is_relative_to(sys.prefix)
assert foveal.__version__ == importlib.metadata.version("foveal")

files = importlib.metadata.files("foveal")
assert {file.parts[0] for file in files} == {"foveal", f"foveal-{foveal.__version__}.dist-info"}
assert {"py.typed", "_core.pyi", "LICENSE"} <= {file.name for file in files}
assert sum(file.suffix == ".so" for file in files) == 1

q, k, v = np.random.default_rng(0).standard_normal((3, 2, 200, 4, 64), np.float32)
k.flags.writeable = False
weights = np.tril(np.exp(np.einsum("bihd,bjhd->bhij", q, k, dtype=np.float64) / 8))
expected = np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), v)
np.testing.assert_allclose(foveal.attention(q, k, v, causal=True), expected, atol=1e-5)
np.testing.assert_allclose(
    foveal.attention(*(x.astype(np.float16) for x in (q, k, v)), causal=True), expected, atol=1e-2
)

readme = (Path(__file__).parents[2] / "README.md").read_text()
switch, on_arrays = re.findall(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
for example in [on_arrays, switch] if with_torch else [on_arrays]:
    names = {}
    exec(example, names)
    assert 0 < abs(names["out"]).max() < 10
assert not with_torch or names["report"].served == 1

others = " and ".join(f"{name} {importlib.metadata.version(name)}" for name in ["numpy", *sys.argv[1:]])
print(f"foveal {foveal.__version__} works on Python {sys.version.split()[0]} with {others}")
