"""The output of a job: claimed, filled out of sight, and published when all of it is verified.

Until then everything lives in a work folder under names that no loader looks for:

    job.json         the job's fingerprint
    0.shard          each finished shard, and beside it 0.shard.receipt
    0.block          each calibrated block's tensors, with a receipt, until the shards are made from them
    0.distilled      the same after distillation
    0.NAME.npz       the model's own windows, and the start and state of a distillation
    0.side           each copied side file
    replaced/        what `force` pushed aside; deleted only when the job succeeds
"""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from ..._files.atomic import TEMPORARY_SUFFIX, atomic_file, write_json
from ..read import filenames
from ..read.filenames import (
    CONFIG,
    INDEX_SUFFIX,
    LOCK,
    MAIN_INDEX,
    MAIN_WEIGHTS,
    PICKLED_WEIGHTS,
    WORK_FOLDER,
    report_path,
)
from ..read.files import checksum, read_json, require_unchanged
from ..read.folder import Folder, list_files, read_weight_map
from ..read.history import Report, read_report
from ..read.shards import SUFFIX, Shard
from ..read.source import Checkpoint
from .privacy import public_report

_ADAPTER = (filenames.ADAPTER_CONFIG, filenames.ADAPTER_WEIGHTS, "adapter_model.bin")
_OLD_WEIGHTS = (
    *(MAIN_WEIGHTS, MAIN_INDEX, f"model-*-of-*{SUFFIX}", "tf_model.h5", "flax_model.msgpack"),
    *(PICKLED_WEIGHTS, f"{PICKLED_WEIGHTS}.index.json", "pytorch_model-*-of-*.bin"),
)
_RECEIPT = ".receipt"


class Destination:
    """A folder or, for a path that ends in .safetensors, a single file with its report beside it."""

    def __init__(self, path: str | os.PathLike[str], source: Checkpoint) -> None:
        if not os.fspath(path):
            raise ValueError("the destination's path is empty")
        self.path = Path(path).expanduser().resolve()
        self._source = source
        self._is_file = Path(path).suffix == SUFFIX and not self.path.is_dir()
        if self._is_file:  # a link in its place is replaced, not written through
            self.path = Path(path).expanduser().parent.resolve() / Path(path).name
        self.report = report_path(self.path, is_file=self._is_file)
        beside = Path(f"{self.path}.{WORK_FOLDER}")
        self._work = beside if self._is_file else self.path / WORK_FOLDER
        self._job = self._work / "job.json"
        self._check_kind()
        self._check_source_is_safe()

    def staged(self, number: int, kind: str = "shard") -> Path:
        return self._work / f"{number}.{kind}"

    def receipt(self, number: int, kind: str = "shard") -> Path:
        return self._work / f"{number}.{kind}{_RECEIPT}"

    def published(self, shard: Shard) -> Path:
        return self.path if self._is_file else (self.path / self._source.name_of(shard)).with_suffix(SUFFIX)

    def name_of(self, published: Path) -> str:
        return published.relative_to(self.report.parent).as_posix()

    def finished_job(self) -> str | None:
        """The fingerprint of the job that was finished here, if any."""
        return None if self._job.exists() else _fingerprint_in(self.report)

    @contextmanager
    def claim(self, fingerprint: str, *, force: bool) -> Iterator[None]:
        """Hold the destination for this job, resuming it if it was interrupted."""
        if not force:
            self._refuse_others_work(fingerprint)
        self._work.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._work / LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(f"another process is writing {self.path}") from None
        try:
            if _fingerprint_in(self._job) != fingerprint:
                self._start_afresh(fingerprint)
            for leftover in self._work.glob(f"*{TEMPORARY_SUFFIX}"):
                leftover.unlink()
            yield
        except BaseException as error:
            if not self._holds_work():
                self._give_up()
            elif isinstance(error, ValueError):
                error.add_note(f"{self.path} is unfinished; after mending the cause, pass --force")
            else:
                error.add_note(f"{self.path} is unfinished, and the same command will finish it")
            raise
        finally:
            lock.release()
            if not self._job.exists():  # On Windows, an open lock has kept its folder from being removed.
                self._remove_empty_folders()

    def stage_side_files(self, rewritten: Mapping[str, bytes]) -> dict[str, Any]:
        """Copy the source's other files, or write their `rewritten` content. Returns their checksums."""
        checksums = {}
        for number, name in enumerate(self._source.side_files):
            with atomic_file(self.staged(number, "side")) as file:
                if name in rewritten:
                    file.write(rewritten[name])
                else:
                    with (self._source.path / name).open("rb") as original:
                        shutil.copyfileobj(original, file)
            checksums[name] = checksum(self.staged(number, "side"))
        return checksums

    def publish(self, report: Report) -> Report:
        """Move everything into place. What makes the folder a model goes last, after all that can fail."""
        require_unchanged(self._source.stamps)
        side_files = enumerate(self._source.side_files)
        moves = [(self.staged(number, "side"), self.path / name) for number, name in side_files]
        for number, shard in enumerate(self._source.shards):
            if self.staged(number).exists():  # else an interrupted run has moved it
                moves.append((self.staged(number), self.published(shard)))
        for _, final in moves:
            final.parent.mkdir(parents=True, exist_ok=True)
        write_json(self._work / "report.json", public_report(report))
        moves.sort(key=lambda move: (move[1] == self.path / CONFIG, move[1].name.endswith(INDEX_SUFFIX)))
        for staged, final in [*moves, (self._work / "report.json", self.report)]:
            staged.replace(final)
        shutil.rmtree(self._work / "replaced", ignore_errors=True)
        self._job.unlink()  # from here on the job is finished
        self.remove_work_folder()
        return self.read_report()

    def read_report(self) -> Report:
        """The stored one, with the names of the files that were left out, which only the user may see."""
        return read_report(self.report) | {"left_out_files": list(self._source.left_out)}

    def rewrite_report(self, report: Report) -> None:
        write_json(self.report, public_report(report))

    def remove_work_folder(self) -> None:
        shutil.rmtree(self._work, ignore_errors=True)

    def _check_kind(self) -> None:
        if self._is_file and self._source.is_folder:
            raise ValueError(
                f"the source is a folder, so the destination must be one too, not {self.path.name}"
            )
        if not self._is_file and self.path.exists() and not self.path.is_dir():
            raise FileExistsError(f"{self.path} is a file; name a folder, or a file that ends in {SUFFIX}")
        for path in self._written():
            if path.is_dir() and not path.is_symlink():
                raise FileExistsError(f"{path} is a folder, which not even --force replaces")

    def _check_source_is_safe(self) -> None:
        source = self._source
        inputs = [source.path, *(shard.path for shard in source.shards)]
        inputs += [source.path / name for name in source.side_files]
        # A link is endangered both where it stands and where it points.
        places = {place for path in inputs for place in (path.resolve(), path.parent.resolve() / path.name)}
        holds_source = any(place.is_relative_to(self.path) for place in places)
        if holds_source or self.path.is_relative_to(source.path.resolve()):
            raise ValueError(
                f"{self.path} overlaps the source, which is never written; name another destination"
            )
        for name in [*source.side_files, *map(source.name_of, source.shards if source.is_folder else ())]:
            if not (self.path / name).parent.resolve().is_relative_to(self.path):
                raise ValueError(f"{(self.path / name).parent} is a link that leads out of the destination")

    def _refuse_others_work(self, fingerprint: str) -> None:
        if _fingerprint_in(self._job) == fingerprint:
            return
        if self._job.exists() and (self._holds_work() or (self._work / "replaced").exists()):
            content = "an unfinished job with other settings or another source"
        elif self.report.exists():
            content = "the result of a job with other settings or another source"
        elif self._is_occupied():
            content = "something else"
        else:
            return
        raise FileExistsError(
            f"{self.path} already holds {content}; name another destination, or pass --force"
        )

    def _holds_work(self) -> bool:
        return any(self._work.glob(f"*{_RECEIPT}"))

    def _is_occupied(self) -> bool:
        if self._is_file:
            return os.path.lexists(self.path)
        return self.path.exists() and any(path != self._work for path in self.path.iterdir())

    def _start_afresh(self, fingerprint: str) -> None:
        for stale in [self._job, *self._work.glob("[0-9]*")]:
            stale.unlink(missing_ok=True)
        for path in self._in_the_way():
            if os.path.lexists(path):
                aside = self._work / "replaced" / path.relative_to(self._work.parent)
                aside.parent.mkdir(parents=True, exist_ok=True)
                path.replace(aside)
        write_json(self._job, {"job": fingerprint})

    def _written(self) -> list[Path]:
        side_files = [] if self._is_file else [self.path / name for name in self._source.side_files]
        return [self.report, *side_files, *map(self.published, self._source.shards)]

    def _in_the_way(self) -> list[Path]:
        """The files that we write, and those of an older model, which a loader would take for ours."""
        older = [] if self._is_file else [path for glob in _ADAPTER for path in self.path.glob(glob)]
        older += self._older_model() if self._source.is_folder else ()
        paths = self._written() + [path for path in older if not path.is_dir()]
        # What makes the folder a model goes first.
        return sorted(paths, key=lambda path: (path != self.report, path.name != CONFIG))

    def _older_model(self) -> Iterator[Path]:
        """What a loader reads, and whatever else an earlier job wrote here and nobody has changed."""
        yield from (path for glob in _OLD_WEIGHTS for path in self.path.glob(glob))
        with suppress(FileNotFoundError, ValueError):
            yield from (self.path / name for name in set(read_weight_map(self.path / MAIN_INDEX).values()))
        written = {}
        with suppress(FileNotFoundError, ValueError, TypeError):
            written = dict(read_json(self.report).get("files", {}))
        names = list_files(self.path)
        parts = Folder(self.path, names).parts()
        for name in names:
            path = self.path / name
            if path.is_file() and (
                filenames.is_loaded(name, parts) or (name in written and checksum(path) == written[name])
            ):
                yield path

    def _give_up(self) -> None:
        """With no work to keep, put things back as they were, so that the next command needs no force."""
        replaced = self._work / "replaced"
        for parent, _, names in os.walk(replaced):
            for aside in (Path(parent, name) for name in names):
                aside.replace(self._work.parent / aside.relative_to(replaced))
        self.remove_work_folder()

    def _remove_empty_folders(self) -> None:
        """Either call fails if another run has come to use the folder."""
        with suppress(OSError):
            if self._work.exists():
                (self._work / LOCK).unlink(missing_ok=True)
                self._work.rmdir()
            if not self._is_file:
                self.path.rmdir()


def _fingerprint_in(path: Path) -> str | None:
    try:
        return read_json(path).get("job")
    except (FileNotFoundError, ValueError):
        return None
