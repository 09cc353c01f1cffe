"""Checking that a saved checkpoint, dense or packed, keeps its pattern."""

import os
from collections import deque
from collections.abc import Sequence

from .._core.checks import check_pattern
from .read.history import sparse_tensors
from .read.selection import Sparsity
from .read.source import Checkpoint, open_checkpoint


def check_checkpoint(
    path: str | os.PathLike[str],
    n: int,
    m: int,
    *,
    transposable: bool | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    convolutions: bool = False,
    revision: str | None = None,
) -> dict[str, bool]:
    """For each checked tensor, whether it has at most `n` nonzeros in every group of `m`, both ways.

    The tensors are those that the checkpoint's report lists as pruned, and those that are packed. If there
    are none, or with `include`, `exclude` or `convolutions`, they are those that `prune_checkpoint` would
    select. Having nothing to check is a ValueError, and so is a damaged file.

    A tensor that was given an ordinary mask is checked along its inputs only. `transposable` overrules that.
    """
    pattern = check_pattern(n, m)
    checkpoint = open_checkpoint(path, revision)
    sparse = sparse_tensors(checkpoint, pattern, transposable, include, exclude, convolutions)
    return check_tensors(checkpoint, sparse)


def check_tensors(checkpoint: Checkpoint, sparse: dict[str, Sparsity]) -> dict[str, bool]:
    """The other tensors are checked too, against their checksums."""
    for tensor in (tensor for name, tensor in checkpoint.tensors.items() if name not in sparse):
        for entry in (entry for entry in tensor.entries if entry.crc is not None):
            deque(entry.chunks(), maxlen=0)
    return {name: each.holds_in(checkpoint.tensors[name].read_sparse()) for name, each in sparse.items()}
