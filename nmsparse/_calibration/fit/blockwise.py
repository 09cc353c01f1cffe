"""Calibrated pruning of a Hugging Face model, a block at a time."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

import torch

from ...pruning.pruner import Pruner
from ...torch._state import State, replaced, widen_all
from ..memory import WIDE, MemoryNeed, spare_memory, wide_bytes
from ..trace.modes import evaluating
from ..trace.replay import Outline, Replay
from ..trace.runner import Runner
from ..trace.weights import Weight
from .layerwise import Calibrator, Result
from .streams import Stream


def calibration_need(
    runner: Runner, tokens: int, weights: Mapping[str, Weight], pruner: Pruner
) -> MemoryNeed:
    """The hidden states of each stream, the largest block dense and pruned, and the largest solve."""
    width = getattr(runner.model.config.get_text_config(), "hidden_size", 0)
    block = max(wide_bytes(runner.parts[name].values()) for name in runner.blocks)
    solve = max(each.gram_values(copies=1 + 3 * pruner.moves_weights) for each in weights.values())
    min_bytes = ((1 + pruner.moves_weights) * tokens * width + solve) * WIDE + 2 * block
    return MemoryNeed("calibration", min_bytes, runner.device, "use fewer or shorter windows")


def prune_blocks(
    runner: Runner,
    outline: Outline,
    groups: Sequence[torch.Tensor],
    weights: Mapping[str, Weight],
    pruner: Pruner,
    pruned_already: Callable[[Collection[str], torch.device], State],
    on_weight: Callable[[str], None],
) -> Iterator[tuple[str, dict[str, Result]]]:
    """Yield each block that has some of the `weights`, with those pruned. The model is not changed.

    The `groups` of windows run through the pruned blocks and the dense ones, whose outputs are the target.
    `pruned_already` gives those of a block's tensors that are not to be taken from the runner.
    """
    if not weights:
        return
    need, left = calibration_need(runner, sum(map(torch.numel, groups)), weights, pruner), dict(weights)
    replays = [Replay(runner, groups, outline) for _ in range(1 + pruner.moves_weights)]

    def pass_block(block: str, own: Mapping[str, Weight]) -> dict[str, Result]:
        dense = runner.load_wide(block)
        pruned = replaced(dense, widen_all(pruned_already(dense, runner.device), runner.device))
        streams = [
            Stream(runner.model, tensors, partial(replay.run, block), len(replay), runner.device)
            for tensors, replay in ((pruned, replays[0]), (dense, replays[-1]))
        ]
        calibrator = Calibrator(own, pruner, streams, lambda name: runner.load(block, [name])[name])
        results = calibrator.run(runner.model, budget, on_weight) if own else {}
        for stream, replay in zip(streams, replays if left else (), strict=False):
            for number in range(len(replay)):
                replay.advance(block, number, stream.output(number))
        return results

    with need.met():
        budget = spare_memory(runner.device, need.min_bytes)
        for stack in runner.stacks:
            with runner.outside():
                for replay in replays:
                    replay.enter(stack)
            for block in stack:
                own = {name: left.pop(name) for name in runner.parts[block] if name in left}
                with evaluating(runner.model, runner.device):
                    results = pass_block(block, own)
                if results:
                    yield block, results
                if not left:
                    return
                del results  # before the next block is read
