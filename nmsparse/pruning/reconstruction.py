"""Weights that make up for the pruned ones: from a layer's arrays to the solvers' scale, and back."""

from dataclasses import replace
from functools import partial
from types import ModuleType

import numpy as np

from .._core.arrays import Array
from .._core.arrays.dtypes import largest_finite
from .._core.bundle import Pruned, Wrapped
from ..masks.solvers import apply_mask
from .alps import alps
from .problem import MaskOf, Problem
from .rescaling import normalise
from .sparsegpt import sparsegpt
from .wrapper_fit import fit_wrappers


class Reconstruction:
    """One layer, with groups of `m`. Results have the dtype of `w`. Without `gram`, inputs count alike."""

    def __init__(self, xp: ModuleType, w: Array, gram: Array, m: int) -> None:
        self._xp, self._w, self._gram, self._m = xp, w, gram, m
        self._missing = -w.shape[1] % m
        self._unit_w, unit_gram, self._w_scale = normalise(xp, w, gram)
        self._problem = None
        if gram is not None:
            if self._missing:  # as dead inputs with no weight
                self._unit_w = xp.pad(self._unit_w, ((0, 0), (0, self._missing)))
                unit_gram = xp.pad(unit_gram, (0, self._missing))
            self._problem = Problem.pose(xp, self._unit_w, unit_gram)

    def plain(self, method: str, mask_of: MaskOf, within: Array) -> Pruned:
        """By SparseGPT or ALPS."""
        xp, problem, own = self._xp, self._problem, np.s_[:, : self._w.shape[1]]
        assert problem is not None
        if within is not None:
            mask_of(problem.w[own], within=within)  # Refuses a block with no mask, by its place in w.
            within = xp.pad(within, ((0, 0), (0, self._missing)), constant_values=True)
        if method == "sparsegpt":
            pruned, mask = sparsegpt(problem, self._m, mask_of, within)
        else:
            pruned, mask = alps(problem, partial(mask_of, within=within))
        if not xp.isfinite(pruned).all():
            raise ValueError("gram is so nearly indefinite that the weights diverged; add to its diagonal")
        with np.errstate(over="ignore"):
            pruned /= problem.scales
        return self._restored(Pruned(pruned[own], xp.ascontiguousarray(mask[own])))

    def wrapped(self, blocks: tuple[int, int], mask_of: MaskOf) -> Wrapped:
        xp, problem, inputs = self._xp, self._problem, self._w.shape[1]
        fitted = fit_wrappers(xp, xp.ascontiguousarray(self._unit_w[:, :inputs]), problem, blocks, mask_of)
        fitted = fitted.divide_columns(problem.scales[:inputs]) if problem else fitted
        left, right = (each.astype(self._w.dtype) for each in (fitted.left, fitted.right))
        core = self._restored(Pruned(fitted.weight, fitted.mask))
        return replace(fitted, weight=core.weight, left=left, right=right)

    def error(self, pruned: Pruned) -> float:
        """In proportion to the squared error of the layer's output, on the undamped `gram`."""
        error, gram, _ = normalise(self._xp, self._w, self._gram)
        error -= pruned.map(lambda array: array.astype(error.dtype)).to_dense() / (self._w_scale or 1.0)
        return float(self._xp.vdot(error, error if gram is None else error @ gram))

    def _restored(self, pruned: Pruned) -> Pruned:
        # An updated weight can outgrow its type: float16 ends at 65,504.
        values, largest = pruned.weight, largest_finite(self._w.dtype)
        with np.errstate(over="ignore"):
            values *= self._w_scale
            values = self._xp.clip(values, -largest, largest, out=values).astype(self._w.dtype, copy=False)
        return Pruned(apply_mask(values, pruned.mask), pruned.mask)
