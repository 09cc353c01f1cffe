"""A packed matrix against ``scipy.sparse`` on the same entries."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nmsparse as nm
from nmsparse.packed import bands
from tests.core.test_arrays import Bare, as_float32
from tests.kronecker.ks_cases import BF16, F16, F32, F64
from tests.packed.cases import packed_on, sparse

FORMATS = [
    f"{name}_{kind}" for name in ("csr", "csc", "coo", "bsr", "lil", "dok") for kind in ("array", "matrix")
]


def for_pairs(device, **more):
    """Run the decorated check on a packed matrix, SciPy's with the same stored entries, and ``more``."""
    on_cpu = device.name == "cpu"  # CUDA compiles a kernel for each pattern.
    patterns = st.integers(1, 20).flatmap(lambda m: st.tuples(st.integers(1, m), st.just(m)))

    def run(check):
        @settings(max_examples=100 if on_cpu else 12)
        @given(
            st.tuples(st.integers(0, 50), st.integers(0, 50)),
            patterns if on_cpu else st.just((2, 4)),
            st.sampled_from([BF16, F16, F32, F64] if on_cpu else [BF16]),
            st.booleans(),
            st.booleans(),
            st.fixed_dictionaries(more),
        )
        def draw(shape, pattern, dtype, transposable, transposed, drawn):
            w, mask = sparse(shape, *pattern, dtype, 0.8, transposable)
            p = packed_on(device, w, mask, *pattern, transposable)
            theirs = scipy.sparse.csr_array(
                (w[mask].astype(F64 if dtype == F64 else F32), mask.nonzero()), shape
            )
            check(*((p.T, theirs.T) if transposed else (p, theirs)), **drawn)

        draw()

    return run


def assert_same(device, p, theirs):
    """The same stored entries, in arrays that the constructor accepts."""
    p = nm.NMMatrix(
        p.values, p.bitmap, p.shape, p.n, p.m, transposable=p.transposable, transposed=p.transposed
    )
    assert (p.shape, p.ndim, p.nnz) == (theirs.shape, theirs.ndim, theirs.nnz)
    stored = np.zeros(theirs.shape, bool)
    stored[theirs.tocoo().coords] = True
    np.testing.assert_array_equal(device.get(p.mask), stored, strict=True)
    np.testing.assert_array_equal(device.get(p.toarray()), theirs.toarray().astype(p.dtype), strict=True)


def test_scalars(device):
    numbers = st.sampled_from([2, -0.5, True, np.float32(-4), np.float64(0.25), np.int64(8), np.array(2.0)])

    @for_pairs(device, scalar=numbers if device.name == "cpu" else st.sampled_from([2, -0.5]))
    def check(p, theirs, scalar):
        assert_same(device, p, theirs)
        dtype = p.dtype if type(scalar) in (int, float, bool) else (theirs * scalar).dtype
        for found, wanted in (
            (p * scalar, theirs * scalar),
            (scalar * p, scalar * theirs),
            (p / scalar, theirs / scalar),
        ):
            assert found.dtype == dtype
            assert_same(device, found, wanted)
        assert_same(device, -p, -theirs)
        view = p.T
        p *= scalar
        p /= 4
        assert_same(device, view, theirs.T * scalar / 4)


def test_copies_and_conversions(device):
    @for_pairs(device, dtype=st.sampled_from([BF16, F16, F32, F64] if device.name == "cpu" else [BF16]))
    def check(p, theirs, dtype):
        copies = p.copy(), p.astype(dtype), p[:], p * 1
        assert copies[1].dtype == dtype
        assert (p.astype(dtype, copy=False) is p) == (dtype == p.dtype)
        p.values[...], p.bitmap[...] = 0, 0
        for copy in copies:
            assert_same(device, copy, theirs)


def test_slices(device):
    @for_pairs(device, data=st.data())
    def check(p, theirs, data):
        def whole_groups(length):
            edges = range(0, length + 2 * p.m, p.m)
            bounds = st.sampled_from([None, *edges, *(edge - length for edge in edges if edge < length)])
            return st.builds(slice, bounds, bounds)

        free = None if p.transposable else int(p.transposed)
        for _ in range(3):
            key = tuple(
                data.draw(st.slices(n) if k == free else whole_groups(n)) for k, n in enumerate(p.shape)
            )
            assert_same(device, p[key], theirs[key])
        assert_same(device, p[key[0]], theirs[key[0], :])
        assert_same(device, p[..., key[1]], theirs[:, key[1]])


def test_pack_and_is_transposable_take_scipys_arrays(device, monkeypatch):
    if device.name == "gpu":
        pytest.skip("SciPy's arrays are in host memory")
    monkeypatch.setattr(bands, "_ENTRIES_PER_BAND", 200 if device.name == "cpu" else 10_000)

    @for_pairs(device, kind=st.sampled_from(FORMATS), n=st.integers(1, 4))
    def check(p, theirs, kind, n):
        p, theirs = (p.T, theirs.T) if p.transposed else (p, theirs)
        given, options = getattr(scipy.sparse, kind)(theirs), {"transposable": p.transposable, "pad": True}
        assert_same(device, nm.pack(given, p.n, p.m, **options), scipy.sparse.csr_array(theirs.toarray()))
        for mask in p.mask, scipy.sparse.csr_array(p.mask):
            assert_same(device, nm.pack(given, p.n, p.m, mask=mask, **options), theirs)
        for pattern in (p.n, p.m), (n, 4):
            wanted = nm.is_transposable(p.to_dense(), *pattern)
            assert nm.is_transposable(given, *pattern) is nm.is_transposable(p, *pattern) is wanted


def test_duplicates_are_summed_and_the_callers_array_is_left_alone():
    data = [1.0, 2.0, 5.0, -5.0, 0.0]
    w = scipy.sparse.coo_array((data, ([0, 0, 0, 0, 1], [1, 1, 0, 0, 1])), (2, 2))
    assert nm.is_transposable(w, 1, 2)
    assert nm.pack(w, 1, 2).toarray().tolist() == [[0, 3], [0, 0]]
    assert w.data.tolist() == data


def test_a_sparse_array_too_large_to_be_dense_is_checked():
    w = scipy.sparse.eye_array(10**5, 10**7)
    assert nm.is_transposable(w, 1, 4)
    assert not nm.is_transposable(w + scipy.sparse.eye_array(10**5, 10**7, k=1), 1, 4)
    assert not nm.is_transposable(scipy.sparse.coo_array([0, 0, 0, 0, 1.0, np.nan]), 1, 4)


@pytest.mark.parametrize(
    ("make", "kind", "half"),
    [
        (lambda w: torch.nn.Parameter(torch.tensor(w)), torch.Tensor, torch.bfloat16),
        (jnp.asarray, type(jnp.ones(1)), jnp.bfloat16),
        (np.asarray, np.ndarray, "bfloat16"),
    ],
    ids=["torch", "jax", "numpy"],
)
def test_the_framework_is_kept(make, kind, half):
    w, mask = sparse((8, 12), 2, 4)
    values, bitmap = nm.reference.pack(w, 2, 4, mask=mask)
    p = nm.NMMatrix(make(values), bitmap, w.shape, 2, 4)
    in_place = p.copy()
    in_place *= 2
    for found, wanted in [
        (p.astype(half), w),
        (p.astype(half) * 3, w * 3),
        (make(np.array(2, F32)) * p / make(np.array(4, F32)), w / 2),
        (in_place, w * 2),
        (p.T[4:, :4], w.T[4:, :4]),
        (p[:0], w[:0]),
    ]:
        assert all(
            isinstance(each, kind) for each in (found.values, found.bitmap, found.mask, found.toarray())
        )
        np.testing.assert_array_equal(as_float32(found.toarray()), wanted)
    assert (p.astype(half) * 3).dtype == half
    assert p.nnz == mask.sum()


def test_arrays_that_have_only_dlpack():
    w, mask = sparse((8, 12), 2, 4)
    p = nm.NMMatrix(*map(Bare, nm.reference.pack(w, 2, 4, mask=mask)), w.shape, 2, 4)
    assert ((p / 2).astype(F64)[4:].toarray() == w[4:] / 2).all()


def test_scaling_rounds_once_and_leaves_unused_slots_as_they_are():
    p = nm.pack(np.array([[2.0**-10, 0, 0, 0]], F16), 2, 4, pad=True)
    assert (p * -(2**20)).values.tobytes() == np.array([-1024, 0], F16).tobytes()
    p *= -(2**20)
    assert p.values.tobytes() == np.array([-1024, 0], F16).tobytes()


def test_a_matrix_of_jaxs_arrays_never_changes():
    p = other = nm.pack(jnp.eye(4), 2, 4)
    p /= 2
    assert (p.toarray()[0, 0], other.toarray()[0, 0]) == (0.5, 1)


def test_a_view_says_that_it_is_one():
    p = nm.pack(sparse((8, 8), 2, 4)[0], 2, 4)
    assert (p.transposed, p.T.transposed, p.T.T.transposed) == (False, True, False)
    assert ("transposed" in repr(p), "transposed" in repr(p.T)) == (False, True)


P, CROWDED = nm.pack(np.eye(8, 12), 2, 4), scipy.sparse.csr_array(np.ones((4, 4)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: P[1:4], ValueError, "rows 1 to 3 are not a run of whole groups of 4.*to_scipy"),
        (lambda: P[:, :6], ValueError, "columns 0 to 5 .*to_scipy"),
        (lambda: P.T[:6], ValueError, "rows 0 to 5 .*to_scipy"),
        (lambda: P[::2], ValueError, "in steps of 2 .*to_scipy"),
        (lambda: P[:, ::-1], ValueError, "in steps of -1 .*to_scipy"),
        (lambda: P[0, 0], TypeError, "only slices as indices, got int.*to_scipy"),
        (lambda: P[np.arange(4)], TypeError, "got ndarray.*to_scipy"),
        (lambda: list(P), TypeError, "to_scipy"),
        (lambda: P[:, :, :], IndexError, "2 axes"),
        (lambda: P * np.ones(12), TypeError, r"real scalar for \*, got ndarray.*to_scipy"),
        (lambda: P * P, TypeError, "got NMMatrix.*to_scipy"),
        (lambda: P * np.complex64(1), TypeError, "got complex.*to_scipy"),
        (lambda: P / 0, ZeroDivisionError, "divided by zero"),
        (lambda: P.astype(int), TypeError, "not int64.*to_scipy"),
        (lambda: P.astype(torch.complex64), TypeError, "not complex64.*to_scipy"),
        (lambda: P.astype(F32, casting="safe"), TypeError, "from float64 to float32"),
        (lambda: nm.pack(jnp.eye(4), 2, 4).astype(F64), TypeError, "jax_enable_x64"),
        (lambda: nm.pack(CROWDED, 2, 4), ValueError, "w is not 2:4 sparse: row 0"),
        (lambda: nm.pack(CROWDED, 2, 4, mask=np.eye(4) > 0), ValueError, r"w\[0, 1\] is 1.0"),
        (lambda: nm.pack(CROWDED[:3], 4, 4), ValueError, "pass pad=True"),
        (lambda: nm.pack(CROWDED.astype("i4"), 4, 4), TypeError, "w has dtype int32"),
        (lambda: nm.pack(scipy.sparse.coo_array([1.0]), 1, 1), ValueError, "w must be a matrix"),
        (lambda: nm.is_transposable(CROWDED * 1j, 2, 4), TypeError, "a has dtype complex128"),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
