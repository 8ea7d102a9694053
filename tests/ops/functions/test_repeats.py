"""A function that is not traced again must still follow every change in what it can reach."""

import math
import types
from unittest import mock

import pytest
import torch

import foveal
from foveal._api import functions
from harness import reference

# Each is a score function, and a statement that changes what it gives. They share the variables of `namespace`.
CHANGES = [
    ("s + number * k", "number = 0.5"),
    ("s + count * k // 2", "count = 3"),
    ("s + count * k // 2", "count = 1.5"),
    ("s + (k / zero > 0)", "zero = -0.0"),
    ("s + k if flag else s", "flag = False"),
    ("s + pair[1] * k", "pair = 1, -1"),
    ("s + items[0] * k", "items[0] = -1"),
    ("s + settings.gain * k", "settings.gain = -1"),
    ("s + settings.max * k", "settings.max = -1"),
    ("s + helper(k)", "number = 0.5"),
    ("s + helper(k)", "helper = lambda x: -x"),
    ("s + helper(k)", "helper.__defaults__ = (-3,)"),
    ("s + helper(k)", "helper.__kwdefaults__['sign'] = -1"),
    ("s + closure(k)", "closure.__closure__[0].cell_contents = -2"),
    ("s + operation(k)", "operation = torch.cos"),
    ("s + abs(k - 5)", "abs = torch.sin"),
    ("s + table[k]", "table.neg_()"),
    ("s + table[k]", "table = torch.randn(12)"),
    ("s + table[k]", "table = torch.arange(12, dtype=torch.int16)"),
    ("s + table[k]", "table.data = torch.randn(12)"),
    ("s + table[k]", "table.as_strided_((12,), (0,))"),
    ("s * table[-1 - k % 5]", "table.resize_(6)"),
    ("s + table[k] - other[k]", "other = torch.randn(12)"),
    ("s + table.exp()[k]", "table.neg_()"),
    ("s + table[0] * k", "table.neg_()"),
    ("s + table[0].item() * k", "table.neg_()"),
    ("s + k * (1 if table[0] > 0 else -1)", "table.neg_()"),
    ("s + table[k] * len(table)", "table = torch.randn(13)"),
    ("s + table[k] * table.shape[0]", "table = torch.randn(13)"),
    ("torch.mul(s, scalar)", "scalar.neg_()"),
    ("s + k * math.tanh(scalar)", "scalar.neg_()"),
    ("s + wide[k]", "wide.neg_()"),
    ("s + k * torch.get_num_threads()", "torch = types.SimpleNamespace(get_num_threads=lambda: -1)"),
]


def namespace():
    names = {"torch": torch, "math": math, "types": types, "operation": torch.sin}
    names |= {"number": 0.1, "count": 1, "zero": 0.0, "flag": True, "pair": (1, 1), "items": [1]}
    names |= {"table": torch.linspace(1, -1, 12), "scalar": torch.tensor(2.0), "wide": torch.randn(12).double()}
    names |= {"other": names["table"], "settings": types.SimpleNamespace(gain=1, max=1)}
    exec("helper = lambda x, gain=2, *, sign=1: x * gain * sign * number", names)
    exec("closure = (lambda gain: lambda x: x * gain)(1)", names)
    return names


def qkv():
    return torch.randn(1, 9, 2, 8), torch.randn(1, 12, 2, 8), torch.randn(1, 12, 2, 8)


@pytest.mark.parametrize(("score", "change"), CHANGES)
def test_a_change_after_many_calls_is_not_missed(score, change):
    names, inputs = namespace(), qkv()
    score_mod = eval(f"lambda s, b, h, q, k: {score}", names)
    for _ in range(4):
        before = foveal.attention(*inputs, score_mod=score_mod)
    exec(change, names)
    expected = reference.attention(*inputs, score_mod=score_mod)[0].float()
    assert not torch.allclose(before, expected, atol=1e-3)
    for _ in range(3):
        torch.testing.assert_close(foveal.attention(*inputs, score_mod=score_mod), expected, atol=1e-4, rtol=1e-4)


def test_a_plain_function_is_traced_twice_and_its_new_tensors_get_gradients():
    def biased(table):
        return lambda s, b, h, q, k: s + table[h, torch.where(q < k, k - q, 0)] / math.sqrt(5)

    inputs = qkv()
    with mock.patch.object(functions, "_record", wraps=functions._record) as record:
        for _ in range(5):
            table = torch.randn(2, 12, requires_grad=True)
            outs = (
                foveal.attention(*inputs, score_mod=biased(table)),
                reference.attention(*inputs, score_mod=biased(table))[0],
            )
            torch.testing.assert_close(*[torch.autograd.grad(out.sin().sum(), table) for out in outs])
    assert record.call_count == 2


def test_one_function_serves_other_lengths_passes_and_refused_calls_in_turn():
    def check(*inputs):
        outs = foveal.attention(*inputs, score_mod=score_mod), reference.attention(*inputs, score_mod=score_mod)[0]
        torch.testing.assert_close(outs[0], outs[1].float(), atol=1e-4, rtol=1e-4)
        return outs

    def score_mod(s, b, h, q, k):
        return s * gain + table[k + shift]

    q, k, v = qkv()
    table, gain, shift = torch.randn(12, requires_grad=True), 1.0, 0
    for _ in range(3):
        check(q, k[:, :5], v[:, :5])
        torch.testing.assert_close(*[torch.autograd.grad(out.sin().sum(), table) for out in check(q, k, v)])
        check(q, k, v)
        with pytest.raises(IndexError, match="out of range"):
            foveal.attention(q, *torch.randn(2, 1, 13, 2, 8), score_mod=score_mod)
        gain, shift = gain + 1, 2**64  # The call takes the new gain before it meets the bad integer.
        with pytest.raises(ValueError, match="must have 64 bits"):
            foveal.attention(q, k, v, score_mod=score_mod)
        shift = 0


def test_a_function_that_changes_a_variable_runs_in_every_call():
    ran = False

    def mask_mod(b, h, q, k):
        nonlocal ran
        ran = True
        return k <= q

    for _ in range(4):
        ran = False
        foveal.attention(*qkv(), mask_mod=mask_mod)
        assert ran
