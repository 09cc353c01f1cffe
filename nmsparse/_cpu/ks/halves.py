"""Routines that move a block of half-type vectors into scratch memory and back, for ``in_place.py``."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import float32, uint16
from numba.core import cgutils

from ..runtime.floats import BFLOAT16, to_bfloat16, to_float16
from ..runtime.jit import address_of_routine
from ..runtime.records import read_record
from ..runtime.simd import iota, load, pointer, primitive, shuffle, store
from ..runtime.tiles import Vectors, read_run

_LANES, _WORDS = 16, 32  # A line of float32, and of a half type.


class Block(NamedTuple):
    """``vectors`` vectors of ``length`` entries, in an array and in scratch memory. Pitches are in bytes."""

    array: int
    array_pitch: int
    scratch: int
    scratch_pitch: int
    vectors: int
    length: int
    format: int
    d: int


@functools.cache
def routine_of(function: Callable[..., None]) -> int:
    """The address of one of the functions below, which take the fields of :class:`Block`."""
    return address_of_routine(function, function.__name__)


def widen(fields: Any) -> None:
    """Read the vectors as float32."""
    block = read_record(Block, fields, 0)
    array = Vectors(block.array, block.format, 2, block.vectors, block.length, block.array_pitch, 2)
    for v in range(block.vectors):
        target = pointer(block.scratch + v * block.scratch_pitch, float32)
        read_run(target, block.array + v * block.array_pitch, 2, block.length, array, float32)


def narrow(fields: Any) -> None:
    """Write the vectors, which are whole lines of float32."""
    block = read_record(Block, fields, 0)
    for v in range(block.vectors):
        source = pointer(block.scratch + v * block.scratch_pitch, float32)
        target = pointer(block.array + v * block.array_pitch, uint16)
        for k in range(0, block.length, _LANES):
            sums = load(source + k, _LANES)
            store(target + k, to_bfloat16(sums) if block.format == BFLOAT16 else to_float16(sums))


def pair_up(fields: Any) -> None:
    """Read bfloat16 vectors as :func:`in_pairs` orders weights. It needs AVX-512."""
    block, lane = read_record(Block, fields, 0), iota(uint16, _WORDS)
    group, run = min(block.d, _LANES), max(block.d, _LANES)
    within = lane >> 1 & group - 1
    order = ((lane >> 1) - within) * 2 + (lane & 1) * group + within
    for v in range(block.vectors):
        source = pointer(block.array + v * block.array_pitch, uint16)
        target = pointer(block.scratch + v * block.scratch_pitch, uint16)
        for k in range(0, block.length, 2 * run):
            for l in range(0, run, _LANES):
                first, second = load(source + (k + l), _LANES), load(source + (k + run + l), _LANES)
                store(target + (k + 2 * l), _permuted(first, second, order))


def in_pairs(w: np.ndarray) -> np.ndarray:
    """A bfloat16 factor as one of half its c, whose entries hold the weights of two consecutive k."""
    words = w.view(np.uint16)
    return words[:, :, 1::2].astype(np.uint32) << 16 | words[:, :, ::2]


@primitive
def _permuted(first: Any, second: Any, order: Any) -> Any:
    def emit(context: Any, builder: Any, left: Any, right: Any, origins: Any) -> Any:
        signature = ir.FunctionType(origins.type, [origins.type] * 2)
        permute = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx512.permvar.hi.512")
        return builder.call(permute, [shuffle(builder, left, right, range(_WORDS)), origins])

    return order, emit
