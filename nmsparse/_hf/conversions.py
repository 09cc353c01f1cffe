"""How transformers makes a model's tensors from the stored ones, and the way back."""

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..torch._state import State
from .renaming import targets
from .versions import TRANSFORMERS

with TRANSFORMERS.guard():
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

# These move whole matrices, so a pattern holds on both sides of them. Not every release has them all.
_KEEP_PATTERNS = {"MergeModulelist", "Concatenate", "Chunk", "Split", "Transpose"}
_SCATTERED_AT_ONCE = 1 << 22


class Conversion(NamedTuple):
    """Makes one or more of a model's tensors: from one stored tensor, or by a converter."""

    target: str
    sources: list[tuple[str, str | None]]  # each stored name, and the converter's pattern that matches it
    converter: Any

    @property
    def stored_names(self) -> list[str]:
        return [name for name, _ in self.sources]

    @property
    def made_names(self) -> list[str]:
        first, *others = self.converter.target_patterns if self.converter else [""]
        return [self.target, *(self.target.replace(first, other) for other in others)]

    @property
    def operation_names(self) -> set[str]:
        return {type(step).__name__ for step in self.converter.operations} if self.converter else set()

    @property
    def keeps_patterns(self) -> bool:
        return self.operation_names <= _KEEP_PATTERNS

    @property
    def turns(self) -> bool:
        """Whether a matrix may be stored the other way round."""
        return "Transpose" in self.operation_names

    def make(self, model: Any, read: Callable[[str], torch.Tensor]) -> State:
        if not self.converter:
            return {self.target: read(self.sources[0][0])}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources:
            converter.add_tensor(self.target, name, pattern, read(name))
        made = converter.convert(self.target, model=model, config=model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def unmake(
        self, model: Any, shapes: Mapping[str, tuple[int, ...]], states: Sequence[State]
    ) -> list[State]:
        """For each state of the made tensors, the stored tensors that give it.

        Converting the stored values' own numbers shows where each one goes. The reverse operations of
        transformers would not do: they take the parts of a fused tensor to be of one size.
        """
        if not self.converter:
            return [{self.sources[0][0]: state[self.target]} for state in states]
        sizes = [math.prod(shapes[name]) for name in self.stored_names]

        def split(values: torch.Tensor) -> State:
            parts = zip(self.stored_names, values.split(sizes), strict=True)
            return {name: part.view(shapes[name]) for name, part in parts}

        numbers = torch.arange(sum(sizes), dtype=torch.int32 if sum(sizes) < 2**31 else torch.int64)
        made = self.make(model, split(numbers).__getitem__)
        del numbers
        stored = [torch.empty(sum(sizes), dtype=state[self.target].dtype) for state in states]
        for state, values in zip(states, stored, strict=True):
            for name, places in made.items():
                parts = (whole.flatten().split(_SCATTERED_AT_ONCE) for whole in (places, state[name]))
                for some_places, some_values in zip(*parts, strict=True):
                    values[some_places] = some_values.cpu()
        return [split(values) for values in stored]


def find_conversions(model: Any, stored: Collection[str]) -> dict[str, Conversion]:
    """For each of the model's tensors that can be loaded, how; by transformers' own conversion mapping.

    Tensors that the model ties, but that are stored apart, are untied: transformers does so if they differ.
    """
    mapping = get_model_conversion_mapping(model)
    converters = [step for step in mapping if isinstance(step, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    conversions: dict[str, Conversion] = {}
    for name, (key, pattern) in targets(model, mapping, stored).items():
        conversion = conversions.setdefault(key, Conversion(key, [], by_pattern.get(pattern)))
        conversion.sources.append((name, pattern))
    conversions |= {name: conversion for conversion in conversions.values() for name in conversion.made_names}
    _untie(model, conversions)
    expected = model.state_dict(keep_vars=True)
    tied = {id(expected[name]): conversion for name, conversion in conversions.items() if name in expected}
    return {name: tied[id(tensor)] for name, tensor in expected.items() if id(tensor) in tied} | conversions


def _untie(model: Any, names: Collection[str]) -> None:
    """Make these parameters distinct. The others stay with the one that the model ties them to."""
    parameters, seen = dict(model.named_parameters(remove_duplicate=False)), set()
    for name in sorted(
        parameters.keys() & names, key=lambda name: (name in model.all_tied_weights_keys, name)
    ):
        if id(parameters[name]) in seen:
            parent, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(parent), leaf, copy.deepcopy(parameters[name]))
        seen.add(id(parameters[name]))
