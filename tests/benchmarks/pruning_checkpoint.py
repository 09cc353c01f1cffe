"""Time and memory of `nmsparse prune` by magnitude: the figures in docs/checkpoints.md.

python -m tests.benchmarks.pruning_checkpoint time MODEL     beside start-up and a plain copy
python -m tests.benchmarks.pruning_checkpoint memory         on a 3 GB checkpoint of random weights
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

from nmsparse.checkpoint.source import open_checkpoint

ROOT = Path(__file__).parents[2]
REPEATS = 3
# Runs its arguments and prints their peak memory. A child of this large process would inherit our peak.
PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)


def prune_command(source, output):
    return [sys.executable, "-m", "nmsparse", "prune", source, output, "--pattern", "8:16"]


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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.what == "time":
            measure_time(args.model, Path(scratch))
        else:
            measure_memory(Path(scratch))


if __name__ == "__main__":
    main()
