"""``signed`` and ``within``, on every device."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nmsparse as nm
from nmsparse import reference
from nmsparse.masks import constrained
from tests.masks.mask_cases import DTYPES, KINDS, assert_exactly_n, blocks, views, weights

SOLVERS = {name: partial(nm.transposable_mask, solver=name) for name in ("exact", "tsenor", "greedy")}
FUNCTIONS = SOLVERS | {"nm_mask": nm.nm_mask}
TWINS = {
    "exact": reference.optimal_mask,
    "tsenor": reference.tsenor_mask,
    "greedy": reference.greedy_mask,
    "nm_mask": reference.nm_mask,
}


def solve(device, name, w, n, m, within=None, **options):
    within = None if within is None else device.put(within)
    return device.get(FUNCTIONS[name](device.put(w), n, m, within=within, **options))


def room_for(n, m, shape, share, seed=0):
    """A random n:m mask, and this share of the other entries."""
    generator = np.random.default_rng(seed)
    return nm_by_rolling(n, m, shape, generator) | (generator.random(shape) < share)


def nm_by_rolling(n, m, shape, generator):
    rows, columns = (generator.permutation(m)[np.arange(size) % m] for size in shape[-2:])
    return np.broadcast_to((rows[:, None] + columns) % m < n, shape)


def assert_as_good(w, mask, best, m, signed):
    scores = w.astype(np.float64) if signed else np.abs(w.astype(np.float64))
    loss = blocks(scores * best - scores * mask, m).sum(axis=(-3, -1))
    assert (loss <= 1e-6 * blocks(np.abs(scores) * (mask | best), m).sum(axis=(-3, -1))).all()


@settings(max_examples=40)
@given(
    data=st.data(),
    kind=st.sampled_from(KINDS),
    signed=st.booleans(),
    share=st.sampled_from([0, 0.1, 0.5, 0.9, None]),
    seed=st.integers(0, 2**32),
)
def test_exact_is_optimal_among_the_masks_allowed(device, data, kind, signed, share, seed):
    anything = st.integers(1, 24).flatmap(lambda m: st.tuples(st.integers(1, m), st.just(m)))
    n, m = data.draw(anything if device.name == "cpu" else st.sampled_from([(2, 4), (8, 16)]))
    w = weights(kind, (m, 3 * m), seed)
    within = None if share is None else room_for(n, m, w.shape, share, seed)
    mask = solve(device, "exact", w, n, m, within, signed=signed)
    assert_exactly_n(mask, n, m)
    assert within is None or (mask <= within).all()
    assert_as_good(w, mask, reference.optimal_mask(w, n, m, signed=signed, within=within), m, signed)


def test_the_largest_block():
    w, within = weights("gaussian", (64, 64)), room_for(20, 64, (64, 64), 0.2)
    mask = nm.transposable_mask(w, 20, 64, signed=True, within=within)
    assert (mask == reference.exact_mask(w, 20, 64, signed=True, within=within)).all()


@pytest.mark.parametrize("outlier", [-1e9, 1e9])
def test_a_huge_logit_does_not_blind_the_solver_to_the_rest(device, outlier):
    w = weights("gaussian", (3, 16, 16))
    rest = w.copy()
    w[:, 1, 2], rest[:, 1, 2] = outlier, 0
    mask, best = solve(device, "exact", w, 8, 16, signed=True), reference.optimal_mask(w, 8, 16, signed=True)
    assert (mask[:, 1, 2] == (outlier > 0)).all()
    np.testing.assert_allclose((rest * mask).sum(), (rest * best).sum(), rtol=1e-3)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("signed", "share"), [(True, None), (False, 0.9), (True, 0.5), (False, 0)])
def test_each_solver_equals_its_twin(device, name, signed, share):
    w = weights("gaussian", (2, 16, 48)) - 1
    within = None if share is None else room_for(8, 16, w.shape, share)
    mask = solve(device, name, w, 8, 16, within, signed=signed)
    assert (mask == TWINS[name](w, 8, 16, signed=signed, within=within)).all()


@pytest.mark.parametrize("name", ["exact", "nm_mask"])
@pytest.mark.parametrize("signed", [False, True])
def test_padding_is_allowed_and_scores_lowest(device, name, signed):
    w = weights("gaussian", (2, 21, 43)) - 3
    within = room_for(8, 16, w.shape, 0.5)
    mask = solve(device, name, w, 8, 16, within, signed=signed, pad=True)
    best = TWINS[name](w, 8, 16, signed=signed, within=within)
    # The corner's lowest entry ties with the padding.
    assert (mask != best)[:, 16:, 32:].sum() <= 2
    assert (mask == best)[:, :16].all()
    assert (mask == best)[..., :32].all()


@pytest.mark.parametrize("name", ["exact", "greedy", "nm_mask"])
def test_chunks_and_layouts_change_nothing(name, monkeypatch):
    w, within = weights("four-bit", (3, 22, 12)), room_for(2, 4, (3, 22, 12), 0.6)
    call = partial(FUNCTIONS[name], n=2, m=4, signed=True, pad=True)
    whole = [call(view.copy(), within=within) for view in views(w)]
    for size in 100, 600:
        monkeypatch.setattr(constrained, "_HOST_CHUNK", size)
        for view, expected in zip(views(w), whole, strict=True):
            assert (call(view, within=np.asfortranarray(within)) == expected).all()
        broken = w.copy()
        broken[2, 17, 5] = np.nan
        with pytest.raises(ValueError, match=r"w has a NaN or an infinity at index \(2, 17, 5\)"):
            call(broken)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_to_its_limits(dtype):
    if np.dtype(dtype).kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [low, low + 1, low + 2, 3, high - 3, high - 2, high - 1, 0]
    elif dtype == np.bool_:
        values = [0, 1] * 4
    else:
        limits = ml_dtypes.finfo(dtype)
        values = [
            limits.min,
            -1,
            -limits.smallest_subnormal,
            -0.0,
            0.0,
            limits.smallest_subnormal,
            1,
            limits.max,
        ]
    w = np.random.default_rng(0).choice(np.array(values, dtype), (16, 32))
    within = room_for(2, 4, w.shape, 0.6)
    for signed in False, True:
        exact = np.array([each if signed else abs(each) for each in map(as_number, w.ravel())], object)
        ranks = np.unique(exact, return_inverse=True)[1].reshape(w.shape)
        assert (
            nm.nm_mask(w, 2, 4, signed=signed, within=within) == reference.nm_mask(ranks, 2, 4, within=within)
        ).all()
        small = w.astype(np.float64) / 2**10
        best = reference.optimal_mask(small, 2, 4, signed=signed, within=within)
        assert_as_good(small, nm.transposable_mask(w, 2, 4, signed=signed, within=within), best, 4, signed)


def as_number(value):
    return int(value) if value.dtype.kind in "iub" else float(value)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_unchecked_non_finite_scores_count_as_zero(name):
    w = weights("gaussian", (16, 16))
    w[3, 4], w[5, :3] = np.nan, -np.inf
    call = partial(FUNCTIONS[name], n=8, m=16, signed=True)
    assert (call(w, check_finite=False) == call(np.where(np.isfinite(w), w, 0))).all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_block_that_holds_no_mask_is_named(device, name):
    w, within = weights("gaussian", (2, 32, 48)), np.ones((2, 32, 48), bool)
    within[1, 20, 32:41] = False
    place = "1, 20, 32:48" if name == "nm_mask" else "1, 16:32, 32:48"
    with pytest.raises(ValueError, match=rf"within\[{place}\] holds no full 8:16 mask"):
        solve(device, name, w, 8, 16, within)


def test_lines_with_room_do_not_make_a_mask():
    within = np.eye(4, dtype=bool)
    within[0, :], within[1:3, :3] = True, [[True, False, False]]
    with pytest.raises(ValueError, match=r"within\[0:4, 0:4\] holds no full 1:4 mask"):
        nm.transposable_mask(np.ones((4, 4)), 1, 4, within=within)
    with pytest.raises(ValueError, match="holds no full 4:4 mask"):
        nm.transposable_mask(np.ones((4, 4)), 4, 4, within=within)


def test_masks_nest_in_pytorch():
    w = torch.tensor(weights("gaussian", (32, 32))).bfloat16()
    outer = nm.transposable_mask(w, 8, 16)
    inner = nm.transposable_mask(w, 4, 16, within=outer)
    assert (inner <= outer).all()
    assert_exactly_n(inner.numpy(), 4, 16)


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt", "alps"])
@pytest.mark.parametrize("transposable", [True, False])
def test_prune_layer_stays_within(method, transposable):
    w, x = weights("gaussian", (32, 40)), weights("gaussian", (100, 40), seed=1)
    prune = partial(
        nm.prune_layer, w, 4, 16, method=method, gram=x.T @ x, transposable=transposable, pad=True
    )
    within = room_for(4, 16, w.shape, 0.4)
    pruned = prune(within=within)
    assert not pruned[~within].any()
    assert (np.count_nonzero(pruned[:, :32], axis=1) == 8).all()
    np.testing.assert_allclose(prune(within=np.ones(w.shape, bool)), prune(), atol=1e-4)
    within[17, 16:32] = False
    with pytest.raises(ValueError, match=r"within\[(17|16:32), 16:32\]"):
        prune(within=within)


@pytest.mark.parametrize("call", [nm.transposable_mask, nm.tsenor, nm.nm_mask, nm.prune_layer])
def test_a_bad_within_is_named(call):
    class OnGpu:
        def __dlpack_device__(self):
            return 2, 0

    w = np.ones((8, 8))
    for within, error, message in [
        (w, TypeError, "within has dtype float64"),
        (w[0] > 0, ValueError, r"within has shape \(8,\)"),
        (OnGpu(), ValueError, "within is on cuda:0"),
    ]:
        with pytest.raises(error, match=message):
            call(w, 2, 4, within=within)
