import copy
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import nmsparse as nm
import nmsparse.torch as nmt
from nmsparse.torch._ops.ks import ks_matmul

CHAINS = {
    "one": [(2, 3, 5, 2)],
    "ones": [(1, 1, 1, 1)],
    "monarch": [(1, 3, 2, 2), (2, 2, 3, 1)],
    "butterfly": nm.butterfly_patterns(8),
    "unchainable": [(1, 2, 2, 3), (2, 3, 4, 1)],
}
chains = pytest.mark.parametrize("patterns", CHAINS.values(), ids=CHAINS)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def dense_twin(layer, x):
    """The layer's output from plain PyTorch operations."""
    for w in reversed(layer.factors):
        a, _, c, d = w.shape
        x = torch.einsum("...ikl,ijkl->...ijl", x.unflatten(-1, (a, c, d)), w).flatten(-3)
    return x + layer.bias


def output_and_gradients(function, layer, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *(p for p in layer.parameters() if p.requires_grad)])


def operands(patterns, dtype):
    factors = [torch.randn(pattern, dtype=dtype, requires_grad=True) for pattern in patterns]
    a, _, c, d = patterns[-1]
    return torch.randn(3, a * c * d, dtype=dtype, requires_grad=True), factors


@chains
@pytest.mark.parametrize("batch", [(), (0,), (1,), (5, 13)])
def test_output_and_gradients_match_einsum(patterns, batch):
    layer = nmt.KSLinear(patterns, dtype=torch.float64)
    x = torch.randn(*batch, 2 * layer.in_features, dtype=torch.float64)[..., ::2]
    assert_close(
        output_and_gradients(layer, layer, x), output_and_gradients(lambda x: dense_twin(layer, x), layer, x)
    )


@chains
@pytest.mark.parametrize("operator", [ks_matmul, torch.ops.nmsparse.ks_matmul], ids=["direct", "dispatched"])
def test_first_and_second_derivatives_match_finite_differences(patterns, operator):
    x, factors = operands(patterns, torch.float64)

    def product(x, *factors):
        return operator(x, list(factors))

    assert torch.autograd.gradcheck(product, (x, *factors), fast_mode=operator is not ks_matmul)
    assert torch.autograd.gradgradcheck(product, (x, *factors), fast_mode=True)


def test_the_operators_pass_opcheck():
    x, factors = operands(CHAINS["monarch"], torch.float32)
    dy = torch.randn(6, 3).T.requires_grad_()
    results = [
        torch.library.opcheck(torch.ops.nmsparse.ks_matmul, (x, factors)),
        torch.library.opcheck(torch.ops.nmsparse.ks_matmul_grad, (x, factors, dy, [True, False, True])),
    ]
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}


@pytest.mark.parametrize("make", [nmt.MonarchLinear, nmt.PackedLinear])
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_tracer_records_the_product_rather_than_its_result(make):
    layer, (first, second) = make(16, 16), torch.randn(2, 3, 16)
    assert_close(make_fx(layer)(first)(second), layer(second))
    assert_close(torch.jit.trace(layer, first)(second), layer(second))


def test_forward_mode_is_refused_rather_than_zero():
    x = torch.ones(16)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(nmt.MonarchLinear(16, 16), (x,), (x,))


def test_a_frozen_factor_gets_no_gradient_and_the_other_its_own():
    layer, x = nmt.MonarchLinear(16, 16), torch.randn(3, 16)
    layer.factors[0].requires_grad_(False)
    layer(x).sum().backward()
    assert layer.factors[0].grad is None
    assert_close(layer.factors[1].grad, torch.autograd.grad(dense_twin(layer, x).sum(), layer.factors[1])[0])


@pytest.mark.parametrize("guided", [False, True])
def test_autocast_computes_in_half_precision_and_keeps_float32_gradients(guided):
    layer, x = nmt.MonarchLinear(64, 32), torch.randn(7, 64)
    if guided:
        nmt.warm_start(layer, 2)
        nmt.advance(layer, torch.optim.SGD(layer.parameters()))
    y, *gradients = output_and_gradients(torch.autocast("cpu", torch.bfloat16)(layer), layer, x)
    exact, *exact_gradients = output_and_gradients(layer, layer, x)
    assert y.dtype == torch.bfloat16
    assert_close([y.float(), *gradients], [exact, *exact_gradients], atol=0.08, rtol=0.02)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer.weight.dtype == torch.float32
        assert layer.double()(x.double()).dtype == torch.float64


def test_weight_is_the_layers_matrix_and_carries_gradients():
    layer, x = nmt.MonarchLinear(24, 16), torch.randn(5, 24)
    by_weight = output_and_gradients(lambda x: x @ layer.weight.T + layer.bias, layer, x)
    assert_close(by_weight, output_and_gradients(layer, layer, x))


def test_initial_factors_have_the_structure_aware_scale():
    layer = nmt.KSLinear([(4, 64, 16, 4), (4, 16, 64, 4)])
    assert [w.std().item() for w in layer.factors] == pytest.approx([4 / 16, 4 / 64], rel=0.03)


def test_parameter_groups_scale_each_factor_and_hold_everything_once():
    monarch, dense = nmt.MonarchLinear(2048, 1024), nn.Linear(4, 4)
    groups = nmt.parameter_groups(nn.Sequential(monarch, dense, monarch), 0.5)
    rates = [(id(p), group["lr"]) for group in groups for p in group["params"]]
    expected = [(monarch.bias, 0.5), (dense.weight, 0.5), (dense.bias, 0.5)]
    expected += [(monarch.factors[1], 0.5 * 2048 / (64 * 2)), (monarch.factors[0], 0.5 * 2048 / (32 * 2))]
    assert rates == [(id(p), lr) for p, lr in expected]


@pytest.mark.parametrize("bias", [False, True])
def test_from_dense_recovers_a_monarch_matrix_and_the_layers_modes(bias):
    dense = nn.Linear(48, 32, bias, dtype=torch.float64).eval().requires_grad_(False)
    dense.weight.copy_(nmt.MonarchLinear(48, 32, dtype=torch.float64, blocks=4).weight.detach())
    x = torch.randn(3, 48, dtype=torch.float64)
    patterns = nm.monarch_patterns(32, 48, blocks=4)
    for layer in nmt.MonarchLinear.from_dense(dense, blocks=4), nmt.KSLinear.from_dense(dense, patterns):
        assert_close(layer(x), dense(x))
        assert not layer.training
        assert not any(p.requires_grad for p in layer.parameters())


def test_eight_threads_and_a_pickled_copy_give_the_values_of_a_plain_call():
    layer, inputs = nmt.MonarchLinear(256, 256), torch.randn(16, 300, 256)
    expected = [output_and_gradients(layer, layer, x) for x in inputs]
    file = io.BytesIO()
    torch.save(copy.deepcopy(layer), file)
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: output_and_gradients(twin, twin, x), inputs))
    assert_close(results, expected, atol=0, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader_gives_the_values_of_a_plain_call():
    layer, x = nmt.MonarchLinear(256, 256).requires_grad_(False), torch.randn(2000, 256)
    expected = layer(x)
    loader = torch.utils.data.DataLoader(
        [x], None, collate_fn=layer, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    assert_close(list(loader), [expected], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nmt.KSLinear([(1, 2, 2, 1), (1, 3, 3, 1)]), ValueError, "matching sizes"),
        (lambda: nmt.MonarchLinear(7, 13), ValueError, "pad them"),
        (lambda: nmt.MonarchLinear(16, 16)(torch.ones(2, 15)), ValueError, r"\(\.\.\., 16\)"),
        (
            lambda: nmt.MonarchLinear(16, 16).to("meta")(torch.ones(15).to("meta")),
            ValueError,
            r"\(\.\.\., 16\)",
        ),
        (lambda: nmt.MonarchLinear(16, 16, device="meta")(torch.ones(16)), ValueError, "one device"),
        (lambda: nmt.MonarchLinear(16, 16)(torch.ones(16).double()), TypeError, "float64"),
        (lambda: nmt.MonarchLinear.from_dense(torch.eye(16)), TypeError, "nn.Linear"),
        (lambda: nmt.KSLinear.from_dense(nn.Linear(4, 8), [(1, 4, 8, 1)]), ValueError, "maps 4→8"),
        (lambda: nmt.MonarchLinear(16, 16, sparsity="2:4"), TypeError, "a pair"),
        (lambda: nmt.MonarchLinear(16, 16, sparsity=(8, 16)), ValueError, "4×4 block"),
        (lambda: nmt.MonarchLinear(16, 16, refresh_every=3), ValueError, "pass sparsity"),
        (lambda: nmt.parameter_groups(nn.Linear(2, 2).parameters(), 0.1), TypeError, "nn.Module"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_missing_framework_names_its_extra(framework):
    script = f"import sys; sys.modules['{framework}'] = None; import nmsparse; nmsparse.{framework}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f"nmsparse[{framework}]" in result.stderr


@pytest.mark.gpu
def test_a_side_stream_gives_the_values_of_the_cpu():
    layer, x = nmt.MonarchLinear(256, 128), torch.randn(65, 256)
    expected = output_and_gradients(layer, layer, x)
    with torch.cuda.stream(torch.cuda.Stream()):
        on_gpu = copy.deepcopy(layer).cuda()
        results = [t.cpu() for t in output_and_gradients(on_gpu, on_gpu, x.cuda())]
    assert_close(results, expected, atol=1e-4, rtol=1e-4)
