"""What commit 9deae16 stored still opens. Its own code wrote the files in `9deae16/`."""

import json
import pickle
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.torch
import torch

import nmsparse as nm
import nmsparse.torch as nmt
from nmsparse.checkpoint import check_checkpoint, prune_checkpoint, unpack_checkpoint
from nmsparse.transformers import with_lora_support
from tests.release.write_9deae16 import JOBS, TOKENS, load, make_layers
from tests.tiny_models import stored_tensors

FILES = Path(__file__).with_name("9deae16")
OUTPUTS = safetensors.torch.load_file(FILES / "outputs.safetensors")
FOLDERS = [job for job in JOBS if (FILES / job).is_dir()]


def assert_gives(model, name):
    torch.testing.assert_close(model.eval()(TOKENS).logits, OUTPUTS[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [*FOLDERS, "swapped"])
def test_a_model_loads_and_saves_again(tmp_path, name):
    model = load(FILES / name)
    assert any(isinstance(layer, nmt.PackedLinear) for layer in model.modules())
    assert_gives(model, name)
    model.save_pretrained(tmp_path)
    assert_gives(load(tmp_path), name)


@pytest.mark.parametrize("job", FOLDERS)
def test_a_packed_checkpoint_is_checked_and_unpacked_with_its_report(tmp_path, job):
    released = json.loads((FILES / job / "nmsparse.json").read_text())
    assert check_checkpoint(FILES / job, 4, 8) == {entry["name"]: True for entry in released["pruned"]}
    report = unpack_checkpoint(FILES / job, tmp_path / "out")
    assert report["pruned"] == [entry | {"packed": False} for entry in released["pruned"]]
    assert_gives(load(tmp_path / "out"), job)


@pytest.mark.parametrize("job", [job for job in JOBS if job != "calibrated"])
def test_magnitude_pruning_gives_the_same_arrays(tmp_path, job):
    source, options = JOBS[job]
    prune_checkpoint(FILES / source, tmp_path / job, 4, 8, packed=True, **options)
    assert stored_tensors(tmp_path / job) == stored_tensors(FILES / job)
    assert check_checkpoint(FILES / job, 4, 8) == check_checkpoint(tmp_path / job, 4, 8)


def test_a_masked_adapter_loads_and_merges():
    config = with_lora_support(peft.LoraConfig.from_pretrained(FILES / "adapter"))
    model = peft.PeftModel.from_pretrained(load(FILES / "packed"), FILES / "adapter", config=config)
    assert_gives(model, "adapter")
    assert_gives(model.merge_and_unload(), "adapter")


def from_state_dict():
    layers = make_layers()
    layers.load_state_dict(safetensors.torch.load_file(FILES / "layers.safetensors"))
    return layers


def from_pickle():
    return pickle.loads((FILES / "layers.pickle").read_bytes())


@pytest.mark.parametrize("open_layers", [from_state_dict, from_pickle])
def test_the_layers_open_whole_and_go_on_with_their_schedule(open_layers):
    layers = open_layers()
    for name, layer in layers.items():
        torch.testing.assert_close(layer(OUTPUTS["x"]), OUTPUTS[f"layer {name}"])
    nmt.advance(layers, torch.optim.SGD(layers.parameters()))
    assert layers["gradual"].mask.n == 6


def test_a_pickled_matrix_multiplies_and_is_pickled_again():
    matrix = pickle.loads((FILES / "matrix.pickle").read_bytes())
    for each in matrix, pickle.loads(pickle.dumps(matrix)):
        assert (each.shape, each.n, each.m, each.transposable) == ((8, 16), 2, 4, True)
        np.testing.assert_allclose(nm.nm_matmul(OUTPUTS["x"].numpy(), each), OUTPUTS["matrix"], atol=1e-5)
