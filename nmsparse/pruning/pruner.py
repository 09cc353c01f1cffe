"""How a matrix is pruned: the method, and the solver for each kind of scheme."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

from .._core import arrays
from .._core.arrays import Array
from .._core.bundle import Pruned
from .._core.scheme import Scheme
from ..masks.solvers import SOLVERS, apply_mask, nm_mask, transposable_mask
from .alps import alps
from .problem import MaskOf, Problem
from .rescaling import normalise, require_finite
from .sparsegpt import sparsegpt
from .wanda import wanda_scores

METHODS = ("magnitude", "wanda", "sparsegpt", "alps")


class Pruner(NamedTuple):
    """One of the `METHODS`, and the solver of its transposable masks."""

    method: str
    solver: str

    @property
    def moves_weights(self) -> bool:
        return self.method in ("sparsegpt", "alps")

    def prune(self, w: Array, scheme: Scheme, gram: Array = None, within: Array = None) -> Pruned:
        """For arrays of any framework, with shapes as `prune_layer` checks. By magnitude without `gram`."""
        with arrays.borrow(w=w, gram=gram, within=within) as call:
            return KINDS[scheme.kind].solve(call.xp, self, scheme, *call.arrays).map(call.give)

    def mask_of(self, scheme: Scheme) -> MaskOf:
        """It takes the scores to be finite: checking every set of them would stall a GPU."""
        solve = partial(transposable_mask, solver=self.solver) if scheme.transposable else nm_mask
        return partial(solve, n=scheme.n, m=scheme.m, pad=True, check_finite=False)


def choose_pruner(method: str | None, solver: str, calibration: str, *, is_calibrated: bool) -> Pruner:
    """Check the two names and fill in the default method. `calibration` names what a method may need."""
    if solver not in SOLVERS:
        raise ValueError(f"solver must be one of {', '.join(SOLVERS)}, got {solver!r}")
    if method is None:
        method = "sparsegpt" if is_calibrated else "magnitude"
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, got {method!r}")
    if method != "magnitude" and not is_calibrated:
        raise ValueError(f"the method {method!r} needs {calibration}; without it, only 'magnitude' works")
    return Pruner(method, solver)


def prune_to_mask(
    xp: ModuleType, pruner: Pruner, scheme: Scheme, w: Array, gram: Array, within: Array
) -> Pruned:
    """The solver of a plain N:M weight."""
    mask_of = pruner.mask_of(scheme)
    if pruner.method == "magnitude" or gram is None or w.size == 0:
        try:
            mask = mask_of(w, within=within, check_finite=True)
        except ValueError:
            require_finite(xp, "w", w)  # for a message without the advice to waive the check
            raise
    elif pruner.method == "wanda":
        mask = mask_of(wanda_scores(xp, *normalise(xp, w, gram)[:2]), within=within)
    else:
        w, mask = _reconstruct(xp, pruner.method, scheme.m, mask_of, w, gram, within)
    return Pruned(apply_mask(w, mask), mask)


def _reconstruct(
    xp: ModuleType, method: str, m: int, mask_of: MaskOf, w: Array, gram: Array, within: Array
) -> tuple[Array, Array]:
    """Weights that make up for the pruned ones, and their mask."""
    unit_w, unit_gram, w_scale = normalise(xp, w, gram)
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
    return restored[:, : w.shape[1]], xp.ascontiguousarray(mask[:, : w.shape[1]])


class Kind(NamedTuple):
    """A solver, which takes the arguments of `prune_to_mask`, and the class of its result."""

    solve: Callable[..., Pruned]
    bundle: type[Pruned]


KINDS = {"packed": Kind(prune_to_mask, Pruned)}
"""By `Scheme.kind`."""
