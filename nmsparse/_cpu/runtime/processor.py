"""What the processor that Numba compiles for can do. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES change it."""

import contextlib

from llvmlite import binding
from numba import config

_features = set((config.CPU_FEATURES or "").split(","))
if config.CPU_FEATURES is None:
    with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system.
        _features = set(binding.get_host_cpu_features().flatten().split(","))
    _features = {name for name in _features if config.ENABLE_AVX or not name.startswith("+avx")}

HAS_AVX2 = "+avx2" in _features
HAS_AVX512 = "+avx512f" in _features
HAS_BFLOAT16_DOT = {"+avx512bf16", "+avx512vbmi2"} <= _features
"""Whether it has ``vdpbf16ps``, and ``vpexpandw`` to feed that."""

HAS_AMX = "+amx-bf16" in _features
CONVERTS_FLOAT16 = "+f16c" in _features or binding.get_process_triple().startswith(("aarch64", "arm64"))

REGISTER_BYTES = 64 if HAS_AVX512 else 32
"""The width of a vector register. Where registers are narrower still, LLVM uses them in pairs."""

LINE_BYTES = 64
