"""Complex Kronecker-sparse matrices."""

import functools

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import dft, hadamard
from scipy.sparse.linalg import lsqr

import nmsparse as nm
from nmsparse import reference
from tests.kronecker import ks_cases
from tests.kronecker.ks_cases import Case, chain_on

THREE = (1, 5, 3, 4), (2, 3, 2, 2), (4, 2, 3, 1)


def complex_arrays(patterns, batch, batch_last=False, dtype=np.complex128, exact=True):
    case = Case(patterns, ks_cases.F64, batch, batch_last)
    parts = ([x, dy, *factors] for x, factors, dy in (case.arrays(exact, seed) for seed in (0, 1)))
    x, dy, *factors = ((real + 1j * imaginary).astype(dtype) for real, imaginary in zip(*parts, strict=True))
    return x, factors, dy


def check(device, x, factors, dy, batch_last=False):
    chain, there = chain_on(device, factors), device.put(x)
    found_dx, found_dws = chain.grad(there, device.put(dy), batch_last=batch_last)
    y, dx, dws = ks_cases.expected(x, factors, dy, batch_last)
    found = [chain.apply(there, batch_last=batch_last), found_dx, *found_dws]
    for result, wanted in zip(found, [y, dx, *dws], strict=True):
        np.testing.assert_array_equal(device.get(result), wanted.astype(x.dtype), strict=True)


@pytest.mark.parametrize(("batch", "batch_last"), [(0, False), (1, False), (70, False), (70, True)])
def test_products_and_gradients_equal_the_dense_ones(device, batch, batch_last):
    check(device, *complex_arrays(((1, 2, 2, 2), (2, 2, 2, 1)), batch, batch_last, np.complex64), batch_last)


@settings(max_examples=40)
@given(
    pattern=st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20), st.integers(1, 9)),
    batch=st.integers(1, 80),
    batch_last=st.booleans(),
    dtype=st.sampled_from([np.complex64, np.complex128]),
    view=st.sampled_from(list(ks_cases.VIEWS.values())),
)
def test_any_pattern_and_layout(pattern, batch, batch_last, dtype, view):
    x, (w,), dy = complex_arrays((pattern,), batch, batch_last, dtype)
    y, dx, (dw,) = ks_cases.expected(x, [w], dy, batch_last)
    out = view(np.zeros_like(dy))
    nm.ks_matmul(view(x), view(w), batch_last=batch_last, out=out)
    found = out, *nm.ks_matmul_grad(view(x), view(w), view(dy), batch_last=batch_last)
    for result, wanted in zip(found, (y, dx, dw), strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_the_convention_is_pytorchs():
    x, factors, dy = complex_arrays(THREE, 6, exact=False)
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, *factors)]
    y, dy = leaves[0], torch.tensor(dy).conj()  # Lazily.
    for w in reversed(leaves[1:]):
        y = torch.einsum("nikl,ijkl->nijl", y.reshape(6, len(w), *w.shape[2:]), w).reshape(6, -1)
    wanted = torch.autograd.grad(y, leaves, dy)
    chain = nm.KSChain(leaves[1:])
    dx, dws = chain.grad(leaves[0], dy)
    torch.testing.assert_close([chain.apply(leaves[0]), dx, *dws], [y.detach(), *wanted])
    dx, dws = chain.grad(leaves[0], dy, need_dx=False, need_dw=[False, True, False])
    torch.testing.assert_close([dx, *dws], [None, None, wanted[2], None])


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_scipy_gets_the_adjoint(dtype):
    x, factors, y = complex_arrays(THREE, 2, batch_last=True, dtype=dtype, exact=False)
    chain, matrix = nm.KSChain(factors), functools.reduce(np.matmul, map(reference.ks_dense, factors))
    operator, x, y = chain.as_linear_operator(), x.astype(complex), y.astype(complex)
    assert operator.dtype == dtype
    for found, wanted in [
        (operator @ x.real, matrix @ x.real),
        (operator.rmatvec(y[:, 0]), matrix.conj().T @ y[:, 0]),
        (operator.H @ y, matrix.conj().T @ y),
        (matrix @ lsqr(operator, matrix @ x[:, 0], atol=1e-12, btol=1e-12, iter_lim=99)[0], matrix @ x[:, 0]),
        (chain.T.to_dense(), matrix.T),
        (chain.to_scipy().toarray(), matrix),
    ]:
        np.testing.assert_allclose(found, wanted, atol=1e-4 if dtype == np.complex64 else 1e-8)


@pytest.mark.parametrize(("dtype", "rounding"), [(np.complex64, 1e-5), (np.complex128, 1e-12)])
def test_factorize_recovers_the_dft_and_the_hadamard_matrix(dtype, rounding):
    reversed_bits = [int(f"{k:07b}"[::-1], 2) for k in range(128)]
    for matrix in np.fft.fft(np.eye(128))[:, reversed_bits], hadamard(128):
        chain = nm.factorize(matrix.astype(dtype), nm.butterfly_patterns(128))
        assert chain.factors[0].dtype == dtype
        np.testing.assert_allclose(chain.to_dense(), matrix, atol=rounding)


def test_two_factors_are_the_nearest():
    matrix, patterns = dft(24)[:, np.random.default_rng(0).permutation(24)], nm.monarch_patterns(24, 24)
    matrix *= np.random.default_rng(1).standard_normal(matrix.shape)
    left, right = map(reference.ks_dense, reference.ks_factorize(matrix, *patterns))
    np.testing.assert_allclose(nm.factorize(matrix, patterns).to_dense(), left @ right, atol=1e-10)


X, W = np.ones((4, 4), np.complex64), np.ones((1, 4, 4, 1), np.complex64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nm.ks_matmul(X.real, W), "x has dtype float32 but w has complex64"),
        (lambda: nm.nm_mask(X, 2, 4, signed=True), "w has dtype complex64"),
        (lambda: nm.apply_mask(X, X.real > 0), "w has dtype complex64"),
        (lambda: nm.is_transposable(torch.tensor(X), 2, 4), "a has dtype complex64"),
        (lambda: nm.prune_layer(X.real, 2, 4, gram=X), "gram has dtype complex64"),
        (lambda: nm.pack(X, 4, 4), "w has dtype complex64"),
        (lambda: jax.jit(nm.jax.ks_matmul)(X, W), "x has dtype complex64"),
        (lambda: nm.torch.KSLinear([W.shape], dtype=torch.complex64)(torch.tensor(X)), "complex64"),
    ],
)
def test_where_complex_numbers_have_no_meaning(call, message):
    with pytest.raises(TypeError, match=message):
        call()
