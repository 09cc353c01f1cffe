"""Running a test's function in two processes that talk over gloo."""

import datetime
import gc
import multiprocessing
import os
import sys

import torch
from torch import distributed

HAS_FSDP = hasattr(torch.cpu.Stream, "record_event")  # PyTorch 2.6 runs FSDP2 only on accelerators.


def run_on_two_ranks(function, folder):
    """Call `function(rank, folder)` in each."""
    multiprocessing.set_forkserver_preload([function.__module__])  # The ranks share one round of imports.
    torch.multiprocessing.start_processes(_run, (function, folder), nprocs=2, start_method="forkserver")


def _run(rank, function, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")  # Accelerate insists on these.
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), world_size=2, rank=rank
    )
    function(rank, folder)
    # A DDP wrapper that outlives the group joins gloo's threads while it holds the GIL, which they may need.
    gc.collect()
    distributed.barrier()
    distributed.destroy_process_group()
