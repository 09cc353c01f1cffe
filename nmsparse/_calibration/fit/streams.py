"""Running every batch through a module again for each stage, with a cache of the outputs that are final."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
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
class Budget:
    """The bytes that cached outputs may still take. What does not fit is computed again."""

    left: int


class _OutputCache:
    """For one batch, the outputs of the outermost submodules that ran before any unpruned weight."""

    def __init__(self, modules: Collection[nn.Module], budget: Budget) -> None:
        self._modules, self._budget = modules, budget
        self._outputs: dict[nn.Module, Any] = {}

    def recalling(self, may_keep: Callable[[], bool]) -> AbstractContextManager[None]:
        """For one run, which skips the submodules whose outputs are kept."""
        called: list[nn.Module] = []

        def call(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if module in called:  # only its first call is kept
                return forward(*args, **kwargs)
            called.append(module)
            if module in self._outputs:
                return copied(self._outputs[module])
            start = len(called)
            output = forward(*args, **kwargs)
            if may_keep() and all(leaf is None or torch.is_tensor(leaf) for leaf in tree_leaves(output)):
                self._keep(module, output, [each for each in called[start:] if each in self._outputs])
            return output

        return override_forward({module: partial(call, module) for module in self._modules})

    def _keep(self, module: nn.Module, output: Any, inner: list[nn.Module]) -> None:
        """In place of the outputs of the `inner` modules, if it fits."""
        growth = _bytes_in(output) - _bytes_in([self._outputs[each] for each in inner])
        if growth <= self._budget.left:
            self._budget.left -= growth
            for each in inner:
                del self._outputs[each]
            self._outputs[module] = copied(output)


class Stream:
    """`count` batches on their way through a part of `model` that holds `tensors`.

    `run(number)` calls that part on one of them.
    """

    def __init__(
        self, model: nn.Module, tensors: State, run: Callable[[int], Any], count: int, device: torch.device
    ) -> None:
        self.tensors, self.count, self.device = tensors, count, device
        self._model, self._run = model, run
        self.remember((), Budget(0))

    def replace(self, others: State) -> None:
        self.tensors = replaced(self.tensors, others)

    def remember(self, modules: Collection[nn.Module], budget: Budget) -> None:
        """From now on keep these submodules' outputs once they are final, and forget all others."""
        self._caches = [_OutputCache(modules, budget) for _ in range(self.count)]

    def hook(self, number: int, finder: MatmulFinder, stage: Stage) -> Hook:
        """Run a batch as far as the stage needs. `finder` has the weights that are not pruned yet."""
        hook = Hook(finder, stage)
        with self._caches[number].recalling(lambda: hook.is_before_weights), suppress(Stop), hook:
            self._call(number)
        return hook

    def output(self, number: int, *, afresh: bool = False) -> Any:
        # Watched like the other runs, since PyTorch then fuses less, and so rounds differently.
        idle = Hook(MatmulFinder({}, {}), Stage([]))
        with nullcontext() if afresh else self._caches[number].recalling(lambda: False), idle:
            return self._call(number)

    def trace(self, finder: MatmulFinder) -> tuple[Trace, Any]:
        """Watch the first batch's whole run, and return its output too."""
        with Trace(finder) as trace:
            return trace, self._call(0)

    def _call(self, number: int) -> Any:
        return_freed_memory()
        with override_tensors(self._model, self.tensors), seeded(number, self.device):
            return self._run(number)


def _bytes_in(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(tensors))
