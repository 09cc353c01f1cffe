"""Fixed networks of vector instructions: sorting across vectors, and transposing between them."""

from collections.abc import Iterator
from typing import Any

from numba import types

from .simd import I64, Vector, emit_call, emit_load, emit_store, primitive, shuffle

LANES = 8
"""Blocks solved abreast: lane b of every vector belongs to block b of a group."""


def merge_exchange(count: int) -> Iterator[tuple[int, int]]:
    """The comparators of Batcher's odd-even merge sort of ``count`` values, a power of two."""
    run = 1
    while run < count:
        gap = run
        while gap:
            for start in range(gap % run, count - gap, 2 * gap):
                for low in range(start, min(start + gap, count - gap)):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap
            gap //= 2
        run *= 2


def _emit_sorted(builder: Any, values: list[Any]) -> list[Any]:
    values = list(values)
    for i, j in merge_exchange(len(values)):
        pair = values[i], values[j]
        values[i], values[j] = (emit_call(builder, name, pair[0].type, *pair) for name in ("smax", "smin"))
    return values


def emit_line(builder: Any, line: Any, count: int) -> list[Any]:
    """Emit the loads of ``count`` consecutive vectors."""
    return [emit_load(builder, builder.gep(line, [I64(i * LANES)]), LANES) for i in range(count)]


@primitive
def sort_line(target: Any, line: Any, width: Any) -> Any:
    """Write ``width`` consecutive int32 vectors to ``target`` in falling order, lane by lane."""

    def emit(context: Any, builder: Any, to: Any, address: Any, _: Any) -> None:
        for i, value in enumerate(_emit_sorted(builder, emit_line(builder, address, width.literal_value))):
            emit_store(builder, builder.gep(to, [I64(i * LANES)]), value)

    return types.none, emit


@primitive
def middle_pair(line: Any, width: Any) -> Any:
    """The two middle values of ``width`` consecutive int32 vectors, the larger first, lane by lane."""
    result = types.UniTuple(Vector(types.int32, LANES), 2)

    def emit(context: Any, builder: Any, address: Any, _: Any) -> Any:
        values = emit_line(builder, address, width.literal_value)
        half = len(values) // 2
        # Against the other half reversed, each sorted half's larger partners are the top half of all.
        first, second = _emit_sorted(builder, values[:half]), _emit_sorted(builder, values[half:])
        pairs = list(zip(first, second[::-1], strict=True))
        middle = []
        for choose, reduce in (("smax", "smin"), ("smin", "smax")):
            level = [emit_call(builder, choose, left.type, left, right) for left, right in pairs]
            while len(level) > 1:
                level = [
                    emit_call(builder, reduce, a.type, a, b)
                    for a, b in zip(level[::2], level[1::2], strict=True)
                ]
            middle.append(level[0])
        return context.make_tuple(builder, result, middle)

    return result, emit


def _emit_transposed_quads(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose the 4×4 squares in the low halves and in the high halves of four vectors."""
    low, high = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
    pairs = [shuffle(builder, rows[i], rows[i + 1], order) for i in (0, 2) for order in (low, high)]
    low, high = (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)
    return [shuffle(builder, pairs[i], pairs[i + 2], order) for i in (0, 1) for order in (low, high)]


def _quad_address(builder: Any, base: Any, stride: Any, lane: int) -> Any:
    return builder.gep(base, [builder.mul(stride, I64(lane))])


def _emit_interleaved(builder: Any, base: Any, stride: Any) -> list[Any]:
    quads = [emit_load(builder, _quad_address(builder, base, stride, lane), 4) for lane in range(LANES)]
    rows = [shuffle(builder, quads[lane], quads[lane + 4], range(8)) for lane in range(4)]
    return _emit_transposed_quads(builder, rows)


@primitive
def interleave(target: Any, source: Any, stride: Any) -> Any:
    """Turn 4 values at each ``source + lane·stride`` into 4 consecutive vectors at ``target``."""

    def emit(context: Any, builder: Any, to: Any, base: Any, step: Any) -> None:
        for i, value in enumerate(_emit_interleaved(builder, base, step)):
            emit_store(builder, builder.gep(to, [I64(i * LANES)]), value)

    return types.none, emit


@primitive
def columns_of(source: Any, stride: Any) -> Any:
    """The columns of the 8×8 square whose rows start at ``source + row·stride``."""
    result = types.UniTuple(Vector(source.dtype, LANES), LANES)

    def emit(context: Any, builder: Any, base: Any, step: Any) -> Any:
        halves = [_emit_interleaved(builder, builder.gep(base, [I64(half)]), step) for half in (0, 4)]
        return context.make_tuple(builder, result, halves[0] + halves[1])

    return result, emit


@primitive
def deinterleave(target: Any, stride: Any, source: Any) -> Any:
    """The inverse of :func:`interleave`."""

    def emit(context: Any, builder: Any, base: Any, step: Any, origin: Any) -> None:
        for lane, value in enumerate(_emit_transposed_quads(builder, emit_line(builder, origin, 4))):
            for half in (0, 4):
                quad = shuffle(builder, value, value, range(half, half + 4))
                emit_store(builder, _quad_address(builder, base, step, lane + half), quad)

    return types.none, emit
