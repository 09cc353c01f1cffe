"""What the files of a model folder are called, and which of them hold its weights."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from .files import read_json
from .shards import PICKLE_ADVICE, PICKLE_SUFFIXES, SUFFIX

CONFIG = "config.json"
INDEX_SUFFIX = f"{SUFFIX}.index.json"
MAIN_WEIGHTS = f"model{SUFFIX}"
MAIN_INDEX = f"model{INDEX_SUFFIX}"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", f"adapter_model{SUFFIX}"
REPORT = "nmsparse.json"
WORK_FOLDER = "nmsparse-unfinished"

# Other copies of the dense weights. Carried over, they could be loaded in place of the pruned ones.
DENSE_COPIES = (
    *(f"*{suffix}" for suffix in PICKLE_SUFFIXES),
    *("*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data", "*.gguf", "*.tflite"),
    *("*.bin.index.json", "*.h5.index.json", "*.msgpack.index.json"),
    *("onnx/*", "openvino/*", "coreml/*", "original/*", "checkpoint-*/*"),
)


def report_path(checkpoint: Path, *, is_file: bool) -> Path:
    return checkpoint.with_suffix(f".{REPORT}") if is_file else checkpoint / REPORT


def is_dense_copy(name: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in DENSE_COPIES)


def named_weights(folder: Path, config: Mapping[str, Any]) -> str | None:
    """The file that the configuration tells transformers to load, if it does."""
    name = config.get("transformers_weights")
    if name is None:
        return None
    path = PurePosixPath(str(name))
    if path.is_absolute() or ".." in path.parts or not path.name.endswith((SUFFIX, INDEX_SUFFIX)):
        advice = f": {PICKLE_ADVICE}" if path.suffix in PICKLE_SUFFIXES else ""
        raise ValueError(
            f"{folder / CONFIG} names the weights {name!r}, which is not a {SUFFIX} file or index "
            f"in its folder{advice}"
        )
    return path.as_posix()


def choose_weights(folder: Path, config: Mapping[str, Any], weight_files: Collection[str]) -> list[str]:
    """One index, or the files with the weights. Those that transformers would load come first."""
    if named := named_weights(folder, config):
        return [named]
    for name in MAIN_WEIGHTS, MAIN_INDEX:
        if name in weight_files:
            return [name]
    indexes = [name for name in weight_files if name.endswith(INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise ValueError(f"{folder} holds several shard indexes ({', '.join(indexes)}); keep one to a folder")
    return indexes or list(weight_files)


def read_weight_map(index: Path) -> dict[str, str]:
    """The name of the shard that holds each tensor."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or not name.endswith(SUFFIX) or re.search(r"[/\\:\0]", name):
            raise ValueError(
                f"{index} names the shard {name!r}, which is not a {SUFFIX} file in its own folder"
            )
    return weight_map
