"""The one rule that chooses a packed product's kernel, from the processor's features and the shapes."""

from collections.abc import Callable

from ..._core.arrays import BFLOAT16, Layout, Routine, accumulator, serving_torch
from ..._core.packed_operand import Packed
from ..._core.scheme import Scheme
from ..runtime import processor
from ..runtime.parallel import shares_torch_threads
from . import gemv
from .batch_tiles import chunks_of, shortened
from .bfloat16_gemm import plan_bfloat16_gemm
from .bfloat16_gemv import plan_bfloat16_gemv
from .column_pairs import plan_paired
from .tiled_matmul import plan_tiled
from .torch_gemm import plan_torch_gemm

Planner = Callable[[Layout, Packed, Layout, bool], Routine]

# Up to so many vectors, expanding the weights in registers is faster than making panels of them.
MAX_GEMV, _MAX_BFLOAT16_GEMV = 4 * gemv.VECTORS, 8
# From so many on, sorting a block's columns into pairs is repaid.
MIN_PAIRED = 256
# Skipping zeros in float32 beats a dense bfloat16 GEMM only at this density or less, and for whole tiles.
_SKIPPING_DENSITY, _SKIPPING_BATCH = 0.2, 128
_PACKING_SIDE, _PACKING_BATCH = 512, 256


def plan_nm_matmul(x: Layout, packed: Packed, y: Layout, transposed: bool) -> Routine:
    """y = x·Wᵀ, or x·W."""

    def plan(planner: Planner) -> Routine:
        return in_chunks(lambda x, y: planner(x, packed, y, transposed), x, y)

    own = plan(choose_planner(x, packed, transposed))
    if not suits_amx(x, y):
        return own
    on_amx = plan(plan_torch_gemm)
    return lambda *addresses: (on_amx if serving_torch() and shares_torch_threads() else own)(*addresses)


def choose_planner(x: Layout, packed: Packed, transposed: bool) -> Planner:
    """The fastest of our own kernels."""
    batch, (n, m, *_) = x.shape[0], packed.scheme
    if x.dtype == BFLOAT16 and processor.HAS_BFLOAT16_DOT:
        if batch <= _MAX_BFLOAT16_GEMV:
            return gemv.plan_gemv if transposed else plan_bfloat16_gemv
        # No processor with AMX has timed our GEMM, so those keep to float32.
        if not processor.HAS_AMX and (n > _SKIPPING_DENSITY * m or batch < _SKIPPING_BATCH):
            return plan_bfloat16_gemm
    # The pairs are cut for AVX2's 16 registers, and no processor with AVX-512 has timed them.
    has_pairs = packed.scheme.plain == Scheme(2, 4) and processor.HAS_AVX2 and not processor.HAS_AVX512
    if has_pairs and x.itemsize <= 4 and batch >= MIN_PAIRED:
        return plan_paired
    return gemv.plan_gemv if batch <= (MAX_GEMV if x.itemsize <= 4 else MAX_GEMV // 2) else plan_tiled


def least_batch_to_pack(shape: tuple[int, int], scheme: Scheme, dtype: str) -> int | None:
    """Packing pays where the product then skips at least half of a large matrix."""
    skips = 2 * scheme.n <= scheme.m and not (dtype == BFLOAT16 and processor.HAS_BFLOAT16_DOT)
    return _PACKING_BATCH if skips and min(shape) >= _PACKING_SIDE else None


def suits_amx(x: Layout, y: Layout) -> bool:
    """PyTorch takes only aligned entries, at strides that are not negative."""
    offsets = *x.strides, *y.strides, x.misalignment, y.misalignment
    plain = all(offset >= 0 and offset % 2 == 0 for offset in offsets)
    has_units = processor.HAS_AMX and processor.HAS_BFLOAT16_DOT
    return has_units and x.dtype == BFLOAT16 and x.shape[0] > _MAX_BFLOAT16_GEMV and plain


def in_chunks(plan: Callable[[Layout, Layout], Routine], x: Layout, y: Layout) -> Routine:
    """Take a long batch in chunks, so that a kernel's copy of x stays small."""
    chunks = chunks_of(x.shape[0], x.shape[1], accumulator(x.dtype).itemsize)
    routines = {batch: plan(shortened(x, batch), shortened(y, batch)) for batch in set(map(len, chunks))}

    def multiply(x_at: int, values: int, bitmap: int, y_at: int, *factors: int) -> None:
        for chunk in chunks:
            x_from, y_from = x_at + chunk.start * x.strides[0], y_at + chunk.start * y.strides[0]
            routines[len(chunk)](x_from, values, bitmap, y_from, *factors)

    return multiply if len(chunks) > 1 else routines[x.shape[0]]
