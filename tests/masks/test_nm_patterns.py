"""``nm_mask``, ``apply_mask`` and ``is_transposable``, on every device."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nmsparse as nm
from nmsparse import reference
from tests.masks.mask_cases import FLOATS, KINDS, views, weights


@settings(max_examples=40)
@given(data=st.data(), kind=st.sampled_from(KINDS), axis=st.integers(-3, 2))
def test_nm_mask_equals_its_twin(device, data, kind, axis):
    if device.name == "cpu":
        m = data.draw(st.integers(1, 64))
        n = data.draw(st.integers(1, m))
    else:
        n, m = data.draw(st.sampled_from([(2, 4), (7, 12)]))
    sizes = st.sampled_from([1, 3, 24, 70])
    w = weights(kind, (data.draw(sizes), data.draw(sizes), 2 * m))
    mask = device.get(nm.nm_mask(device.put(w), n, m, axis=axis, pad=True))
    assert (mask == reference.nm_mask(w, n, m, axis=axis)).all()


@pytest.mark.parametrize("axis", [1, 2])
def test_nm_mask_of_views(device, axis):
    for view in views(weights("four-bit", (2, 8, 12))):
        mask = device.get(nm.nm_mask(device.put(view), 2, 4, axis=axis))
        assert (mask == reference.nm_mask(view, 2, 4, axis=axis)).all()


def test_nm_mask_of_a_transposed_matrix(device):
    w = weights("four-bit", (72, 50)).T
    assert (device.get(nm.nm_mask(device.put(w), 2, 4)) == reference.nm_mask(w, 2, 4)).all()


@pytest.mark.parametrize(
    "w",
    [
        np.array([1, -1 - 2**-51, 1 + 2**-52, 0]),
        np.array([2**62, -(2**63), 2**62 + 1, 0]),
        np.array([126, -128, 127, -1], np.int8),
        np.array([127, 255, 128, 1], np.uint8),
        np.array([1e-45, -4e-45, 3e-45, 0], np.float32),
        *[np.array([1, -3, 2, -0.0], dtype) for dtype in FLOATS[:2]],
    ],
    ids=lambda w: w.dtype.name,
)
def test_nm_mask_ranks_exactly_in_the_input_dtype(device, w):
    assert device.get(nm.nm_mask(device.put(w), 2, 4)).tolist() == [False, True, True, False]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.int64])
def test_nm_mask_breaks_ties_at_the_ends_of_a_dtype(dtype):
    limits = np.iinfo(dtype)
    w = np.random.default_rng(0).choice(np.array([0, 0, 0, 1, limits.min, limits.max], dtype), (40, 64))
    order = np.argsort(-abs(w.astype(object)).reshape(-1, 16), axis=1, kind="stable")
    assert (nm.nm_mask(w, 9, 16) == (order.argsort(axis=1) < 9).reshape(w.shape)).all()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("order", "CF")
def test_nm_mask_with_non_finite_entries(device, axis, order):
    w = np.array(weights("gaussian", (8, 40)), order=order)
    w[5, 33], w[6, 1] = np.inf, np.nan
    with pytest.raises(ValueError, match=r"index \(5, 33\)"):
        nm.nm_mask(device.put(w), 2, 4, axis=axis)
    mask = device.get(nm.nm_mask(device.put(w), 2, 4, axis=axis, check_finite=False))
    assert (mask == reference.nm_mask(np.where(np.isfinite(w), w, 0), 2, 4, axis=axis)).all()


@pytest.mark.parametrize("dtype", [*FLOATS, np.int8])
def test_apply_mask_copies_kept_bits_and_writes_positive_zeros(device, dtype):
    w = weights("four-bit", (2, 5, 48)).astype(dtype)
    keep = np.random.default_rng(0).random(w.shape) < 0.5
    if dtype != np.int8:
        w[0, 0, :8] = np.nan
    for values, mask in [(w, keep), (w, keep[0, 0]), *zip(views(w), reversed(views(keep)), strict=True)]:
        result = device.get(nm.apply_mask(device.put(values), device.put(mask)))
        assert result.dtype == dtype
        bits = f"u{w.itemsize}"
        assert (result.view(bits) == np.where(mask, values.view(bits), 0)).all()


def test_apply_mask_takes_any_number_of_axes(device):
    for shape in (), (5,), (0, 3), (2, 1, 3, 2):
        w = np.full(shape, -2, np.float32)
        assert device.get(nm.apply_mask(device.put(w), device.put(np.array(True)))).tolist() == w.tolist()


@settings(max_examples=60)
@given(data=st.data(), shape=st.tuples(st.integers(1, 2), st.integers(1, 70), st.integers(1, 70)))
def test_is_transposable_finds_the_fullest_group(device, data, shape):
    m = data.draw(st.integers(1, 64) if device.name == "cpu" else st.sampled_from([4, 12, 64]))
    a = data.draw(st.sampled_from(views(weights(data.draw(st.sampled_from(KINDS[:3])), shape))))
    counts = [np.add.reduceat(a != 0, range(0, shape[axis], m), axis, int).max() for axis in (1, 2)]
    fullest = int(max(*counts, 1))
    assert nm.is_transposable(device.put(a), fullest, m) is True
    assert fullest == 1 or nm.is_transposable(device.put(a), fullest - 1, m) is False


@pytest.mark.parametrize("dtype", FLOATS)
def test_is_transposable_counts_nan_and_subnormals_but_not_negative_zero(device, dtype):
    smallest = np.ones((), f"u{np.dtype(dtype).itemsize}").view(dtype)
    for value, expected in (-0.0, True), (np.nan, False), (smallest, False):
        a = np.eye(4).astype(dtype)
        a[0, 3] = value
        assert nm.is_transposable(device.put(a), 1, 4) is expected


def test_is_transposable_checks_both_directions_of_wide_matrices():
    mask = nm.transposable_mask(weights("gaussian", (48, 9000)), 5, 12)
    assert nm.is_transposable(mask, 5, 12)
    mask[-1, -12:] = np.roll(mask[-1, -12:], 1)
    assert not nm.is_transposable(mask, 5, 12)
    assert not nm.is_transposable(mask.T, 5, 12)
    assert nm.is_transposable(mask[:0], 5, 12)


@pytest.mark.parametrize(("n", "m"), [(2, 4), (13, 32)])
def test_nm_mask_of_long_ragged_lines_on_several_threads(n, m):
    w = weights("four-bit", (301, 2100))
    for view in w, w[:, :2048], w[:, :2048].copy(), w[:, 1:2098]:
        assert (nm.nm_mask(view, n, m, pad=True) == reference.nm_mask(view, n, m)).all()
    assert (nm.nm_mask(w, n, m, axis=0, pad=True) == reference.nm_mask(w, n, m, axis=0)).all()
    w[200, 2099] = w[290, 5] = np.nan
    with pytest.raises(ValueError, match=r"index \(200, 2098\)"):
        nm.nm_mask(w[:, 1:], n, m, pad=True)
