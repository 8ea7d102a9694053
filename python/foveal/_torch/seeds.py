"""Keeps dropout's seed the same when a compiled backward pass recomputes the forward one.

Under an activation memory budget, torch's partitioner copies cheap nodes into the backward graph, random ones too. It
replays the generator's state only for nodes that are marked for recomputation, as a checkpoint marks them. Inductor
fuses its own random numbers into a node that loses the mark, so the seed comes from an operator that is opaque to it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy

from foveal._arrays import torch as adapter


@torch.library.custom_op("foveal::draw_seed", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _draw_seed(like: Tensor) -> Tensor:
    return adapter.draw_seed(like)


@_draw_seed.register_fake
def _empty_seed(like: Tensor) -> Tensor:
    return like.new_empty((), dtype=torch.int64)


def draw(like: Tensor) -> Tensor:
    # Once dynamo is done, torch 2.11 no longer says that it is compiling.
    compiling = torch.compiler.is_compiling() or torch._guards.CompileContext.try_get() is not None
    # vmap's `randomness` applies to torch's own draws alone.
    if not compiling or torch._C._are_functorch_transforms_active():
        return adapter.draw_seed(like)
    # Equal calls on equal arguments would be merged into one, but two results of `empty` never count as equal.
    seed: Tensor = torch.ops.foveal.draw_seed(torch.empty(0, device=like.device))
    return seed


def _recomputes_freely(node: torch.fx.Node) -> bool:
    config = torch._functorch.config
    annotations = {**node.meta, **node.meta.get("custom", {})}
    budgets = [value for key, value in annotations.items() if str(key).endswith("memory_budget")]
    return bool(config.aggressive_recomputation or min([config.activation_memory_budget, *budgets]) < 1)


def _random_sources(seed: Any) -> list[torch.fx.Node]:
    """The random nodes from which a seed is computed."""
    found, seen, waiting = [], set(), [seed] if isinstance(seed, torch.fx.Node) else []
    while waiting:
        node = waiting.pop()
        if node not in seen and isinstance(node.meta.get("val"), Tensor):
            seen.add(node)
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                found.append(node)
            else:
                waiting += node.all_input_nodes
    return found


def guard_against_recomputation(name: str, place: int) -> None:
    """For an operator that takes a seed tensor at that place among its arguments."""

    def trace(mode: Any, operator: Any, types: Any, arguments: Any, options: Any) -> Any:
        results = mode.__torch_dispatch__(operator, types, arguments, options)
        node = next((node for node in reversed(mode.tracer.graph.nodes) if node.target is operator), None)
        if node is None or not _recomputes_freely(node):
            return results
        for source in _random_sources(node.args[place]):
            if source.target is not torch.ops.foveal.draw_seed.default:
                raise NotImplementedError(
                    f"{name}: seed comes from {source.target} inside the graph, which the backward pass may draw anew "
                    "under an activation memory budget; leave it None, or draw it outside the compiled function"
                )
            source.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        return results

    torch.library.register_torch_dispatch(f"foveal::{name}", ProxyTorchDispatchMode, trace)
