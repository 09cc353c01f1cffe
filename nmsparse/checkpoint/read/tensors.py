"""A checkpoint's tensors, each made of one array in a file or, if it is compressed, of several."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.bundle import Pruned
from ...masks import apply_mask
from ...packed import encodings, headers
from ...packed.encodings import Encoding
from .shards import Entry, Shard, Slot, make_slot

CONFIG_KEY = "quantization_config"

Encodings = Mapping[str, Encoding]
"""The tensors that are compressed; all others are dense."""


@dataclass(frozen=True)
class Tensor:
    """One entry if it is dense, and else one for each part of its `encoding`."""

    entries: tuple[Entry, ...]
    encoding: Encoding | None = None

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
        return self.encoding.dense_shape if self.encoding else self.entries[0].slot.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def slots(self, encoding: Encoding | None) -> list[Slot]:
        """The arrays that would store this tensor in that encoding."""
        if encoding == self.encoding:
            return [entry.slot for entry in self.entries]
        if encoding is None:
            return [make_slot(self.name, self.dtype, self.shape)]
        keys, parts = encoding.keys(self.name), encoding.parts()
        return [make_slot(keys[part], dtype or self.dtype, shape) for part, (shape, dtype) in parts.items()]

    def read(self) -> np.ndarray:
        """The dense values."""
        return self.read_pruned().to_dense() if self.encoding else self.entries[0].read()

    def read_sparse(self) -> np.ndarray:
        """The values that have the pattern."""
        return self.read_pruned().weight if self.encoding else self.read()

    def read_pruned(self) -> Pruned:
        """A dense tensor's mask can only be its nonzeros."""
        if not self.encoding:
            values = self.read()
            mask = values != 0
            return Pruned(apply_mask(values, mask), mask)
        parts = {part: entry.read() for part, entry in zip(self.encoding.parts(), self.entries, strict=True)}
        try:
            return self.encoding.decode(parts)
        except ValueError as error:
            raise encodings.damaged(self.name, self.entries[-1].path, str(error).partition("; ")[0]) from None


def described_in(config: Mapping[str, Any], shards: Iterable[Shard], config_path: Path) -> Encodings:
    """The encodings that a configuration and the shards' headers describe."""
    by_file = {shard.path: shard.description for shard in shards}
    tensors, layers = headers.reconcile(config.get(CONFIG_KEY), config_path, by_file)
    if layers:
        raise ValueError(
            f"{config_path.parent} has layers that only nmsparse.transformers loads, such as "
            f"{next(iter(layers))!r}; save the model after restore(), or with PackedLinear layers alone"
        )
    return tensors


def find_tensors(shards: Iterable[Shard], described: Encodings, where: Path) -> dict[str, Tensor]:
    """The tensors that the shards' entries make up, in order. One's parts may lie in different shards."""
    entries: dict[str, Entry] = {}
    for entry in (entry for shard in shards for entry in shard.entries):
        name = entry.slot.name
        if entries.setdefault(name, entry) is not entry:
            raise ValueError(f"{name!r} is in both {entries[name].path} and {entry.path.name}; name one file")
    tensors = {name: Tensor((entry,)) for name, entry in entries.items()}
    outlines = {name: (entry.slot.dtype, entry.slot.shape) for name, entry in entries.items()}
    for name, encoding in described.items():
        encoding.check_headers(outlines, name, where)
        keys = list(encoding.keys(name).values())
        tensors[name] = Tensor(tuple(entries[key] for key in keys), encoding)
        for key in keys[1:]:
            del tensors[key]
    for name in tensors:
        if name not in described and encodings.looks_packed(outlines, name):
            raise ValueError(
                f"{name!r} in {entries[name].path} is packed, but nothing describes it; name the folder that "
                "has its config.json"
            )
    return tensors
