import copy
import itertools

import pytest
import torch
from torch import nn

import nmsparse as nm
from nmsparse.torch import prune_module


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def correlated(*shape):
    """Inputs whose second axis has few directions, as real ones have."""
    return (
        torch.randn(*shape).movedim(1, -1)
        @ (torch.randn(shape[1], 3) @ torch.randn(3, shape[1]) + 0.1 * torch.eye(shape[1]))
    ).movedim(-1, 1)


def error_of(model, dense, x):
    with torch.no_grad():
        return float((model(x) - dense(x)).square().sum() / dense(x).square().sum())


def mlp():
    return nn.Sequential(
        nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8)
    )


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: nn.Conv1d(8, 8, 3, padding="same", dilation=2, bias=False), [9]),
        (lambda: nn.Conv2d(8, 12, (3, 2), stride=(2, 1), padding=(1, 2), bias=False), [7, 6]),
        (lambda: nn.Conv2d(16, 8, 3, padding=1, padding_mode="reflect", groups=2, bias=False), [5, 5]),
        (lambda: nn.Conv3d(8, 8, 2, stride=2, bias=False), [4, 5, 4]),
        (lambda: nn.ConvTranspose1d(8, 4, 2, stride=3, padding=2, bias=False), [6]),
        (
            lambda: nn.ConvTranspose2d(
                8, 12, 3, stride=2, padding=1, output_padding=1, dilation=2, bias=False
            ),
            [4, 5],
        ),
    ],
    ids=["dilated", "strided", "grouped", "3d", "cropped", "transposed"],
)
def test_a_convolutions_error_is_that_of_its_real_output(make, size):
    layer = make()
    dense, x = copy.deepcopy(layer), correlated(32, layer.in_channels, *size)
    errors = prune_module(layer, x.split(16), 2, 4)
    assert errors == {"weight": pytest.approx(error_of(layer, dense, x), rel=1e-3)}
    assert errors["weight"] < 0.03
    assert nm.is_transposable(layer.weight.detach().movedim((0, 1), (-2, -1)), 2, 4)


@pytest.mark.parametrize(
    "make",
    [
        mlp,
        lambda: nn.Sequential(
            nn.Unflatten(1, (1, 8)), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        ),
    ],
    ids=["mlp", "attention"],
)
def test_held_out_outputs_are_far_better_than_by_magnitude(make):
    model, x = make().eval(), correlated(600, 8)
    dense, plain = copy.deepcopy(model), copy.deepcopy(model)
    errors = prune_module(model, x[:500].split(100), 2, 4)
    assert errors.keys() == {name for name, weight in model.named_parameters() if weight.ndim == 2}
    for name in errors:
        assert nm.is_transposable(model.get_parameter(name), 2, 4)
        plain.get_parameter(name).detach().copy_(nm.prune_layer(plain.get_parameter(name).detach(), 2, 4))
    assert error_of(model, dense, x[500:]) < 0.5 * error_of(plain, dense, x[500:])


def test_a_layer_that_runs_twice_is_calibrated_on_both_inputs():
    layer, x = nn.Linear(8, 8, bias=False), correlated(64, 8)
    dense = copy.deepcopy(layer)
    errors = prune_module(nn.Sequential(layer, nn.Tanh(), layer), x.split(32), 2, 4)
    both = torch.cat([x, dense(x).tanh()])
    assert errors == {"0.weight": pytest.approx(error_of(layer, dense, both), rel=1e-3)}


def test_the_kinds_of_batch_give_one_result():
    x, results = correlated(64, 8), []
    labelled = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.zeros(64)), batch_size=32)
    for batches, forward in [
        (x.split(32), None),
        (({"input": part} for part in x.split(32)), None),
        ([(part,) for part in x.split(32)], None),
        (labelled, lambda model, batch: model(batch[0])),
    ]:
        torch.manual_seed(1)
        results.append(prune_module(mlp(), batches, 2, 4, forward=forward))
    assert all(result == results[0] for result in results)
    with pytest.raises(TypeError) as caught:
        prune_module(mlp(), labelled, 2, 4)
    assert "pass `forward`" in caught.value.__notes__[0]


def test_only_the_weights_change_whatever_the_callers_modes():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).bfloat16()
    x = torch.randn(64, 8).bfloat16()
    before, inputs = copy.deepcopy(model.state_dict()), x.clone()
    with torch.inference_mode(), torch.autocast("cpu"):
        prune_module(model, [x], 2, 4)
    assert [name for name, tensor in model.state_dict().items() if not tensor.equal(before[name])] == [
        "1.weight"
    ]
    assert (model.training, model[1].weight.dtype, model[1].weight.requires_grad) == (
        True,
        torch.bfloat16,
        True,
    )
    assert x.equal(inputs)


class Teller(nn.Module):
    """Its parent reads more from it than it returns."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        self.told = self.layer(x)
        return x


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.teller, self.middle, self.last = (
            Teller(),
            nn.Linear(8, 8, bias=False),
            nn.Linear(8, 8, bias=False),
        )

    def forward(self, x):
        self.teller(x)
        return self.last(self.middle(x).tanh() * self.teller.told)


def test_a_submodule_with_side_effects_is_never_skipped():
    model, x = Listener(), correlated(128, 8)
    dense = copy.deepcopy(model.last)
    errors = prune_module(model, x.split(32), 2, 4)
    z = model.middle(x).tanh() * model.teller.layer(x)
    assert errors["last.weight"] == pytest.approx(error_of(model.last, dense, z), rel=1e-3)


def test_what_is_left_dense_is_named():
    model = nn.ModuleDict({"odd": nn.Linear(8, 6), "used": nn.Linear(8, 8), "unused": nn.Linear(8, 8)})
    with pytest.warns(UserWarning, match="left dense") as caught:
        errors = prune_module(model, [torch.randn(32, 8)], 2, 4, forward=lambda m, x: m["odd"](m["used"](x)))
    assert (list(errors), [each.filename for each in caught]) == (["used.weight"], [__file__] * 2)
    assert errors.left_dense == {
        "odd.weight": "6x8 does not divide into 4x4 blocks",
        "unused.weight": "no batch reached it in a product or a convolution",
    }
    assert model["unused"].weight.all()


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "from 1 to 10,000 items, got none"),
        (itertools.repeat(torch.zeros(1, 8)), ValueError, "got more"),
        (torch.zeros(4, 8), TypeError, r"pass \[batch\] for one"),
        ([torch.full((4, 8), torch.nan)], ValueError, r"while pruning 0\.weight: gram is not finite"),
        ([torch.zeros(4, 8), torch.zeros(4, 7)], RuntimeError, "size|shapes"),
    ],
    ids=["none", "endless", "tensor", "nan", "shape"],
)
def test_bad_batches_leave_the_model_as_it_was(batches, error, message):
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        prune_module(model, batches, 2, 4)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any("forward" in vars(module) for module in model.modules())
