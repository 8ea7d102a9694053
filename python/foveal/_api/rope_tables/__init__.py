"""The tables of angles for rotary embeddings."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from foveal._api.libraries import adapter_for
from foveal._api.rope_tables.config import read_config
from foveal._api.rope_tables.host import compute
from foveal._api.rope_tables.recipe import check_size, integer, read_scaling


def rope_tables(
    length: int,
    rotary_dim: int | None = None,
    *,
    config: Any = None,
    layer_type: str | None = None,
    base: float | None = None,
    scaling: Mapping[str, Any] | None = None,
    head_dim: int | None = None,
    like: Any = None,
) -> tuple[Any, Any]:
    """Returns (cos, sin) for `rope`, each float32 [length, rotary_dim / 2], with the angles that transformers computes.

    Args:
        length: The number of positions. The dynamic and longrope types depend on it, and give what transformers does
            for a sequence of this length.
        rotary_dim: The elements of a head that are rotated. It is not needed with a config or a head_dim.
        config: A transformers config, which takes the place of base, scaling and head_dim.
        layer_type: Such as "sliding_attention", where the parameters differ by layer type.
        base: Pair j turns by position * base ** (-2j / rotary_dim). The default is scaling's rope_theta, or 10000.
        scaling: A model's `rope_parameters`.
        head_dim: The size of a head, of which scaling's partial_rotary_factor is a fraction.
        like: An array whose kind and device the tables take. Without it they are torch's, on its default device, if
            torch has been imported, and NumPy's otherwise.
    """
    if config is not None:
        for name, value in ("base", base), ("scaling", scaling), ("head_dim", head_dim):
            if value is not None:
                raise ValueError(f"rope_tables: config takes the place of {name}, but both are given")
        scaling, head_dim = read_config(config, layer_type)
        layer_type = None
    recipe = read_scaling(scaling, layer_type, base, rotary_dim, head_dim)
    length = integer("length", length)

    torch = sys.modules.get("torch")
    if like is None:
        like = (importlib.import_module("numpy") if torch is None else torch).empty(0)
    if torch is not None and isinstance(like, torch.Tensor):
        from foveal._api.rope_tables import traced

        if traced.has_no_values(like):
            return traced.tables(length, recipe, like)
    check_size(length, recipe.pairs)
    adapter = adapter_for("rope_tables", "like", like)
    cos, sin = compute(adapter, length, recipe)
    return adapter.move_beside(cos, like), adapter.move_beside(sin, like)
