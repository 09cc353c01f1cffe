"""Following a stored tensor's name through the conversions that transformers applies on loading."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import nn

from .versions import TRANSFORMERS

with TRANSFORMERS.guard():
    from transformers.core_model_loading import (
        WeightConverter,
        WeightRenaming,
        dot_natural_key,
        rename_source_key,
    )


class Target(NamedTuple):
    """Where a stored tensor goes. With a `pattern`, a converter splits, merges or permutes it."""

    key: str
    pattern: str | None = None

    @property
    def is_converted(self) -> bool:
        return self.pattern is not None


def targets(model: nn.Module, conversions: Sequence[Any], stored: Collection[str]) -> dict[str, Target]:
    """The target of each stored name that the model has a place for, in the order of loading."""
    conversions = copy.deepcopy(conversions)  # They remember what they have matched.
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    state, found = model.state_dict(), {}
    for name in sorted(stored, key=dot_natural_key):
        key, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if key in state:
            found[name] = Target(key, pattern)
        elif name in state:
            found[name] = Target(name)
    return found
