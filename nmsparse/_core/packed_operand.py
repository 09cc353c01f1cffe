"""A packed matrix as a back end gets it."""

from typing import NamedTuple

from .arrays import Array
from .scheme import Scheme


class Packed(NamedTuple):
    """A packed matrix W of ``len(values)`` rows, as docs/packed.md describes it.

    Its arrays have the right shapes, but the bitmap may hold anything. Results are then unspecified, yet no
    kernel leaves its arrays. No result depends on a slot of ``values`` that the bitmap leaves unused.
    A function that plans gets the layouts of the two arrays in their place.
    """

    values: Array
    bitmap: Array
    columns: int
    scheme: Scheme
