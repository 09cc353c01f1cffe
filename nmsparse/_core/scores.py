"""The number ranges of the solvers, and why they are precise enough. Both back ends use these.

The exact solver works on integers. A block's magnitudes are scaled to a maximum of ``SCORE_CEILING`` and
truncated, and a fixed pseudo-random amount below ``noise`` is added to part equal ones. Two masks differ in
at most K = min(n, m - n)·m kept cells, so the best mask for these scores loses less than K·noise. The
optimum is at least the block's maximum, and at least n/m of its sum; ``noise`` is as large as keeps the loss
within ``TOLERANCE`` of that. Rounding to float32 costs at most 2.4e-7 more.

Where that leaves less than ``MIN_NOISE`` (a few entries dwarf the rest), the block is solved with
``MIN_NOISE`` and then again, on its reduced costs magnified by ``ZOOM``. A cycle has at most 128 cells,
so no cell whose reduced cost exceeds 128·MIN_NOISE can change, and clamping at ``CLAMP`` is harmless.
A block whose sum is below ``LONE_OUTLIER`` times its maximum gets the second pass too: the tolerance would
allow any choice among its other entries, but users would not expect that.

Signed scores are scaled to ±``SCORE_CEILING``/2. Their sum bounds nothing, so they always get both passes.
"""

MAX_M = 64

# With scores below 2**29, prices, reduced costs and unsigned path lengths all fit in 32 bits.
SCORE_CEILING = 2.0**29 - 2.0**20
TOLERANCE = 7e-7
MIN_NOISE = 8
LONE_OUTLIER = 1.03125
CLAMP = 2048
ZOOM = 2**16
ZOOMED_NOISE = 64

DIAGONAL_NOISE = tuple((((d + 1) * 0x9E3779B1 % 2**32) ** 2 >> 24) % 1024 for d in range(MAX_M))
"""In 1024ths of ``noise``, for the cells with (j - i) % m = d. It solves an all-equal block at once."""

# TSENOR. Up to PLAIN_TAU its kernel fits float32 as it is. Above, the scalings' exponents are absorbed every
# ABSORB_EVERY iterations, in which they move by at most 2**30, so clamping at 2**±EXPONENT_LIMIT is harmless.
PLAIN_TAU = 50.0
ABSORB_EVERY = 4
EXPONENT_LIMIT = 80


def block_width(m: int) -> int:
    """The side of the square in which a solver holds an m×m block: a power of two, at least 4."""
    return max(4, 1 << (m - 1).bit_length())
