"""What is selected, what carries over, and what is refused."""

import json
import pickle
import shutil
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import nmsparse as nm
from nmsparse.checkpoint import check_checkpoint, prune_checkpoint
from tests.tiny_models import (
    contents,
    kept_per_group,
    make_model,
    save_model,
    save_sharded,
    save_tensors,
    stored_tensors,
    weights,
)

# The model's class, its settings, the modules to prune, and how many tensors that makes.
FAMILIES = {
    "gpt2": ("CausalLM", {}, "c_attn c_proj c_fc", 8),
    "llama": (
        "CausalLM",
        {"tie_word_embeddings": False},
        "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj",
        14,
    ),
    "bert": ("PreTraining", {"type_vocab_size": 16}, "query key value dense", 12),
    "t5": (
        "Seq2SeqLM",
        {"d_ff": 48, "d_kv": 8, "num_heads": 16, "num_decoder_layers": 2},
        "q k v o wi wo",
        32,
    ),
    "vit": (
        "ImageClassification",
        {"image_size": 32, "num_channels": 8, "num_labels": 16},
        "query key value dense",
        12,
    ),
    "mixtral": ("CausalLM", {"num_local_experts": 8}, "q_proj k_proj v_proj o_proj w1 w2 w3", 56),
    "gpt_oss": ("CausalLM", {"num_local_experts": 8}, "q_proj k_proj v_proj o_proj experts", 12),
}


def pruned_names(report):
    return {entry["name"] for entry in report["pruned"]}


def reasons(report):
    return {entry["name"]: entry["reason"] for entry in report["skipped"]}


def plan_for(tmp_path, names, **options):
    source = save_tensors(tmp_path / "in.safetensors", dict.fromkeys(names, weights(8, 8)))
    return prune_checkpoint(source, tmp_path / "out", 2, 4, dry_run=True, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_projections_are_pruned_and_the_rest_is_untouched(tmp_path, family):
    task, settings, modules, count = FAMILIES[family]
    auto_class = getattr(transformers, f"AutoModelFor{task}")
    source = save_model(tmp_path / "in", make_model(family, auto_class, **settings))
    original = contents(source)
    selected = pruned_names(prune_checkpoint(source, tmp_path / "out", 4, 8, method="magnitude"))

    assert {name.split(".")[-2] for name in selected} == set(modules.split())
    assert len(selected) == count
    before, after = stored_tensors(source), stored_tensors(tmp_path / "out")
    assert {name for name in before if before[name] != after[name]} == selected
    saved = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    assert all(kept_per_group(saved[name], 8) == ({4}, {4}) for name in selected)
    assert contents(source) == original
    _, info = auto_class.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab()["w1"] == 2


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5", "vit"])
def test_a_bare_file_gets_the_selection_of_its_folder(tmp_path, family):
    task, settings, _, count = FAMILIES[family]
    save_model(tmp_path, make_model(family, getattr(transformers, f"AutoModelFor{task}"), **settings))
    file = tmp_path / "model.safetensors"
    report = prune_checkpoint(file, tmp_path / "out", 4, 8, method="magnitude", dry_run=True)
    assert len(report["pruned"]) == count


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("h.0.attn.bias", "a bias or a buffer"),
        ("wpe.weight", "a position table"),
        ("shared.weight", "an embedding"),
        ("tok_embeddings.weight", "an embedding"),
        ("output.weight", "an output head"),
        ("layers.0.attn.relative_position_bias_table", "a position table"),
        ("layers.0.mixer.A_log", "a bias or a buffer"),
        ("layers.0.attn.q_norm.weight", "a norm"),
        ("layers.0.up.weight_scale_inv", "a quantisation scale"),
        ("layers.0.attn.memory", "not a layer's weight"),
        ("layers.0.q.lora_A.default.weight", "an adapter"),
        ("layers.0.shared_expert.up.weight", None),
        ("layers.0.attn.in_proj_weight", None),
        ("layers.0.mlp.gate.weight", None),
        ("layers.0.multi_head_attention.q.weight", None),
        ("fc1.weight", None),
        ("w", None),
    ],
)
def test_names(tmp_path, name, reason):
    assert reasons(plan_for(tmp_path, [name, "h.7.up.weight"])).get(name) == reason


def test_a_lone_layer_is_not_a_head(tmp_path):
    assert pruned_names(plan_for(tmp_path, ["fc.weight"])) == {"fc.weight"}


def test_an_embedding_of_any_name_lies_outside_the_blocks(tmp_path):
    source = save_sharded(tmp_path / "in")
    tensors = dict.fromkeys(["lut.weight", "h.0.up.weight"], weights(8, 8))
    save_tensors(source / "model.safetensors", tensors | {"conv.weight": weights(8, 8, 3)})
    assert reasons(prune_checkpoint(source, tmp_path / "out", 2, 4, convolutions=True)) == {
        "lut.weight": "outside the repeated blocks"
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": ["h.1"]}, {"net.h.1.up"}),
        ({"include": ["net.*"]}, {"net.h.1.up", "net.h.10.up"}),
        ({"include": ["*"], "exclude": ["h.1"]}, {"net.h.10.up"}),
        ({"include": ["lm_head", "*embed*"]}, {"lm_head", "net.embed"}),
    ],
)
def test_include_and_exclude(tmp_path, options, expected):
    names = [f"{module}.weight" for module in ("net.h.1.up", "net.h.10.up", "net.embed", "lm_head")]
    assert pruned_names(plan_for(tmp_path, names, **options)) == {f"{module}.weight" for module in expected}
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("glob", "reached"),
    [
        *((glob, set()) for glob in ("*", "model.*", "*.weight", "layers.0", "model.layers.*", "*[lut]*")),
        ("projector", {"model.projector.weight"}),
        ("model.l*", set()),
        ("model.lut.*", {"model.lut.weight"}),
        ("layers.*.memory", {"model.layers.0.memory"}),
        ("experts", set()),  # its letters spell "pe", which marks a position table
    ],
)
def test_a_glob_reaches_a_skipped_tensor_only_by_a_word_that_sets_it_apart(tmp_path, glob, reached):
    layers = ["model.layers.0.up.weight", "model.layers.0.experts.down.weight"]
    others = ["model.lut.weight", "model.projector.weight", "model.layers.0.memory", "lm_head.weight"]
    source = save_sharded(tmp_path / "in")
    names = [*layers, *others, "model.layers.0.experts.pe.weight"]
    save_tensors(source / "model.safetensors", dict.fromkeys(names, weights(8, 8)))
    report = prune_checkpoint(source, tmp_path / "out", 2, 4, include=[glob], dry_run=True)
    assert pruned_names(report) - set(layers) == reached
    assert report["transformers_consulted"] is False


def test_pruning_the_output_again_gives_a_report_of_every_run(tmp_path):
    source = save_sharded(tmp_path / "in")
    first = prune_checkpoint(source, tmp_path / "first", 2, 4, include=["up"])
    prune_checkpoint(tmp_path / "first", tmp_path / "second", 1, 4, include=["layers.0"])
    report = prune_checkpoint(tmp_path / "second", tmp_path / "out", 2, 4, include=["layers.1.down"])

    entries = {entry["name"].removeprefix("layers.")[:-7]: entry for entry in report["pruned"]}
    runs = {name: (entry.get("earlier_run"), entry["n"]) for name, entry in entries.items()}
    assert runs == {"0.up": (1, 1), "0.down": (1, 1), "1.up": (0, 2), "2.up": (0, 2), "1.down": (None, 2)}
    assert entries["2.up"] == first["pruned"][2] | {"earlier_run": 0}
    assert [run["settings"]["include"] for run in report["earlier_runs"]] == [["up"], ["layers.0"]]
    zeros = sum(
        np.frombuffer(t["data"], np.uint16).tolist().count(0)
        for t in stored_tensors(tmp_path / "out").values()
    )
    assert report["sparsity"] == zeros / report["values"]
    assert check_checkpoint(tmp_path / "out", 2, 4) == dict.fromkeys(pruned_names(report), True)


@pytest.mark.parametrize(
    ("damage", "message", "count"),
    [
        (
            lambda a, b: shutil.copy(a / "model-0.safetensors", b),
            "1 tensors that no longer have their pattern",
            5,
        ),
        (lambda _, b: (b / "nmsparse.json").write_text("{"), "going on without that report", 3),
    ],
)
def test_an_earlier_report_is_believed_only_where_it_is_true(tmp_path, damage, message, count):
    prune_checkpoint(save_sharded(tmp_path / "in"), tmp_path / "first", 2, 4, include=["up"])
    damage(tmp_path / "in", tmp_path / "first")
    with pytest.warns(UserWarning, match=message):
        report = prune_checkpoint(tmp_path / "first", tmp_path / "out", 2, 4, include=["down"])
    assert len(report["pruned"]) == count


@pytest.mark.parametrize("name", ["best.safetensors", "runs/best.safetensors", "best.safetensors.index.json"])
def test_the_file_that_the_configuration_names_is_the_weights(tmp_path, name):
    source = save_model(
        tmp_path / "in", make_model("llama"), max_shard_size="1GB" if "json" not in name else "40kB"
    )
    (source / "runs").mkdir()
    next(source.glob("model.safetensors*")).rename(source / name)
    save_tensors(source / "model.safetensors", {"h.0.decoy.weight": weights(8, 8)})
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))
    assert prune_checkpoint(source, tmp_path / "out", 2, 4)["left_out_files"] == ["model.safetensors"]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert nm.is_transposable(model.model.layers[1].mlp.up_proj.weight, 2, 4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../a.safetensors", "in its folder"),
        ("adapter_model.bin", "pickles"),
        ("gone.safetensors", "missing"),
    ],
)
def test_a_configuration_cannot_lead_astray(tmp_path, name, message):
    (save_sharded(tmp_path / "in") / "config.json").write_text(json.dumps({"transformers_weights": name}))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        prune_checkpoint(tmp_path / "in", tmp_path / "out", 2, 4)


@pytest.mark.parametrize(("family", "axis"), [("gpt2", 1), ("gpt_bigcode", 0), ("llama", 0)])
def test_ordinary_masks_run_along_each_layers_inputs(tmp_path, family, axis):
    report = prune_checkpoint(
        save_model(tmp_path / "in", make_model(family)), tmp_path / "out", 4, 8, transposable=False
    )
    saved = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    for name in pruned_names(report):
        counts = kept_per_group(saved[name], 8)
        assert counts[axis] == {4} != counts[1 - axis]
    assert all(check_checkpoint(tmp_path / "out", 4, 8).values())
    assert not any(check_checkpoint(tmp_path / "out", 4, 8, transposable=True).values())
    assert not any(check_checkpoint(tmp_path / "out", 3, 8).values())


def test_selecting_nothing_is_an_error(tmp_path):
    source = save_tensors(tmp_path / "in.safetensors", {"up.weight": weights(40, 44)})
    with pytest.raises(ValueError, match=r"no tensor is selected.*40x44 does not divide into 16x16"):
        prune_checkpoint(source, tmp_path / "out", 8, 16)
    assert not (tmp_path / "out").exists()


def test_convolutions_and_expert_stacks(tmp_path):
    tensors = {
        "stem.weight": weights(8, 3, 7, 7),
        "body.weight": weights(8, 12, 4, 4),
        "conv1d.weight": weights(8, 12, 64),
        "experts.up": weights(3, 8, 12),
    }
    source = save_tensors(tmp_path / "in.safetensors", tensors)
    assert pruned_names(prune_checkpoint(source, tmp_path / "plain", 2, 4)) == {"experts.up"}
    report = prune_checkpoint(source, tmp_path / "out.safetensors", 2, 4, convolutions=True)
    assert reasons(report) == {"stem.weight": "8x3 does not divide into 4x4 blocks"}
    saved = safetensors.numpy.load_file(tmp_path / "out.safetensors")
    for name, at in [("body.weight", np.s_[..., 1, 2]), ("conv1d.weight", np.s_[..., 5]), ("experts.up", 2)]:
        np.testing.assert_array_equal(saved[name][at], nm.prune_layer(tensors[name][at], 2, 4))
    assert check_checkpoint(tmp_path / "out.safetensors", 2, 4) == dict.fromkeys(pruned_names(report), True)


def test_mixed_dtypes_and_metadata_carry_over(tmp_path):
    dtypes = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, ml_dtypes.float8_e4m3fn, np.int8]
    tensors = {f"h.{number}.weight": weights(8, 8, dtype=dtype) for number, dtype in enumerate(dtypes)}
    tensors |= {"step": np.array(7), "h.9.weight": weights(0, 8)}
    source, output = save_tensors(tmp_path / "in.safetensors", tensors), tmp_path / "out.safetensors"
    skipped = reasons(prune_checkpoint(source, output, 1, 4))

    assert skipped.keys() == {"h.4.weight", "h.5.weight", "h.9.weight", "step"}
    assert "quantised" in skipped["h.4.weight"]
    for name, saved in stored_tensors(output).items():
        expected = tensors[name] if name in skipped else nm.prune_layer(tensors[name], 1, 4)
        assert saved == stored_tensors(source)[name] | {"data": expected.tobytes()}
    with safetensors.safe_open(output, "numpy") as file:
        assert file.metadata() == {"format": "pt", "note": "kept"}


def test_a_hub_cache_of_links_comes_out_as_files_without_dense_copies(tmp_path):
    blobs, source = save_sharded(tmp_path / "blobs"), tmp_path / "snapshot"
    (source / "1_Pooling").mkdir(parents=True)
    for blob in blobs.iterdir():
        (source / blob.name).symlink_to(blob)
    for name in ("1_Pooling/config.json", "pytorch_model.bin", "consolidated.safetensors", ".gitattributes"):
        (source / name).write_text("{}")
    (source / "linked").symlink_to(blobs)
    original = contents(blobs)
    report = prune_checkpoint(source, tmp_path / "out", 2, 4)
    assert contents(tmp_path / "out").keys() == {*original, "1_Pooling/config.json", "nmsparse.json"}
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())
    assert report["left_out_files"] == ["consolidated.safetensors", "linked", "pytorch_model.bin"]
    assert contents(blobs) == original


@pytest.mark.parametrize("scale", [1, 1e36])
def test_the_report_measures_what_was_saved(tmp_path, scale):
    w = weights(512, 260) * np.float32(scale)
    source = save_tensors(tmp_path / "in.safetensors", {"up.weight": w, "up.bias": weights(512)})
    report = prune_checkpoint(source, tmp_path / "out", 1, 4)
    assert report == json.loads((tmp_path / "out/nmsparse.json").read_text())
    saved = safetensors.numpy.load_file(tmp_path / "out/in.safetensors")["up.weight"]
    retained = np.abs(saved).sum(dtype=float) / np.abs(w).sum(dtype=float)
    assert report["pruned"][0]["retained_magnitude"] == pytest.approx(retained, rel=1e-4)
    assert report["sparsity"] == 0.75 * w.size / (w.size + 512)
    assert (report["format"], report["version"], report["settings"]["n"]) == ("nmsparse-report", 1, 1)


def test_memory_follows_the_largest_tensor(tmp_path):
    w = weights(2048, 1024, dtype=ml_dtypes.bfloat16)
    source = save_tensors(tmp_path / "in.safetensors", {f"h.{number}.weight": w for number in range(8)})
    nm.is_transposable(nm.prune_layer(w, 2, 4), 2, 4)  # compiling is not what is measured
    tracemalloc.start()
    prune_checkpoint(source, tmp_path / "out", 2, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert w.nbytes < peak < 3 * w.nbytes


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:20]), "truncated"),
        (lambda path: path.write_bytes(b""), "empty"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
            "Git LFS pointer",
        ),
        (lambda path: path.write_text("<html>Sign in</html>"), "not a safetensors file"),
        (lambda path: path.write_bytes(pickle.dumps(Tripwire())), "pickle"),
        (lambda path: torch.save(Tripwire(), path), "pickle"),
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), r"only pytorch_model\.bin: pickles"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, damage, message):
    (tmp_path / "in").mkdir()
    damage(save_tensors(tmp_path / "in/model.safetensors", {"w": weights(8, 8)}))
    with pytest.raises(ValueError, match=message) as caught:
        prune_checkpoint(tmp_path / "in", tmp_path / "out", 2, 4)
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../outside.safetensors", "in its own folder"),
        ("{}/outside.safetensors", "in its own folder"),
        ("..\\outside.safetensors", "in its own folder"),
        ("config.json", "in its own folder"),
        ("model-9.safetensors", "missing"),
        ("model-0.safetensors", "does not hold it"),
    ],
)
def test_an_index_cannot_lead_astray(tmp_path, shard, message):
    source = save_sharded(tmp_path / "in")
    save_tensors(tmp_path / "outside.safetensors", {"w": weights(8, 8)})
    (source / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"w": shard.format(tmp_path)}})
    )
    before = contents(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        prune_checkpoint(source, tmp_path / "out", 2, 4, force=True)
    assert contents(tmp_path) == before


def test_check_looks_both_ways(tmp_path):
    rows_only = np.tile(np.float32([1, 1, 0, 0]), (4, 1))
    tensors = {"rows": rows_only, "columns": rows_only.T.copy(), "sparser": np.eye(4)}
    results = check_checkpoint(save_tensors(tmp_path / "in.safetensors", tensors), 2, 4)
    assert results == {"rows": False, "columns": False, "sparser": True}


def test_check_follows_the_report_unless_given_a_selection(tmp_path):
    prune_checkpoint(save_sharded(tmp_path / "in", 1), tmp_path / "out", 2, 4, include=["up"])
    assert check_checkpoint(tmp_path / "out", 2, 4) == {"layers.0.up.weight": True}
    assert check_checkpoint(tmp_path / "out", 1, 4) == {"layers.0.up.weight": False}
    assert check_checkpoint(tmp_path / "out", 2, 4, exclude=["up"]) == {"layers.0.down.weight": False}
    with pytest.raises(ValueError, match="no tensor is selected"):
        check_checkpoint(tmp_path / "out", 2, 4, include=["norm"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"added later": 1}, None),
        ({"version": 2}, "upgrade nmsparse"),
        ({"pruned": []}, "lists no pruned tensor"),
        ({"pruned": [{"name": "w"}]}, "damaged"),
        ({"pruned": [{"name": "gone", "layout": "matrix"}]}, "lists 'gone'"),
    ],
)
def test_check_reads_a_version_1_report(tmp_path, changes, message):
    path = save_tensors(tmp_path / "m.safetensors", {"w": np.eye(4), "v": weights(4, 4)})
    report = {"format": "nmsparse-report", "version": 1, "pruned": [{"name": "w", "layout": "matrix"}]}
    (tmp_path / "m.nmsparse.json").write_text(json.dumps(report | changes))
    if message is None:
        assert check_checkpoint(path, 2, 4) == {"w": True}
    else:
        with pytest.raises(ValueError, match=message):
            check_checkpoint(path, 2, 4)
