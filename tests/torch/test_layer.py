"""Each kind of layer among other libraries: their saves and loads, moving averages, and ONNX."""

import copy
import io
import itertools
from functools import partial

import accelerate
import peft
import pytest
import safetensors.torch
import torch
from huggingface_hub import PyTorchModelHubMixin
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.optim import swa_utils
from torch.testing import assert_close

import nmsparse as nm
import nmsparse.torch as nmt
import nmsparse.transformers
from nmsparse._core.scheme import Scheme
from tests.torch.test_ks_linear import seed  # noqa: F401
from tests.torch.test_wrapped_linear import make_wrapped, to_wrapped

CONVERTS = {
    "packed": nmt.PackedLinear.from_dense,
    "wrapped": to_wrapped,
    "masked": nmt.TransposableSparseLinear.from_dense,
    "monarch": nmt.MonarchLinear.from_dense,
    "masked monarch": partial(nmt.MonarchLinear.from_dense, sparsity=(2, 4)),
    "chain": partial(nmt.KSLinear.from_dense, patterns=nm.butterfly_patterns(16)),
}
X = torch.linspace(-1, 1, 48).view(3, 16)
kinds = pytest.mark.parametrize("kind", CONVERTS)


class Net(nn.Module, PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16, bias=False)

    def forward(self, x):
        return self.second(self.first(x).tanh())


def make(kind):
    model = Net()
    if kind != "dense":
        nmt.swap_linear_layers(model, CONVERTS[kind])
    return model


SAVES = {
    "accelerate": lambda model, folder: accelerate.Accelerator(cpu=True).save_model(model, folder),
    "hub": lambda model, folder: model.save_pretrained(folder),
    "safetensors": lambda model, folder: safetensors.torch.save_model(model, folder / "model.safetensors"),
}


@kinds
@pytest.mark.parametrize("save", SAVES)
def test_any_save_comes_back_or_fails_on_loading(kind, save, tmp_path):
    model, file = make(kind), tmp_path / "model.safetensors"
    SAVES[save](model, tmp_path)
    dispatch = partial(accelerate.load_checkpoint_and_dispatch, checkpoint=str(file), device_map={"": "cpu"})
    with pytest.raises(RuntimeError, match="size mismatch"):
        Net.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="shape"):
        dispatch(Net().to("meta"))
    twin = make(kind)
    safetensors.torch.load_model(twin, file)
    assert torch.equal(twin(X), model(X))
    assert torch.equal(dispatch(make(kind).to("meta"))(X), model(X))


def test_no_kind_takes_the_state_dict_of_another_even_if_not_strict():
    models = [make(kind) for kind in ("dense", *CONVERTS)]
    for source, target in itertools.permutations(models, 2):
        with pytest.raises(RuntimeError, match=r"size mismatch|but the model has"):
            target.load_state_dict(source.state_dict(), strict=False)


@kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_widened", [False, True])
def test_a_state_dict_cast_whole_to_a_half_type(kind, dtype, is_widened):
    model, twin = make(kind).to(dtype).float(), make(kind)
    state = {key: value.to(dtype) for key, value in model.state_dict().items()}
    state = {key: value.float() if is_widened else value for key, value in state.items()}
    for other in CONVERTS.keys() - {kind}:
        with pytest.raises(RuntimeError, match="is another kind of layer, but the model has"):
            make(other).load_state_dict(state, strict=False)
    if kind in ("packed", "wrapped"):
        with pytest.raises(ValueError, match="bitmap has dtype"):
            twin.load_state_dict(state)
    else:
        twin.load_state_dict(state)
        assert torch.equal(twin(X), model(X))


@pytest.mark.parametrize("is_signed", [True, False])
def test_values_for_groups_of_4_are_not_read_in_groups_of_16(is_signed):
    masked = nmt.TransposableSparseLinear(16, 16)
    masked.mask.keep[:, 0] = False
    saved = nmt.PackedLinear.from_masked(masked)
    state = {key: value for key, value in saved.state_dict().items() if is_signed or key != "weight"}
    with pytest.raises((RuntimeError, ValueError), match=r"packed (as )?8:16"):
        nmt.PackedLinear(16, 16, n=8, m=16).load_state_dict(state)
    layer = nmt.PackedLinear(16, 16)
    layer.load_state_dict(state)
    assert torch.equal(layer(X), saved(X))


@pytest.mark.parametrize(("saved_n", "other_n"), [(2, 8), (8, 2)])
def test_a_loader_that_skips_the_signature_cannot_mix_up_patterns(tmp_path, saved_n, other_n):
    masked = nmt.TransposableSparseLinear(16, 16, n=saved_n, m=2 * saved_n)
    masked.mask.keep[:, 0] = False
    saved = nmt.PackedLinear.from_masked(masked)
    safetensors.torch.save_file(saved.state_dict(), file := str(tmp_path / "layer.safetensors"))
    same, other = (nmt.PackedLinear(16, 16, n=n, m=2 * n, device="meta") for n in (saved_n, other_n))
    for layer in same, other:
        accelerate.load_checkpoint_in_model(layer, file, device_map={"": "cpu"})
    assert torch.equal(same(X), saved(X))
    with pytest.raises(ValueError, match=f"{other_n}:{2 * other_n}"):
        other(X)


@kinds
@torch.no_grad()  # A wrapped layer sums in another order if it is to give gradients.
def test_a_state_dict_serves_pytorchs_own_tools(kind):
    model, file = make(kind), io.BytesIO()
    torch.save(model.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(torch.func.functional_call(make(kind), state, X), model(X))
    twin = make(kind)
    states.set_model_state_dict(torch.compile(twin), states.get_model_state_dict(torch.compile(model)))
    assert torch.equal(twin(X), model(X))
    assert torch.equal(
        accelerate.cpu_offload(twin, "cpu", preload_module_classes=["KSLinear", "MonarchLinear"])(X), model(X)
    )


def by_state_dict(model):
    average = copy.deepcopy(model)

    def update(model):
        for old, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            old.data.copy_(0.9 * old + 0.1 * new)

    return average, update


def by_pytorch(model, **options):
    average = swa_utils.AveragedModel(model, "cpu", use_buffers=True, **options)
    average.update_parameters(model)
    return average.module, average.update_parameters


AVERAGES = {
    "exponential": (partial(by_pytorch, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)), 0.1),
    "one by one": (partial(by_pytorch, avg_fn=swa_utils.get_ema_avg_fn(0.999)), 0.001),
    "mean": (by_pytorch, 0.5),
    "state dict": (by_state_dict, 0.1),
}


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize(
    "kind", [nmt.PackedLinear, make_wrapped, partial(nmt.TransposableSparseLinear, refresh_every=1)]
)
def test_a_moving_average_is_that_of_the_values_under_the_newest_mask(kind, average):
    layer, (start, share) = kind(64, 64).half().float(), AVERAGES[average]
    averaged, update = start(layer)
    torch.func.functional_call(averaged, layer.state_dict(), torch.ones(64))  # It puts the buffers back.
    values = next(layer.parameters()).detach()
    expected = torch.lerp(values.clone(), values.normal_(), share)
    nmt.advance(layer, torch.optim.SGD(layer.parameters()))
    update(layer)
    assert_close(next(averaged.parameters()), expected)
    assert_close(list(averaged.buffers()), list(layer.buffers()))


def test_packed_layers_with_different_masks_are_not_averaged():
    _, update = by_state_dict(nmt.PackedLinear(16, 16))
    with pytest.raises(ValueError, match="different masks"):
        update(nmt.PackedLinear(16, 16))


def pruned(mask):
    dense = nn.Linear(64, 32)
    dense.weight.detach().mul_(mask(dense.weight.detach()))
    return dense


@pytest.mark.parametrize("scheme", [(8, 16, True), (3, 4, True), (2, 4, False), (5, 8, False)])
def test_from_dense_keeps_every_weight_of_a_pruned_layer_or_names_its_pattern(scheme):
    n, m, transposable = scheme
    dense = pruned(lambda w: (nm.transposable_mask if transposable else nm.nm_mask)(w, n, m))
    for layer in nmt.PackedLinear.from_dense(dense), nmt.PackedLinear.from_dense(dense, n=n, m=m):
        assert layer.scheme == Scheme(*scheme)
        assert torch.equal(layer.weight, dense.weight)
    if transposable:
        assert torch.equal(nmt.TransposableSparseLinear.from_dense(dense).weight, dense.weight)
    else:
        with pytest.raises(ValueError, match=f"n={n}, m={m}, transposable=False"):
            nmt.TransposableSparseLinear.from_dense(dense)
    assert nm.is_transposable(nmt.TransposableSparseLinear.from_dense(dense, n=2, m=4).weight, 2, 4)


def test_from_dense_prunes_a_layer_with_some_dead_rows():
    dense = pruned(lambda w: torch.arange(32)[:, None] > 3)
    assert nmt.PackedLinear.from_dense(dense).scheme == Scheme(2, 4, True)


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runtime_gives_the_same_outputs(dynamo, tmp_path):
    import onnxruntime

    if dynamo and torch.__version__ < "2.7":
        pytest.skip("this PyTorch's newer exporter does not say that it is running")

    class Reader(nn.Sequential):
        def forward(self, x):
            return x @ self[0].weight.T

    layers = [convert(nn.Linear(16, 16)) for convert in CONVERTS.values()]
    layers += [
        Reader(nmt.PackedLinear(16, 16)),
        Reader(make_wrapped(16, 16)),
        nmt.PackedLinear(16, 22),
        nmt.PackedLinear(22, 5, n=3, m=8),
    ]
    config = peft.LoraConfig(target_modules="1|8", init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, nn.Sequential(*layers)).eval()
    nmt.warm_start(layers[3].requires_grad_(), 2)
    batch = torch.export.Dim("batch")
    axes = {"dynamic_shapes": [{0: batch}]} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    file = str(tmp_path / "model.onnx")
    torch.onnx.export(model, (torch.ones(2, 3, 16),), file, input_names=["x"], dynamo=dynamo, **axes)
    x = torch.randn(7, 3, 16)
    (y,) = onnxruntime.InferenceSession(file).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), model(x))
