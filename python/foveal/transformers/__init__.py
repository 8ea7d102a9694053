"""Runs the attention of Hugging Face transformers models through foveal."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foveal.transformers._integer_cache import IntegerCache as IntegerCache
else:

    def __getattr__(name: str) -> Any:
        if name != "IntegerCache":
            raise AttributeError(f"module 'foveal.transformers' has no attribute {name!r}")
        from foveal.transformers._integer_cache import IntegerCache

        return IntegerCache


__all__ = ["IntegerCache", "register"]


def register() -> None:
    """Makes `attn_implementation="foveal"` and `"foveal_8bit"` available. Calling it again does no harm."""
    # Imported here, so that `import foveal` needs neither torch nor transformers.
    from transformers import AttentionInterface, AttentionMaskInterface

    from foveal.transformers._attention import attend, attend_in_8_bits
    from foveal.transformers._batching import admit
    from foveal.transformers._layers import EIGHT_BIT, NAMES
    from foveal.transformers._mask import build_mask
    from foveal.transformers._models import watch

    for name in NAMES:
        AttentionInterface.register(name, attend_in_8_bits if name.endswith(EIGHT_BIT) else attend)
        AttentionMaskInterface.register(name, build_mask)
    admit()
    watch()
