"""Wrote `a07b552/`, on that commit's code: `python -m tests.release.write_a07b552 FOLDER`.

A folder is written once and never changed. A later release with a new format gets a folder of its own.
"""

import os
import pickle
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

import nmsparse as nm
import nmsparse.torch as nmt
from nmsparse.checkpoint import prune_checkpoint
from tests.tiny_models import make_model, make_text, save_model

JOBS = {
    "exact": {},
    "tsenor": {"solver": "tsenor", "include": ["mlp"]},
    "greedy": {"solver": "greedy", "exclude": ["mlp"]},
    "calibrated": {"calibration": "text.txt", "windows": 4, "device": "cpu"},
}


def make_layers():
    return nn.ModuleDict(
        {
            "ks": nmt.KSLinear([(1, 4, 4, 4), (4, 4, 4, 1)], sparsity=(2, 4), refresh_every=5),
            "monarch": nmt.MonarchLinear(16, 16),
            "sparse": nmt.TransposableSparseLinear(16, 8, n=4, m=8, refresh_every=5),
        }
    )


def write_checkpoints(folder):
    model = make_model("llama", hidden_size=16, intermediate_size=32, head_dim=8).bfloat16()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        source = save_model(Path("source"), model, max_shard_size="8kB")
        Path("text.txt").write_text(make_text(200))
        for shard in source.glob("*.safetensors"):
            os.utime(shard, ns=(0, 0))
        for name, options in JOBS.items():
            prune_checkpoint("source", name, 4, 8, **options)
        shutil.copytree(".", folder, dirs_exist_ok=True)


def write_layers(folder):
    torch.manual_seed(0)
    layers, x = make_layers(), torch.randn(3, 16)
    nmt.warm_start(layers["monarch"], steps=4, ramp="cosine")
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
    for _ in range(2):
        sum(layer(x).square().sum() for layer in layers.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        nmt.advance(layers, optimizer)
    safetensors.torch.save_file(layers.state_dict(), folder / "layers.safetensors")
    outputs = {name: layer(x).detach() for name, layer in layers.items()}
    rng = np.random.default_rng(0)
    chain = nm.KSChain([rng.standard_normal(pattern) for pattern in nm.monarch_patterns(16, 16)])
    outputs |= {"x": x, "chain": torch.from_numpy(chain.apply(x.double().numpy()))}
    safetensors.torch.save_file(outputs, folder / "outputs.safetensors")
    (folder / "layers.pickle").write_bytes(pickle.dumps(layers))
    (folder / "chain.pickle").write_bytes(pickle.dumps(chain))


def main(folder):
    folder.mkdir()
    write_checkpoints(folder)
    write_layers(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
