"""Products and gradients that need no transposition: the lines run along the features of each vector.

A factor's d values of one (i, k) are adjacent. If they fill part of a line, they are one group of the dense
product, and a line of outputs holds several j. Otherwise each whole line of them, a *d-slice*, is a
product of its own. A block of vectors goes through the steps from ``in_place_plans.py``. Sizes are in bytes.
"""

from typing import Any, NamedTuple

from numba import int64, uint8

from ..runtime.jit import helper, inline
from ..runtime.parallel import parallel_kernel
from ..runtime.prefetching import QUEUE_FIELDS, enqueue, reset_queue
from ..runtime.processor import LINE_BYTES
from ..runtime.records import call_routine, read_record
from ..runtime.simd import load, local, pointer, store
from .chunks import Chunks, locate

ARRAYS = 3
"""A step numbers its matrices: x, then y or dy, then dx, and from here on those in scratch memory."""

NOTHING = -1


class Schedule(NamedTuple):
    """The start of a description. A :class:`Rows` for each array follows it, and then the steps."""

    batch: int
    block: int  # vectors
    steps: int
    prefetches: int  # during a block
    pitch: int  # of the matrices in scratch memory
    staging: int  # where the room for copied lines starts, after those


class Rows(NamedTuple):
    """One component of an array's vectors. Those of a half type go through a copy, by ``halves.py``."""

    pitch: int
    length: int
    reader: int = 0
    writer: int = 0
    copy: int = 0  # its place in scratch memory
    format: int = 0
    d: int = 0


class Step(NamedTuple):
    """Multiply ``source`` by one component of a factor, and add its products with ``partner`` to ``sums``.

    Going backward, the factor is a transpose, and ``partner`` holds what the forward pass gave it.
    """

    source: int
    target: int
    partner: int
    weights: int  # The index of an address, like ``sums``; either may be NOTHING.
    sums: int
    routine: int
    a: int  # runs of blocks
    joined: int  # blocks in a run, each of one panel unless it is alone
    b: int
    c: int
    width: int  # of d values
    d_slices: int
    lines: int  # of a block's outputs in one d-slice
    panels: int  # of a run
    panel_lines: int
    last_lines: int
    depth: int  # So many inputs of a block are taken at a time.
    copies_source: int
    copies_partner: int


_SCHEDULE_FIELDS, _ROWS_FIELDS = len(Schedule._fields), len(Rows._fields)


@helper
def _copied(room: int, start: int, pitch: int, stride: int, count: int, lines: int) -> tuple[int, int]:
    """The address and pitch of a copy of the vectors' lines, aligned and spread over the cache's sets."""
    copy_pitch = (lines | 1) * LINE_BYTES
    for vector in range(count):
        to, at = pointer(room + vector * copy_pitch, uint8), pointer(start + vector * pitch, uint8)
        for line in range(lines):
            store(to + line * LINE_BYTES, load(at + line * stride, LINE_BYTES))
    return room, copy_pitch


@inline
def _multiply_d_slice(
    step: Step, matrices: Any, count: int, weights: int, sums: int, room: int, ahead: Any
) -> None:
    """One d-slice of one run of blocks."""
    (source, source_pitch), (target, target_pitch), (partner, partner_pitch) = matrices
    c, width, panel = step.c, step.width, step.panel_lines * LINE_BYTES
    panels, stride = (step.panels, step.panel_lines, step.last_lines), max(width, LINE_BYTES)
    target_panel = step.panel_lines * stride
    sums_panel = c * target_panel if step.joined > 1 else target_panel
    if sums and step.copies_partner:
        partner, partner_pitch = _copied(
            room, partner, partner_pitch, stride, count, step.joined * step.lines
        )
        room += count * partner_pitch
    for k in range(0, c, step.depth):
        depth, left, pitch, spacing = min(step.depth, c - k), source + k * width, source_pitch, width
        if step.copies_source:
            (left, pitch), spacing = _copied(room, left, pitch, width, count, depth), LINE_BYTES
        left_panel = c * spacing if step.joined > 1 else 0
        if weights:
            inputs, right = (left, left_panel, pitch, spacing), (weights + k * panel, c * panel, panel)
            to = target, target_panel, target_pitch, stride, 0
            call_routine(step.routine, ((count, depth), panels, inputs, right, to, (k, ahead)))
        if sums:
            turned, right = (left, left_panel, spacing, pitch), (partner, panel, partner_pitch)
            to = sums + k * step.b * width, sums_panel, step.b * width, stride, 0
            call_routine(step.routine, ((depth, count), panels, turned, right, to, (1, ahead)))


@inline
def _take_step(
    step: Step, matrices: Any, component: int, count: int, places: Any, room: int, ahead: Any
) -> None:
    (source, source_pitch), (target, target_pitch), (partner, partner_pitch) = matrices
    (weights, sums), d_slice_bytes = places, step.panels * step.c * step.panel_lines * LINE_BYTES
    for i in range(step.a):
        run, length = component * step.a + i, step.joined * step.width
        for d_slice in range(step.d_slices):
            inputs = i * step.c * length + d_slice * LINE_BYTES
            outputs = i * step.b * length + d_slice * LINE_BYTES
            its_target, its_partner = (target + outputs, target_pitch), (partner + outputs, partner_pitch)
            its_weights = weights + (run * step.d_slices + d_slice) * d_slice_bytes if weights else 0
            its_sums = sums + run * step.c * step.b * length + d_slice * LINE_BYTES if sums else 0
            parts = (source + inputs, source_pitch), its_target, its_partner
            _multiply_d_slice(step, parts, count, its_weights, its_sums, room, ahead)


@inline
def _matrix(index: int, starts: Any, arrays: Any, memory: int, schedule: Schedule) -> tuple[int, int]:
    if 0 <= index < ARRAYS:
        rows = read_record(Rows, arrays, index)
        return (
            (memory + rows.copy, schedule.pitch)
            if rows.reader or rows.writer
            else (starts[index], rows.pitch)
        )
    return memory + (index - ARRAYS) * schedule.block * schedule.pitch, schedule.pitch


@inline
def _convert(routine: int, rows: Rows, start: int, count: int, memory: int, schedule: Schedule) -> None:
    if routine:
        places = start, rows.pitch, memory + rows.copy, schedule.pitch
        call_routine(routine, (places, (count, rows.length >> 1, rows.format, rows.d)))


@parallel_kernel
def run_steps(item: int, memory: int, chunks: Any, description: int, addresses: int) -> None:
    """Take one component of a chunk of vectors through the steps, a block at a time."""
    schedule, places = read_record(Schedule, pointer(description, int64), 0), pointer(addresses, int64)
    arrays = pointer(description, int64) + _SCHEDULE_FIELDS
    component, sums_offset, start, stop = locate(item, Chunks(*chunks), schedule.batch)
    starts, ahead = local(int64, 1, ARRAYS), local(int64, 1, QUEUE_FIELDS)
    for first in range(start, stop, schedule.block):
        count = min(schedule.block, stop - first)
        upcoming = min(schedule.block, stop - first - count)
        reset_queue(ahead, description)
        for index in range(ARRAYS - 1, -1, -1):
            rows = read_record(Rows, arrays, index)
            starts[index] = places[index] + first * rows.pitch + component * rows.length
            if places[index]:
                following = starts[index] + count * rows.pitch
                enqueue(ahead, following, rows.length, rows.pitch, upcoming, schedule.prefetches)
                _convert(rows.reader, rows, starts[index], count, memory, schedule)
        for index in range(schedule.steps):
            step = read_record(Step, arrays + ARRAYS * _ROWS_FIELDS, index)
            matrices = (
                _matrix(step.source, starts, arrays, memory, schedule),
                _matrix(step.target, starts, arrays, memory, schedule),
                _matrix(step.partner, starts, arrays, memory, schedule),
            )
            weights = places[step.weights] if step.weights != NOTHING else 0
            sums = places[step.sums] + sums_offset if step.sums != NOTHING else 0
            _take_step(step, matrices, component, count, (weights, sums), memory + schedule.staging, ahead)
        for index in range(ARRAYS):
            if places[index]:
                rows = read_record(Rows, arrays, index)
                _convert(rows.writer, rows, starts[index], count, memory, schedule)
