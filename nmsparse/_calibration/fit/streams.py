"""Running every batch through a module again for each stage, without redoing what is settled."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ...torch._compat import tree_leaves
from ...torch._state import State, override_tensors, replaced
from ..memory import return_freed_memory
from ..trace.matmuls import MatmulFinder
from ..trace.modes import override_forward, seeded
from ..trace.outputs import copied, tensors_in
from ..trace.stages import Hook, Stage, Stop, Trace


@dataclass
class Allowance:
    """The bytes that settled outputs may still take. What does not fit is computed again."""

    left: int


class _Memo:
    """For one batch, the outputs of the outermost submodules that ran before any unpruned weight."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._outputs: dict[nn.Module, Any] = {}
        self._called: list[nn.Module] = []
        self._is_settled = False

    def start(self, *, keeps: bool) -> None:
        self._called, self._is_settled = [], keeps

    def unsettle(self) -> None:
        self._is_settled = False

    def call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if module in self._called:  # only its first call is kept
            return forward(*args, **kwargs)
        self._called.append(module)
        if module in self._outputs:
            return copied(self._outputs[module])
        start = len(self._called)
        output = forward(*args, **kwargs)
        if self._is_settled and all(leaf is None or torch.is_tensor(leaf) for leaf in tree_leaves(output)):
            inner = [each for each in self._called[start:] if each in self._outputs]
            growth = _bytes_in(output) - _bytes_in([self._outputs[each] for each in inner])
            if growth <= self._allowance.left:
                self._allowance.left -= growth
                for each in inner:
                    del self._outputs[each]
                self._outputs[module] = copied(output)
        return output


class Stream:
    """`count` batches on their way through a part of `model` that holds `tensors`.

    `run(number)` calls that part on one of them.
    """

    def __init__(
        self, model: nn.Module, tensors: State, run: Callable[[int], Any], count: int, device: torch.device
    ) -> None:
        self.tensors, self.count, self.device = tensors, count, device
        self._model, self._run = model, run
        self.remember((), Allowance(0))

    def replace(self, others: State) -> None:
        self.tensors = replaced(self.tensors, others)

    def remember(self, modules: Collection[nn.Module], allowance: Allowance) -> None:
        """From now on keep these submodules' outputs once they are settled, and forget all others."""
        self._modules, self._memos = modules, [_Memo(allowance) for _ in range(self.count)]

    def hook(self, number: int, finder: MatmulFinder, stage: Stage) -> Hook:
        """Run a batch as far as the stage needs. `finder` has the weights that are not pruned yet."""
        hook = Hook(finder, stage, self._memos[number].unsettle)
        with self._recalling(number, keeps=True), suppress(Stop), hook:
            self._call(number)
        return hook

    def output(self, number: int, *, afresh: bool = False) -> Any:
        # Watched like the other runs, since PyTorch then fuses less, and so rounds differently.
        idle = Hook(MatmulFinder({}, {}), Stage([]), lambda: None)
        with nullcontext() if afresh else self._recalling(number, keeps=False), idle:
            return self._call(number)

    def trace(self, finder: MatmulFinder) -> tuple[Trace, Any]:
        """Watch the first batch's whole run, and return its output too."""
        with Trace(finder) as trace:
            return trace, self._call(0)

    def _call(self, number: int) -> Any:
        return_freed_memory()
        with override_tensors(self._model, self.tensors), seeded(number, self.device):
            return self._run(number)

    @contextmanager
    def _recalling(self, number: int, *, keeps: bool) -> Iterator[None]:
        memo = self._memos[number]
        memo.start(keeps=keeps)
        with override_forward({module: partial(memo.call, module) for module in self._modules}):
            yield


def _bytes_in(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(tensors))
