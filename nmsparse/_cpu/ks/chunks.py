"""The items of work that threads claim: one component of one chunk of the batch."""

from typing import Any, NamedTuple

from ..._core.arrays import serving_torch
from ..runtime.jit import inline
from ..runtime.parallel import parallel_for
from ..runtime.threads import MAX_CYCLES_PER_PART, thread_count

# A product's chunks: enough that the threads end together, and each long enough to prefetch within it.
_PER_THREAD, _MIN_CYCLES = 8, 200_000


class Chunks(NamedTuple):
    """``number`` chunks of ``length`` vectors, from the vector ``begin`` on."""

    number: int
    length: int
    begin: int
    regions: int  # It divides ``number``. Consecutive items lie in different regions of the batch.
    sums_pitch: int  # In bytes, between the chunks' own sums of dw.


def for_product(batch: int, block: int, components: int, cycles: float) -> tuple[int, ...]:
    """The fields of :class:`Chunks` for a product, which gives the same bits however it is cut.

    Each thread starts in a region of its own. Two that met on a fresh page of the result would both clear it.
    """
    blocks = -(-batch // block)
    wanted = max(min(_PER_THREAD * thread_count(), cycles // _MIN_CYCLES), cycles // MAX_CYCLES_PER_PART, 1)
    regions = min(thread_count(), blocks, int(wanted))
    each = -(-blocks // (regions * -(-int(wanted) // (components * regions))))
    return -(-blocks // (each * regions)) * regions, each * block, 0, regions, 0


def run_chunks(kernel: Any, operands: tuple[Any, ...], components: int, cycles: float, memory: int) -> None:
    """Run a kernel whose first operand is the fields of :class:`Chunks`.

    Only tensors get PyTorch's threads. Between NumPy's calls, those would wait for BLAS's to stop spinning.
    """
    parallel_for(kernel, operands, components * operands[0][0], cycles, memory, serving_torch)


@inline
def locate(item: int, chunks: Chunks, batch: int) -> tuple[int, int, int, int]:
    """An item's component, the offset of its sums, its first vector and the one after its last."""
    component, turn = item // chunks.number, item % chunks.number
    index = turn % chunks.regions * (chunks.number // chunks.regions) + turn // chunks.regions
    start = chunks.begin + index * chunks.length
    return component, index * chunks.sums_pitch, start, min(start + chunks.length, batch)
