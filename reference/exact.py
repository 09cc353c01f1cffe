"""The exact solver, with the steps of exact.cu: price sweeps, then shortest augmenting paths.

A block is a transport problem. Its dual has a price u for each row and v for each column, and a mask is
optimal if it keeps every cell with score - u - v > 0 and none below 0. Each row always keeps its n best at
the prices v, so all that is left to find is a v at which every column holds n.

The kernels work in 32 bits, and regain precision by a second pass, ``magnify``. 64 bits need none.
"""

import numpy as np
from numpy.typing import ArrayLike

from .blocks import map_blocks

SWEEPS = 3
SCORE_CEILING = 2**44
UNREACHED = 2**60


def exact_mask(
    w: ArrayLike, n: int, m: int, *, signed: bool = False, within: ArrayLike | None = None
) -> np.ndarray:
    """The mask with n cells in each row and column of every block that keeps the largest sum of |w|."""
    return map_blocks(lambda scores: exact_block(quantise(scores), n), w, m, signed=signed, within=within)


def exact_block(scores: np.ndarray, n: int) -> np.ndarray:
    """The sweeps bring the prices close, so that few cells are left to mend."""
    if n == len(scores):
        return np.ones(scores.shape, bool)
    v = np.zeros(len(scores), np.int64)
    for _ in range(SWEEPS):
        u = price_line(scores - v, n)
        v = price_line(scores.T - u, n)
    return mend(scores, keep_best(scores - v, n), v, n)


def quantise(scores: np.ndarray) -> np.ndarray:
    """Integers, on which the search must end. A barred cell loses more than any cycle of moves can gain."""
    return (np.maximum(scores, -2 * len(scores)) * SCORE_CEILING).astype(np.int64)


def price_line(lines: np.ndarray, n: int) -> np.ndarray:
    """For each line, the price halfway between its n-th and (n+1)-th best."""
    rising = np.sort(lines, axis=1)
    return (rising[:, -n] + rising[:, -n - 1]) // 2


def keep_best(priced: np.ndarray, n: int) -> np.ndarray:
    """Keep each row's n best."""
    return np.argsort(np.argsort(-priced, axis=1, kind="stable"), axis=1) < n


def mend(scores: np.ndarray, kept: np.ndarray, v: np.ndarray, n: int) -> np.ndarray:
    """Move cells from overfull columns to short ones, each along a cheapest path."""
    while (counts := kept.sum(axis=0)).max() > n:
        # Row i can move its cell from column j to column k, at the reduced cost [i, j, k], never below 0.
        priced = scores - v
        costs = np.where(
            kept[:, :, None] & ~kept[:, None, :], priced[:, :, None] - priced[:, None, :], UNREACHED
        )
        source = int(np.argmax(counts > n))
        k, parent, rise = shortest_path(costs.min(axis=0), source, goals=counts < n)
        v = v + rise
        while k != source:
            j = parent[k]
            i = costs[:, j, k].argmin()
            kept[i, j], kept[i, k] = False, True
            k = j
    return kept


def shortest_path(cost: np.ndarray, source: int, goals: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """Dijkstra over columns: the nearest goal, each column's predecessor, and the rise of its price.

    At the new prices the moves along the path cost nothing, and no move costs less.
    """
    distance, parent = np.full(len(cost), UNREACHED), np.full(len(cost), source)
    settled, j = np.zeros(len(cost), bool), source
    distance[source] = 0
    while not goals[j]:
        through = distance[j] + cost[j]
        parent, distance = np.where(through < distance, j, parent), np.minimum(through, distance)
        settled[j] = True
        j = int(np.where(settled, UNREACHED, distance).argmin())
    return j, parent, np.maximum(distance[j] - distance, 0)
