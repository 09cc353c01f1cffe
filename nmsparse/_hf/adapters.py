"""PEFT's internals: how a LoRA config comes to know further kinds of layer."""

from collections.abc import Callable, Iterable
from typing import Any

from peft import LoraConfig

from .versions import PEFT

with PEFT.guard():
    from peft.tuners.lora import Linear as LoraLinear
    from peft.tuners.tuners_utils import check_adapters_to_merge

__all__ = ["LoraLinear", "check_adapters_to_merge", "is_of_a_saved_adapter", "register_layers"]


@PEFT.guard()
def register_layers(config: LoraConfig, classes: Iterable[type], adapt: Callable[..., Any]) -> None:
    """Let ``adapt`` make the LoRA layer for each of these classes that the user has not claimed."""
    taken = config._custom_modules or {}
    config._register_custom_module({cls: adapt for cls in classes if cls not in taken})


def is_of_a_saved_adapter(config: LoraConfig) -> bool:
    was_read = hasattr(config, "_peft_version_missing")  # Only from_pretrained sets it.
    return was_read and (config.inference_mode or config.base_model_name_or_path is not None)
