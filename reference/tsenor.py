"""TSENOR (Meng, Makni and Mazumder 2025, arXiv:2505.23949), step by step."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from .blocks import map_blocks
from .greedy import local_search, round_greedily
from .optimal import or_optimal


def tsenor_mask(
    w: ArrayLike,
    n: int,
    m: int,
    *,
    tau: float = 40.0,
    iterations: int = 100,
    search_steps: int | None = None,
    signed: bool = False,
    within: ArrayLike | None = None,
) -> np.ndarray:
    """Round the transport plan greedily, then search locally; ``search_steps`` is the paper's L."""

    def solve(scores: np.ndarray) -> np.ndarray:
        # Rank by S·Q: the order of S, with the cells that S caps at 1 told apart.
        log_s, log_q = dykstra(scores, n, tau, iterations)
        return local_search(round_greedily(log_s + log_q, n), scores, n, search_steps)

    return map_blocks(or_optimal(solve, n), w, m, signed=signed, within=within)


def tsenor_plan(w: ArrayLike, n: int, m: int, *, tau: float = 40.0, iterations: int = 100) -> np.ndarray:
    """The fractional plan S, in [0, 1], whose rows and columns approach sums of n."""
    return map_blocks(lambda scores: np.exp(dykstra(scores, n, tau, iterations)[0]), w, m, np.float64)


def dykstra(scores: np.ndarray, n: int, tau: float, iterations: int) -> tuple[np.ndarray, np.ndarray]:
    """Project S = exp(tau·scores) on the row sums, the column sums and S <= 1 in turn, in logarithms."""
    log_s, log_q = tau * scores, np.zeros_like(scores)
    for _ in range(iterations):
        log_s = log_s + np.log(n) - logsumexp(log_s, axis=1, keepdims=True)
        log_s = log_s + np.log(n) - logsumexp(log_s, axis=0, keepdims=True)
        log_t = log_s + log_q
        log_s, log_q = np.minimum(log_t, 0), np.maximum(log_t, 0)
    return log_s, log_q
