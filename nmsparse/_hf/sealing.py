"""Having transformers write, and heed, what each file of ours says of itself (`packed/headers.py`).

It gives a quantiser no say in a shard's metadata, and looks for a quantiser in the configuration alone.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ..packed import encodings, headers
from .loading import Description
from .tensor_files import Files, crc_of
from .versions import TRANSFORMERS

with TRANSFORMERS.guard():
    from transformers import PreTrainedModel, modeling_utils

_being_saved: ContextVar[headers.Description | None] = ContextVar("description", default=None)


@contextmanager
def sealing(description: headers.Description) -> Iterator[None]:
    """Each shard that is saved meanwhile gets its share of the description, and checksums."""
    token = _being_saved.set(description)
    try:
        yield
    finally:
        _being_saved.reset(token)


class _DescribedInFiles(Exception):
    """Starts a load again, with the description that its configuration has lost."""


@TRANSFORMERS.guard()
def register() -> None:
    save, choose_dtype = modeling_utils.safe_save_file, modeling_utils._get_dtype
    load = PreTrainedModel.from_pretrained.__func__
    if hasattr(save, "knows_nmsparse"):
        return

    def save_file(tensors: dict[str, Any], filename: Any, metadata: dict[str, str] | None = None) -> None:
        if description := _being_saved.get():
            whole: Any = encodings.contents(description, filename)
            shares = ({name: each for name, each in part.items() if name in tensors} for part in whole)
            crcs = {name: crc_of(tensor) for name, tensor in tensors.items()}
            metadata = (metadata or {}) | headers.to_metadata(encodings.describe(*shares), crcs)
        save(tensors, filename, metadata=metadata)

    def check_files(dtype: Any, paths: Any, config: Any, *others: Any, **options: Any) -> Any:
        """The first step of a load that sees both the files and the configuration."""
        is_readable = paths and all(str(path).endswith(".safetensors") for path in paths)
        if is_readable and getattr(config, "quantization_config", None) is None:
            tensors, layers = Files(paths).contents(None)
            if tensors or layers:
                raise _DescribedInFiles(encodings.describe(tensors, layers))
        return choose_dtype(dtype, paths, config, *others, **options)

    @functools.wraps(load)
    def from_pretrained(cls: Any, *args: Any, **options: Any) -> Any:
        try:
            return load(cls, *args, **options)
        except _DescribedInFiles as found:
            description = Description(**found.args[0])
        return load(cls, *args, **options | {"quantization_config": description})

    save_file.knows_nmsparse = True  # type: ignore[attr-defined]
    modeling_utils.safe_save_file, modeling_utils._get_dtype = save_file, check_files
    PreTrainedModel.from_pretrained = classmethod(from_pretrained)
