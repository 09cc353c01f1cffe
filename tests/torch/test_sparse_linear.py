import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nmsparse as nm
import nmsparse.torch as nmt
from nmsparse.torch import _tensor_cores
from tests.tiny_models import kept_per_group
from tests.torch.test_ks_linear import output_and_gradients, seed  # noqa: F401


def fit(layer, steps):
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.05, weight_decay=0.1)
    for _ in range(steps):
        x = torch.randn(32, layer.in_features)
        (layer(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        nmt.advance(layer, optimizer)
    return optimizer


@pytest.mark.parametrize("refresh_every", [None, 5])
def test_one_mask_serves_both_products_and_only_a_refreshed_one_passes_gradients(refresh_every):
    layer, x = (
        nmt.TransposableSparseLinear(32, 16, n=8, m=16, refresh_every=refresh_every),
        torch.randn(2, 3, 32),
    )
    keep, dense = nm.transposable_mask(layer.unmasked, 8, 16), nn.Linear(32, 16)
    dense.load_state_dict({"weight": layer.unmasked * keep, "bias": layer.bias})
    y, dx, dw, db = output_and_gradients(dense, dense, x)
    assert_close(output_and_gradients(layer, layer, x), (y, dx, dw if refresh_every else dw * keep, db))
    assert not layer.weight[~keep].signbit().any()


def test_a_fixed_mask_passes_gradcheck():
    layer = nmt.TransposableSparseLinear(8, 4, dtype=torch.float64)
    inputs = torch.randn(3, 8, dtype=torch.float64, requires_grad=True), layer.unmasked
    assert torch.autograd.gradcheck(
        lambda x, w: torch.func.functional_call(layer, {"unmasked": w}, x), inputs
    )


def test_pruned_weights_stay_positive_zero_under_adamw():
    layer = nmt.TransposableSparseLinear(16, 16)
    before = layer.unmasked.detach().clone()
    fit(layer, 10)
    assert torch.equal(layer.unmasked.view(torch.int32) != 0, before != 0)
    assert torch.equal(layer.unmasked != before, before != 0)


def test_a_refreshed_mask_changes_on_schedule_and_finds_the_weights_that_matter():
    layer = nmt.TransposableSparseLinear(16, 16, n=1, m=4, refresh_every=5)
    first = layer.mask.keep.clone()
    fit(layer, 4)
    assert torch.equal(layer.mask.keep, first)
    fit(layer, 1)
    assert torch.equal(layer.mask.keep, nm.transposable_mask(layer.unmasked, 1, 4))
    fit(layer, 30)
    assert layer.mask.keep.diagonal().all()
    assert not first.diagonal().all()


@pytest.mark.parametrize(
    "rows",
    [
        [[1, 1e-20, 0, 0], [1e-20, 1, 0, 0], [0, 0, 1, 1e-20], [0, 0, 1e-20, 1]],
        [[1, 2, 0, 0], [0, 3, 4, 0], [5, 0, 6, 0], [0, 0, 0, 7]],
    ],
    ids=["tiny weights", "in no full mask"],
)
def test_from_dense_loses_nothing_of_a_pruned_layer(rows):
    dense = nn.Linear(4, 4)
    dense.weight.detach().copy_(torch.tensor(rows))
    assert torch.equal(nmt.TransposableSparseLinear.from_dense(dense).weight, dense.weight)


@pytest.mark.parametrize("refresh_every", [None, 2])
def test_masked_blocks_of_a_ks_layer_stay_transposable(refresh_every):
    layer = nmt.KSLinear([(2, 4, 8, 3), (2, 8, 4, 3)], sparsity=(2, 4), refresh_every=refresh_every)
    before = copy.deepcopy(layer)
    fit(layer, 6)
    masked = [w.detach() * mask.keep for w, mask in zip(layer.factors, layer.masks, strict=True)]
    assert [kept_per_group(w.permute(0, 3, 1, 2), 4) for w in masked] == [({2}, {2})] * 2
    assert_close(layer(torch.eye(24)) - layer.bias, nm.KSChain(masked).to_dense().T)
    assert torch.equal(layer.masks[0].keep, before.masks[0].keep) == (refresh_every is None)


def test_a_checkpoint_of_another_pattern_is_refused():
    state = nmt.TransposableSparseLinear(32, 32, n=8, m=16).state_dict()
    with pytest.raises(ValueError, match=r"mask\.keep .* no transposable 2:4 mask"):
        nmt.TransposableSparseLinear(32, 32).load_state_dict(state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nmt.TransposableSparseLinear(6, 8), "8×6 weight .* m=4"),
        (lambda: nmt.TransposableSparseLinear(8, 8, n=4, m=2), "n=4, m=2"),
        (lambda: nmt.TransposableSparseLinear(8, 8, refresh_every=0), "at least 1"),
        (lambda: nmt.TransposableSparseLinear(8, 8)(torch.ones(2, 4)), r"\(\.\.\., 8\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.fixture
def sparse_products(monkeypatch):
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

    monkeypatch.setattr(torch, "_cslt_compress", compress)
    monkeypatch.setattr(torch, "_cslt_sparse_mm", multiply)
    monkeypatch.setattr(_tensor_cores, "has_tensor_cores", lambda device: True)
    monkeypatch.setattr(_tensor_cores, "is_eligible", lambda x: x.dtype == torch.bfloat16)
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
    assert set(torch.library.opcheck(_tensor_cores.sparse_matmul, (x, w)).values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(lambda x, w: _tensor_cores.sparse_matmul(x, layer.mask(w)), (x, w))


def test_a_gpu_without_sparse_tensor_cores_warns(sparse_products, monkeypatch):
    monkeypatch.setattr(_tensor_cores, "has_tensor_cores", lambda device: False)
    layer = nmt.TransposableSparseLinear(16, 16, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="masked dense products"):
        assert_matches_the_masked_product(layer, layer, torch.randn(8, 16, dtype=torch.bfloat16))
    assert not sparse_products


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("batch", "in_features", "out_features"), [(64, 128, 256), (5, 20, 48)])
def test_on_sparse_tensor_cores(batch, in_features, out_features, dtype):
    if not _tensor_cores.has_tensor_cores(torch.device("cuda")):
        pytest.skip("needs cuSPARSELt and compute capability 8.0")
    layer = nmt.TransposableSparseLinear(in_features, out_features, device="cuda", dtype=dtype)
    x = torch.randn(batch, in_features, device="cuda", dtype=dtype) / 4
    with torch.profiler.profile() as profile:
        assert_matches_the_masked_product(layer, layer, x)
    assert [event.name for event in profile.events()].count("aten::_cslt_sparse_mm") == 2
