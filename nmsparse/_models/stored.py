"""A saved model that transformers builds with no weights, which are then read as each block needs them."""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.initialization import meta_device_safe_creation_ops
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .. import _arrays
from .names import targets
from .runner import Runner, State, named_tensors

_LOCAL_AND_SAFE = {"local_files_only": True, "trust_remote_code": False}


class _Recipe(NamedTuple):
    """How transformers makes one or more of a model's tensors: from one stored tensor, or by a converter."""

    target: str
    sources: list[tuple[str, str | None]]  # each stored name, and the converter's pattern that matches it
    converter: Any


class StoredModel:
    """The causal language model in `folder`, with `settings` in its config.json and tensors of `shapes`.

    `model` has its weights on the meta device. `stored_names` gives the stored name of each of its tensors
    that loads unchanged, and `converted` has the stored tensors that transformers rearranges.
    """

    def __init__(
        self, folder: Path, settings: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        _require_causal(folder, settings)
        with _loading(folder, "configuration and tokenizer"):
            self.config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL_AND_SAFE)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_LOCAL_AND_SAFE)
        # Finding no files, transformers makes up a tokenizer of special tokens and perhaps a space.
        if len(self.tokenizer.get_vocab().keys() - self.tokenizer.all_special_tokens) < 2:
            raise ValueError(f"{folder} has no tokenizer files; copy them in from the original model")
        vars(self.config).pop("quantization_config", None)  # a packed tensor is read as a dense one
        with _loading(folder, "model"), torch.device("meta"), meta_device_safe_creation_ops():
            # The default attention, and not a hub kernel that the configuration names.
            self.model = transformers.AutoModelForCausalLM.from_config(
                self.config, dtype=torch.float32, attn_implementation=None, trust_remote_code=False
            )
        self._folder = folder
        self._recipes = _find_recipes(self.model, shapes)
        self.stored_names = {
            name: recipe.sources[0][0] for name, recipe in self._recipes.items() if not recipe.converter
        }
        self.converted = {name for r in self._recipes.values() if r.converter for name, _ in r.sources}
        self._check_tensors(shapes)

    def runner(self, read: Callable[[str], np.ndarray], device: torch.device) -> Runner:
        """A runner that gets each stored tensor from `read`."""
        self._place_tensors()
        return Runner(self.model, device, partial(self._load, read))

    def _check_tensors(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        optional = self.model._keys_to_ignore_on_load_missing or ()
        for name, tensor in self.model.state_dict().items():
            if name not in self._recipes and not any(re.search(pattern, name) for pattern in optional):
                raise ValueError(f"{self._folder} lacks weights that its model needs, such as {name}")
            if name in self.stored_names:
                self._check_shape(name, shapes[self.stored_names[name]], tensor.shape)

    def _check_shape(self, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if found != expected:
            raise ValueError(
                f"{self._folder} has {name} with the shape {tuple(found)}, but its configuration "
                f"asks for {tuple(expected)}"
            )

    def _place_tensors(self) -> None:
        """Put just the stored tensors on the meta device, and let the model compute the others.

        A constructor may ignore the default device, as `torch.normal` does.
        """
        for name, tensor in named_tensors(self.model).items():
            is_stored = name in self._recipes
            if is_stored != tensor.is_meta:
                made = torch.zeros(tensor.shape, dtype=tensor.dtype, device="meta" if is_stored else "cpu")
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                tensor = torch.nn.Parameter(made, requires_grad=False) if is_parameter else made
                parent, _, leaf = name.rpartition(".")
                setattr(self.model.get_submodule(parent), leaf, tensor)
            if is_stored:
                tensor._is_hf_initialized = True
        self.model.initialize_weights()

    def _load(self, read: Callable[[str], np.ndarray], names: Collection[str]) -> State:
        made: State = {}
        for name in names:
            recipe = self._recipes[name]
            if name not in made and recipe.target not in made:
                made |= self._make(read, recipe)
        tensors = {name: made.get(name, made[self._recipes[name].target]) for name in names}
        for name, tensor in tensors.items():
            self._check_shape(name, tensor.shape, self.model.get_parameter_or_buffer(name).shape)
        return tensors

    def _make(self, read: Callable[[str], np.ndarray], recipe: _Recipe) -> State:
        if not recipe.converter:
            return {recipe.target: _arrays.from_host(read(recipe.sources[0][0]))}
        converter = copy.deepcopy(recipe.converter)
        for name, pattern in recipe.sources:
            converter.add_tensor(recipe.target, name, pattern, _arrays.from_host(read(name)))
        with _loading(self._folder, f"tensor {recipe.target}"):
            made = converter.convert(recipe.target, model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}


def _find_recipes(model: Any, stored: Collection[str]) -> dict[str, _Recipe]:
    """For each of the model's tensors that can be loaded, how; by transformers' own conversion mapping."""
    mapping = get_model_conversion_mapping(model)
    converters = [step for step in mapping if isinstance(step, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    expected = model.state_dict(keep_vars=True)
    recipes: dict[str, _Recipe] = {}
    for name, (key, pattern) in targets(model, mapping, stored).items():
        recipes.setdefault(key, _Recipe(key, [], by_pattern.get(pattern))).sources.append((name, pattern))
    for recipe in [recipe for recipe in recipes.values() if recipe.converter]:
        first, *others = recipe.converter.target_patterns
        recipes |= {recipe.target.replace(first, other): recipe for other in others}
    tied = {id(expected[name]): recipe for name, recipe in recipes.items() if name in expected}
    return {name: tied[id(tensor)] for name, tensor in expected.items() if id(tensor) in tied} | recipes


def _require_causal(folder: Path, settings: Mapping[str, Any]) -> None:
    model_type = settings.get("model_type")
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(model_type))
    if causal_class is None and "auto_map" in settings:
        raise ValueError(f"{folder} needs its own code, which is never run; prune it by magnitude")
    # BERT has a causal class too, but its checkpoints are not trained as one.
    classes = settings.get("architectures") or [causal_class]
    if causal_class is None or not any(
        name == causal_class or name.endswith("ForCausalLM") for name in classes
    ):
        kind = classes[0] or model_type
        raise ValueError(
            f"{folder} holds {kind!r}, which is not a causal language model; prune it by magnitude"
        )


@contextmanager
def _loading(folder: Path, what: str) -> Iterator[None]:
    """The many kinds of error from transformers as one."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"transformers cannot load the {what} in {folder}: {error}") from error
