"""The files of a calibrated job: `_models` reads its tensors from them, and its blocks are staged."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from ..._calibration.data.corpus import Corpus, Windows
from ..._calibration.data.text import read_documents
from ..._calibration.fit.blockwise import prune_blocks
from ..._calibration.fit.distillation import distill
from ..._calibration.fit.pruner import Pruner
from ..._calibration.metrics import continuations, divergence
from ..._calibration.phases import COMPARING, DISTILLING, SAMPLING, OnStep, phase, weight_counter
from ..._calibration.pipeline import rehearse, require_causal
from ..._calibration.store import Arrays
from ..._calibration.trace.runner import Runner
from ..._calibration.trace.structure import is_causal
from ..._core import arrays
from ...pruning.layer import Pruned
from ...torch._overrides import State, choose_device
from ..read.match import Match
from ..read.model import open_model, reader
from ..read.source import Checkpoint
from ..saved import SavedArrays
from .assembly import Assembly
from .destination import Destination
from .report import finite
from .writer import FileJob, Measures, write_file


class Calibration:
    """A model's structure and its `corpus`. No weight is read before `stage`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        text: Path | None,
        field: str | None,
        windows: int | None,
        window_length: int | None,
        self_calibration: bool,
        steps: int,
        device: str | None,
    ) -> None:
        self._source, self._steps = checkpoint, steps
        self._device, self._stored = choose_device(device), open_model(checkpoint)
        model = self._stored.model
        self.match = Match(checkpoint, self._stored)
        require_causal(model, self_calibration=self_calibration, distillation=steps)
        self._tokenizer = self._stored.load_tokenizer()
        with closing(read_documents(text, self._tokenizer, field)) if text else nullcontext() as documents:
            self.corpus = Corpus(
                model, self._tokenizer, documents, windows, window_length, self_calibration, steps
            )

    def stage(
        self,
        assembly: Assembly,
        target: Destination,
        settings: tuple[int, int, str, str, bool],
        on_step: OnStep,
    ) -> dict[str, Any]:
        """Do what an interrupted run has left undone, up to the shards. Returns the report's new fields."""
        pruner, store, weights = Pruner(*settings), SavedArrays(target), self.match.weights
        dense = self._stored.runner(reader(self._source.tensors), self._device)
        pruned = self._stored.runner(reader(assembly.tensors), self._device)
        outline = rehearse(dense, self.corpus, weights, pruner, self._steps)
        windows = self.corpus.windows(dense, store, phase(on_step, SAMPLING))
        jobs, distilled_jobs = (
            {block: assembly.block_job(number, names, kind) for number, block, names in self.match.blocks()}
            for kind in ("block", "distilled")
        )
        measures = self._resume(assembly, jobs, store)
        on_tensor = weight_counter(on_step, len(assembly.to_prune) + len(measures), measures)

        def is_staged(name: str) -> bool:
            return any(stored in measures for stored in self.match.stored_names(name))

        def pruned_already(names: Collection[str]) -> State:
            return self._stored.load(reader(assembly.tensors), list(filter(is_staged, names)))

        def on_weight(name: str) -> None:
            for stored in self.match.stored_names(name):
                on_tensor(stored)

        left = {name: weight for name, weight in weights.items() if not is_staged(name)}
        for block, results in prune_blocks(
            dense,
            outline,
            self.corpus.in_groups(windows.calibration),
            left,
            pruner,
            pruned_already,
            on_weight,
        ):
            if self._steps:  # a dense file does not tell a kept zero from a pruned weight
                masks = {name: np.packbits(result.mask.cpu().numpy()) for name, result in results.items()}
                store.save(jobs[block].output.name, masks)
            measures |= self.match.rate(block, results)
            _write(assembly, jobs[block], self.match.as_stored(block, results), measures)
            del results  # before the next block is read
        if self._steps:
            start = {
                name: each
                for block, job in jobs.items()
                for name, each in self._staged(pruned, block, store.load(job.output.name) or {})
            }
            trained = distill(dense, start, windows.training, self._steps, store, phase(on_step, DISTILLING))
            final = {name: Pruned(weight, start[name].mask) for name, weight in trained.items()}
            for block, job in distilled_jobs.items():
                _write(assembly, job, self.match.as_stored(block, final), measures)
        return self._compare(dense, pruned, windows, phase(on_step, COMPARING))

    def _resume(self, assembly: Assembly, jobs: Mapping[str, FileJob], store: SavedArrays) -> Measures:
        """Take the finished blocks up to the first gap: each was calibrated on those before it."""
        measures: Measures = {}
        for job in jobs.values():
            receipt = job.sound_receipt(job.output)
            if not receipt or (self._steps and store.load(job.output.name) is None):
                break
            assembly.take_block(job, receipt)
            for name, fields in receipt["measures"].items():  # the writer counts the zeros anew
                measures[name] = {key: value for key, value in fields.items() if key != "zeros"}
        return measures

    def _staged(self, pruned: Runner, block: str, masks: Arrays) -> Iterator[tuple[str, Pruned]]:
        for name, weight in pruned.load(block, self.match.names_in(block)).items():
            mask = np.unpackbits(masks[name], count=weight.numel()).view(bool).reshape(weight.shape)
            yield name, Pruned(weight, arrays.from_host(mask))

    def _compare(
        self, dense: Runner, pruned: Runner, windows: Windows, on_step: Callable[[int, int], None]
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {"divergence": None}
        on_step(0, 2)
        if len(held_out := windows.held_out):
            moved = {key: finite(value) for key, value in divergence(dense, pruned, held_out).items()}
            fields["divergence"] = moved | {"windows": len(held_out), "window_length": held_out.shape[1]}
        on_step(1, 2)
        if is_causal(dense.model):
            window = (held_out if len(held_out) else windows.calibration)[0]
            fields["continuation"] = continuations(dense, pruned, self._tokenizer, window)
        on_step(2, 2)
        return fields


def _write(assembly: Assembly, job: FileJob, stored: Mapping[str, Pruned], measures: Measures) -> None:
    assembly.take_block(job, write_file(job, lambda tensor: (stored[tensor.name], measures[tensor.name])))
