"""What the processor that Numba compiles for can do. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES change it."""

from numba.core.registry import cpu_target

_triple, _, _features = cpu_target.target_context.codegen().magic_tuple()

HAS_AVX2 = "+avx2" in _features.split(",")
HAS_AVX512 = "+avx512f" in _features.split(",")
CONVERTS_FLOAT16 = "+f16c" in _features.split(",") or _triple.startswith(("aarch64", "arm64"))

REGISTER_BYTES = 64 if HAS_AVX512 else 32
"""The width of a vector register. Where registers are narrower still, LLVM uses them in pairs."""

LINE_BYTES = 64
