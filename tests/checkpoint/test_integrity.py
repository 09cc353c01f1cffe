"""A packed file describes and checks itself."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import nmsparse.transformers  # noqa: F401
from nmsparse.checkpoint import check_checkpoint, pack_checkpoint, prune_checkpoint, unpack_checkpoint
from nmsparse.checkpoint.read.shards import open_shard
from nmsparse.torch import MonarchLinear, swap_linear_layers
from tests.tiny_models import make_model, save_model, stored_tensors

NAME = "model.layers.1.mlp.up_proj.weight"
TOKENS = torch.arange(16)[None]
COMMANDS = {
    "check": lambda source, _: check_checkpoint(source, 2, 4),
    "unpack": unpack_checkpoint,
    "pack": pack_checkpoint,
    "prune": lambda *paths: prune_checkpoint(*paths, 1, 4, method="magnitude", include="q_proj", packed=True),
}


@pytest.fixture
def packed(tmp_path):
    source = save_model(tmp_path / "in", make_model("llama").bfloat16(), max_shard_size="12kB")
    prune_checkpoint(source, tmp_path / "packed", 2, 4, method="magnitude", packed=True)
    return tmp_path / "packed"


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.fixture
def saved(tmp_path, packed):
    """By save_pretrained, with another kind of layer too."""
    model = load(packed)
    swap_linear_layers(model, MonarchLinear.from_dense, include="lm_head")
    model.save_pretrained(tmp_path / "saved", max_shard_size="6kB")
    return tmp_path / "saved"


def clear_a_bit(folder, key):
    """In a bitmap, that leaves the pattern whole."""
    entries = (entry for path in folder.glob("*.safetensors") for entry in open_shard(path).entries)
    entry = next(entry for entry in entries if entry.slot.name == key)
    content = np.memmap(entry.path, mode="r+", offset=entry.start)
    place = np.flatnonzero(content)[0]
    content[place] &= content[place] - 1
    content.flush()


def describe_otherwise(folder, how):
    config = json.loads((folder / "config.json").read_text())
    tensors = config["quantization_config"]["packed"]
    if how == "pattern":  # with the same shapes, and true of the bitmap
        tensors[NAME] |= {"n": 8, "m": 16}
    elif how == "unlisted":
        del tensors[NAME]
    else:
        tensors["lm_head.weight"] = tensors[NAME]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("key", [NAME, f"{NAME}_bitmap", "model.norm.weight"])
def test_every_command_refuses_a_flipped_bit(tmp_path, packed, command, key):
    (packed / "nmsparse.json").unlink()
    clear_a_bit(packed, key)
    with pytest.raises(ValueError, match=f"'{key}' in .* does not match its checksum"):
        COMMANDS[command](packed, tmp_path / "out")
    assert not (tmp_path / "out/config.json").exists()


def test_a_flipped_bit_in_a_name_is_refused(packed):
    for path in packed.glob("*.safetensors"):
        path.write_bytes(path.read_bytes().replace(b'"model.norm.weight":{', b'"model.norm.weighu":{'))
    with pytest.raises(ValueError, match=r"'model\.norm\.weight' in .* is damaged"):
        load(packed)
    with pytest.raises(ValueError, match=r"'model\.norm\.weight' in .* is damaged"):
        check_checkpoint(packed, 2, 4)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_shard_of_another_checkpoint_is_refused(tmp_path, is_saved):
    for name, scale in ("ours", 1), ("theirs", 2):
        model = make_model("llama")
        model.get_parameter(NAME).data *= scale
        source = save_model(tmp_path / f"dense-{name}", model, max_shard_size="12kB")
        prune_checkpoint(source, tmp_path / name, 2, 4, method="magnitude", packed=True)
        if is_saved:
            load(tmp_path / name).save_pretrained(tmp_path / f"saved-{name}", max_shard_size="12kB")
    ours, theirs = (tmp_path / f"{'saved-' * is_saved}{name}" for name in ("ours", "theirs"))
    shard = json.loads((theirs / "model.safetensors.index.json").read_text())["weight_map"][NAME]
    shutil.copy(theirs / shard, ours)
    for use in load, lambda folder: check_checkpoint(folder, 2, 4):
        with pytest.raises(ValueError, match="are from different checkpoints"):
            use(ours)


def test_it_survives_a_rewritten_configuration_and_a_lost_report(tmp_path, packed):
    expected = check_checkpoint(packed, 2, 4)
    unpack_checkpoint(packed, tmp_path / "expected")
    shutil.copy(tmp_path / "in/config.json", packed)
    (packed / "nmsparse.json").unlink()
    assert check_checkpoint(packed, 2, 4) == expected
    unpack_checkpoint(packed, tmp_path / "out")
    assert stored_tensors(tmp_path / "out") == stored_tensors(tmp_path / "expected")


@pytest.mark.parametrize("how", ["pattern", "unlisted", "added"])
def test_a_configuration_that_disagrees_is_an_error(packed, how):
    describe_otherwise(packed, how)
    with pytest.raises(ValueError, match=r"config\.json and the weight files disagree"):
        check_checkpoint(packed, 8, 16)
    with pytest.raises(ValueError, match=r"config\.json and the weight files disagree"):
        load(packed)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_report_that_disagrees_is_an_error(tmp_path, packed, command):
    prune_checkpoint(tmp_path / "in", tmp_path / "other", 4, 8, method="magnitude", packed=True)
    shutil.copy(tmp_path / "other/nmsparse.json", packed)
    with pytest.raises(ValueError, match=r"nmsparse\.json and the weight files disagree"):
        COMMANDS[command](packed, tmp_path / "out")


@pytest.mark.parametrize("dtype", ["auto", torch.float32])
@pytest.mark.parametrize(
    ("folder", "key"),
    [
        ("packed", NAME),
        ("packed", f"{NAME}_bitmap"),
        ("packed", "model.embed_tokens.weight"),
        ("saved", NAME),
        ("saved", "lm_head.factors.0"),
    ],
)
def test_loading_refuses_a_flipped_bit(request, folder, key, dtype):
    folder = request.getfixturevalue(folder)
    load(folder, dtype=dtype)
    clear_a_bit(folder, key)
    with pytest.raises(ValueError, match=f"'{key}' in .* does not match its checksum"):
        load(folder, dtype=dtype)


@pytest.mark.parametrize("folder", ["packed", "saved"])
def test_loading_survives_a_rewritten_configuration(tmp_path, request, folder):
    folder = request.getfixturevalue(folder)
    expected = load(folder)(TOKENS).logits
    shutil.copy(tmp_path / "in/config.json", folder)
    for options in {}, {"ignore_mismatched_sizes": True}:
        assert load(folder, **options)(TOKENS).logits.equal(expected)
