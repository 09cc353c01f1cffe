"""The files of a job that runs a model: `_models` reads its tensors from them, and its blocks are staged."""

import math
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import _arrays
from .._models.causal_lm import PrunedLayer, linear_layers, perplexity, prune_blocks
from .._models.runner import choose_device, find_blocks, require_known_tokens
from .._models.stored import StoredModel
from .._models.text import read_documents
from .._models.windows import calibration_windows, describe_windows, evaluation_windows
from ..pruning.layer import Pruned, prune_with_mask
from .assembly import Assembly, Progress, counter
from .encoding import Tensor
from .names import CONFIG
from .plan import Selection
from .source import Checkpoint
from .writer import FileJob, write_file


class Calibration:
    """A model's structure and its calibration windows. No weight is read before `stage_blocks`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        text: Path,
        field: str | None,
        windows: int | None,
        window_length: int | None,
        device: str | None,
    ) -> None:
        self._device, self._stored = choose_device(device), _open_model(checkpoint)
        config, tokenizer = self._stored.config, self._stored.tokenizer
        with closing(read_documents(text, tokenizer, field)) as documents:
            self._windows = calibration_windows(config, tokenizer, documents, windows, window_length)
        self._model_names: dict[str, str] = {}
        self.settings = describe_windows(self._windows)

    def restrict(self, selection: Selection) -> None:
        """Match the chosen tensors to the model's layers, and take the others out of the selection."""
        layers: dict[str, str] = {}
        for name in linear_layers(self._stored.model):
            if name in self._stored.stored_names:  # a weight that blocks share is pruned in the first
                layers.setdefault(self._stored.stored_names[name], name)
        for name in list(selection.chosen):
            if name in layers:
                self._model_names[name] = layers[name]
            elif name in self._stored.converted:
                selection.skip(name, "rearranged by transformers on loading, so it cannot be calibrated")
            else:
                selection.skip(name, "not a linear layer in a block, so it cannot be calibrated")

    def stage_blocks(
        self,
        assembly: Assembly,
        n: int,
        m: int,
        method: str,
        solver: str,
        transposable: bool,
        progress: Progress | None,
    ) -> None:
        """Prune and stage each block that an interrupted run has not left whole."""
        on_layer = counter(progress, len(self._model_names))
        jobs: dict[str, FileJob] = {}
        for number, block in enumerate(find_blocks(self._stored.model)):
            names = [name for name, own in self._model_names.items() if own.startswith(f"{block}.")]
            job = assembly.block_job(number, names)
            # A block was calibrated on those before it, so it counts only if they all do.
            if names and not jobs and (receipt := job.sound_receipt(job.output)):
                assembly.take_block(job, receipt)
                for _ in names:
                    on_layer()
            elif names:
                jobs[block] = job
        if not jobs:
            return
        runner = self._stored.runner(partial(_read, assembly.tensors), self._device)
        prune = partial(prune_with_mask, n=n, m=m, method=method, solver=solver, transposable=transposable)
        pending = {self._model_names[name] for name in assembly.to_prune}
        for block, layers in prune_blocks(runner, self._windows, pending, prune, on_layer):
            assembly.take_block(jobs[block], write_file(jobs[block], partial(self._result, layers)))

    def _result(self, layers: Mapping[str, PrunedLayer], tensor: Tensor) -> tuple[Pruned, dict[str, float]]:
        layer = layers[self._model_names[tensor.name]]
        with _arrays.borrow(weights=layer.weights.cpu(), mask=layer.mask.cpu()) as call:
            return Pruned(*map(np.ascontiguousarray, call.arrays)), {"reconstruction_error": layer.error}


class Evaluation:
    """Perplexity on the first windows of a text file. Made early, so that bad input fails early."""

    def __init__(self, source: Checkpoint, text: Path, field: str | None, device: str | None) -> None:
        self._source, self._device, self._stored = source, choose_device(device), _open_model(source)
        with closing(read_documents(text, self._stored.tokenizer, field)) as documents:
            self._windows = evaluation_windows(self._stored.config, self._stored.tokenizer, documents)
        require_known_tokens(self._windows, self._stored.model)

    def compare(self, pruned: Checkpoint) -> dict[str, Any]:
        """The report's entry, from the two models' tensors as they are on disk."""
        entry = describe_windows(self._windows)
        for when, tensors in (("before", self._source.tensors), ("after", pruned.tensors)):
            runner = self._stored.runner(partial(_read, tensors), self._device)
            value = perplexity(runner, self._windows)
            entry[when] = value if math.isfinite(value) else None
        return entry


def _read(tensors: Mapping[str, Tensor], name: str) -> np.ndarray:
    return tensors[name].read()


def _open_model(checkpoint: Checkpoint) -> StoredModel:
    folder = checkpoint.path
    if not checkpoint.has_config:
        raise ValueError(
            f"running a model needs a folder with {CONFIG} and a tokenizer, which {folder} is not"
        )
    checkpoint.require_no_adapter("run as it is")
    checkpoint.require_unquantised()
    return StoredModel(
        folder, checkpoint.config, {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    )
