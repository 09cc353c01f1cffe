"""The products with W and Wᵀ and the weight gradient, on every device."""

import numpy as np
import pytest
from hypothesis import strategies as st

import nmsparse as nm
from tests.devices import Host
from tests.kronecker.ks_cases import BF16, F16, F32, F64, VIEWS, assert_exact, assert_rounded
from tests.packed.cases import (
    FEW,
    MANY,
    TYPES,
    check_products,
    for_random_matrices,
    packed_on,
    sparse,
    whole_numbers,
)

CPU = Host("cpu")
routes = pytest.mark.parametrize("batch", [FEW, MANY])


def test_the_reference_gradients_are_those_of_its_product():
    w, mask = sparse((6, 11), 2, 4, F64, full=0.8)
    values, bitmap = nm.reference.pack(w, 2, 4, mask=mask)
    x, dy, rest = whole_numbers((2, 3, 11), F64), whole_numbers((2, 3, 6), F64), (bitmap, w.shape, 2, 4)
    assert (nm.reference.nm_matmul(x, values, *rest) == x @ w.T).all()
    dx, dw = nm.reference.nm_matmul_grad(x, values, *rest, dy)
    for index in np.ndindex(values.shape):
        unit = np.zeros(values.shape)
        unit[index] = 1
        assert dw[index] == (dy * nm.reference.nm_matmul(x, unit, *rest)).sum()
    assert (dx == dy @ w).all()


def test_random_products_are_exact(device):
    batches = st.integers(1, 20) | st.integers(1, 80 if device.name == "emulated" else 600)

    @for_random_matrices(device, batch=batches, transposed=st.booleans(), batch_last=st.booleans())
    def check(matrix, batch, transposed, batch_last):
        p = packed_on(device, *matrix)
        check_products(device, *matrix[:2], p.T if transposed else p, batch, batch_last=batch_last)


def test_every_pattern():
    for m in range(1, 65):
        for n in range(1, m + 1):
            w, mask = sparse((5, 3 * m + n % 3), n, m, full=1 - n % 2 / 100, transposable=False)
            check_products(CPU, w, mask, packed_on(CPU, w, mask, n, m, False), [1, 6, 17, 130][(n + m) % 4])


@pytest.mark.parametrize(("values_type", "x_type"), TYPES, ids=str)
@routes
def test_real_numbers_are_summed_in_full_precision_and_rounded_once(device, values_type, x_type, batch):
    _, mask = sparse((48, 208), 8, 16)
    rng = np.random.default_rng(0)
    w = np.where(mask, rng.standard_normal(mask.shape), 0).astype(values_type)
    dy, x = (rng.standard_normal((batch, size)).astype(x_type) for size in w.shape)
    p, twin = packed_on(device, w, mask, 8, 16), (w.shape, 8, 16)
    values, bitmap = nm.reference.pack(w, 8, 16, mask=mask)

    def results(x, values, dy):
        return nm.reference.nm_matmul(x, values, bitmap, *twin), *nm.reference.nm_matmul_grad(
            x, values, bitmap, *twin, dy
        )

    ours = nm.nm_matmul(device.put(x), p), *nm.nm_matmul_grad(device.put(x), p, device.put(dy))
    assert [result.dtype for result in ours] == [x_type, x_type, values_type]
    for found, wanted, size in zip(
        ours, results(x, values, dy), results(abs(x), abs(values), abs(dy)), strict=True
    ):
        assert_rounded(device.get(found), wanted, size, terms=208)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@routes
def test_any_strides_and_read_only_arrays(view, batch):
    def read_only(array):
        array = view(array)
        array.flags.writeable = False
        return array

    for dtype in BF16, F32:
        w, mask = sparse((48, 200), 2, 4, dtype, full=1)
        check_products(CPU, w, mask, packed_on(CPU, w, mask, 2, 4, view=read_only), batch, view=read_only)


def test_one_row_repeated_by_a_stride_of_zero():
    w, mask = sparse((1, 256), 8, 16, full=1)
    arrays = (np.broadcast_to(array, (9, array.size)) for array in nm.reference.pack(w, 8, 16, mask=mask))
    p = nm.NMMatrix(*arrays, (9, 256), 8, 16, transposable=False)
    check_products(CPU, w.repeat(9, axis=0), mask.repeat(9, axis=0), p, FEW)


def test_leading_axes_operators_and_out(device):
    w, mask = sparse((8, 12), 2, 4, BF16)
    p, x = packed_on(device, w, mask, 2, 4), whole_numbers((2, 3, 12), BF16)
    wanted = x.astype(F64) @ w.astype(F64).T
    assert_exact(device, device.put(x) @ p.T, wanted, BF16)
    assert_exact(device, p @ device.put(x[0, 0]), wanted[0, 0], BF16)
    assert_exact(device, p @ device.put(x[0].T), wanted[0].T, BF16)
    out = device.put(np.zeros((3, 2, 8), BF16)).swapaxes(0, 1)
    assert nm.nm_matmul(device.put(x), p, out=out) is out
    assert_exact(device, out, wanted, BF16)


@pytest.mark.parametrize(("shape", "batch"), [((0, 8), 3), ((8, 0), 3), ((4, 8), 0)])
@pytest.mark.parametrize("batch_last", [False, True])
def test_empty_axes(device, shape, batch, batch_last):
    w, mask = sparse(shape, 2, 4)
    check_products(device, w, mask, packed_on(device, w, mask, 2, 4), batch, batch_last=batch_last)


def test_only_the_gradients_asked_for():
    w, mask = sparse((4, 8), 2, 4)
    p, x, dy = packed_on(CPU, w, mask, 2, 4), whole_numbers((8,), F32), whole_numbers((4,), F32)
    dx, dw = nm.nm_matmul_grad(x, p, dy)
    np.testing.assert_equal(nm.nm_matmul_grad(x, p, dy, need_dw=False), (dx, None))
    np.testing.assert_equal(nm.nm_matmul_grad(x, p, dy, need_dx=False), (None, dw))


@routes
@pytest.mark.parametrize("transposed", [False, True])
def test_a_nan_stays_in_its_vector_or_its_output(device, batch, transposed):
    w, mask = sparse((33, 50), 8, 16, BF16, full=1)
    dense, kept = (w.T, mask.T) if transposed else (w, mask)
    x = whole_numbers((batch, dense.shape[1]), BF16)
    wanted = (x.astype(F64) @ dense.astype(F64).T).astype(BF16)
    x[1, 7], dense[-1, np.flatnonzero(kept[-1])[0]] = np.inf, np.nan
    p = packed_on(device, w, mask, 8, 16)
    y = device.get(nm.nm_matmul(device.put(x), p.T if transposed else p))
    assert np.isnan(y[:, -1]).all()
    assert not np.isfinite(y[1, kept[:, 7]]).any()
    assert ((y[1] == wanted[1]) | np.isnan(y[1]))[~kept[:, 7]].all()
    assert (np.delete(y == wanted, 1, axis=0)[:, :-1]).all()


@routes
def test_a_nan_reaches_only_the_gradients_of_its_column(device, batch):
    w, mask = sparse((33, 50), 8, 16, BF16, full=0.9)
    dy, x = (whole_numbers((batch, size), BF16) for size in w.shape)
    x[-1, 7] = np.nan
    _, dw = nm.nm_matmul_grad(device.put(x), packed_on(device, w, mask, 8, 16), device.put(dy), need_dx=False)
    in_column = np.broadcast_to(np.arange(50) == 7, w.shape)
    assert (np.isnan(device.get(dw)) == nm.reference.pack(in_column, 8, 16, mask=mask)[0]).all()


P, X, Y = nm.pack(np.zeros((4, 8), F16), 2, 4), np.zeros((4, 8), F16), np.zeros((4, 4), F16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nm.nm_matmul(X, X), TypeError, "p must be an NMMatrix, got ndarray; make one with pack"),
        (lambda: nm.nm_matmul(Y, P), ValueError, r"4×8 matrix packed at 2:4 needs \(\.\.\., 8\)"),
        (lambda: nm.nm_matmul(X, P.T), ValueError, r"transposed matrix needs \(\.\.\., 4\)"),
        (lambda: nm.nm_matmul(X[0, 0], P), ValueError, r"x has shape \(\)"),
        (lambda: nm.nm_matmul(X, P, batch_last=True), ValueError, r"needs \(8, batch\)"),
        (lambda: nm.nm_matmul(X.astype(F64), P), TypeError, "convert x to float16 or float32"),
        (lambda: nm.nm_matmul(X.astype(int), P), TypeError, "x has dtype int64"),
        (lambda: nm.nm_matmul(X, P, out=X), ValueError, r"out has shape \(4, 8\)"),
        (lambda: nm.nm_matmul(X, P, out=X[:, :4]), ValueError, "out overlaps x"),
        (lambda: nm.nm_matmul(X, P, out=P.values), ValueError, "out overlaps values"),
        (lambda: nm.nm_matmul_grad(X, P, X), ValueError, r"dy has shape \(4, 8\)"),
        (lambda: nm.nm_matmul_grad(X, P, Y.astype(F32)), TypeError, "dy has dtype float32"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_array_that_changes_its_shape_later_is_refused():
    p = nm.pack(X, 2, 4)
    p.bitmap.shape = 1, 4
    with pytest.raises(ValueError, match="bitmap has shape"):
        nm.nm_matmul(X, p)
