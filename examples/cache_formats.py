"""Shows what 8-bit products and integer caches gain in speed and memory, and cost a pretrained model in accuracy."""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import foveal
from demo import ARCHITECTURES, LANGUAGE_MODEL, find_weights, seconds_each
from foveal import _core

CHUNK = 512  # tokens whose logits are held at once


class Option(NamedTuple):
    implementation: str = "foveal"
    cache_format: Any = None

    def __str__(self) -> str:
        return str(self.cache_format or self.implementation)

    def new_cache(self, config: Any) -> Any:
        if self.cache_format is None:
            return transformers.DynamicCache(config=config)
        return foveal.transformers.IntegerCache(config, self.cache_format)


OPTIONS = [Option(), Option("foveal_8bit"), *(Option(cache_format=x) for x in ("int8", ("int8", "int4"), "int4"))]


def load(arguments: argparse.Namespace) -> tuple[Any, Tensor]:
    """The model, and [passages, tokens] from evenly over the text. Seeded weights read its bytes."""
    text = arguments.text.read_text() if arguments.text else " ".join(" ".join(topics.values()).split())
    hub_options = None if arguments.seeded else find_weights(LANGUAGE_MODEL)
    kind: Any = transformers.AutoModelForCausalLM
    options = {"attn_implementation": "foveal", "dtype": getattr(torch, arguments.dtype)}
    if hub_options is None:
        torch.manual_seed(0)
        model = kind.from_config(transformers.AutoConfig.for_model(**ARCHITECTURES[LANGUAGE_MODEL]), **options)
        tokens = list(text.encode())
    else:
        model = kind.from_pretrained(LANGUAGE_MODEL, **options, **hub_options)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL, **hub_options)
        tokens = tokenizer(text, verbose=False)["input_ids"]
    if (step := len(tokens) // arguments.passages) < arguments.tokens:
        raise SystemExit(f"{arguments.passages} passages of {arguments.tokens} tokens do not fit in {len(tokens)}")
    print(
        f"{LANGUAGE_MODEL}{' with seeded weights' * (hub_options is None)}, in {arguments.dtype} on {arguments.device}"
    )
    passages = torch.tensor(tokens).unfold(0, arguments.tokens, step)[: arguments.passages]
    return model.to(arguments.device).eval(), passages.to(arguments.device)


def read(model: Any, passage: Tensor) -> tuple[Tensor, list[int], str]:
    """For each option: the summed loss and KL divergence from the first, and the cache's bytes for a token.

    Last comes the kernel that "foveal_8bit" ran, which is the usual one where 8 bits would not be faster.
    """
    states, sizes, kernels = [], [], []
    for option in OPTIONS:
        model.set_attn_implementation(option.implementation)
        cache = option.new_cache(model.config)
        states.append(model.base_model(passage[None, :-1], past_key_values=cache).last_hidden_state[0].split(CHUNK))
        sizes.append(bytes_per_token(cache))
        kernels.append(_core.last_kernel())
    sums = torch.zeros(len(OPTIONS), 2, dtype=torch.float64)
    for targets, *chunks in zip(passage[1:].split(CHUNK), *states, strict=True):
        for row, chunk in enumerate(chunks):
            log_p = torch.nn.functional.linear(chunk.float(), model.lm_head.weight.float()).log_softmax(1)
            if row == 0:
                exact = log_p
            sums[row, 0] += torch.nn.functional.nll_loss(log_p, targets, reduction="sum").item()
            sums[row, 1] += torch.nn.functional.kl_div(log_p, exact, reduction="sum", log_target=True).item()
    return sums, sizes, kernels[1]


def speedups(model: Any, batch: int, queries: int, keys: int) -> list[float]:
    """Of one layer's attention in bfloat16, for each option, on random inputs with the model's heads."""
    config, layer = model.config, model.base_model.layers[0].self_attn
    like = {"dtype": torch.bfloat16, "device": model.device}
    q = torch.randn(batch, queries, config.num_attention_heads, layer.head_dim, **like).transpose(1, 2)
    k, v = torch.randn(2, batch, config.num_key_value_heads, keys, layer.head_dim, **like)
    calls = []
    for option in OPTIONS:
        attend = ALL_ATTENTION_FUNCTIONS[option.implementation]
        calls.append(partial(attend, layer, q, *option.new_cache(config).update(k, v, 0)))
        calls[-1]()  # On a GPU this compiles the kernel.
    seconds = seconds_each(calls, on_gpu=model.device.type != "cpu")
    return [seconds[0] / each for each in seconds]


def bytes_per_token(cache: Any) -> int:
    """An ordinary cache counts as bfloat16."""
    rows = [x[0, :, 0] for layer in cache.layers for x in (layer.keys, layer.values)]
    return sum(x.numel() * min(x.itemsize, 2) for x in rows)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="a file to read (the language reference that ships with Python)")
    add("--passages", type=int, default=4, help="each is read from an empty cache (4)")
    add("--tokens", type=int, help="in a passage (8192 on CUDA, and otherwise 2048)")
    add("--batch", type=int, default=64, help="sequences in the timed decoding step; the timed prefill has 1 in 8 (64)")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=("float32", "bfloat16"), help="the model's (bfloat16 on CUDA, and otherwise float32)")
    add("--seeded", action="store_true", help="download nothing: run the same architecture with seeded weights")
    arguments = parser.parse_args(argv)
    on_cuda = torch.device(arguments.device).type == "cuda"
    arguments.dtype = arguments.dtype or ("bfloat16" if on_cuda else "float32")
    if arguments.tokens is None:
        arguments.tokens = 8192 if on_cuda else 2048
    if arguments.batch < 1:
        parser.error(f"--batch must be 1 or more, but is {arguments.batch}")
    if arguments.passages < 1 or arguments.tokens < 2:
        parser.error(
            f"it takes a passage of 2 tokens or more, but there are {arguments.passages} of {arguments.tokens}"
        )
    if arguments.text and not arguments.text.is_file():
        parser.error(f"--text must name a file, but is {arguments.text}")

    foveal.transformers.register()
    model, passages = load(arguments)
    means = torch.zeros(len(OPTIONS), 2, dtype=torch.float64)
    for passage in passages:
        sums, sizes, kernel = read(model, passage)
        means += sums / passages[:, 1:].numel()
    prefill = speedups(model, math.ceil(arguments.batch / 8), arguments.tokens, arguments.tokens)
    decode = speedups(model, arguments.batch, 1, arguments.tokens)

    print(f"{'option':18} prefill  decode  bytes a token  bits an element  perplexity   change  KL divergence")
    for row, (loss, divergence) in enumerate(means.tolist()):
        gain = f"{prefill[row]:6.2f}x {decode[row]:6.2f}x {sizes[row]:14} {16 * sizes[row] / sizes[0]:16.2f}"
        cost = f"{math.exp(loss):11.3f} {math.expm1(loss - means[0, 0]):+8.2%} {divergence:14.4f}"
        print(f"{OPTIONS[row]!s:18} {gain} {cost}")
    print(f"In the model, foveal_8bit ran {kernel}.")


if __name__ == "__main__":
    main()
