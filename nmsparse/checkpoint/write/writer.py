"""Writing one safetensors file in given encodings, and verifying it by decoding what was saved."""

import operator
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, as_completed, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..._core.bundle import Pruned
from ..._files.atomic import atomic_file, write_json
from ...packed import headers
from ...packed.encodings import Encoding, describe
from ..read.files import Stamps, checksum, read_json, require_unchanged
from ..read.history import Measures
from ..read.selection import Sparsity
from ..read.shards import Slot, make_header, open_shard
from ..read.tensors import Encodings, Tensor, find_tensors

_outline = operator.attrgetter("name", "dtype", "shape")

Prune = Callable[[Tensor, Sparsity], tuple[Pruned, dict[str, Any]]]
"""Gives a tensor pruned, and the report's fields that rate it."""


@dataclass(frozen=True)
class FileJob:
    """Everything a worker on another machine needs. The file at `receipt` marks the job as done.

    Of `tensors`, those in `sparse` end up with that pattern: by pruning if they are in `to_prune`, and
    else because they have it already. `stamps` has the files that the result depends on.
    A sealed file describes its own encodings, and has a checksum of each array.
    """

    tensors: tuple[Tensor, ...]
    sparse: Mapping[str, Sparsity]
    encodings: Encodings
    stamps: Stamps
    output: Path
    receipt: Path
    metadata: dict[str, str] | None
    to_prune: frozenset[str]
    is_sealed: bool

    def changes(self, tensor: Tensor) -> bool:
        """Whether the tensor is pruned or encoded anew, rather than copied."""
        return tensor.name in self.to_prune or self.encodings.get(tensor.name) != tensor.encoding

    def header(self, slots: Sequence[Slot], crcs: Mapping[str, int]) -> tuple[bytes, dict[str, int]]:
        seal = headers.to_metadata(describe(self.encodings), crcs) if self.is_sealed else {}
        return make_header(slots, (self.metadata or {}) | seal if seal else self.metadata)

    def saved_tensors(self) -> dict[str, Tensor]:
        return find_tensors([open_shard(self.output)], self.encodings, self.output)

    def sound_receipt(self, path: Path) -> dict[str, Any]:
        """An earlier run's receipt if what it wrote is at `path` and unchanged; or {}."""
        try:
            receipt = read_json(self.receipt)
            return receipt if receipt.get("checksum") == checksum(path) else {}
        except (FileNotFoundError, ValueError):
            return {}


def write_file(job: FileJob, prune: Prune, on_tensor: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """Run the job, a tensor at a time, and return its receipt: the checksums, and the `Measures`."""
    slots = [tensor.slots(job.encodings.get(tensor.name)) for tensor in job.tensors]
    # Further parts go last, and those of bytes very last, so that they leave the other arrays aligned.
    further = sorted((slot for own in slots for slot in own[1:]), key=lambda slot: slot.dtype == "U8")
    ordered = [own[0] for own in slots] + further
    stored_crcs = {slot.name: 0 for slot in ordered}
    positions = job.header(ordered, stored_crcs)[1]
    measures: Measures = {name: {} for name in job.sparse}
    decoded_crcs: dict[str, list[int]] = {}

    def chunks_by_slot(tensor: Tensor) -> list[Iterable[bytes | memoryview]]:
        name, encoding = tensor.name, job.encodings.get(tensor.name)
        if not job.changes(tensor):
            return [entry.chunks() for entry in tensor.entries]
        if name in job.to_prune:
            pruned, measures[name] = prune(tensor, job.sparse[name])
        else:
            pruned = tensor.read_pruned()
        if not encoding:
            return [[_bytes_of(pruned.to_dense())]]
        decoded_crcs[name] = _crcs_of(pruned)
        return [[_bytes_of(array)] for array in _encode(name, pruned, encoding)]

    with atomic_file(job.output) as file:
        for tensor, own in zip(job.tensors, slots, strict=True):
            for chunks, slot in zip(chunks_by_slot(tensor), own, strict=True):
                file.seek(positions[slot.name])
                stored_crcs[slot.name] = _write(chunks, file, with_crc=job.is_sealed)
                del chunks  # before the next tensor is read
            if job.changes(tensor):
                on_tensor()
        file.seek(0)
        file.write(job.header(ordered, stored_crcs)[0])
    saved = job.saved_tensors()
    if [*map(_outline, saved.values())] != [*map(_outline, job.tensors)]:
        raise ValueError(f"{job.output} does not hold the source's tensors")
    for name, sparsity in job.sparse.items():
        measures[name] = {"zeros": _verify(saved[name], sparsity, decoded_crcs.get(name))} | measures[name]
    require_unchanged(job.stamps)
    receipt = {"checksum": checksum(job.output), "measures": measures}
    receipt["crcs"] = stored_crcs if job.is_sealed else {}
    write_json(job.receipt, receipt)
    return receipt


def write_files(
    executor: Executor, jobs: Mapping[Path, FileJob], prune: Prune, on_file: Callable[[Path], None]
) -> dict[Path, dict[str, Any]]:
    """`write_file` for each job, on the executor's workers."""
    futures = {executor.submit(write_file, job, prune): key for key, job in jobs.items()}
    try:
        for future in as_completed(futures):
            future.result()
            if not (output := jobs[futures[future]].output).exists():
                raise OSError(f"a worker wrote {output}, but it is not here: storage is not shared")
            on_file(futures[future])
    except Exception:
        wait([future for future in futures if not future.cancel()])  # they still write to the work folder
        raise
    finally:
        for future in futures:
            future.cancel()
    return {key: future.result() for future, key in futures.items()}


def _write(chunks: Iterable[bytes | memoryview], file: BinaryIO, *, with_crc: bool) -> int:
    crc = 0
    for chunk in chunks:
        file.write(chunk)
        crc = zlib.crc32(chunk, crc) if with_crc else 0
    return crc


def _encode(name: str, pruned: Pruned, encoding: Encoding) -> list[np.ndarray]:
    try:
        parts = encoding.encode(pruned)
    except ValueError as error:
        turned = ", as (out, in)," if encoding.transposed else ""
        cause = str(error).partition(";")[0].removeprefix("mask ")  # its advice is for a caller in Python
        raise ValueError(
            f"{name!r}{turned} {cause}; prune it first, or see --pattern and --ordinary"
        ) from None
    return [parts[part] for part in encoding.parts()]


def _verify(tensor: Tensor, sparsity: Sparsity, crcs: list[int] | None) -> int:
    """Check a saved tensor's pattern and, given `crcs`, that it decodes to them. Counts its zeros."""
    where = f"{tensor.name!r} as saved in {tensor.entries[0].path}"
    pruned = tensor.read_pruned() if crcs else None
    values = pruned.weight if pruned else tensor.read_sparse()
    if not sparsity.holds_in(values):
        raise ValueError(f"{where} is not {sparsity.scheme}")
    if pruned and _crcs_of(pruned) != crcs:
        raise ValueError(f"{where} does not unpack to the weights that were packed")
    return values.size - int(np.count_nonzero(values.view(f"u{values.itemsize}")))


def _crcs_of(pruned: Pruned) -> list[int]:
    return [headers.crc_of(array) for array in pruned.arrays().values() if array is not pruned.mask]


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.ravel().view(np.uint8).data
