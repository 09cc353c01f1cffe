import copy
import math
import resource
from contextlib import ExitStack
from functools import partial

import peft
import psutil
import pytest
import torch
import transformers

import nmsparse as nm
from nmsparse._calibration import memory, metrics
from nmsparse._calibration.fit import blockwise, gram
from nmsparse._calibration.trace import runner
from nmsparse._calibration.trace.runner import Runner
from nmsparse._calibration.trace.structure import find_stacks
from nmsparse._core.bundle import Pruned
from nmsparse.pruning.pruner import Pruner
from nmsparse.torch.dense import dense_weight, is_dense
from tests.tiny_models import kept_per_group, make_model, make_text, make_tokenizer

TEXT, TOKENIZER = make_text(2600), make_tokenizer()
WINDOWS = torch.tensor(TOKENIZER(TEXT)["input_ids"][: 80 * 32]).reshape(80, 32)  # more than one batch
CPU = torch.device("cpu")
FAMILIES = {
    "gpt2": {},
    "llama": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "bloom": {},  # its blocks return tuples
    "gemma2": {"sliding_window": 4},  # its blocks take different masks
}


def prune(model, **options):
    return nm.prune_model(
        model, TOKENIZER, TEXT, 4, 8, **{"windows": 80, "window_length": 32, "device": "cpu"} | options
    )


def layers_in_order(model):
    """The blocks' linear layers by their weights' names, in the order in which they run."""
    order = {}
    with ExitStack() as hooks:
        for prefix, block in find_stacks(model)[0].items():
            for name, layer in block.named_modules(prefix=prefix):
                if is_dense(layer):
                    note = partial(lambda name, layer, _: order.update({name: layer}), f"{name}.weight")
                    hooks.enter_context(layer.register_forward_pre_hook(note))
        model(WINDOWS[:1])
    return order


def input_of(model, name):
    seen = []
    with model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(WINDOWS)
    return seen[0].flatten(0, -2)


def relative_error(z, w, pruned):
    return float((z @ (w - pruned).T).square().sum() / (z @ w.T).square().sum())


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_wanda_equals_pruning_each_layer_after_a_whole_forward_pass(family, monkeypatch):
    monkeypatch.setattr(gram, "_STRIP_ROWS", 20)
    model = make_model(family, **FAMILIES[family])
    expected, errors = copy.deepcopy(model).eval(), {}
    for name, layer in layers_in_order(expected).items():
        z, w = input_of(expected, name.removesuffix(".weight")), dense_weight(layer)
        pruned = nm.prune_layer(w, 4, 8, method="wanda", gram=z.T @ z)
        errors[name] = relative_error(z, w, pruned)
        w.copy_(pruned)
    # Wanda's weights are exact, and the errors depend on every entry of the Gram matrices.
    assert prune(model, method="wanda") == pytest.approx(errors, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert model.training


def keep_alternate(w, *_):
    """Unlike a real solver, it does not turn a difference in rounding into another mask."""
    mask = (torch.arange(len(w))[:, None] + torch.arange(w.shape[1])) % 2 == 0
    return Pruned(w * mask, mask)


@pytest.mark.parametrize(
    ("family", "residuals"),  # for a layer that adds to the residual stream, the norm that reads that stream
    [
        ("llama", {"self_attn.o_proj": "input_layernorm", "mlp.down_proj": "post_attention_layernorm"}),
        ("gpt2", {"attn.c_proj": "ln_1", "mlp.c_proj": "ln_2"}),
        ("gemma2", {}),  # a norm comes between
    ],
)
@torch.no_grad()
def test_each_layer_is_first_moved_toward_the_dense_model(family, residuals, monkeypatch):
    monkeypatch.setattr(Pruner, "prune", staticmethod(keep_alternate))
    monkeypatch.setattr(gram, "_LARGEST_TOKEN", 1.2)
    monkeypatch.setattr(runner, "_BATCH_TOKENS", WINDOWS.numel())  # each batch has its own median
    model = make_model(family, **{"intermediate_size": 80} if family == "gemma2" else {}).eval()
    dense, expected, errors = copy.deepcopy(model), copy.deepcopy(model), {}
    for name, layer in layers_in_order(expected).items():
        path, w = name.removesuffix(".weight"), dense_weight(layer)
        x, z = input_of(dense, path), input_of(expected, path)
        error, capped = (x - z) @ w.T, [z]
        for norm in (path.replace(adder, norm) for adder, norm in residuals.items() if path.endswith(adder)):
            capped.append(input_of(dense, norm) - input_of(expected, norm))
            error += capped[-1]
        norms = torch.stack([rows.norm(dim=1) for rows in capped])
        shares = (1.2 * norms.median(1, keepdim=True).values / norms).nan_to_num(1).amin(0).clamp(max=1) ** 2
        h = z.T * shares @ z
        pull = 2 * len(h) / len(z) * (h.diagonal() + 0.1 * h.diagonal().median())
        pruned = keep_alternate(w + error.T * shares @ z @ (h + pull.diag()).inverse()).weight
        errors[name] = relative_error(z, w, pruned)
        w.copy_(pruned)
    assert prune(model) == pytest.approx(errors, rel=1e-3)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-3, rtol=0)


def test_settled_outputs_save_products_and_change_no_bit(monkeypatch):
    def run(spare):
        model, calls = make_model("llama"), []
        model.model.layers[0].self_attn.q_proj.forward = partial(
            lambda forward, x: calls.append(1) or forward(x), model.model.layers[0].self_attn.q_proj.forward
        )
        monkeypatch.setattr(blockwise, "spare_memory", lambda *_: spare)
        prune(model)
        return model.state_dict(), len(calls)

    (lean, many), (roomy, few) = run(0), run(2**30)
    torch.testing.assert_close(lean, roomy, atol=0, rtol=0)
    assert few <= many - 2 * 2 * 3  # two streams of two batches skip it in three runs


def test_wanda_keeps_every_digit_of_float64():
    model = make_model("llama", num_hidden_layers=1).double()
    weight = model.model.layers[0].mlp.up_proj.weight.detach().mul_(1 + 1e-12)
    before = weight.clone()
    prune(model, method="wanda")
    assert weight.equal(before * (weight != 0))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_perplexity_equals_the_models_own_loss(family):
    model = make_model(family, **FAMILIES[family]).eval()
    logits = model(WINDOWS).logits[:, :-1]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), WINDOWS[:, 1:].flatten())
    assert metrics.perplexity(Runner(model, CPU), WINDOWS) == pytest.approx(float(loss.exp()), rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "alps"])
def test_the_gpu_prunes_as_well_and_leaves_the_model_where_it_is(method):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    model = make_model("llama").bfloat16()
    on_cpu = prune(copy.deepcopy(model), method=method)
    assert prune(model, method=method, device="cuda") == pytest.approx(on_cpu, rel=0.2)
    assert model.device == CPU


def test_layers_with_one_input_share_one_gram(monkeypatch):
    shapes = []
    monkeypatch.setattr(Pruner, "prune", lambda _, w, *others: shapes.append(w.shape) or keep_alternate(w))
    prune(make_model("llama", num_hidden_layers=1))
    assert shapes == [(32 + 16 + 16, 32), (32, 32), (48 + 48, 32), (32, 48)]


@pytest.mark.parametrize("method", ["wanda", "alps"])
def test_only_the_selection_changes_and_the_dtype_stays(method):
    model = make_model("llama").bfloat16()
    before = copy.deepcopy(model.state_dict())
    errors = prune(model, method=method, include="mlp", exclude=["layers.0"])
    assert set(errors) == {f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    for name, weight in model.state_dict().items():
        assert weight.dtype == torch.bfloat16
        assert (
            kept_per_group(weight.float(), 8) == ({4}, {4}) if name in errors else weight.equal(before[name])
        )


def test_ordinary_masks_run_along_a_conv1d_layers_inputs():
    model = make_model("gpt2")
    prune(model, transposable=False)
    along_outputs, along_inputs = kept_per_group(model.transformer.h[0].attn.c_proj.weight.detach(), 8)
    assert along_inputs == {4} != along_outputs


def test_uneven_layers_are_left_dense_with_a_warning():
    with pytest.warns(UserWarning, match=r"left dense.*layers\.0\.mlp\.up_proj"):
        errors = prune(make_model("llama", intermediate_size=36))
    assert {name.split(".")[3] for name in errors} == {"self_attn"}


def test_a_layer_that_never_runs_is_pruned_with_a_warning():
    model = make_model("llama", num_hidden_layers=1)
    model.model.layers[0].spare = spare = torch.nn.Linear(8, 8)
    with pytest.warns(UserWarning, match=r"by magnitude: model\.layers\.0\.spare.weight \(too few tokens"):
        prune(model)
    assert kept_per_group(spare.weight.detach(), 8) == ({4}, {4})


def test_a_model_that_works_between_its_blocks_is_refused():
    model = make_model("llama")
    model.model.layers[0].register_forward_hook(lambda _, __, output: 2 * output)
    with pytest.raises(ValueError, match="between its blocks"):
        prune(model)
    assert not any("forward" in vars(block) for block in model.model.layers)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"windows": 100}, "has 2,600 tokens, but 100 windows of 32 need 3,200"),
        ({"windows": 1_000_000}, "takes at most 16,777,216"),
        ({"distill": -1}, "from 0 to 1,000,000 steps"),
        ({"windows": 0}, "at least 1"),
        ({"window_length": 33}, "context of 32"),
        ({"include": ["lm_head"]}, "no layer is selected"),
        ({"exclude": ["mpl"]}, "'mpl' matches no tensor"),
        ({"device": "abacus"}, "device must be"),
        ({"device": "cuda:99"}, "PyTorch sees"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        prune(make_model("llama"), **options)


def test_a_model_that_reads_no_text_is_sent_to_prune_module():
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16
    )
    for model in transformers.ViTModel(config), torch.nn.Linear(8, 8):
        with pytest.raises(ValueError, match=r"nmsparse\.torch\.prune_module"):
            prune(model)


def test_the_result_says_what_was_left_dense_and_why():
    errors = prune(make_model("llama", num_hidden_layers=1), method="wanda", exclude="q_proj")
    assert errors.left_dense == {
        "model.embed_tokens.weight": "an embedding",
        "model.layers.0.self_attn.q_proj.weight": "excluded",
        "lm_head.weight": "an output head",
    }


def test_ordinary_masks_need_no_even_number_of_outputs():
    model = make_model("llama", intermediate_size=36)
    with pytest.warns(UserWarning, match=r"left dense: [^,]*0.mlp.down_proj.weight \(36 inputs[^,]*,[^,]*$"):
        errors = prune(model, transposable=False)
    assert "model.layers.0.mlp.up_proj.weight" in errors
    assert set((model.model.layers[0].mlp.up_proj.weight != 0).reshape(-1, 8).sum(1).tolist()) == {4}


def test_an_adapter_is_not_pruned():
    config = peft.LoraConfig(r=8, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(make_model("llama", num_hidden_layers=1), config)
    assert len(prune(model, method="wanda")) == 7
    assert all(weight.all() for name, weight in model.named_parameters() if "lora" in name)


def looped_model():
    return make_model("hrm_text", num_layers_per_stack=1, H_cycles=1, L_cycles=2).eval()


def model_with_a_side_channel():
    """Each block also gets the output of the block before it, through the model's own forward."""
    model, earlier = make_model("llama"), []
    first, second = model.model.layers
    first.mlp.register_forward_hook(lambda _, __, output: earlier.append(output))
    second.mlp.register_forward_hook(lambda _, __, output: output + len(earlier) * earlier[-1])
    return model


@pytest.mark.parametrize(
    ("make", "habit"),
    [(looped_model, "runs its blocks more than once"), (model_with_a_side_channel, "more than the outputs")],
)
def test_a_replay_that_differs_from_the_models_own_forward_is_refused(make, habit):
    model = make()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=habit):
        prune(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make", [looped_model, lambda: make_model("mixtral", output_router_logits=True).eval()]
)
@torch.no_grad()
def test_perplexity_needs_no_replay(make):
    model, windows = make(), WINDOWS[:4]
    logits = model(windows, use_cache=False).logits[:, :-1]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
    assert metrics.perplexity(Runner(model, CPU), windows) == pytest.approx(float(loss.exp()), rel=1e-4)


def test_a_tokenizer_larger_than_the_embedding_is_named():
    with pytest.raises(ValueError, match="gave token 63, but the model knows only 48 tokens"):
        prune(make_model("llama", vocab_size=48))


def test_too_little_memory_is_one_line_before_or_during_the_work(monkeypatch):
    model = make_model("llama")
    with monkeypatch.context() as patch:
        patch.setattr(memory, "free_memory", lambda _: 80 * 32 * 32 * 4 - 1)
        with pytest.raises(MemoryError, match=r"^calibration needs at least .* is free; use fewer"):
            prune(model)
    model.model.layers[1].register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(MemoryError, match=r"^calibration needs at least .* ran out; use fewer[^\n]*$"):
        prune(model)


def test_a_cap_on_the_address_space_counts_as_the_limit():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, limits[1]))
    try:
        free = memory.free_memory(CPU)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert 2**27 < free <= 2**28 + 2**24


def test_a_divergence_that_is_not_a_number_is_not_taken_for_zero():
    dense, broken = make_model("llama"), make_model("llama")
    broken.model.norm.weight.detach()[0] = torch.nan
    assert metrics.divergence(Runner(dense, CPU), Runner(dense, CPU), WINDOWS[:1]) == {"kl": 0}
    assert math.isnan(metrics.divergence(Runner(dense, CPU), Runner(broken, CPU), WINDOWS[:1])["kl"])
