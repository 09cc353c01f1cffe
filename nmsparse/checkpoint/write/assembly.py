"""Making a whole checkpoint in an encoding: its shards, index, configuration and report."""

import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

from ...packed import encodings
from ...packed.headers import METADATA_KEY, index_metadata
from ..read.filenames import CONFIG
from ..read.files import read_json
from ..read.history import Measures, Report
from ..read.selection import Sparsity, choose_encodings
from ..read.shards import Shard
from ..read.source import Checkpoint
from ..read.tensors import CONFIG_KEY, Tensor
from .destination import Destination
from .magnitude import by_magnitude
from .privacy import public_metadata, without_paths
from .report import MULTIPLIED_OUT, make_report
from .writer import FileJob, write_file, write_files


class Assembly:
    """The source's tensors as they are to be saved: those in `sparse` have a pattern.

    Those in `to_prune` get their pattern by magnitude, unless a calibrated block supplies them first.
    Those in `to_pack` are packed if they can run so, and all others are dense. A wrapped one that becomes
    dense has no pattern left.
    """

    def __init__(
        self,
        source: Checkpoint,
        target: Destination,
        sparse: Mapping[str, Sparsity],
        *,
        to_pack: Collection[str] = (),
        to_prune: Collection[str] = (),
    ) -> None:
        self._source, self._target = source, target
        self._encodings, self._left_dense = choose_encodings(source, {name: sparse[name] for name in to_pack})
        wrapped = {name for name, sparsity in sparse.items() if sparsity.scheme.wrap}
        self._filled = dict.fromkeys(wrapped - self._encodings.keys(), MULTIPLIED_OUT)
        self._sparse = {name: sparsity for name, sparsity in sparse.items() if name not in self._filled}
        self.tensors, self.to_prune = dict(source.tensors), set(to_prune)
        self._measures: Measures = {}
        self._checksums: dict[str, Any] = {}  # of the files
        self._crcs: dict[str, int] = {}  # of their arrays

    def block_job(self, number: int, names: Iterable[str], kind: str) -> FileJob:
        """The job that stages these tensors, ahead of the shards."""
        staged, receipt = self._target.staged(number, kind), self._target.receipt(number, kind)
        return self._job([self.tensors[name] for name in names], staged, receipt, None)

    def take_block(self, job: FileJob, receipt: Mapping[str, Any]) -> None:
        """From now on, a finished block's tensors are read from its file."""
        self.tensors |= job.saved_tensors()
        self.to_prune -= job.to_prune
        self._measures |= receipt["measures"]

    def shard_jobs(self) -> Iterator[tuple[Shard, FileJob]]:
        for number, shard in enumerate(self._source.shards):
            if self._source.is_written(shard):
                tensors = [self.tensors[tensor.name] for tensor in self._source.tensors_in(shard)]
                paths = self._target.staged(number), self._target.receipt(number)
                yield shard, self._job(tensors, *paths, _others_metadata(shard))

    def write_shards(
        self, on_progress: Callable[[int, int], None], solver: str = "exact", executor: Executor | None = None
    ) -> None:
        """Write each shard that an interrupted run has not left whole."""
        jobs = {self._target.published(shard): job for shard, job in self.shard_jobs()}
        changes = {path: sum(map(job.changes, job.tensors)) for path, job in jobs.items()}
        prune, done, total = partial(by_magnitude, solver), itertools.count(1), sum(changes.values())

        def count(tensors: int = 1) -> None:
            for _ in range(tensors):
                on_progress(next(done), total)

        places = {path: job.output if job.output.exists() else path for path, job in jobs.items()}
        receipts = {path: job.sound_receipt(places[path]) for path, job in jobs.items()}
        pending = {path: job for path, job in jobs.items() if not receipts[path]}
        count(total - sum(changes[path] for path in pending))
        if executor is None:
            receipts |= {path: write_file(job, prune, count) for path, job in pending.items()}
        else:
            receipts |= write_files(executor, pending, prune, lambda path: count(changes[path]))
        for path, receipt in receipts.items():
            self._checksums[self._target.name_of(path)] = receipt["checksum"]
            self._crcs |= receipt.get("crcs", {})
            for name, fields in receipt["measures"].items():
                self._measures[name] = fields | self._measures.get(name, {})

    def publish(self, run: Mapping[str, Any], skipped: Mapping[str, str], ratings: Measures) -> Report:
        """Finish the job. `ratings` has further fields, such as those that earlier runs measured."""
        measures = {name: fields | ratings.get(name, {}) for name, fields in self._measures.items()}
        report = self.report(run, skipped, measures)
        report["bytes"] = {
            "source": sum(self._source.stamps[shard.path][0] for shard in self._source.shards),
            "saved": sum(checksum["bytes"] for checksum in self._checksums.values()),
        }
        files = self._checksums | self._target.stage_side_files(self._rewritten_files())
        report["files"] = dict(sorted(files.items()))
        return self._target.publish(report)

    def report(self, run: Mapping[str, Any], skipped: Mapping[str, str], measures: Measures) -> Report:
        details = {}
        for name in self._sparse:
            details[name] = measures.get(name, {}) | {"packed": name in self._encodings}
            if name in self._left_dense:
                details[name]["dense_because"] = self._left_dense[name]
        return make_report(self._source, run, self._sparse, {**skipped, **self._filled}, details)

    def _job(
        self, tensors: list[Tensor], output: Path, receipt: Path, metadata: dict[str, str] | None
    ) -> FileJob:
        names = [tensor.name for tensor in tensors]
        return FileJob(
            tuple(tensors),
            {name: self._sparse[name] for name in names if name in self._sparse},
            {name: self._encodings[name] for name in names if name in self._encodings},
            self._source.stamps,
            output,
            receipt,
            metadata,
            frozenset(self.to_prune.intersection(names)),
            is_sealed=bool(self._encodings),
        )

    def _rewritten_files(self) -> dict[str, bytes]:
        """The side files that change: by the encodings, or because they note a path of the user's."""
        source, files = self._source, {}
        for name in source.side_files:
            if name == source.index or name.endswith("config.json"):
                before = read_json(source.path / name)
                after = without_paths(before)
                if self._encodings or any(tensor.encoding for tensor in source.tensors.values()):
                    after = {CONFIG: self._config, source.index: self._index}.get(name, dict)(after)
                if after != before:
                    files[name] = json.dumps(after, indent=2).encode() + b"\n"
        return files

    def _config(self, config: dict[str, Any]) -> dict[str, Any]:
        others = {key: value for key, value in config.items() if key != CONFIG_KEY}
        others = encodings.guarded(others, bool(self._encodings))
        return others | ({CONFIG_KEY: encodings.describe(self._encodings)} if self._encodings else {})

    def _index(self, index: dict[str, Any]) -> dict[str, Any]:
        homes = {
            slot: self._source.name_of(shard)
            for shard, job in self.shard_jobs()
            for tensor in job.tensors
            for slot in tensor.slots(self._encodings.get(tensor.name))
        }
        metadata = _carried_over(index["metadata"]) if isinstance(index.get("metadata"), dict) else {}
        metadata |= {"total_size": sum(slot.nbytes for slot in homes)} | index_metadata(self._crcs)
        return index | {
            "metadata": metadata,
            "weight_map": {slot.name: homes[slot] for slot in sorted(homes)},
        }


def _others_metadata(shard: Shard) -> dict[str, str] | None:
    if not shard.metadata:
        return shard.metadata
    return _carried_over(shard.metadata) or None


def _carried_over(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What a header or an index holds beside local paths and our own entry, which is made anew."""
    return public_metadata({key: value for key, value in metadata.items() if key != METADATA_KEY})
