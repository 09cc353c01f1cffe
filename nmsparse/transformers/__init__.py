"""nmsparse's layers in transformers, ``Trainer`` and PEFT.

After this import, ``from_pretrained`` and ``save_pretrained`` know packed checkpoints and our layers, and
LoRA keeps the pattern of a pruned layer.
"""

import importlib.util
from typing import Any

from .._core.extras import needs_extra

with needs_extra("llm", "nmsparse.transformers"):
    from .._hf import import_guard, loading, saving, sealing, undescribed
    from ._callback import AdvanceCallback

import_guard.register()
loading.register()
saving.register()
undescribed.register()
if importlib.util.find_spec("peft"):
    from .._hf import adapters
    from . import _lora

    adapters.register(_lora.supported)
sealing.register()

__all__ = ["AdvanceCallback", "with_lora_support"]


def with_lora_support(lora_config: Any) -> Any:
    """Return this ``peft.LoraConfig``, ready for our layers and for pruned dense ones.

    Importing this module does that for every config, so the call is optional. On an N:M layer the update is
    masked, so merging keeps both the outputs and the pattern; on a wrapped layer it is an update of the core.
    On a Kronecker-sparse layer it is ordinary, and merging raises. A saved adapter that was trained without a
    mask stays without.

    Examples
    --------
    >>> import peft, torch
    >>> from nmsparse.torch import PackedLinear
    >>> config = with_lora_support(peft.LoraConfig(target_modules=["0"]))
    >>> model = peft.get_peft_model(torch.nn.Sequential(PackedLinear(16, 16)), config)
    >>> int(model.merge_and_unload()[0].weight.count_nonzero())
    128
    """
    with needs_extra("train", "with_lora_support"):
        from . import _lora

    _lora.register(lora_config)
    return lora_config
