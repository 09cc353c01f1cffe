"""A report, shown in the terminal."""

import math
import statistics
from collections import Counter
from typing import Any

from .terminal import say, say_rows


def measure_of(report: dict[str, Any]) -> str:
    """The field that rates each pruned tensor."""
    return "reconstruction_error" if "calibration" in report["settings"] else "retained_magnitude"


def headline(report: dict[str, Any]) -> str:
    return "transposable {n}:{m} by {method}, {solver} solver".format_map(report["settings"])


def show_plan(report: dict[str, Any]) -> None:
    rows = [("prune", entry, entry["layout"]) for entry in report["pruned"]]
    rows += [("skip", entry, entry["reason"]) for entry in report["skipped"]]
    say_rows([(verb, e["name"], e["dtype"], "x".join(map(str, e["shape"])), why) for verb, e, why in rows])
    share = sum(math.prod(entry["shape"]) for entry in report["pruned"]) / max(report["values"], 1)
    say(f"Would prune {len(report['pruned'])} of {len(rows)} tensors, which hold {share:.1%} of the values.")


def show_summary(report: dict[str, Any], destination: str) -> None:
    say(f"Pruned {len(report['pruned'])} tensors to {headline(report)}")
    measure = measure_of(report)
    worst = (max if measure == "reconstruction_error" else min)(
        report["pruned"], key=lambda entry: entry[measure]
    )
    mean = statistics.fmean(entry[measure] for entry in report["pruned"])
    rows = [
        ("sparsity", f"{report['sparsity']:.1%} of all {report['values']:,} stored values"),
        (measure.replace("_", " "), f"mean {mean:.1%}, worst {worst[measure]:.1%} in {worst['name']}"),
    ]
    if result := report.get("perplexity"):
        before, after = (
            f"{result[when]:.2f}" if result[when] else "not finite" for when in ("before", "after")
        )
        tokens = result["windows"] * result["window_length"]
        rows.append(("perplexity", f"{before} before, {after} after, on {tokens:,} tokens"))
    reasons = Counter(entry["reason"] for entry in report["skipped"])
    rows += [("left alone", f"{count}: {reason}") for reason, count in reasons.most_common()]
    if report["left_out_files"]:
        rows.append(("not copied", ", ".join(report["left_out_files"])))
    say_rows([("", *row) for row in rows])
    say(f"Saved to {destination}, read back and verified along rows and columns.")
