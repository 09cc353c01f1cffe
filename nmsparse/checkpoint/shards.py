"""Reading one safetensors file, a tensor at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors

from .._arrays import BFLOAT16, bfloat16

SUFFIX = ".safetensors"
FLOAT_DTYPES = {"F16": "float16", "BF16": BFLOAT16, "F32": "float32", "F64": "float64"}
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
PICKLE_ADVICE = "pickles can run code and are never loaded; convert the checkpoint to safetensors"

_LENGTH_BYTES = 8  # the file opens with its header's length
_LFS_MAGIC = b"version https://git-lfs"
_PICKLE_MAGICS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


@dataclass(frozen=True)
class Tensor:
    """A tensor's entry in the header; `start` and `stop` are byte positions in the file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Shard:
    """A valid safetensors file and its tensors, in the order of their bytes."""

    path: Path
    tensors: tuple[Tensor, ...]

    def read(self, tensor: Tensor) -> np.ndarray:
        """Read a floating-point tensor. Unlike a memory map, it stops counting as memory once dropped."""
        values = np.empty(tensor.stop - tensor.start, np.uint8)
        with self.path.open("rb") as file:
            file.seek(tensor.start)
            if file.readinto(values.data) != values.size:
                raise ValueError(f"{self.path} was cut short while it was being read")
        dtype = FLOAT_DTYPES[tensor.dtype]
        return values.view(bfloat16() if dtype == BFLOAT16 else dtype).reshape(tensor.shape)


def open_shard(path: Path) -> Shard:
    """Validate a safetensors file and list its tensors, reading only the header."""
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
    header.pop("__metadata__", None)
    tensors = [
        Tensor(name, entry["dtype"], tuple(entry["shape"]), *(base + at for at in entry["data_offsets"]))
        for name, entry in header.items()
    ]
    return Shard(path, tuple(sorted(tensors, key=lambda tensor: tensor.start)))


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
