"""Wrote `9deae16/`, on that commit's code: `python -m tests.release.write_9deae16 FOLDER`."""

import os
import pickle
import shutil
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import peft
import safetensors.torch
import torch
import transformers
from torch import nn

import nmsparse as nm
import nmsparse.torch as nmt
from nmsparse.checkpoint import prune_checkpoint
from nmsparse.transformers import with_lora_support
from tests.tiny_models import make_model, make_text, save_model

TOKENS = torch.arange(12)[None]
JOBS = {
    "packed": ("llama", {"method": "magnitude"}),
    "ordinary": ("gpt2", {"method": "magnitude", "transposable": False}),
    "calibrated": ("llama", {"calibration": "text.txt", "windows": 4, "device": "cpu"}),
    "single.safetensors": ("gpt2/model.safetensors", {"method": "magnitude"}),
}
SWAPS = {
    "q_proj": nmt.MonarchLinear.from_dense,
    "k_proj": partial(nmt.TransposableSparseLinear.from_dense, refresh_every=5),
    "o_proj": partial(nmt.KSLinear.from_dense, patterns=[(1, 4, 4, 4), (4, 4, 4, 1)], sparsity=(2, 4)),
    "mlp": partial(nmt.PackedLinear.from_dense, n=4, m=8),
}


def make_layers():
    return nn.ModuleDict(
        {
            "packed": nmt.PackedLinear(16, 8, n=4, m=8),
            "ordinary": nmt.PackedLinear(16, 6, transposable=False),
            "gradual": nmt.TransposableSparseLinear(16, 8, n=8, m=8),
        }
    )


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write_models():
    """Returns the logits of each."""
    save_model(
        Path("llama"),
        make_model("llama", hidden_size=16, intermediate_size=32, head_dim=8).bfloat16(),
        max_shard_size="8kB",
    )
    save_model(Path("gpt2"), make_model("gpt2", hidden_size=16, num_hidden_layers=1).half())
    Path("text.txt").write_text(make_text(200))
    for shard in Path().glob("*/*.safetensors"):
        os.utime(shard, ns=(0, 0))
    for name, (source, options) in JOBS.items():
        prune_checkpoint(source, name, 4, 8, packed=True, **options)
    models = {name: load(name) for name in JOBS if Path(name).is_dir()}

    models["swapped"] = load("llama")
    for glob, convert in SWAPS.items():
        nmt.swap_linear_layers(models["swapped"], convert, include=glob)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    models["adapter"] = peft.get_peft_model(load("packed"), with_lora_support(config))
    for name in "swapped", "adapter":
        models[name].save_pretrained(name)
    Path("adapter/README.md").unlink()
    return {name: model.eval()(TOKENS).logits.detach() for name, model in models.items()}


def write_layers():
    """Returns an input, and the output of each."""
    layers, x = make_layers(), torch.randn(3, 16)
    nmt.prune_gradually(layers, 4, steps=4)
    nmt.advance(layers, torch.optim.SGD(layers.parameters()))
    safetensors.torch.save_file(layers.state_dict(), "layers.safetensors")
    w = np.random.default_rng(0).standard_normal((16, 8), np.float32)
    matrix = nm.pack(nm.prune_layer(w, 2, 4), 2, 4).T
    Path("layers.pickle").write_bytes(pickle.dumps(layers))
    Path("matrix.pickle").write_bytes(pickle.dumps(matrix))
    outputs = {f"layer {name}": layer(x).detach() for name, layer in layers.items()}
    return outputs | {"x": x, "matrix": torch.from_numpy(nm.nm_matmul(x.numpy(), matrix))}


def main(folder):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        safetensors.torch.save_file(write_models() | write_layers(), "outputs.safetensors")
        shutil.copytree(".", folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
