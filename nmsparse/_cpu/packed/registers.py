"""Whole vector registers of sums, and the step that spreads kept weights over one by their bits."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int64, types, uint8, uint16, uint32
from numba.core import cgutils

from ..runtime.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, from_bfloat16, from_float16
from ..runtime.jit import inline
from ..runtime.processor import HAS_AVX2, HAS_AVX512, REGISTER_BYTES
from ..runtime.simd import (
    I32,
    I64,
    Vector,
    as_vector,
    count_bits,
    emit_call,
    emit_halves_added,
    emit_load,
    emit_store,
    load,
    pointer,
    prefetch,
    primitive,
    shuffle,
    store,
    view,
)
from .rows import Span, Stored, open_row, prefetch_bits

_ROWS_AHEAD = 8
MOST_LANES = REGISTER_BYTES // 4
STEP = 4
"""The registers that one call of :func:`expand` fills."""


def _registers_of(dtype: Any, count: int = 1) -> Vector:
    return Vector(dtype, count * REGISTER_BYTES * 8 // dtype.bitwidth)


@primitive
def lanes_of(real: Any) -> Any:
    """How many values of this type a register holds."""
    return types.int64, lambda context, builder, _: I64(_registers_of(real.dtype).lanes)


@primitive
def load_registers(address: Any, count: Any) -> Any:
    """The values at ``address`` that fill ``count`` registers."""
    result = _registers_of(address.dtype, count.literal_value)
    return result, lambda context, builder, at, _: emit_load(builder, at, result.lanes)


@primitive
def zero_registers(real: Any, count: Any) -> Any:
    """``count`` registers of zeros."""
    result = _registers_of(real.dtype, count.literal_value)
    return result, lambda context, builder, *_: context.get_value_type(result)(None)


def _emit_lowest(builder: Any, features: Any, bits: Any, lanes: int) -> Any:
    """Emit the address of the feature, of so many lanes, that the lowest set bit stands for."""
    address = builder.gep(features, [builder.mul(builder.cttz(bits, ir.IntType(1)(0)), I64(lanes))])
    # Without this barrier LLVM repeats the sum in each load, which Intel's cores then split in two.
    return builder.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], False)


@primitive
def add_lowest_feature(sums: Any, features: Any, bits: Any, weight: Any, count: Any) -> Any:
    """Add to ``count`` registers of sums a multiple of the feature that the lowest set bit stands for."""
    register = _registers_of(sums.dtype)

    def emit(context: Any, builder: Any, target: Any, first: Any, left: Any, scalar: Any, _: Any) -> None:
        feature = _emit_lowest(builder, first, left, count.literal_value * register.lanes)
        factor = as_vector(context, builder, scalar, weight, register)
        for to, at in _each_register(builder, target, feature, count, register.lanes):
            terms, total = (emit_load(builder, each, register.lanes) for each in (at, to))
            emit_store(builder, to, emit_call(builder, "fmuladd", factor.type, terms, factor, total))

    return types.none, emit


@primitive
def copy_registers(target: Any, source: Any, count: Any) -> Any:
    """One by one, so that a ``local`` stays in registers. LLVM spills a vector of three or six of them."""
    lanes = _registers_of(target.dtype).lanes

    def emit(context: Any, builder: Any, first: Any, second: Any, _: Any) -> None:
        for to, at in _each_register(builder, first, second, count, lanes):
            emit_store(builder, to, emit_load(builder, at, lanes))

    return types.none, emit


def _each_register(builder: Any, first: Any, second: Any, count: Any, lanes: int) -> list[list[Any]]:
    offsets = [I64(k * lanes) for k in range(count.literal_value)]
    return [[builder.gep(first, [offset]), builder.gep(second, [offset])] for offset in offsets]


@primitive
def add_dot_products(sums: Any, row: Any, registers: Any, features: Any, bits: Any, count: Any) -> Any:
    """Add to ``count`` sums the dot products of ``row`` and the features of as many of the lowest set bits.

    Each has so many ``registers``. Give the bits that are left.
    The products advance together, so that none waits for its last addition.
    """
    lanes = _registers_of(row.dtype).lanes
    length = registers.literal_value * lanes

    def emit(context: Any, builder: Any, target: Any, factors: Any, *others: Any) -> Any:
        _, first, left, _ = others
        addresses, totals = [], [None] * count.literal_value
        for _ in totals:
            addresses.append(_emit_lowest(builder, first, left, length))
            left = builder.and_(left, builder.sub(left, I64(1)))
        for at in range(0, length, lanes):
            factor = emit_load(builder, builder.gep(factors, [I64(at)]), lanes)
            for k, total in enumerate(totals):
                pair = factor, emit_load(builder, builder.gep(addresses[k], [I64(at)]), lanes)
                totals[k] = (
                    emit_call(builder, "fmuladd", factor.type, *pair, total) if at else builder.fmul(*pair)
                )
        for k in range(0, len(totals), 4):
            place, four = builder.gep(target, [I64(k)]), totals[k : k + 4]
            added = _emit_lane_sums(builder, four)
            emit_store(builder, place, builder.fadd(emit_load(builder, place, len(four)), added))
        return left

    return types.int64, emit


def _emit_lane_sums(builder: Any, registers: list[Any]) -> Any:
    """Emit the sums of one or four registers' lanes, as one vector. Four share their shuffles."""
    lanes = registers[0].type.count

    def fold(left: Any, right: Any, picks: tuple[int, int], offset: int) -> Any:
        """In each run of 4 lanes, add two pairs of left's and two of right's."""
        order = [run + side + k for run in range(0, lanes, 4) for side in (0, lanes) for k in picks]
        return builder.fadd(*(shuffle(builder, left, right, [k + by for k in order]) for by in (0, offset)))

    total = registers[0]
    if len(registers) == 4:
        first, second, third, fourth = registers
        total = fold(fold(first, second, (0, 1), 2), fold(third, fourth, (0, 1), 2), (0, 2), 1)
    return emit_halves_added(builder, total, len(registers))


@primitive
def lane_sums(first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """The sums of four registers' lanes, as one vector."""
    return Vector(first.dtype, 4), lambda context, builder, *four: _emit_lane_sums(builder, [*four])


@inline
def load_widened(address: int, index: int, ahead: int, format: int, real: Any) -> Any:
    """A register of the weights from ``index`` on. It prefetches so many bytes ``ahead``."""
    at = address + index * (2 if format < FLOAT32 else REGISTER_BYTES // lanes_of(real))
    prefetch(pointer(at + ahead, uint8))
    if format == BFLOAT16:
        return view(from_bfloat16(load(pointer(at, uint16), MOST_LANES)), real)
    if format == FLOAT16:
        return view(from_float16(load(pointer(at, uint16), MOST_LANES)), real)
    return load_registers(pointer(at, real), 1)


@inline
def steps_in(width: int, real: Any) -> int:
    """How many steps of :func:`expand` cover so many columns."""
    return -(-width // (STEP * lanes_of(real)))


@inline
def expand(address: int, words: Any, step: int, format: int, real: Any) -> Any:
    """STEP registers of a row, with zeros where its bits are clear, and the address of its next weight.

    It reads up to a register beyond the weights that it places.
    """
    first, address = _expand_register(address, words, STEP * step, format, real)
    second, address = _expand_register(address, words, STEP * step + 1, format, real)
    third, address = _expand_register(address, words, STEP * step + 2, format, real)
    fourth, address = _expand_register(address, words, STEP * step + 3, format, real)
    return (first, second, third, fourth), address


@inline
def with_constant_format(step: Any, operands: Any, format: int, real: Any) -> None:
    """Call ``step(*operands, format, real)``, so that its loops are compiled for each format."""
    if lanes_of(real) == MOST_LANES and format == BFLOAT16:
        step(*operands, int64(BFLOAT16), real)
    elif lanes_of(real) == MOST_LANES and format == FLOAT16:
        step(*operands, int64(FLOAT16), real)
    else:
        own = FLOAT32 if lanes_of(real) == MOST_LANES else FLOAT64
        step(*operands, own, real)


@inline
def _expand_register(at: int, words: Any, index: int, format: int, real: Any) -> Any:
    # A load of just this register's bits takes fewer instructions than cutting them out of a word.
    if lanes_of(real) == 16:
        bits = int64(pointer(words, uint16)[index])
    elif lanes_of(real) == 8:
        bits = int64(pointer(words, uint8)[index])
    else:
        bits = int64(pointer(words, uint8)[index >> 1]) >> (index & 1) * 4 & 15
    if format == BFLOAT16:
        weights = view(_spread_bfloat16(pointer(at, uint8), bits), real)
    elif format == FLOAT16:
        weights = view(_spread(from_float16(load(pointer(at, uint16), MOST_LANES)), bits), real)
    else:
        weights = _spread(load_registers(pointer(at, real), 1), bits)
    return weights, at + count_bits(bits) * (2 if format < FLOAT32 else REGISTER_BYTES // lanes_of(real))


@inline
def expand_pairs(address: int, words: Any, index: int, ahead: int) -> Any:
    """Like :func:`expand`, for 32 weights that stay 16 bits wide. It prefetches so many bytes ``ahead``."""
    bits = int64(pointer(words, uint32)[index])
    prefetch(pointer(address + ahead, uint8))
    return _spread(load(pointer(address, uint16), 32), bits), address + 2 * count_bits(bits)


@inline
def expand_row(target: Any, words: Any, staging: int, w: Stored, row: int, span: Span) -> None:
    """Write a span of a row of 16-bit weights, with zeros up to a whole word of bits."""
    prefetch_bits(w, row + _ROWS_AHEAD, span)
    at = open_row(words, staging, w, row, span)
    for index in range((span.width + 63) >> 6 << 1):
        weights, at = expand_pairs(at, words, index, _ROWS_AHEAD * w.row_stride)
        store(target + 32 * index, weights)


def _origins(lanes: int, parts: int) -> np.ndarray:
    """For each value of ``lanes`` bits: where each of a lane's parts comes from, or -1 for a clear bit."""
    kept = (np.arange(1 << lanes)[:, None, None] >> np.arange(lanes)[:, None]) & 1
    return np.where(kept, (kept.cumsum(axis=1) - 1) * parts + np.arange(parts), -1)


def _emit_lookup(context: Any, builder: Any, name: str, table: np.ndarray, bits: Any) -> Any:
    """Emit a load of one of a constant table's rows, which are 32 bytes long."""
    constant = context.insert_unique_const(builder.module, name, cgutils.make_bytearray(table.tobytes()))
    constant.align = 32
    row = ir.VectorType(ir.IntType(8 * table.itemsize), table[0].size)
    return builder.load(builder.gep(builder.bitcast(constant, row.as_pointer()), [bits]))


def _emit_x86(builder: Any, name: str, *values: Any) -> Any:
    signature = ir.FunctionType(values[0].type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}"), values)


@primitive
def _spread(vector: Any, bits: Any) -> Any:
    def emit_expansion(context: Any, builder: Any, value: Any, kept: Any) -> Any:
        mask = builder.bitcast(
            builder.trunc(kept, ir.IntType(vector.lanes)), ir.VectorType(ir.IntType(1), vector.lanes)
        )
        # AMD's cores wait for the old value of the target. After a load of its own, that is the source.
        value = builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], False)
        return emit_call(builder, "x86.avx512.mask.expand", value.type, value, value.type(None), mask)

    def emit_permutation(context: Any, builder: Any, value: Any, kept: Any) -> Any:
        table = _origins(vector.lanes, 8 // vector.lanes).astype(np.int32)
        origins = _emit_lookup(context, builder, f"origins_of_{vector.lanes}_lanes", table, kept)
        words, zeros = builder.bitcast(value, origins.type), origins.type(None)
        if HAS_AVX2:
            moved = _emit_x86(builder, "avx2.permd", words, origins)
        else:
            moved = zeros
            for lane in map(I32, range(8)):
                origin = builder.and_(builder.extract_element(origins, lane), I32(7))
                moved = builder.insert_element(moved, builder.extract_element(words, origin), lane)
        return builder.bitcast(
            builder.select(builder.icmp_signed("<", origins, zeros), zeros, moved), value.type
        )

    return vector, emit_expansion if HAS_AVX512 else emit_permutation


@primitive
def shuffle_bytes(address: Any, bits: Any, itemsize: Any, takes_last: Any) -> Any:
    """With AVX2, one shuffle both places weights in eight columns, and widens them from bfloat16.

    They are the first of the 16 bytes at ``address``, or the last.
    """
    result, size, last = _registers_of(float32), itemsize.literal_value, takes_last.literal_value

    def emit(context: Any, builder: Any, at: Any, kept: Any, *_: Any) -> Any:
        table = _origins(8, size)
        if last:
            table = np.where(table < 0, -1, table + 15 - table.max(axis=(1, 2), keepdims=True))
        table = np.pad(table, ((0, 0), (0, 0), (4 - size, 0)), constant_values=-1).astype(np.int8)
        weights = emit_load(builder, at, 16)
        twice = shuffle(builder, weights, weights, 2 * list(range(16)))
        origins = _emit_lookup(context, builder, f"origins_of_bytes_{size}_{last}", table, kept)
        return builder.bitcast(
            _emit_x86(builder, "avx2.pshuf.b", twice, origins), context.get_value_type(result)
        )

    return result, emit


@inline
def _shuffle_bfloat16(address: Any, bits: int) -> Any:
    return shuffle_bytes(address, bits, 2, False)


@inline
def _widen_and_spread(address: Any, bits: int) -> Any:
    return _spread(from_bfloat16(load(pointer(address, uint16), MOST_LANES)), bits)


_spread_bfloat16 = _shuffle_bfloat16 if HAS_AVX2 and not HAS_AVX512 else _widen_and_spread
