"""The one description of how a weight is compressed, from the command line to the kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .checks import check_pattern


class Scheme(NamedTuple):
    """At most ``n`` of every ``m`` weights of a row are kept; if ``transposable``, of a column too."""

    n: int
    m: int
    transposable: bool = True

    def __str__(self) -> str:
        return f"{'transposable' if self.transposable else 'ordinary'} {self.n}:{self.m}"

    @property
    def kind(self) -> str:
        """The key under which the solver, the stored encoding and the layer of such a weight are listed."""
        return "packed"

    def obstacle(self, shape: Sequence[int]) -> str | None:
        """Why a layer of the shape (out, in) cannot have this scheme, or None if it can."""
        (outputs, inputs), m = shape, self.m
        if self.transposable and (outputs % m or inputs % m):
            return f"{outputs}x{inputs} does not divide into {m}x{m} blocks"
        return f"{inputs} inputs do not divide into groups of {m}" if inputs % m else None


def check_scheme(n: Any, m: Any, transposable: Any) -> Scheme:
    """A :class:`Scheme` from a caller's arguments."""
    return Scheme(*check_pattern(n, m), bool(transposable))
