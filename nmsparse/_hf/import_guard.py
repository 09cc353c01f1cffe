"""Writing, and passing over, the field that stops transformers alone from loading a folder of ours.

With ``ignore_mismatched_sizes``, as for a new head, it would fill our layers with random numbers.
"""

from typing import Any

from ..packed import encodings
from .patching import patch
from .versions import TRANSFORMERS

with TRANSFORMERS.guard():
    from transformers import PreTrainedConfig, modeling_utils

_FILE_OPTION = "transformers_explicit_filename"


@TRANSFORMERS.guard()
def register() -> None:
    patch(modeling_utils, "_get_resolved_checkpoint_files", _resolve_files)
    patch(PreTrainedConfig, "to_diff_dict", _serialise)


def _resolve_files(resolve: Any, /, *args: Any, **options: Any) -> Any:
    if options.get(_FILE_OPTION) == encodings.NEEDS_IMPORT:
        options[_FILE_OPTION] = None
    return resolve(*args, **options)


def _serialise(serialise: Any, config: Any) -> dict[str, Any]:
    """Saving deletes the field from the config itself."""
    fields = serialise(config)
    return encodings.guarded(fields, encodings.is_ours(fields.get("quantization_config")))
