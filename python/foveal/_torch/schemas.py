"""The operators' schemas, and how a call by name becomes their arguments and back.

The schemas are a stored format, since torch.export writes calls of the operators to users' files. They grow only by
arguments with defaults, at the end.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal._operations.operation import Call
from foveal._torch.symbols import SCALARS

# Options that are numbers. A tensor in place of one is read on the host, when the call runs.
NUMBERS = frozenset({"scale", "softcap", "dropout_p", "window", "left", "right", "eps", "weight_offset", "index_block"})
# Options for which a kernel reads an array, if it is given one.
NUMBERS_OR_ARRAYS = frozenset({"q_offset", "seed", "k_scale", "v_scale"})
# An operator's argument has one type, so each of those has a twin for its form as a tensor.
_TWINS = {f"{name}_tensor": name for name in NUMBERS - {"window"}} | {f"{name}s": name for name in NUMBERS_OR_ARRAYS}
# What an operator gets for an option that a call leaves out, by the option's name or else by its type.
_DEFAULTS = {"align": "bottom_right", "precision": "full", "functions": "", "bool": False, "float": 0.0}
_PAIR = ","  # joins the two words of a pair for kv_cache_dtype


def _twins(*names: str) -> str:
    return ", ".join(f"Tensor? {name}_tensor=None" for name in names)


_QKV = "Tensor q, Tensor k, Tensor v"
_DENSE = f"{_QKV}, Tensor? mask, Tensor? key_start, Tensor? key_end, Tensor? q_offsets, SymInt? q_offset"
_PACKED = f"{_QKV}, Tensor cu_seqlens_q, Tensor cu_seqlens_k"
_SCORES = (
    "float? scale, SymInt? left, SymInt? right, float? softcap, Tensor? alibi_slopes, Tensor? sinks, str precision, "
    "bool deterministic"
)
_SCORE_TWINS = _twins("scale", "left", "right", "softcap")
_TRAINING = f"bool causal, str align, {_SCORES}, float dropout_p, Tensor? seeds, SymInt? seed"
_TRAINING_TWINS = f"{_SCORE_TWINS}, {_twins('dropout_p')}"
_FORWARD = f"{_TRAINING}, bool return_lse, bool save, {_TRAINING_TWINS}"
_BACKWARD = (
    f"{_TRAINING}, Tensor out, Tensor? saved, Tensor grad_out, Tensor? grad_lse, bool to_mask, bool to_sinks, "
    f"{_TRAINING_TWINS}"
)
# The dispatcher does not look into an optional list of tensors, so each captured one has an argument.
_CAPTURED = {f"captured_{place}": place for place in range(8)}
_FUNCTIONS = 'str functions="", SymInt[]? integers=None, float[]? reals=None' + "".join(
    f", Tensor? {name}=None" for name in _CAPTURED
)
_PATCHED = "bool patched=False"  # whether it counts as a call that `foveal.patch()` served
_CHOSEN = f"Tensor? indices=None, SymInt? index_block=None, {_twins('index_block')}"
_PARTS = "Tensor[] outs, Tensor[] lses"
_FORMAT = "str kv_cache_dtype, Tensor? k_scales, float? k_scale, Tensor? v_scales, float? v_scale"
_SLOTS = f"Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, {_FORMAT}"
_PAGES = "Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor seq_lens, Tensor? cu_seqlens_q"
_ROTATION = (
    "Tensor cos, Tensor sin, Tensor? positions, str pairing, Tensor? q_weight, Tensor? k_weight, float eps, "
    "float weight_offset"
)
_NORM_TWINS = _twins("eps", "weight_offset")
_TWO, _THREE, _FIVE = (f"({', '.join(['Tensor'] * count)})" for count in (2, 3, 5))

# The arguments and the results of each operator. The hints are left out, as a graph would be specialised on them.
SCHEMAS = {
    "attention": (
        f"{_DENSE}, {_FORWARD}, bool heads_first_in_memory=False, {_FUNCTIONS}, {_PATCHED}, {_CHOSEN}",
        _THREE,
    ),
    "attention_backward": (f"{_DENSE}, {_BACKWARD}, {_CHOSEN}", _FIVE),
    "attention_varlen": (f"{_PACKED}, {_FORWARD}, {_FUNCTIONS}, {_PATCHED}, {_CHOSEN}", _THREE),
    "attention_varlen_backward": (f"{_PACKED}, {_BACKWARD}, {_CHOSEN}", _FIVE),
    # For calls with functions, whose captured tensors make the number of gradients vary.
    "attention_backward_with_functions": (
        f"{_DENSE}, {_BACKWARD}, {_FUNCTIONS}, int[]? to_captured=None, {_CHOSEN}",
        "Tensor[]",
    ),
    "attention_varlen_backward_with_functions": (
        f"{_PACKED}, {_BACKWARD}, {_FUNCTIONS}, int[]? to_captured=None, {_CHOSEN}",
        "Tensor[]",
    ),
    "block_states": (
        "Tensor kv_num_blocks, Tensor kv_indices, Tensor? full_kv_num_blocks, Tensor? full_kv_indices, SymInt columns",
        "Tensor",
    ),
    "merge_attention": (_PARTS, _TWO),
    "merge_attention_backward": (f"{_PARTS}, Tensor grad_out, Tensor? grad_lse", "Tensor[]"),
    "paged_attention": (
        f"Tensor q, {_PAGES}, {_FORMAT}, bool causal, {_SCORES}, bool return_lse, {_SCORE_TWINS}, {_FUNCTIONS}, "
        f"bool share_prefixes=False, {_CHOSEN}",
        _TWO,
    ),
    "reshape_and_cache": (f"Tensor key, Tensor value, {_SLOTS}", "()"),
    "reshape_and_cache_flash": (f"Tensor key, Tensor value, {_SLOTS}", "()"),
    "copy_blocks": ("Tensor(a!)[] key_caches, Tensor(b!)[] value_caches, Tensor block_mapping", "()"),
    "swap_blocks": ("Tensor src, Tensor(a!) dst, Tensor block_mapping", "()"),
    "rope": (f"str operation, Tensor[] inputs, {_ROTATION}, {_NORM_TWINS}", "Tensor[]"),
    "rope_backward": (
        f"Tensor[] inputs, Tensor[] upstream, {_ROTATION}, bool to_q_weight, bool to_k_weight, {_NORM_TWINS}",
        "Tensor[]",
    ),
    "qk_norm_rope_and_cache": (f"{_QKV}, {_ROTATION}, {_SLOTS}, {_NORM_TWINS}", "Tensor"),
}


class _Parameter(NamedTuple):
    name: str
    kind: str  # such as "Tensor", "Tensor[]", "bool", "str", "float" or "SymInt"
    optional: bool


def _parse(declaration: str) -> _Parameter:
    kind, name = declaration.partition("=")[0].split()
    return _Parameter(name, kind.replace("(a!)", "").replace("(b!)", "").rstrip("?"), kind.endswith("?"))


PARAMETERS = {name: tuple(map(_parse, arguments.split(", "))) for name, (arguments, _) in SCHEMAS.items()}


def _from_numpy(value: Any) -> Any:
    """Dynamo holds NumPy's numbers as tensors, whose values it does not know."""
    if isinstance(value, (Tensor, *SCALARS)) or not hasattr(value, "shape"):
        return value
    return torch.as_tensor(value) if torch.compiler.is_dynamo_compiling() else value.tolist()


def with_sides(operation: str, call: Call) -> Call:
    """The call with `left` and `right` for its window, and with no NumPy numbers."""
    window = call.get("window")
    if window is not None:
        is_pair = len(window) == 2 if isinstance(window, (tuple, list)) else getattr(window, "shape", ()) == (2,)
        if not is_pair:
            raise ValueError(f"{operation}: window must be a pair (left, right), but is {window!r}")
        call = call | {"left": window[0], "right": window[1], "window": None}
    return {name: _from_numpy(value) if name in _TWINS.values() else value for name, value in call.items()}


def _integer(name: str, value: Any) -> Any:
    """An operator's integers are signed, and have 64 bits."""
    if not isinstance(value, (int, torch.SymInt)):
        value = operator.index(value) if hasattr(value, "__index__") else None
    if value is None or name != "seed":
        return value if value is None or isinstance(value, torch.SymInt) else _saturated(value)
    return _signed(value)


def _surely(condition: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def _saturated(value: int) -> int:
    return 2**63 - 1 if _surely(value >= 2**63) else -(2**63) if _surely(value < -(2**63)) else value


def _signed(seed: int) -> int | None:
    if _surely(seed < -(2**63)) or _surely(seed >= 2**64):
        return None
    return seed - 2**64 if _surely(seed >= 2**63) else seed


def _argument(operation: str, parameter: _Parameter, call: Call) -> Any:
    name, kind, optional = parameter
    if name in _TWINS:
        twin = call.get(_TWINS[name])
        return twin if isinstance(twin, Tensor) else None
    if name in _CAPTURED:
        captured = call.get("captured") or ()
        return captured[_CAPTURED[name]] if _CAPTURED[name] < len(captured) else None
    value: Any = call.get(name)
    if name not in call or (isinstance(value, Tensor) and name in _TWINS.values()):
        return None if optional else _DEFAULTS[name if kind == "str" else kind]
    if value is None and optional:
        return None
    if optional and kind.endswith("[]"):  # These come from a traced function, or from autograd.
        return [float(item) if kind == "float[]" else item for item in value] or None
    if kind == "Tensor" and isinstance(value, Tensor):
        return value
    if kind == "Tensor[]" and all(isinstance(item, Tensor) for item in value):
        return list(value)
    if name == "kv_cache_dtype" and isinstance(value, (tuple, list)) and len(value) == 2:
        return f"{value[0]}{_PAIR}{value[1]}"
    if kind == "str" and isinstance(value, str):
        return value
    if kind == "bool" and value is not None and not isinstance(value, str):
        return bool(value)
    if kind == "float" and isinstance(value, (float, int, torch.SymFloat, torch.SymInt)):
        return value
    if kind == "SymInt" and (number := _integer(name, value)) is not None:
        return number
    words = {"Tensor": "a torch tensor", "Tensor[]": "torch tensors", "str": "a string", "bool": "True or False"}
    expected = words.get(kind, "a number" if kind == "float" else "an integer of 64 bits")
    found = repr(value) if isinstance(value, (str, float, int)) else type(value).__name__
    raise ValueError(f"{operation}: {name} must be {expected}, but is {found}")


def to_arguments(name: str, operation: str, call: Call) -> list[Any]:
    """The arguments of the operator `name`. Errors are blamed on `operation`."""
    call = with_sides(operation, call)
    return [_argument(operation, parameter, call) for parameter in PARAMETERS[name]]


def to_call(name: str, arguments: Sequence[Any]) -> Call:
    """The dispatcher leaves out the last arguments where they have their defaults."""
    call = {parameter.name: value for parameter, value in zip(PARAMETERS[name], arguments, strict=False)}
    for twin in _TWINS.keys() & call.keys():
        if (tensor := call.pop(twin)) is not None:
            call[_TWINS[twin]] = tensor
    if "captured_0" in call:
        captured = call["captured"] = [call.pop(name) for name in _CAPTURED if name in call]
        while captured and captured[-1] is None:
            captured.pop()
    if "to_captured" in call and call["to_captured"] is None:
        del call["to_captured"]
    if _PAIR in (call.get("kv_cache_dtype") or ""):  # vmap passes its axes through here too.
        call["kv_cache_dtype"] = tuple(call["kv_cache_dtype"].split(_PAIR))
    if "left" in call:
        call["window"] = call.pop("left"), call.pop("right")
    return call
