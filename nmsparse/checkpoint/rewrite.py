"""One job: write a shard again with its selected tensors pruned, and verify what was saved."""

import math
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..masks import apply_mask, is_transposable, transposable_mask
from ..pruning.layer import require_finite
from .files import atomic_file, write_json
from .plan import as_matrices, from_matrices
from .shards import Shard, Tensor, open_shard

# A tensor's name and values -> its pruned values, and its reconstruction error if it was calibrated.
Pruner = Callable[[str, np.ndarray], tuple[np.ndarray, float | None]]
Measures = dict[str, dict[str, Any]]

_COPY_BYTES = 1 << 22
_SUM_VALUES = 1 << 16  # stays in cache once widened


@dataclass(frozen=True)
class ShardJob:
    """Everything a worker on another machine needs. The file at `receipt` marks the job as done."""

    shard: Shard
    layouts: dict[str, str]
    n: int
    m: int
    solver: str
    output: Path
    receipt: Path

    def by_magnitude(self, name: str, values: np.ndarray) -> tuple[np.ndarray, None]:
        matrices = as_matrices(values, self.layouts[name])
        mask = transposable_mask(matrices, self.n, self.m, solver=self.solver, check_finite=False)
        return from_matrices(apply_mask(matrices, mask), self.layouts[name]), None


def rewrite_shard(
    job: ShardJob, pruner: Pruner | None = None, on_tensor: Callable[[], None] = lambda: None
) -> Measures:
    """Run the job. Shapes and dtypes do not change, so all else, the header too, is copied as bytes."""
    measures = {}
    with job.shard.path.open("rb") as source, atomic_file(job.output) as output:
        for tensor in job.shard.tensors:
            if tensor.name in job.layouts:
                _copy_until(tensor.start, source, output)
                measures[tensor.name] = _write_pruned(job.shard, tensor, pruner or job.by_magnitude, output)
                source.seek(tensor.stop)
                on_tensor()
        shutil.copyfileobj(source, output, _COPY_BYTES)
    verify_saved(job, job.output)
    write_json(job.receipt, measures)
    return measures


def verify_saved(job: ShardJob, path: Path) -> None:
    """Read a written shard back, and check its header and its pattern along rows and columns."""
    saved = open_shard(path)
    if saved.tensors != job.shard.tensors:
        raise ValueError(f"{path} does not hold the tensors of {job.shard.path}")
    for name in breaking_pattern([saved], job.layouts, job.n, job.m):
        raise ValueError(f"{name!r} as saved in {path} is not transposable {job.n}:{job.m}")


def breaking_pattern(shards: Iterable[Shard], layouts: dict[str, str], n: int, m: int) -> list[str]:
    """The names in `layouts` whose stored values are not transposable N:M."""
    return [
        tensor.name
        for shard in shards
        for tensor in shard.tensors
        if tensor.name in layouts
        and not is_transposable(as_matrices(shard.read(tensor), layouts[tensor.name]), n, m)
    ]


def _copy_until(position: int, source: BinaryIO, output: BinaryIO) -> None:
    while chunk := source.read(min(position - source.tell(), _COPY_BYTES)):
        output.write(chunk)


def _write_pruned(shard: Shard, tensor: Tensor, pruner: Pruner, output: BinaryIO) -> dict[str, Any]:
    values = shard.read(tensor)
    before = _total_magnitude(values)
    if not math.isfinite(before):
        require_finite(np, tensor.name, values)
    pruned, error = pruner(tensor.name, values)
    del values  # a convolution is about to be copied into its stored order
    flat = pruned.ravel()
    output.write(flat.view(np.uint8).data)
    zeros = flat.size - int(np.count_nonzero(flat.view(f"u{flat.itemsize}")))
    if error is not None:
        return {"zeros": zeros, "reconstruction_error": error}
    return {"zeros": zeros, "retained_magnitude": _total_magnitude(flat) / before if before else 1.0}


def _total_magnitude(values: np.ndarray) -> float:
    """The sum of |values| / 2^16, scaled so that float32 cannot overflow within a chunk."""
    flat = values.ravel()
    wide = np.dtype(np.float64 if flat.itemsize == 8 else np.float32)
    shares = np.full(_SUM_VALUES, 1 / _SUM_VALUES, wide)
    total = 0.0
    for start in range(0, flat.size, _SUM_VALUES):
        chunk = np.abs(flat[start : start + _SUM_VALUES].astype(wide, copy=False))
        total += float(np.einsum("i,i", chunk, shares[: chunk.size]))
    return total
