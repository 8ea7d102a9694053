"""Shows what each integer cache saves, and what it and precision="8bit" cost a pretrained model in perplexity."""

import argparse
import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import foveal
from demo import ARCHITECTURES, LANGUAGE_MODEL, find_weights
from foveal import _core

FORMATS: list[Any] = ["int8", ("int8", "int4"), "int4"]
ROWS = ["unquantised", 'precision="8bit"', *FORMATS]
CHUNK = 512  # tokens in a step, which bounds the memory of the logits


def load(arguments: argparse.Namespace) -> tuple[Any, Tensor]:
    """The model, and [passages, tokens] from evenly over the text. Seeded weights read its bytes."""
    text = arguments.text.read_text() if arguments.text else " ".join(" ".join(topics.values()).split())
    hub_options = None if arguments.seeded else find_weights(LANGUAGE_MODEL)
    kind: Any = transformers.AutoModelForCausalLM
    options = {"attn_implementation": "foveal", "dtype": torch.float32}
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
    print(f"{LANGUAGE_MODEL}{' with seeded weights' * (hub_options is None)}")
    passages = torch.tensor(tokens).unfold(0, arguments.tokens, step)[: arguments.passages]
    return model.to(arguments.device).eval(), passages.to(arguments.device)


@contextlib.contextmanager
def in_8_bits(model: Any) -> Iterator[None]:
    """The patch passes the option on to any model that calls torch's attention."""
    model.set_attn_implementation("sdpa")
    with foveal.patch(precision="8bit"):
        yield
    model.set_attn_implementation("foveal")


@torch.no_grad()
def read(model: Any, passage: Tensor) -> tuple[Tensor, list[Any]]:
    """For each of ROWS: the summed loss and KL divergence from the first, and the filled cache."""
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    caches += [foveal.transformers.IntegerCache(model.config, each) for each in FORMATS]
    sums = torch.zeros(len(caches), 2, dtype=torch.float64)
    for inputs, targets in zip(passage[:-1].split(CHUNK), passage[1:].split(CHUNK), strict=True):
        for row, cache in enumerate(caches):
            with in_8_bits(model) if row == 1 else contextlib.nullcontext():
                log_p = model(inputs[None], past_key_values=cache).logits[0].log_softmax(1)
            if row == 0:
                exact = log_p
            sums[row, 0] += torch.nn.functional.nll_loss(log_p, targets, reduction="sum").item()
            sums[row, 1] += torch.nn.functional.kl_div(log_p, exact, reduction="sum", log_target=True).item()
    return sums, caches


def bytes_per_token(cache: Any) -> int:
    """An ordinary cache counts as bfloat16."""
    rows = [x[0, :, 0] for layer in cache.layers for x in (layer.keys, layer.values)]
    return sum(x.numel() * min(x.itemsize, 2) for x in rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="a file to read (the language reference that ships with Python)")
    add("--passages", type=int, default=4, help="each is read from an empty cache (4)")
    add("--tokens", type=int, default=2048, help="in a passage (2048)")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--seeded", action="store_true", help="download nothing: run the same architecture with seeded weights")
    arguments = parser.parse_args(argv)
    if arguments.passages < 1 or arguments.tokens < 2:
        parser.error(
            f"it takes a passage of 2 tokens or more, but there are {arguments.passages} of {arguments.tokens}"
        )
    if arguments.text and not arguments.text.is_file():
        parser.error(f"--text must name a file, but is {arguments.text}")

    foveal.transformers.register()
    model, passages = load(arguments)
    means = torch.zeros(len(ROWS), 2, dtype=torch.float64)
    for passage in passages:
        sums, caches = read(model, passage)
        means += sums / passages[:, 1:].numel()

    sizes = [bytes_per_token(cache) for cache in caches]
    print(f"{'option':18} bytes a token  bits an element  perplexity   change  KL divergence")
    for name, size, (loss, divergence) in zip(ROWS, sizes, means.tolist(), strict=True):
        accuracy = f"{math.exp(loss):11.3f} {math.expm1(loss - means[0, 0]):+8.2%} {divergence:14.4f}"
        print(f"{name!s:18} {size:13} {16 * size / sizes[0]:16.2f} {accuracy}")
    print(f"foveal's last kernel was {_core.last_kernel()}.")


if __name__ == "__main__":
    main()
