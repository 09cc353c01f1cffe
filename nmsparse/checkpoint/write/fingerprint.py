"""What makes two runs the same job, and whether a finished job's files are still as it wrote them."""

import hashlib
import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

from ..read.files import checksum
from ..read.plan import Sparsity
from ..read.source import Checkpoint
from .assembly import Assembly
from .destination import Destination
from .report import Report, read_report
from .writer import verify

_SAMPLE_BYTES = 1024


def fingerprint(source: Checkpoint, sparse: Mapping[str, Sparsity], settings: Mapping[str, Any]) -> str:
    """Identifies a job: these settings, on these tensors of these very files.

    Reading every shard would double a job's traffic, so a shard counts by its size, its time and the start
    of each of its arrays. The last tells two models apart whose files were given one time, as in an image.
    """
    samples = {}
    for shard in source.shards:
        starts = (next(entry.chunks(_SAMPLE_BYTES), b"") for entry in shard.entries)
        samples[source.name_of(shard)] = zlib.crc32(b"".join(starts))
    shard_paths = {shard.path for shard in source.shards}
    others = {os.path.relpath(p, source.path): checksum(p) for p in source.stamps if p not in shard_paths}
    return _digest(source, samples, others, sparse, settings)


def finished_report(
    source: Checkpoint, target: Destination, job: str, settings: Mapping[str, Any]
) -> Report | None:
    """The report of this job if it was finished at `target`, after verifying what it wrote.

    `settings` are those that the first release would have had for it.
    """
    found = target.finished_job()
    if found is None or (found != job and not _is_first_release_job(source, target, settings)):
        return None
    report = read_report(target.report)
    try:
        if found == job:
            _verify_checksums(source, target, report)
        else:
            _verify_patterns(source, target, report)
    except (FileNotFoundError, ValueError) as error:
        raise FileExistsError(
            f"{target.path} has changed since it was written ({error}); pass --force"
        ) from None
    target.remove_work_folder()  # a kill in the job's last moment leaves an empty one
    return report


def _digest(source: Checkpoint, *parts: object) -> str:
    shards = {source.name_of(shard): source.stamps[shard.path][:2] for shard in source.shards}
    identity = [os.fspath(source.path.resolve()), shards, *parts]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def _verify_checksums(source: Checkpoint, target: Destination, report: Report) -> None:
    paths = [target.published(shard) for shard in source.shards if source.is_written(shard)]
    for path in paths + [target.path / name for name in source.side_files]:
        if checksum(path) != report.get("files", {}).get(target.name_of(path)):
            raise ValueError(f"{path} does not match its checksum in the report")


def _is_first_release_job(source: Checkpoint, target: Destination, settings: Mapping[str, Any]) -> bool:
    """A report without checksums has a fingerprint of the shards, its own selection and the settings."""
    try:
        report = read_report(target.report)
    except ValueError:
        return False
    layouts = {entry["name"]: entry["layout"] for entry in report["pruned"]}
    return "files" not in report and report["job"] == _digest(source, layouts, settings)


def _verify_patterns(source: Checkpoint, target: Destination, report: Report) -> None:
    n, m = report["settings"]["n"], report["settings"]["m"]
    sparse = {entry["name"]: Sparsity(entry["layout"], n, m, True, False) for entry in report["pruned"]}
    for shard, job in Assembly(source, target, sparse).shard_jobs():
        verify(job, target.published(shard), {})
    for name in source.side_files:
        if checksum(target.path / name) != checksum(source.path / name):
            raise ValueError(f"its {name} is not the source's")
