"""Arrays of each framework come in without a copy, and go back as the caller's type."""

import sys
import types

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import nmsparse as nm
from nmsparse._core import arrays
from tests import devices
from tests.masks.mask_cases import weights

W = weights("four-bit", (16, 32))  # Small integers, which every dtype holds and multiplies exactly.
FACTOR = weights("four-bit", (2, 3, 4, 4), seed=1)


class Bare:
    """Nothing but the DLPack protocol."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Legacy(Bare):
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)


class OnDevice:
    def __init__(self, kind):
        self.__dlpack_device__ = lambda: (kind, 0)


def as_torch(array, dtype, device="cpu"):
    return torch.tensor(array, dtype=getattr(torch, dtype), device=device)


def as_jax(array, dtype, platform="cpu"):
    return jax.device_put(array.astype(dtype), jax.devices(platform)[0])


def as_float32(array):
    if isinstance(array, torch.Tensor):
        return array.float().cpu().numpy()
    return np.asarray(array.get() if hasattr(array, "get") else array).astype(np.float32)


def check_round_trip(make, dtype, result_type):
    w, factor = make(W, dtype), make(FACTOR, dtype)
    mask = nm.transposable_mask(w, 2, 4)
    pruned, y = nm.apply_mask(w, mask), nm.ks_matmul(w, factor)
    dx, dw = nm.ks_matmul_grad(w, factor, y)
    for result in mask, pruned, y, dx, dw:
        assert isinstance(result, result_type)
        assert str(result.dtype).removeprefix("torch.") == ("bool" if result is mask else dtype)
        assert result.__dlpack_device__() == w.__dlpack_device__()
    assert nm.is_transposable(pruned, 2, 4)
    assert np.abs(as_float32(pruned)).sum() == np.abs(W * nm.reference.optimal_mask(W, 2, 4)).sum()
    assert (as_float32(y) == nm.reference.ks_matmul(W, FACTOR).astype(dtype).astype(np.float32)).all()
    assert isinstance(nm.KSChain([factor]).T.to_dense(), result_type)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("make", "result_type"),
    [
        (np.asarray, np.ndarray),
        (as_torch, torch.Tensor),
        (lambda array, dtype: torch.nn.Parameter(as_torch(array, dtype)), torch.Tensor),
        (as_jax, jax.Array),
        (lambda array, dtype: Bare(as_torch(array, dtype)), np.ndarray),
        (lambda array, dtype: Legacy(as_torch(array, dtype)), np.ndarray),
    ],
    ids=["numpy", "torch", "parameter", "jax", "bare", "legacy"],
)
def test_the_callers_type_comes_back(make, result_type, dtype):
    check_round_trip(make, dtype, result_type)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("framework", ["cupy", "torch", "jax", "bare"])
def test_the_callers_type_comes_back_on_a_gpu(framework, dtype):
    import cupy

    make, result_type = {
        "cupy": (lambda array, dtype: cupy.asarray(array.astype(dtype)), cupy.ndarray),
        "torch": (lambda array, dtype: as_torch(array, dtype, "cuda"), torch.Tensor),
        "jax": (lambda array, dtype: as_jax(array, dtype, "gpu"), jax.Array),
        "bare": (lambda array, dtype: Bare(as_torch(array, dtype, "cuda")), cupy.ndarray),
    }[framework]
    check_round_trip(make, dtype, result_type)


@pytest.mark.gpu
@pytest.mark.parametrize("solver", ["exact", "tsenor"])
def test_pytorchs_stream_is_used_and_can_be_captured(solver):
    source = as_torch(weights("gaussian", (256, 256)), "float32", "cuda")
    expected, w = nm.transposable_mask(source, 8, 16, solver=solver), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        w.copy_(source)
        assert torch.equal(nm.transposable_mask(w, 8, 16, solver=solver, check_finite=False), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask = nm.transposable_mask(w, 8, 16, solver=solver, check_finite=False)
    w.copy_(source.flip(0))
    graph.replay()
    assert torch.equal(mask, nm.transposable_mask(w, 8, 16, solver=solver))


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "m"), [(2, 4), (8, 16)])
def test_a_mask_of_more_than_2_to_the_31_elements(n, m):
    band = as_torch(weights("gaussian", (16, 65_536)), "float16", "cuda")
    mask = nm.transposable_mask(band.repeat(2049, 1), n, m)
    assert torch.equal(mask[-16:], nm.transposable_mask(band, n, m))
    assert nm.is_transposable(mask, n, m)


def test_offsets_beyond_32_bits(tmp_path):
    memory = np.memmap(tmp_path / "sparse", np.float16, "w+", shape=(16, 2**28))
    memory[:, :32] = W
    assert (nm.transposable_mask(memory[:, :32], 8, 16) == nm.transposable_mask(W, 8, 16)).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_strided_tensor_is_borrowed_without_a_copy(dtype):
    tensor = as_torch(W, dtype)[1:, ::2].T
    with arrays.borrow(w=tensor) as call:
        assert call.arrays[0].ctypes.data == tensor.data_ptr()
        assert (call.arrays[0] == W[1:, ::2].T).all()
    assert tensor.dtype == getattr(torch, dtype)


def test_a_lazily_negated_tensor_keeps_its_sign():
    negated = torch.complex(torch.zeros(16, 32), torch.tensor(W)).conj().imag
    assert negated.is_neg()
    assert (nm.apply_mask(negated, torch.tensor(True)).numpy() == -W).all()


def test_frameworks_mix_and_the_first_argument_decides():
    y = nm.ks_matmul(torch.tensor(W), as_jax(FACTOR, "float32"))
    assert torch.equal(y, torch.tensor(nm.ks_matmul(W, FACTOR)))


def test_lists_other_byte_orders_and_unaligned_memory():
    unaligned = np.ndarray(W.shape, W.dtype, bytearray(W.nbytes + 1), offset=1)
    unaligned[...] = W
    for w in W.tolist(), W.astype(">f4"), unaligned:
        assert (nm.transposable_mask(w, 8, 16) == nm.transposable_mask(W, 8, 16)).all()
        assert (nm.nm_mask(w, 8, 16) == nm.nm_mask(W, 8, 16)).all()
    assert (nm.ks_matmul(unaligned, FACTOR) == nm.ks_matmul(W, FACTOR)).all()


def test_empty_tensors():
    assert nm.transposable_mask(torch.zeros(0, 16, dtype=torch.bfloat16), 8, 16).shape == (0, 16)
    assert nm.ks_matmul(torch.zeros(0, 32), torch.tensor(FACTOR)).shape == (0, 24)


def test_autograd_notices_a_write_to_out():
    out, scale = torch.ones(16, 24), torch.ones((), requires_grad=True)
    loss = (out * scale).sum()
    assert nm.ks_matmul(torch.tensor(W), torch.tensor(FACTOR), out=out) is out
    assert (out.numpy() == nm.ks_matmul(W, FACTOR)).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("w", "error", "message"),
    [
        ("weights", TypeError, "w must be an array.*got str"),
        (np.ma.masked_less(W, 0), TypeError, r"masked array.*filled\(0\)"),
        (W.astype(ml_dtypes.float8_e4m3fn), TypeError, "w has dtype float8_e4m3fn"),
        (as_torch(W, "float32").to(torch.float8_e4m3fn), TypeError, "w has dtype torch.float8_e4m3fn"),
        (as_jax(W, "float8_e4m3fn"), TypeError, "w cannot be read over DLPack"),
        (OnDevice(10), ValueError, "w is on DLPack device type 10"),
    ],
    ids=["text", "masked", "fp8", "torch fp8", "jax fp8", "rocm"],
)
def test_what_cannot_be_read(w, error, message):
    with pytest.raises(error, match=message):
        nm.transposable_mask(w, 2, 4)


def test_a_traced_array_is_sent_to_the_jax_adapter():
    with pytest.raises(TypeError, match=r"nmsparse\.jax"):
        jax.jit(lambda w: nm.transposable_mask(w, 2, 4))(W)


def test_overlap_is_found_from_a_device_arrays_addresses_alone():
    def on_gpu(offset):
        pointer = types.SimpleNamespace(ptr=0x7000_0000_0000 + offset)
        layout = {"dtype": np.dtype("f4"), "shape": (4, 8), "strides": (64, 4), "itemsize": 4, "size": 32}
        return types.SimpleNamespace(data=pointer, **layout)

    arrays.check_writable(on_gpu(0), {"x": on_gpu(32)})
    with pytest.raises(ValueError, match="out overlaps x"):
        arrays.check_writable(on_gpu(0), {"x": on_gpu(28)})


def test_nothing_moves_between_devices():
    with pytest.raises(ValueError, match="x is on the CPU, w is on cuda:0"):
        nm.ks_matmul(W, OnDevice(2))


def test_a_cuda_array_without_cupy_says_what_to_install(monkeypatch):
    arrays.device_of("w", OnDevice(2))  # Its type is then known to be no CuPy array.
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r"w is in CUDA memory.*nmsparse\[cuda13\]"):
        nm.transposable_mask(OnDevice(2), 2, 4)


def test_a_cuda_array_without_a_driver_says_what_to_install():
    if devices.has_gpu():
        pytest.skip("needs a machine without a GPU")
    with pytest.raises(RuntimeError, match=r"w is in CUDA memory.*install an NVIDIA driver"):
        nm.transposable_mask(OnDevice(2), 2, 4)


@pytest.mark.gpu
def test_a_result_belongs_to_pytorchs_allocator():
    mask = nm.transposable_mask(as_torch(W, "float32", "cuda"), 2, 4)
    assert torch._C._has_Standard_Deleter(mask.untyped_storage()._cdata)
