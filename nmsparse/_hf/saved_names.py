"""Following a tensor's name through the conversions that transformers applies on saving."""

from collections.abc import Collection

import torch
from torch import nn

from .renaming import Target, targets
from .versions import TRANSFORMERS

with TRANSFORMERS.guard():
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, revert_weight_conversion


def original_names(model: nn.Module, keys: Collection[str]) -> dict[str, str]:
    """The name that ``save_pretrained`` gives to each of these keys whose tensor it does not convert."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
    converters = [each.reverse_transform() for each in conversions if isinstance(each, WeightConverter)]
    markers = {
        key: torch.empty(0) for key in keys if not any(each.rename_source_key(key)[1] for each in converters)
    }
    names = {id(marker): name for name, marker in revert_weight_conversion(model, markers).items()}
    return {key: names[id(marker)] for key, marker in markers.items() if id(marker) in names}


def opens_under_own_names(skeleton: nn.Module) -> bool:
    """Whether ``from_pretrained`` takes every tensor as it is, if it is stored under the model's own key."""
    keys = skeleton.state_dict().keys()
    found = targets(skeleton, get_model_conversion_mapping(skeleton), keys)
    return found == {key: Target(key) for key in keys}
