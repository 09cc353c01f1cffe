"""Following a tensor's name through the conversions that transformers applies on loading and saving."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


class Target(NamedTuple):
    """Where a stored tensor goes. If ``is_converted``, it is split, merged or permuted on the way."""

    key: str
    is_converted: bool


def targets(model: nn.Module, conversions: Sequence[Any], stored: Collection[str]) -> dict[str, Target]:
    """The target of each stored name that the model has a place for."""
    conversions = copy.deepcopy(conversions)  # They remember what they have matched.
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    state, found = model.state_dict(), {}
    for name in sorted(stored, key=dot_natural_key):
        key, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if key in state:
            found[name] = Target(key, pattern is not None)
        elif name in state:
            found[name] = Target(name, False)
    return found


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
    return found == {key: Target(key, False) for key in keys}
