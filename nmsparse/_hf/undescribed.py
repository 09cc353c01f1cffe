"""Stopping ``from_pretrained`` from making up dense layers where the files hold ours, undescribed.

Another library's save has no description. transformers would then draw random weights, at once for a state
dict without signatures, and otherwise once the user has followed its advice to ignore mismatched sizes.
"""

import re
from typing import Any

from .._core.checks import some_of
from .patching import patch
from .versions import TRANSFORMERS

with TRANSFORMERS.guard():
    from transformers import modeling_utils

# Each kind of layer has one of these keys. An adapter puts its base layer a level down.
_KEY_OF_A_LAYER = re.compile(r"(.+?)(?:\.base_layer)?\.(?:bitmap|weight_bitmap|unmasked|factors\.0)")


@TRANSFORMERS.guard()
def register() -> None:
    patch(modeling_utils, "log_state_dict_report", _report)


def _report(report: Any, /, *args: Any, **options: Any) -> Any:
    if made_up := _made_up_layers(options.get("model"), options.get("loading_info")):
        raise RuntimeError(
            f"the checkpoint has nmsparse's layers for {some_of(made_up)}, but nothing describes them, so "
            "they would get random weights; build the model with those layers and load the state dict "
            "into it, after which its save_pretrained writes a folder that loads"
        )
    return report(*args, **options)


@TRANSFORMERS.guard()
def _made_up_layers(model: Any, info: Any) -> list[str]:
    prefix = f"{model.base_model_prefix}."  # Either the files or the model may lack it.
    found = filter(None, map(_KEY_OF_A_LAYER.fullmatch, info.unexpected_keys))
    stored = {f"{each[1].removeprefix(prefix)}.weight" for each in found}
    drawn = [key for key in info.missing_and_mismatched() if key.removeprefix(prefix) in stored]
    return sorted(key.removesuffix(".weight") for key in drawn)
