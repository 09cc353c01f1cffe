"""What commit a07b552 stored still opens. Its own code wrote the files in `a07b552/`."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import nmsparse as nm
import nmsparse.torch as nmt
from nmsparse.checkpoint import check_checkpoint, prune_checkpoint
from tests.release.write_a07b552 import JOBS, make_layers
from tests.tiny_models import contents

FILES = Path(__file__).with_name("a07b552")
OUTPUTS = safetensors.torch.load_file(FILES / "outputs.safetensors")
MAGNITUDE_JOBS = [job for job, options in JOBS.items() if "calibration" not in options]


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("job", JOBS)
def test_a_pruned_checkpoint_is_checked_by_its_report_and_loads(job):
    names = [entry["name"] for entry in read(FILES / job / "nmsparse.json")["pruned"]]
    assert check_checkpoint(FILES / job, 4, 8) == dict.fromkeys(names, True)
    _, info = transformers.AutoModelForCausalLM.from_pretrained(FILES / job, output_loading_info=True)
    assert not any(info.values())


@pytest.mark.parametrize("job", MAGNITUDE_JOBS)
def test_magnitude_pruning_gives_the_same_bytes_and_measures(tmp_path, job):
    report = prune_checkpoint(FILES / "source", tmp_path / "out", 4, 8, method="magnitude", **JOBS[job])
    found, released = contents(tmp_path / "out"), contents(FILES / job)
    del found["nmsparse.json"]
    released_report = json.loads(released.pop("nmsparse.json"))
    assert found == released
    assert report.keys() >= released_report.keys()
    assert report["sparsity"] == released_report["sparsity"]
    for entry, before in zip(report["pruned"], released_report["pruned"], strict=True):
        before["retained_magnitude"] = pytest.approx(before["retained_magnitude"])
        assert {key: entry[key] for key in before} == before


def from_state_dict():
    layers = make_layers()
    layers.load_state_dict(safetensors.torch.load_file(FILES / "layers.safetensors"))
    return layers


def from_pickle():
    return pickle.loads((FILES / "layers.pickle").read_bytes())


@pytest.mark.parametrize("load", [from_state_dict, from_pickle])
def test_the_layers_open_whole_and_train_on(load):
    layers = load()
    for name, layer in layers.items():
        torch.testing.assert_close(layer(OUTPUTS["x"]), OUTPUTS[name])
    stored = safetensors.torch.load_file(FILES / "layers.safetensors")
    state = {
        key: value for key, value in layers.state_dict().items() if key.removesuffix(".weight") not in layers
    }
    torch.testing.assert_close(state, stored, rtol=0, atol=0)

    optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
    sum(layer(OUTPUTS["x"]).sum() for layer in layers.values()).backward()
    optimizer.step()
    assert [nmt.advance(layers, optimizer) for _ in range(2)] == [False, True]  # steps 3 and 4 of 4


def test_a_pickled_chain_multiplies():
    chain = pickle.loads((FILES / "chain.pickle").read_bytes())
    assert isinstance(chain, nm.KSChain)
    assert (chain.shape, list(chain.patterns)) == ((16, 16), nm.monarch_patterns(16, 16))
    np.testing.assert_allclose(chain.apply(OUTPUTS["x"].double().numpy()), OUTPUTS["chain"], atol=1e-12)
