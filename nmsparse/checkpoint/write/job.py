"""The steps of `prune_checkpoint`: what was asked for, which tensors that means, and writing them."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._calibration.options import PRUNING, OnStep, Options, phase
from ..._core.extras import needs_extra
from ..._core.name_filter import as_globs
from ..._core.scheme import Scheme
from ...pruning.pruner import Pruner
from ..read.filenames import ADAPTER_WEIGHTS
from ..read.history import Report, read_history
from ..read.selection import select
from ..read.source import Checkpoint
from .assembly import Assembly
from .destination import Destination
from .fingerprint import fingerprint, finished_report

if TYPE_CHECKING:
    from ..read.evaluation import Evaluation


@dataclass(frozen=True)
class Settings:
    """The arguments of `prune_checkpoint` that say how to prune. Those that contradict others are refused."""

    scheme: Scheme
    pruner: Pruner
    options: Options
    packed: bool
    include: Sequence[str]
    exclude: Sequence[str]
    convolutions: bool
    calibration: str | os.PathLike[str] | None
    evaluation: str | os.PathLike[str] | None
    text_field: str | None
    executor: Executor | None

    @property
    def is_calibrated(self) -> bool:
        return self.calibration is not None or self.options.self_calibration

    def __post_init__(self) -> None:
        if not self.is_calibrated:
            if self.options.distill:
                raise ValueError("distillation needs calibration text or self-calibration to train on")
            if (self.options.windows, self.options.window_length) != (None, None):
                raise ValueError("the number and length of calibration windows need calibration text")
        elif self.pruner.method == "magnitude":
            raise ValueError(
                "magnitude pruning uses no calibration text; drop the text or choose another method"
            )
        elif self.executor is not None:
            raise ValueError(
                "calibrated pruning goes block by block on one machine; it takes no executor or scheduler"
            )
        if self.text_field is not None and self.calibration is None and self.evaluation is None:
            raise ValueError("a text field needs calibration or evaluation text to read it from")

    def as_reported(self) -> dict[str, Any]:
        pattern = self.scheme._asdict()
        if_set = {
            "ordinary": not pattern.pop("transposable"),
            "packed": bool(self.packed),
            "distill": self.options.distill,
        }
        globs = {"include": as_globs(self.include), "exclude": as_globs(self.exclude)}
        always = {**pattern, **self.pruner._asdict(), **globs, "convolutions": self.convolutions}
        return always | {name: value for name, value in if_set.items() if value}


class PruningJob:
    """Chooses the tensors and reads any calibration text. Nothing is written before `run`."""

    def __init__(
        self, source: Checkpoint, target: Destination, settings: Settings, name: str, revision: str | None
    ) -> None:
        self._source, self._target, self._settings = source, target, settings
        if settings.packed:
            source.require_packable()
        self._selection = select(
            source, settings.scheme, settings.include, settings.exclude, settings.convolutions
        )
        self._calibrated, reported = None, settings.as_reported()
        if settings.is_calibrated and self._selection.chosen:
            with needs_extra("llm", "calibration"):
                from .staging import CalibratedJob
            text = None if settings.calibration is None else Path(settings.calibration)
            self._calibrated = CalibratedJob(
                source, self._selection, text, settings.text_field, settings.options
            )
            reported["calibration"] = self._calibrated.corpus.settings
        _check_adapter(source)
        self._fields: dict[str, Any] = {
            "job": fingerprint(source, self._selection.chosen, reported),
            "source": name,
            **({"revision": revision} if revision else {}),
            "settings": reported,
            "transformers_consulted": self._calibrated is not None or self._selection.knows_structure,
        }

    def preview(self) -> Report:
        """The report, but for what only pruning can tell."""
        chosen = self._selection.chosen
        assembly = Assembly(
            self._source, self._target, chosen, to_pack=chosen if self._settings.packed else ()
        )
        return assembly.report(self._fields, self._selection.skipped, {})

    def prepare_evaluation(self) -> "Evaluation | None":
        """Ahead of the long work, so that a bad text fails early."""
        settings = self._settings
        if settings.evaluation is None or not self._selection.chosen:
            return None
        with needs_extra("llm", "perplexity"):
            from ..read.evaluation import Evaluation
        return Evaluation(
            self._source, Path(settings.evaluation), settings.text_field, settings.options.device
        )

    def run(self, force: bool, on_step: OnStep | None) -> Report:
        """Write the destination, or finish it, or verify it if it is finished."""
        source, target, settings, chosen = self._source, self._target, self._settings, self._selection.chosen
        self._selection.require_tensors()
        if not force and (report := finished_report(source, target, self._fields["job"])):
            return report
        with target.claim(self._fields["job"], force=force):
            history, fields = read_history(source), dict(self._fields)
            earlier = history.still_sparse(source, but=chosen)
            sparse = earlier | chosen
            assembly = Assembly(
                source, target, sparse, to_pack=sparse if settings.packed else (), to_prune=chosen
            )
            if self._calibrated:
                fields |= self._calibrated.stage(assembly, target, settings.pruner, on_step)
            on_progress = phase(None if self._calibrated else on_step, PRUNING)
            assembly.write_shards(on_progress, settings.pruner.solver, settings.executor)
            runs, ratings = history.as_earlier_runs(earlier)
            fields |= {"earlier_runs": runs} if earlier else {}
            return assembly.publish(fields, self._selection.skipped, ratings)


def _check_adapter(checkpoint: Checkpoint) -> None:
    if ADAPTER_WEIGHTS not in checkpoint.side_files:  # a pickle, which is not copied
        checkpoint.require_no_adapter("pruned")
    elif checkpoint.has_adapter:
        warnings.warn(
            "the PEFT adapter beside the model is copied unpruned, and merging it later would fill in the "
            "zeros; to prune the tuned model, merge it first",
            stacklevel=4,
        )
