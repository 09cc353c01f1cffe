"""Checking that a saved checkpoint keeps a transposable pattern."""

import os
from collections.abc import Sequence

from .._checks import check_pattern
from .plan import make_plan
from .report import read_report, report_path
from .rewrite import breaking_pattern
from .shards import FLOAT_DTYPES
from .source import open_checkpoint


def check_checkpoint(
    path: str | os.PathLike[str],
    n: int,
    m: int,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    convolutions: bool = False,
) -> dict[str, bool]:
    """For each checked tensor, whether it has at most `n` nonzeros in every group of `m`, both ways.

    The tensors are those that the checkpoint's report lists as pruned. Without a report, or with any
    of the keyword arguments, they are those that `prune_checkpoint` would select. Having nothing to
    check is a ValueError.
    """
    check_pattern(n, m)
    checkpoint = open_checkpoint(path)
    report = report_path(checkpoint.path, is_file=not checkpoint.is_folder)
    if include or exclude or convolutions or not report.exists():
        plan = make_plan(checkpoint, m, include, exclude, convolutions)
        plan.require_tensors()
        layouts = plan.layouts
    else:
        layouts = {entry["name"]: entry["layout"] for entry in read_report(report)["pruned"]}
        if not layouts:
            raise ValueError(f"{report} lists no pruned tensor")
        matrices = {t.name for _, t in checkpoint.tensors() if t.dtype in FLOAT_DTYPES and len(t.shape) > 1}
        for name in sorted(layouts.keys() - matrices):
            raise ValueError(f"{report} lists {name!r}, but the checkpoint has no such floating-point matrix")
    broken = set(breaking_pattern(checkpoint.shards, layouts, n, m))
    return {name: name not in broken for name in layouts}
