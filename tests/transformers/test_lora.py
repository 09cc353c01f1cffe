from functools import partial
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import nmsparse as nm
import nmsparse.torch as nmt
from nmsparse.transformers import with_lora_support
from tests.tiny_models import make_model, make_text, make_tokenizer
from tests.torch.test_ks_linear import output_and_gradients, seed  # noqa: F401
from tests.torch.test_wrapped_linear import matrix_of, to_wrapped

TOKENS = torch.arange(24).view(2, 12)
TARGETS = {"llama": ["q_proj", "down_proj"], "gpt2": ["c_fc", "c_proj"]}
CONVERTS = {
    "packed": nmt.PackedLinear.from_dense,
    "wrapped": to_wrapped,
    "masked": partial(nmt.TransposableSparseLinear.from_dense, refresh_every=100),
    "restored": nmt.TransposableSparseLinear.from_dense,
    "monarch": nmt.MonarchLinear.from_dense,
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def without_the_import():
    tuner = peft.tuners.tuners_utils.BaseTuner
    return mock.patch.object(tuner, "inject_adapter", tuner.inject_adapter.__wrapped__)


def make_base(model_type, kind):
    model = make_model(model_type).eval()
    report = nmt.swap_linear_layers(model, CONVERTS[kind], include=TARGETS[model_type])
    if kind == "restored":
        report.restore()
    return model, report


def tuned(model, model_type):
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=TARGETS[model_type]))
    before = model(TOKENS).logits
    assert all("lora_" in name for name, p in model.named_parameters() if p.requires_grad)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.Adam(model.parameters(), lr=0.05).step()
    with model.disable_adapter():
        assert torch.equal(model(TOKENS).logits, before)
    assert (model(TOKENS).logits - before).abs().max() > 0.1
    return model


def sparse_part(layer):
    return matrix_of(layer).core.to_dense() if isinstance(layer, nmt.WrappedLinear) else layer.weight.clone()


def reloaded(base, folder):
    config = with_lora_support(peft.LoraConfig.from_pretrained(folder))
    return peft.PeftModel.from_pretrained(base, folder, config=config)


@pytest.mark.parametrize("kind", ["packed", "wrapped", "masked", "restored"])
@pytest.mark.parametrize("model_type", TARGETS)
def test_an_adapter_trains_reloads_and_merges_with_the_logits_and_the_pattern(model_type, kind, tmp_path):
    base, report = make_base(model_type, kind)
    weights = {name: sparse_part(base.get_submodule(name)) for name in report.swapped}
    model = tuned(base, model_type)
    logits = model(TOKENS).logits
    model.save_pretrained(tmp_path)
    assert torch.equal(reloaded(make_base(model_type, kind)[0], tmp_path)(TOKENS).logits, logits)

    model.merge_adapter()
    assert_close(model(TOKENS).logits, logits, atol=1e-4, rtol=0)
    model.unmerge_adapter()
    merged = model.merge_and_unload(safe_merge=True)
    assert_close(merged(TOKENS).logits, logits, atol=1e-4, rtol=0)
    for name, before in weights.items():
        assert torch.equal(sparse_part(merged.get_submodule(name)) != before, before != 0)


@pytest.mark.parametrize("kind", ["packed", "wrapped", "restored"])
def test_peft_alone_refuses_a_masked_adapter_unless_the_model_has_one(kind, tmp_path):
    model = tuned(make_base("llama", kind)[0], "llama")
    logits = model(TOKENS).logits
    model.add_weighted_adapter(["default"], [1.0], "copy", "cat")
    model.save_pretrained(tmp_path)
    for folder in tmp_path, tmp_path / "copy":
        with (
            without_the_import(),
            pytest.raises(ValueError, match=r"nmsparse\.transformers\.with_lora_support"),
        ):
            peft.PeftModel.from_pretrained(make_base("llama", "restored")[0], folder)
    with without_the_import(), pytest.raises(ValueError, match=r"nmsparse\.transformers\.with_lora_support"):
        make_base("llama", "restored")[0].load_adapter(str(tmp_path))

    model.load_adapter(tmp_path / "copy", "further")
    model.set_adapter("further")
    assert_close(model(TOKENS).logits, logits, atol=1e-4, rtol=0)
    with without_the_import(), pytest.raises(ValueError, match="either masked ones"):
        model.add_adapter("plain", peft.LoraConfig(target_modules=TARGETS["llama"]))


@pytest.mark.parametrize("kind", ["packed", "restored"])
def test_an_adapter_that_was_trained_without_a_mask_gets_none(kind, tmp_path):
    config = peft.LoraConfig(target_modules=TARGETS["llama"], init_lora_weights=False)
    with without_the_import():
        plain = peft.get_peft_model(make_base("llama", "restored")[0], config)
    plain.save_pretrained(tmp_path)
    model = reloaded(make_base("llama", kind)[0], tmp_path)
    assert_close(model(TOKENS).logits, plain(TOKENS).logits, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="not N:M sparse"):
        model.merge_and_unload()


def test_a_base_that_was_saved_from_under_an_adapter_does_not_load(tmp_path):
    tuned(make_base("llama", "packed")[0], "llama").get_base_model().save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="nothing describes them"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def saved_and_loaded(model, folder):
    model.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def by_load_adapter(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder.with_name("base"))
    model.load_adapter(str(folder))
    return model


AUTO_LOADERS = (
    peft.AutoPeftModelForCausalLM.from_pretrained,
    transformers.AutoModelForCausalLM.from_pretrained,
)


@pytest.mark.parametrize("kind", CONVERTS)
def test_all_linear_adapts_every_layer_of_a_folder_and_every_loader_finds_it(kind, tmp_path):
    base = saved_and_loaded(make_base("llama", kind)[0], tmp_path / "base")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config)
    assert sum(isinstance(each, peft.tuners.lora.LoraLayer) for each in model.modules()) == 14
    model.save_pretrained(tmp_path / "adapter")
    for load in *AUTO_LOADERS, by_load_adapter:
        assert_close(load(tmp_path / "adapter")(TOKENS).logits, model(TOKENS).logits)


def put_in_by_hand(model):
    model.model.layers[0].mlp.up_proj = nmt.MonarchLinear(32, 48)


CHANGES = {
    "swapped": lambda model: nmt.swap_linear_layers(model, nmt.MonarchLinear.from_dense),
    "restored": lambda model: nmt.swap_linear_layers(
        model.model.layers, CONVERTS["packed"], include="mlp"
    ).restore(),
    "pruned": lambda model: nm.prune_model(
        model,
        make_tokenizer(),
        make_text(),
        2,
        4,
        method="magnitude",
        windows=1,
        include=["mlp"],
        device="cpu",
    ),
    "by hand": put_in_by_hand,
}
CONFIGS = {
    "lora": partial(peft.LoraConfig, target_modules=["q_proj"]),
    "ia3": peft.IA3Config,
    "prompt": partial(peft.PromptTuningConfig, num_virtual_tokens=2),
}


@pytest.mark.filterwarnings("ignore:Could not find a config file")
@pytest.mark.parametrize(
    ("change", "method"), [*((each, "lora") for each in CHANGES), ("swapped", "ia3"), ("swapped", "prompt")]
)
def test_an_adapter_of_a_model_that_was_changed_in_memory_never_meets_its_source(change, method, tmp_path):
    base = saved_and_loaded(make_model("llama"), tmp_path / "dense")
    CHANGES[change](base)
    model = peft.get_peft_model(base, CONFIGS[method](task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path / "adapter")
    for load in AUTO_LOADERS:
        with pytest.raises((OSError, ValueError), match="changed in memory"):
            load(tmp_path / "adapter")
    assert "changed in memory" not in (tmp_path / "adapter/README.md").read_text().split("---")[1]


CHANGES_TO_A_PART = {
    "swapped": lambda mlp: nmt.swap_linear_layers(mlp, nmt.PackedLinear.from_dense),
    "pruned": lambda mlp: nmt.prune_module(mlp, [torch.randn(256, 32)], 2, 4, method="magnitude"),
    "by hand": lambda mlp: setattr(mlp, "up_proj", nmt.MonarchLinear.from_dense(mlp.up_proj)),
}


@pytest.mark.filterwarnings("ignore:Could not find a config file")
@pytest.mark.parametrize("change", CHANGES_TO_A_PART)
@pytest.mark.parametrize("by_peft", [True, False])
def test_nor_does_one_whose_model_was_changed_after_it_was_added(change, by_peft, tmp_path):
    base = saved_and_loaded(make_model("llama"), tmp_path / "dense")
    config = CONFIGS["lora"](task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config) if by_peft else base.add_adapter(config) or base
    CHANGES_TO_A_PART[change](base.model.layers[0].mlp)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises((OSError, ValueError), match="changed in memory"):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")

    model.peft_config["default"].base_model_name_or_path = "ours/pruned"
    model.save_pretrained(tmp_path / "adapter")
    assert peft.LoraConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path == "ours/pruned"


@pytest.mark.parametrize(
    ("kind", "other", "found"),
    [
        ("packed", None, "dense"),
        ("wrapped", None, "dense"),
        ("wrapped", "restored", "plain N:M"),
        ("packed", "wrapped", "wrapped"),
    ],
)
def test_a_masked_adapter_refuses_another_kind_of_model(kind, other, found, tmp_path):
    tuned(make_base("llama", kind)[0], "llama").save_pretrained(tmp_path)
    for load in (
        peft.PeftModel.from_pretrained,
        reloaded,
        lambda model, folder: model.load_adapter(str(folder)),
    ):
        with pytest.raises(ValueError, match=f"those of this model are {found}"):
            load(make_base("llama", other)[0] if other else make_model("llama"), tmp_path)


def test_a_variant_that_was_trained_without_nmsparse_loads_and_merges_as_before(tmp_path):
    config = peft.LoraConfig(target_modules=TARGETS["llama"], init_lora_weights=False, use_dora=True)
    with without_the_import():
        plain = peft.get_peft_model(make_base("llama", "restored")[0], config)
    plain.save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(make_base("llama", "restored")[0], tmp_path).merge_and_unload()
    assert_close(merged(TOKENS).logits, plain(TOKENS).logits, atol=1e-4, rtol=0)


def test_another_method_trains_and_unloads_but_cannot_merge():
    base, config = (
        nn.Sequential(nmt.PackedLinear(16, 16)),
        peft.IA3Config(target_modules=["0"], feedforward_modules=[]),
    )
    model, layer = peft.get_peft_model(base, config), base[0].base_layer
    model(torch.ones(16)).sum().backward()
    assert base[0].ia3_l["default"].grad.any()
    with pytest.raises(RuntimeError, match="would be lost"):
        model.merge_adapter()
    assert model.unload()[0] is layer


def test_a_packed_adapter_has_the_gradients_of_a_masked_one():
    masked, x = nmt.TransposableSparseLinear(16, 8), torch.randn(3, 16)
    results = []
    for layer in nmt.PackedLinear.from_masked(masked), masked:
        torch.manual_seed(1)
        config = with_lora_support(peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
        model = peft.get_peft_model(nn.Sequential(layer), config)
        results.append(output_and_gradients(model, model, x))
    assert_close(*results)


def test_a_float32_adapter_trains_and_merges_on_a_bfloat16_wrapped_layer():
    base, x = nn.Sequential(to_wrapped(nn.Linear(16, 8)).bfloat16()), torch.randn(3, 16).bfloat16()
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    y, _, *gradients = output_and_gradients(model, model, x)
    assert [(each.dtype, each.any()) for each in gradients] == [(torch.float32, True)] * 2
    assert_close(model.merge_and_unload()(x), y, atol=0.03, rtol=0.03)


def test_a_monarch_layer_refuses_to_merge_and_its_advice_works(tmp_path):
    base, report = make_base("gpt2", "monarch")
    model = tuned(base, "gpt2")
    logits = model(TOKENS).logits
    with pytest.raises(ValueError, match="not Kronecker-sparse"):
        model.merge_and_unload()
    with pytest.raises(ValueError, match="merge or unload adapters first"):
        report.restore()
    model.save_pretrained(tmp_path)
    model.unload()
    report.restore()
    merged = peft.PeftModel.from_pretrained(base, tmp_path).merge_and_unload()
    assert_close(merged(TOKENS).logits, logits, atol=1e-4, rtol=0)


def test_dense_layers_get_pefts_own_adapter():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16))
    nn.init.zeros_(model[1].weight)
    model[2].weight.data *= nm.nm_mask(model[2].weight, 15, 16)
    peft.get_peft_model(model, with_lora_support(peft.LoraConfig(target_modules=["0", "1", "2"])))
    assert [type(layer) is peft.tuners.lora.Linear for layer in model] == [True, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "only plain LoRA"),
        ({"init_lora_weights": "pissa"}, "would rewrite the layer's weight"),
        ({"lora_bias": True}, "lora_bias is not supported"),
    ],
)
def test_what_is_not_supported_raises_at_the_start(options, message):
    config = peft.LoraConfig(**{"target_modules": ["0"]} | options)
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(nn.Sequential(nmt.PackedLinear(16, 16)), with_lora_support(config))
