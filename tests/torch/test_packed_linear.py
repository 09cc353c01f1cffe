import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import nmsparse as nm
import nmsparse.torch as nmt
from tests.tiny_models import kept_per_group
from tests.torch.test_ks_linear import output_and_gradients, seed  # noqa: F401
from tests.torch.test_sparse_linear import fit


def constants(layer):
    return layer.bitmap, layer.in_features, layer.n, layer.m, layer.transposable


@pytest.mark.parametrize("batch", [(), (0,), (1,), (5, 13)])
@pytest.mark.parametrize("transposable", [False, True])
def test_output_and_gradients_are_those_of_the_masked_dense_layer(batch, transposable):
    layer, dense = nmt.PackedLinear(42, 22, transposable=transposable), nn.Linear(42, 22)
    dense.load_state_dict({"weight": layer.to_dense(), "bias": layer.bias})
    keep, x = dense.weight != 0, torch.randn(*batch, 42)
    y, dx, dw, db = output_and_gradients(dense, dense, x)
    dw = nm.pack(dw * keep, 2, 4, mask=keep, transposable=transposable, pad=True).values
    assert_close(output_and_gradients(layer, layer, x), (y, dx, dw, db))


def test_the_operators_pass_opcheck():
    layer, ops = nmt.PackedLinear(8, 4), torch.ops.nmsparse
    x, dy, w = (torch.randn(shape, requires_grad=True) for shape in [(3, 8), (3, 4), (4, 8)])
    results = [
        torch.library.opcheck(ops.nm_matmul, (x, [layer.values], *constants(layer))),
        torch.library.opcheck(ops.nm_matmul_grad, (x, [layer.values], *constants(layer), dy, [True, True])),
        torch.library.opcheck(ops.nm_unpack, (layer.values, *constants(layer))),
        torch.library.opcheck(ops.nm_gather, (w, *constants(layer))),
    ]
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}


def test_first_and_second_derivatives_match_finite_differences():
    layer = nmt.PackedLinear(7, 4, dtype=torch.float64)
    inputs = torch.randn(3, 7, dtype=torch.float64, requires_grad=True), layer.values

    def product(x, values):
        return torch.func.functional_call(layer, {"values": values}, x)

    assert torch.autograd.gradcheck(product, inputs)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)


def test_half_precision_by_autocast_or_by_storage():
    layer, x = nmt.PackedLinear(32, 16), torch.randn(7, 32)
    exact = output_and_gradients(layer, layer, x)
    y, *gradients = output_and_gradients(torch.autocast("cpu", torch.bfloat16)(layer), layer, x)
    assert y.dtype == torch.bfloat16
    assert_close([y.float(), *gradients], exact, atol=0.08, rtol=0.02)
    y, dx, dw, db = output_and_gradients(layer.bfloat16(), layer, x)
    assert (layer.bitmap.dtype, dw.dtype) == (torch.uint8, torch.bfloat16)
    assert_close([y, dx, dw.float(), db.float()], exact, atol=0.08, rtol=0.02)


def test_training_follows_the_masked_layer_with_half_its_optimiser_state():
    masked = nmt.TransposableSparseLinear(16, 16)
    packed = nmt.PackedLinear.from_masked(masked)
    optimizers = []
    for layer in masked, packed:
        torch.manual_seed(1)
        optimizers.append(fit(layer, 5))
    assert_close(packed.to_dense(), masked.to_dense(), atol=1e-4, rtol=0)
    assert optimizers[1].state[packed.values]["exp_avg"].numel() == 128


@pytest.mark.parametrize("dense", [lambda: nn.Linear(32, 16), lambda: Conv1D(16, 32)])
def test_from_dense_prunes_by_magnitude_and_keeps_the_modes(dense):
    dense = dense().eval().requires_grad_(False)
    w = dense.weight.T if isinstance(dense, Conv1D) else dense.weight
    layer = nmt.PackedLinear.from_dense(dense, n=8, m=16)
    assert torch.equal(layer.weight, w * nm.transposable_mask(w, 8, 16))
    assert (layer.training, layer.values.requires_grad, layer.bias.requires_grad) == (False,) * 3
    ordinary = nmt.PackedLinear.from_dense(dense, n=8, m=16, transposable=False)
    assert torch.equal(ordinary.weight, w * nm.nm_mask(w, 8, 16))


def test_a_pruned_layer_with_spare_zeros_loses_no_weight():
    dense = nn.Linear(4, 4)
    dense.weight.detach().copy_(torch.tensor([[1, 2, 0, 0], [0, 3, 4, 0], [5, 0, 6, 0], [0, 0, 0, 7]]))
    assert torch.equal(nmt.PackedLinear.from_dense(dense).weight, dense.weight)


def test_a_masked_layer_converts_and_comes_back_with_a_kept_zero():
    masked = nmt.TransposableSparseLinear(16, 8)
    masked.unmasked.detach()[0] = 0
    packed = nmt.PackedLinear.from_masked(masked)
    assert_close(packed.to_masked().state_dict(), masked.state_dict(), atol=0, rtol=0)
    assert kept_per_group(packed.to_masked().mask.keep, 4) == ({2}, {2})


def test_a_state_dict_opens_under_its_own_keys_or_a_checkpoints():
    saved = nmt.PackedLinear(16, 8)
    assert list(saved.state_dict()) == ["values", "bias", "bitmap", "weight"]
    stored = {"weight": saved.values, "weight_bitmap": saved.bitmap, "bias": saved.bias}
    for state in saved.state_dict(), stored:
        layer = nmt.PackedLinear(16, 8)
        layer.load_state_dict(state)
        assert torch.equal(layer.weight, saved.weight)
    with pytest.raises(ValueError, match=r"bitmap in the state dict .* row 0 keeps 4"):
        layer.load_state_dict(stored | {"weight_bitmap": torch.full_like(saved.bitmap, 255)})
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(nn.Linear(16, 8).state_dict(), strict=False)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nmt.PackedLinear(8, 8, n=4, m=2), ValueError, "n=4, m=2"),
        (lambda: nmt.PackedLinear(8, 4)(torch.ones(2, 7)), ValueError, r"\(\.\.\., 8\)"),
        (lambda: nmt.PackedLinear(8, 4)(torch.ones(8).double()), TypeError, "float64"),
        (lambda: nmt.PackedLinear(8, 4, device="meta")(torch.ones(8)), ValueError, "one device"),
        (lambda: nmt.PackedLinear.from_dense(torch.eye(8)), TypeError, "nn.Linear"),
        (lambda: nmt.PackedLinear.from_masked(nn.Linear(8, 8)), TypeError, "TransposableSparseLinear"),
        (lambda: nmt.PackedLinear(8, 8, transposable=False).to_masked(), ValueError, "not transposable"),
        (
            lambda: torch.func.jvp(nmt.PackedLinear(8, 8), (torch.ones(8),), (torch.ones(8),)),
            NotImplementedError,
            "forward-mode",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 200])
def test_a_gpu_gives_the_values_of_the_cpu(batch):
    layer, x = nmt.PackedLinear(256, 128, n=8, m=16), torch.randn(batch, 256)
    expected = output_and_gradients(layer, layer, x)
    results = [t.cpu() for t in output_and_gradients(layer.cuda(), layer, x.cuda())]
    assert_close(results, expected, atol=1e-4, rtol=1e-4)
