"""Kronecker-sparse products that reach each route and variant of the CPU's kernels."""

import numpy as np

import nmsparse as nm
from tests.kronecker.ks_cases import BF16, F16, F32, F64, Case, case, expected

IN_PLACE = [
    case((3, 48, 32, 1), F32, 293),  # blocks joined into one product
    case((2, 80, 272, 1), F32, 299),  # a narrower last panel; inputs in two parts
    case((3, 40, 24, 2), F32, 297),
    case((2, 20, 12, 4), F32, 1030),  # two chunks
    case((1, 6, 10, 8), F32, 33),
    case((5, 3, 2, 16), F32, 56),
    case((2, 7, 67, 48), F32, 50),  # copied d-slices, in two parts
    case((6, 128, 128, 4), F32, 275),  # components
    case((1, 400, 352, 2), F32, 290),  # weights beyond the cache
    case((2, 9, 5, 16), F64, 41),
    case((3, 48, 32, 1), BF16, 37),  # pairs, read where they lie
    case((4, 40, 24, 2), BF16, 57),  # paired up within a line
    case((2, 7, 66, 48), BF16, 50),  # and across lines
    case((5, 3, 3, 16), BF16, 56),  # widened
    case((1, 6, 10, 8), F16, 33),
    Case(((1, 16, 16, 16), (16, 16, 16, 1)), BF16, 70),
    Case(((1, 16, 16, 16), (16, 16, 16, 1)), F32, 70),
    Case(((2, 3, 2, 32), (4, 2, 4, 16), (8, 8, 4, 4), (8, 16, 32, 1)), F32, 43),
]
BY_TILES = [
    case((2, 13, 70, 3), F32, 270),
    case((3, 2, 2, 2), F32, 1100, batch_last=True),  # read and written where they lie, but for a ragged end
    case((2, 5, 9, 3), F64, 600, batch_last=True),
    case((1, 70, 20, 2), F32, 1100, batch_last=True),
    Case(((1, 8, 4, 6), (4, 6, 7, 1)), F32, 592, batch_last=True),
    case((3, 48, 32, 1), F32, 33),  # weights that are not worth a copy
    case((2, 24, 12, 4), F32, 256),
]


def check(case, place=lambda array: array):
    x, factors, dy = case.arrays()
    y, dx, dws = expected(x, factors, dy, case.batch_last)
    chain, out = nm.KSChain(map(place, factors)), place(np.full(y.shape, np.nan, x.dtype))
    chain.apply(place(x), batch_last=case.batch_last, out=out)
    found_dx, found_dws = chain.grad(place(x), place(dy), batch_last=case.batch_last)
    for found, wanted in zip([out, found_dx, *found_dws], [y, dx, *dws], strict=True):
        np.testing.assert_array_equal(found, wanted.astype(x.dtype))
