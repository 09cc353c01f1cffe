"""The references judge every kernel, so they are checked against solvers that share no code with them."""

import itertools

import numpy as np
import pytest
from scipy import optimize

from nmsparse import reference
from nmsparse.reference.greedy import round_greedily
from tests.masks.mask_cases import KINDS, assert_optimal, weights


def all_masks(n, m):
    rows = [row for row in itertools.product((0, 1), repeat=m) if sum(row) == n]
    masks = np.array(list(itertools.product(rows, repeat=m)))
    return masks[(masks.sum(axis=1) == n).all(axis=1)]


@pytest.mark.parametrize(("n", "count"), [(1, 24), (2, 90), (3, 24), (4, 1)])
def test_optimum_equals_brute_force(n, count):
    masks, w = all_masks(n, 4), np.random.default_rng(n).standard_normal((200, 4, 4))
    assert len(masks) == count
    best = np.einsum("bij,kij->bk", np.abs(w), masks).max(axis=1)
    np.testing.assert_allclose(
        (np.abs(w) * reference.optimal_mask(w, n, 4)).sum(axis=(1, 2)), best, rtol=1e-12
    )


@pytest.mark.parametrize(("n", "m"), [(1, 2), (4, 8), (3, 12), (8, 16), (13, 16)])
@pytest.mark.parametrize("levels", [3, 10**6])
def test_optimum_equals_the_linear_program(n, m, levels):
    sums = np.vstack([np.kron(np.eye(m), np.ones(m)), np.kron(np.ones(m), np.eye(m))])
    for w in np.random.default_rng(m).integers(0, levels, (5, m, m)):
        mask = reference.optimal_mask(w, n, m)
        assert (sums @ mask.ravel() == n).all()
        program = optimize.linprog(-w.ravel(), A_eq=sums, b_eq=np.full(2 * m, n), bounds=(0, 1))
        assert (w * mask).sum() == round(-program.fun)


@pytest.mark.parametrize(("n", "m"), [(1, 1), (1, 2), (2, 4), (3, 7), (8, 16), (15, 16), (9, 24)])
def test_the_exact_solvers_twin_finds_the_assignment_optimum(n, m):
    w = np.stack([weights(kind, (m, 2 * m), seed=m) for kind in KINDS])
    assert_optimal(w, reference.exact_mask(w, n, m), n, m)


@pytest.mark.parametrize("solve", [reference.optimal_mask, reference.exact_mask])
def test_signed_scores_within_a_mask_equal_brute_force(solve):
    masks, generator, refused = all_masks(2, 4), np.random.default_rng(0), 0
    for w, within in zip(
        generator.standard_normal((60, 4, 4)), generator.random((60, 4, 4)) < 0.75, strict=True
    ):
        inside = masks[(masks <= within).all(axis=(1, 2))]
        if len(inside):
            best = inside[(inside * w).sum(axis=(1, 2)).argmax()]
            assert (solve(w, 2, 4, signed=True, within=within) == best).all()
        else:
            refused += 1
            with pytest.raises(ValueError, match=r"infeasible|no full mask"):
                solve(w, 2, 4, signed=True, within=within)
    assert 10 < refused < 50


def test_plain_greedy_is_a_two_approximation_that_can_leave_lines_short():
    w = np.random.default_rng(0).random((50, 8, 8))
    plain = reference.greedy_mask(w, 4, 8, search_steps=0)
    assert plain.sum(axis=1).max() == plain.sum(axis=2).max() == 4
    assert plain.sum(axis=2).min() < 4
    assert (2 * (w * plain).sum(axis=(1, 2)) >= (w * reference.optimal_mask(w, 4, 8)).sum(axis=(1, 2))).all()


def test_greedy_breaks_ties_diagonal_by_diagonal():
    assert (round_greedily(np.ones((4, 4)), 1) == np.eye(4)).all()


@pytest.mark.parametrize("solve", [reference.greedy_mask, reference.tsenor_mask])
def test_the_published_search_stops_short_and_ours_fills_the_block(solve):
    w = np.zeros((3, 3))
    w[:2, :2] = 1
    assert solve(w, 2, 3, search_steps=10).sum() == 5
    assert solve(w, 2, 3).sum() == 6


def test_dykstra_matches_the_iteration_as_published():
    w = np.random.default_rng(1).random((8, 8))
    s, q = np.exp(10 * w / w.max()), np.ones((8, 8))
    for _ in range(7):
        s *= 3 / s.sum(axis=1, keepdims=True)
        s *= 3 / s.sum(axis=0, keepdims=True)
        t = s * q
        s = np.minimum(t, 1)
        q = t / s
    np.testing.assert_allclose(reference.tsenor_plan(w, 3, 8, tau=10, iterations=7), s, rtol=1e-10)


def test_bi_nm_backward_mask_is_the_best_column_wise_subset():
    w = np.array([[4, 3, 0, 0], [5, 0, 1, 0], [6, 0, 0, 2], [0, 0, 7, 8]])
    forward, backward = reference.bi_nm_masks(w, 2, 4)
    assert (forward == (w > 0)).all()
    assert np.argwhere(forward != backward).tolist() == [[0, 0]]


def test_dense_ks_matrix_has_the_kronecker_support_and_the_stated_order():
    w = np.arange(1.0, 2 * 3 * 5 * 7 + 1).reshape(2, 3, 5, 7)
    dense = reference.ks_dense(w)
    assert ((dense != 0) == np.kron(np.kron(np.eye(2), np.ones((3, 5))), np.eye(7))).all()
    assert dense[(1 * 3 + 2) * 7 + 4, (1 * 5 + 3) * 7 + 4] == w[1, 2, 3, 4]
