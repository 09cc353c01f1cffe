"""Finding the files of a checkpoint: one safetensors file, a model folder or a hub name."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .shards import PICKLE_ADVICE, PICKLE_SUFFIXES, SUFFIX, Shard, Tensor, open_shard

CONFIG = "config.json"
INDEX_SUFFIX = f"{SUFFIX}.index.json"
REPORT = "nmsparse.json"
WORK_FOLDER = "nmsparse-unfinished"

_MAIN_WEIGHTS = f"model{SUFFIX}"
_MAIN_INDEX = f"model{INDEX_SUFFIX}"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# Other copies of the dense weights. Carried over, they could be loaded in place of the pruned ones.
_DENSE_COPIES = (
    *(f"*{suffix}" for suffix in PICKLE_SUFFIXES),
    *("*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data", "*.gguf", "*.tflite"),
    *("*.bin.index.json", "*.h5.index.json", "*.msgpack.index.json"),
    *("onnx/*", "openvino/*", "coreml/*", "original/*", "checkpoint-*/*"),
)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk. `side_files` and `left_out` are relative to `folder`."""

    path: Path
    shards: tuple[Shard, ...]
    side_files: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()

    @property
    def is_folder(self) -> bool:
        return self.path.is_dir()

    @property
    def has_config(self) -> bool:
        return CONFIG in self.side_files

    def tensors(self) -> Iterator[tuple[Shard, Tensor]]:
        return ((shard, tensor) for shard in self.shards for tensor in shard.tensors)


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Validate the checkpoint at a path or, where there is none, download the hub model of that name."""
    name = os.fspath(source)
    if not name:
        raise ValueError("the checkpoint's path is empty")
    path = Path(name).expanduser().absolute()
    if not path.exists():
        if not _HUB_NAME.fullmatch(name) or name.endswith((SUFFIX, *PICKLE_SUFFIXES)):
            raise FileNotFoundError(f"{name} does not exist")
        path = _download(name)
    if path.name.endswith(INDEX_SUFFIX):
        path = path.parent
    return _open_folder(path) if path.is_dir() else Checkpoint(path, (open_shard(path),))


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an error that names the file."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return content


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, ignore_patterns=list(_DENSE_COPIES)))
    except Exception as error:  # the hub's and its HTTP client's errors share no other base
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name} is no file or folder, and the hub did not supply it: {cause}"
        ) from error


def _open_folder(folder: Path) -> Checkpoint:
    if (folder / WORK_FOLDER).exists():
        raise ValueError(f"{folder} is unfinished; run its `nmsparse prune` command again to finish it")
    files = _list_files(folder)
    weight_files = [name for name in files if "/" not in name and name.endswith((SUFFIX, INDEX_SUFFIX))]
    index = _choose_index(folder, weight_files)
    if index:
        shards = _indexed_shards(folder / index)
    else:
        names = [_MAIN_WEIGHTS] if _MAIN_WEIGHTS in weight_files else weight_files
        shards = tuple(open_shard(folder / name) for name in names)
    if not shards:
        pickles = [name for name in files if name.endswith(PICKLE_SUFFIXES)]
        advice = f", only {pickles[0]}: {PICKLE_ADVICE}" if pickles else ""
        raise ValueError(f"{folder} holds no {SUFFIX} file{advice}")
    _check_names_are_unique(shards)

    shard_names = {shard.path.name for shard in shards}
    others = [name for name in files if name not in shard_names and name != REPORT]
    left_out = tuple(
        name
        for name in others
        if name != index and (name in weight_files or _is_dense_copy(name) or not (folder / name).is_file())
    )
    return Checkpoint(folder, shards, tuple(name for name in others if name not in left_out), left_out)


def _is_dense_copy(name: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in _DENSE_COPIES)


def _list_files(folder: Path) -> list[str]:
    """Every file below `folder`, but for hidden ones such as .git. A linked folder counts as one file."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names += [name for name in folders if Path(parent, name).is_symlink()]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _choose_index(folder: Path, weight_files: list[str]) -> str | None:
    """Prefer the files that transformers would load."""
    if _MAIN_WEIGHTS in weight_files:
        return None
    if _MAIN_INDEX in weight_files:
        return _MAIN_INDEX
    indexes = [name for name in weight_files if name.endswith(INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise ValueError(f"{folder} holds several shard indexes ({', '.join(indexes)}); keep one to a folder")
    return indexes[0] if indexes else None


def _indexed_shards(index: Path) -> tuple[Shard, ...]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or not name.endswith(SUFFIX) or re.search(r"[/\\:\0]", name):
            raise ValueError(
                f"{index} names the shard {name!r}, which is not a {SUFFIX} file in its own folder"
            )
        if not (index.parent / name).is_file():
            raise FileNotFoundError(f"{index} names the shard {name}, which is missing")
    shards = tuple(open_shard(index.parent / name) for name in sorted(set(weight_map.values())))
    stored = {(tensor.name, shard.path.name) for shard in shards for tensor in shard.tensors}
    for tensor_name, name in weight_map.items():
        if (tensor_name, name) not in stored:
            raise ValueError(f"{index} places {tensor_name!r} in {name}, which does not hold it")
    return shards


def _check_names_are_unique(shards: tuple[Shard, ...]) -> None:
    homes: dict[str, Path] = {}
    for shard in shards:
        for tensor in shard.tensors:
            if homes.setdefault(tensor.name, shard.path) != shard.path:
                raise ValueError(
                    f"{tensor.name!r} is in both {homes[tensor.name]} and {shard.path.name}; name one file"
                )
