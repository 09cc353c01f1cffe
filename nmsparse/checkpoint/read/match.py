"""Which stored tensors make which of a model's weights, and the way back from those to these."""

from collections.abc import Iterator, Mapping

import numpy as np

from ..._calibration.fit.pruner import PrunedWeight, shortfall
from ..._calibration.pipeline import TextWeights
from ..._calibration.trace.runner import block_of
from ..._calibration.trace.weights import Weight
from ..._core import arrays
from ..._hf.conversions import Recipe
from ..._hf.meta_model import StoredModel
from ...pruning.layer import Pruned
from ..write.writer import Measures
from .plan import Selection, Sparsity
from .source import Checkpoint


class Match:
    """After `restrict`, `weights` has the model's weights that the chosen tensors make."""

    def __init__(self, source: Checkpoint, stored: StoredModel) -> None:
        self._source, self._stored = source, stored
        self._found = TextWeights(stored.model, convolutions=True)
        self._recipes: dict[str, list[Recipe]] = {block: [] for block in self._found.blocks}

    def restrict(self, selection: Selection) -> None:
        """Match the chosen tensors to the model's weights, and take the others out of the selection."""
        homes: dict[str, str] = {}
        # A shared weight is pruned under its first name.
        for name, _ in self._stored.model.named_parameters():
            if recipe := self._stored.recipes.get(name):
                homes |= {stored: name for stored in recipe.stored_names if stored not in homes}
        obstacles = {
            name: self._obstacle(homes[name], selection.chosen) if name in homes else "not used by the model"
            for name in selection.chosen
        }
        for name, obstacle in obstacles.items():
            if obstacle:
                selection.skip(name, obstacle)
        for home in dict.fromkeys(homes[name] for name in selection.chosen):
            block = str(block_of(home, self._found.blocks))
            self._recipes[block].append(self._recipe_of(home))

    @property
    def weights(self) -> dict[str, Weight]:
        return {name: self._found.weights[name] for block in self._recipes for name in self.names_in(block)}

    def blocks(self) -> Iterator[tuple[int, str, list[str]]]:
        """The number and name of each block that has chosen tensors, and their stored names."""
        for number, (block, recipes) in enumerate(self._recipes.items()):
            if recipes:
                yield number, block, [name for recipe in recipes for name in recipe.stored_names]

    def stored_names(self, name: str) -> list[str]:
        return self._stored.recipes[name].stored_names if name in self._stored.recipes else []

    def names_in(self, block: str) -> list[str]:
        return [name for recipe in self._recipes[block] for name in recipe.made_names]

    def rate(self, block: str, results: Mapping[str, PrunedWeight]) -> Measures:
        """A stored tensor has the error of the weights that it goes into."""
        measures: Measures = {}
        for recipe in self._recipes[block]:
            own = {name: results[name] for name in recipe.made_names}
            error = sum(result.error for result in own.values()) / len(own)
            measures |= {name: {"reconstruction_error": error} for name in recipe.stored_names}
            if any(result.by_magnitude.any() for result in own.values()):
                marks = {name: r.by_magnitude for name, r in own.items()}
                if recipe.converter:
                    marks = {
                        name: marks[name].view(*r.mask.shape[:-1], 1).expand_as(r.mask)
                        for name, r in own.items()
                    }
                (stored,) = recipe.unmake(self._stored.model, self._stored.shapes, [marks])
                for name, marked in stored.items():
                    measures[name] |= {"by_magnitude": shortfall(marked)} if marked.any() else {}
        return measures

    def as_stored(self, block: str, pruned: Mapping[str, Pruned | PrunedWeight]) -> dict[str, Pruned]:
        stored: dict[str, Pruned] = {}
        for recipe in self._recipes[block]:
            own = {name: pruned[name] for name in recipe.made_names}
            states = [
                {name: each.weights for name, each in own.items()},
                {name: each.mask for name, each in own.items()},
            ]
            weights, masks = recipe.unmake(self._stored.model, self._stored.shapes, states)
            for name in weights:
                with arrays.borrow(weights=weights[name].cpu(), mask=masks[name].cpu()) as call:
                    stored[name] = Pruned(*map(np.ascontiguousarray, call.arrays))
        return stored

    def _recipe_of(self, name: str) -> Recipe:
        recipe = self._stored.recipes[name]
        return recipe if recipe.converter else recipe._replace(target=name)

    def _obstacle(self, home: str, chosen: Mapping[str, Sparsity]) -> str | None:
        """Why the stored tensors that make this weight cannot be calibrated."""
        recipe = self._recipe_of(home)
        if unfit := [name for name in recipe.made_names if name not in self._found.weights]:
            return self._found.why_unfit(unfit[0])
        if (
            not recipe.keeps_patterns
            or len({self._source.tensors[name].dtype for name in recipe.stored_names}) > 1
        ):
            return "rearranged by transformers on loading, so it cannot be calibrated"
        if any(name not in chosen for name in recipe.stored_names):
            return "fused by transformers with a tensor that is not selected"
        sparsity = chosen[recipe.stored_names[0]]
        for weight in (self._found.weights[name] for name in recipe.made_names):
            # The command's own idea of which way a tensor lies is what `check` and `pack` go by.
            is_turned = recipe.turns or (
                weight.inputs_axis != (0 if sparsity.transposed else 1) and len(weight.shape) == 2
            )
            if not sparsity.transposable and (
                is_turned or (weight.is_convolution and not weight.inputs_axis)
            ):
                return "its axis of inputs cannot be told from the file"
            if obstacle := weight.obstacle(sparsity.m, sparsity.transposable):
                return obstacle
        return None
