"""TSENOR: Dykstra's projections across a group of blocks, then greedy rounding and local search.

The product T = S·Q of the paper's two matrices is always kernel[i, j]·u[i]·v[j], and S = min(T, 1), so
only the scalings u and v change. An iteration changes them by at most a factor of m. Under a large tau
their exponents move into the kernel every few iterations, which keeps everything within float32.
"""

import math
from typing import Any

import numpy as np
from numba import float32, int32

from ..._core.scores import ABSORB_EVERY, EXPONENT_LIMIT, PLAIN_TAU
from ..runtime.jit import helper, inline
from ..runtime.networks import LANES
from ..runtime.simd import clear, convert, local, maximum, minimum, multiply_add, pointer, size, splat, view
from .greedy import round_and_search
from .groups import Settings, block_kernel, get, load_scores, put, solve_blocks, tile
from .strips import STRIP_STRIDE

_LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2.0**23  # Adding it leaves the nearest integer in a float32's low bits.
_EXP2_SERIES = tuple(math.log(2) ** k / math.factorial(k) for k in range(6, -1, -1))


@inline
def _exp2(x: Any) -> Any:
    x = minimum(maximum(x, -EXPONENT_LIMIT), EXPONENT_LIMIT)
    shifted = x + _ROUNDER
    fraction, power = x - (shifted - _ROUNDER), splat(0, float32, LANES)
    for coefficient in _EXP2_SERIES:
        power = multiply_add(power, fraction, coefficient)
    return view(view(power, int32) + (view(shifted, int32) << 23), float32)


@inline
def _smaller(left: Any, right: Any) -> Any:
    """The minimum of floats that are not negative, on the integer units, which the loop leaves idle."""
    return view(minimum(view(left, int32), view(right, int32)), float32)


@helper
def _exponentiate(kernel: Any, scores: Any, f: Any, g: Any, settings: Settings, width: Any) -> None:
    """kernel = 2^(tau·log2(e)·scores - f - g), and zero beyond column m."""
    for i in range(settings.m):
        row = i * size(width)
        for j in range(settings.m):
            exponent = get(scores, row + j) * (settings.tau * _LOG2_E) - get(f, i) - get(g, j)
            put(kernel, row + j, _exp2(exponent))
        for j in range(settings.m, size(width)):
            put(kernel, row + j, splat(0, float32, LANES))


@helper
def _absorb(scalings: Any, exponents: Any, m: int) -> None:
    for i in range(m):
        power = (view(get(scalings, i), int32) >> 23) - 127
        put(scalings, i, view(view(get(scalings, i), int32) - (power << 23), float32))
        put(exponents, i, get(exponents, i) - convert(power, float32))


@helper
def _invert(caps: Any, u: Any, m: int) -> None:
    for i in range(m):
        put(caps, i, 1 / get(u, i))


@helper
def _first_iteration(kernel: Any, scores: Any, lines: Any, settings: Settings, width: Any) -> None:
    """Scale rows, then columns, each after taking out its maximum: these factors alone can be huge."""
    u, caps, v, f, g = lines
    n, m, stride, slope = settings.n, settings.m, size(width), settings.tau * _LOG2_E
    for i in range(m):
        top = splat(0, float32, LANES)
        for j in range(m):
            top = maximum(top, get(scores, i * stride + j))
        put(f, i, top * slope)
    clear(g, stride * LANES)
    _exponentiate(kernel, scores, f, g, settings, width)
    for i in range(m):
        total = splat(0, float32, LANES)
        for j in range(m):
            total += get(kernel, i * stride + j)
        put(u, i, n / total)

    if settings.tau > PLAIN_TAU:
        for j in range(m):
            top = splat(-math.inf, float32, LANES)
            for i in range(m):
                top = maximum(top, get(scores, i * stride + j) * slope - get(f, i))
            put(g, j, top)
        _exponentiate(kernel, scores, f, g, settings, width)
    clear(v, stride * LANES)
    for j in range(m):
        total = splat(0, float32, LANES)
        for i in range(m):
            total += get(kernel, i * stride + j) * get(u, i)
        put(v, j, n / total)
    _invert(caps, u, m)


@inline
def _iterate(kernel: Any, lines: Any, n: int, m: int, width: Any) -> None:
    """Cap S at 1, scale its rows to sum to n, and then its columns."""
    u, caps, v, _, _ = lines  # The caps are 1/u, which saves a division.
    capped, sums = local(float32, width, LANES), local(float32, width, LANES)
    for j in range(size(width)):
        put(sums, j, splat(0, float32, LANES))
    for i in range(m):
        row, cap = kernel + i * size(width) * LANES, get(caps, i)
        for j in range(size(width)):
            put(capped, j, _smaller(get(row, j) * get(v, j), cap))
        even, odd = get(capped, 0), get(capped, 1)
        for j in range(2, size(width), 2):
            even += get(capped, j)
            odd += get(capped, j + 1)
        scale = n / (even + odd)
        put(u, i, scale)
        put(caps, i, (even + odd) * (1 / n))
        for j in range(size(width)):
            put(sums, j, multiply_add(get(capped, j), scale, get(sums, j)))
    for j in range(m):
        put(v, j, get(v, j) * n / get(sums, j))


@helper
def _renew_kernel(plan: Any, scores: Any, lines: Any, settings: Settings, width: Any) -> None:
    u, caps, v, f, g = lines
    _absorb(u, f, settings.m)
    _absorb(v, g, settings.m)
    _invert(caps, u, settings.m)
    _exponentiate(plan, scores, f, g, settings, width)


@helper
def _finish(plan: Any, lines: Any, m: int, width: Any) -> None:
    """Turn the kernel into T, the plan before its last capping."""
    u, _, v, _, _ = lines
    for i in range(m):
        for j in range(m):
            put(plan, i * size(width) + j, get(plan, i * size(width) + j) * get(v, j) * get(u, i))


@helper
def _dykstra(strip: Any, settings: Settings, width: Any, work: Any) -> tuple[Any, Any]:
    """T and the scores of one group of blocks, in the first two tiles of ``work``."""
    scores, plan = pointer(work, float32), pointer(tile(work, 1, width), float32)
    load_scores(scores, strip, settings.m, width, 1.0)
    u, caps, v = local(float32, width, LANES), local(float32, width, LANES), local(float32, width, LANES)
    lines = u, caps, v, local(float32, width, LANES), local(float32, width, LANES)
    _first_iteration(plan, scores, lines, settings, width)
    for iteration in range(1, settings.iterations):
        if settings.tau > PLAIN_TAU and iteration % ABSORB_EVERY == 0:
            _renew_kernel(plan, scores, lines, settings, width)
        _iterate(plan, lines, settings.n, settings.m, width)
    _finish(plan, lines, settings.m, width)
    return plan, scores


@helper
def tsenor(out: Any, strip: Any, settings: Settings, width: Any, work: Any) -> None:
    """Write the masks of one group of blocks."""
    plan, scores = _dykstra(strip, settings, width, work)
    round_and_search(out, plan, scores, settings, width, tile(work, 2, width))


@inline
def _half(work: Any, room: Any, half: int, width: Any) -> tuple[Any, Any, Any]:
    """The plan, the scores and the lines of one of two groups."""
    line = size(width) * LANES
    scores, at = pointer(tile(work, 2 * half, width), float32), room + 5 * half * line
    return tile(scores, 1, width), scores, (at, at + line, at + 2 * line, at + 3 * line, at + 4 * line)


@helper
def tsenor4(out: Any, strip: Any, settings: Settings, width: Any, work: Any) -> None:
    """Write the masks of two groups of 4×4 blocks. One alone would mostly wait for its divisions."""
    m, room = size(width), local(float32, 40, LANES)
    for half in range(2):
        plan, scores, lines = _half(work, room, half, width)
        load_scores(scores, strip + half * LANES * m, m, width, 1.0)
        _first_iteration(plan, scores, lines, settings, width)
    for iteration in range(1, settings.iterations):
        for half in range(2):
            plan, scores, lines = _half(work, room, half, width)
            if settings.tau > PLAIN_TAU and iteration % ABSORB_EVERY == 0:
                _renew_kernel(plan, scores, lines, settings, width)
            _iterate(plan, lines, settings.n, m, width)
    for half in range(2):
        plan, scores, lines = _half(work, room, half, width)
        _finish(plan, lines, m, width)
        round_and_search(out + half * LANES * m, plan, scores, settings, width, tile(work, 4, width))


@helper
def transport(out: Any, strip: Any, settings: Settings, width: Any, work: Any) -> None:
    """Write the fractional plans of one group of blocks."""
    m, plan = settings.m, _dykstra(strip, settings, width, work)[0]
    for lane in range(LANES):
        for i in range(m):
            row = pointer(out, float32) + i * STRIP_STRIDE + lane * m
            for j in range(m):
                row[j] = min(plan[(i * size(width) + j) * LANES + lane], float32(1))


_tsenor_range, _transport_range = block_kernel(tsenor), block_kernel(transport)
_tsenor4_range = block_kernel(tsenor4, groups=2)


def tsenor_mask(
    w: np.ndarray, n: int, m: int, out: np.ndarray, check_finite: bool, tau: float, iterations: int
) -> int | None:
    """Write the masks of ``w``, or its plans if ``out`` is float32; return its first non-finite index."""
    settings = Settings(n, m, tau, iterations)
    if out.dtype == np.float32:
        return solve_blocks(_transport_range, w, out, settings, 4 + iterations / 4)
    return solve_blocks(_tsenor4_range if m == 4 else _tsenor_range, w, out, settings, 12 + iterations / 4)
