"""PEFT's internals: seeing each new adapter, and teaching a LoRA config further kinds of layer."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from peft import LoraConfig, PeftModel
from torch import nn

from ..torch._pretrained import NO_FOLDER, disown_source, was_changed
from ..torch.layer import StructuredLinear
from .patching import patch
from .versions import PEFT

with PEFT.guard():
    from peft.tuners.lora import Linear as LoraLinear
    from peft.tuners.tuners_utils import BaseTuner, check_adapters_to_merge

__all__ = ["LoraLinear", "check_adapters_to_merge", "is_of_a_saved_adapter", "register", "register_layers"]


def register(around: Callable[[Any, nn.Module, str], AbstractContextManager[None]]) -> None:
    """Run ``around(config, model, name)`` around each injection of an adapter, by whatever route."""

    def inject_adapter(
        inject: Any, self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        _check_base(self.peft_config[adapter_name], model)
        with around(self.peft_config[adapter_name], model, adapter_name):
            return inject(self, model, adapter_name, *args, **kwargs)

    def add_adapter(
        add: Any, self: Any, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        _check_base(peft_config, self)  # Prompt tuning injects nothing.
        return add(self, adapter_name, peft_config, *args, **kwargs)

    def save_pretrained(save: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        disown_source(self)
        return save(self, *args, **kwargs)

    patch(BaseTuner, "inject_adapter", inject_adapter)
    patch(PeftModel, "save_pretrained", save_pretrained)
    patch(PeftModel, "add_adapter", add_adapter)


def _check_base(config: Any, model: nn.Module) -> None:
    """An adapter must not name a folder whose model is another than the one that it is trained on."""
    layers = (module for module in model.modules() if isinstance(module, StructuredLinear))
    # transformers sets this on what it has loaded.
    are_loaded = all(hasattr(next(layer.parameters()), "_is_hf_initialized") for layer in layers)
    if (was_changed(model) or not are_loaded) and any("name_or_path" in vars(m) for m in model.modules()):
        config.base_model_name_or_path = NO_FOLDER


@PEFT.guard()
def register_layers(config: LoraConfig, classes: Iterable[type], adapt: Callable[..., Any]) -> None:
    """Let ``adapt`` make the LoRA layer for each of these classes that the user has not claimed."""
    taken = config._custom_modules or {}
    config._register_custom_module({cls: adapt for cls in classes if cls not in taken})


def is_of_a_saved_adapter(config: LoraConfig) -> bool:
    was_read = hasattr(config, "_peft_version_missing")  # Only from_pretrained sets it.
    return was_read and (config.inference_mode or config.base_model_name_or_path is not None)
