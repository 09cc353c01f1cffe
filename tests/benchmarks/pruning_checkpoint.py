"""Time and memory of `nmsparse prune`: the figures in docs/checkpoints.md and docs/pruning.md.

python -m tests.benchmarks.pruning_checkpoint time           beside start-up and a plain copy
python -m tests.benchmarks.pruning_checkpoint memory         on a 3 GB checkpoint of random weights
python -m tests.benchmarks.pruning_checkpoint calibrated [--blocks COUNT] [OPTIONS OF nmsparse prune]
                                                             memory, on a random Llama of 6 GB
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from nmsparse.checkpoint.read.source import open_checkpoint

ROOT = Path(__file__).parents[2]
REPEATS = 3
# Runs its arguments and prints their peak memory. A child of this large process would inherit our peak.
PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)


def prune_command(source, output, method="magnitude"):
    return [
        sys.executable,
        "-m",
        "nmsparse",
        "prune",
        source,
        output,
        "--pattern",
        "8:16",
        "--method",
        method,
    ]


def measure_time(model, scratch):
    source, tiny, output = open_checkpoint(model).path, scratch / "tiny.safetensors", scratch / "out"
    save_file({"w": np.ones((16, 16), ml_dtypes.bfloat16)}, tiny)
    commands = {
        "start-up (pruning one 16x16 block)": prune_command(tiny, output),
        "cp -rL": ["cp", "-rL", source, output],
        "prune": prune_command(source, output),
    }
    seconds = {name: [] for name in commands}
    for _ in range(1 + REPEATS):  # the first round warms the caches
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, check=True, cwd=ROOT, stdout=subprocess.DEVNULL)
            seconds[name].append(time.perf_counter() - start)
            shutil.rmtree(output)
    start_up, copy, prune = medians = [statistics.median(times[1:]) for times in seconds.values()]
    for name, median in zip(commands, medians, strict=True):
        print(f"{median:5.2f} s  {name}")
    print(f"{prune - start_up - copy:5.2f} s  beyond start-up and the copy")


def measure_memory(scratch):
    """One file of 26 matrices, each the size of an 8B Llama's MLP projection."""
    w = np.random.default_rng(0).standard_normal((14336, 4096), np.float32).astype(ml_dtypes.bfloat16)
    source = scratch / "model.safetensors"
    save_file({f"layers.{number}.up.weight": w for number in range(26)}, source)
    command = [sys.executable, "-c", PEAK_MEMORY, *prune_command(source, scratch / "out")]
    peak = int(subprocess.check_output(command, cwd=ROOT))
    print(f"checkpoint {os.path.getsize(source) / 1e6:.0f} MB, largest tensor {w.nbytes / 1e6:.0f} MB")
    print(f"peak resident memory {peak / 1e6:.0f} MB")


def measure_calibrated(scratch, blocks, options):
    """The shapes of StableLM 3B. Every block has the same random weights, which saves making them."""
    from tests import tiny_models

    sizes = {"hidden_size": 2560, "intermediate_size": 6912, "vocab_size": 50304, "head_dim": 128}
    sizes |= {"num_attention_heads": 20, "num_key_value_heads": 20, "max_position_embeddings": 4096}
    model = tiny_models.make_model("llama", **sizes, num_hidden_layers=1, initializer_range=0.02).bfloat16()
    source, text = scratch / "in", scratch / "text.txt"
    model.config.num_hidden_layers = blocks
    model.config.save_pretrained(source)
    tiny_models.make_tokenizer().save_pretrained(source)
    state = {name: w.float().numpy().astype(ml_dtypes.bfloat16) for name, w in model.state_dict().items()}
    del model
    save_file(
        {name.replace(".0.", f".{number}."): w for number in range(blocks) for name, w in state.items()},
        source / "model.safetensors",
    )
    text.write_text(tiny_models.make_text(40_000))
    arguments = [
        *prune_command(source, scratch / "out", "sparsegpt"),
        "--calibration",
        text,
        "--packed",
        *options,
    ]
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, *arguments], cwd=ROOT))
    print(f"{blocks} blocks, {os.path.getsize(source / 'model.safetensors') / 1e6:.0f} MB")
    print(f"peak resident memory {peak / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["time", "memory", "calibrated"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--blocks", type=int, default=35)
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.what == "time":
            measure_time(args.model, Path(scratch))
        elif args.what == "memory":
            measure_memory(Path(scratch))
        else:
            measure_calibrated(Path(scratch), args.blocks, options)


if __name__ == "__main__":
    main()
