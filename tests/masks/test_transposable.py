"""The transposable solvers, on every device."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nmsparse as nm
from nmsparse import reference
from tests.masks.mask_cases import DTYPES, KINDS, assert_exactly_n, assert_optimal, block_sums, views, weights

SOLVERS = ("exact", "tsenor", "greedy")
TWINS = {"tsenor": reference.tsenor_mask, "greedy": reference.greedy_mask}
# A CUDA kernel is compiled for each pattern; these reach every group size, with and without idle members.
CUDA_PATTERNS = [(2, 4), (1, 3), (3, 6), (8, 16), (11, 32), (20, 40)]
ANY_PATTERN = st.integers(1, 64).flatmap(lambda m: st.tuples(st.integers(1, m), st.just(m)))


def solve(device, w, n, m, **options):
    mask = device.get(nm.transposable_mask(device.put(w), n, m, **options))
    assert mask.dtype == bool
    assert mask.shape == w.shape
    return mask


def draw_problem(data, device, largest=64):
    patterns = ANY_PATTERN if device.name == "cpu" else st.sampled_from(CUDA_PATTERNS)
    n, m = data.draw(patterns.filter(lambda pattern: pattern[1] <= largest))
    blocks = data.draw(st.integers(1, 10 if m <= 16 else 2))
    return weights(data.draw(st.sampled_from(KINDS)), (m, blocks * m), data.draw(st.integers(0, 2**32))), n, m


@pytest.mark.parametrize("solver", SOLVERS)
@settings(max_examples=40)
@given(data=st.data())
def test_exactly_n_both_ways(device, solver, data):
    w, n, m = draw_problem(data, device)
    assert_exactly_n(solve(device, w, n, m, solver=solver), n, m)


@settings(max_examples=40)
@given(data=st.data())
def test_exact_is_optimal_in_every_block(device, data):
    w, n, m = draw_problem(data, device, largest=32)
    assert_optimal(w, solve(device, w, n, m), n, m)


@settings(max_examples=15)
@given(data=st.data(), scale=st.sampled_from([1e-20, 0.37, -3.0, 1e20]))
def test_exact_objective_ignores_transposing_scaling_and_permuting(device, data, scale):
    w, n, m = draw_problem(data, device)
    rows, columns = (data.draw(st.permutations(range(m))) for _ in range(2))
    permuted = w[rows].reshape(m, -1, m)[..., columns].reshape(w.shape)
    expected = block_sums(w, solve(device, w, n, m), m)
    for found in (
        block_sums(w, solve(device, w.T, n, m).T, m),
        block_sums(w, solve(device, w * np.float32(scale), n, m), m),
        block_sums(permuted, solve(device, permuted, n, m), m),
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "m"), [(1, 4), (2, 4), (3, 4), (8, 16)])
def test_exact_on_each_kind_of_weights(device, kind, n, m):
    w = weights(kind, (2 * m, 19 * m))
    mask = solve(device, w, n, m)
    assert_optimal(w, mask, n, m)
    assert (solve(device, w, n, m) == mask).all()


def test_exact_at_the_largest_block(device):
    w = np.hstack([weights("gaussian", (64, 64)), weights("outlier", (64, 64))])
    assert_optimal(w, solve(device, w, 32, 64), 32, 64)


@pytest.mark.parametrize(("n", "m"), [(3, 6), (8, 16), (11, 32)])
@pytest.mark.parametrize("outlier", [1e3, 1e6, 1e7, 1e9])
def test_an_outlier_does_not_blind_the_exact_solver_to_the_rest(device, n, m, outlier):
    w = weights("gaussian", (3, m, m))
    w[:, 1, 2] = outlier
    mask = solve(device, w, n, m)
    assert_optimal(w, mask, n, m)
    rest = np.where(w == np.float32(outlier), 0, w)
    best = block_sums(rest, reference.optimal_mask(w, n, m), m)
    np.testing.assert_allclose(block_sums(rest, mask, m), best, rtol=1e-3)


@pytest.mark.parametrize("solver", TWINS)
@pytest.mark.parametrize(("n", "m"), CUDA_PATTERNS)
def test_approximate_solvers_equal_their_twins(device, solver, n, m):
    w = weights("gaussian", (m, m * (9 if m <= 16 else 2)))
    assert (solve(device, w, n, m, solver=solver) == TWINS[solver](w, n, m)).all()


def test_greedy_breaks_ties_like_its_twin(device):
    w = np.random.default_rng(0).integers(0, 5, (32, 80)).astype(np.float32)
    assert (solve(device, w, 8, 16, solver="greedy") == reference.greedy_mask(w, 8, 16)).all()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", ["counting", "equal", "zeros", "sparse"])
def test_ties_give_the_same_full_mask_every_time(device, solver, kind):
    for n, m in (2, 4), (8, 16):
        w = weights(kind, (m, 3 * m))
        mask = solve(device, w, n, m, solver=solver)
        assert_exactly_n(mask, n, m)
        assert (solve(device, w, n, m, solver=solver) == mask).all()


@pytest.mark.parametrize(("tau", "iterations"), [(1, 1), (40, 2), (40, 100), (50, 300), (80, 50), (1000, 30)])
def test_plan_equals_its_twin(device, tau, iterations):
    w = np.hstack([weights(kind, (16, 16)) for kind in KINDS])
    plan = device.get(nm.tsenor_plan(device.put(w), 8, 16, tau=tau, iterations=iterations))
    assert plan.dtype == np.float32
    np.testing.assert_allclose(
        plan, reference.tsenor_plan(w, 8, 16, tau=tau, iterations=iterations), atol=3e-4
    )


@pytest.mark.parametrize("tau", [50, 100_000])
@pytest.mark.parametrize(("n", "m"), [(1, 4), (8, 16), (15, 16), (16, 16), (1, 64)])
def test_plan_stays_finite_over_a_long_run(tau, n, m):
    w = np.hstack([weights(kind, (m, m)) for kind in KINDS] + [np.triu(np.ones((m, m))), np.eye(m)])
    plan = nm.tsenor_plan(w, n, m, tau=tau, iterations=5000)
    assert ((plan >= 0) & (plan <= 1)).all()
    assert plan.reshape(m, -1, m).sum(axis=0).min() > 0.99


def test_tsenor_loses_little():
    w = weights("gaussian", (256, 256))
    for n, m in (2, 4), (4, 8), (8, 16), (16, 32):
        ratio = block_sums(w, nm.tsenor(w, n, m), m) / block_sums(w, nm.transposable_mask(w, n, m), m)
        assert 0.998 < ratio.mean() <= ratio.max() <= 1 + 1e-6


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(device, dtype):
    generator = np.random.default_rng(0)
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        w = generator.integers(limits.min, limits.max, (8, 36), dtype, endpoint=True)
        w[0, 0] = limits.min
    else:
        w = (generator.standard_normal((8, 36)) * (generator.random((8, 36)) > 0.3)).astype(dtype)
    assert_optimal(w, solve(device, w, 2, 4), 2, 4)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        *[(np.float32, scale) for scale in (1e-42, 1e-38, 1e-30, 1e30, 3e38)],
        *[(np.float64, scale) for scale in (1e-320, 1e-300, 1e-44, 1e39, 1.7e308)],
        *[(np.float16, scale) for scale in (1e-6, 60_000)],
        *[(ml_dtypes.bfloat16, scale) for scale in (1e-39, 3e38)],
    ],
)
@pytest.mark.parametrize(("n", "m"), [(2, 4), (8, 16)])
def test_scale_does_not_matter(device, dtype, scale, n, m):
    if device.name == "emulated" and scale < np.finfo(np.float64).smallest_normal:
        pytest.skip("the host flushes float64 subnormals along with float32 ones; a GPU does not")
    w = (np.random.default_rng(0).uniform(-1, 1, (m, 3 * m)) * scale).astype(dtype)
    ordinary = w.astype(np.float64) / scale
    assert_optimal(ordinary, solve(device, w, n, m), n, m)


def test_neighbouring_blocks_may_differ_by_any_factor(device):
    w = weights("gaussian", (16, 48)).astype(np.float64)
    assert_optimal(w, solve(device, w * np.repeat([1e-300, 1, 1e300], 16), 8, 16), 8, 16)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("n", "m"), [(2, 4), (8, 16)])
def test_a_view_gives_the_mask_of_its_copy(device, solver, n, m):
    for view in views(weights("four-bit", (2, 2 * m, 3 * m))):
        assert (
            solve(device, view, n, m, solver=solver) == solve(device, view.copy(), n, m, solver=solver)
        ).all()


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_block_does_not_depend_on_its_neighbours(device, solver):
    w = np.stack([weights(kind, (16, 16)) for kind in KINDS])
    together = solve(device, w, 8, 16, solver=solver)
    for block, mask in zip(w, together, strict=True):
        assert (solve(device, block, 8, 16, solver=solver) == mask).all()


@pytest.mark.parametrize("shape", [(40, 40), (44, 44), (2, 1, 5, 67), (1, 1)])
@pytest.mark.parametrize(("solver", "n", "m"), [(solver, 8, 16) for solver in SOLVERS] + [("exact", 2, 4)])
def test_padding_solves_with_zeros_and_crops(device, solver, n, m, shape):
    w = weights("gaussian", shape)
    padded = np.pad(w, [(0, 0)] * (w.ndim - 2) + [(0, -size % m) for size in shape[-2:]])
    expected = solve(device, padded, n, m, solver=solver)[..., : shape[-2], : shape[-1]]
    assert (solve(device, w, n, m, solver=solver, pad=True) == expected).all()


def test_rows_longer_than_a_strip_on_several_threads():
    w = weights("gaussian", (3, 100, 2500)).astype(np.float16)
    for n, m in (2, 4), (5, 12):
        pieces = [nm.transposable_mask(w[..., k : k + 96], n, m, pad=True) for k in range(0, 2500, 96)]
        assert (nm.transposable_mask(w, n, m, pad=True) == np.concatenate(pieces, axis=-1)).all()


@pytest.mark.parametrize("solver", SOLVERS)
def test_n_equal_to_m_keeps_everything(device, solver):
    assert solve(device, weights("sparse", (8, 12)), 4, 4, solver=solver).all()
    assert solve(device, weights("sparse", (3, 5)), 1, 1, solver=solver).all()


@pytest.mark.parametrize("shape", [(0, 16), (16, 0), (0, 16, 16), (0, 5)])
def test_empty_input(device, shape):
    assert solve(device, np.zeros(shape, np.float32), 8, 16).size == 0


@pytest.mark.parametrize(
    ("dtype", "bad"), [(np.float32, np.nan), (np.float64, -np.inf), (np.float16, np.inf)]
)
@pytest.mark.parametrize(("n", "m"), [(2, 4), (8, 16), (4, 4)])
def test_the_first_non_finite_entry_is_named(device, dtype, bad, n, m):
    w = weights("gaussian", (2, 32, 48)).astype(dtype)
    w[1, 19, 2] = w[1, 17, 40] = w[1, 18, 41] = bad
    with pytest.raises(ValueError, match=r"NaN or an infinity at index \(1, 17, 40\)"):
        solve(device, w, n, m)


@pytest.mark.parametrize("solver", SOLVERS)
def test_unchecked_non_finite_entries_count_as_zero(device, solver):
    w = weights("gaussian", (16, 48))
    w[3, 4], w[5, 20], w[:, 32:] = np.nan, -np.inf, np.nan
    cleaned = np.where(np.isfinite(w), w, 0)
    mask = solve(device, w, 8, 16, solver=solver, check_finite=False)
    assert (mask == solve(device, cleaned, 8, 16, solver=solver)).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: nm.transposable_mask(w[:40, :40], 8, 16), ValueError, r"\(40, 40\).*pad=True"),
        (lambda w: nm.nm_mask(w[:, :44], 8, 16), ValueError, r"\(48, 44\).*pad=True"),
        (lambda w: nm.transposable_mask(w, 4, 2), ValueError, "n=4, m=2"),
        (lambda w: nm.transposable_mask(w, 0, 4), ValueError, "n=0, m=4"),
        (lambda w: nm.is_transposable(w, 1, 65), ValueError, "m <= 64"),
        (lambda w: nm.transposable_mask(w, 2.0, 4), TypeError, "n must be an integer, got 2.0"),
        (lambda w: nm.transposable_mask(w, True, 4), TypeError, "n must be an integer"),
        (lambda w: nm.transposable_mask(w, 2, 4, solver="best"), ValueError, "'exact'.*got 'best'"),
        (lambda w: nm.transposable_mask(w[0], 2, 4), ValueError, r"two axes, got shape \(48,\)"),
        (lambda w: nm.transposable_mask(w * 1j, 2, 4), TypeError, "w has dtype complex"),
        (lambda w: nm.transposable_mask(None, 2, 4), TypeError, "w must be an array"),
        (lambda w: nm.tsenor(w, 2, 4, tau=0), ValueError, "tau must be above 0"),
        (lambda w: nm.tsenor(w, 2, 4, tau=np.nan), ValueError, "tau must be above 0"),
        (lambda w: nm.tsenor(w, 2, 4, tau="40"), TypeError, "tau must be a number"),
        (lambda w: nm.tsenor_plan(w, 2, 4, iterations=0), ValueError, "iterations must be from 1"),
        (lambda w: nm.tsenor(w, 2, 4, iterations=10**9), ValueError, "iterations must be from 1"),
        (lambda w: nm.nm_mask(w, 2, 4, axis=2), ValueError, "axis=2 is not an axis"),
        (lambda w: nm.apply_mask(w, w), TypeError, "mask has dtype float64.*bool"),
        (lambda w: nm.apply_mask(w, w[:5] > 0), ValueError, r"mask has shape \(5, 48\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((48, 48)))
