"""Opening a checkpoint: one safetensors file, a model folder or a hub name."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...packed.encodings import is_ours
from . import filenames, hub
from .filenames import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX_SUFFIX, REPORT, WORK_FOLDER
from .files import Stamps, read_json, stamp
from .shards import PICKLE_ADVICE, PICKLE_SUFFIXES, SUFFIX, Shard, open_shard
from .tensors import CONFIG_KEY, Tensor, described_in, find_tensors


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk. `index`, `side_files` and `left_out` are relative to its folder.

    `stamps` has every file that a job reads or copies, as it was before any of them was opened.
    """

    path: Path
    shards: tuple[Shard, ...]
    tensors: dict[str, Tensor]
    stamps: Stamps
    config: dict[str, Any] = field(default_factory=dict)
    index: str | None = None
    side_files: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()

    @property
    def is_folder(self) -> bool:
        return self.path.is_dir()

    @property
    def has_config(self) -> bool:
        return CONFIG in self.side_files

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
        """Also refuses a configuration that cannot be read."""
        description = read_json(self.path / CONFIG).get(CONFIG_KEY) if self.has_config else None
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
        path = hub.download(name, revision)
    elif revision is not None:
        raise ValueError(f"a revision is for a hub name, but {name} is a path on this machine")
    if path.name.endswith(INDEX_SUFFIX):
        path = path.parent
    return _open_folder(path) if path.is_dir() else _open_file(path)


def _open_file(path: Path) -> Checkpoint:
    stamps = {
        file: stamp(file) for file in (path, filenames.report_path(path, is_file=True)) if file.exists()
    }
    shards = (open_shard(path),)
    return Checkpoint(path, shards, find_tensors(shards, described_in({}, shards, path), path), stamps)


def _open_folder(folder: Path) -> Checkpoint:
    if (folder / WORK_FOLDER).exists():
        raise ValueError(f"{folder} is unfinished; run its `nmsparse` command again to finish it")
    files = _list_files(folder)
    stamps = {name: stamp(folder / name) for name in files if (folder / name).is_file()}
    config: dict[str, Any] = {}
    if CONFIG in stamps:
        with suppress(ValueError):  # only running or packing the model needs it, and those say so
            config = read_json(folder / CONFIG)
    weight_files = [name for name in files if "/" not in name and name.endswith((SUFFIX, INDEX_SUFFIX))]
    chosen = filenames.choose_weights(folder, config, weight_files)
    index = next((name for name in chosen if name.endswith(INDEX_SUFFIX)), None)
    weight_map = filenames.read_weight_map(folder / index) if index else {}
    shard_names = sorted(set(weight_map.values())) or chosen
    if missing := [name for name in shard_names if name not in stamps]:
        raise FileNotFoundError(f"{folder / missing[0]}, which should hold weights, is missing")
    if not shard_names:
        pickles = [name for name in files if name.endswith(PICKLE_SUFFIXES)]
        advice = f", only {pickles[0]}: {PICKLE_ADVICE}" if pickles else ""
        raise ValueError(f"{folder} holds no {SUFFIX} file{advice}")
    shards = tuple(open_shard(folder / name) for name in shard_names)
    if index:
        _check_index(folder / index, weight_map, shards)

    needed = {index, ADAPTER_WEIGHTS if ADAPTER_CONFIG in files else None}
    others = [name for name in files if name not in shard_names and name != REPORT]
    left_out = tuple(
        name
        for name in others
        if name not in stamps
        or (name not in needed and (name in weight_files or filenames.is_dense_copy(name)))
    )
    return Checkpoint(
        folder,
        shards,
        find_tensors(shards, described_in(config, shards, folder / CONFIG), folder),
        {folder / name: stamps[name] for name in stamps if name not in left_out},
        config,
        index,
        tuple(name for name in others if name not in left_out),
        left_out,
    )


def _list_files(folder: Path) -> list[str]:
    """Every file below `folder`, but for hidden ones such as .git. A linked folder counts as one file."""
    files = []
    for parent, folders, leaves in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        leaves += [name for name in folders if Path(parent, name).is_symlink()]
        files += [Path(parent, name) for name in leaves if not name.startswith(".")]
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _check_index(index: Path, weight_map: dict[str, str], shards: tuple[Shard, ...]) -> None:
    stored = {(entry.slot.name, shard.path.name) for shard in shards for entry in shard.entries}
    for tensor_name, name in weight_map.items():
        if (tensor_name, name) not in stored:
            raise ValueError(f"{index} places {tensor_name!r} in {name}, which does not hold it")
