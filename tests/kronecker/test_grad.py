"""Gradients of Kronecker-sparse products, on every back end."""

import itertools

import numpy as np
import pytest

import nmsparse as nm
from nmsparse._cuda.ks import ks_chain
from tests.kronecker import ks_cases
from tests.kronecker.ks_cases import BF16, F16, F32, F64, Case, assert_exact, case, chain_on

# Both gradients in one launch, dw and dx apart, and small blocks.
ONE_OF_EACH_KERNEL = [
    case((1, 32, 32, 16), BF16, 40),
    case((1, 96, 136, 8), F32, 9),
    case((2, 4, 4, 16), BF16, 40),
]
BUTTERFLY = ks_cases.CHAINS[-1]


def check_gradients(device, x, factors, dy, batch_last=False, need_dx=True, need_dw=None):
    need_dw = need_dw or [True] * len(factors)
    dx, dws = chain_on(device, factors).grad(
        device.put(x), device.put(dy), batch_last=batch_last, need_dx=need_dx, need_dw=need_dw
    )
    _, wanted_dx, wanted_dws = ks_cases.expected(x, factors, dy, batch_last)
    for result, wanted, needed in zip([dx, *dws], [wanted_dx, *wanted_dws], [need_dx, *need_dw], strict=True):
        if needed:
            assert_exact(device, result, wanted, x.dtype)
        else:
            assert result is None


def gradients(device, x, w, dy, batch_last=False):
    return map(device.get, nm.ks_matmul_grad(*map(device.put, (x, w, dy)), batch_last=batch_last))


def product(device, x, w, batch_last):
    return device.get(nm.ks_matmul(device.put(x), device.put(w), batch_last=batch_last))


@pytest.mark.parametrize(
    "case",
    [*ks_cases.RESIDENT, *ks_cases.STREAMED, *ks_cases.SMALL, *ks_cases.RAGGED, *ks_cases.CHAINS],
    ids=str,
)
def test_equal_the_dense_gradients(device, case):
    check_gradients(device, *case.arrays(), case.batch_last)


def test_random_gradients_are_rounded_once(device):
    @ks_cases.for_random_cases(device, [F16, BF16, F32, F64] if device.name != "emulated" else [BF16, F32])
    def _(case):
        x, (w,), dy = case.arrays(exact=False)
        wanted = nm.reference.ks_matmul_grad(x, w, dy, batch_last=case.batch_last)
        magnitudes = nm.reference.ks_matmul_grad(abs(x), abs(w), abs(dy), batch_last=case.batch_last)
        results = gradients(device, x, w, dy, case.batch_last)
        for checked in zip(results, wanted, magnitudes, (w.shape[1], case.batch), strict=True):
            ks_cases.assert_rounded(*checked)


def test_adjoint_identity(device):
    @ks_cases.for_random_cases(device, [F32])
    def _(case):
        x, (w,), dy = case.arrays()
        dx, dw = gradients(device, x, w, dy, case.batch_last)
        assert np.vdot(product(device, x, w, case.batch_last), dy) == np.vdot(x, dx) == np.vdot(w, dw)


def test_finite_differences(device):
    @ks_cases.for_random_cases(device, [F32])
    def _(case):
        x, (w,), dy = case.arrays()
        x_step, (w_step,), _ = case.arrays(seed=1)
        dx, dw = gradients(device, x, w, dy, case.batch_last)
        ahead, behind = (product(device, x + t * x_step, w + t * w_step, case.batch_last) for t in (1, -1))
        # The product is quadratic along the step, so a central difference is exact.
        assert np.vdot(ahead - behind, dy) / 2 == np.vdot(dx, x_step) + np.vdot(dw, w_step)


def test_both_layouts_agree(device):
    @ks_cases.for_random_cases(device, [F32])
    def _(case):
        x, (w,), dy = case._replace(batch_last=False).arrays()
        dx, dw = gradients(device, x, w, dy)
        dx_last, dw_last = gradients(device, x.T.copy(), w, dy.T.copy(), batch_last=True)
        np.testing.assert_array_equal(dx, dx_last.T)
        np.testing.assert_array_equal(dw, dw_last)


@pytest.mark.parametrize("view", ks_cases.VIEWS.values(), ids=ks_cases.VIEWS)
@pytest.mark.parametrize("case", ONE_OF_EACH_KERNEL, ids=str)
def test_any_strides_and_alignment(device, case, view):
    x, (w,), dy = case.arrays()
    check_gradients(device, x, [w], view(dy))
    check_gradients(device, view(x), [view(w)], dy)


@pytest.mark.parametrize("case", ONE_OF_EACH_KERNEL, ids=str)
def test_the_broadcast_dy_of_a_sum(device, case):
    x, factors, dy = case.arrays()
    check_gradients(device, x, factors, np.broadcast_to(np.ones((), dy.dtype), dy.shape))


@pytest.mark.parametrize("case", [*ONE_OF_EACH_KERNEL, BUTTERFLY], ids=str)
def test_any_gradient_can_be_skipped(device, case):
    for need_dx, *need_dw in itertools.product([False, True], repeat=1 + len(case.patterns)):
        check_gradients(device, *case.arrays(), need_dx=need_dx, need_dw=need_dw)


@pytest.mark.parametrize("pattern", [(1, 64, 64, 1), (1, 4, 4, 16)])
def test_dw_is_summed_in_float32_and_repeats(device, pattern):
    x, (w,), dy = case(pattern, BF16, 1500).arrays(exact=False)
    x, dy = abs(x), abs(dy)  # a sum in bfloat16 would stall far below the total
    (_, dw), (_, again) = (gradients(device, x, w, dy) for _ in range(2))
    _, wanted = nm.reference.ks_matmul_grad(x, w, dy)
    ks_cases.assert_rounded(dw, wanted, magnitude=wanted, terms=len(x))
    assert dw.tobytes() == again.tobytes()


def test_more_weights_than_threads_in_a_wave(device):
    check_gradients(device, *case((17, 64, 64, 1), BF16, 5).arrays())


@pytest.mark.parametrize("case", ks_cases.CHAINS[2:], ids=str)
def test_a_chain_in_slices(cuda_device, case, monkeypatch):
    monkeypatch.setattr(ks_chain, "WORKSPACE_BYTES", 1024)
    check_gradients(cuda_device, *case._replace(batch=200).arrays(), case.batch_last)


@pytest.mark.emulated
@pytest.mark.parametrize("case", [each for each in ONE_OF_EACH_KERNEL if each.dtype == BF16], ids=str)
def test_offsets_beyond_32_bits(emulated, case, tmp_path):
    x, factors, dy = case._replace(batch=3).arrays()
    check_gradients(
        emulated, ks_cases.far_apart(x, tmp_path / "x"), factors, ks_cases.far_apart(dy, tmp_path / "dy")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("pattern", [(32, 64, 64, 1), (1, 32, 32, 64), (32, 2, 2, 32)])
def test_more_than_2_to_the_31_elements(gpu, pattern):
    import cupy

    x, (w,), dy = case(pattern, BF16, 1025).arrays()
    long_x, long_dy = (cupy.tile(gpu.put(array), (1024, 1)) for array in (x, dy))
    assert long_x.size > 2**31
    dx, dw = nm.ks_matmul_grad(long_x, gpu.put(w), long_dy)
    wanted_dx, wanted_dw = nm.reference.ks_matmul_grad(x, w, dy)
    assert_exact(gpu, dx[-1025:], wanted_dx, BF16)
    assert_exact(gpu, dw, 1024 * wanted_dw, BF16)


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True], ids=["side_stream", "graph"])
def test_the_current_stream_is_used(gpu, captured):
    import cupy

    x, factors, dy = Case(ks_cases.MONARCH_2048, F32, 300).arrays()
    chain, values, dy_there = chain_on(gpu, factors), gpu.put(x), gpu.put(dy)
    x_there = cupy.zeros_like(values)
    cupy.cuda.Device().synchronize()

    def step():
        x_there[...] = values
        dx, dws = chain.grad(x_there, dy_there)
        return [chain.apply(x_there), dx, *dws]

    with cupy.cuda.Stream(non_blocking=True) as stream:
        results = step()
        if captured:  # any synchronisation, or a launch on another stream, would break this
            for result in results:
                result.fill(np.nan)
            del result, results  # the capture then finds its memory in the pool
            stream.begin_capture()
            results = step()
            graph = stream.end_capture()
            graph.launch(stream)
        stream.synchronize()
    y, dx, dws = ks_cases.expected(x, factors, dy)
    for result, wanted in zip(results, [y, dx, *dws], strict=True):
        assert_exact(gpu, result, wanted, F32)
