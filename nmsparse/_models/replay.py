"""Advancing many windows through one block before the next, which the model's own forward cannot do."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from .runner import Runner

_TOLERANCE = 1e-4  # of the largest value: the same operations run, though a GPU may add in another order


class _Recorded(Exception):
    """Ends a forward pass at the last block, before the head's large product."""


class Replay:
    """The hidden states of some windows of tokens, and what the model passes to each block beside them."""

    def __init__(self, runner: Runner, windows: torch.Tensor, output_lengths: dict[str, int]) -> None:
        """`output_lengths` has the length of the tuple that each block returns, or 0 for a lone tensor."""
        self._runner, self._output_lengths = runner, output_lengths
        self._hidden: list[torch.Tensor] = []
        self._arguments: dict[str, list[tuple[tuple[Any, ...], dict[str, Any]]]] = {
            name: [] for name in runner.blocks
        }
        for tokens in runner.batches(windows):
            with suppress(_Recorded):
                runner.forward(tokens, self._record)

    def outputs(self, name: str) -> Iterator[torch.Tensor]:
        """Run the named block, whose tensors the model must hold, on each batch."""
        for hidden, (args, kwargs) in zip(self._hidden, self._arguments[name], strict=True):
            with torch.no_grad():
                # A copy, because some blocks add to their input in place.
                output = self._runner.blocks[name](hidden.clone(), *args, **kwargs)
            yield _hidden_in(output)

    def advance(self, name: str) -> None:
        for number, hidden in enumerate(self.outputs(name)):
            self._hidden[number] = hidden

    def _record(
        self, name: str, _: Callable[..., Any], hidden: torch.Tensor, /, *args: Any, **kw: Any
    ) -> Any:
        """Note the first block's input and every block's arguments, without running the blocks."""
        first, last = next(iter(self._arguments)), next(reversed(self._arguments))
        if name == first:
            self._hidden.append(hidden)
        elif not torch.allclose(hidden, self._hidden[-1], rtol=0, atol=0, equal_nan=True):
            raise self._runner.refusal("changes the hidden state between its blocks")
        self._arguments[name].append((args, kw))
        if name == last:
            raise _Recorded
        length = self._output_lengths[name]
        return (hidden, *[None] * (length - 1)) if length else hidden


def start_replay(runner: Runner, windows: torch.Tensor) -> Replay:
    """A replay of the windows, once one of the first window has matched the model's own forward."""
    with runner.holding(runner.load(None)):
        expected, output_lengths = _own_outputs(runner, windows[:1])
        trial = Replay(runner, windows[:1], output_lengths)
        for name in runner.blocks:
            with runner.holding(runner.load(name)):
                # Twice, as calibration does: a block may change the arguments that it is given.
                (found,) = trial.outputs(name)
                trial.advance(name)
            if not _agree(found, expected.pop(name)):
                raise runner.refusal(f"gives {name} more than the hidden state of the block before it")
        return Replay(runner, windows, output_lengths)


def _own_outputs(runner: Runner, window: torch.Tensor) -> tuple[dict[str, torch.Tensor], dict[str, int]]:
    """What each block returns in the model's own forward: the hidden state, and the tuple's length."""
    hidden, lengths = {}, {}

    def watch(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name in hidden:
            raise runner.refusal("runs its blocks more than once")
        if not args or not isinstance(args[0], torch.Tensor):
            raise runner.refusal("does not pass the hidden state to its blocks as their first argument")
        output = runner.run_block(name, forward, *args, **kwargs)
        hidden[name] = _hidden_in(output).to("cpu", copy=True)
        lengths[name] = 0 if isinstance(output, torch.Tensor) else len(output)
        return output

    runner.forward(runner.batches(window)[0], watch)
    if list(hidden) != list(runner.blocks):
        raise runner.refusal("does not run all its blocks in order")
    return hidden, lengths


def _hidden_in(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    margin = _TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
    return found.shape == expected.shape and torch.allclose(found.cpu(), expected, 0, margin, equal_nan=True)
