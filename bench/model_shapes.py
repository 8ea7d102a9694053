"""The attention of real models: heads from their public configs, at a usual length and batch.

Softcap and sinks are left out, since SDPA has neither.
"""

import random
from dataclasses import replace

import torch

from bench.case import Case

_CPU_FLOPS_A_THREAD = 2e9  # in one forward call, counting hidden scores too
_SHORT = 128  # Shorter sequences are bound by memory, and count as this long.

# A case is batch, keys, heads and dim.
_LANGUAGE = {
    "GPT-2": Case(16, 1024, 12, 64, causal=True),
    "Llama 2 7B": Case(2, 4096, 32, 128, causal=True),
    "Mistral 7B": Case(1, 8192, 32, 128, causal=True, kv_heads=8, window=(4095, 0)),
    "Mixtral 8x7B": Case(1, 8192, 32, 128, causal=True, kv_heads=8),
    "Mixtral 8x7B, a short turn": Case(1, 32768, 32, 128, causal=True, kv_heads=8, queries=128),
    "Qwen3 MoE": Case(2, 4096, 32, 128, causal=True, kv_heads=4),
    "Gemma 3 4B, a global layer": Case(2, 8192, 8, 256, causal=True, kv_heads=4),
    "gpt-oss, a local layer": Case(1, 4096, 64, 64, causal=True, kv_heads=8, window=(127, 0)),
    "Phi-3 mini": Case(2, 4096, 32, 96, causal=True),
    "Falcon 7B": Case(2, 2048, 71, 64, causal=True, kv_heads=1),
    "SmolLM2 135M, one prompt": Case(1, 300, 9, 64, causal=True, kv_heads=3),
}
_ENCODERS = {
    "BERT base": Case(32, 512, 12, 64, mask="keys"),
    "MiniLM, short sentences": Case(512, 32, 12, 32, mask="keys"),
    "ModernBERT base, a local layer": Case(4, 4096, 12, 64, window=(64, 64)),
    "T5 small": Case(32, 512, 8, 64, mask="heads"),
    "CLIP B, text": Case(512, 77, 8, 64, causal=True),
    "Perceiver IO, into its latents": Case(8, 2048, 8, 32, queries=256),
}
_DIFFUSION = {
    "Stable Diffusion 1.5, top": Case(2, 4096, 8, 40),
    "Stable Diffusion 1.5, to the text": Case(2, 77, 8, 40, queries=4096),
    "Stable Diffusion 1.5, low": Case(2, 256, 8, 160),
    "DiT XL": Case(64, 256, 16, 72),
    "PixArt": Case(2, 4096, 16, 72),
    "Flux": Case(1, 4608, 24, 128),
    "Stable Audio": Case(2, 1025, 24, 64),
}
_VIDEO = {
    "Wan 1.3B": Case(1, 32760, 12, 128),
    "Wan 1.3B, to the text": Case(1, 512, 12, 128, queries=32760),
    "CogVideoX 2B": Case(1, 17776, 30, 64),
    "Stable Video Diffusion, over time": Case(9216, 25, 5, 64),
    "TimeSformer, over time": Case(1568, 8, 12, 64),
    "VideoMAE base": Case(8, 1568, 12, 64),
    "V-JEPA 2 L": Case(1, 8192, 16, 64),
}
_VISION = {
    "ViT-B/16": Case(256, 197, 12, 64),
    "CLIP B/32, images": Case(512, 50, 12, 64),
    "DINOv2 base": Case(128, 257, 12, 64),
    "Swin T, first windows": Case(4096, 49, 3, 32, mask="heads"),
    "SAM B, windows": Case(100, 196, 12, 64, mask="heads"),
    "Qwen2.5-VL, windows": Case(256, 64, 16, 80),
    "SegFormer B0, first stage": Case(8, 256, 1, 32, queries=16384),
    "DETR, to the image": Case(8, 850, 8, 32, queries=100),
}
_SPEECH = {
    "Whisper tiny, encoder": Case(16, 1500, 6, 64),
    "Whisper tiny, to the sound": Case(16, 1500, 6, 64, queries=64),
    "wav2vec 2.0 base": Case(16, 749, 12, 64),
    "Parakeet": Case(16, 375, 8, 128),
    "Mimi": Case(8, 750, 8, 64, causal=True, window=(249, 0)),
}
_PROTEINS = {
    "ESM-2 650M": Case(16, 1024, 20, 64, mask="keys"),
    "AlphaFold 2, triangles": Case(256, 256, 4, 32, mask="heads"),
    "AlphaFold 2, alignment columns": Case(256, 128, 8, 32, mask="keys"),
}
_SHAPES = _LANGUAGE | _ENCODERS | _DIFFUSION | _VIDEO | _VISION | _SPEECH | _PROTEINS
# Unpadded batches: the shortest and the longest sequence, and a case whose batch counts them.
_PACKED = {
    "MiniLM, sentences": (8, 40, Case(1024, 0, 12, 32)),
    "ModernBERT base, passages": (16, 120, Case(512, 0, 12, 64)),
    "Qwen2.5-VL, windows": (64, 64, Case(256, 0, 16, 80)),
    "Qwen3 MoE, short turns": (50, 250, Case(128, 0, 32, 128, causal=True, kv_heads=4)),
}


def _for_cpu(case: Case) -> Case:
    """With fewer sequences, then fewer key heads, then a shorter length, as far as it takes to be quick."""

    def excess(case: Case) -> float:
        flops = 4 * case.batch * case.heads * max(case.seq_q, _SHORT) * max(case.length, _SHORT) * case.dim
        return max(1, flops / _CPU_FLOPS_A_THREAD / torch.get_num_threads())

    case = replace(case, device="cpu", batch=max(1, round(case.batch / excess(case))))
    kv_heads = case.kv_heads or case.heads
    fewer = max(1, round(kv_heads / excess(case)))
    case = replace(case, heads=case.heads // kv_heads * fewer, kv_heads=case.kv_heads and fewer)
    while excess(case) > 4:
        case = replace(case, length=case.length // 2)
    return case


def cases(device: str) -> list[Case]:
    named = [replace(case, model=name) for name, case in _SHAPES.items()]
    return named if device == "cuda" else [_for_cpu(case) for case in named]


def packed_cases(device: str) -> list[Case]:
    """A CPU gets a sixteenth of the sequences."""
    found = []
    for name, (shortest, longest, case) in _PACKED.items():
        count = case.batch if device == "cuda" else case.batch // 16
        lengths = tuple(random.Random(name).choices(range(shortest, longest + 1), k=count))
        found.append(replace(case, batch=1, length=sum(lengths), packed=lengths, device=device, model=name))
    return found
