"""Having transformers write, and heed, what each file of ours says of itself (`packed/headers.py`).

It gives a quantiser no say in a shard's metadata, and looks for a quantiser in the configuration alone.
"""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from .._files.atomic import write_json
from ..packed import encodings, headers
from .loading import Description
from .patching import patch
from .tensor_files import Files, crc_of, index_of
from .versions import TRANSFORMERS

with TRANSFORMERS.guard():
    from transformers import PreTrainedModel, modeling_utils
    from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

# The description, and for each shard that has been written its checksums.
_being_saved: ContextVar[tuple[headers.Description, dict[Path, dict[str, int]]]] = ContextVar("being saved")


@contextmanager
def sealing(description: headers.Description) -> Iterator[None]:
    """Each shard that is saved meanwhile gets its share of the description, and checksums."""
    shards: dict[Path, dict[str, int]] = {}
    token = _being_saved.set((description, shards))
    try:
        yield
    finally:
        _being_saved.reset(token)
    if shards and (index := index_of([*shards])):
        index["metadata"] |= headers.index_metadata(dict(ChainMap(*shards.values())))
        write_json(min(shards).with_name(SAFE_WEIGHTS_INDEX_NAME), index)


class _DescribedInFiles(Exception):
    """Starts a load again, with the description that its configuration has lost."""


@TRANSFORMERS.guard()
def register() -> None:
    patch(modeling_utils, "safe_save_file", _save_file)
    patch(modeling_utils, "_get_dtype", _check_files)
    patch(PreTrainedModel, "from_pretrained", _from_pretrained)


def _save_file(save: Any, tensors: dict[str, Any], filename: Any, metadata: Any = None) -> None:
    if being_saved := _being_saved.get(None):
        description, shards = being_saved
        whole: Any = encodings.contents(description, filename)
        shares = ({name: each for name, each in part.items() if name in tensors} for part in whole)
        crcs = shards[Path(filename)] = {name: crc_of(tensor) for name, tensor in tensors.items()}
        metadata = (metadata or {}) | headers.to_metadata(encodings.describe(*shares), crcs)
    save(tensors, filename, metadata=metadata)


def _check_files(choose_dtype: Any, dtype: Any, paths: Any, config: Any, *others: Any, **options: Any) -> Any:
    """The first step of a load that sees both the files and the configuration."""
    is_readable = paths and all(str(path).endswith(".safetensors") for path in paths)
    if is_readable and getattr(config, "quantization_config", None) is None:
        tensors, layers = Files(paths).contents(None)
        if tensors or layers:
            raise _DescribedInFiles(encodings.describe(tensors, layers))
    return choose_dtype(dtype, paths, config, *others, **options)


def _from_pretrained(load: Any, /, *args: Any, **options: Any) -> Any:
    try:
        return load(*args, **options)
    except _DescribedInFiles as found:
        description = Description(**found.args[0])
    return load(*args, **options | {"quantization_config": description})
