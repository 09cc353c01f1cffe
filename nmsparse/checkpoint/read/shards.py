"""One safetensors file: reading it an entry at a time, and making its header."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from ..._core import arrays
from ...packed import headers
from .files import CHUNK_BYTES

SUFFIX = ".safetensors"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
PICKLE_ADVICE = (
    "pickles can run code and are never loaded; if you trust the model, convert it to safetensors by "
    "loading it and calling save_pretrained"
)

_DTYPES = {"BOOL": "bool", "BF16": arrays.BFLOAT16} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind, sizes in (("float", (16, 32, 64)), ("int", (8, 16, 32, 64)), ("uint", (8, 16, 32, 64)))
    for bits in sizes
}
_METADATA = "__metadata__"
_LENGTH_BYTES = 8  # the file opens with its header's length, which is padded to a multiple of this
_LFS_MAGIC = b"version https://git-lfs"
_PICKLE_MAGICS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


class Slot(NamedTuple):
    """What a header says of an array, apart from its place."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Entry:
    """An array in a file, from the byte `start` on. Reading all of it checks its `crc`, if it has one."""

    slot: Slot
    path: Path
    start: int
    crc: int | None

    @property
    def is_float(self) -> bool:
        return arrays.is_float(_DTYPES.get(self.slot.dtype))

    def read(self) -> np.ndarray:
        """Unlike a memory map, the array stops counting as memory once dropped."""
        name, dtype, shape, nbytes = self.slot
        if dtype not in _DTYPES:
            raise ValueError(f"{name!r} in {self.path} has the dtype {dtype}, which cannot be computed with")
        values = np.empty(nbytes, np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.start)
            self._require_whole(file.readinto(values.data) == nbytes)
        if self.crc is not None:
            headers.require_crc(headers.crc_of(values), self.crc, name, self.path)
        return values.view(arrays.bfloat16() if dtype == "BF16" else _DTYPES[dtype]).reshape(shape)

    def chunks(self, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        crc = 0
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.slot.nbytes, size):
                wanted = min(size, self.slot.nbytes - done)
                chunk = file.read(wanted)
                self._require_whole(len(chunk) == wanted)
                yield chunk
                crc = 0 if self.crc is None else zlib.crc32(chunk, crc)
        headers.require_crc(crc, self.crc, self.slot.name, self.path)

    def _require_whole(self, is_whole: bool) -> None:
        if not is_whole:
            raise ValueError(f"{self.path} was cut short while it was being read")


@dataclass(frozen=True)
class Shard:
    """A valid safetensors file and its entries, in the order of their bytes."""

    path: Path
    entries: tuple[Entry, ...]
    metadata: dict[str, str] | None
    description: headers.Description


def open_shard(path: Path) -> Shard:
    """Validate a safetensors file and list its entries, reading only the header."""
    with path.open("rb") as file:
        opening = file.read(len(_LFS_MAGIC))
        try:
            # The library checks offsets, shapes and the file's length, but does not tell the offsets.
            with safetensors.safe_open(path, framework="numpy"):
                pass
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} {_diagnosis(opening, error)}") from None
        file.seek(_LENGTH_BYTES)
        header = json.loads(file.read(int.from_bytes(opening[:_LENGTH_BYTES], "little")))
        base = file.tell()
    metadata, entries = header.pop(_METADATA, None), []
    description, crcs = headers.from_metadata(metadata, header, path)
    for name, fields in header.items():
        start, stop = fields["data_offsets"]
        slot = Slot(name, fields["dtype"], tuple(fields["shape"]), stop - start)
        entries.append(Entry(slot, path, base + start, crcs.get(name)))
    return Shard(path, tuple(sorted(entries, key=lambda entry: entry.start)), metadata, description)


def make_slot(name: str, dtype: str, shape: tuple[int, ...]) -> Slot:
    """The slot of an array of floats or integers."""
    bits = int(dtype.lstrip("BFIU"))
    return Slot(name, dtype, shape, math.prod(shape) * bits // 8)


def make_header(slots: Sequence[Slot], metadata: Mapping[str, str] | None) -> tuple[bytes, dict[str, int]]:
    """The opening bytes of a file with these arrays in this order, and the position of each in that file.

    The library writes a file only from arrays that are all in memory at once.
    """
    header: dict[str, object] = {} if metadata is None else {_METADATA: metadata}
    offsets, end = {}, 0
    for name, dtype, shape, nbytes in slots:
        offsets[name], end = end, end + nbytes
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offsets[name], end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    opening = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return opening, {name: len(opening) + offset for name, offset in offsets.items()}


def _diagnosis(opening: bytes, error: Exception) -> str:
    if not opening:
        return "is empty; download it again"
    if opening == _LFS_MAGIC:
        return "is a Git LFS pointer, not the weights; run `git lfs pull`"
    if opening[_LENGTH_BYTES:].startswith(b'{"'):
        return f"is truncated or damaged ({error}); download it again"
    if opening.startswith(_PICKLE_MAGICS):
        return f"is a pickle: {PICKLE_ADVICE}"
    return f"is not a safetensors file, or is truncated ({error})"
