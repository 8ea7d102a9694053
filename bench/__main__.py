"""Times foveal and its peer in turn, checks the results, and prints the ratios. A wrong result fails the run.

A shape is batch x length x heads x dim. A ratio above 1 means that foveal is faster. A backward pass is timed
alone, through autograd, and counts as 2.5 times the forward's FLOPs.
"""

import argparse
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

import foveal
from bench import (
    block_masks,
    ceiling,
    chosen,
    function_costs,
    functions,
    interfaces,
    machine,
    memory,
    model,
    page,
    patched,
    record,
    serving,
    startup,
    timing,
    tokens,
    vllm_jobs,
)
from bench.outcome import Outcome, say
from bench.suites import SUITES
from bench.table import Table, compile_ahead, run_table

_MEASUREMENTS: dict[str, Callable[[str], Outcome | list[Outcome]]] = {
    "block-sparse": block_masks.sparse,
    "ceiling": ceiling.run,
    "chosen": chosen.run,
    "documents": block_masks.documents,
    "functions": functions.run,
    "functions-backward": partial(functions.run, backward=True),
    "functions-memory": function_costs.peak_memory,
    "functions-overhead": function_costs.overhead,
    "functions-startup": function_costs.first_call,
    "interfaces": interfaces.run,
    "memory": memory.run,
    "memory-backward": partial(memory.run, backward=True),
    "model": model.run,
    "patch": patched.run,
    "serving": serving.run,
    "startup": startup.run,
    "tokens": tokens.run,
    "vllm": vllm_jobs.run,
}
_HOPPER_ONLY = "hopper", "hopper-backward"
_CPU_ONLY = "cpu", "cpu-backward", "onnx", "cpu-8bit"
_SUSTAINED = *_HOPPER_ONLY, "general", "general-backward", "vit", "float32"
_GPU_ONLY = *_SUSTAINED, "deterministic", "flex", "gpu-8bit", "startup", "vllm", "wide"
# The suites that the README and the performance page quote.
_FUNCTIONS = "functions", "functions-backward", "functions-overhead", "block-sparse", "documents"
_JOBS = "model", "patch", "vllm"
_OTHERS = "peaked", "wide", "flex", "paged", "serving", "overhead", "gpu-8bit", "chosen", "model-shapes", "interfaces"
_HEADLINE = *_SUSTAINED, *_CPU_ONLY, *_FUNCTIONS, *_JOBS, *_OTHERS


def _default_suites(device: str) -> list[str]:
    unfit = set(_GPU_ONLY if device == "cpu" else _CPU_ONLY)
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        unfit.update(_HOPPER_ONLY)
    if not vllm_jobs.installed():
        unfit.add("vllm")
    return [name for name in (*SUITES, *_MEASUREMENTS) if name not in unfit]


def _check_record(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if not re.fullmatch(r"[\w-]+", arguments.record):
        parser.error(f"--record takes a name of letters, digits and hyphens, not {arguments.record!r}")
    path = record.path_of(arguments.record)
    if path.with_suffix(".md").exists() and not path.exists():
        parser.error(f"--record {arguments.record} would overwrite {path.with_suffix('.md')}; choose another name")
    if arguments.only.pattern or arguments.no_peer:
        parser.error("--record keeps whole suites, so it cannot go with --only or --no-peer")
    arguments.commit = arguments.commit or record.current_commit()
    if not arguments.commit:
        parser.error(f"--record needs --commit, since {record.ROOT} is not a git checkout")


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    names = [*SUITES, *_MEASUREMENTS]
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(names)}; by default, all that fit the device")
    add("--headline", action="store_true", help="of those, keep the suites that the performance page quotes")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--only", type=re.compile, default="", metavar="REGEX", help="keep the shapes that match, as in 'x128 causal'")
    add("--no-peer", action="store_true", help="time foveal alone")
    add("--no-sustained", action="store_true", help="give only burst figures on a GPU")
    add("--heat", type=float, default=0.5, metavar="S", help="seconds flat out before a sustained timing (0.5)")
    add(
        "--jobs",
        type=int,
        default=8,
        metavar="N",
        help="GPU kernels to compile at once (8); 1 compiles each at its use",
    )
    add("--seconds", type=float, default=1.0, metavar="S", help="the least time spent on each shape on a CPU (1)")
    add("--threads", type=int, metavar="N", help="CPU threads, for both sides")
    add("--record", metavar="MACHINE", help="keep the figures in docs/benchmarks, and write the pages from them")
    add("--commit", help="the commit to name in the record; by default, the checkout's")
    arguments = parser.parse_args(argv)
    if arguments.record is not None:
        _check_record(parser, arguments)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    for name in arguments.suites:
        if name not in names:
            parser.error(f"there is no suite {name!r}; choose from {', '.join(names)}")
        if name in _GPU_ONLY and arguments.device != "cuda":
            parser.error(f"the suite {name!r} needs a CUDA device")
    arguments.suites = arguments.suites or _default_suites(arguments.device)
    if arguments.headline:
        arguments.suites = [name for name in arguments.suites if name in _HEADLINE]
    return arguments


def _tables(name: str, arguments: argparse.Namespace) -> Iterator[Table]:
    for whole in SUITES[name](arguments.device):
        if (table := whole.matching(arguments.only)).cases:
            yield replace(table, peer=None) if arguments.no_peer else table


def _time(name: str, table: Table, arguments: argparse.Namespace) -> Outcome:
    if table.cases[0].device == "cpu":
        pause = timing.SPIN_SECONDS if name == "onnx" else 0
        return run_table(table, partial(timing.in_turn, budget=arguments.seconds, pause=pause))
    if name == "overhead":
        return run_table(replace(table, title=f"{table.title}, host time"), timing.host_time)
    if arguments.jobs > 1:
        compile_ahead(table, arguments.jobs)
    return run_table(replace(table, title=f"{table.title}, burst"), timing.burst)


def _measure(name: str, arguments: argparse.Namespace) -> list[Outcome]:
    try:
        if name in ("chosen", "serving"):
            run = chosen.run if name == "chosen" else serving.run
            return [run(arguments.device, only=arguments.only, with_peers=not arguments.no_peer)]
        if name == "patch":
            jobs = patched.matching(arguments.device, arguments.only)
            return [patched.run(arguments.device, jobs)] if jobs else []
        outcomes = _MEASUREMENTS[name](arguments.device)
    except RuntimeError as error:
        outcomes = Outcome(f"{name}: FAILED: {error}", failed=True)
    return outcomes if isinstance(outcomes, list) else [outcomes]


def _run(arguments: argparse.Namespace) -> Iterator[tuple[str, list[Outcome]]]:
    """Each suite's name and outcomes, once it has them all."""
    bursts = {}
    for name in arguments.suites:
        if name in _MEASUREMENTS:
            yield name, _measure(name, arguments)
            continue
        outcomes = [_time(name, table, arguments) for table in _tables(name, arguments)]
        if name in _SUSTAINED and not arguments.no_sustained:
            bursts[name] = outcomes
        else:
            yield name, outcomes
    # These come last, so that no burst starts on a hot card.
    for name, outcomes in bursts.items():
        tables = [replace(table, title=f"{table.title}, sustained") for table in _tables(name, arguments)]
        yield name, outcomes + [run_table(table, partial(timing.sustained, heat=arguments.heat)) for table in tables]


def _setup(arguments: argparse.Namespace) -> list[str]:
    lines = [f"foveal {foveal.__version__}, torch {torch.__version__}"]
    if arguments.device == "cuda":
        lines.append(f"{machine.describe_gpu()}, `--heat {arguments.heat:g}`")
    if arguments.device == "cpu" or set(_CPU_ONLY) & set(arguments.suites):
        lines.append(f"{machine.describe_cpu()}, `--seconds {arguments.seconds:g}`")
    return lines


def _record(suite: str, outcomes: Sequence[Outcome], arguments: argparse.Namespace) -> None:
    if any(outcome.failed for outcome in outcomes):
        say(f"Not recorded: {suite}")
        return
    entries = [record.Entry(suite, arguments.commit, "; ".join(_setup(arguments)), outcome) for outcome in outcomes]
    record.update(record.path_of(arguments.record), entries)


def _write_pages() -> None:
    try:
        page.write()
    except ModuleNotFoundError as error:
        say(f"Drawing the plots needs {error.name}, and then `python -m bench.page`.")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
        foveal.set_num_threads(arguments.threads)
    say("\n".join(_setup(arguments)))
    start = time.perf_counter()
    outcomes = []
    for suite, finished in _run(arguments):
        outcomes += finished
        if arguments.record:  # At once, so that a run that is cut short keeps its finished suites.
            _record(suite, finished, arguments)
    if not outcomes:
        say(
            f"No shape matches {arguments.only.pattern!r}."
            if arguments.suites
            else "None of those is a headline suite."
        )
        return 2
    say(f"\n== summary ({time.perf_counter() - start:.0f} s)")
    for outcome in outcomes:
        say(outcome.summary)
    if arguments.record:
        _write_pages()
    return int(any(outcome.failed for outcome in outcomes))


if __name__ == "__main__":
    raise SystemExit(main())
