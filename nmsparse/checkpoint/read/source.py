"""Opening a checkpoint: one safetensors file, a model folder or a hub name."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...packed.encodings import is_ours
from ...packed.headers import require_one_checkpoint
from . import filenames, hub
from .filenames import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX_SUFFIX, LOCK, REPORT, WORK_FOLDER
from .files import Stamps, read_json, stamp
from .folder import Folder, choose_files, list_files
from .shards import Shard, open_shard
from .tensors import CONFIG_KEY, Tensor, described_in, find_tensors

# With one of these, a configuration is a model's: for transformers, its own code, timm or diffusers.
_MODEL_KEYS = {"model_type", "architectures", "auto_map", "architecture", "_class_name"}


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk. `index`, `side_files` and `left_out` are relative to its folder.

    `stamps` has every file that a job reads or copies, as it was before it was opened. `origin` has the
    report's `source`, and for a model from the hub its `revision` and `commit`.
    """

    path: Path
    shards: tuple[Shard, ...]
    tensors: dict[str, Tensor]
    stamps: Stamps
    config: dict[str, Any] = field(default_factory=dict)
    index: str | None = None
    side_files: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    origin: dict[str, str | None] = field(default_factory=lambda: {"source": None})

    @property
    def is_folder(self) -> bool:
        return self.path.is_dir()

    @property
    def has_config(self) -> bool:
        return CONFIG in self.side_files

    @property
    def is_model(self) -> bool:
        """Whether it is more than bare tensors."""
        return not _MODEL_KEYS.isdisjoint(self.config)

    @property
    def is_part_of_model(self) -> bool:
        """Whether it is a single file in a model's folder."""
        with suppress(OSError, ValueError):
            return not self.is_folder and not _MODEL_KEYS.isdisjoint(read_json(self.path.parent / CONFIG))
        return False

    @property
    def has_adapter(self) -> bool:
        """Whether transformers would load a PEFT adapter on top of these weights."""
        return ADAPTER_CONFIG in self.side_files and ADAPTER_WEIGHTS not in map(self.name_of, self.shards)

    @property
    def report(self) -> Path:
        """Where its report is, if it has one."""
        return filenames.report_path(self.path, is_file=not self.is_folder)

    def require_no_adapter(self, outcome: str) -> None:
        if self.has_adapter:
            raise ValueError(
                f"{self.path} has a PEFT adapter beside the model, so it cannot be {outcome}; merge the "
                f"adapter first with merge_and_unload(), or remove {ADAPTER_CONFIG}"
            )

    def require_unquantised(self) -> None:
        description = self.config.get(CONFIG_KEY)
        if description is not None and not is_ours(description):
            raise ValueError(f"{self.path} is quantised; prune the floating-point model, then quantise it")

    def require_packable(self) -> None:
        self.require_unquantised()
        self.require_no_adapter("packed")

    def name_of(self, shard: Shard) -> str:
        return shard.path.relative_to(self.path).as_posix() if self.is_folder else shard.path.name

    def is_written(self, shard: Shard) -> bool:
        """Whether a job writes this shard: not if it has only further parts of other shards' tensors."""
        return not shard.entries or bool(self.tensors_in(shard))

    def tensors_in(self, shard: Shard) -> list[Tensor]:
        return [self.tensors[entry.slot.name] for entry in shard.entries if entry.slot.name in self.tensors]


def open_checkpoint(source: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Validate the checkpoint at a path or, where there is none, download the hub model of that name."""
    name = os.fspath(source)
    if not name:
        raise ValueError("the checkpoint's path is empty")
    path = Path(name).expanduser().absolute()
    if not path.exists():
        if not hub.is_hub_name(name):
            raise FileNotFoundError(f"{name} does not exist")
        checkpoint = _open_folder(hub.open_repository(name, revision))
        origin = {"source": name, "revision": revision, "commit": checkpoint.path.name}
        return replace(checkpoint, origin={key: value for key, value in origin.items() if value})
    if revision is not None:
        raise ValueError(f"a revision is for a hub name, but {name} is a path on this machine")
    if path.name.endswith(INDEX_SUFFIX):
        path = path.parent
    if not path.is_dir():
        return _open_file(path)
    if any(each.name != LOCK for each in (path / WORK_FOLDER).glob("*")):
        raise ValueError(f"{path} is unfinished; run its `nmsparse` command again to finish it")
    return _open_folder(Folder(path, [name for name in list_files(path) if not name.startswith(WORK_FOLDER)]))


def _open_file(path: Path) -> Checkpoint:
    stamps = {
        file: stamp(file) for file in (path, filenames.report_path(path, is_file=True)) if file.exists()
    }
    shards = (open_shard(path),)
    return Checkpoint(path, shards, find_tensors(shards, described_in({}, shards, path), path), stamps)


def _open_folder(folder: Folder) -> Checkpoint:
    config, index, weight_map, shard_names, side_files, left_out = choose_files(folder)
    for path in folder.get_all([*side_files, *filter(folder.has, [REPORT])]):
        if path.name.endswith("config.json"):
            read_json(path)  # The job's last step reads it, so refuse a damaged one now.
    shards, path = tuple(map(open_shard, folder.get_all(shard_names))), folder.path
    if index:
        _check_index(path / index, weight_map, shards)
    tensors = find_tensors(shards, described_in(config, shards, path / CONFIG), path)
    return Checkpoint(
        path, shards, tensors, dict(sorted(folder.stamps.items())), config, index, side_files, left_out
    )


def _check_index(index: Path, weight_map: dict[str, str], shards: tuple[Shard, ...]) -> None:
    stored = {(entry.slot.name, shard.path.name) for shard in shards for entry in shard.entries}
    for tensor_name, name in weight_map.items():
        if (tensor_name, name) not in stored:
            raise ValueError(f"{index} places {tensor_name!r} in {name}, which does not hold it")
    crcs = {
        entry.slot.name: entry.crc for shard in shards for entry in shard.entries if entry.crc is not None
    }
    require_one_checkpoint(read_json(index), crcs, index)
