"""Picks the class for a layer, or refuses the layer with the reasons, while the model is being built."""

import importlib
from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType

from foveal._vllm import NAME


def class_path(layer: Any) -> str:
    """Stands in for a platform's `get_attn_backend_cls`, whose `attn_selector_config` describes the layer."""
    module, name = "backend", "FovealBackend"
    if layer.use_mla:
        module, name = ("sparse_mla", "FovealSparseMLABackend") if layer.use_sparse else ("mla", "FovealMLABackend")
    backend = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    if current_platform.is_cuda() or current_platform.is_cpu():
        capability = current_platform.get_device_capability()
        reasons = backend.validate_configuration(device_capability=capability, **layer._asdict())
    else:
        reasons = [f"it runs on NVIDIA GPUs and on CPUs, but the platform is {current_platform.device_name}"]
    if layer.use_batch_invariant and layer.use_mm_prefix:
        reasons.append("batch invariance not supported with image tokens that see each other")
    if layer.use_batch_invariant and layer.attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY):
        reasons.append("batch invariance not supported in an encoder")
    if reasons:
        raise ValueError(f"--attention-backend {NAME} cannot run this model: {'; '.join(reasons)}. The layer: {layer}")
    init_logger("vllm.foveal").info_once("The model's attention runs on foveal.")
    return f"{backend.__module__}.{name}"
