"""Looks at each model that is built with foveal or switched to it. transformers has no hook for either."""

import functools
import inspect
import sys
import warnings
from typing import Any

from transformers import PreTrainedModel

from foveal.transformers._boundaries import assign_roles
from foveal.transformers._chosen import let_layers_choose
from foveal.transformers._layers import NAMES, Part, asks_for_foveal, is_attention, parts_of, uses_registry
from foveal.transformers._towers import let_towers_pack


def _fill_class_tables(model: PreTrainedModel) -> None:
    """Older models look their attention class up by the implementation's name. They get their default one."""
    for owner in type(model).__mro__:
        namespace = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        for table in list(namespace.values()):
            if type(table) is dict and isinstance(table.get("eager"), type):
                for name in NAMES:
                    table.setdefault(name, table.get("sdpa", table["eager"]))


def _distrust_untested_flags(parts: list[Part]) -> None:
    """Eager attention never reads `is_causal`. Resamplers, and models with no other attention, may set it wrong."""
    for module, _, stack, _ in parts:
        if uses_registry(module):
            tested = stack._supports_sdpa or stack._supports_flash_attn
            vars(module)["_foveal_ignores_is_causal"] = not tested or vars(module)["_foveal_role"] == "whole"


def _is_inside_another(model: PreTrainedModel) -> bool:
    """Whether the constructor of a larger model is building this one."""
    frame = inspect.currentframe()
    while frame is not None:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
        frame = frame.f_back
    return False


def _shortfall(model: PreTrainedModel, parts: list[Part], whole: bool) -> str | None:
    """Says which layers were meant to call foveal and will not. With `whole`, all of them were meant to."""
    served = {part.stack for part in parts if uses_registry(part.module) and asks_for_foveal(part.config)}
    missed = [
        part.module
        for part in parts
        if part.stack not in served and (whole or asks_for_foveal(part.config)) and is_attention(part.module)
    ]
    if served and not missed:
        return None
    kinds = ", ".join(sorted({type(module).__name__ for module in missed}))
    if any(uses_registry(module) for module in missed):
        reason = f'transformers did not switch {kinds}; load the model with attn_implementation="foveal"'
    elif missed:
        reason = f"the attention of {kinds} is the model's own code, which runs as usual"
    else:
        reason = "it has no layer that calls a registered attention function"
    extent = "will call foveal in only some of its layers" if served else "will not call foveal"
    return f'attn_implementation="foveal": {type(model).__name__} {extent}: {reason}'


def _adopt(model: PreTrainedModel, whole: bool) -> None:
    parts = parts_of(model)
    if not (whole or any(asks_for_foveal(part.config) for part in parts)):
        return
    assign_roles(model, parts)
    let_towers_pack(parts)
    let_layers_choose(parts)
    _distrust_untested_flags(parts)
    message = None if _is_inside_another(model) else _shortfall(model, parts, whole)
    if message is not None and vars(model).get("_foveal_warning") != message:
        vars(model)["_foveal_warning"] = message
        warnings.warn(message, stacklevel=3)


@functools.cache
def watch() -> None:
    """Wraps three methods of every model. They do nothing more for a model with another implementation."""
    kind: Any = PreTrainedModel
    check, finish, switch = kind.get_correct_attn_implementation, kind.post_init, kind.set_attn_implementation

    @functools.wraps(check)
    def get_correct_attn_implementation(model: PreTrainedModel, *arguments: Any, **options: Any) -> Any:
        name = check(model, *arguments, **options)
        configs = (getattr(model.config, key, None) for key in model.config.sub_configs)
        if name in NAMES or any(asks_for_foveal(config) for config in configs):
            _fill_class_tables(model)  # This runs before the model builds its layers.
        return name

    @functools.wraps(finish)
    def post_init(model: PreTrainedModel) -> None:
        finish(model)
        _adopt(model, whole=False)

    @functools.wraps(switch)
    def set_attn_implementation(model: PreTrainedModel, attn_implementation: Any, *more: Any, **options: Any) -> None:
        switch(model, attn_implementation, *more, **options)
        _adopt(model, whole=attn_implementation in NAMES)

    for wrapper in get_correct_attn_implementation, post_init, set_attn_implementation:
        setattr(kind, wrapper.__name__, wrapper)
