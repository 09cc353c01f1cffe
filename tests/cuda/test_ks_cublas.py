"""Kronecker-sparse factors with large blocks, which go through cuBLAS."""

import cupy
import pytest

import nmsparse as nm
from nmsparse._cuda.ks import ks_cublas
from nmsparse._cuda.runtime import cublas, driver
from tests.cuda import sass
from tests.emulator import cublas_twin, host_runtime
from tests.kronecker import ks_cases
from tests.kronecker.ks_cases import BF16, F16, F32, F64, assert_exact, case
from tests.kronecker.test_grad import check_gradients
from tests.kronecker.test_matmul import check_product

BATCH = 25_088
CASES = [
    case((3, 5, 7, 1), F32, 9),
    case((1, 1, 1, 1), F64, 1),
    case((2, 5, 7, 3), F16, 9, batch_last=True),
    case((3, 5, 7, 2), BF16, 9, batch_last=True),
    case((2, 16, 24, 24), BF16, 5),
    case((2, 8, 16, 3), F16, 5),
]
PERMUTED = ["ks_permute.cu", "cuBLAS", "ks_permute.cu"]


def check_by_cublas(device, case):
    x, (w,), y = case.arrays()
    wanted = nm.reference.ks_matmul(x, w, batch_last=case.batch_last)
    x, y, wanted = (array.T if case.batch_last else array for array in (x, y, wanted))
    y = device.put(y)
    assert ks_cublas.try_multiply(device.put(x), device.put(w), y)
    assert_exact(device, y, wanted, case.dtype)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_equals_the_dense_product(cuda_device, case):
    check_by_cublas(cuda_device, case)


def test_a_long_batch_goes_through_in_slices(cuda_device, monkeypatch):
    monkeypatch.setattr(ks_cublas, "WORKSPACE_BYTES", 1)
    check_by_cublas(cuda_device, CASES[-1]._replace(batch=600))


@pytest.mark.parametrize("view", ks_cases.VIEWS.values(), ids=ks_cases.VIEWS)
@pytest.mark.parametrize("case", [case((2, 64, 64, 1), BF16, 40), case((1, 32, 32, 16), BF16, 40)], ids=str)
def test_what_cublas_cannot_take_stays_with_our_kernel(cuda_device, case, view, monkeypatch):
    monkeypatch.setattr(ks_cublas, "suits", lambda x, w, y: True)
    x, factors, like_y = case.arrays()
    check_product(cuda_device, view(x), factors)
    check_product(cuda_device, x, [view(w) for w in factors], out=view(like_y))


def test_dx_takes_the_same_route(cuda_device, monkeypatch):
    monkeypatch.setattr(ks_cublas, "suits", lambda x, w, y: True)
    check_gradients(cuda_device, *case((1, 96, 136, 8), F32, 9).arrays())


@pytest.mark.emulated
def test_offsets_beyond_32_bits(emulated, tmp_path):
    x, (w,), y = CASES[-2]._replace(batch=3).arrays()
    far_y = ks_cases.far_apart(y, tmp_path / "y")
    assert ks_cublas.try_multiply(ks_cases.far_apart(x, tmp_path / "x"), w, far_y)
    assert_exact(emulated, far_y, nm.reference.ks_matmul(x, w), BF16)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (case((4, 512, 512, 1), BF16, BATCH), ["cuBLAS"]),
        (case((4, 512, 512, 1), F32, BATCH), ["cuBLAS"]),
        (case((4, 512, 512, 2), BF16, BATCH, batch_last=True), ["cuBLAS"] * 2),
        (case((1, 512, 512, 16), BF16, 4096), PERMUTED),
        (case((1, 768, 768, 4), F16, 4096), PERMUTED),
        (case((1, 512, 512, 16), BF16, 100), ["ks_forward.cu"]),
        (case((1, 512, 512, 16), F32, BATCH), ["ks_forward.cu"]),
        (case((1, 256, 256, 16), BF16, BATCH), ["ks_forward.cu"]),
        (case((1, 768, 192, 2), BF16, BATCH), ["ks_forward.cu"]),
        (case((32, 128, 128, 1), BF16, BATCH), ["ks_forward.cu"]),
    ],
    ids=str,
)
def test_the_route_follows_the_model(case, expected):
    assert [launch.kernel.file for launch in case.launches()] == expected


def test_a_graph_is_recorded_without_cublas(monkeypatch):
    monkeypatch.setattr(host_runtime, "is_capturing", lambda: True)
    assert [launch.kernel.file for launch in case((1, 512, 512, 16), BF16, BATCH).launches()] == [
        "ks_forward.cu"
    ]


def test_scratch_memory_does_not_grow_with_the_batch():
    launches = case((1, 512, 512, 16), BF16, 1 << 18).launches()
    rooms = (
        max(launch.args[2].nbytes for launch in launches[::3]),
        max(launch.args[0].nbytes for launch in launches[2::3]),
    )
    assert sum(rooms) <= ks_cublas.WORKSPACE_BYTES


@pytest.mark.parametrize("architecture", sass.ARCHITECTURES)
def test_permutations_move_whole_vectors(architecture):
    launches = [each for d in (16, 12) for each in case((1, 512, 512, d), BF16, 1024).launches()[::2]]
    for code in sass.machine_codes([launch.kernel for launch in launches], architecture):
        assert code.local_bytes == 0
        assert (
            code.count("LDG") == code.count(r"LDG\.E\.128") == code.count("STG") == code.count(r"STG\.E\.128")
        )


def test_the_data_types_are_those_of_cupy():
    names = {"float16": "16F", "bfloat16": "16BF", "float32": "32F", "float64": "64F"}
    assert {
        dtype: getattr(cupy.cuda.runtime, f"CUDA_R_{name}") for dtype, name in names.items()
    } == cublas.DATA_TYPES


@pytest.mark.gpu
def test_the_twin_has_the_constants_of_cublas():
    blas, _ = driver.cublas()
    constants = {name: value for name, value in vars(cublas_twin).items() if name.startswith("CUBLAS_")}
    assert {name: getattr(blas, name) for name in constants} == constants
