"""The mask kernels build for A100 and H100, and their machine code has the intended shape."""

import re
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import nmsparse as nm
from nmsparse._core import scores
from nmsparse._cuda.runtime import driver
from tests.cuda import sass

MIN_MAX = "V?IMNMX"
SOLVER_CASES = {
    "exact": [(8, 16, np.float32), (4, 8, np.int8), (16, 32, np.float16), (32, 64, np.float64)],
    "tsenor": [(8, 16, np.float32), (16, 32, ml_dtypes.bfloat16)],
    "greedy": [(8, 16, np.float32)],
}


@pytest.fixture(params=sass.ARCHITECTURES)
def architecture(request):
    return request.param


def build_all(calls, architecture):
    """Compile the kernel of each (function, dtype). A whole solver is one launch."""
    launches = [sass.launches(partial(call, np.ones((64, 64), dtype))) for call, dtype in calls]
    codes = sass.machine_codes([launch.kernel for (launch,) in launches], architecture)
    for (launch,), code in zip(launches, codes, strict=True):
        assert code.local_bytes == 0, launch.kernel
        assert code.static_shared <= 48 << 10, launch.kernel
        assert code.registers * launch.threads <= 64 << 10, launch.kernel
    return codes


def build(call, dtype, architecture):
    return build_all([(call, dtype)], architecture)[0]


@pytest.mark.parametrize("solver", SOLVER_CASES)
def test_a_solver_reads_and_writes_each_entry_once(architecture, solver):
    solve, cases = partial(nm.transposable_mask, solver=solver, check_finite=False), SOLVER_CASES[solver]
    codes = build_all([(partial(solve, n=n, m=m), dtype) for n, m, dtype in cases], architecture)
    for (_, m, _), code in zip(cases, codes, strict=True):
        assert code.count("LDG") == code.count("STG") == m
        assert code.count(MIN_MAX) > m


def test_the_signed_solver_builds(architecture):
    code = build(lambda w: nm.transposable_mask(w, 8, 16, signed=True), np.float32, architecture)
    assert code.count("LDG") == code.count("STG") == 16


def test_a_sweep_is_little_more_than_its_two_networks(architecture):
    code = build(lambda w: nm.transposable_mask(w, 8, 16, check_finite=False), np.float32, architecture)
    sweep = next(loop for loop in code.loops() if loop["LDS.128"] == 8)
    assert sweep.total() < 340


def test_two_of_four_is_straight_code_with_whole_row_accesses(architecture):
    code = build(
        lambda w: nm.transposable_mask(w, 2, 4, check_finite=False), ml_dtypes.bfloat16, architecture
    )
    assert code.count("LDG") == code.count(r"LDG\.E\.64") == 4
    assert code.count("STG") == code.count(r"STG\.E$") == 4
    assert not code.loops()


def test_elementwise_kernels_move_sixteen_bytes_at_a_time(architecture):
    for call in lambda w: nm.nm_mask(w, 8, 16, check_finite=False), lambda w: nm.apply_mask(w, w > 0):
        code = build(call, np.float16, architecture)
        assert code.count(r"LDG\.E\.128") >= 1
        assert code.count("STG") == code.count(r"STG\.E\.128") == 1


def test_plan_and_pattern_check_build(architecture):
    assert build(lambda w: nm.tsenor_plan(w, 2, 4, check_finite=False), np.float32, architecture).count(
        "MUFU.EX2"
    )
    assert build(lambda w: nm.is_transposable(w, 8, 16), np.bool_, architecture).count("VOTE")


def test_both_back_ends_use_the_same_constants():
    source = driver.source("exact.cu") + driver.source("tsenor.cu")
    for name, value in vars(scores).items():
        if name.isupper() and name not in ("DIAGONAL_NOISE", "MAX_M"):  # kernels take their width instead
            assert float(re.search(rf"constexpr \w+ {name} = ([\de.-]+)f?;", source)[1]) == value
