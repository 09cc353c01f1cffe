"""What commit a07b552 offered and stored keeps working. Its own code wrote the files in `a07b552/`."""

import hashlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import nmsparse as nm
import nmsparse.torch as nmt
from nmsparse.checkpoint import check_checkpoint, prune_checkpoint
from tests.release import interface
from tests.release.write_files import JOBS, make_layers
from tests.tiny_models import contents

FILES = Path(__file__).with_name("a07b552")
OUTPUTS = safetensors.torch.load_file(FILES / "outputs.safetensors")
MAGNITUDE_JOBS = [job for job, options in JOBS.items() if "calibration" not in options]


def read(path):
    return json.loads(path.read_text())


def test_every_exported_name_takes_the_same_calls():
    today = interface.exported()
    for name, released in read(FILES / "names.json").items():
        assert name in today
        if released is not None:
            names = {each[0] for each in released}
            assert [each for each in today[name] if each[0] in names] == released, name
            added = [each for each in today[name] if each[0] not in names]
            assert all(kind == "KEYWORD_ONLY" and default is not None for _, kind, default in added), name


def test_every_flag_takes_the_same_values():
    today, released = interface.flags(), read(FILES / "flags.json")
    for name, flag in released.items():
        assert set(flag.pop("choices")) <= set(today[name].pop("choices")), name
        assert today[name] == flag, name
    assert not [name for name in today.keys() - released.keys() if today[name]["required"]]


@pytest.mark.parametrize("job", JOBS)
def test_a_pruned_checkpoint_is_checked_by_its_report_and_loads(job):
    names = [entry["name"] for entry in read(FILES / job / "nmsparse.json")["pruned"]]
    assert check_checkpoint(FILES / job, 4, 8) == dict.fromkeys(names, True)
    _, info = transformers.AutoModelForCausalLM.from_pretrained(FILES / job, output_loading_info=True)
    assert not any(info.values())


@pytest.mark.parametrize("job", MAGNITUDE_JOBS)
def test_magnitude_pruning_gives_the_same_bytes_and_measures(tmp_path, job):
    report = prune_checkpoint(FILES / "source", tmp_path / "out", 4, 8, **JOBS[job])
    found, released = contents(tmp_path / "out"), contents(FILES / job)
    del found["nmsparse.json"]
    released_report = json.loads(released.pop("nmsparse.json"))
    assert found == released
    assert report.keys() >= released_report.keys()
    assert report["sparsity"] == released_report["sparsity"]
    for entry, before in zip(report["pruned"], released_report["pruned"], strict=True):
        before["retained_magnitude"] = pytest.approx(before["retained_magnitude"])
        assert {key: entry[key] for key in before} == before


@pytest.mark.parametrize("job", JOBS)
def test_a_finished_job_is_recognised_and_verified(tmp_path, monkeypatch, job):
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # The fingerprint covers the source's place and times, so it is taken again here, as that commit did.
    report, shards = read(Path(job, "nmsparse.json")), sorted(Path("source").glob("*.safetensors"))
    files = {shard.name: (shard.stat().st_size, shard.stat().st_mtime_ns) for shard in shards}
    layouts = {entry["name"]: entry["layout"] for entry in report["pruned"]}
    identity = [str(Path("source").resolve()), files, layouts, report["settings"]]
    report["job"] = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    Path(job, "nmsparse.json").write_text(json.dumps(report))

    before = contents(Path(job))
    assert prune_checkpoint("source", job, 4, 8, **JOBS[job]) == report
    assert contents(Path(job)) == before
    for name, content in (shards[0].name, shards[0].read_bytes()), ("config.json", b"{}"):
        Path(job, name).write_bytes(content)
        with pytest.raises(FileExistsError, match="has changed since it was written"):
            prune_checkpoint("source", job, 4, 8, **JOBS[job])
        Path(job, name).write_bytes(before[name])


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
    torch.testing.assert_close(dict(layers.state_dict()), stored, rtol=0, atol=0)

    optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
    sum(layer(OUTPUTS["x"]).sum() for layer in layers.values()).backward()
    optimizer.step()
    assert [nmt.advance(layers, optimizer) for _ in range(2)] == [False, True]  # steps 3 and 4 of 4


def test_a_pickled_chain_multiplies():
    chain = pickle.loads((FILES / "chain.pickle").read_bytes())
    assert isinstance(chain, nm.KSChain)
    assert (chain.shape, list(chain.patterns)) == ((16, 16), nm.monarch_patterns(16, 16))
    np.testing.assert_allclose(chain.apply(OUTPUTS["x"].double().numpy()), OUTPUTS["chain"], atol=1e-12)
