"""The arithmetic of cutting a product into items and laying out their scratch memory."""

import math

from ..._core.arrays import Array
from ..runtime.floats import format_of
from ..runtime.processor import LINE_BYTES


def vector_fields(array: Array, address: int = 0) -> tuple[int, ...]:
    """The fields of ``Vectors`` for an array, or a layout, with one vector in each row."""
    return address, format_of(array.dtype), array.itemsize, *array.shape, *array.strides


def round_up(size: int, unit: int) -> int:
    """The least multiple of ``unit`` that is at least ``size``."""
    return -(-size // unit) * unit


def pitch_for(length: int) -> int:
    """A distance between rows that leaves room for whole words of bits, and uses all of a cache's sets."""
    return round_up(length, 64) + 16


def whole_groups(about: int, m: int) -> int:
    """A width of at least ``about`` that holds whole groups, and if that is cheap, whole words of bits."""
    unit = math.lcm(m, 64)
    return round_up(about, unit if 4 * unit <= about or unit == 64 else m)


def share_of(size: int, threads: int, least: int, most: int) -> int:
    """The length of an item, within bounds, that gives each thread the same number of them."""
    return max(least, -(-size // round_up(-(-size // most), threads)))


def lay_out(*sizes: int) -> tuple[list[int], int]:
    """The offsets of buffers with these sizes in bytes, each on a cache line, and their total."""
    offsets, total = [], 0
    for size in sizes:
        offsets.append(total)
        total += round_up(size, LINE_BYTES)
    return offsets, total
