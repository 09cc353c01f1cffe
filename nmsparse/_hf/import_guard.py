"""Writing, and passing over, the field that stops transformers alone from loading a folder of ours.

With ``ignore_mismatched_sizes``, as for a new head, it would fill our layers with random numbers.
"""

import functools
from typing import Any

from ..packed import encodings
from .versions import TRANSFORMERS

with TRANSFORMERS.guard():
    from transformers import PreTrainedConfig, modeling_utils

_FILE_OPTION = "transformers_explicit_filename"


@TRANSFORMERS.guard()
def register() -> None:
    resolve, serialise = modeling_utils._get_resolved_checkpoint_files, PreTrainedConfig.to_diff_dict
    if hasattr(resolve, "knows_nmsparse"):
        return

    @functools.wraps(resolve)
    def resolve_files(*args: Any, **options: Any) -> Any:
        if options.get(_FILE_OPTION) == encodings.NEEDS_IMPORT:
            options[_FILE_OPTION] = None
        return resolve(*args, **options)

    @functools.wraps(serialise)
    def to_diff_dict(self: Any) -> dict[str, Any]:
        """Saving deletes the field from the config itself."""
        fields = serialise(self)
        return encodings.guarded(fields, encodings.is_ours(fields.get("quantization_config")))

    resolve_files.knows_nmsparse = True  # type: ignore[attr-defined]
    modeling_utils._get_resolved_checkpoint_files, PreTrainedConfig.to_diff_dict = resolve_files, to_diff_dict
