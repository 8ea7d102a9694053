"""One packed call a layer for the towers that pack their own images or sounds, as Qwen2.5-VL's does.

Such a tower passes its boundaries to the attention function only if `is_flash_attention_requested(config)`. Otherwise
it makes a call for each window of each image, or builds a dense mask. A name with "flash" in it would change the
model's masks too, so that question is answered anew, in the tower's Python module and for its kind of config alone.
"""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from foveal.transformers._boundaries import KEYWORDS, set_role
from foveal.transformers._layers import Part, asks_for_foveal, globals_of, mentions, uses_registry

_QUESTION = "is_flash_attention_requested"


def _answer_for(namespace: dict[str, Any], kind: type) -> None:
    original: Callable[..., bool] = namespace[_QUESTION]
    known: frozenset[type] = getattr(original, "foveal_configs", frozenset())
    if kind in known:
        return

    def takes_boundaries(config: Any = None, *arguments: Any, **options: Any) -> bool:
        return (type(config) is kind and asks_for_foveal(config)) or original(config, *arguments, **options)

    vars(takes_boundaries)["foveal_configs"] = known | {kind}
    namespace[_QUESTION] = takes_boundaries


def _without_callers_boundaries(module: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """They are the text's, and would clash with the tower's own."""
    if not asks_for_foveal(module.config):
        return None
    return arguments, {name: value for name, value in keywords.items() if name not in KEYWORDS}


def _packs_its_own(module: Module) -> bool:
    return mentions(module, _QUESTION) and mentions(module, "cu_seq_lens_q") and hasattr(module, "config")


def let_towers_pack(parts: list[Part]) -> None:
    for module, _, _, config in parts:
        if not (_packs_its_own(module) and asks_for_foveal(config)):
            continue
        namespace = globals_of(module)
        if _QUESTION not in namespace:  # A subclass has its own forward, in another Python module.
            continue
        _answer_for(namespace, type(config))
        if _without_callers_boundaries not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_without_callers_boundaries, with_kwargs=True)
        for layer in filter(uses_registry, module.modules()):
            set_role(layer, "cut")
