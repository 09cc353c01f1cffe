"""The launcher of ptx_check.cu, which puts known numbers through each wrapper of ptx.cuh on the card itself.

The emulator replaces those wrappers, so it cannot see a wrong ``asm`` string, or a wrong layout that its
twin shares. The layouts here are the PTX ISA's ("Matrix Fragments for mma.m16n8k16" and "for sparse
mma.m16n8k32", "ldmatrix"), and owe nothing to the twin or the kernels. A new wrapper needs a probe there,
and an entry in ``probes``.
"""

import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from . import driver
from .driver import WARP

OPERANDS, WORDS = 4, 4  # of a ``Lane``, and of each of its operands
SHARED_BYTES = 1 << 10
HALF_TYPES = {"f16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}
LARGEST = 100  # whole numbers up to here are exact in both, and their sums of products in float32

# A row for each lane: the ISA's laneid, groupID and threadID_in_group.
LANE = np.arange(WARP)[:, None]
GROUP, THREAD = LANE >> 2, LANE % 4

_one_at_a_time = threading.Lock()


class Probe(NamedTuple):
    """Each array has a row for each lane, of at most 16 bytes."""

    instruction: str
    struct: str  # in ptx_check.cu
    operands: Sequence[np.ndarray]
    expected: np.ndarray


def require(device: int) -> None:
    """Raise if an instruction is wrong on ``device``, the current one. Only its first call asks the card."""
    with _one_at_a_time:
        wrong = _remembered(device)
    if wrong:
        raise RuntimeError(
            f"CUDA device {device} gave wrong results for {', '.join(wrong)}, so nmsparse runs no product on "
            "it; move the arrays to the CPU, and report this with the output of `nmsparse validate`"
        )


@functools.cache
def _remembered(device: int) -> list[str]:
    return wrong_instructions()


def wrong_instructions() -> list[str]:
    """Run every probe on the current device, and name those whose bits are not the expected ones."""
    lanes = np.zeros((len(probes()), WARP, OPERANDS + 1, WORDS), np.uint32)
    for block, probe in zip(lanes, probes(), strict=True):
        for i, words in enumerate(map(_words, probe.operands)):
            block[:, i, : words.shape[1]] = words
    results = driver.run_aside(kernel(), len(lanes), WARP, lanes, SHARED_BYTES)[:, :, OPERANDS]
    pairs = zip(probes(), results, strict=True)
    return [probe.instruction for probe, found in pairs if (found != _words(probe.expected)).any()]


def kernel() -> driver.Kernel:
    return driver.kernel("ptx_check.cu", "ptx_check", *(probe.struct for probe in probes()))


@functools.cache
def probes() -> list[Probe]:
    return [
        _dynamic_shared(),
        *map(_copy_async, (4, 8, 16)),
        _copy_groups(),
        _select_bytes(),
        *map(_load_matrices, (False, True)),
        *(_mma(name, depth) for depth in (8, 16) for name in HALF_TYPES),
        *(_mma_sparse(name, selector) for selector in (0, 1) for name in HALF_TYPES),
    ]


def _dynamic_shared() -> Probe:
    values, decoys = _distinct_words(2)
    return Probe("extern __shared__", "DynamicShared", (values, decoys), np.roll(values + decoys, -1, axis=0))


def _copy_async(size: int) -> Probe:
    source, former = _distinct_words(2)
    valid = (LANE % 3 > 0).astype(np.uint32)
    expected = np.where(4 * np.arange(WORDS) < size, source * valid, former)
    return Probe(f"cp.async of {size} bytes", f"CopyAsync<{size}>", (source, former, valid), expected)


def _copy_groups() -> Probe:
    first, second, former = _distinct_words(3)
    expected = np.hstack([first[:, :2], second[:, 2:]])
    return Probe("cp.async.commit_group and wait_group", "CopyGroups", (first, second, former), expected)


def _select_bytes() -> Probe:
    """Each of a selector's four lowest nibbles names one of eight bytes, and the others do not count."""
    low, high, noise = _distinct_words(3)
    selectors = noise & np.uint32(0xFFFF7777)
    named = selectors[..., None] >> 4 * np.arange(4) & 7
    expected = np.take_along_axis(np.stack([low, high], axis=2).view(np.uint8), named, axis=2)
    return Probe("prmt", "SelectBytes", (low, high, selectors), expected.reshape(WARP, -1))


def _load_matrices(transpose: bool) -> Probe:
    """Lanes 8j to 8j + 7 name the rows of matrix j. A group of four gets a row of each, in register j."""
    matrices = np.arange(1, 4 * 8 * 8 + 1, dtype=np.uint16).reshape(4, 8, 8)
    i = np.arange(8)
    expected = (matrices.swapaxes(1, 2) if transpose else matrices)[i // 2, GROUP, 2 * THREAD + i % 2]
    instruction = "ldmatrix.x4" + ".trans" * transpose
    return Probe(instruction, f"LoadMatrices<{driver.cpp(transpose)}>", [matrices.reshape(WARP, 8)], expected)


def _mma(type_name: str, depth: int) -> Probe:
    dtype, rng = HALF_TYPES[type_name], np.random.default_rng(0)
    a, b, c = (rng.integers(-LARGEST, LARGEST, shape) for shape in [(16, depth), (depth, 8), (16, 8)])
    operands = _fragments_of_a(a).astype(dtype), _fragments_of_b(b).astype(dtype), _fragments_of_c(c)
    struct = f"Mma<{driver.cpp(dtype)}, {depth}>"
    return Probe(f"mma.m16n8k{depth}.{type_name}", struct, operands, _fragments_of_c(a @ b + c))


def _mma_sparse(type_name: str, selector: int) -> Probe:
    """Two lanes of each four give the metadata, and the others a decoy. A's entries lie as a dense A does."""
    dtype, rng = HALF_TYPES[type_name], np.random.default_rng(0)
    kept, b, c = (rng.integers(-LARGEST, LARGEST, shape) for shape in [(16, 16), (32, 8), (16, 8)])
    positions, decoy = np.sort(rng.random((2, 16, 8, 4)).argsort()[..., :2])
    a = np.zeros((16, 8, 4), int)
    np.put_along_axis(a, positions, kept.reshape(16, 8, 2), axis=2)
    metadata = np.where(selector == THREAD // 2, _metadata(positions), _metadata(decoy))
    halves = _fragments_of_a(kept).astype(dtype), _fragments_of_b(b).astype(dtype)
    return Probe(
        f"mma.sp.m16n8k32.{type_name} with selector {selector}",
        f"MmaSparse<{driver.cpp(dtype)}, {selector}>",
        (*halves, _fragments_of_c(c), metadata),
        _fragments_of_c(a.reshape(16, 32) @ b + c),
    )


def _metadata(positions: np.ndarray) -> np.ndarray:
    """Return each lane's sixteen 2-bit positions, from those of each row and group."""
    i = np.arange(16)
    fields = positions[GROUP + 8 * (i // 8), 4 * (THREAD % 2) + i // 2 % 4, i % 2]
    return (fields << 2 * i).sum(axis=1, keepdims=True).astype(np.uint32)


def _fragments_of_a(a: np.ndarray) -> np.ndarray:
    i = np.arange(a.size // WARP)
    return a[GROUP + 8 * (i // 2 % 2), 2 * THREAD + i % 2 + 8 * (i // 4)]


def _fragments_of_b(b: np.ndarray) -> np.ndarray:
    i = np.arange(b.size // WARP)
    return b[2 * THREAD + i % 2 + 8 * (i // 2), GROUP]


def _fragments_of_c(c: np.ndarray) -> np.ndarray:
    i = np.arange(4)
    return c[GROUP + 8 * (i // 2), 2 * THREAD + i % 2].astype(np.float32)


def _distinct_words(operands: int) -> np.ndarray:
    """No word is zero, and every byte varies."""
    counts = np.arange(1, operands * WARP * WORDS + 1, dtype=np.uint32)
    return (counts * np.uint32(0x9E3779B1)).reshape(operands, WARP, WORDS)


def _words(fragments: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(fragments).view(np.uint32)
