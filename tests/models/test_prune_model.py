import copy
import resource

import peft
import psutil
import pytest
import torch
import transformers

import nmsparse as nm
from nmsparse._models import causal_lm, in_place, memory
from nmsparse._models.runner import Runner, find_blocks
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


def prune_plainly(model, method):
    """The definition: for each block in turn, run the whole model and prune on what each layer saw."""
    errors, inputs = {}, {}
    for prefix in find_blocks(model):
        layers = {
            name: layer for name, layer in causal_lm.linear_layers(model).items() if name.startswith(prefix)
        }
        for layer in layers.values():
            layer.register_forward_pre_hook(
                lambda layer, args: inputs.update({layer: args[0].flatten(0, -2)})
            )
        model(WINDOWS)
        for name, layer in layers.items():
            x, w = inputs[layer], layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
            pruned = nm.prune_layer(w, 4, 8, method=method, gram=x.T @ x)
            errors[name] = float((x @ (w - pruned).T).square().sum() / (x @ w.T).square().sum())
            w.copy_(pruned)
    return errors


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_equals_pruning_with_whole_forward_passes(family, monkeypatch):
    monkeypatch.setattr(causal_lm, "_STRIP_ROWS", 20)
    model = make_model(family, **FAMILIES[family])
    expected = copy.deepcopy(model).eval()
    # Wanda's weights are exact, and the errors depend on every entry of the Gram matrices.
    assert prune(model, method="wanda") == pytest.approx(prune_plainly(expected, "wanda"), rel=1e-4)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert model.training


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_perplexity_equals_the_models_own_loss(family):
    model = make_model(family, **FAMILIES[family]).eval()
    logits = model(WINDOWS).logits[:, :-1]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), WINDOWS[:, 1:].flatten())
    assert causal_lm.perplexity(Runner(model, CPU), WINDOWS) == pytest.approx(float(loss.exp()), rel=1e-4)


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
    monkeypatch.setattr(in_place, "prune_with_mask", lambda w, **_: shapes.append(w.shape) or (w, w != 0))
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
    with pytest.warns(UserWarning, match=r"never reached model\.layers\.0\.spare"):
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


def test_an_encoder_decoder_is_refused():
    with pytest.raises(ValueError, match="not a Hugging Face causal language model"):
        prune(make_model("t5", transformers.AutoModelForSeq2SeqLM, d_ff=32))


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
    [(looped_model, "runs its blocks more than once"), (model_with_a_side_channel, "more than the hidden")],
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
    assert causal_lm.perplexity(Runner(model, CPU), windows) == pytest.approx(float(loss.exp()), rel=1e-4)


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
