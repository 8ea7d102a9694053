"""Runs the real vLLM, which `make test-vllm` installs."""

import importlib


def call(name, *arguments, **keywords):
    """Calls a function of this package, as in "engine.generate". Another process can ask so without importing vLLM."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)(*arguments, **keywords)
