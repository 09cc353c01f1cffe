"""Pruning one layer."""

from .._core import arrays
from .._core.arrays import Array
from .._core.scheme import Scheme, check_scheme
from ..masks.solvers import check_within
from .pruner import choose_pruner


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
    >>> import numpy as np
    >>> x, w = np.random.default_rng(0).standard_normal((2, 64, 64))
    >>> int(np.count_nonzero(prune_layer(w, 8, 16, gram=x.T @ x)))
    2048
    """
    scheme = check_scheme(n, m, transposable)
    pruner = choose_pruner(method, solver, "gram", is_calibrated=gram is not None)
    with arrays.borrow(w=w, gram=gram, within=within) as call:
        _check_layer(*call.arrays, scheme=scheme, pad=pad)
    return pruner.prune(w, scheme, gram, within).weight


def _check_layer(w: Array, gram: Array, within: Array, *, scheme: Scheme, pad: bool) -> None:
    arrays.check_dtype("w", w, arrays.FLOATS)
    if w.ndim != 2:
        raise ValueError(
            f"w must have the shape (out, in), got {w.shape}; prune a stack one matrix at a time"
        )
    if not pad and scheme.obstacle(w.shape):
        raise ValueError(f"w has the shape {w.shape}, which m={scheme.m} does not divide; pass pad=True")
    if gram is not None:
        arrays.check_dtype("gram", gram, arrays.FLOATS + arrays.INTEGERS)
        if gram.shape != (w.shape[1],) * 2:
            raise ValueError(
                f"gram has the shape {gram.shape}, but w of shape (out, in) = {w.shape} needs (in, in); "
                "pass X.T @ X, and transpose weights that are stored as (in, out)"
            )
    check_within(w, within)
