"""Timing, ceilings and reporting, the same on the CPU and on a GPU."""

import functools
import itertools
import json
import platform
import statistics
import time
from importlib import metadata
from pathlib import Path

import numba
import numpy as np
import torch

import nmsparse as nm
from nmsparse._cpu.runtime.processor import HAS_BFLOAT16_DOT

ROUNDS = 3
CPU_TURN, GPU_TURN = 0.12, 0.02  # seconds
ONE_POOL_ROUNDS, ONE_POOL_TURN = 7, 0.015


class DeviceSeconds(float):
    """A call's time on a GPU, which brings along the wall time of the whole call."""

    def __new__(cls, seconds, whole_call):
        self = super().__new__(cls, seconds)
        self.whole_call = whole_call
        return self


class Bench:
    """Times calls on one device, prints a row for each result, and saves all rows after each."""

    def __init__(self, device, path, tiny=False):
        self.device, self.path, self.tiny = torch.device(device), Path(path), tiny
        self.on_gpu = self.device.type == "cuda"
        # Without its own instructions, some of PyTorch's bfloat16 products are 400 times slower than float32.
        self.has_bfloat16 = self.on_gpu or HAS_BFLOAT16_DOT
        self.generator = torch.Generator(self.device).manual_seed(0)
        self.rows, self.missed = [], []
        torch.set_num_threads(numba.config.NUMBA_NUM_THREADS)
        torch.backends.cuda.matmul.allow_tf32 = False
        self.machine = {
            "device": torch.cuda.get_device_name() if self.on_gpu else processor_name(),
            "threads": numba.config.NUMBA_NUM_THREADS,
            "versions": {"nmsparse": nm.__version__}
            | {p: metadata.version(p) for p in ("numpy", "numba", "torch")},
        }
        print(self.machine, flush=True)

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(*shape, dtype=dtype, device=self.device, generator=self.generator)

    def ours(self, tensor):
        """What users hand to nmsparse: NumPy arrays on the CPU, where the dtype allows."""
        return tensor if self.on_gpu or tensor.dtype == torch.bfloat16 else tensor.numpy()

    def compare(self, calls, whole_call=False, one_pool=False):
        """Each call's median time. They take turns, so that a change in the machine's speed meets them all.

        On a GPU it is device time, unless ``whole_call``. Calls that all use PyTorch's threads, ``one_pool``,
        need no pause between them, and so take more and shorter turns.
        """
        timer = self._device_seconds if self.on_gpu and not whole_call else self._wall_seconds
        rounds, turn = (1, 0) if self.tiny else (ROUNDS, GPU_TURN if self.on_gpu else CPU_TURN)
        if one_pool and not (self.tiny or self.on_gpu):
            rounds, turn = ONE_POOL_ROUNDS, ONE_POOL_TURN
        times = {name: [] for name in calls}
        for _, (name, call) in itertools.product(range(rounds), calls.items()):
            if not (self.on_gpu or one_pool):
                time.sleep(turn)  # The previous contender's threads spin for a while before they sleep.
            timer(call)
            end = time.perf_counter() + turn
            times[name].append(timer(call))
            while time.perf_counter() < end:
                times[name].append(timer(call))
        medians = {name: statistics.median(each) for name, each in times.items()}
        if whole_call or not self.on_gpu:
            return medians
        whole = self.compare(calls, whole_call=True)
        return {name: DeviceSeconds(medians[name], whole[name]) for name in calls}

    def seconds(self, call):
        return self.compare({"call": call})["call"]

    def _wall_seconds(self, call):
        synchronize = torch.cuda.synchronize if self.on_gpu else lambda: None
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        return time.perf_counter() - start

    def _device_seconds(self, call):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # This empties the L2 cache, and keeps the GPU busy while Python queues the call. It only reads:
        # the call would have to write back the lines that a fill left behind.
        self._flush.sum()
        start.record()
        call()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3

    @functools.cached_property
    def _flush(self):
        return torch.zeros(512 << 20, device=self.device)

    @functools.cached_property
    def bandwidth(self):
        """Bytes read plus written per second, in a copy much larger than the caches."""
        source = self.normal(1 << (16 if self.tiny else 26))
        target = torch.empty_like(source)
        rate = 2 * source.nbytes / self.seconds(lambda: target.copy_(source))
        self.report("ceiling", "copy", GB_per_s=rate / 1e9)
        return rate

    def _measure_flops(self, dtype):
        size = 64 if self.tiny else 8192 if self.on_gpu else 2048
        a = self.ours(self.normal(size, size, dtype=dtype))
        b = self.ours(self.normal(size, size, dtype=dtype))
        rate = 2 * size**3 / self.seconds(lambda: a @ b)
        self.report("ceiling", f"dense product, {name_of(dtype)}", GFLOP_per_s=rate / 1e9)
        return rate

    @functools.cached_property
    def _flops(self):
        return functools.cache(self._measure_flops)

    def floor(self, nbytes, flops=0, dtype=torch.float32):
        """The roofline: the longer of moving the bytes and doing the operations, at the measured ceilings."""
        dtype = dtype if self.has_bfloat16 else torch.float32
        return max(nbytes / self.bandwidth, flops and flops / self._flops(dtype))

    def report(self, group, name, **figures):
        self.rows.append({"group": group, "name": name, **figures})
        shown = (
            f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
            for key, value in figures.items()
        )
        print(f"{group:22} {name:44}", "  ".join(shown), flush=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps({**self.machine, "rows": self.rows}, indent=1), encoding="utf-8")

    def report_times(self, group, name, seconds, **figures):
        whole = {
            f"{key}_whole_call": t.whole_call for key, t in seconds.items() if isinstance(t, DeviceSeconds)
        }
        self.report(group, name, **{f"{key}_ms": t * 1e3 for key, t in (seconds | whole).items()}, **figures)

    def target(self, name, value, at_least=-np.inf, at_most=np.inf):
        """Record a figure beside its target. A miss is reported, and is no failure of the run."""
        met = bool(at_least <= value <= at_most)
        goal = f">= {at_least}" if at_most == np.inf else f"<= {at_most}"
        self.report("target", name, measured=float(value), target=goal, met=met)
        if not met:
            self.missed.append(name)


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def processor_name():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next(
        (line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine()
    )
