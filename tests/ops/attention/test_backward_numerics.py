"""Gradients of scores that are huge, peaked or uneven, of long rows and columns, and of any magnitude."""

from math import inf

import pytest
import torch

from harness.gradients import check_gradients, random_upstream
from harness.options import make_options
from harness.parameters import dtypes, with_dtypes
from harness.profiles import PROFILES, inputs_with_scores

pytestmark = pytest.mark.dtypes_differ

WIDE_RANGE = (torch.bfloat16, torch.float32)
SIZES = {"batch": 1, "seq_q": 70, "seq_k": 270, "heads": 2, "kv_heads": 1}


def check_finite(backend, *inputs, **options):
    gradients = check_gradients(backend, *inputs, lse=True, **options)
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    return gradients


@pytest.mark.parametrize("seq_q", [70, 1])
@pytest.mark.parametrize(
    ("dtype", "mask_dtype"),
    [(torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.float32, torch.float32)],
    ids=str,
)
def test_a_row_of_the_lowest_value_has_the_gradients_of_a_mean(backend, dtype, mask_dtype, seq_q):
    """Its log-sum-exp is that value too, from which each weight would come out as 1."""
    q, k, v = backend.qkv(dtype, **SIZES | {"batch": 3, "seq_q": seq_q, "seq_k": 270 if seq_q > 1 else 1500})
    mask = torch.full((3, 1, 1, k.shape[1]), torch.finfo(mask_dtype).min, dtype=mask_dtype, device=backend.device)
    mask[1, ..., :100] = 0
    mask[2, ..., -100:] = 0
    upstream = random_upstream(backend, q, v)
    gradients = check_finite(backend, q, k, v, mask=mask, upstream=upstream)
    share = (upstream[0][0].double().sum((0, 1)) / k.shape[1]).expand_as(v[0])
    tolerance = 2 * torch.finfo(dtype).eps + 3e-6
    torch.testing.assert_close(gradients["v"][0].double(), share, rtol=0, atol=tolerance * share.abs().max().item())


@dtypes(gpu=WIDE_RANGE)
def test_masks_of_extreme_values(backend, dtype):
    inputs, limits = backend.qkv(dtype, **SIZES), torch.finfo(torch.float32)
    check_finite(backend, *inputs, mask=torch.full((270,), limits.min, device=backend.device), causal=True)
    check_finite(backend, *inputs, mask=(backend.rand(70, 270) < 0.02).float() * limits.max)


@pytest.mark.parametrize("sign", [1, -1], ids=["positive", "negative"])
@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.float16, 2.0**10), (torch.bfloat16, 2.0**50), (torch.float32, 2.0**50)], ids=str
)
def test_huge_equal_scores(backend, dtype, value, sign):
    q, k, v = backend.qkv(dtype, **SIZES)
    check_finite(backend, q.fill_(value), k.fill_(sign * value), v)


@with_dtypes("low, high", [(-9e30, -2e30), (-3.3e38, -2.5e38), (-3.3e38, 3.3e38)], gpu=WIDE_RANGE)
def test_scores_at_the_ends_of_float32(backend, low, high, dtype):
    """The gradients of q and k are then the scale times a rounding error, which need not fit."""
    q, k, v = backend.qkv(dtype, **SIZES)
    q.zero_()[..., 0] = 2.0**10
    k[..., 0] = (low + (high - low) * backend.rand(270, 1).double()) / 2.0**115
    check_finite(backend, q, k, v, causal=True, scale=2.0**105, frozen=["q", "k"])


@with_dtypes("size", [1e4, 1e8, 1e16], gpu=WIDE_RANGE)
def test_huge_scores_are_recomputed_exactly(backend, size, dtype):
    """One rounding of such a score, were it not the forward's own, would multiply its weight many times over."""
    q, k, v = backend.qkv(dtype, **SIZES)
    check_finite(backend, q, k, v, scale=size, frozen=["q", "k"] if dtype == torch.float16 else [])


@dtypes(torch.bfloat16, torch.float16)
def test_neighbouring_queries_with_scores_of_every_size(backend, dtype):
    """A kernel may treat small and huge row maxima apart. Here a block has both, and some near the change."""
    q, k, v = backend.qkv(dtype, **SIZES)
    k[..., 0] = 16
    q[..., 0] = backend.tensor([0, 3, -40, 1300, -1400, 1450, 9000] * 10)[:, None]
    check_finite(backend, q, k, v, causal=True)


@with_dtypes("profile", PROFILES)
def test_the_maximum_moves_along_the_row(backend, profile, dtype):
    check_finite(backend, *inputs_with_scores(backend, dtype, 40, PROFILES[profile](torch.arange(520))), causal=True)


@with_dtypes("dim, sharpness", [(64, 4), (64, 40), (128, 10)])
def test_sharply_peaked_scores(backend, dim, sharpness, dtype):
    q, k, v = backend.qkv(dtype, dim=dim, **SIZES)
    check_finite(backend, sharpness * q, k, v)


@pytest.mark.parametrize("names", ["causal", "softcap+additive_mask"])
@with_dtypes("scale", [0.0, -0.125, 1e-30], gpu=WIDE_RANGE)
def test_zero_negative_and_tiny_scales(backend, scale, names, dtype):
    q, k, v = backend.qkv(dtype, **SIZES)
    check_finite(backend, q, k, v, scale=scale, **make_options(backend, names, q, k))


@with_dtypes("softcap", [1e-3, 30.0, 1e4, 1e30], gpu=WIDE_RANGE)
def test_softcap_of_any_size(backend, softcap, dtype):
    q, k, v = backend.qkv(dtype, **SIZES)
    check_finite(backend, 3 * q, k, v, softcap=softcap)


@dtypes(gpu=WIDE_RANGE)
def test_sinks_and_slopes_of_any_size(backend, dtype):
    inputs = backend.qkv(dtype, **SIZES | {"seq_q": 100, "seq_k": 70, "heads": 4})
    check_finite(backend, *inputs, causal=True, sinks=backend.tensor([-inf, -1e30, 300.0, 1e30]))
    check_finite(backend, *inputs, alibi_slopes=backend.tensor([50.0, -50.0, 1e30, 0.0]))


@pytest.mark.parametrize(
    ("dtype", "size", "precision"),
    [
        (torch.float32, 1e-8, "half"),
        (torch.float32, 1e8, "half"),
        (torch.float32, 1e-25, "full"),
        (torch.bfloat16, 1e-25, "full"),
        (torch.bfloat16, 1e25, "full"),
        (torch.float16, 1e3, "full"),
    ],
    ids=str,
)
def test_tiny_and_huge_upstream_gradients(backend, dtype, size, precision):
    q, k, v = backend.qkv(dtype, **SIZES)
    upstream = [size * x for x in random_upstream(backend, q, v, lse=True)]
    check_finite(backend, q, k, v, upstream=upstream, precision=precision)


@dtypes(torch.bfloat16, torch.float16)
def test_a_group_of_heads_is_summed_in_float32(backend, dtype):
    """With one key, each head adds its upstream gradient to grad_v. In 16 bits the small ones would be lost."""
    q, k, v = backend.qkv(dtype, batch=1, seq_q=1, seq_k=1, heads=65, kv_heads=1)
    small = torch.finfo(dtype).eps / 4
    grad_out = torch.full_like(q, small)
    grad_out[:, :, 0] = 1
    assert (check_gradients(backend, q, k, v, upstream=(grad_out, None))["v"] == 1 + 64 * small).all()


@pytest.mark.large
@with_dtypes("seq_q, seq_k", [(9, 150_000), (150_000, 9)], gpu=WIDE_RANGE)
def test_very_long_rows_and_columns(backend, seq_q, seq_k, dtype):
    """Terms with a mean show a sum that stalls or drifts, which zero-mean terms would hide."""
    q, k, v = backend.qkv(dtype, batch=1, seq_q=seq_q, seq_k=seq_k, heads=1, kv_heads=1, dim=16)
    grad_out, grad_lse = random_upstream(backend, q, v, lse=True)
    upstream = (grad_out + 1) / 8, (grad_lse + 1) / 8
    check_finite(backend, q + 0.5, k + 0.5, v, upstream=upstream, sinks=backend.randn(1))
