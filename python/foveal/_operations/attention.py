"""Dense, packed and paged attention.

Besides the public options, a dense call may have two that the drop-ins use. With `heads_first`, q, k, v and the output
are [batch, heads, seq, dim]: transposing them would take longer than a small kernel runs. `heads_first_in_memory` says
the same of the order in which the output lies in memory.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from foveal import _core
from foveal._arrays.adapter import Adapter
from foveal._operations.operation import Call, Gradient, Operation, Results, Run, Wanted
from foveal._operations.shapes import lse_shape, or_zeros, saved_shape

_Kernel = Callable[[Adapter, Call, Results], None]
_DIFFERENTIABLE = "q", "k", "v", "mask", "sinks", "captured"


def may_drop(call: Call) -> bool:
    """A chance that is not a plain number may have no value yet."""
    chance = call.get("dropout_p", 0)
    return not isinstance(chance, (float, int)) or chance != 0


def _prepare(adapter: Adapter, call: Call) -> Call:
    """Casts for autocast, and draws dropout's seed."""
    q = call["q"]
    if (dtype := adapter.autocast_dtype(q)) is not None:
        call = call | {name: adapter.cast(call[name], dtype) for name in ("q", "k", "v")}
    if may_drop(call) and call.get("seed") is None:
        call = call | {"seed": adapter.draw_seed(q)}
    return call


def _allocate(adapter: Adapter, call: Call) -> Results:
    """(out, lse, saved)"""
    q, out, heads_first = call["q"], call.get("out"), call.get("heads_first", False)
    if out is None:
        if heads_first == call.get("heads_first_in_memory", False):
            out = adapter.empty_output(q, call["v"])
        else:
            out = adapter.empty_transposed_output(q, call["v"])
    return_lse, save = call.get("return_lse"), call.get("save")
    if not (return_lse or save):
        return out, None, None
    rows = q.shape[:-1] if heads_first else lse_shape(q.shape)
    lse = adapter.empty_float32(q, rows) if return_lse else None
    return out, lse, adapter.empty_float32(q, saved_shape(rows)) if save else None


def _allocate_gradients(adapter: Adapter, call: Call) -> Results:
    """Those of q, k, v, the mask, the sinks and the captured tensors. All after v are float32, which autograd casts."""
    return (
        *(adapter.empty_gradient(call[name]) for name in ("q", "k", "v")),
        adapter.empty_gradient(call["mask"], float32=True) if call.get("to_mask") else None,
        adapter.empty_gradient(call["sinks"], float32=True) if call.get("to_sinks") else None,
        *(adapter.empty_gradient(call["captured"][place], float32=True) for place in call.get("to_captured", ())),
    )


def _remember(call: Call, results: Results) -> Call:
    return call | {"out": results[0], "saved": results[2]}


def _differentiate(backward: Operation, run: Run, call: Call, upstream: Results, wanted: Wanted) -> Mapping[str, Any]:
    call = call | {
        "grad_out": or_zeros(upstream[0], call["out"]),
        "grad_lse": upstream[1] if call.get("return_lse") else None,
        "to_mask": "mask" in wanted,
        "to_sinks": "sinks" in wanted,
        "to_captured": wanted.get("captured", ()),
    }
    q, k, v, mask, sinks, *captured = run(backward, call, call["q"])
    by_place = dict(zip(call["to_captured"], captured, strict=True))
    return {"q": q, "k": k, "v": v, "mask": mask, "sinks": sinks, "captured": by_place}


def _pair(name: str, forward: _Kernel, backward: _Kernel) -> tuple[Operation, Operation]:
    second = Operation(f"{name}_backward", "q", backward, _allocate_gradients, backward_of=name, may_vary=True)
    gradient = Gradient(_DIFFERENTIABLE, _remember, partial(_differentiate, second), saves=True)
    return Operation(name, "q", forward, _allocate, _prepare, takes_out=True, gradient=gradient), second


ATTENTION, ATTENTION_BACKWARD = _pair("attention", _core.attention, _core.attention_backward)
VARLEN, VARLEN_BACKWARD = _pair("attention_varlen", _core.attention_varlen, _core.attention_varlen_backward)


def _allocate_paged(adapter: Adapter, call: Call) -> Results:
    """(out, lse)"""
    q, out = call["q"], call.get("out")
    if out is None:
        values = call["value_cache"].shape if isinstance(call["value_cache"], adapter.Array) else ()
        is_split = getattr(call["key_cache"], "ndim", 0) == 5  # There the values' columns come before the slots.
        columns = values[-2:-1] if is_split else values[-1:]
        if "int" in str(dtype := call["kv_cache_dtype"]) and not is_split and columns and q.shape:
            columns = (_core.flash_dim_v({"kv_cache_dtype": dtype}, int(columns[0]), int(q.shape[-1])),)
        out = adapter.empty(q, (*q.shape[:-1], *columns))
    return out, adapter.empty_float32(q, lse_shape(q.shape)) if call.get("return_lse") else None


PAGED = Operation("paged_attention", "q", _core.paged_attention, _allocate_paged, takes_out=True, may_vary=True)
