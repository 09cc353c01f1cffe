"""`save_pretrained` and `from_pretrained` with packed tensors and our other layers."""

import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import warnings
from functools import partial
from unittest import mock

import accelerate
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.quantizers import auto

import nmsparse as nm
import nmsparse.torch as nmt
import nmsparse.transformers
from nmsparse._core.scheme import Scheme
from nmsparse._hf import saving
from nmsparse.checkpoint import check_checkpoint, pack_checkpoint, unpack_checkpoint
from nmsparse.packed import encodings
from nmsparse.torch import _pretrained
from nmsparse.torch.layer import StructuredLinear
from tests.tiny_models import make_model
from tests.torch.test_wrapped_linear import make_wrapped, to_wrapped

TOKENS = torch.arange(24).view(2, 12)
DOWN = "model.layers.0.mlp.down_proj.weight"
to_packed = partial(nmt.PackedLinear.from_dense, n=2, m=4)

pytestmark = pytest.mark.filterwarnings("error:these tensors cannot run packed")


def load(folder, auto_class=AutoModelForCausalLM, **options):
    model, info = auto_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values())
    return model


def kinds(model):
    return {name: type(each) for name, each in model.named_modules() if isinstance(each, StructuredLinear)}


def read(folder):
    tensors = {
        k: v for path in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(path).items()
    }
    return json.loads((folder / "config.json").read_text()), {k: v.clone() for k, v in tensors.items()}


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink(missing_ok=True)  # A loaded model may still map it.
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_twins(folder, model, chosen, transposed=False, rename=str):
    """Prune the `chosen` stored tensors, and write them both densely and packed, as the command does."""
    model.save_pretrained(folder / "source")
    config, tensors = read(folder / "source")
    dense = {rename(name): tensor for name, tensor in tensors.items()}
    packed, entries = dict(dense), {}
    for name, w in dense.items():
        if w.ndim == 2 and chosen(name):
            w *= nm.transposable_mask(w, 2, 4)
            p = nm.pack(w.T if transposed else w, 2, 4)
            packed |= {name: p.values, f"{name}_bitmap": p.bitmap}
            entries[name] = encodings.Encoding(p.shape, Scheme(2, 4), transposed)
    assert entries
    described = encodings.guarded(config, True) | {"quantization_config": encodings.describe(entries)}
    return write(folder / "dense", config, dense), write(folder / "packed", described, packed)


def assert_same_logits(first, second, **inputs):
    logits = (model.eval()(TOKENS, **inputs).logits for model in (first, second))
    assert_close(*logits, atol=1e-4, rtol=1e-4)


def in_blocks(name):
    return ".layers." in name


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_twins(tmp_path_factory.mktemp("llama"), make_model("llama"), in_blocks)


def test_a_packed_folder_loads_without_a_dense_weight_and_generates(llama, monkeypatch):
    monkeypatch.delattr(nm.NMMatrix, "to_dense")
    monkeypatch.setattr(nmt.PackedLinear, "_matrix", None)
    dense, packed = map(load, llama)
    assert list(kinds(packed).values()) == [nmt.PackedLinear] * 14
    assert_same_logits(dense, packed)
    assert torch.equal(*(model.generate(TOKENS[:1, 1:], max_new_tokens=5) for model in (dense, packed)))


@pytest.mark.parametrize("size", ["50GB", "4KB"])
def test_it_is_written_back_as_it_was(llama, tmp_path, size):
    model = load(llama[1])
    model.save_pretrained(tmp_path, max_shard_size=size)
    (config, tensors), (first_config, first_tensors) = read(tmp_path), read(llama[1])
    assert (tmp_path / "model.safetensors.index.json").exists() == (size == "4KB")
    assert config == first_config
    assert_close(tensors, first_tensors, atol=0, rtol=0)
    assert_same_logits(model, load(tmp_path))


def test_a_dtype_and_a_class_without_the_head(llama):
    model = transformers.AutoModel.from_pretrained(llama[1], dtype=torch.bfloat16)
    layer = model.layers[0].mlp.down_proj
    assert (layer.values.dtype, layer.bitmap.dtype) == (torch.bfloat16, torch.uint8)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    assert torch.equal(layer.weight, read(llama[0])[1][DOWN].bfloat16())


def test_a_dense_tensor_of_another_shape_is_refused(llama):
    with pytest.raises((RuntimeError, ValueError), match=r"ignore_mismatched_sizes|needs \(80, 32\)"):
        load(llama[1], vocab_size=80)


def test_conv1d_under_names_without_the_prefix(tmp_path):
    strip = lambda name: name.removeprefix("transformer.")  # noqa: E731
    twins = write_twins(tmp_path, make_model("gpt2"), lambda name: ".c_" in name, True, strip)
    dense, packed = map(load, twins)
    assert len(kinds(packed)) == 8
    assert_same_logits(dense, packed)
    packed.save_pretrained(tmp_path / "again")
    assert read(tmp_path / "again")[0]["quantization_config"]["packed"] == {
        f"transformer.{name}": entry
        for name, entry in read(twins[1])[0]["quantization_config"]["packed"].items()
    }


def test_renamed_tensors_run_packed_and_get_their_names_back(tmp_path):
    rename = lambda name: name.replace("model.layers.", "body.blocks.")  # noqa: E731
    twins = write_twins(tmp_path, make_model("llama"), lambda name: ".blocks." in name, rename=rename)
    dense, packed = (load(folder, key_mapping={"body.blocks.": "model.layers."}) for folder in twins)
    assert len(kinds(packed)) == 14
    assert_same_logits(dense, packed)
    packed.save_pretrained(tmp_path / "again")
    assert read(tmp_path / "again")[0] == read(twins[1])[0]
    assert read(tmp_path / "again")[1].keys() == read(twins[1])[1].keys()


def test_a_parent_that_reads_the_weights_dtype_builds_no_matrix(tmp_path, monkeypatch):
    auto_class = transformers.AutoModelForSeq2SeqLM
    model = make_model("t5", auto_class, d_ff=48, d_kv=16, num_decoder_layers=1)
    dense, packed = (
        load(each, auto_class) for each in write_twins(tmp_path, model, lambda name: "Dense" in name)
    )
    monkeypatch.setattr(nmt.PackedLinear, "_matrix", None)
    assert_same_logits(dense, packed, decoder_input_ids=TOKENS)


@pytest.mark.parametrize(
    ("model_type", "settings", "word", "reason"),
    [
        ("llama", {"tie_word_embeddings": True}, "embed_tokens", "not a linear layer"),
        ("gpt2", {}, "c_proj", "along the layer's outputs"),
        ("mixtral", {"num_local_experts": 4}, ".experts.", "splits, merges"),
    ],
)
def test_what_cannot_run_packed_is_expanded_with_one_warning(tmp_path, model_type, settings, word, reason):
    twins = write_twins(
        tmp_path, make_model(model_type, **settings), lambda name: word in name or "q_proj" in name
    )
    with pytest.warns(UserWarning, match=f"{word}.*{reason}") as caught:
        dense, packed = map(load, twins)
    assert len(caught) == 1
    assert all(name.endswith("q_proj") for name in kinds(packed))
    assert_same_logits(dense, packed)
    packed.save_pretrained(tmp_path / "again")
    assert read(tmp_path / "again")[1].keys() >= read(twins[0])[1].keys()
    assert_same_logits(dense, load(tmp_path / "again"))
    with pytest.warns(UserWarning, match=reason):
        assert {weight.dtype for weight in load(twins[1], dtype=torch.half).parameters()} == {torch.half}


def test_a_tensor_that_transformers_splits_is_expanded_first(tmp_path):
    auto_class = transformers.AutoModelForMaskedLM
    twins = write_twins(tmp_path, make_model("nomic_bert", auto_class), in_blocks)
    with pytest.warns(UserWarning, match="Wqkv.*splits"):
        dense, packed = (load(folder, auto_class) for folder in twins)
    assert {name.rpartition(".")[2] for name in kinds(packed)} == {
        "o_proj",
        "up_proj",
        "gate_proj",
        "down_proj",
    }
    assert_same_logits(dense, packed)


def make_mixed(model_type):
    """A model with every kind of layer, in mid warm start."""
    model = make_model(model_type)
    converts = iter(
        [
            partial(nmt.MonarchLinear.from_dense, blocks=4),
            partial(nmt.KSLinear.from_dense, patterns=[(1, 4, 4, 8), (4, 8, 8, 1)]),
            partial(nmt.MonarchLinear.from_dense, blocks=4, sparsity=(2, 4), refresh_every=3),
            partial(nmt.TransposableSparseLinear.from_dense, refresh_every=2),
            partial(nmt.PackedLinear.from_dense, n=4, m=4),
            partial(to_packed, transposable=False),
            to_wrapped,
            partial(to_wrapped, n=4),
        ]
    )
    report = nmt.swap_linear_layers(model, lambda dense: next(converts, to_packed)(dense))
    nmt.warm_start(model, 4)
    take_step(model)
    return model, report


def take_step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    nmt.advance(model, optimizer)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    make_mixed("gpt2")[0].save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("model_type", "size"), [("gpt2", "50GB"), ("falcon", "4KB")])
def test_any_mix_of_layers_comes_back_and_trains_on(tmp_path, model_type, size):
    model, report = make_mixed(model_type)
    model.save_pretrained(tmp_path / "first", max_shard_size=size)
    loaded = load(tmp_path / "first")
    assert kinds(loaded) == kinds(model)
    assert repr(loaded) == repr(model)
    assert_close(dict(loaded.state_dict()), dict(model.state_dict()), atol=0, rtol=0)
    assert_same_logits(model, loaded)

    take_step(loaded.double().float())
    loaded.save_pretrained(tmp_path / "second", state_dict=loaded.state_dict())
    assert_same_logits(loaded, load(tmp_path / "second"))

    report.restore()
    model.save_pretrained(tmp_path / "first")
    assert "quantization_config" not in read(tmp_path / "first")[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_state_dict_that_was_cast_whole_is_saved(tmp_path, dtype):
    model = make_mixed("gpt2")[0].to(dtype).float()
    model.save_pretrained(tmp_path, state_dict={k: v.to(dtype) for k, v in model.state_dict().items()})
    assert_close(dict(load(tmp_path).state_dict()), dict(model.state_dict()), atol=0, rtol=0)


def test_a_state_dict_in_the_stored_form_is_saved(mixed, tmp_path):
    model = load(mixed)
    model.save_pretrained(tmp_path, state_dict=read(mixed)[1])
    assert_same_logits(model, load(tmp_path))


def test_a_state_dict_that_does_not_fit_the_layers_is_not_saved(llama, tmp_path):
    dense, packed = map(load, llama)
    other, own = load(llama[0]), packed.state_dict()
    nmt.swap_linear_layers(other, partial(nmt.PackedLinear.from_dense, n=8, m=16))
    bitmap = DOWN.replace("weight", "bitmap")
    for state, message in (
        (dense.state_dict(), "is a matrix of shape"),
        (other.state_dict(), "is a packed 8:16 layer, but the model has a packed 2:4 layer"),
        (own | {bitmap: own[bitmap] + 0.5}, "has values that torch.uint8 cannot hold"),
    ):
        with pytest.raises(ValueError, match=message):
            packed.save_pretrained(tmp_path, state_dict=state)
    assert not list(tmp_path.iterdir())


def test_a_layer_put_in_by_hand_keeps_its_bias(tmp_path):
    model = make_model("llama")
    model.model.layers[0].mlp.up_proj = nmt.MonarchLinear(32, 48)
    model.model.layers[0].mlp.down_proj = nmt.PackedLinear(48, 32)
    model.model.layers[0].mlp.gate_proj = make_wrapped(32, 48, block=32)
    model.save_pretrained(tmp_path)
    assert_same_logits(model, load(tmp_path))


def test_a_layer_that_is_stored_fused_is_saved_under_its_own_name(tmp_path):
    auto_class = transformers.AutoModelForMaskedLM
    model = make_model("nomic_bert", auto_class)
    nmt.swap_linear_layers(model, to_packed, include=["q_proj"])
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, auto_class)
    assert kinds(loaded) == kinds(model)
    assert_same_logits(model, loaded)


def test_without_the_import_loading_raises_even_for_a_new_head(llama, mixed, tmp_path, monkeypatch):
    packed, unpacked = tmp_path / "packed", tmp_path / "unpacked"
    pack_checkpoint(llama[0], packed, 2, 4)
    unpack_checkpoint(packed, unpacked)
    load_new = partial(
        transformers.AutoModelForSequenceClassification.from_pretrained,
        num_labels=3,
        ignore_mismatched_sizes=True,
    )
    assert len(kinds(load_new(packed))) == 14
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "nmsparse")
    plain = transformers.modeling_utils._get_resolved_checkpoint_files.__wrapped__
    monkeypatch.setattr(transformers.modeling_utils, "_get_resolved_checkpoint_files", plain)
    for folder in packed, mixed:
        with pytest.raises(ValueError, match=r"import nmsparse\.transformers"):
            load_new(folder)
    load(unpacked)


@pytest.mark.parametrize("made", ["by a swap", "before transformers was imported", "by unpickling"])
def test_saving_needs_no_import(made, tmp_path, monkeypatch):
    model = make_model("llama")
    pickled = pickle.dumps(nmt.MonarchLinear(32, 48))
    # As in a process that has yet to import nmsparse.transformers.
    base = transformers.PreTrainedModel
    monkeypatch.setattr(base, "save_pretrained", base.save_pretrained.__wrapped__)
    monkeypatch.delitem(sys.modules, "nmsparse.transformers")
    monkeypatch.delattr(nm, "transformers")
    _pretrained._import_support.cache_clear()
    if made == "by a swap":
        with warnings.catch_warnings(action="error", category=UserWarning):
            nmt.swap_linear_layers(model, to_packed)
    elif made == "by unpickling":
        model.model.layers[0].mlp.up_proj = pickle.loads(pickled)
    else:
        with mock.patch.dict(sys.modules, {"transformers.modeling_utils": None}):
            layer = nmt.MonarchLinear(32, 48)
        assert "nmsparse.transformers" not in sys.modules
        model.model.layers[0].mlp.up_proj = layer
    model.save_pretrained(tmp_path)
    assert_same_logits(model, load(tmp_path))


def test_layers_within_pytorchs_checkpoint_wrapper_are_saved(tmp_path):
    model = make_model("llama")
    nmt.swap_linear_layers(model, to_packed)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.save_pretrained(tmp_path)
    assert_same_logits(model, load(tmp_path))


class Native(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.body = nn.Sequential(
            nmt.MonarchLinear(16, 16),
            nmt.TransposableSparseLinear(16, 16, refresh_every=5),
            nmt.PackedLinear(16, 16),
            make_wrapped(16, 16),
        )
        self.post_init()


def test_a_class_that_makes_our_layers_itself_comes_back(tmp_path):
    model, x = Native(transformers.PreTrainedConfig()), torch.randn(3, 16)
    nmt.advance(model, torch.optim.SGD(model.parameters()))
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, Native)
    assert_close(dict(loaded.state_dict()), dict(model.state_dict()), atol=0, rtol=0)
    assert torch.equal(loaded.body(x), model.body(x))
    model.body[1] = nmt.PackedLinear.from_masked(model.body[1])
    with pytest.raises(ValueError, match="would make a TransposableSparseLinear there"):
        model.save_pretrained(tmp_path)


def test_a_class_that_needs_more_than_a_config_is_saved(tmp_path):
    class Demanding(Native):
        def __init__(self, config, extra):
            super().__init__(config)

    model = Demanding(transformers.PreTrainedConfig(), 1)
    model.save_pretrained(tmp_path)
    assert_close(dict(Demanding.from_pretrained(tmp_path, 1).state_dict()), dict(model.state_dict()))


def test_a_model_that_accelerate_saved_does_not_load_as_a_dense_one(llama, tmp_path, monkeypatch):
    model = load(llama[1])
    accelerate.Accelerator(cpu=True).save_model(model, tmp_path)
    model.config.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="nothing describes them"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    report = transformers.modeling_utils.log_state_dict_report
    monkeypatch.setattr(transformers.modeling_utils, "log_state_dict_report", report.__wrapped__)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):  # as without our import
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("auto_class", [AutoModelForCausalLM, transformers.AutoModel])
@pytest.mark.parametrize(
    "convert", [to_packed, to_wrapped, nmt.TransposableSparseLinear.from_dense, nmt.MonarchLinear.from_dense]
)
def test_layers_that_nothing_describes_are_never_made_up(tmp_path, convert, auto_class):
    model = make_model("llama")
    nmt.swap_linear_layers(model, convert, include=["layers.0.mlp.down_proj"])
    model.save_pretrained(tmp_path / "ours")
    config, signed = model.config.to_diff_dict(), model.state_dict()
    unsigned = {key: value for key, value in signed.items() if key != DOWN}
    for state in signed, unsigned, model.model.state_dict(), read(tmp_path / "ours")[1]:
        folder = write(tmp_path / "other", config, {key: value.clone() for key, value in state.items()})
        with pytest.raises(RuntimeError, match=r"layers\.0\.mlp\.down_proj, but nothing describes them"):
            auto_class.from_pretrained(folder, ignore_mismatched_sizes=True)


@pytest.mark.parametrize("head", [[], ["lm_head"]])
def test_the_vocabulary_is_resized_and_initialising_leaves_our_layers_alone(llama, tmp_path, head):
    model = load(llama[1])
    if head:
        nmt.swap_linear_layers(model, to_packed, include=head)
    before = model(TOKENS).logits
    model.resize_token_embeddings(before.shape[-1] + 3)
    model.init_weights()
    assert_close(model(TOKENS).logits[..., :-3], before)
    model.save_pretrained(tmp_path)
    assert_same_logits(model, load(tmp_path))


def test_a_dense_model_from_a_packed_config_is_saved_as_dense(llama, tmp_path):
    AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(llama[1])).save_pretrained(
        tmp_path
    )
    assert not kinds(load(tmp_path))


def test_the_command_is_told_of_layers_that_it_cannot_read(mixed):
    with pytest.raises(ValueError, match=r"only nmsparse\.transformers loads"):
        check_checkpoint(mixed, 2, 4)


def test_what_would_not_load_is_not_saved(tmp_path):
    class Doubled(nmt.MonarchLinear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = make_model("llama")
    for layer, message in (Doubled(32, 48), "forward of its own"), (nmt.PackedLinear(32, 8), "has shape"):
        model.model.layers[0].mlp.up_proj = layer
        with pytest.raises((TypeError, ValueError), match=message):
            model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_offloading_to_disk_is_refused_only_for_our_layers(llama, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    assert_same_logits(load(llama[0]), load(llama[1], device_map=places, offload_folder=tmp_path))
    with pytest.raises(ValueError, match="offloaded or sharded"):
        load(llama[1], device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d, t: d.update(format_version=3), "format version 3, not 2; upgrade"),
        (lambda d, t: d["packed"].pop(DOWN), "down_proj.weight' in .* is packed, but nothing describes it"),
        (lambda d, t: d.pop("packed"), "does not list its packed tensors"),
        (lambda d, t: d["packed"][DOWN].update(n=5), "down_proj.weight' is not valid"),
        (lambda d, t: d["packed"][DOWN].update(transposed=True), r"stands for shape \(48, 32\)"),
        (lambda d, t: t.pop(DOWN), "down_proj.weight' .* no file holds it"),
        (lambda d, t: t.pop(f"{DOWN}_bitmap"), "weight_bitmap' .* no file holds it"),
        (lambda d, t: t.update({DOWN: t[DOWN][:, 1:].clone()}), r"shape \(32, 23\), not .* \(32, 24\)"),
        (lambda d, t: t.update({DOWN: t[DOWN].int()}), "it is I32"),
        (lambda d, t: t[f"{DOWN}_bitmap"][3].fill_(255), "down_proj.weight' .* row 3 keeps 4"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(llama, tmp_path, damage, message):
    config, tensors = read(llama[1])
    damage(config["quantization_config"], tensors)
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, config, tensors))


def test_a_cut_file_is_refused(llama, tmp_path):
    file = shutil.copytree(llama[1], tmp_path / "cut") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        load(file.parent)


def test_random_damage_is_named_or_leaves_a_model_that_runs(mixed, tmp_path):
    rng, outcomes = random.Random(0), set()
    junk = [None, True, -1, 0, 3, 2**62, 1.5, "4", [], [2**40, 2**40], [[1, 1, 1, 1]], {}]
    for _ in range(30):
        config, tensors = read(mixed)
        description = config["quantization_config"]
        name = rng.choice(sorted(k for k in tensors if ".c_" in k and not k.endswith("bias")))
        entries = [each for kind in ("packed", "wrapped", "layers") for each in description[kind].values()]
        entry = rng.choice([description, *entries])
        match rng.randrange(5):
            case 0 | 1:
                entry[rng.choice(sorted(entry.keys() - {"quant_method"}))] = rng.choice(junk)
            case 2:
                del tensors[name]
            case 3:
                tensors[name] = rng.choice(
                    [tensors[name].flatten()[1:], tensors[name].to(torch.int16)]
                ).clone()
            case 4:
                name = rng.choice(sorted(k for k in tensors if not tensors[k].is_floating_point()))
                flat = tensors[name].view(-1)
                flat[rng.randrange(len(flat))] = rng.randrange(256)
        try:
            model = load(write(tmp_path, config, tensors))
        except ValueError as error:
            assert str(tmp_path) in str(error)  # noqa: PT017
            outcomes.add("refused")
        else:
            assert model(TOKENS).logits.isfinite().all()
            outcomes.add("ran")
    assert outcomes == {"refused", "ran"}


def test_other_models_are_saved_as_before(tmp_path):
    model = make_model("llama")
    saving.register()
    assert not hasattr(transformers.PreTrainedModel.save_pretrained.__wrapped__, "knows_nmsparse")
    model.save_pretrained(tmp_path, True, None)
    assert type(load(tmp_path).model.layers[0].mlp.up_proj) is nn.Linear


def test_the_first_request_compiles_nothing(tmp_path):
    model = make_model("llama").bfloat16()
    nmt.swap_linear_layers(model, to_wrapped, include="mlp")
    nmt.swap_linear_layers(model, to_packed)
    model.save_pretrained(tmp_path / "packed")
    code = """
import sys, torch, transformers, nmsparse.transformers
from numba.core.event import install_recorder
with install_recorder("numba:compile") as loading:
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
with install_recorder("numba:compile") as request:
    model.generate(torch.arange(3, 23)[None], min_new_tokens=2, max_new_tokens=2, pad_token_id=0)
    with torch.no_grad():
        model(torch.ones(16, 20, dtype=torch.long))
assert loading.buffer and not request.buffer
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", code, tmp_path / "packed"], env=environment, check=True)
