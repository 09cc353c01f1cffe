"""Pruning a checkpoint on disk into a new one."""

import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from .._calibration.phases import PRUNING, OnStep, check_steps, phase
from .._core.checks import check_pattern
from .._core.extras import needs_extra
from .._core.selection import as_globs
from ..pruning.layer import choose_method
from .read.filenames import ADAPTER_WEIGHTS
from .read.files import write_json
from .read.history import read_history
from .read.plan import select
from .read.source import Checkpoint, open_checkpoint
from .write.assembly import Assembly, Progress
from .write.destination import Destination
from .write.fingerprint import fingerprint, finished_report


def prune_checkpoint(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    n: int,
    m: int,
    *,
    method: str | None = None,
    solver: str = "exact",
    transposable: bool = True,
    packed: bool = False,
    calibration: str | os.PathLike[str] | None = None,
    self_calibration: bool = False,
    distill: int = 0,
    evaluation: str | os.PathLike[str] | None = None,
    text_field: str | None = None,
    windows: int | None = None,
    window_length: int | None = None,
    device: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    convolutions: bool = False,
    revision: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    executor: Executor | None = None,
    progress: Callable[[int, int], None] | None = None,
    on_step: OnStep | None = None,
) -> dict[str, Any]:
    """Write a copy of a safetensors checkpoint with transposable N:M weights, and return its report.

    `source` is a file, a model folder or a hub name, and is never written; `revision` is a hub model's
    branch, tag or commit. An interrupted job is finished by calling again with the same arguments;
    anything else at `destination` is refused unless `force` is set. `dry_run` writes nothing and
    reports what would be pruned. `packed` stores only the kept weights and a bitmap of their places.
    Without `transposable`, the masks are ordinary ones along each layer's inputs.

    Pruning is by magnitude, a tensor at a time, unless `calibration` names a text file or
    `self_calibration` is set: then `method`, `distill`, `windows`, `window_length` and `device` are those of
    `nmsparse.prune_model`, and the report also says how far the model's predictions have moved.
    `evaluation` names a text file on which perplexity is measured before and after.
    If those files hold records, `text_field` names the one field to read.
    `include` and `exclude` are globs on tensor names. Magnitude pruning submits one job per shard
    to `executor`, whose workers must see both paths. `progress(done, total)` counts tensors, and
    `on_step(phase, done, total)` follows every phase of the job.
    """
    n, m = check_pattern(n, m)
    is_calibrated, distill = calibration is not None or self_calibration, check_steps(distill)
    method = choose_method(method, solver, "calibration text", is_calibrated=is_calibrated)
    _check_options(method, is_calibrated, executor, windows, window_length, distill)
    on_step = _both(progress, on_step)
    if text_field is not None and calibration is None and evaluation is None:
        raise ValueError("a text field needs calibration or evaluation text to read it from")
    checkpoint = open_checkpoint(source, revision)
    target = Destination(destination, checkpoint)
    if packed:
        checkpoint.require_packable()
    selection = select(checkpoint, n, m, transposable, include, exclude, convolutions)
    settings: dict[str, Any] = {"n": n, "m": m, "method": method, "solver": solver}
    settings |= {"include": as_globs(include), "exclude": as_globs(exclude), "convolutions": convolutions}
    settings |= {
        name: True for name, is_set in (("ordinary", not transposable), ("packed", packed)) if is_set
    }
    settings |= {"distill": distill} if distill else {}

    calibrator, first_release_settings = None, settings
    if is_calibrated and selection.chosen:
        with needs_extra("llm", "calibration"):
            from .write.staging import Calibration
        text = None if calibration is None else Path(calibration)
        calibrator = Calibration(
            checkpoint, text, text_field, windows, window_length, self_calibration, distill, device
        )
        calibrator.match.restrict(selection)
        first_release_settings = settings | {"calibration": calibrator.corpus.first_release_settings}
        settings["calibration"] = calibrator.corpus.settings
    _check_adapter(checkpoint)
    job: dict[str, Any] = {
        "job": fingerprint(checkpoint, selection.chosen, settings),
        "source": os.fspath(source),
        **({"revision": revision} if revision else {}),
        "settings": settings,
        "transformers_consulted": calibrator is not None or selection.knows_structure,
    }
    if dry_run:
        to_pack = selection.chosen if packed else ()
        return Assembly(checkpoint, target, selection.chosen, to_pack=to_pack).report(
            job, selection.skipped, {}
        )
    selection.require_tensors()

    evaluator = None
    if evaluation is not None:
        with needs_extra("llm", "perplexity"):
            from .evaluation import Evaluation
        evaluator = Evaluation(checkpoint, Path(evaluation), text_field, device)

    report = None if force else finished_report(checkpoint, target, job["job"], first_release_settings)
    if report is None:
        with target.claim(job["job"], force=force):
            history = read_history(checkpoint)
            earlier = history.still_sparse(checkpoint, but=selection.chosen)
            sparse = earlier | selection.chosen
            assembly = Assembly(
                checkpoint,
                target,
                sparse,
                to_pack=sparse if packed else (),
                to_prune=selection.chosen,
                solver=solver,
            )
            if calibrator is not None:
                job |= calibrator.stage(assembly, target, (n, m, method, solver, transposable), on_step)
            assembly.write_shards(executor, None if calibrator else phase(on_step, PRUNING))
            runs, ratings = history.as_earlier_runs(earlier)
            report = assembly.publish(
                job | ({"earlier_runs": runs} if earlier else {}), selection.skipped, ratings
            )
    if evaluator is not None:
        report["perplexity"] = evaluator.compare(open_checkpoint(target.path))
        write_json(target.report, report)
    return report


def _both(progress: Progress | None, on_step: OnStep | None) -> OnStep:
    def report(name: str, done: int, total: int) -> None:
        if progress and name == PRUNING and done:
            progress(done, total)
        if on_step:
            on_step(name, done, total)

    return report


def _check_options(
    method: str,
    is_calibrated: bool,
    executor: Executor | None,
    windows: int | None,
    window_length: int | None,
    distill: int,
) -> None:
    if distill and not is_calibrated:
        raise ValueError("distillation needs calibration text or self-calibration to train on")
    if not is_calibrated and (windows, window_length) != (None, None):
        raise ValueError("the number and length of calibration windows need calibration text")
    if is_calibrated and method == "magnitude":
        raise ValueError("magnitude pruning uses no calibration text; drop the text or choose another method")
    if is_calibrated and executor is not None:
        raise ValueError(
            "calibrated pruning goes block by block on one machine; it takes no executor or scheduler"
        )


def _check_adapter(checkpoint: Checkpoint) -> None:
    if ADAPTER_WEIGHTS not in checkpoint.side_files:  # a pickle, which is not copied
        checkpoint.require_no_adapter("pruned")
    elif checkpoint.has_adapter:
        warnings.warn(
            "the PEFT adapter beside the model is copied unpruned, and merging it later would fill in the "
            "zeros; to prune the tuned model, merge it first",
            stacklevel=3,
        )
