"""A report, shown in the terminal."""

import math
import re
import statistics
from collections import Counter
from typing import Any

from .._core.checks import some_of
from .._core.scheme import Scheme
from ..checkpoint.write.report import MULTIPLIED_OUT
from .terminal import say, say_rows


def pruned_now(report: dict[str, Any]) -> list[dict[str, Any]]:
    """The entries of the tensors that this run pruned, and not an earlier one."""
    return [entry for entry in report["pruned"] if "earlier_run" not in entry]


def measure_of(report: dict[str, Any]) -> str:
    """The field that rates each pruned tensor."""
    return "reconstruction_error" if "calibration" in report["settings"] else "retained_magnitude"


def rating_of(entry: dict[str, Any], measure: str) -> float:
    """As it is shown. A report holds the square of an error."""
    return math.sqrt(entry[measure]) if measure.endswith("_error") else entry[measure]


def headline(report: dict[str, Any]) -> str:
    settings = report["settings"]
    scheme = Scheme(settings["n"], settings["m"], not settings.get("ordinary"), settings.get("wrap"))
    return f"{scheme} by {settings['method']}" + f", {settings['solver']} solver" * scheme.transposable


def show_plan(report: dict[str, Any]) -> None:
    rows = [("prune", entry, _form_of(entry)) for entry in report["pruned"]]
    rows += [("skip", entry, entry["reason"]) for entry in report["skipped"]]
    say_rows([(verb, e["name"], e["dtype"], "x".join(map(str, e["shape"])), why) for verb, e, why in rows])
    share = sum(math.prod(entry["shape"]) for entry in report["pruned"]) / max(report["values"], 1)
    say(f"Would prune {len(report['pruned'])} of {len(rows)} tensors, which hold {share:.1%} of the values.")


def show_summary(report: dict[str, Any], destination: str) -> None:
    entries, measure = pruned_now(report), measure_of(report)
    distilled = f", and distilled for {steps} steps" if (steps := report["settings"].get("distill")) else ""
    say(f"Pruned {len(entries)} tensors to {headline(report)}{distilled}")
    worst = (max if measure == "reconstruction_error" else min)(entries, key=lambda entry: entry[measure])
    mean = statistics.fmean(rating_of(entry, measure) for entry in entries)
    spread = f"mean {mean:.1%}, worst {rating_of(worst, measure):.1%} in {worst['name']}"
    sparsity = f"{report['sparsity']:.1%} of all {report['values']:,} stored values"
    rows = [("sparsity", sparsity), (measure.replace("_", " "), spread)]
    if result := report.get("perplexity"):
        before, after = (
            f"{result[when]:.2f}" if result[when] else "not finite" for when in ("before", "after")
        )
        tokens = result["windows"] * result["window_length"]
        rows.append(("perplexity", f"{before} before, {after} after, on {tokens:,} tokens"))
    rows += _losses_in(report)
    if earlier := len(report["pruned"]) - len(entries):
        rows.append(("pruned before", f"{earlier} more tensors"))
    reasons = Counter(entry["reason"] for entry in report["skipped"])
    rows += [("left alone", f"{count}: {reason}") for reason, count in reasons.most_common()]
    _show_storage(report, rows, destination)


def show_conversion(report: dict[str, Any], destination: str) -> None:
    packed = sum(entry["packed"] for entry in report["pruned"])
    total = len(report["pruned"])
    say(f"Packed {packed} of {total} pruned tensors" if report["settings"].get("packed") else "Unpacked")
    filled = [entry for entry in report["skipped"] if entry["reason"] == MULTIPLIED_OUT]
    _show_storage(report, _grouped(filled, "reason", "no longer sparse"), destination)


def _losses_in(report: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    if moved := report.get("divergence"):
        where = f"from the dense model, on {moved['windows'] * moved['window_length']:,} held-out tokens"
        for key, label, form in ("kl", "KL divergence", "{:.3f}"), ("output_error", "output error", "{:.1%}"):
            if key in moved:
                figure = "not finite" if moved[key] is None else form.format(rating_of(moved, key))
                rows.append((label, f"{figure} {where}"))
    elif "divergence" in report:
        rows.append(("KL divergence", "not measured: the text leaves no window to hold out"))
    rows += [(label, repr(text)) for label, text in report.get("continuation", {}).items()]
    return rows + _grouped(pruned_now(report), "by_magnitude", "by magnitude")


def _grouped(entries: list[dict[str, Any]], field: str, label: str) -> list[tuple[str, str]]:
    """A row for each reason that the entries give in this field."""
    groups: dict[str, list[str]] = {}
    for entry in entries:
        if field in entry:
            groups.setdefault(entry[field], []).append(entry["name"])
    shown = {reason: some_of(names, 3, "more in the report") for reason, names in groups.items()}
    return [(label, f"{len(names)}: {reason} ({shown[reason]})") for reason, names in groups.items()]


def _form_of(entry: dict[str, Any]) -> str:
    if "dense_because" in entry:
        return f"{entry['layout']}, stored dense: {entry['dense_because']}"
    if "unwrapped_because" in entry:
        return f"{entry['layout']}, packed without wrappers: {entry['unwrapped_because']}"
    if "wrap" in entry:
        return f"{entry['layout']}, wrapped"
    return f"{entry['layout']}, packed" if entry["packed"] else entry["layout"]


def _show_storage(report: dict[str, Any], rows: list[tuple[str, str]], destination: str) -> None:
    rows += _grouped(report["pruned"], "unwrapped_because", "not wrapped")
    rows += _grouped(report["pruned"], "dense_because", "stored dense")
    if sizes := report.get("bytes"):
        before, after = sizes["source"], sizes["saved"]
        could_shrink = round(after / before, 2) == 1 and not report["settings"].get("packed")
        advice = "; --packed stores only the kept weights" if could_shrink and report["pruned"] else ""
        rows.append(("size", f"{_size(before)} before, {_size(after)} after ({after / before:.2f}x){advice}"))
    if left_out := dict.fromkeys(re.sub("/.*", "/", name) for name in report["left_out_files"]):
        rows.append(("not copied", ", ".join(left_out)))
    say_rows([("", *row) for row in rows])
    is_transposable = {entry.get("transposable", True) for entry in report["pruned"]} == {True}
    say(f"Saved to {destination}, read back and verified{' along rows and columns' * is_transposable}.")
    if any(entry.get("packed") for entry in report["pruned"]):
        say("To load it, `import nmsparse.transformers` first. For other tools, `nmsparse unpack` it.")


def _size(count: int) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"
