import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nmsparse as nm
import nmsparse.torch as nmt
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


def test_gradual_pruning_keeps_the_best_mask_within_the_last():
    layer = nmt.TransposableSparseLinear(16, 16, n=16, m=16)
    nmt.prune_gradually(layer, 8, steps=5)
    optimizer = torch.optim.SGD(layer.parameters())
    for n in 15, 13, 12, 10, 8, 8:
        layer.unmasked.detach().normal_()
        before, weight = layer.mask.keep.clone(), layer.unmasked.detach().clone()
        nmt.advance(layer, optimizer)
        assert kept_per_group(layer.mask.keep, 16) == ({n}, {n})
        assert torch.equal(layer.mask.keep, nm.transposable_mask(weight, n, 16, within=before))
        assert torch.equal(layer.weight, weight * layer.mask.keep)
    assert nmt.PackedLinear.from_masked(layer).values.shape == (16, 8)


@pytest.mark.parametrize("stop", [1, 4, 5])
def test_gradual_pruning_resumes_from_the_state_dict_alone(stop):
    def make():
        return nn.Sequential(
            nmt.TransposableSparseLinear(8, 8, n=4), nmt.KSLinear([(2, 4, 4, 1)], sparsity=(3, 4))
        )

    model, resumed = make(), make()
    nmt.prune_gradually(model, 1, steps=4)
    for step in range(6):
        if step == stop:
            resumed.load_state_dict(model.state_dict())
        for each in [model, resumed] if step >= stop else [model]:
            nmt.advance(each, torch.optim.SGD(each.parameters()))
    assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert (resumed[0].mask.n, resumed[1].masks[0].n) == (1, 1)
    with pytest.raises(ValueError, match="no schedule for a fixed mask"):
        make().load_state_dict(model.state_dict() | {"0.mask.descent": torch.tensor([0, 0, 4, 1])})


def test_gradual_pruning_narrows_a_mask_that_holds_no_full_one():
    layer = nmt.TransposableSparseLinear(4, 4)
    keep = torch.tensor([[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0]]).bool()
    layer.load_state_dict({"unmasked": torch.eye(4) + 1, "mask.keep": keep}, strict=False)
    nmt.prune_gradually(layer, 1, steps=1)
    nmt.advance(layer, torch.optim.SGD(layer.parameters()))
    assert torch.equal(layer.mask.keep, torch.eye(4).bool() & keep)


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
        (lambda: nmt.prune_gradually(nmt.TransposableSparseLinear(8, 8), 0, 5), "n must be at least 1"),
        (lambda: nmt.prune_gradually(nmt.TransposableSparseLinear(8, 8), 2, 5), "no fixed mask"),
        (
            lambda: nmt.prune_gradually(nmt.TransposableSparseLinear(8, 8, refresh_every=2), 1, 5),
            "no fixed mask",
        ),
        (lambda: nmt.TransposableSparseLinear(8, 8)(torch.ones(2, 4)), r"\(\.\.\., 8\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
