"""Layer-wise pruning: lower tr((W - P) H (W - P)^T), for W of shape (out, in) and H = X^T X.

``mask_of`` maps scores to the mask that keeps the largest, for instance
``lambda scores: optimal_mask(scores, 8, 16)``.
"""

from collections.abc import Callable

import numpy as np

MaskOf = Callable[[np.ndarray], np.ndarray]


def prune_magnitude(w: np.ndarray, mask_of: MaskOf) -> np.ndarray:
    """Keep the largest weights."""
    return np.where(mask_of(np.abs(w)), w, 0.0)


def prune_wanda(w: np.ndarray, gram: np.ndarray, mask_of: MaskOf) -> np.ndarray:
    """Score each weight by the norm of its input, relative to the other weights of its output."""
    scores = np.abs(w) * np.sqrt(np.diag(gram))
    means = scores.mean(axis=1, keepdims=True)
    return np.where(mask_of(scores / np.where(means > 0, means, 1.0)), w, 0.0)


def prune_sparsegpt(
    w: np.ndarray, gram: np.ndarray, m: int, mask_of: MaskOf, *, refit_steps: int = 20
) -> np.ndarray:
    """Remove weights column by column, and let the later columns make up for each."""
    h = damped(gram)
    u = np.linalg.cholesky(np.linalg.inv(h)).T
    p, mask = w.astype(np.float64), np.zeros(w.shape, bool)
    for j in range(w.shape[1]):
        if j % m == 0:
            mask[:, j : j + m] = mask_of((p[:, j : j + m] / np.diag(u)[j : j + m]) ** 2)
        removed = np.where(mask[:, j], 0.0, p[:, j])
        p[:, j:] -= np.outer(removed / u[j, j], u[j, j:])
    return refit(w, h, np.where(mask, p, 0.0), mask, refit_steps)


def prune_alps(w: np.ndarray, gram: np.ndarray, mask_of: MaskOf, *, refit_steps: int = 20) -> np.ndarray:
    """ADMM: B fits the outputs, D is sparse, and the dual V and the penalty rho draw them together."""
    s = np.sqrt(np.diag(damped(gram)))
    h, w = damped(gram) / np.outer(s, s), w * s
    mask = mask_of(w**2)
    d, v, rho = w * mask, np.zeros(w.shape), 0.1
    for _ in range(100):
        earlier_mask = mask
        for _ in range(3):
            b = np.linalg.solve(h + rho * np.eye(len(h)), (w @ h - v + rho * d).T).T
            mask = mask_of((b + v / rho) ** 2)
            d = np.where(mask, b + v / rho, 0.0)
            v += rho * (b - d)
        changed = np.sum(mask != earlier_mask) / np.sum(mask)
        if changed == 0:
            break
        rho *= 1.3 if changed > 0.1 else 1.2 if changed > 0.005 else 1.1
    return refit(w, h, d, mask, refit_steps) / s


def damped(gram: np.ndarray) -> np.ndarray:
    """Add 1% of the mean diagonal to the diagonal."""
    return gram + 0.01 * np.mean(np.diag(gram)) * np.eye(len(gram))


def refit(w: np.ndarray, h: np.ndarray, p: np.ndarray, mask: np.ndarray, steps: int) -> np.ndarray:
    """Jacobi-preconditioned conjugate gradients on the kept weights of each row."""
    p = p.copy()
    for row, kept in enumerate(mask):
        system = h[np.ix_(kept, kept)]
        residual = ((w[row] - p[row]) @ h)[kept]
        direction, previous = np.zeros_like(residual), 1.0
        for _ in range(steps):
            z = residual / np.diag(system)
            energy = residual @ z
            if energy == 0:
                break
            direction, previous = z + energy / previous * direction, energy
            length = energy / (direction @ system @ direction)
            p[row, kept] += length * direction
            residual -= length * system @ direction
    return p
