"""Chains, patterns, factorisation, and the argument rules of the Kronecker-sparse functions."""

import functools
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import hadamard
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, lsqr, spsolve

import nmsparse as nm
from nmsparse import reference

THREE = [(1, 5, 3, 4), (2, 3, 2, 2), (4, 2, 3, 1)]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def random_chain(patterns):
    return nm.KSChain([normal(*pattern) for pattern in patterns])


def dense(factors):
    return functools.reduce(np.matmul, map(reference.ks_dense, factors))


def test_a_chain_acts_as_its_dense_matrix():
    chain = random_chain(THREE)
    matrix = dense(chain.factors)
    assert chain.shape == matrix.shape == (20, 12)
    assert chain.patterns == tuple(THREE)
    for found, expected in [
        (chain.to_dense(), matrix),
        (chain.T.to_dense(), matrix.T),
        (chain @ normal(12), matrix @ normal(12)),
        (chain @ normal(12, 7), matrix @ normal(12, 7)),
        (normal(3, 20) @ chain, normal(3, 20) @ matrix),
        (chain.apply(normal(2, 3, 12)), normal(2, 3, 12) @ matrix.T),
        ((chain.T @ chain).to_dense(), matrix.T @ matrix),
    ]:
        np.testing.assert_allclose(found, expected, atol=1e-11, strict=True)


def test_a_chain_its_transpose_and_its_operator_follow_the_weights():
    chain = random_chain(THREE)
    transposed, operator = chain.T, chain.as_linear_operator()
    chain.factors[1][0] *= 3
    np.testing.assert_allclose(transposed.to_dense().T, dense(chain.factors), atol=1e-12)
    np.testing.assert_allclose(operator @ np.eye(12), dense(chain.factors), atol=1e-12)


@pytest.mark.parametrize("patterns", [THREE, THREE[1:2]])
def test_a_chain_becomes_a_sparse_array(patterns):
    chain = random_chain(patterns)
    matrix = chain.to_scipy()
    assert isinstance(matrix, csr_array)
    np.testing.assert_allclose(matrix.toarray(), dense(chain.factors), atol=1e-12)
    assert not any(np.shares_memory(matrix.data, w) for w in chain.factors)
    half = nm.KSChain([torch.tensor(w).bfloat16() for w in chain.factors]).T.to_scipy()
    assert half.dtype == np.float32
    np.testing.assert_allclose(half.toarray(), matrix.T.toarray(), atol=0.1)


def test_a_sparse_array_too_large_to_be_dense_goes_into_a_direct_solver():
    chain = nm.KSChain([normal(2**16, 2, 2, 1) + 9 * np.eye(2)[..., None]] * 2)
    np.testing.assert_allclose(chain @ spsolve(chain.to_scipy(), normal(2**17)), normal(2**17), atol=1e-10)


def test_gradients_keep_leading_axes_and_are_zero_for_an_empty_batch():
    chain = random_chain(THREE)
    dx, dws = chain.grad(normal(2, 1, 3, 12), normal(2, 1, 3, 20), need_dw=[True, False, True])
    np.testing.assert_allclose(dx, normal(2, 1, 3, 20) @ dense(chain.factors), atol=1e-12, strict=True)
    assert [dw if dw is None else dw.shape for dw in dws] == [THREE[0], None, THREE[2]]
    assert not any(dw.any() for dw in chain.grad(normal(0, 12), normal(0, 20))[1])


@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16])
def test_lsqr_takes_the_operator(dtype):
    chain = nm.KSChain([normal(*pattern).astype(dtype) for pattern in nm.monarch_patterns(36, 16)])
    operator, matrix = chain.as_linear_operator(), dense(chain.factors)
    assert isinstance(operator, LinearOperator)
    solution = lsqr(operator, normal(36), atol=1e-13, btol=1e-13, iter_lim=1000)[0]
    np.testing.assert_allclose(solution, np.linalg.lstsq(matrix, normal(36))[0], atol=1e-7)
    np.testing.assert_allclose(operator.H @ (1j * normal(36, 2)), matrix.T @ (1j * normal(36, 2)), atol=1e-12)
    np.testing.assert_allclose(operator @ np.arange(16), matrix @ np.arange(16), atol=1e-11)


@pytest.mark.gpu
def test_the_operator_and_factorize_stay_on_the_gpu():
    import cupy
    from cupyx.scipy.sparse import linalg

    matrix = dense(random_chain(nm.monarch_patterns(36, 16)).factors)
    operator = nm.factorize(cupy.asarray(matrix), nm.monarch_patterns(36, 16)).as_linear_operator()
    assert isinstance(operator, linalg.LinearOperator)
    solution = linalg.lsmr(operator, cupy.asarray(matrix @ normal(16)), atol=1e-13, btol=1e-13, maxiter=1000)[
        0
    ]
    np.testing.assert_allclose(solution.get(), normal(16), atol=1e-6)


def test_the_usual_monarch_patterns():
    assert nm.monarch_patterns(2048, 2048) == [(1, 32, 32, 64), (32, 64, 64, 1)]
    assert nm.monarch_patterns(1024, 2048) == [(1, 32, 32, 32), (32, 32, 64, 1)]
    assert nm.monarch_patterns(2048, 2048, blocks=4) == [(1, 4, 4, 512), (4, 512, 512, 1)]


@pytest.mark.parametrize(
    ("rows", "columns", "blocks"),
    [(1536, 576, None), (576, 1536, None), (1536, 576, 9), (192, 576, 4), (100, 96, None), (4, 4, None)],
)
def test_a_monarch_matrix_is_full_cheap_and_can_be_factorised(rows, columns, blocks):
    patterns = nm.monarch_patterns(rows, columns, blocks=blocks)
    assert blocks in (None, patterns[1][0])
    assert sum(map(math.prod, patterns)) <= rows * columns
    matrix = dense(random_chain(patterns).factors)
    assert matrix.shape == (rows, columns)
    assert matrix.all()
    np.testing.assert_allclose(nm.factorize(matrix, patterns).to_dense(), matrix, atol=1e-11)


@pytest.mark.parametrize(("rows", "columns"), [(97, 97), (1, 1), (50257, 768), (2, 1000), (35, 33)])
def test_sizes_with_no_monarch_split_get_a_suggestion_that_works(rows, columns):
    with pytest.raises(ValueError, match="no Monarch split") as raised:
        nm.monarch_patterns(rows, columns)
    suggested = dict(part.split("=") for part in str(raised.value).split("pad them to ")[1].split(", "))
    sizes = {name: int(size) for name, size in suggested.items()}
    assert sizes["out_features"] >= rows
    assert sizes["in_features"] >= columns
    assert len(nm.monarch_patterns(**sizes)) == 2


@pytest.mark.parametrize("size", [2, 8, 256])
def test_hadamard_is_a_butterfly(size):
    chain = nm.factorize(hadamard(size), nm.butterfly_patterns(size))
    assert len(chain.factors) == math.log2(size)
    np.testing.assert_allclose(chain.to_dense(), hadamard(size), atol=1e-12)


@st.composite
def chainable(draw, lengths):
    """Any chainable chain: factor i has p[i]·rank[i] rows and q[i]·rank[i + 1] columns in a block."""
    count, small = draw(lengths), st.integers(1, 3)
    p, q, ranks = ([draw(small) for _ in range(count)] for _ in range(3))
    ranks, a, d = [1, *ranks[1:], 1], draw(st.integers(1, 2)), draw(st.integers(1, 2))
    return [
        (a * math.prod(q[:i]), p[i] * ranks[i], q[i] * ranks[i + 1], d * math.prod(p[i + 1 :]))
        for i in range(count)
    ]


@settings(max_examples=60)
@given(chainable(st.integers(1, 4)))
def test_a_product_comes_back(patterns):
    matrix = dense(random_chain(patterns).factors)
    chain = nm.factorize(matrix, patterns)
    assert list(chain.patterns) == patterns
    np.testing.assert_allclose(dense(chain.factors), matrix, atol=1e-11 * np.abs(matrix).max())


@settings(max_examples=40)
@given(chainable(st.just(2)))
def test_two_factors_are_optimal(patterns):
    matrix = normal(*random_chain(patterns).shape)
    found = dense(nm.factorize(matrix, patterns).factors)
    np.testing.assert_allclose(found, dense(reference.ks_factorize(matrix, *patterns)), atol=1e-10)


def test_no_small_change_improves_two_factors():
    matrix = normal(24, 16)
    chain = nm.factorize(matrix, [(1, 6, 8, 4), (4, 8, 4, 1)])
    _, gradients = chain.grad(np.eye(16), (chain.to_dense() - matrix).T)
    assert max(np.abs(gradient).max() for gradient in gradients) < 1e-12


def test_factorize_keeps_the_type_and_does_not_overflow_half_precision():
    matrix = torch.tensor(hadamard(64) * 60_000.0, dtype=torch.float16)
    chain = nm.factorize(matrix, nm.monarch_patterns(64, 64))
    assert all(isinstance(w, torch.Tensor) and w.dtype == torch.float16 for w in chain.factors)
    torch.testing.assert_close(chain.to_dense(), matrix, rtol=2e-3, atol=0)


def test_out_may_be_strided_and_may_interleave_with_x():
    w, memory = normal(2, 3, 3, 2), np.zeros((4, 5, 24))
    x, out = memory[:, :3, :12], memory[:, :3, 12:]
    x[...] = normal(4, 3, 12)
    assert nm.ks_matmul(x, w, out=out) is out
    np.testing.assert_allclose(out, reference.ks_matmul(x, w), atol=1e-13)
    assert not memory[:, 3:].any()


def test_weights_convert_from_fly_as_the_docs_say():
    w1, w2, x = normal(4, 6, 5), normal(3, 7, 8), normal(2, 20)
    middle = np.einsum("kqp,bkp->bkq", w1, x.reshape(2, 4, 5)).reshape(2, 8, 3)
    expected = np.einsum("lsr,brl->bsl", w2, middle).reshape(2, 21)
    chain = nm.KSChain([w2.transpose(1, 2, 0)[None], w1[..., None]])
    np.testing.assert_allclose(chain.apply(x), expected, atol=1e-12)


X, W = np.ones((3, 4)), np.ones((1, 2, 2, 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nm.ks_matmul(X.T, W), ValueError, r"x has shape \(4, 3\).*needs \(\.\.\., 4\)"),
        (lambda: nm.ks_matmul(X, W, batch_last=True), ValueError, r"needs \(4, batch\)"),
        (lambda: nm.ks_matmul(X, W[0]), ValueError, r"w must have a pattern.*\(2, 2, 2\)"),
        (lambda: nm.ks_matmul(X, W[:, :0]), ValueError, "four positive sizes"),
        (lambda: nm.ks_matmul(X.astype("f4"), W), TypeError, "x has dtype float32 but w has float64"),
        (lambda: nm.ks_matmul(X.astype(int), W), TypeError, "x has dtype int64"),
        (lambda: nm.ks_matmul(X, None), TypeError, "w must be an array"),
        (lambda: nm.ks_matmul(X, W, out=X), ValueError, "out overlaps x"),
        (lambda: nm.ks_matmul(X[0], W, out=W.ravel()[2:6]), ValueError, "out overlaps w"),
        (lambda: nm.ks_matmul(X, W, out=np.ones((4, 3))), ValueError, r"out has shape \(4, 3\)"),
        (lambda: nm.ks_matmul(X, W, out=X.astype("f4")), TypeError, "out has dtype float32"),
        (lambda: nm.ks_matmul(X, W, out=np.broadcast_to(0.0, (3, 4))), ValueError, "out is read-only"),
        (
            lambda: nm.ks_matmul(X, W, out=torch.zeros(4).double().expand(3, 4)),
            ValueError,
            "overlap each other",
        ),
        (lambda: nm.ks_matmul(X, W, out=X.tolist()), TypeError, "out must be a mutable array"),
        (lambda: nm.ks_matmul_grad(X, W, X[:2]), ValueError, r"dy has shape \(2, 4\)"),
        (lambda: nm.KSChain([]), ValueError, "at least one factor"),
        (lambda: nm.KSChain(W), TypeError, r"pass \[w\]"),
        (lambda: nm.KSChain([W, W.astype("f4")]), TypeError, r"factors\[1\] has dtype float32"),
        (lambda: nm.KSChain([W, W[..., :1]]), ValueError, "has 4 columns, but .* has 2 rows"),
        (lambda: nm.KSChain([W]).grad(X, X, need_dw=[True] * 2), ValueError, "need_dw has 2 flags"),
        (lambda: nm.monarch_patterns(64, 64, blocks=5), ValueError, "choose one of 2, 4, 8, 16, 32"),
        (lambda: nm.monarch_patterns(0, 64), ValueError, "out_features must be from 1"),
        (lambda: nm.monarch_patterns(64, 64.0), TypeError, "in_features must be an integer"),
        (lambda: nm.butterfly_patterns(12), ValueError, "power of two.*pad it to 16"),
        (lambda: nm.factorize(X, [W.shape]), ValueError, r"patterns multiply to \(4, 4\)"),
        (lambda: nm.factorize(np.diag([1, np.nan, 1, 1]), [W.shape]), ValueError, r"index \(1, 1\)"),
        (lambda: nm.factorize(X, W.shape), ValueError, r"patterns\[0\] must have a pattern"),
        (lambda: nm.factorize(X, [(1, 128, 128, 3), (6, 64, 256, 1)]), ValueError, "not chainable: a₂ = 6"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_factor_that_changed_its_shape_in_place_is_refused():
    factors = [np.ones((1, 2, 2, 2)), np.ones((2, 2, 2, 1))]
    chain = nm.KSChain(factors)
    factors[0].resize((1, 2, 8, 2), refcheck=False)
    with pytest.raises(ValueError, match=r"factors\[0\].* has 16 columns"):
        chain.apply(np.ones(4))


@pytest.mark.parametrize("kind", ["real chain", "complex chain", "packed"])
def test_scipys_solvers_take_the_matrix_itself(kind):
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((1, 16, 8, 1)), rng.standard_normal(8)
    if kind == "packed":
        matrix = nm.pack(w[0, :, :, 0], 8, 8)
    else:
        matrix = nm.KSChain([w if kind == "real chain" else w + 1j * w[:, ::-1]])
    np.testing.assert_allclose(lsqr(matrix, matrix.to_dense() @ x, atol=1e-12, btol=1e-12)[0], x, atol=1e-9)
