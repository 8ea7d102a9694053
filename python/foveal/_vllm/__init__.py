"""The vLLM plug-in. vLLM calls `register` in each of its processes, whichever back end the user has chosen.

So this module does nothing that could stop another back end. But for `formats`, the others wait until FOVEAL is chosen.
"""

import importlib
import logging
from typing import Any

NAME = "FOVEAL"
# vLLM adds options to its back ends in most releases, and one that the plug-in has not heard of would be ignored.
TESTED_RELEASE = "0.36"


def register() -> None:
    """Makes `--attention-backend FOVEAL` a choice, and its formats choices of `--kv-cache-dtype`."""
    try:
        _registered()
    except Exception as error:
        logging.getLogger("vllm.foveal").warning(
            "--attention-backend %s is not available. It needs vLLM %s, and this one gave: %r",
            NAME,
            TESTED_RELEASE,
            error,
        )


def _registered() -> Any:
    """FOVEAL's member of vLLM's enumeration of back ends, which the first call adds."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME in AttentionBackendEnum.__members__:
        return AttentionBackendEnum[NAME]
    formats = importlib.import_module(f"{__name__}.formats")
    platforms_choice = current_platform.get_attn_backend_cls
    formats.register()
    register_backend(NAME, f"{__name__}.backend.FovealBackend")
    member = AttentionBackendEnum[NAME]
    # A spawned engine unpickles its configuration before it loads the plug-ins.
    member.__reduce_ex__ = lambda protocol: (_registered, ())

    # The platforms allow one class for a name, where MLA needs others, and the CPU's ignores the user's choice.
    def choose(selected_backend: Any, attn_selector_config: Any, *arguments: Any, **keywords: Any) -> Any:
        if selected_backend is member:
            _check_release()
            return importlib.import_module(f"{__name__}.selection").class_path(attn_selector_config)
        if formats.is_integer(cache := attn_selector_config.kv_cache_dtype):
            raise ValueError(f"--kv-cache-dtype {cache} is a format of foveal's, and needs --attention-backend {NAME}")
        return platforms_choice(selected_backend, attn_selector_config, *arguments, **keywords)

    current_platform.get_attn_backend_cls = choose
    return member


def _check_release() -> None:
    from vllm import __version__

    if not __version__.startswith(f"{TESTED_RELEASE}."):
        raise RuntimeError(
            f"--attention-backend {NAME} is tested with vLLM {TESTED_RELEASE}, but this is vLLM {__version__}. "
            f"Install 'vllm=={TESTED_RELEASE}.*', or choose another back end."
        )
