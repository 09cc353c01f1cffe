"""What each file of a packed checkpoint says of itself: its own tensors' description, and checksums."""

import json
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .encodings import Encoding, contents, damaged, is_ours

METADATA_KEY = "nmsparse"

Description = dict[str, Any]


def to_metadata(description: Description, crcs: Mapping[str, int]) -> dict[str, str]:
    """The entry of a header's `__metadata__`. Its length does not depend on the checksums."""
    return {METADATA_KEY: json.dumps(description | {"crc32": {key: f"{crcs[key]:08x}" for key in crcs}})}


def from_metadata(
    metadata: Mapping[str, str] | None, names: Collection[str], where: object
) -> tuple[Description, dict[str, int]]:
    """The inverse of `to_metadata`, for a file with the arrays `names`. Both are empty if it says nothing."""
    try:
        description = dict(json.loads((metadata or {}).get(METADATA_KEY, "{}")))
        crcs = {key: int(crc, 16) for key, crc in dict(description.pop("crc32", {})).items()}
    except (ValueError, TypeError):
        raise ValueError(f"{where} is damaged: its list of packed tensors is not JSON of our form") from None
    if lost := [name for name in crcs if name not in names]:
        raise damaged(lost[0], where, "the file has its checksum, but no array of that name")
    return description, crcs


def crc_of(array: np.ndarray) -> int:
    return zlib.crc32(array.ravel().view(np.uint8).data)


def require_crc(found: int, expected: int | None, name: str, where: object) -> None:
    if expected not in (found, None):
        raise damaged(name, where, "it does not match its checksum; copy or download the file again")


def index_metadata(crcs: Mapping[str, int]) -> dict[str, str]:
    """The entry of an index's `metadata` that ties its shards together: a checksum of their checksums."""
    return {METADATA_KEY: f"{zlib.crc32(json.dumps(crcs, sort_keys=True).encode()):08x}"} if crcs else {}


def require_one_checkpoint(index: Mapping[str, Any], crcs: Mapping[str, int], where: object) -> None:
    """Refuse shards that are each whole, but are not those that the index was written for."""
    noted = index["metadata"].get(METADATA_KEY) if isinstance(index.get("metadata"), dict) else None
    if noted and crcs.keys() == index["weight_map"].keys() and noted != index_metadata(crcs)[METADATA_KEY]:
        raise ValueError(
            f"{where} and its shards are from different checkpoints; copy or download them again"
        )


def reconcile(
    configured: object, config_path: object, by_file: Mapping[Any, Description]
) -> tuple[dict[str, Encoding], dict[str, dict[str, Any]]]:
    """The `contents` of a checkpoint whose configuration has this `quantization_config`.

    Either that or the files' own descriptions will do, and where there are both they must agree.
    """
    tensors: dict[str, Encoding] = {}
    layers: dict[str, dict[str, Any]] = {}
    for path, description in by_file.items():
        if description:
            own_tensors, own_layers = contents(description, path)
            tensors, layers = tensors | own_tensors, layers | own_layers
    if not (isinstance(configured, dict) and is_ours(configured)):
        return tensors, layers
    listed_tensors, listed_layers = contents(configured, config_path)
    own, listed = {**tensors, **layers}, {**listed_tensors, **listed_layers}
    for name in own.keys() | (listed if all(by_file.values()) else ()):
        if own.get(name) != listed.get(name):
            raise ValueError(
                f"{config_path} and the weight files disagree about how {name!r} is stored; if the "
                "configuration is from another checkpoint, delete its quantization_config"
            )
    return listed_tensors, listed_layers
