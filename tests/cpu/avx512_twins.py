"""Importing this before any kernel makes a process run the code for AVX-512 BF16 on a processor with AVX2.

LLVM splits the wide vectors, and each instruction that only AVX-512 has gets a *twin* in portable IR. That
shows a wrong tile, index or bound, but not speed or LLVM's own code for AVX-512. For any tests:

    python -m pytest -p tests.cpu.avx512_twins tests/packed tests/kronecker -m "not emulated"
"""

import sys

from llvmlite import binding, ir
from numba import config
from numba.core import cgutils
from numba.core.registry import cpu_target

I32 = ir.IntType(32)
SINGLES = ir.VectorType(ir.FloatType(), 16)
WORDS = ir.VectorType(I32, 16)


def permute(builder, table, places):
    """``vpermw``. Like the other permutations, it reads only the low bits of each place."""
    stored = cgutils.alloca_once_value(builder, table)
    first = builder.bitcast(stored, table.type.element.as_pointer())
    result = ir.VectorType(table.type.element, places.type.count)(None)
    for lane in map(I32, range(places.type.count)):
        place = builder.and_(builder.extract_element(places, lane), places.type.element(table.type.count - 1))
        result = builder.insert_element(result, builder.load(builder.gep(first, [place])), lane)
    return result


def permute_two(builder, low, places, high):
    """``vpermi2ps``"""
    return permute(builder, builder.shuffle_vector(low, high, ir.VectorType(I32, 32)([*range(32)])), places)


def expand(builder, values, others, mask):
    """``vexpandps``, ``vexpandpd`` and ``vpexpandw``"""
    places, count = ir.VectorType(I32, values.type.count)(None), I32(0)
    for lane in map(I32, range(values.type.count)):
        places = builder.insert_element(places, count, lane)
        count = builder.add(count, builder.zext(builder.extract_element(mask, lane), I32))
    return builder.select(mask, permute(builder, values, places), others)


def dot(builder, total, left, right):
    """``vdpbf16ps``, which adds the product of the high halves first. The twin keeps subnormal numbers."""
    pairs = [builder.bitcast(each, WORDS) for each in (left, right)]
    highs = [builder.and_(each, WORDS([0xFFFF0000] * 16)) for each in pairs]
    lows = [builder.shl(each, WORDS([16] * 16)) for each in pairs]
    for halves in highs, lows:
        total = builder.fadd(total, builder.fmul(*(builder.bitcast(each, SINGLES) for each in halves)))
    return total


TWINS = {
    "llvm.x86.avx512.permvar.hi.512": permute,
    "llvm.x86.avx512.vpermi2var.ps.512": permute_two,
    "llvm.x86.avx512.mask.expand.v16f32": expand,
    "llvm.x86.avx512.mask.expand.v8f64": expand,
    "llvm.x86.avx512.mask.expand.v32i16": expand,
    "llvm.x86.avx512bf16.dpbf16ps.512": dot,
}


def install():
    assert "nmsparse._cpu" not in sys.modules
    call = ir.IRBuilder.call

    def call_twin(builder, function, values, *args, **options):
        if isinstance(function, ir.InlineAsm) and function.constraint == "=v,0":
            return values[0]  # It only pins a value to one register.
        if getattr(function, "name", "").startswith("llvm.x86.avx512"):
            return TWINS[function.name](builder, *values)
        return call(builder, function, values, *args, **options)

    ir.IRBuilder.call = call_twin
    # Numba reads the features once. Listing one twice gives these kernels their own files in the disk cache.
    config.CPU_FEATURES = binding.get_host_cpu_features().flatten() + ",+avx2"
    cpu_target.target_context.codegen()
    config.CPU_FEATURES += ",+avx512f,+avx512bf16,+avx512vbmi2"


install()
