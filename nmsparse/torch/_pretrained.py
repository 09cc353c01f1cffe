"""Seeing to it that transformers never saves our layers without knowing them.

It would store their tensors under names that it ignores on loading, and make up the weights that it misses.
So ``nmsparse.transformers`` is loaded once a process has both one of our layers and transformers' models.
"""

import contextlib
import functools
import sys
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


def prepare_saving() -> None:
    """Call it for each new layer."""
    if _model_class() is None:
        _wait_for_a_model()
    else:
        _load_support()


def saves_our_layers(model: nn.Module) -> bool:
    """Whether the model's ``save_pretrained`` is one that ``nmsparse.transformers`` has taught."""
    return any(hasattr(vars(cls).get("save_pretrained"), "knows_nmsparse") for cls in type(model).__mro__)


def _model_class() -> type | None:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


@functools.cache
def _wait_for_a_model() -> None:
    def notice(parent: nn.Module, name: str, child: Any) -> None:
        if _model_class() is not None:
            _load_support()

    register_module_module_registration_hook(notice)


@functools.cache
def _load_support() -> None:
    with contextlib.suppress(ImportError):  # The layers also serve a transformers that is too old for it.
        sys.modules["nmsparse"].transformers  # noqa: B018 (a lazy re-export)
