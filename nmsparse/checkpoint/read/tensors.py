"""How a tensor is stored, dense or packed: its arrays in a file, and how they encode its values."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...packed import encodings, pack
from ...packed.encodings import PackedTensor, bitmap_key
from ...pruning.layer import Pruned, keep
from .shards import Entry, Shard, Slot, make_slot

CONFIG_KEY = "quantization_config"
METADATA_KEY = "nmsparse"  # holds the description where there is no config.json

Encoding = Mapping[str, PackedTensor]
"""The tensors that are packed; all others are dense."""


@dataclass(frozen=True)
class Tensor:
    """A checkpoint's tensor: one entry if it is dense, and its values and bitmap if it has a `packing`."""

    entries: tuple[Entry, ...]
    packing: PackedTensor | None = None

    @property
    def name(self) -> str:
        return self.entries[0].slot.name

    @property
    def dtype(self) -> str:
        return self.entries[0].slot.dtype

    @property
    def is_float(self) -> bool:
        return self.entries[0].is_float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packing.dense_shape if self.packing else self.entries[0].slot.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def slots(self, packing: PackedTensor | None) -> tuple[Slot, ...]:
        """The arrays that store this tensor with that packing."""
        if packing == self.packing:
            return tuple(entry.slot for entry in self.entries)
        return (
            _slots(self.name, self.dtype, packing)
            if packing
            else (make_slot(self.name, self.dtype, self.shape),)
        )

    def read(self) -> np.ndarray:
        """The dense values. A bitmap is checked on the way."""
        if not self.packing:
            return self.entries[0].read()
        values, bitmap = (entry.read() for entry in self.entries)
        return encodings.checked_matrix(
            self.name, self.entries[1].path, self.packing, values, bitmap
        ).to_dense()

    def read_with_mask(self) -> Pruned:
        """The values and the kept positions, which for a dense tensor can only be its nonzeros."""
        values = self.read()
        if not self.packing:
            return keep(values, values != 0)
        bits = np.unpackbits(self.entries[1].read(), axis=1, count=self.packing.shape[1], bitorder="little")
        return Pruned(values, (bits.T if self.packing.transposed else bits).view(bool))


def encode(name: str, pruned: Pruned, packing: PackedTensor | None) -> tuple[np.ndarray, ...]:
    """The arrays for `Tensor.slots`."""
    if not packing:
        return (pruned.weights,)
    w, mask = (array.T if packing.transposed else array for array in pruned)
    try:
        matrix = pack(w, packing.n, packing.m, mask=mask, transposable=packing.transposable, pad=True)
    except ValueError as error:
        turned = ", as (out, in)," if packing.transposed else ""
        cause = str(error).partition(";")[0].removeprefix("mask ")  # its advice is for a caller in Python
        raise ValueError(
            f"{name!r}{turned} {cause}; prune it first, or see --pattern and --ordinary"
        ) from None
    return matrix.values, matrix.bitmap


def described_in(config: Mapping[str, Any], shards: Iterable[Shard], config_path: Path) -> Encoding:
    """The encoding that a configuration and the shards' headers describe."""
    descriptions = [(config[CONFIG_KEY], config_path)] if encodings.is_ours(config.get(CONFIG_KEY)) else []
    for shard in shards:
        if text := (shard.metadata or {}).get(METADATA_KEY):
            try:
                descriptions.append((dict(json.loads(text)), shard.path))
            except (ValueError, TypeError):
                raise ValueError(f"{shard.path} is damaged: its list of packed tensors is not JSON") from None
    return {
        name: packing for each in descriptions for name, packing in encodings.packed_tensors(*each).items()
    }


def decode_entries(shards: Iterable[Shard], encoding: Encoding, where: Path) -> dict[str, Tensor]:
    """The tensors that the shards' entries make up, in order. A bitmap may lie in another shard."""
    entries: dict[str, Entry] = {}
    for entry in (entry for shard in shards for entry in shard.entries):
        name = entry.slot.name
        if entries.setdefault(name, entry) is not entry:
            raise ValueError(f"{name!r} is in both {entries[name].path} and {entry.path.name}; name one file")
    tensors = {name: Tensor((entry,)) for name, entry in entries.items()}
    headers = {name: (entry.slot.dtype, entry.slot.shape) for name, entry in entries.items()}
    for name, packing in encoding.items():
        encodings.check_packed(headers, name, where, packing)
        tensors[name] = Tensor((entries[name], entries[bitmap_key(name)]), packing)
        del tensors[bitmap_key(name)]
    for name, tensor in tensors.items():
        bitmap = entries.get(bitmap_key(name))
        if bitmap and not tensor.packing and (bitmap.slot.dtype, len(bitmap.slot.shape)) == ("U8", 2):
            raise ValueError(
                f"{name!r} in {bitmap.path} is packed, but nothing describes it; name the folder that has "
                "its config.json"
            )
    return tensors


def _slots(name: str, dtype: str, packing: PackedTensor) -> tuple[Slot, Slot]:
    return make_slot(name, dtype, packing.values_shape), make_slot(
        bitmap_key(name), "U8", packing.bitmap_shape
    )
