"""Whole layers and models on a GPU: training on Sparse Tensor Cores, and a calibrated prune."""

import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import nmsparse.torch as nmt
from nmsparse import cli
from tests.benchmarks.kronecker import assert_close

# The shapes of Llama 3.2 1B.
LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}
WORDS = 400_000


def forward_and_backward(layer, x, dy):
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], dy)


def run_sparse_linear(bench):
    """``TransposableSparseLinear`` at 2:4 beside ``nn.Linear``, around the size from which it should gain."""
    sizes = [(64, 8)] if bench.tiny else [(2048, 8192), (4096, 4096), (8192, 1024), (8192, 8192)]
    for size, batch in sizes:
        dense = torch.nn.Linear(size, size, bias=False, device=bench.device, dtype=torch.bfloat16)
        ours, kept = (nmt.TransposableSparseLinear.from_dense(dense) for _ in range(2))
        kept.keep_compressed = True
        dense.weight = torch.nn.Parameter(ours.weight.detach().clone())
        x, dy = (bench.normal(batch, size, dtype=torch.bfloat16) for _ in range(2))
        layers = {"ours": ours, "keep_compressed": kept, "dense": dense}
        calls = {
            name: partial(forward_and_backward, each, x.requires_grad_(), dy) for name, each in layers.items()
        }
        for name in "ours", "keep_compressed":
            for found, expected in zip(calls[name]()[:2], calls["dense"]()[:2], strict=True):
                assert_close(found, expected)
        times = bench.compare(calls)
        bench.report_times("2:4 training", f"{size}x{size}, batch {batch}", times)
    bench.target("TransposableSparseLinear 2:4: dense / ours", times["dense"] / times["ours"], at_least=1)


def run_prune(bench):
    """``nmsparse prune`` with calibration, on a model of random weights, so that nothing is downloaded."""
    from tests import tiny_models

    with tempfile.TemporaryDirectory() as scratch:
        source, text, pruned = (Path(scratch, name) for name in ("dense", "text.txt", "pruned"))
        with bench.device:
            model = tiny_models.make_model("llama", **{} if bench.tiny else LLAMA_1B).bfloat16()
        weights = model.num_parameters()
        tiny_models.save_model(source, model, max_shard_size="500MB")
        del model
        text.write_text(tiny_models.make_text(1200 if bench.tiny else WORDS))
        options = ["--pattern=8:16", f"--calibration={text}", f"--device={bench.device}", "--packed"]
        if bench.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        assert (
            cli.main(["prune", str(source), str(pruned), *options, *["--window-length=16"] * bench.tiny]) == 0
        )
        seconds = time.perf_counter() - start
        assert cli.main(["check", str(pruned), "--pattern=8:16"]) == 0
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peaks = {"peak_host_GB": host / 1e9} | (
        {"peak_device_GB": peak_device_bytes() / 1e9} if bench.on_gpu else {}
    )
    bench.report("prune", f"calibrated 8:16, Llama of {weights:,} weights", seconds=seconds, **peaks)


def peak_device_bytes():
    """CuPy's pool keeps what it has allocated, so its size is its peak."""
    import cupy

    return torch.cuda.max_memory_allocated() + cupy.get_default_memory_pool().total_bytes()
