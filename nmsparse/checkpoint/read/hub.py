"""A model on the Hugging Face hub, as a folder whose files are downloaded when they are asked for.

Requests name the branch and never its commit, as those of `from_pretrained` do: some mirrors know no other.
"""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from . import filenames
from .filenames import CONFIG, MAIN_INDEX, MAIN_WEIGHTS, PICKLED_WEIGHTS
from .files import read_json
from .folder import Folder, list_files
from .shards import PICKLE_SUFFIXES, SUFFIX

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NOT_ALLOWED, _NOT_FOUND = (401, 403), 404
_DOWNLOADS_AT_ONCE = 8
_WEIGHTS = (MAIN_WEIGHTS, MAIN_INDEX, PICKLED_WEIGHTS, filenames.ADAPTER_WEIGHTS, filenames.REPORT)
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
)


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not name.endswith((SUFFIX, *PICKLE_SUFFIXES))


def open_repository(name: str, revision: str | None) -> Folder:
    """By its list of files; or, from a mirror that has none, by asking for each; or else from the cache."""
    import huggingface_hub
    from huggingface_hub.errors import HfHubHTTPError

    try:
        return _Repository(name, revision, huggingface_hub.HfApi().list_repo_files(name, revision=revision))
    except Exception as error:  # the hub's and its HTTP client's errors share no other base
        if isinstance(error, HfHubHTTPError):
            with suppress(OSError):
                if (unlisted := _Repository(name, revision, None)).names:
                    return unlisted
        try:
            path = huggingface_hub.snapshot_download(
                name, revision=revision, local_files_only=True, ignore_patterns="*"
            )
        except (OSError, ValueError):
            raise _explained(error, name, revision) from error
    cached = Folder(Path(path), list_files(Path(path)))
    _require_preprocessing(cached, name)
    return cached


class _Repository(Folder):
    """Its `path` is the folder in the hub's cache, which is named after the commit, once a file is there."""

    def __init__(self, name: str, revision: str | None, listing: list[str] | None) -> None:
        from huggingface_hub import HfApi

        super().__init__(Path(), listing or ())
        self._api, self._name, self._revision, self._is_listed = HfApi(), name, revision, listing is not None
        if listing is None and (self.has(CONFIG) or self.has(MAIN_WEIGHTS)):
            self.names = self._usual_files()

    def __str__(self) -> str:
        return self._name

    def has(self, name: str) -> bool:
        if self._is_listed or name in self.names:
            return name in self.names
        try:
            return self._api.file_exists(self._name, name, revision=self._revision)
        except Exception as error:
            if _status_of(error) == _NOT_FOUND:
                return False
            raise _explained(error, self._name, self._revision) from error

    def get(self, name: str) -> Path:
        try:
            file = Path(self._api.hf_hub_download(self._name, name, revision=self._revision))
        except Exception as error:
            raise _explained(error, self._name, self._revision) from error
        snapshot = file.parents[name.count("/")]
        if self.path not in (Path(), snapshot):
            raise OSError(f"{self._name} changed on the hub during the download; run the command again")
        self.path = snapshot
        return super().get(name)

    def get_all(self, names: Iterable[str]) -> list[Path]:
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            return [*pool.map(self.get, names)]

    def _usual_files(self) -> list[str]:
        globs = (*filenames.SETTINGS, *filenames.PREPROCESSING, *filenames.CARD, *_WEIGHTS)
        names = [glob for glob in globs if not re.search(r"[*\[]", glob)]
        leaves = CONFIG, MAIN_WEIGHTS, PICKLED_WEIGHTS
        names += [f"{part}/{leaf}" for part in self.parts() for leaf in leaves]
        return sorted(filter(self.has, names))


def _require_preprocessing(cached: Folder, name: str) -> None:
    """Loading a model caches only its configuration and weights, and no list says what else it has."""
    from huggingface_hub import try_to_load_from_cache

    config = read_json(cached.get(CONFIG)) if cached.has(CONFIG) else {}
    found = [each for each in cached.names if filenames.matches(each, filenames.PREPROCESSING)]
    # The cache notes a file that the hub was asked for and lacks. A tokenizer of bytes has only settings.
    if try_to_load_from_cache(name, "tokenizer.json", revision=cached.path.name) is None:
        found = [each for each in found if not filenames.matches(each, _TOKENIZER_SETTINGS)]
    if "model_type" in config and not found:
        raise FileNotFoundError(
            f"the hub cannot be reached, and the cache lacks {name}'s tokenizer.json, tokenizer_config.json "
            f"or preprocessor_config.json; go online or, if it has none, name the folder {cached.path}"
        )


def _status_of(error: BaseException) -> int:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), 0)


def _explained(error: Exception, name: str, revision: str | None) -> OSError:
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    if isinstance(error, GatedRepoError):
        return PermissionError(
            f"{name} is gated: accept its terms on its page on the hub, and log in with `hf auth login` "
            "or by setting HF_TOKEN"
        )
    if isinstance(error, RevisionNotFoundError):
        return FileNotFoundError(f"{name} has no revision {revision!r} on the hub")
    cause = str(error).strip().partition("\n")[0]
    if _status_of(error) in _NOT_ALLOWED:
        cause = "check the name or, if it is private or gated, log in with `hf auth login` or set HF_TOKEN"
    return FileNotFoundError(f"{name} is no file or folder, and the hub did not supply it: {cause}")
