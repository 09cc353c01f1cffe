"""A saved model that transformers builds with no weights, which are then read as each block needs them."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from .._core import arrays
from .._core.name_filter import OUTPUT_HEAD, NameFilter
from ..torch._state import State, named_tensors, override_tensors
from .conversions import find_conversions
from .models import is_causal
from .versions import TRANSFORMERS

with TRANSFORMERS.guard():
    from transformers.initialization import meta_device_safe_creation_ops

_LOCAL_AND_SAFE = {"local_files_only": True, "trust_remote_code": False}
# For a configuration that names no class.
_LIKELY_CLASSES = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM")


class MetaModel:
    """The model in `folder`, with `settings` in its config.json and tensors of `shapes`.

    `model` has its weights on the meta device, and `conversions` says how each is made from stored tensors.
    """

    def __init__(
        self, folder: Path, settings: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        if str(kind := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
            cause = f"has the model type {kind!r}, which transformers does not know"
            if "auto_map" in settings:
                cause = "needs its own code, which is never run"
            raise ValueError(f"{folder} {cause}; prune it by magnitude")
        with _loading(folder, "configuration"):
            config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL_AND_SAFE)
        vars(config).pop("quantization_config", None)  # a packed tensor is read as a dense one
        build = _builder(folder, config)
        with _loading(folder, "model"), torch.device("meta"), meta_device_safe_creation_ops():
            # The default attention, and not a hub kernel that the configuration names.
            self.model = build(
                config, dtype=torch.float32, attn_implementation=None, experts_implementation=None
            )
        self._folder, self.shapes, self._is_placed = folder, shapes, False
        self.conversions = find_conversions(self.model, shapes)
        self._expected = self.model.state_dict(keep_vars=True)

    def load_tokenizer(self) -> Any:
        with _loading(self._folder, "tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, **_LOCAL_AND_SAFE)
        # Finding no files, transformers makes up a tokenizer of special tokens and perhaps a space.
        if len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) < 2:
            raise ValueError(f"{self._folder} has no tokenizer files; copy them in from the original model")
        return tokenizer

    @TRANSFORMERS.guard()
    def require_whole(self) -> None:
        """An encoder may do without its pooler, which no block depends on."""
        optional, roles = self.model._keys_to_ignore_on_load_missing or (), NameFilter(self._expected, (), ())
        for name, tensor in self._expected.items():
            if conversion := self.conversions.get(name):
                if not conversion.converter:
                    self._check_shape(name, self.shapes[conversion.stored_names[0]], tensor.shape)
            elif not any(re.search(pattern, name) for pattern in optional) and (
                is_causal(self.model) or roles.reason_to_skip(name) != OUTPUT_HEAD
            ):
                raise ValueError(f"{self._folder} lacks weights that its model needs, such as {name}")

    def loader(self, read: Callable[[str], np.ndarray]) -> Callable[[Collection[str]], State]:
        """`load` with this `read`, for a model that is now ready to run on what that gives."""
        if not self._is_placed:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                self._place_tensors()
            self._is_placed = True
        return partial(self.load, read)

    def load(self, read: Callable[[str], np.ndarray], names: Collection[str]) -> State:
        """The model's tensors of these names."""
        made: State = {}
        for name in names:
            conversion = self.conversions[name]
            if name not in made and conversion.target not in made:
                stored = {source: arrays.from_host(read(source)) for source in conversion.stored_names}
                # A converter may look up the parameters that it makes, for which a runner holds stand-ins.
                own = {
                    each: self._expected[each]
                    for each in conversion.made_names
                    if conversion.converter and each in self._expected
                }
                with _loading(self._folder, f"tensor {conversion.target}"), override_tensors(self.model, own):
                    made |= conversion.make(self.model, stored.pop)
        tensors = {name: made.get(name, made[self.conversions[name].target]) for name in names}
        for name, tensor in tensors.items():
            self._check_shape(name, tensor.shape, self._expected[name].shape)
        return tensors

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
            is_stored = name in self.conversions
            if is_stored != tensor.is_meta:
                made = torch.zeros(tensor.shape, dtype=tensor.dtype, device="meta" if is_stored else "cpu")
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                tensor = torch.nn.Parameter(made, requires_grad=False) if is_parameter else made
                parent, _, leaf = name.rpartition(".")
                setattr(self.model.get_submodule(parent), leaf, tensor)
            if is_stored:
                tensor._is_hf_initialized = True
        self.model.initialize_weights()


def _builder(folder: Path, config: Any) -> Callable[..., Any]:
    """What makes the class that the weights were trained in: BERT has a causal one too, for instance."""
    names = config.architectures or []
    mappings = [getattr(transformers, f"MODEL_FOR_{kind}_MAPPING") for kind in _LIKELY_CLASSES]
    usual = next(
        (each[type(config)] for each in [*mappings, transformers.MODEL_MAPPING] if type(config) in each), None
    )
    is_usual = not names or any(
        name == getattr(usual, "__name__", None) or name.endswith("ForCausalLM") for name in names
    )
    if is_usual and type(config) in mappings[0]:  # also for the text model in a multimodal configuration
        return partial(transformers.AutoModelForCausalLM.from_config, trust_remote_code=False)
    named: Any = getattr(transformers, names[0], None) if names else usual
    if not hasattr(named, "_from_config"):
        kind = names[0] if names else config.model_type
        raise ValueError(f"{folder} holds {kind!r}, which transformers cannot build; prune it by magnitude")
    return named._from_config


@contextmanager
def _loading(folder: Path, what: str) -> Iterator[None]:
    """The many kinds of error from transformers as one."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"transformers cannot load the {what} in {folder}: {error}") from error
