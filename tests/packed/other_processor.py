"""Checks to run in a process that compiles for another processor. Each argument names one of them."""

import sys

import llvmlite.binding as llvm
import numba
import numpy as np
from numba import int64

from nmsparse._cpu.packed.registers import (
    STEP,
    add_dot_products,
    expand,
    lanes_of,
    with_constant_format,
)
from nmsparse._cpu.runtime import processor
from nmsparse._cpu.runtime.floats import format_of
from nmsparse._cpu.runtime.jit import inline
from nmsparse._cpu.runtime.simd import pointer, store
from tests.cpu import ks_routes
from tests.devices import Host
from tests.kronecker.ks_cases import BF16, F16, F32, F64
from tests.packed.cases import check_products, packed_on, sparse, whole_numbers, wrapped


@inline
def expand_steps(dense, steps, at, words, format, real):
    for step in range(steps):
        registers, at = expand(at, words, step, format, real)
        for k in range(STEP):
            store(dense + (step * STEP + k) * lanes_of(real), registers[k])


@numba.njit(_nrt=False)
def expand_and_dot(dense, sums, values, words, format, real):
    """All the steps that differ between processors."""
    row, steps = pointer(dense, real), len(dense) // (STEP * lanes_of(real))
    with_constant_format(expand_steps, (row, steps, values, pointer(words, int64)), format, real)
    left = add_dot_products(pointer(sums, real), row, 8, row, int64(0b11111_0), 4)
    add_dot_products(pointer(sums, real) + 4, row, 8, row, left, 1)


def registers():
    bitmap = np.random.default_rng(0).permutation(256).astype(np.uint8)
    mask = np.unpackbits(bitmap, bitorder="little").astype(bool)
    for dtype in BF16, F16, F32, F64:
        real, values = F64 if dtype == F64 else F32, whole_numbers((mask.sum() + 16,), dtype)
        dense, sums = np.full(mask.shape, np.nan, real), np.ones(5, real)
        expand_and_dot(dense, sums, values.ctypes.data, bitmap, format_of(dtype), real)
        assert (dense[mask] == values[:-16]).all()
        assert not dense[~mask].any()
        features = dense.reshape(-1, 8 * processor.REGISTER_BYTES // real.itemsize)
        assert (sums == 1 + features[1:6] @ features[0]).all()


def arm():
    """ARM gets the code for a processor with no extensions. It cannot run here, but must compile."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    for source in expand_and_dot.inspect_llvm().values():
        assert "llvm.x86" not in source
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        assert "fmla" in machine.emit_assembly(module)


def products():
    cpu = Host("cpu")
    for dtype, n, m in (BF16, 8, 16), (F16, 2, 7), (F32, 15, 16):
        w, mask = sparse((270, 211), n, m, dtype, full=0.999)
        for batch in 1, 2, 7, 9, 30, 40, 300:
            check_products(cpu, w, mask, packed_on(cpu, w, mask, n, m), batch)
    w, mask = sparse((70, 320), 2, 4, F32, full=1)
    check_products(cpu, w, mask, packed_on(cpu, w, mask, 2, 4), 1)
    for batch in 1, 7, 40:
        wrapped((72, 40), (8, 5)).check_products(cpu, batch)
        wrapped((16, 16), (2, 8), dtype=BF16).check_products(cpu, batch, F32)


def kronecker():
    for case in ks_routes.IN_PLACE:
        if case.dtype != F64 and all(d == 1 or d >= 16 for *_, d in case.patterns):
            ks_routes.check(case)


def main():
    for name in sys.argv[1:]:
        globals()[name]()
    print(processor.HAS_AVX2, processor.HAS_AVX512)
