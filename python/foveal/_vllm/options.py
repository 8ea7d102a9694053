"""foveal's own options, which the user gives as `--additional-config '{"foveal": {...}}'`."""

from typing import get_args

from vllm import envs
from vllm.config import get_current_vllm_config

from foveal._api.types import Precision


def precision() -> Precision:
    """It is read while the model is built, when vLLM offers its configuration."""
    additional = get_current_vllm_config().additional_config
    options = additional.get("foveal", {}) if isinstance(additional, dict) else {}
    if not isinstance(options, dict) or options.keys() - {"precision"}:
        raise ValueError(f'--additional-config: "foveal" must be like {{"precision": "8bit"}}, but is {options!r}')
    chosen: Precision = options.get("precision", "full")
    if chosen not in get_args(Precision):
        raise ValueError(f"--additional-config: foveal.precision must be in {get_args(Precision)}, but is {chosen!r}")
    if chosen == "8bit" and envs.VLLM_BATCH_INVARIANT:
        raise ValueError(
            "--additional-config: foveal.precision cannot be '8bit' with VLLM_BATCH_INVARIANT=1, "
            "since a token's rounding would depend on the rest of its chunk"
        )
    return chosen
