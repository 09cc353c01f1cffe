"""The output of `prune_model`: the model's own parameters."""

from collections import Counter
from collections.abc import Collection, Mapping

import torch

from .._core.bundle import Pruned
from ..torch._state import State
from .choice import Errors
from .fit.layerwise import Result
from .output import Output
from .trace.runner import Runner


class InMemory(Output):
    """A weight waits for `finish` if distillation or another block still needs its dense values."""

    def __init__(self, runner: Runner, errors: Errors, *, is_distilled: bool) -> None:
        self._tensors, self._errors, self._is_distilled = runner.in_blocks, errors, is_distilled
        self._uses = Counter(map(id, self._tensors.values()))
        self._waiting: dict[str, Pruned] = {}

    def write(self, block: str, results: Mapping[str, Result]) -> None:
        for name, result in results.items():
            self._errors.record(name, result)
            if self._is_distilled or self._uses[id(self._tensors[name])] > 1:
                self._waiting[name] = result.pruned.map(torch.Tensor.cpu)
            else:
                self._install(name, result.pruned)

    def read_dense(self, names: Collection[str]) -> State:
        done = {id(self._tensors[name]): pruned for name, pruned in self._waiting.items()}
        return {name: done[key].to_dense() for name in names if (key := id(self._tensors[name])) in done}

    def read_pruned(self) -> Mapping[str, Pruned]:
        return self._waiting

    def write_distilled(self, pruned: Mapping[str, Pruned]) -> None:
        self._waiting = dict(pruned)

    def finish(self) -> None:
        for name, pruned in self._waiting.items():
            self._install(name, pruned)

    def _install(self, name: str, pruned: Pruned) -> None:
        self._tensors[name].detach().copy_(pruned.to_dense())
