"""What users stored with a release still opens: exported programs, and the bytes of the paged caches."""

from pathlib import Path

import pytest
import torch

import foveal.torch_ops  # noqa: F401
from stored import every_operator, with_chosen_keys, with_functions

FOLDER = Path(every_operator.__file__).parent


@pytest.mark.parametrize(
    ("version", "source"),
    [("format-1", every_operator), ("functions-1", with_functions), ("chosen-1", with_chosen_keys)],
)
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_an_exported_program_gives_the_results_of_its_release(version, source):
    expected = torch.load(FOLDER / f"{version}.results.pt")
    for model in torch.export.load(FOLDER / f"{version}.pt2").module(), source.Model():
        torch.testing.assert_close(source.run(model), expected, rtol=1e-5, atol=1e-5)
