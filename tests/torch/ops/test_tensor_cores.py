"""The route to Sparse Tensor Cores, on host stand-ins for cuSPARSELt and on a GPU."""

import ctypes
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import nmsparse.torch as nmt
from nmsparse.torch._ops import cusparselt, tensor_cores
from tests.torch.test_ks_linear import output_and_gradients, seed  # noqa: F401


class HostLibrary:
    """cuSPARSELt's C interface on host memory, for a "compressed" matrix that is still dense.

    Calls go through ctypes with the header's argument types.
    """

    def __init__(self):
        self.structures, self.calls = {}, Counter()
        at, integer, size = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
        matrix = [at, at, *[ctypes.c_int64] * 3, ctypes.c_uint32, integer, integer]
        functions = {
            "Init": (lambda handle: None, [at]),
            "DenseDescriptorInit": (self.create, matrix),
            "StructuredDescriptorInit": (self.create, [*matrix, integer]),
            "MatmulDescriptorInit": (self.create, [at, at, integer, integer, at, at, at, at, integer]),
            "MatmulAlgSelectionInit": (self.create, [at, at, at, integer]),
            "MatmulAlgSetAttribute": (lambda *_: None, [at, at, integer, at, size]),
            "MatmulPlanInit": (self.create, [at] * 4),
            "MatmulGetWorkspace": (lambda *_: None, [at] * 3),
            "Matmul": (self.multiply, [*[at] * 10, ctypes.c_int32]),
            "MatDescriptorDestroy": (self.structures.pop, [at]),
            "MatmulPlanDestroy": (self.structures.pop, [at]),
        }
        for name, (function, types) in functions.items():
            setattr(
                self, f"cusparseLt{name}", ctypes.CFUNCTYPE(integer, *types)(self.counted(name, function))
            )

    def counted(self, name, function):
        def call(*arguments):
            self.calls[name] += 1
            try:
                function(*arguments)
            except (AssertionError, KeyError):
                return 3  # CUSPARSE_STATUS_INVALID_VALUE
            return 0

        return call

    def create(self, handle, structure, *fields):
        assert structure % 16 == 0
        self.structures[structure] = fields

    def matrix(self, descriptor, address):
        rows, columns, stride, alignment, dtype, order = self.structures[descriptor][:6]
        assert address % alignment == 0
        memory = (ctypes.c_int16 * (rows * columns)).from_address(address)
        flat = torch.frombuffer(memory, dtype={2: torch.float16, 14: torch.bfloat16}[dtype])
        return flat.as_strided((rows, columns), {1: (1, stride), 2: (stride, 1)}[order])

    def multiply(self, handle, plan, alpha, a, b, beta, c, d, workspace, streams, count):
        turn_a, turn_b, *descriptors, compute = self.structures[self.structures[plan][0]]
        a, b, _, d = map(self.matrix, descriptors, (a, b, c, d))
        assert (compute, *(ctypes.c_float.from_address(at).value for at in (alpha, beta))) == (2, 1, 0)
        d.copy_((a.T if turn_a else a) @ (b.T if turn_b else b))


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(tensor_cores, "gains", lambda *_: True)


@pytest.fixture
def library(sparse_products, monkeypatch):
    host = HostLibrary()
    monkeypatch.setattr(cusparselt, "library", lambda: host)
    monkeypatch.setattr(cusparselt, "_per_thread", threading.local())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=0))
    return host


@pytest.fixture
def sparse_products(monkeypatch, any_size):
    """Host stand-ins for cuSPARSELt, which insist on what PyTorch's own wrapper does. Lists their calls."""
    calls = []
    limits = torch.sparse.SparseSemiStructuredTensorCUSPARSELT._DTYPE_SHAPE_CONSTRAINTS[torch.bfloat16]

    def compress(w):
        assert w.is_contiguous()
        assert w.shape[0] % limits.sparse_min_rows == w.shape[1] % limits.sparse_min_cols == 0
        assert (w.view(-1, 4) != 0).sum(dim=1).max() <= 2
        return w

    def multiply(packed, dense, *, transpose_result):
        assert dense.T.is_contiguous()
        assert dense.numel()
        assert dense.shape[0] % limits.dense_min_rows == dense.shape[1] % limits.dense_min_cols == 0
        calls.append(packed.shape)
        return (packed @ dense).T.contiguous() if transpose_result else packed @ dense

    monkeypatch.setattr(cusparselt, "library", lambda: None)
    monkeypatch.setattr(tensor_cores, "cslt_compress", compress)
    monkeypatch.setattr(cusparselt, "cslt_sparse_mm", multiply)
    monkeypatch.setattr(tensor_cores, "has_tensor_cores", lambda device: True)
    monkeypatch.setattr(tensor_cores, "is_eligible", lambda x: x.dtype == torch.bfloat16)
    return calls


def assert_matches_the_masked_product(function, layer, x):
    expected = output_and_gradients(lambda x: x @ layer.weight.T + layer.bias, layer, x)
    assert_close(output_and_gradients(function, layer, x), expected, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("batch", [(0,), (8,), (3, 5)])
def test_both_products_go_to_cusparselt_in_shapes_that_it_takes(sparse_products, batch):
    layer = nmt.TransposableSparseLinear(20, 48, dtype=torch.bfloat16)
    assert_matches_the_masked_product(layer, layer, torch.randn(*batch, 20, dtype=torch.bfloat16))
    assert sparse_products == ([] if batch == (0,) else [(48, 32), (32, 48)])


def test_autocast_reaches_cusparselt_when_compiled_and_other_patterns_never_do(sparse_products):
    x = torch.randn(8, 16)
    with torch.autocast("cpu", torch.bfloat16):
        assert nmt.TransposableSparseLinear(16, 16, n=8, m=16)(x).dtype == torch.bfloat16
        assert not sparse_products
        compiled = torch.compile(nmt.TransposableSparseLinear(16, 16), fullgraph=True, backend="aot_eager")
        assert compiled(x).dtype == torch.bfloat16
    assert len(sparse_products) == 1


@pytest.mark.usefixtures("sparse_products")
def test_the_sparse_operator_passes_opcheck_and_gradcheck():
    layer = nmt.TransposableSparseLinear(8, 4, dtype=torch.float64)
    x, w = (
        torch.randn(3, 8, dtype=torch.float64, requires_grad=True),
        layer.to_dense().detach().requires_grad_(),
    )
    assert set(torch.library.opcheck(tensor_cores.sparse_matmul, (x, w)).values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(lambda x, w: tensor_cores.sparse_matmul(x, layer.mask(w)), (x, w))


def test_a_gpu_without_sparse_tensor_cores_warns(sparse_products, monkeypatch):
    monkeypatch.setattr(tensor_cores, "has_tensor_cores", lambda device: False)
    layer = nmt.TransposableSparseLinear(16, 16, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="masked dense products"):
        assert_matches_the_masked_product(layer, layer, torch.randn(8, 16, dtype=torch.bfloat16))
    assert not sparse_products


def test_a_plan_is_built_once_for_each_shape_and_few_are_kept(library, monkeypatch):
    monkeypatch.setattr(cusparselt, "MAX_PLANS", 2)
    layer = nmt.TransposableSparseLinear(20, 48, dtype=torch.bfloat16)
    for _ in range(3):
        assert_matches_the_masked_product(layer, layer, torch.randn(5, 20, dtype=torch.bfloat16))
    assert [library.calls[name] for name in ("Init", "MatmulPlanInit", "Matmul")] == [1, 2, 6]
    misaligned = torch.randn(16 * 32 + 1, dtype=torch.bfloat16)[1:].view(16, 32)
    layer = nmt.TransposableSparseLinear(32, 16, dtype=torch.bfloat16)
    assert_matches_the_masked_product(layer, layer, misaligned)
    assert [library.calls[name] for name in ("MatmulPlanDestroy", "MatDescriptorDestroy")] == [2, 6]


def test_a_failure_in_cusparselt_raises(library):
    library.cusparseLtMatmulPlanInit = lambda *_: 10
    with pytest.raises(RuntimeError, match=r"cusparseLtMatmulPlanInit failed .* 10"):
        nmt.TransposableSparseLinear(16, 16, dtype=torch.bfloat16)(torch.ones(8, 16, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("vectors", "side", "keep_compressed", "is_sparse"),
    [
        (4096, 4096, False, True),
        (1024, 8192, False, False),
        (1024, 8192, True, True),
        (16, 65536, True, False),
        (1024, 1024, True, False),
        (2**20, 512, False, False),
    ],
)
def test_small_products_stay_dense(vectors, side, keep_compressed, is_sparse, monkeypatch):
    monkeypatch.setattr(tensor_cores, "is_eligible", lambda x: True)
    layer = nmt.TransposableSparseLinear(side, side, False, "meta")
    layer.keep_compressed = keep_compressed
    monkeypatch.setattr(tensor_cores, "has_tensor_cores", lambda device: False)
    with torch.profiler.profile() as profile:
        layer(torch.empty(vectors, side, device="meta"))
    assert any(event.name == "nmsparse::sparse_matmul" for event in profile.events()) == is_sparse


@pytest.mark.usefixtures("sparse_products")
def test_a_write_through_data_shows_in_the_next_product():
    layer, x = nmt.TransposableSparseLinear(16, 16, False, dtype=torch.bfloat16), torch.ones(8, 16).bfloat16()
    before = layer(x)
    layer.unmasked.data *= 2
    assert torch.equal(layer(x), 2 * before)


@pytest.mark.usefixtures("sparse_products")
def test_on_request_the_weight_is_compressed_once_for_each_update(monkeypatch):
    compressions = []
    monkeypatch.setattr(tensor_cores, "cslt_compress", lambda w: compressions.append(1) or w.clone())
    layer = nmt.TransposableSparseLinear(16, 32, dtype=torch.bfloat16, refresh_every=1)
    layer.keep_compressed = True
    optimizer, other = torch.optim.Adam(layer.parameters(), 0.1, fused=True), torch.randn(32, 16)
    layer.unmasked.grad = torch.ones_like(layer.unmasked)
    updates = [
        optimizer.step,
        lambda: layer.unmasked.detach().copy_(other),
        lambda: nmt.advance(layer, optimizer),
        lambda: layer.load_state_dict({"unmasked": -other}, strict=False),
    ]
    for count, update in enumerate([int, *updates], 1):
        update()
        for _ in range(2):
            assert_matches_the_masked_product(layer, layer, torch.randn(8, 16, dtype=torch.bfloat16) / 8)
        assert len(compressions) == 2 * count


@pytest.mark.gpu
@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("batch", "in_features", "out_features"), [(64, 128, 256), (5, 20, 48)])
def test_on_sparse_tensor_cores(batch, in_features, out_features, dtype):
    if not tensor_cores.has_tensor_cores(torch.device("cuda")):
        pytest.skip("needs cuSPARSELt and compute capability 8.0")
    layer = nmt.TransposableSparseLinear(in_features, out_features, device="cuda", dtype=dtype)
    x = torch.randn(batch, in_features, device="cuda", dtype=dtype) / 4
    with torch.profiler.profile() as profile:
        assert_matches_the_masked_product(layer, layer, x)
    assert [event.name for event in profile.events()].count("aten::_cslt_compress") == 2
