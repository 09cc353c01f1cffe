"""The CPU kernel for transposable 2:4 that shares its loads of x."""

import numba
import numpy as np
import pytest

import nmsparse as nm
from nmsparse._core.arrays import Layout
from nmsparse._core.packed_operand import Packed
from nmsparse._core.scheme import Scheme
from nmsparse._cpu.packed import nm_matmul
from nmsparse._cpu.packed.column_pairs import plan_paired
from nmsparse._cpu.runtime import processor
from nmsparse._dispatch import plans
from tests.cpu.guards import guarded, posix
from tests.kronecker.ks_cases import BF16, F16, F32, F64, VIEWS
from tests.packed import routines
from tests.packed.cases import check_products, packed_on, sparse, whole_numbers, wrapped
from tests.packed.test_cpu import CPU, guarded_scratch  # noqa: F401

LEAST = nm_matmul.MIN_PAIRED
pytestmark = [posix, pytest.mark.usefixtures("guarded_scratch")]


@pytest.fixture(autouse=True)
def on_avx2(monkeypatch):
    """Only the rule sees this. The kernel compiles for any processor."""
    for name in "HAS_AVX2", "HAS_AVX512", "HAS_BFLOAT16_DOT":
        monkeypatch.setattr(processor, name, name == "HAS_AVX2")


@pytest.mark.parametrize(
    ("scheme", "dtype", "batch", "has_avx512", "is_paired"),
    [
        (Scheme(2, 4), F32, LEAST, False, True),
        (Scheme(2, 4), BF16, LEAST, False, True),
        (Scheme(2, 4), F32, LEAST - 1, False, False),
        (Scheme(2, 4), F64, LEAST, False, False),
        (Scheme(2, 4), F32, LEAST, True, False),
        (Scheme(2, 4, False), F32, LEAST, False, False),
        (Scheme(4, 8), F32, LEAST, False, False),
    ],
)
def test_the_rule(monkeypatch, scheme, dtype, batch, has_avx512, is_paired):
    monkeypatch.setattr(processor, "HAS_AVX512", has_avx512)
    x, packed = Layout.contiguous((batch, 8), dtype), Packed(None, None, 8, scheme)
    assert (nm_matmul.choose_planner(x, packed, False) is plan_paired) == is_paired


def every_block():
    return (np.arange(1 << 16)[:, None] >> np.arange(16) & 1).astype(bool).reshape(-1, 4, 4)


def test_every_block_that_has_the_pattern():
    blocks = every_block()
    blocks = blocks[(blocks.sum(axis=1).max(axis=1) <= 2) & (blocks.sum(axis=2).max(axis=1) <= 2)]
    blocks = np.resize(np.random.default_rng(0).permutation(blocks), (70, 105, 4, 4))
    assert len(np.unique(blocks.reshape(-1, 16), axis=0)) == 7343
    mask = blocks.swapaxes(1, 2).reshape(280, 420)
    w = mask * np.random.default_rng(1).integers(1, 100, mask.shape).astype(F32)
    check_products(CPU, w, mask, packed_on(CPU, w, mask, 2, 4), LEAST)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (3, 193), (130, 7), (257, 386)])
def test_the_edges_of_blocks_items_and_tiles(shape, dtype):
    w, mask = sparse(shape, 2, 4, dtype)
    p = packed_on(CPU, w, mask, 2, 4, view=guarded)
    for batch, batch_last in (LEAST + 1, False), (LEAST + 8, True), (1100, False):
        check_products(CPU, w, mask, p, batch, batch_last=batch_last, view=guarded)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides(view):
    w, mask = sparse((70, 130), 2, 4)
    check_products(CPU, w, mask, packed_on(CPU, w, mask, 2, 4, view=view), LEAST, view=view)


@pytest.mark.parametrize(("shape", "blocks"), [((544, 320), (32, 64)), ((126, 273), (63, 91))])
def test_wrappers(shape, blocks):
    wrapped(shape, blocks).check_products(CPU, LEAST + 3, view=guarded)


def test_a_nan_stays_in_its_vector_or_its_output():
    w, mask = sparse((67, 131), 2, 4, full=0.7)
    row, column = np.argwhere(mask)[0]
    w[row, column] = np.nan
    p = packed_on(CPU, w, mask, 2, 4)
    for matrix, output in (p, row), (p.T, column):
        x = whole_numbers((LEAST, matrix.shape[1]), F32)
        x[1] = np.nan
        clean = np.delete(nm.nm_matmul(x, matrix), 1, axis=0)
        assert (np.isnan(clean) == (np.arange(matrix.shape[0]) == output)).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_no_bitmap_takes_it_out_of_bounds(transposed):
    """The first four rows are sound, and still give their products."""
    w, mask = sparse((1024, 1024), 2, 4)
    values, bitmap = nm.reference.pack(w, 2, 4, mask=mask)
    bitmap[4:] = np.packbits(
        every_block().reshape(256, 256, 4, 4).swapaxes(1, 2).reshape(1024, 1024), axis=1, bitorder="little"
    )[4:]
    bitmap[-128:] = 255
    x, y = whole_numbers((LEAST, 1024), F32), guarded(np.empty((LEAST, 1024), F32))
    x[:, 4:] *= not transposed
    packed = Packed(guarded(values), guarded(bitmap), 1024, Scheme(2, 4))
    routines.nm_matmul(nm_matmul, guarded(x), packed, y, transposed)
    assert (y == x @ w).all() if transposed else (y[:, :4] == x @ w[:4].T).all()


def test_the_bits_do_not_depend_on_the_threads(monkeypatch):
    rng, (_, mask) = np.random.default_rng(0), sparse((528, 528), 2, 4)
    p, x = nm.pack(mask * rng.standard_normal(mask.shape, F32), 2, 4), rng.standard_normal((600, 528), F32)
    found = set()
    for threads in 1, 2, 7:
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads)
        plans.find_plan.cache_clear()
        found.add(nm.nm_matmul(x, p).tobytes() + nm.nm_matmul(x, p.T).tobytes())
    assert len(found) == 1
