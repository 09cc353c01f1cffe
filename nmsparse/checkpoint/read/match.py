"""Which stored tensors make which of a model's weights, and the way back from those to these."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..._calibration.fit.layerwise import Result, shortfall
from ..._calibration.trace.structure import block_of
from ..._calibration.trace.weights import TextWeights, Weight
from ..._core.bundle import Pruned
from ..._hf.conversions import Conversion
from ..._hf.meta_model import MetaModel
from ...torch._state import to_host
from ...torch.dense import count_owners, weight_obstacle
from .history import Measures
from .selection import Selection, Sparsity
from .source import Checkpoint


class Match:
    """Takes out of `selection` what cannot be calibrated, and ties the rest to the model's `weights`.

    `conversions` has, for each block, those that make its weights.
    """

    def __init__(self, source: Checkpoint, model: MetaModel, selection: Selection) -> None:
        self._source, self.model = source, model
        scheme = next(iter(selection.chosen.values())).scheme.plain
        self._found = TextWeights(model.model, scheme, convolutions=True)
        self.conversions: dict[str, list[Conversion]] = {block: [] for block in self._found.blocks}
        self.weights: dict[str, Weight] = {}
        homes: dict[str, str] = {}
        # A shared weight is pruned under its first name.
        for name, _ in model.model.named_parameters():
            if conversion := self.model.conversions.get(name):
                homes |= {stored: name for stored in conversion.stored_names if stored not in homes}
        obstacles = {
            name: self._obstacle(homes[name], selection.chosen) if name in homes else "not used by the model"
            for name in selection.chosen
        }
        for name, obstacle in obstacles.items():
            if obstacle:
                selection.skip(name, obstacle)
        owners = count_owners(model.model)
        for home in dict.fromkeys(homes[name] for name in selection.chosen):
            block = str(block_of(home, self._found.blocks))
            self.conversions[block].append(self._conversion_of(home))
            if reason := self._wrapping_obstacle(home, selection.chosen, owners):
                for name in self.stored_names(home):
                    selection.unwrap(name, reason)
            scheme = selection.chosen[self.stored_names(home)[0]].scheme
            for name in self._conversion_of(home).made_names:
                self.weights[name] = self._found.weights[name]._replace(scheme=scheme)

    def block_numbers(self) -> dict[str, int]:
        """The place among all blocks of each one that has chosen tensors."""
        return {block: number for number, (block, own) in enumerate(self.conversions.items()) if own}

    def stored_names(self, name: str) -> list[str]:
        return self.model.conversions[name].stored_names if name in self.model.conversions else []

    def names_in(self, block: str) -> list[str]:
        return [name for conversion in self.conversions[block] for name in conversion.made_names]

    def rate(self, block: str, results: Mapping[str, Result]) -> Measures:
        """A stored tensor has the error of the weights that it goes into."""
        measures: Measures = {}
        for conversion in self.conversions[block]:
            own = {name: results[name] for name in conversion.made_names}
            error = sum(result.error for result in own.values()) / len(own)
            measures |= {name: {"reconstruction_error": error} for name in conversion.stored_names}
            if any(result.by_magnitude.any() for result in own.values()):
                marks = {name: r.by_magnitude for name, r in own.items()}
                if conversion.converter:
                    masks = {name: result.pruned.mask for name, result in own.items()}
                    marks = {
                        name: marks[name].view(*m.shape[:-1], 1).expand_as(m) for name, m in masks.items()
                    }
                (stored,) = conversion.unmake(self.model.model, self.model.shapes, [marks])
                for name, marked in stored.items():
                    measures[name] |= {"by_magnitude": shortfall(marked)} if marked.any() else {}
        return measures

    def as_stored(self, block: str, pruned: Mapping[str, Pruned]) -> dict[str, Pruned]:
        """The block's weights under their stored names, laid out as they are stored, in NumPy arrays."""
        stored: dict[str, Pruned] = {}
        for conversion in self.conversions[block]:
            own = {name: pruned[name] for name in conversion.made_names}
            states = [{name: getattr(each, key) for name, each in own.items()} for key in ("weight", "mask")]
            weights, masks = conversion.unmake(self.model.model, self.model.shapes, states)
            for name in weights:
                laid_out = replace(own[conversion.target], weight=weights[name], mask=masks[name])
                stored[name] = laid_out.map(to_host)
        return stored

    def _conversion_of(self, name: str) -> Conversion:
        conversion = self.model.conversions[name]
        return conversion if conversion.converter else conversion._replace(target=name)

    def _wrapping_obstacle(
        self, home: str, chosen: Mapping[str, Sparsity], owners: Counter[Any]
    ) -> str | None:
        """Why transformers could not load this weight into a layer of ours."""
        conversion = self._conversion_of(home)
        if conversion.converter:
            return "transformers splits, merges or permutes it"
        if reason := weight_obstacle(self.model.model, home, owners):
            return reason
        sparsity, weight = chosen[conversion.stored_names[0]], self._found.weights[home]
        is_turned = sparsity.transposed != (weight.inputs_axis == 0)
        return "its axis of inputs cannot be told from the file" if is_turned else None

    def _obstacle(self, home: str, chosen: Mapping[str, Sparsity]) -> str | None:
        """Why the stored tensors that make this weight cannot be calibrated."""
        conversion = self._conversion_of(home)
        if unfit := [name for name in conversion.made_names if name not in self._found.weights]:
            return self._found.why_unfit(unfit[0])
        dtypes = {self._source.tensors[name].dtype for name in conversion.stored_names}
        if not conversion.keeps_patterns or len(dtypes) > 1:
            return "rearranged by transformers on loading, so it cannot be calibrated"
        if any(name not in chosen for name in conversion.stored_names):
            return "fused by transformers with a tensor that is not selected"
        sparsity = chosen[conversion.stored_names[0]]
        for weight in (self._found.weights[name] for name in conversion.made_names):
            # The command's own idea of which way a tensor lies is what `check` and `pack` go by.
            is_turned = weight.inputs_axis != (0 if sparsity.transposed else 1) and len(weight.shape) == 2
            is_turned |= conversion.turns or (weight.is_convolution and not weight.inputs_axis)
            if is_turned and not sparsity.scheme.transposable:
                return "its axis of inputs cannot be told from the file"
            if obstacle := weight._replace(scheme=sparsity.scheme).obstacle():
                return obstacle
        return None
