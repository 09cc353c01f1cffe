"""What users would run in place of the mask kernels."""

import numpy as np
import torch


def to_blocks(w, m):
    return w.reshape(-1, m, w.shape[-1] // m, m).swapaxes(1, 2).reshape(-1, m, m)


def min_cost_flow(block, n):
    """The optimal mask of one block, by OR-Tools."""
    from ortools.graph.python.min_cost_flow import SimpleMinCostFlow

    m, solver = len(block), SimpleMinCostFlow()
    rows, columns = np.divmod(np.arange(m * m), m)
    costs = np.abs(block.ravel()).astype(np.float64)
    costs = np.rint(costs * (-(2**30) / costs.max())).astype(np.int64)
    arcs = solver.add_arcs_with_capacity_and_unit_cost(rows, m + columns, np.ones(m * m, np.int64), costs)
    solver.set_nodes_supplies(np.arange(2 * m), np.repeat([n, -n], m))
    assert solver.solve() == solver.OPTIMAL
    return solver.flows(arcs).reshape(m, m) > 0


def argpartition_mask(w, n, m):
    """An ordinary, one-directional N:M mask."""
    scores = np.abs(w).reshape(-1, m)
    mask = np.zeros(scores.shape, bool)
    np.put_along_axis(mask, np.argpartition(scores, m - n, axis=1)[:, m - n :], True, axis=1)
    return mask.reshape(w.shape)


def torch_tsenor(blocks, n, tau=40.0, iterations=100):
    """TSENOR on a (count, m, m) tensor, batched and in place, with no exponential in the loop."""
    scores = blocks.abs()
    scores /= scores.amax(dim=(1, 2), keepdim=True)
    t = torch.exp(tau * (scores - 1))
    s = torch.empty_like(t)
    for _ in range(iterations):
        torch.clamp(t, max=1, out=s)
        rows = n / s.sum(dim=2, keepdim=True)
        t.mul_(rows).mul_(n / s.mul_(rows).sum(dim=1, keepdim=True))
    return _local_search(_round_greedily(t, n), scores, n)


def _round_greedily(priority, n):
    count, m, _ = priority.shape
    order = priority.flatten(1).argsort(dim=1, descending=True)
    taken = torch.empty((m * m, count), dtype=torch.int8, device=order.device)
    row_room, column_room = torch.full((2, count, m), n, dtype=torch.int8, device=order.device)
    for rank, cell in enumerate(order.T.contiguous()[..., None]):
        i, j = cell // m, cell % m
        take = torch.minimum(row_room.gather(1, i), column_room.gather(1, j)).clamp_(max=1)
        row_room.scatter_add_(1, i, -take)
        column_room.scatter_add_(1, j, -take)
        taken[rank] = take[:, 0]
    return torch.empty_like(order, dtype=torch.bool).scatter_(1, order, taken.T.bool()).view(count, m, m)


def _local_search(kept, scores, n):
    m = kept.shape[1]
    active = torch.arange(len(kept), device=kept.device)
    while len(active := active[kept[active].sum(dim=(1, 2)) < n * m]):
        k, s, each = kept[active], scores[active], torch.arange(len(active), device=kept.device)
        short_columns = k.sum(dim=1) < n
        i, j = (k.sum(dim=2) < n).byte().argmax(dim=1), short_columns.byte().argmax(dim=1)
        free = short_columns & ~k[each, i]
        allowed = k & ~k[each, :, j][:, :, None] & ~k[each, i][:, None, :]
        gain = (s[each, i][:, None, :] + s[each, :, j][:, :, None] - s).masked_fill_(~allowed, -torch.inf)
        best, swap = gain.flatten(1).argmax(dim=1), ~free.any(dim=1)
        p, q = best // m, torch.where(swap, best % m, s[each, i].masked_fill(~free, -1).argmax(dim=1))
        kept[active, i, q] = True
        kept[active[swap], p[swap], j[swap]] = True
        kept[active[swap], p[swap], q[swap]] = False
    return kept
