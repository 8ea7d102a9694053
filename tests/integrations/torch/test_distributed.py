"""Ring attention and DTensors over gloo. The cases are in ring_cases.py and dtensor_cases.py."""

import dtensor_cases
import pytest
import ring_cases
import torch

import foveal
from harness.ranks import on_ranks


@pytest.mark.parametrize("ranks", [2, 4])
def test_ring_attention(ranks, tmp_path):
    on_ranks(ring_cases.run_cases, ranks, tmp_path)


def test_dtensors(tmp_path):
    on_ranks(dtensor_cases.run_cases, 4, tmp_path)


def test_errors_that_need_no_other_rank():
    x = torch.ones(1, 2, 1, 8)
    with pytest.raises(RuntimeError, match="init_process_group"):
        foveal.distributed.attention(x, x, x)
    with pytest.raises(ValueError, match="group must be a process group"):
        foveal.distributed.attention(x, x, x, group=torch.distributed.GroupMember.NON_GROUP_MEMBER)
    with pytest.raises(TypeError, match="mask"):
        foveal.distributed.attention(x, x, x, mask=x)
