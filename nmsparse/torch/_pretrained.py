"""Loading ``nmsparse.transformers`` once a process has both transformers' models and something of ours.

Without it, ``save_pretrained`` would write a folder that does not load, and PEFT would know nothing of masks.
"""

import contextlib
import functools
import sys
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

NO_FOLDER = "(a model that nmsparse changed in memory: load it yourself, for PeftModel.from_pretrained)"
"""What an adapter names as its base. Loaders that look for that quote it in their errors."""
_CHANGED = "changed_by_nmsparse"


def load_support() -> None:
    """Now, or when a model of transformers comes."""
    if _model_class() is None:
        _wait_for_a_model()
    else:
        _import_support()


def note_change(model: nn.Module) -> None:
    """Its weights are no longer those of the folder that it came from, so no adapter may name that."""
    for module in model.modules():
        if module is model or "name_or_path" in vars(module):
            vars(module)[_CHANGED] = True
        for config in vars(module).get("peft_config", {}).values():
            config.base_model_name_or_path = NO_FOLDER
    if _model_class() is not None:
        _import_support()


def was_changed(model: nn.Module) -> bool:
    return any(_CHANGED in vars(module) for module in model.modules())


def disown_source(model: nn.Module) -> None:
    """Call before adapters are saved: a change to a part does not reach them. A user's own name stays."""
    sources = {vars(module).get("name_or_path") for module in model.modules()}
    for config in model.peft_config.values() if any(sources) and was_changed(model) else ():
        if config.base_model_name_or_path in sources:
            config.base_model_name_or_path = NO_FOLDER


def _model_class() -> type | None:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


@functools.cache
def _wait_for_a_model() -> None:
    def notice(parent: nn.Module, name: str, child: Any) -> None:
        if _model_class() is not None:
            _import_support()

    register_module_module_registration_hook(notice)


@functools.cache
def _import_support() -> None:
    with contextlib.suppress(ImportError):  # The layers also serve a transformers that is too old for it.
        sys.modules["nmsparse"].transformers  # noqa: B018 (a lazy re-export)
