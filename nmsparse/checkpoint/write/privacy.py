"""Keeping the user's paths and text out of what a job writes, so that its result can be uploaded."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..._calibration.options import PROMPTS
from ..read.filenames import anonymous
from ..read.history import Report
from ..read.hub import is_hub_name

# Libraries note in their configurations where a model or a tokenizer was loaded from.
_ORIGIN_KEYS = ("name_or_path", "_name_or_path")
_FILE_KEYS = ("_file", "cache_dir")
# An absolute path, alone or among a trainer's options or JSON. A URL's slashes follow a colon.
_LOCAL_PATH = re.compile(r"""(?:^|[\s"'=])(?:~?/[\w.]|[A-Za-z]:[\\/]|\\\\\w)""")


def public_report(report: Report) -> Report:
    """As it is stored. It may carry fields of an older report, which had the source's path and some text."""
    public = _without_path(report) | {"left_out_files": anonymous(report["left_out_files"])}
    if "earlier_runs" in report:
        public["earlier_runs"] = [*map(_without_path, report["earlier_runs"])]
    if report.get("continuation", {}).get("prompt") not in PROMPTS:
        public.pop("continuation", None)
    return public


def without_paths(config: Any, *, has_own_code: bool = False) -> Any:
    """A configuration without its notes of local paths."""
    if not isinstance(config, dict):
        return config
    has_own_code |= "auto_map" in config
    return {
        key: without_paths(value, has_own_code=has_own_code)
        for key, value in config.items()
        if not (isinstance(value, str) and value and _is_path(key, value, has_own_code))
    }


def public_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A shard's or an index's, without the entries that name a local path.

    Some loaders keep a configuration there as JSON, which loses only such entries of its own.
    """
    public: dict[str, Any] = {}
    for key, value in metadata.items():
        if isinstance(value, dict):
            public[key] = public_metadata(value)
        elif not isinstance(value, str) or not _LOCAL_PATH.search(value):
            public[key] = value
        else:
            with suppress(ValueError, RecursionError):
                if isinstance(config := json.loads(value), dict):
                    public[key] = json.dumps(public_metadata(config))
    return public


def _is_path(key: str, value: str, has_own_code: bool) -> bool:
    """A relative path can look like a hub name, so one stays only where a loader may follow it."""
    if key in _ORIGIN_KEYS and not has_own_code:
        return True
    has_folder = "/" in value or "\\" in value
    is_origin = key in (*_ORIGIN_KEYS, "base_model_name_or_path") and not is_hub_name(value)
    return has_folder and (is_origin or key.endswith(_FILE_KEYS))


def _without_path(run: dict[str, Any]) -> dict[str, Any]:
    """Drops a source that is a path. Only a model from the hub has a commit."""
    return run if run.get("commit") else run | {"source": None}
