"""Advancing many windows through one block before the next, which the model's own forward cannot do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ...torch._state import override_tensors
from ..memory import is_out_of_memory
from .outputs import agree
from .runner import Refusal, Runner
from .stages import Stop
from .structure import Stack

Outline = dict[str, tuple[bool, ...] | None]
"""For each block that runs: which items of its output are not None, or None if that is a lone tensor."""


@dataclass(frozen=True)
class _Item:
    """Stands for an item of a block's output that is not computed yet. The hidden state has no block."""

    block: str | None
    place: int = 0


_HIDDEN = _Item(None)


@dataclass
class _Batch:
    """Each block's arguments by place or keyword, the items that they await, and each stack's output."""

    tokens: torch.Tensor
    arguments: dict[str, dict[int | str, Any]] = field(default_factory=dict)
    items: dict[_Item, Any] = field(default_factory=dict)
    finished: dict[str, Any] = field(default_factory=dict)


class Replay:
    """Some windows of tokens, stopped before a block, and what the model passes to the blocks to come."""

    def __init__(self, runner: Runner, groups: Sequence[torch.Tensor], outline: Outline) -> None:
        """The windows of a group have one length."""
        self._runner, self._outline = runner, outline
        self._batches = [_Batch(tokens) for windows in groups for tokens in runner.batches(windows)]
        self._stack: list[str] = []

    def __len__(self) -> int:
        return len(self._batches)

    def enter(self, stack: Stack) -> None:
        """Run the model up to this stack's first block, inside `Runner.outside`."""
        self._stack = [name for name in stack if name in self._outline]
        for batch in self._batches:
            with suppress(Stop):
                self._runner.forward(batch.tokens, partial(self._record, batch))

    def run(self, name: str, number: int) -> Any:
        """Call the next block, whose tensors the model must hold, on one batch."""
        if name not in self._outline:
            return None
        batch = self._batches[number]
        # A copy, because some blocks add to their input in place.
        items = batch.items | {_HIDDEN: batch.items[_HIDDEN].clone()}
        given: dict[Any, Any] = {
            k: items[v] if isinstance(v, _Item) else v for k, v in batch.arguments[name].items()
        }
        args = [given.pop(key) for key in list(given) if isinstance(key, int)]
        return self._runner.blocks[name](*args, **given)

    def advance(self, name: str, number: int, output: Any) -> None:
        """Move one batch past the block that gave this output."""
        if name not in self._outline:
            return
        batch = self._batches[number]
        del batch.arguments[name]
        if name == self._stack[-1]:
            batch.items, batch.finished = {}, batch.finished | dict.fromkeys(self._stack, output)
            return
        before, after = batch.items[_HIDDEN], _hidden_in(output)
        if self._outline[name]:
            batch.items |= {_Item(name, place): item for place, item in enumerate(output)}
        awaited = {v for each in batch.arguments.values() for v in each.values() if isinstance(v, _Item)}
        batch.items = {key: batch.items[key] for key in awaited & batch.items.keys()}
        # In place: the heap does not reuse the holes that the old states would leave.
        is_alike = (before.shape, before.dtype) == (after.shape, after.dtype)
        batch.items[_HIDDEN] = before.copy_(after) if is_alike else after.clone()

    def _record(self, batch: _Batch, name: str, _: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Note the first block's input and every block's arguments, without running the blocks."""
        if name in batch.finished:
            return batch.finished[name]
        arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        key = next(key for key, value in arguments.items() if torch.is_tensor(value))
        hidden, batch.arguments[name] = arguments[key], arguments | {key: _HIDDEN}
        if name == self._stack[0]:
            batch.items = {_HIDDEN: hidden.clone()}
        elif hidden.shape != (first := batch.items[_HIDDEN]).shape or not hidden.allclose(first, 0, 0, True):
            raise self._runner.refusal("changes the hidden state between its blocks")
        if name == self._stack[-1]:
            raise Stop  # before the head's large product
        if (present := self._outline[name]) is None:
            return hidden
        return hidden, *(_Item(name, place) if present[place] else None for place in range(1, len(present)))


def check_replay(runner: Runner, window: torch.Tensor) -> Outline:
    """Replay one window, and compare each block's output with that in the model's own forward."""
    with runner.outside():
        with _as_refusal(Refusal, f"{type(runner.model).__name__} fails on text alone"):
            expected, outline = _own_outputs(runner, window)
        trial = Replay(runner, [window], outline)
        for stack in runner.stacks:
            with _as_refusal(runner.refusal, "computes between its blocks"):
                trial.enter(stack)
            for name in (name for name in stack if name in outline):
                reason = f"gives {name} more than the outputs of the blocks before it"
                with (
                    override_tensors(runner.model, runner.load_wide(name)),
                    _as_refusal(runner.refusal, reason),
                ):
                    # Twice, as calibration does: a block may change the arguments that it is given.
                    trial.run(name, 0)
                    output = trial.run(name, 0)
                if not agree(_hidden_in(output), expected.pop(name)):
                    raise runner.refusal(reason)
                trial.advance(name, 0, output)
    return outline


def _own_outputs(runner: Runner, window: torch.Tensor) -> tuple[dict[str, torch.Tensor], Outline]:
    """What each block returns in the model's own forward: the hidden state, and the output's outline."""
    hidden: dict[str, torch.Tensor] = {}
    outline: Outline = {}

    def watch(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name in hidden:
            raise runner.refusal("runs its blocks more than once")
        output = runner.run_block(name, forward, *args, **kwargs)
        if not torch.is_tensor(output) and not isinstance(output, tuple | list):
            raise runner.refusal(f"has blocks that return a {type(output).__name__}")
        hidden[name] = _hidden_in(output).to("cpu", copy=True)
        outline[name] = None if torch.is_tensor(output) else tuple(item is not None for item in output)
        return output

    runner.forward(window, watch)
    runs_each_stack = all(stack.keys() & hidden.keys() for stack in runner.stacks)
    if not runs_each_stack or list(hidden) != [name for name in runner.blocks if name in hidden]:
        raise runner.refusal("does not call its blocks in order")
    return hidden, outline


@contextmanager
def _as_refusal(refusal: Callable[[str], Refusal], reason: str) -> Iterator[None]:
    """Whatever the model's own code raises, as a refusal."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Refusal | OSError) or is_out_of_memory(error):
            raise
        raise refusal(f"{reason} ({type(error).__name__}: {error})") from error


def _hidden_in(output: Any) -> torch.Tensor:
    return output if torch.is_tensor(output) else output[0]
