"""Where the driver's results go. `in_memory` puts them into the model, and a checkpoint's job into files."""

import abc
from collections.abc import Collection, Mapping

from .._core.bundle import Pruned
from ..torch._state import State
from .fit.layerwise import Result
from .snapshots import Snapshots


class Output(Snapshots, abc.ABC):
    """All names are the model's own."""

    def resume(self) -> Collection[str]:
        """The weights that an interrupted run has pruned."""
        return ()

    @abc.abstractmethod
    def write(self, block: str, results: Mapping[str, Result]) -> None:
        """Take a block's pruned weights. Dense weights that later work compares with must stay unchanged."""

    @abc.abstractmethod
    def read_dense(self, names: Collection[str]) -> State:
        """Those of a block's tensors that are pruned already: by an earlier run, or as another block's."""

    @abc.abstractmethod
    def read_pruned(self) -> Mapping[str, Pruned]:
        """All that was written, for distillation to start from."""

    @abc.abstractmethod
    def write_distilled(self, pruned: Mapping[str, Pruned]) -> None:
        """Take these in place of all that was written."""
