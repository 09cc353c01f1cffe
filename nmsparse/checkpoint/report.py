"""The JSON report saved with a pruned checkpoint. docs/checkpoints.md describes the format."""

from pathlib import Path
from typing import Any

from .. import __version__
from .plan import CONVOLUTION, MATRIX, STACK, Plan
from .source import REPORT, Checkpoint, read_json

FORMAT = "nmsparse-report"
VERSION = 1  # raised only when a field changes its meaning or goes; readers ignore new fields


def report_path(checkpoint: Path, *, is_file: bool) -> Path:
    return checkpoint.with_suffix(f".{REPORT}") if is_file else checkpoint / REPORT


def make_report(
    source: Checkpoint, plan: Plan, job: dict[str, Any], measures: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    """`job` holds the source's name, the settings and the fingerprint; `measures` is empty in a dry run."""
    pruned, skipped = [], []
    for _, tensor in source.tensors():
        entry = {"name": tensor.name, "shape": list(tensor.shape), "dtype": tensor.dtype}
        if tensor.name in plan.layouts:
            pruned.append(entry | {"layout": plan.layouts[tensor.name]} | measures.get(tensor.name, {}))
        else:
            skipped.append(entry | {"reason": plan.skipped[tensor.name]})
    values = sum(tensor.size for _, tensor in source.tensors())
    zeros = sum(measure["zeros"] for measure in measures.values())
    return {
        "format": FORMAT,
        "version": VERSION,
        "nmsparse": __version__,
        **job,
        "values": values,
        "sparsity": zeros / values if measures else None,
        "pruned": pruned,
        "skipped": skipped,
        "left_out_files": list(source.left_out),
    }


def read_report(path: Path) -> dict[str, Any]:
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
