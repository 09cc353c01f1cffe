"""What calibration gathers about one matrix W: its inputs Z in the pruned model, and X in the dense one."""

import torch

_STRIP_ROWS = 256
_DAMPING = 0.01  # of the mean diagonal, as in the solvers


class Moments:
    """H = ZᵀZ, and EᵀZ for the error E = (X - Z) Wᵀ + R that earlier layers have left in W's output.

    R is the dense minus the pruned residual stream, if the output is added to one.
    """

    def __init__(self, w: torch.Tensor) -> None:
        self.w, self.tokens = w, 0
        self._gram = w.new_zeros(w.shape[1], w.shape[1])
        self._is_whole = False
        # Two ways to the same sum, of which each batch takes the cheaper.
        self._error: torch.Tensor | None = None  # EᵀZ
        self._drift: torch.Tensor | None = None  # (X - Z)ᵀZ
        self._is_paired = True

    def add(self, z: torch.Tensor, x: torch.Tensor | None, residual: torch.Tensor | None = None) -> None:
        """One batch. Without `x`, its rows have no counterparts, and W is not moved at all."""
        self.tokens += int(z.any(dim=1).sum())  # an expert may get zeros for the tokens of the others
        for start in range(0, z.shape[1], _STRIP_ROWS):  # the upper triangle is half the work
            strip = slice(start, start + _STRIP_ROWS)
            self._gram[strip, start:].addmm_(z[:, strip].T, z[:, start:])
        if x is None or not self._is_paired:
            self._is_paired, self._error, self._drift = False, None, None
        elif residual is None and 2 * len(self.w) >= z.shape[1]:
            self._drift = _accumulate(self._drift, (x - z).T, z)
        else:
            self._error = _accumulate(self._error, _accumulate(residual, x - z, self.w.T).T, z)

    def gram(self) -> torch.Tensor:
        """H, once every batch is in."""
        if not self._is_whole:
            self._gram.triu_().add_(self._gram.triu(1).T)
            self._is_whole = True
        return self._gram

    def toward_dense(self) -> torch.Tensor:
        """W + EᵀZ (H + λI)⁻¹: the weights whose output on Z is nearest to the dense model's."""
        error = self._error if self._drift is None else _accumulate(self._error, self.w, self._drift)
        self._error = self._drift = None
        if error is None:
            return self.w
        damped = self.gram().clone()
        damped.diagonal().add_(_DAMPING * damped.diagonal().mean())
        root, failed = torch.linalg.cholesky_ex(damped)
        del damped
        return self.w if failed else self.w + torch.cholesky_solve(error.T, root).T

    def energy(self, matrix: torch.Tensor) -> float:
        """|Z matrixᵀ|²."""
        return max(0.0, float((matrix @ self.gram() * matrix).sum(1).double().sum()))


def _accumulate(total: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left @ right if total is None else total.addmm_(left, right)
