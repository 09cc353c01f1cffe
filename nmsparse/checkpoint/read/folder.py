"""A model's folder, and which of its files are the model. A file is fetched only once that is settled."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ...packed.encodings import NEEDS_IMPORT, WEIGHTS_KEY
from . import filenames
from .filenames import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX_SUFFIX, MAIN_INDEX, MAIN_WEIGHTS, REPORT
from .files import read_json, stamp
from .shards import PICKLE_ADVICE, PICKLE_SUFFIXES, SUFFIX

_CLASS_NAMED = re.compile(r'"([\w-]+)\.[a-z_]*[A-Z]\w*"')  # in a configuration, as "module.Class"
_MODULE_IMPORTED = re.compile(r"^\s*from \.(?: import )?(\w+)", re.MULTILINE)
_FILE_NAMED = re.compile(r"""["']([\w.-]+\.(?:txt|json|model|tiktoken))["']""")
_PART_LISTED = re.compile(r'"path":\s*"(\w[\w.-]*)"')  # in modules.json
_MODULE_FOLDER = re.compile(r"\d\d?_(Transformer|Pooling|Dense|Normalize)|(query|document)_\d_\w+")


class Folder:
    """The files `names` below `path`. `stamps` has those that were asked for, as they were at first."""

    def __init__(self, path: Path, names: Iterable[str]) -> None:
        self.path, self.stamps = path, dict[Path, tuple[int, int, int]]()
        self.names = sorted(name for name in names if not re.search(r"(^|/)\.", name))  # such as .git

    def __str__(self) -> str:
        return str(self.path)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def get(self, name: str) -> Path:
        self.stamps.setdefault(self.path / name, stamp(self.path / name))
        return self.path / name

    def get_all(self, names: Iterable[str]) -> list[Path]:
        return [*map(self.get, names)]

    def parts(self) -> set[str]:
        """The folders with more of the model: modules of sentence-transformers, or a second tokenizer."""
        folders = {name.partition("/")[0] for name in self.names if "/" in name}
        parts = set(filter(_MODULE_FOLDER.fullmatch, folders))
        if any(name.endswith("processor_config.json") and "/" not in name for name in self.names):
            parts |= {name for name in folders if name.endswith("_tokenizer")}
        if self.has(filenames.MODULES):
            modules = self.get(filenames.MODULES).read_text(encoding="utf-8", errors="replace")
            parts.update(_PART_LISTED.findall(modules))
        return parts


def list_files(path: Path) -> list[str]:
    """Every file below a folder. A linked folder counts as one file."""
    files = []
    for parent, folders, leaves in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        files += [Path(parent, name).relative_to(path).as_posix() for name in leaves + links]
    return files


class ModelFiles(NamedTuple):
    """`weight_map` is the content of `shard_index`. `side_files` are all that a job copies, the index too."""

    config: dict[str, Any]
    shard_index: str | None
    weight_map: dict[str, str]
    shards: list[str]
    side_files: tuple[str, ...]
    left_out: tuple[str, ...]


def choose_files(folder: Folder) -> ModelFiles:
    """Reads only small files, so a model that cannot be whole is refused before its weights are fetched."""
    config = read_json(folder.get(CONFIG)) if folder.has(CONFIG) else {}
    chosen = _choose_weights(folder, config)
    index = next((name for name in chosen if name.endswith(INDEX_SUFFIX)), None)
    weight_map = read_weight_map(folder.get(index)) if index and folder.has(index) else {}
    shards = sorted(set(weight_map.values())) or chosen
    parts = folder.parts()
    _require_weights(folder, shards, parts)

    side = {name for name in folder.names if filenames.is_loaded(name, parts)}
    if broken := sorted(name for name in side if not folder.has(name)):
        raise FileNotFoundError(f"{folder} has only a broken link in place of {', '.join(broken)}")
    side.update(filter(filenames.is_card, folder.names))
    side |= {index} if index else set()
    side |= {filenames.MISTRAL_CONFIG} if shards[0].startswith(filenames.MISTRAL_WEIGHTS) else set()
    side |= {ADAPTER_WEIGHTS} if ADAPTER_CONFIG in side else set()
    side = {name for name in side if folder.has(name) and name not in shards}
    side |= _own_code(folder, [name for name in side if name.endswith(("config.json", filenames.MODULES))])
    left_out = set(folder.names) - side - {*shards, REPORT}
    return ModelFiles(config, index, weight_map, shards, tuple(sorted(side)), tuple(sorted(left_out)))


def _choose_weights(folder: Folder, config: Mapping[str, Any]) -> list[str]:
    """One index, or the files with the weights. Those that transformers would load come first."""
    if (named := config.get(WEIGHTS_KEY)) not in (None, NEEDS_IMPORT):
        path = PurePosixPath(str(named))
        if path.is_absolute() or ".." in path.parts or not path.name.endswith((SUFFIX, INDEX_SUFFIX)):
            advice = f": {PICKLE_ADVICE}" if path.suffix in PICKLE_SUFFIXES else ""
            raise ValueError(
                f"{folder}/{CONFIG} names the weights {named!r}, which is not a {SUFFIX} file or index "
                f"in its folder{advice}"
            )
        return [path.as_posix()]
    files = [name for name in folder.names if filenames.matches(name, (f"*{SUFFIX}", f"*{INDEX_SUFFIX}"))]
    if usual := [name for name in (MAIN_WEIGHTS, MAIN_INDEX) if name in files]:
        return usual[:1]
    indexes = [name for name in files if name.endswith(INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise ValueError(f"{folder} holds several shard indexes ({', '.join(indexes)}); keep one to a folder")
    return indexes or files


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


def _require_weights(folder: Folder, shards: list[str], parts: set[str]) -> None:
    if missing := [name for name in shards if not folder.has(name)]:
        raise FileNotFoundError(f"{folder} is missing {', '.join(missing)}, which should hold weights")
    pickles = [name for name in folder.names if name.endswith(PICKLE_SUFFIXES)]
    if not shards:
        advice = f", only {pickles[0]}: {PICKLE_ADVICE}" if pickles else ""
        raise ValueError(f"{folder} holds no {SUFFIX} file{advice}")
    for name in (name for name in pickles if filenames.is_in_part(name, parts)):
        part, _, leaf = name.rpartition("/")
        if leaf == filenames.PICKLED_WEIGHTS and not folder.has(f"{part}/{MAIN_WEIGHTS}"):
            raise ValueError(f"{folder} has a part of its model only as {name}: {PICKLE_ADVICE}")


def _own_code(folder: Folder, unread: list[str]) -> set[str]:
    """The modules that configurations name, with their imports and vocabularies. They are never run."""
    found: set[str] = set()
    while unread:
        text = folder.get(name := unread.pop()).read_text(encoding="utf-8", errors="replace")
        is_code = name.endswith(".py")
        modules = {f"{stem}.py" for stem in (_MODULE_IMPORTED if is_code else _CLASS_NAMED).findall(text)}
        unread += filter(folder.has, modules - found)
        found.update(filter(folder.has, modules.union(_FILE_NAMED.findall(text) if is_code else ())))
    return found
