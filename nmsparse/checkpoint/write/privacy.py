"""Keeping the user's paths and text out of what a job writes, so that its result can be uploaded."""

from typing import Any

from ..._calibration.options import PROMPTS
from ..read.filenames import anonymous
from ..read.history import Report
from ..read.hub import is_hub_name

# Libraries note in their configurations where a model or a tokenizer was loaded from.
_PATH_KEYS = ("name_or_path", "_file")


def public_report(report: Report) -> Report:
    """As it is stored. It may carry fields of an older report, which had the source's path and some text."""
    public = _without_path(report) | {"left_out_files": anonymous(report["left_out_files"])}
    if "earlier_runs" in report:
        public["earlier_runs"] = [*map(_without_path, report["earlier_runs"])]
    if report.get("continuation", {}).get("prompt") not in PROMPTS:
        public.pop("continuation", None)
    return public


def without_paths(config: Any) -> Any:
    """A configuration without its notes of local paths. No loader needs them."""
    if not isinstance(config, dict):
        return config
    return {key: without_paths(value) for key, value in config.items() if not _is_path(key, value)}


def _is_path(key: str, value: object) -> bool:
    is_text = key.endswith(_PATH_KEYS) and isinstance(value, str)
    return is_text and any(mark in str(value) for mark in "/\\") and not is_hub_name(str(value))


def _without_path(run: dict[str, Any]) -> dict[str, Any]:
    """Only a model from the hub has a commit."""
    return run if run.get("commit") else run | {"source": None}
