"""Writing one safetensors file in a given encoding, and verifying it by decoding what was saved."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..._core import arrays
from ...pruning.layer import Pruned, keep, mask_solver, require_finite
from ..read.files import Stamps, atomic_file, checksum, read_json, require_unchanged, write_json
from ..read.plan import Sparsity
from ..read.shards import make_header, open_shard
from ..read.tensors import Encoding, Tensor, decode_entries, encode

Measures = dict[str, dict[str, Any]]
"""For each sparse tensor, the report's fields that rate it."""

Pruner = Callable[[Tensor], tuple[Pruned, dict[str, Any]]]

_SUM_VALUES = 1 << 16  # stays in cache once widened


@dataclass(frozen=True)
class FileJob:
    """Everything a worker on another machine needs. The file at `receipt` marks the job as done.

    Of `tensors`, those in `sparse` end up with that pattern: by pruning if they are in `to_prune`, and
    else because they have it already. `stamps` has the files that the result depends on.
    """

    tensors: tuple[Tensor, ...]
    sparse: Mapping[str, Sparsity]
    encoding: Encoding
    stamps: Stamps
    output: Path
    receipt: Path
    metadata: dict[str, str] | None
    to_prune: frozenset[str]
    solver: str

    def changes(self, tensor: Tensor) -> bool:
        """Whether the tensor is pruned or encoded anew, rather than copied."""
        return tensor.name in self.to_prune or self.encoding.get(tensor.name) != tensor.packing

    def by_magnitude(self, tensor: Tensor) -> tuple[Pruned, dict[str, float]]:
        sparsity, values = self.sparse[tensor.name], tensor.read()
        before = _total_magnitude(values)
        if not math.isfinite(before):
            require_finite(np, tensor.name, values)
        matrices = sparsity.as_matrices(values)
        mask_of = mask_solver(sparsity.n, sparsity.m, self.solver, sparsity.transposable)
        pruned = keep(matrices, mask_of(matrices))
        retained = _total_magnitude(pruned.weights) / before if before else 1.0
        return Pruned(*map(sparsity.from_matrices, pruned)), {"retained_magnitude": retained}

    def saved_tensors(self, path: Path) -> dict[str, Tensor]:
        return decode_entries([open_shard(path)], self.encoding, path)

    def sound_receipt(self, path: Path) -> dict[str, Any] | None:
        """The receipt of an earlier run of this job, if what it wrote is at `path` and unchanged."""
        try:
            receipt = read_json(self.receipt)
            return receipt if receipt.get("checksum") == checksum(path) else None
        except (FileNotFoundError, ValueError):
            return None


def write_file(
    job: FileJob, pruner: Pruner | None = None, on_tensor: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """Run the job, a tensor at a time, and return its receipt: the file's checksum, and its `Measures`."""
    slots = [tensor.slots(job.encoding.get(tensor.name)) for tensor in job.tensors]
    # Bitmaps go last, so that they leave the other arrays aligned.
    ordered = [own[0] for own in slots] + [slot for own in slots for slot in own[1:]]
    header, positions = make_header(ordered, job.metadata)
    measures: Measures = {name: {} for name in job.sparse}
    dense_crcs = {}
    with atomic_file(job.output) as file:
        file.write(header)
        for tensor, own in zip(job.tensors, slots, strict=True):
            name, packing = tensor.name, job.encoding.get(tensor.name)
            places = [positions[slot.name] for slot in own]
            if not job.changes(tensor):
                _copy(tensor, places, file)
                continue
            if name in job.to_prune:
                pruned, measures[name] = (pruner or job.by_magnitude)(tensor)
            else:
                pruned = tensor.read_with_mask()
            _write(encode(name, pruned, packing), places, file)
            if packing:
                dense_crcs[name] = zlib.crc32(_bytes_of(pruned.weights))
            del pruned
            on_tensor()
    for name, zeros in verify(job, job.output, dense_crcs).items():
        measures[name] = {"zeros": zeros} | measures[name]
    require_unchanged(job.stamps)
    receipt = {"checksum": checksum(job.output), "measures": measures}
    write_json(job.receipt, receipt)
    return receipt


def verify(job: FileJob, path: Path, dense_crcs: Mapping[str, int]) -> dict[str, int]:
    """Decode a written file, check its tensors and their patterns, and count the zeros of the sparse ones.

    `dense_crcs` has the CRC-32 of the values that were packed.
    """
    saved = job.saved_tensors(path)
    expected = [(tensor.name, tensor.dtype, tensor.shape) for tensor in job.tensors]
    if [(tensor.name, tensor.dtype, tensor.shape) for tensor in saved.values()] != expected:
        raise ValueError(f"{path} does not hold the source's tensors")
    zeros = {}
    for name, sparsity in job.sparse.items():
        values = saved[name].read()
        if not sparsity.holds_in(values):
            raise ValueError(f"{name!r} as saved in {path} is not {sparsity}")
        if name in dense_crcs and zlib.crc32(_bytes_of(values)) != dense_crcs[name]:
            raise ValueError(f"{name!r} as saved in {path} does not unpack to the weights that were packed")
        zeros[name] = values.size - int(np.count_nonzero(values.view(f"u{values.itemsize}")))
        del values  # before the next is read
    return zeros


def _copy(tensor: Tensor, places: list[int], file: BinaryIO) -> None:
    for entry, place in zip(tensor.entries, places, strict=True):
        file.seek(place)
        file.writelines(entry.chunks())


def _write(arrays: tuple[np.ndarray, ...], places: list[int], file: BinaryIO) -> None:
    for array, place in zip(arrays, places, strict=True):
        file.seek(place)
        file.write(_bytes_of(array))


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.ravel().view(np.uint8).data


def _total_magnitude(values: np.ndarray) -> float:
    """The sum of |values| / 2^16, scaled so that float32 cannot overflow within a chunk."""
    flat = values.ravel(order="K")
    wide = arrays.accumulator(flat.dtype)
    shares = np.full(_SUM_VALUES, 1 / _SUM_VALUES, wide)
    total = 0.0
    for start in range(0, flat.size, _SUM_VALUES):
        chunk = np.abs(flat[start : start + _SUM_VALUES].astype(wide, copy=False))
        total += float(np.einsum("i,i", chunk, shares[: chunk.size]))
    return total
