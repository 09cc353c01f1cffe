"""Lay a launch's arguments out in a file that the server maps, and take the results back."""

import mmap
import os
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .errors import KernelFault

POISON = 0xFF  # NaN in every float type
PAGE = 4096
RED_ZONE = 1 << 16  # as in server.cpp
# The file is sparse, so an array with huge strides is cheap as long as its gaps stay untouched.
MAX_POISONED_SPAN = 1 << 26


class Span(NamedTuple):
    """A range of the caller's memory, and where its copy starts in the arena."""

    low: int
    high: int
    offset: int

    @property
    def bytes(self):
        return self.high - self.low


def as_bits(array):
    """View an array as unsigned integers, so that NaNs compare equal."""
    return array.view(f"u{array.itemsize}")


class Arena:
    """Copies of a launch's arrays with the same strides, alignment and overlaps, among poison."""

    def __init__(self, file, args, shared):
        self.args = args
        self.size = RED_ZONE
        bounds = _merged(byte_bounds(arg) for arg in args if isinstance(arg, np.ndarray))
        self.spans = [self._reserve(low, high) for low, high in bounds]
        self.values = {
            i: self._reserve(0, PAGE) for i, arg in enumerate(args) if not isinstance(arg, np.ndarray)
        }
        self.shared = self._reserve(0, shared)
        os.ftruncate(file, 0)
        os.ftruncate(file, self.size)
        self.memory = np.frombuffer(mmap.mmap(file, self.size), np.uint8)
        self._fill()

    def describe(self):
        """Return the numbers that tell the server where the spans, shared memory and arguments are."""
        spans = [*self.spans, self.shared]
        numbers = [len(spans), *[n for span in spans for n in (span.offset, span.bytes)], len(self.args)]
        for i, arg in enumerate(self.args):
            numbers += [1, self.values[i].offset] if i in self.values else [0, self._offset(arg)]
        return numbers

    def take_arrays(self):
        """Return the bits of each array argument by position, having checked the gaps between elements."""
        copies = {i: self._copy_of(arg) for i, arg in enumerate(self.args) if i not in self.values}
        results = {i: copy.copy() for i, copy in copies.items()}
        for copy in copies.values():
            copy[...] = np.iinfo(copy.dtype).max
        if any((memory != POISON).any() for memory in self._poisoned()):
            raise KernelFault("the kernel wrote outside the elements of its arrays")
        return results

    def _reserve(self, low, high):
        span = Span(low, high, self.size + low % PAGE)
        self.size = (span.offset + span.bytes + 2 * RED_ZONE) // PAGE * PAGE + PAGE
        return span

    def _fill(self):
        for memory in self._poisoned():
            memory[:] = POISON
        for i, arg in enumerate(self.args):
            if i not in self.values:
                self._copy_of(arg)[...] = as_bits(arg)
            elif arg is not None:  # the file's zeros are the null pointer
                self.memory[self.values[i].offset :][: arg.nbytes] = np.frombuffer(arg.tobytes(), np.uint8)

    def _poisoned(self):
        small = [span for span in self.spans if span.bytes <= MAX_POISONED_SPAN]
        return [self.memory[span.offset - PAGE : span.offset + span.bytes + PAGE] for span in small]

    def _offset(self, array):
        address = array.ctypes.data
        return next(s.offset + address - s.low for s in self.spans if s.low <= address <= s.high)

    def _copy_of(self, array):
        return np.ndarray(array.shape, f"u{array.itemsize}", self.memory, self._offset(array), array.strides)


def _merged(bounds):
    merged = []
    for low, high in sorted(bounds):
        if merged and low <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], high)
        else:
            merged.append([low, high])
    return merged
