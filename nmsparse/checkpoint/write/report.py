"""The JSON report saved with a pruned checkpoint. docs/formats.md describes the format."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import __version__
from ..read.files import read_json
from ..read.plan import CONVOLUTION, MATRIX, STACK, Sparsity
from ..read.source import Checkpoint

FORMAT = "nmsparse-report"
VERSION = 1  # raised only when a field changes its meaning or goes; readers ignore new fields

Report = dict[str, Any]


def make_report(
    source: Checkpoint,
    job: Mapping[str, Any],
    sparse: Mapping[str, Sparsity],
    skipped: Mapping[str, str],
    details: Mapping[str, Mapping[str, Any]],
) -> Report:
    """`job` holds the fields that describe the run. `details` adds to each sparse tensor's entry."""
    pruned, others = [], []
    for name, tensor in source.tensors.items():
        entry = {"name": name, "shape": list(tensor.shape), "dtype": tensor.dtype}
        if sparsity := sparse.get(name):
            pattern = {"n": sparsity.n, "m": sparsity.m, "transposable": sparsity.transposable}
            pruned.append({**entry, "layout": sparsity.layout, **pattern, **details.get(name, {})})
        else:
            others.append(entry | {"reason": skipped.get(name, "not listed as pruned")})
    values = sum(tensor.size for tensor in source.tensors.values())
    zeros = [fields["zeros"] for fields in details.values() if "zeros" in fields]
    return {
        "format": FORMAT,
        "version": VERSION,
        "nmsparse": __version__,
        **job,
        "values": values,
        "sparsity": sum(zeros) / values if zeros else None,
        "pruned": pruned,
        "skipped": others,
        "left_out_files": list(source.left_out),
    }


def finite(measure: float) -> float | None:
    """As JSON can hold it."""
    return measure if math.isfinite(measure) else None


def read_report(path: Path) -> Report:
    report = read_json(path)
    if report.get("format") != FORMAT:
        raise ValueError(f"{path} is not an nmsparse report")
    if report.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {report.get('version')!r}, not {VERSION}; upgrade nmsparse"
        )
    try:
        is_whole = all(
            isinstance(entry["name"], str) and entry["layout"] in (MATRIX, STACK, CONVOLUTION)
            for entry in report["pruned"]
        )
    except (KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise ValueError(f"{path} is damaged: its list of pruned tensors cannot be read")
    return report
