"""Pruning a checkpoint on disk into a new one."""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, as_completed, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._checks import check_pattern
from .._extras import needs_extra
from ..pruning.layer import choose_method
from .destination import Destination
from .files import write_json
from .plan import Plan, make_plan
from .report import make_report, read_report
from .rewrite import Measures, ShardJob, rewrite_shard, verify_saved
from .source import Checkpoint, open_checkpoint, read_json

if TYPE_CHECKING:
    from .language_model import Calibration


def prune_checkpoint(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    n: int,
    m: int,
    *,
    method: str | None = None,
    solver: str = "exact",
    calibration: str | os.PathLike[str] | None = None,
    evaluation: str | os.PathLike[str] | None = None,
    windows: int | None = None,
    window_length: int | None = None,
    device: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    convolutions: bool = False,
    force: bool = False,
    dry_run: bool = False,
    executor: Executor | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Write a copy of a safetensors checkpoint with transposable N:M weights, and return its report.

    `source` is a file, a model folder or a hub name, and is never written. An interrupted job is
    finished by calling again with the same arguments; anything else at `destination` is refused
    unless `force` is set. `dry_run` writes nothing and reports what would be pruned.

    Pruning is by magnitude, a tensor at a time, unless `calibration` names a text file: then
    `method`, `windows`, `window_length` and `device` are those of `nmsparse.prune_model`.
    `evaluation` names a text file on which perplexity is measured before and after.
    `include` and `exclude` are globs on tensor names. Magnitude pruning submits one job per shard
    to `executor`, whose workers must see both paths. `progress(done, total)` counts tensors.
    """
    n, m = check_pattern(n, m)
    method = choose_method(method, solver, "calibration text", is_calibrated=calibration is not None)
    _check_options(method, calibration, executor, windows, window_length)
    checkpoint = open_checkpoint(source)
    target = Destination(destination, checkpoint)
    plan = make_plan(checkpoint, m, include, exclude, convolutions)
    settings: dict[str, Any] = {"n": n, "m": m, "method": method, "solver": solver}
    settings |= {"include": _as_list(include), "exclude": _as_list(exclude), "convolutions": convolutions}

    calibrator = None
    if calibration is not None and plan.layouts:
        with needs_extra("llm", "calibration"):
            from .language_model import Calibration
        calibrator = Calibration(checkpoint, Path(calibration), windows, window_length, device)
        calibrator.restrict(plan)
        settings["calibration"] = calibrator.settings
    fingerprint = _fingerprint(checkpoint, plan, settings)
    description = {"job": fingerprint, "source": os.fspath(source), "settings": settings}
    if dry_run:
        return make_report(checkpoint, plan, description, {})
    plan.require_tensors()

    evaluator = None
    if evaluation is not None:
        with needs_extra("llm", "perplexity"):
            from .language_model import Evaluation
        evaluator = Evaluation(checkpoint, Path(evaluation), device)

    jobs = _make_jobs(checkpoint, plan, target, n, m, solver)
    if target.is_finished(fingerprint) and not force:
        report = _verify_finished(jobs, target, checkpoint)
    else:
        with target.claim(fingerprint, force=force):
            measures = _run_jobs(jobs, target, calibrator, method, executor, progress)
            report = make_report(checkpoint, plan, description, measures)
            target.publish(report)
    del calibrator  # and its model, before another is loaded
    if evaluator is not None:
        report["perplexity"] = evaluator.compare(open_checkpoint(target.path))
        write_json(target.report, report)
    return report


def _check_options(
    method: str,
    calibration: object,
    executor: Executor | None,
    windows: int | None,
    window_length: int | None,
) -> None:
    if calibration is None and (windows, window_length) != (None, None):
        raise ValueError("the number and length of calibration windows need calibration text")
    if calibration is not None and method == "magnitude":
        raise ValueError("magnitude pruning uses no calibration text; drop the text or choose another method")
    if calibration is not None and executor is not None:
        raise ValueError(
            "calibrated pruning goes block by block on one machine; it takes no executor or scheduler"
        )


def _as_list(globs: Sequence[str]) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


def _fingerprint(checkpoint: Checkpoint, plan: Plan, settings: dict[str, Any]) -> str:
    """Identifies a job: these settings, on these tensors of these very files."""
    stats = {shard.path.name: shard.path.stat() for shard in checkpoint.shards}
    files = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
    place = os.fspath(checkpoint.path.resolve())
    return hashlib.sha256(json.dumps([place, files, plan.layouts, settings]).encode()).hexdigest()


def _make_jobs(
    checkpoint: Checkpoint, plan: Plan, target: Destination, n: int, m: int, solver: str
) -> list[ShardJob]:
    jobs = []
    for number, shard in enumerate(checkpoint.shards):
        layouts = {t.name: plan.layouts[t.name] for t in shard.tensors if t.name in plan.layouts}
        jobs.append(ShardJob(shard, layouts, n, m, solver, target.staged(number), target.receipt(number)))
    return jobs


def _verify_finished(jobs: list[ShardJob], target: Destination, checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        for job in jobs:
            verify_saved(job, target.published(job.shard))
        for name in checkpoint.side_files:
            (target.path / name).stat()
    except (FileNotFoundError, ValueError) as error:
        raise FileExistsError(
            f"{target.path} has changed since it was written ({error}); pass --force"
        ) from None
    target.remove_work_folder()  # a kill in the job's last moment leaves an empty one
    return read_report(target.report)


def _find_completed(job: ShardJob, target: Destination) -> Path | None:
    """The sound output that an interrupted run left for this job, if any."""
    saved = job.output if job.output.exists() else target.published(job.shard)
    if not job.receipt.exists():
        return None
    try:
        verify_saved(job, saved)
    except (FileNotFoundError, ValueError):
        return None
    return saved


def _run_jobs(
    jobs: list[ShardJob],
    target: Destination,
    calibrator: "Calibration | None",
    method: str,
    executor: Executor | None,
    progress: Callable[[int, int], None] | None,
) -> Measures:
    measures: Measures = {}
    done, total = itertools.count(1), sum(len(job.layouts) for job in jobs)

    def on_tensor() -> None:
        if progress:
            progress(next(done), total)

    def collect(shard_measures: Measures) -> None:
        measures.update(shard_measures)
        for _ in shard_measures:
            on_tensor()

    completed, pending = [], []
    for job in jobs:
        if saved := _find_completed(job, target):
            completed.append(saved)
            collect(read_json(job.receipt))
        else:
            pending.append(job)

    if executor is not None:
        _run_on_executor(pending, executor, collect)
    elif calibrator is not None and pending:
        pruner = calibrator.pruner(jobs[0].n, jobs[0].m, method, jobs[0].solver, completed, on_tensor)
        for job in pending:
            measures |= rewrite_shard(job, pruner)
    else:
        for job in pending:
            measures |= rewrite_shard(job, on_tensor=on_tensor)
    return measures


def _run_on_executor(jobs: list[ShardJob], executor: Executor, collect: Callable[[Measures], None]) -> None:
    futures = {executor.submit(rewrite_shard, job): job for job in jobs}
    try:
        for future in as_completed(futures):
            collect(future.result())
            if not futures[future].output.exists():
                raise OSError(
                    f"a worker wrote {futures[future].output}, but it is not here: storage is not shared"
                )
    except Exception:
        wait([future for future in futures if not future.cancel()])  # they still write to the work folder
        raise
    finally:
        for future in futures:
            future.cancel()
