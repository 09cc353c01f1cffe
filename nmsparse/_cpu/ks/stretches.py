"""The items of work that threads claim: one section of one stretch of the batch."""

from typing import Any, NamedTuple

from ..._core.arrays import serving_torch
from ..runtime.jit import inline
from ..runtime.team import run_on_team
from ..runtime.threads import MAX_CYCLES_PER_PART, thread_count

# A product's stretches: enough that the threads end together, and each long enough to prefetch within it.
_PER_THREAD, _MIN_CYCLES = 8, 200_000


class Stretches(NamedTuple):
    """``number`` stretches of ``length`` vectors, from the vector ``begin`` on."""

    number: int
    length: int
    begin: int
    regions: int  # It divides ``number``. Consecutive items lie in different regions of the batch.
    sums_pitch: int  # In bytes, between the stretches' own sums of dw.


def for_product(batch: int, block: int, sections: int, cycles: float) -> tuple[int, ...]:
    """The fields of :class:`Stretches` for a product, which gives the same bits however it is cut.

    Each thread starts in a region of its own. Two that met on a fresh page of the result would both clear it.
    """
    blocks = -(-batch // block)
    wanted = max(min(_PER_THREAD * thread_count(), cycles // _MIN_CYCLES), cycles // MAX_CYCLES_PER_PART, 1)
    regions = min(thread_count(), blocks, int(wanted))
    each = -(-blocks // (regions * -(-int(wanted) // (sections * regions))))
    return -(-blocks // (each * regions)) * regions, each * block, 0, regions, 0


def run_stretches(kernel: Any, operands: tuple[Any, ...], sections: int, cycles: float, memory: int) -> None:
    """Run a kernel whose first operand is the fields of :class:`Stretches`.

    Only tensors get PyTorch's threads. Between NumPy's calls, those would wait for BLAS's to stop spinning.
    """
    run_on_team(kernel, operands, sections * operands[0][0], cycles, memory, serving_torch)


@inline
def locate(item: int, stretches: Stretches, batch: int) -> tuple[int, int, int, int]:
    """An item's section, the offset of its sums, its first vector and the one after its last."""
    section, turn = item // stretches.number, item % stretches.number
    index = turn % stretches.regions * (stretches.number // stretches.regions) + turn // stretches.regions
    start = stretches.begin + index * stretches.length
    return section, index * stretches.sums_pitch, start, min(start + stretches.length, batch)
