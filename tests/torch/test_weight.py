"""The `.weight` that our layers show to their parents."""

import contextlib
import copy
import operator
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import nmsparse as nm
import nmsparse.torch as nmt
from tests.torch.test_ks_linear import output_and_gradients, seed  # noqa: F401
from tests.torch.test_wrapped_linear import make_wrapped

WRITES = [
    "layer.weight.data += 1",
    "layer.weight.data = ones",
    "layer.weight.data.copy_(ones)",
    "layer.weight.copy_(ones)",
    "layer.weight += 1",
    "layer.weight = ones",
    "layer.weight = nn.Parameter(ones)",
    "layer.weight[0] = 1",
    "layer.weight[0].zero_()",
    "layer.weight.detach().T.mul_(2)",
    "layer.weight.float().unbind()[1].zero_()",
    "layer.weight.detach().numpy()[0] = 1",
    "layer.weight.requires_grad = False",
    "layer.weight.requires_grad_(False)",
    "nn.init.zeros_(layer.weight)",
    "nn.init.kaiming_uniform_(layer.weight)",
    "nn.init.orthogonal_(layer.weight)",
    "torch.add(ones, 1, out=layer.weight)",
    "nm.ks_matmul(ones, torch.ones(16, 1, 1, 1), out=layer.weight.detach())",
    "torch._foreach_add_([layer.weight], 1)",
]


@pytest.fixture(params=[nmt.MonarchLinear, nmt.TransposableSparseLinear, nmt.PackedLinear, make_wrapped])
def layer(request):
    return request.param(16, 8)


@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_write_raises(layer, mode, is_counted):
    before = layer.to_dense()
    for write in WRITES:
        counter = FlopCounterMode(display=False) if is_counted else contextlib.nullcontext()
        with mode(), counter, pytest.raises((RuntimeError, ValueError), match=r"would be lost|read-only"):
            exec(write, {"layer": layer, "ones": torch.ones(8, 16), "torch": torch, "nn": nn, "nm": nm})
    with pytest.raises(RuntimeError, match="would be lost"):
        layer.weight.data += 1
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("take", [np.from_dlpack, torch.from_dlpack, jnp.from_dlpack])
def test_no_other_library_gets_its_memory_to_write_to(layer, take):
    with pytest.raises(BufferError, match="would be lost"):
        take(layer.weight.detach().T)
    assert np.array_equal(take(layer.weight.detach().clone()), layer.to_dense().detach())
    assert not hasattr(layer.weight, "__cuda_array_interface__")


TRACED_WRITES = {
    "method": lambda w: w.mul_(2),
    "view": lambda w: w.detach().t()[0].zero_(),
    "attribute": lambda w: w.T.mul_(2),
    "data": lambda w: w.data.zero_(),
    "init": lambda w: nn.init.zeros_(w),
    "out": lambda w: torch.add(w, 1, out=w),
    "foreach": lambda w: torch._foreach_add_([w.T], 1),
}
COMPILED_WRITES = TRACED_WRITES | {
    "numpy": lambda w: operator.setitem(w.detach().numpy(), 0, 1),
    "assignment": lambda w: setattr(w, "data", torch.ones(8, 16)),
}


class Writer(nn.Module):
    def __init__(self, write, breaks=False):
        super().__init__()
        self.layer, self.write, self.breaks = nmt.PackedLinear(16, 8), write, breaks

    def forward(self, x):
        w = self.layer.weight
        if self.breaks:
            torch._dynamo.graph_break()
        self.write(w)
        return self.layer(x)


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("write", COMPILED_WRITES)
def test_a_write_in_compiled_code_raises(write, breaks):
    torch.compiler.reset()
    # The compiler itself refuses a read-only NumPy array.
    error, message = (AssertionError, "numpy") if write == "numpy" else (RuntimeError, "would be lost")
    with torch.no_grad(), pytest.raises(error, match=message):
        torch.compile(Writer(COMPILED_WRITES[write], breaks), backend="eager")(torch.ones(16))


def test_a_write_in_one_whole_graph_raises():
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="would be lost"):
        torch.compile(Writer(TRACED_WRITES["attribute"]), fullgraph=True, backend="eager")(torch.ones(16))


@pytest.mark.parametrize("write", TRACED_WRITES)
def test_a_write_in_exported_code_raises(write):
    with torch.no_grad(), pytest.raises(RuntimeError, match="would be lost"):
        # Older releases compile by default.
        torch.export.export(Writer(TRACED_WRITES[write]), (torch.ones(16),), strict=False)


def test_compiled_code_reads_it_and_writes_to_what_it_computes(layer):
    def product(x):
        y = nn.functional.linear(x, layer.weight, layer.bias.to(layer.weight.dtype))
        return y + layer.weight.T.contiguous().mul_(2).sum()

    def broken(x):
        w = layer.weight
        torch._dynamo.graph_break()
        return x @ w.T

    x = torch.randn(3, 16)
    torch.compiler.reset()
    compiled = torch.compile(product, fullgraph=True, backend="aot_eager")
    assert_close(*(output_and_gradients(f, layer, x) for f in (compiled, product)))
    assert_close(torch.compile(broken, backend="aot_eager")(x), broken(x))


def test_what_is_computed_from_it_is_an_ordinary_tensor(layer):
    expected = layer.to_dense().detach()
    with torch.no_grad():
        copies = [layer.weight.clone(), layer.weight * 1, copy.deepcopy(layer.weight)]
        copies += [pickle.loads(pickle.dumps(layer.weight)), torch.tensor(layer.weight.tolist())]
    for each in copies:
        assert type(each) is torch.Tensor
        assert torch.equal(each.add_(1), expected + 1)
    assert torch.equal(nm.transposable_mask(layer.weight, 1, 4), nm.transposable_mask(expected, 1, 4))


def test_its_description_costs_no_matrix(layer, monkeypatch):
    monkeypatch.setattr(layer, "_matrix", None)
    w = layer.weight
    assert isinstance(w, torch.Tensor)
    assert (w.dtype, w.shape, w.size(1), w.device.type) == (torch.float32, (8, 16), 16, "cpu")
    assert w.requires_grad


def test_gradients_flow_through_it_even_into_an_autograd_function(layer):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w.T

        @staticmethod
        def backward(ctx, dy):
            x, w = ctx.saved_tensors
            return dy @ w, dy.T @ x

    x = torch.randn(3, 16)
    for product in nn.functional.linear, Linear.apply:
        found = output_and_gradients(lambda x, f=product: f(x, layer.weight) + layer.bias, layer, x)
        assert_close(found, output_and_gradients(layer, layer, x))
