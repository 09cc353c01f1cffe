"""A pruned weight as one bundle of named arrays, from the solver through staging to the file."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from .arrays import Array


@dataclass(frozen=True)
class Pruned:
    """A ``weight`` that is zero outside its ``mask``. A kept weight may be zero too, so the mask is needed.

    A kind of weight with further arrays is a subclass, which overrides the methods that those take part in.
    Only a single matrix can be of such a kind, while ``weight`` and ``mask`` may have any shape.
    """

    weight: Array
    mask: Array

    def arrays(self) -> dict[str, Array]:
        return dict(vars(self))

    def map(self, function: Callable[[Array], Array]) -> Self:
        """With each array converted, as to another device or framework."""
        return type(self)(**{name: function(array) for name, array in self.arrays().items()})

    def to_dense(self) -> Array:
        """What the layer multiplies by."""
        return self.weight

    @property
    def T(self) -> Self:
        return type(self)(self.weight.T, self.mask.T)

    def divide_columns(self, scales: Array) -> Self:
        return type(self)(self.weight / scales, self.mask)

    def split_rows(self, lengths: Sequence[int]) -> list[Self]:
        """The layers that were stacked, to be pruned as one matrix."""
        bounds = itertools.pairwise([0, *itertools.accumulate(lengths)])
        return [type(self)(self.weight[start:stop], self.mask[start:stop]) for start, stop in bounds]
