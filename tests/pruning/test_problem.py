import tracemalloc

import numpy as np
import pytest

from nmsparse.pruning.problem import Problem


def posed(size):
    x = np.random.default_rng(0).standard_normal((2 * size, size))
    return np.ones((1, size)), x.T @ x / len(x)


@pytest.mark.parametrize("size", [1, 2, 7, 512, 515])
def test_the_root_is_an_upper_factor_that_blas_can_read(size):
    problem = Problem.pose(np, *posed(size))
    assert problem.root.flags.c_contiguous
    np.testing.assert_array_equal(problem.root, np.triu(problem.root))
    np.testing.assert_allclose(problem.root @ problem.root.T, problem.h, atol=1e-12)


def test_posing_takes_less_than_two_more_matrices():
    Problem.pose(np, *posed(2))  # imports SciPy
    w, gram = posed(1024)
    tracemalloc.start()
    try:
        Problem.pose(np, w, gram)
        assert tracemalloc.get_traced_memory()[1] < 1.75 * gram.nbytes
    finally:
        tracemalloc.stop()
