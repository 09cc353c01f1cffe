"""The public functions on masks: each checks its arguments, and calls a back end."""

import math
import numbers
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Literal

import numpy as np

from .._core import arrays
from .._core.arrays import Array
from .._core.checks import check_divisible, check_integer, check_pattern
from .._core.linear_operator import is_scipy_sparse
from .._dispatch import backends
from . import constrained
from .constrained import Solver
from .coordinates import fullest_group

SOLVERS = ("exact", "tsenor", "greedy")
DEFAULT_TAU, DEFAULT_ITERATIONS = 40.0, 100
MAX_TAU, MAX_ITERATIONS = 100_000, 100_000


def transposable_mask(
    w: Array,
    n: int,
    m: int,
    *,
    solver: Literal["exact", "tsenor", "greedy"] | str = "exact",
    pad: bool = False,
    check_finite: bool = True,
    signed: bool = False,
    within: Array = None,
) -> Array:
    """Keep exactly n weights in every row and every column of each m×m block, as large as possible.

    The masked matrix and its transpose are then both n:m sparse.

    Parameters
    ----------
    w : array of shape (..., rows, columns)
        Floats or integers. Leading axes are a batch.
    n, m : int
        The pattern, with 1 <= n <= m <= 64.
    solver : {"exact", "tsenor", "greedy"}
        "exact" keeps a sum of magnitudes within 1e-6 of the optimum in every block, and is about as fast
        as "greedy" or faster. The other two are published approximations, for comparison: see :func:`tsenor`.
    pad : bool
        Accept sides that are no multiple of m. Blocks cut by the edge are padded with zeros, solved
        and cropped, so their lines keep at most n.
    check_finite : bool
        Raise on NaN or infinity. Without the check they count as zero, and a GPU is not waited for.
    signed : bool
        Maximise the sum of ``w`` as it is, not of its magnitudes: for learned logits and saliencies.
    within : boolean array with the shape of ``w``, optional
        Keep only entries that this mask allows. A block that holds no full n:m mask is an error.

    Returns
    -------
    A boolean array with the shape, array type and device of ``w``.

    Examples
    --------
    >>> transposable_mask(np.array([[9.0, 8.0], [7.0, 1.0]]), 1, 2)
    array([[False,  True],
           [ True, False]])
    >>> transposable_mask(np.array([[9.0, -8.0], [7.0, 1.0]]), 1, 2, signed=True)
    array([[ True, False],
           [False,  True]])
    """
    if not isinstance(solver, str) or solver not in SOLVERS:
        raise ValueError(f"solver must be one of {', '.join(map(repr, SOLVERS))}, got {solver!r}")
    if solver == "tsenor":
        return tsenor(w, n, m, pad=pad, check_finite=check_finite, signed=signed, within=within)
    heuristic_of = (lambda backend: backend.greedy_mask) if solver == "greedy" else None
    return _solve_blocks(heuristic_of, w, n, m, pad, check_finite, signed, within)


def tsenor(
    w: Array,
    n: int,
    m: int,
    *,
    tau: float = DEFAULT_TAU,
    iterations: int = DEFAULT_ITERATIONS,
    pad: bool = False,
    check_finite: bool = True,
    signed: bool = False,
    within: Array = None,
) -> Array:
    """A transposable mask by TSENOR (Meng, Makni and Mazumder 2025, arXiv:2505.23949).

    It rounds :func:`tsenor_plan` greedily, then searches locally until every row and column of a block
    keeps exactly n. Pick it to reproduce the paper; :func:`transposable_mask`, which describes the other
    arguments, is better and faster.

    Parameters
    ----------
    tau : float
        The inverse temperature, applied to magnitudes divided by their block's maximum. A larger one comes
        nearer to the optimum, but only with more iterations. Above 0, at most 100,000.
    iterations : int
        Rounds of Dykstra's projections, from 1 to 100,000.
    """
    return _solve_blocks(_tsenor_of(tau, iterations), w, n, m, pad, check_finite, signed, within)


def tsenor_plan(
    w: Array,
    n: int,
    m: int,
    *,
    tau: float = DEFAULT_TAU,
    iterations: int = DEFAULT_ITERATIONS,
    pad: bool = False,
    check_finite: bool = True,
) -> Array:
    """The fractional mask that :func:`tsenor` rounds: an entropy-regularised transport plan.

    Its entries are float32 in [0, 1], and the sums of each block's rows and columns approach n as the
    iterations converge. For the arguments, see :func:`tsenor`.
    """
    return _solve_blocks(_tsenor_of(tau, iterations), w, n, m, pad, check_finite, is_plan=True)


def nm_mask(
    w: Array,
    n: int,
    m: int,
    *,
    axis: int = -1,
    pad: bool = False,
    check_finite: bool = True,
    signed: bool = False,
    within: Array = None,
) -> Array:
    """Keep the n largest magnitudes of every m along ``axis``; of equal ones, the first.

    This is the ordinary, one-directional N:M mask. For the other arguments, see :func:`transposable_mask`.

    Examples
    --------
    >>> nm_mask(np.array([1.0, -4.0, 3.0, 2.0]), 2, 4)
    array([False,  True,  True, False])
    """
    n, m = check_pattern(n, m)
    axis = check_integer("axis", axis)
    with arrays.borrow(w=w, within=within) as call:
        w, within = call.arrays
        arrays.check_dtype("w", w, arrays.REALS)
        check_within(w, within)
        if not -w.ndim <= axis < w.ndim:
            raise ValueError(f"axis={axis} is not an axis of w, which has shape {w.shape}")
        axis %= w.ndim
        check_divisible(w.shape, [axis], m, pad)
        mask = call.empty(w.shape, bool)
        if not mask.size:
            return call.give(mask)
        shape = math.prod(w.shape[:axis]), w.shape[axis], -1
        lines, kept = w.reshape(shape), mask.reshape(shape)
        if signed or within is not None:
            _report_non_finite(w, constrained.first_non_finite(call, lines) if check_finite else None)
            options = constrained.Options(n, m, signed, None if within is None else within.reshape(shape))
            constrained.solve_groups(call, lines, options, kept)
            _report_stray(mask, within, n, m, [axis])
        else:
            found = backends.select(call.on_gpu).nm_mask(lines, n, m, kept, check_finite)
            _report_non_finite(w, found if check_finite else None)
        return call.give(mask)


def apply_mask(w: Array, mask: Array) -> Array:
    """A copy of ``w`` with +0.0 wherever the boolean ``mask``, which broadcasts to its shape, is false.

    ``w * mask`` would leave -0.0 for negative weights, which some sparse formats read as nonzero.
    """
    with arrays.borrow(w=w, mask=mask) as call:
        w, mask = call.arrays
        arrays.check_dtype("w", w, arrays.REALS)
        arrays.check_dtype("mask", mask, [np.dtype(bool)])
        try:
            mask = mask if mask.shape == w.shape else call.xp.broadcast_to(mask, w.shape)
        except ValueError:
            raise ValueError(
                f"mask has shape {mask.shape}, which does not broadcast to w's {w.shape}"
            ) from None
        out = call.empty(w.shape, w.dtype)
        if out.size:
            backends.select(call.on_gpu).apply_mask(_as_matrices(w), _as_matrices(mask), _as_matrices(out))
        return call.give(out)


def is_transposable(a: Array, n: int, m: int) -> bool:
    """Whether each group of m along both of the last two axes has at most n nonzeros.

    ``a`` is a mask or pruned weights of any shape; a group cut by the edge is checked as it is. NaN counts
    as nonzero, and -0.0 as zero. An :class:`NMMatrix` or a SciPy sparse array counts as its ``toarray()``.
    """
    n, m = check_pattern(n, m)
    if hasattr(a, "toarray"):
        if is_scipy_sparse(a):
            arrays.check_dtype("a", a, arrays.REALS)
            return fullest_group(a, m) <= n
        a = a.toarray()
    with arrays.borrow(a=a) as call:
        (a,) = call.arrays
        arrays.check_dtype("a", a, arrays.REALS)
        return a.size == 0 or backends.select(call.on_gpu).is_transposable(_as_matrices(a), n, m)


def check_within(w: Array, within: Array) -> None:
    """Refuse a ``within`` that is neither None nor a mask for ``w``."""
    if within is not None:
        arrays.check_dtype("within", within, [np.dtype(bool)])
        if within.shape != w.shape:
            raise ValueError(f"within has shape {within.shape}, but w has shape {w.shape}")


def _solve_blocks(
    heuristic_of: Callable[[backends.Backend], Solver] | None,
    w: Array,
    n: int,
    m: int,
    pad: bool,
    check_finite: bool,
    signed: bool = False,
    within: Array = None,
    is_plan: bool = False,
) -> Array:
    """With no heuristic, solve exactly."""
    n, m = check_pattern(n, m)
    with arrays.borrow(w=w, within=within) as call:
        w, within = call.arrays
        arrays.check_dtype("w", w, arrays.REALS)
        check_within(w, within)
        if w.ndim < 2:
            raise ValueError(f"w needs at least two axes, got shape {w.shape}; nm_mask handles a single one")
        check_divisible(w.shape, [-2, -1], m, pad)
        out = call.empty(w.shape, np.float32 if is_plan else bool)
        if not out.size:
            return call.give(out)
        backend, matrices, results = backends.select(call.on_gpu), _as_matrices(w), _as_matrices(out)
        heuristic = heuristic_of(backend) if heuristic_of else None
        if signed or within is not None:
            _report_non_finite(w, constrained.first_non_finite(call, matrices) if check_finite else None)
            options = constrained.Options(n, m, signed, None if within is None else _as_matrices(within))
            constrained.solve_blocks(call, matrices, options, results, heuristic)
            _report_stray(out, within, n, m, [w.ndim - 2, w.ndim - 1])
            return call.give(out)
        if n == m and not is_plan:  # Everything is kept, so the solvers can assume a cell to drop.
            found = backend.nm_mask(matrices, 1, 1, results, check_finite)
        else:
            found = (heuristic or backend.exact_mask)(matrices, n, m, results, check_finite)
        _report_non_finite(w, found if check_finite else None)
        return call.give(out)


def _as_matrices(array: Array) -> Array:
    return array[None] if array.ndim == 2 else array.reshape(-1, *(1, 1, *array.shape)[-2:])


def _tsenor_of(tau: Any, iterations: Any) -> Callable[[backends.Backend], Solver]:
    """A back end's TSENOR with these settings, which are checked now."""
    if isinstance(tau, bool) or not isinstance(tau, numbers.Real):
        raise TypeError(f"tau must be a number, got {tau!r}")
    if not 0 < float(tau) <= MAX_TAU:
        raise ValueError(f"tau must be above 0 and at most {MAX_TAU}, got {tau!r}")
    iterations = check_integer("iterations", iterations)
    if not 1 <= iterations <= MAX_ITERATIONS:
        raise ValueError(f"iterations must be from 1 to {MAX_ITERATIONS}, got {iterations}")
    return lambda backend: partial(backend.tsenor_mask, tau=float(tau), iterations=iterations)


def _report_non_finite(w: Array, found: int | None) -> None:
    if found is not None:
        index = tuple(int(i) for i in np.unravel_index(found, w.shape))
        raise ValueError(
            f"w has a NaN or an infinity at index {index}; repair it, "
            "or pass check_finite=False to count non-finite entries as zero"
        )


def _report_stray(mask: Array, within: Array, n: int, m: int, axes: Collection[int]) -> None:
    """Name the first block or group, which spans m along ``axes``, in which the mask left ``within``."""
    if within is not None and (stray := mask > within).any():
        index = map(int, np.unravel_index(int(stray.argmax()), mask.shape))
        place = ", ".join(
            f"{i - i % m}:{min(i - i % m + m, mask.shape[axis])}" if axis in axes else str(i)
            for axis, i in enumerate(index)
        )
        raise ValueError(f"within[{place}] holds no full {n}:{m} mask; allow more entries there, or lower n")
