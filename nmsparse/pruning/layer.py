"""Pruning one layer."""

from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

from .._core import arrays
from .._core.arrays import Array
from .._core.checks import check_pattern
from ..masks.solvers import SOLVERS, apply_mask, check_within, nm_mask, transposable_mask
from .alps import alps
from .problem import MaskOf, Problem
from .sparsegpt import sparsegpt
from .wanda import wanda_scores

METHODS = ("magnitude", "wanda", "sparsegpt", "alps")

_ASYMMETRY_LIMIT = 0.01  # of the largest entry; above the rounding of bfloat16


class Pruned(NamedTuple):
    """A kept weight may be zero, so the mask cannot be told from the weights."""

    weights: Array
    mask: Array


def prune_layer(
    w: Array,
    n: int,
    m: int,
    *,
    method: str | None = None,
    gram: Array | None = None,
    solver: str = "exact",
    transposable: bool = True,
    pad: bool = False,
    within: Array | None = None,
) -> Array:
    """Return the weights `w`, of shape (out, in), with `n` kept of every `m`.

    Given ``gram = X.T @ X`` of the layer's inputs X, the result P keeps ``X @ P.T`` close to
    ``X @ w.T``. A GPT-2 ``Conv1D`` stores (in, out): pass its transpose.

    Parameters
    ----------
    method
        "magnitude" (the default without `gram`) and "wanda" only choose a mask. "sparsegpt" (the
        default with `gram`) and "alps" also update the kept weights; ALPS is better and slower.
    solver
        The solver of `transposable_mask`.
    transposable
        If false, the mask is an ordinary N:M one along the inputs, and `solver` plays no part.
    pad
        Accept a shape that `m` does not divide, as `transposable_mask` does.
    within
        A boolean mask with the shape of `w`. Only weights that it allows are kept.

    Examples
    --------
    >>> x, w = np.random.default_rng(0).standard_normal((2, 64, 64))
    >>> int(np.count_nonzero(prune_layer(w, 8, 16, gram=x.T @ x)))
    2048
    """
    return prune_with_mask(
        w, n, m, method=method, gram=gram, solver=solver, transposable=transposable, pad=pad, within=within
    ).weights


def prune_with_mask(
    w: Array,
    n: int,
    m: int,
    *,
    method: str | None = None,
    gram: Array | None = None,
    solver: str = "exact",
    transposable: bool = True,
    pad: bool = False,
    within: Array | None = None,
) -> Pruned:
    """`prune_layer`, with the mask that it chose."""
    n, m = check_pattern(n, m)
    method = choose_method(method, solver, "gram", is_calibrated=gram is not None)
    mask_of = mask_solver(n, m, solver, transposable, pad)
    with arrays.borrow(w=w, gram=gram, within=within) as call:
        w, gram, within = call.arrays
        _check_layer(w, gram, m, transposable, pad)
        check_within(w, within)
        if method == "magnitude" or w.size == 0:
            require_finite(call.xp, "w", w)
            pruned = keep(w, mask_of(w, within=within))
        else:
            pruned = _prune_with_gram(call.xp, w, gram, m, method, mask_of, within)
        return Pruned(*map(call.give, pruned))


def mask_solver(n: int, m: int, solver: str, transposable: bool, pad: bool = False) -> MaskOf:
    """The caller checks once that its inputs are finite; checking every set of scores would stall a GPU."""
    solve = partial(transposable_mask, solver=solver) if transposable else nm_mask
    return partial(solve, n=n, m=m, pad=pad, check_finite=False)


def keep(w: Array, mask: Array) -> Pruned:
    return Pruned(apply_mask(w, mask), mask)


def choose_method(method: str | None, solver: str, calibration: str, *, is_calibrated: bool) -> str:
    """Check the two names and fill in the default method. `calibration` names what a method may need."""
    if solver not in SOLVERS:
        raise ValueError(f"solver must be one of {', '.join(SOLVERS)}, got {solver!r}")
    if method is None:
        return "sparsegpt" if is_calibrated else "magnitude"
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, got {method!r}")
    if method != "magnitude" and not is_calibrated:
        raise ValueError(f"the method {method!r} needs {calibration}; without it, only 'magnitude' works")
    return method


def require_finite(xp: ModuleType, name: str, array: Array) -> None:
    finite = xp.isfinite(array)
    if not finite.all():
        where = [int(index) for index in np.unravel_index(int(finite.argmin()), array.shape)]
        raise ValueError(f"{name} is not finite: {name}{where} is {float(array[tuple(where)])}")


def _check_layer(w: Array, gram: Array | None, m: int, transposable: bool, pad: bool) -> None:
    arrays.check_dtype("w", w, arrays.FLOATS)
    if w.ndim != 2:
        raise ValueError(
            f"w must have the shape (out, in), got {w.shape}; prune a stack one matrix at a time"
        )
    if not pad and (w.shape[1] % m or (transposable and w.shape[0] % m)):
        raise ValueError(f"w has the shape {w.shape}, which m={m} does not divide; pass pad=True")
    if gram is not None:
        arrays.check_dtype("gram", gram, arrays.FLOATS + arrays.INTEGERS)
        if gram.shape != (w.shape[1],) * 2:
            raise ValueError(
                f"gram has the shape {gram.shape}, but w of shape (out, in) = {w.shape} needs (in, in); "
                "pass X.T @ X, and transpose weights that are stored as (in, out)"
            )


def _prune_with_gram(
    xp: ModuleType, w: Array, gram: Array, m: int, method: str, mask_of: MaskOf, within: Array | None
) -> Pruned:
    dtype = _working_dtype(w)
    unit_w, w_scale = _normalised(xp, "w", w, dtype)
    unit_gram = _unit_gram(xp, gram, dtype)
    if method == "wanda":
        return keep(w, mask_of(wanda_scores(xp, unit_w, unit_gram), within=within))

    missing = -w.shape[1] % m
    if within is not None:
        mask_of(unit_w, within=within)  # Refuses now, and by its place in w, a block that holds no mask.
        within = xp.pad(within, ((0, 0), (0, missing)), constant_values=True)
    if missing:  # as dead inputs with no weight
        unit_w, unit_gram = xp.pad(unit_w, ((0, 0), (0, missing))), xp.pad(unit_gram, (0, missing))
    problem = Problem.pose(xp, unit_w, unit_gram)
    del unit_w, unit_gram
    if method == "sparsegpt":
        pruned, mask = sparsegpt(problem, m, mask_of, within)
    else:
        pruned, mask = alps(problem, partial(mask_of, within=within))
    if not xp.isfinite(pruned).all():
        raise ValueError("gram is so nearly indefinite that the weights diverged; add to its diagonal")

    import ml_dtypes  # Slow to import, and only needed here.

    # An updated weight can outgrow its type: float16 ends at 65,504.
    largest = float(ml_dtypes.finfo(w.dtype).max)
    with np.errstate(over="ignore"):
        pruned /= problem.scales
        pruned *= w_scale
        restored = xp.clip(pruned, -largest, largest, out=pruned).astype(w.dtype, copy=False)
    del problem
    return keep(restored[:, : w.shape[1]], xp.ascontiguousarray(mask[:, : w.shape[1]]))


def _working_dtype(array: Array) -> np.dtype:
    """A Gram matrix may hold integers."""
    return arrays.accumulator(array.dtype if arrays.is_float(array.dtype) else np.dtype(np.float32))


def _normalised(xp: ModuleType, name: str, array: Array, dtype: np.dtype) -> tuple[Array, float]:
    """Divide by the largest magnitude, so that squares neither overflow nor vanish; return that too."""
    array = array.astype(_working_dtype(array), order="C")
    require_finite(xp, name, array)
    scale = float(xp.abs(array).max())
    array /= scale or 1.0
    return array.astype(dtype, copy=False), scale


def _unit_gram(xp: ModuleType, gram: Array, dtype: np.dtype) -> Array:
    """The Gram matrix with a mean diagonal of 1. If no input was ever active, all count alike."""
    gram, scale = _normalised(xp, "gram", gram, dtype)
    if scale == 0:
        return xp.eye(len(gram), dtype=dtype)
    mean_diagonal = float(xp.diagonal(gram).mean())
    if mean_diagonal <= 0 or float((gram - gram.T).max()) > _ASYMMETRY_LIMIT:
        raise ValueError("gram is not symmetric with a positive diagonal; it must be X.T @ X of the inputs X")
    gram /= mean_diagonal
    return gram
