"""Memory whose neighbours no kernel may touch."""

import ctypes
import mmap
import os

import numpy as np
import pytest

posix = pytest.mark.skipif(os.name != "posix", reason="needs mprotect and fork")


def guarded(array, at_end=True):
    """A copy that ends, or starts, at a page that no one may touch."""
    inner = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for offset in 0, mmap.PAGESIZE + inner:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, mmap.PAGESIZE + at_end * (inner - array.nbytes))
    copy[...] = array
    return copy
