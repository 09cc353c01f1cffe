"""Downloading a model from the Hugging Face hub, without the weights that would go unused."""

import glob
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import filenames
from .filenames import ADAPTER_WEIGHTS, CONFIG, DENSE_COPIES, INDEX_SUFFIX, MAIN_WEIGHTS
from .files import read_json
from .shards import PICKLE_SUFFIXES, SUFFIX

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NOT_ALLOWED = (401, 403)


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not name.endswith((SUFFIX, *PICKLE_SUFFIXES))


def download(name: str, revision: str | None) -> Path:
    """The model's folder in the hub's cache. The small files come first, and tell which weights count."""
    folder = _fetch(name, revision, ignore_patterns=[*DENSE_COPIES, f"*{SUFFIX}"])

    def fetch_weights(*globs: str) -> None:
        # The folder is named after the commit, which cannot move between two requests as a branch can.
        _fetch(name, folder.name, allow_patterns=list(globs), ignore_patterns=list(DENSE_COPIES))

    named = None
    with suppress(FileNotFoundError, ValueError):  # opening the folder says what is wrong with it
        named = filenames.named_weights(folder, read_json(folder / CONFIG))
    # The small files are asked for again, so that the hub finds something and logs no warning.
    fetch_weights(glob.escape(named or MAIN_WEIGHTS), ADAPTER_WEIGHTS, f"*/*{SUFFIX}", "*.json")
    present = [path.name for path in folder.iterdir() if path.name.endswith((MAIN_WEIGHTS, INDEX_SUFFIX))]
    chosen = [named] if named else filenames.choose_weights(folder, {}, present)
    if chosen and chosen[0].endswith(INDEX_SUFFIX):
        shards = filenames.read_weight_map(folder / chosen[0]).values()
        fetch_weights(*map(glob.escape, set(shards)))
    elif not named and chosen != [MAIN_WEIGHTS]:
        fetch_weights(f"*{SUFFIX}", "*.json")
    return folder


def _fetch(name: str, revision: str | None, **patterns: Any) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, **patterns))
    except GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated: accept its terms on its page on the hub, and log in with `hf auth login` "
            "or by setting HF_TOKEN"
        ) from error
    except RevisionNotFoundError as error:
        raise FileNotFoundError(f"{name} has no revision {revision!r} on the hub") from error
    except Exception as error:  # the hub's and its HTTP client's errors share no other base
        cause = str(error).strip().partition("\n")[0]
        statuses = (getattr(getattr(e, "response", None), "status_code", 0) for e in (error, error.__cause__))
        if any(status in _NOT_ALLOWED for status in statuses):
            cause = (
                "check the name or, if it is private or gated, log in with `hf auth login` or set HF_TOKEN"
            )
        raise FileNotFoundError(
            f"{name} is no file or folder, and the hub did not supply it: {cause}"
        ) from error
