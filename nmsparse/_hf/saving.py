"""``save_pretrained`` for a model that holds our layers, however they got there.

transformers consults a quantiser only for a model that this quantiser loaded, so the method is wrapped.
A model without our layers passes through unchanged.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..packed import encodings
from ..packed.encodings import Encoding
from ..torch import KSLinear, _signature
from ..torch._compat import HIDDEN_CHILDREN
from ..torch._masked_layer import MaskedLinear, was_masked
from ..torch._pretrained import disown_source
from ..torch.dense import dense_weight, is_conv1d, is_dense, is_in_place_of_conv1d
from ..torch.layer import StructuredLinear
from .layer_entries import LAYERS, describe_layer, layer_class
from .patching import patch
from .saved_names import opens_under_own_names, original_names
from .sealing import sealing
from .versions import TRANSFORMERS

_NOT_DISTRIBUTED = "distributed_checkpoint=True cannot store nmsparse's layers; save the gathered model"


def register() -> None:
    layers: Any = StructuredLinear
    layers._is_hf_initialized = True  # Or transformers would write to the weight, as of any nn.Linear.
    patch(PreTrainedModel, "save_pretrained", _save_pretrained)


def _save_pretrained(save: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if only_adapters := _saves_only_adapters(model):
        disown_source(model)
    if only_adapters or not any(isinstance(m, StructuredLinear) or was_masked(m) for m in model.modules()):
        with _described(model.config, None):
            return save(model, *args, **kwargs)
    call = inspect.signature(save).bind(model, *args, **kwargs)
    with _described(model.config, _prepare(model, call.arguments)):
        return save(*call.args, **call.kwargs)


@TRANSFORMERS.guard()
def _saves_only_adapters(model: Any) -> bool:
    return model._hf_peft_config_loaded


def _prepare(model: Any, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """Put the tensors as they are stored among the arguments, and return their description."""
    skeleton = _skeleton(model)
    places = dict(skeleton.named_modules())
    layers, corrections = _sort_layers(model, places)
    given = arguments.get("state_dict")
    if given is not None or not arguments.get("distributed_checkpoint"):
        state = dict(model.state_dict()) if given is None else _fitted(given, layers)
        _store_finished(state, model, places)
        for path, placeholder in corrections.items() if state else ():
            state.pop(f"{path}.weight", None)
            state |= {} if placeholder is None else {f"{path}.weight": placeholder}
        arguments["state_dict"] = state
    elif layers or any(isinstance(each, MaskedLinear) and each.is_finished for each in model.modules()):
        raise ValueError(_NOT_DISTRIBUTED)
    if not layers:
        return None
    if arguments.get("distributed_checkpoint"):
        raise ValueError(_NOT_DISTRIBUTED)

    packed = {path: each for path, layer in layers.items() if (each := _encoding(path, layer, places[path]))}
    state = arguments["state_dict"] = _as_stored(state, layers, packed)
    names = _original_names(model, state, layers) if arguments.get("save_original_format", True) else None
    if names is None:
        if not opens_under_own_names(skeleton):
            raise ValueError(
                f"transformers converts the tensors of a {type(model).__name__} as it stores them, which "
                "nmsparse's layers do not survive; leave those layers dense, or call restore() before saving"
            )
        names, arguments["save_original_format"] = {path: f"{path}.weight" for path in layers}, False
    return encodings.describe(
        {names[path]: tensor for path, tensor in packed.items()},
        {names[path]: describe_layer(path, layer) for path, layer in layers.items() if path not in packed},
    )


def _skeleton(model: Any) -> nn.Module:
    """What ``from_pretrained`` will start from, or nothing if that takes more than the config."""
    cls, config = type(model), copy.deepcopy(model.config)
    try:
        inspect.signature(cls.__init__).bind(model, config)
    except TypeError:
        return nn.Module()
    with torch.device("meta"):
        return cls(config)


def _sort_layers(
    model: nn.Module, places: Mapping[str, nn.Module]
) -> tuple[dict[str, StructuredLinear], dict[str, Tensor | None]]:
    """Our layers that stand where the model's class puts a dense one, and the ``weight`` of other places.

    A layer that the class makes itself needs none. Where something wraps ours in a dense layer's place, as an
    adapter does, an empty one stops ``from_pretrained`` from making it up. ``Trainer`` can still resume.
    """
    layers, weights = {}, dict[str, Tensor | None]()
    for name, module in model.named_modules():
        if not isinstance(module, KSLinear if was_masked(module) else StructuredLinear):
            continue
        parts = _visible_parts(name)
        path, *parents = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
        place = places.get(path)
        if place is None:
            weights |= {each: _placeholder(module) for each in parents if is_dense(places.get(each))}
        elif is_dense(place):
            layers[path] = module
        elif isinstance(place, StructuredLinear) and (
            was_masked(module) or place.signature() == module.signature()
        ):
            weights[path] = None
        else:
            raise ValueError(
                f"{path} is a {type(module).__name__}, but from_pretrained would make a "
                f"{type(place).__name__} there, which cannot take its weights"
            )
    return layers, weights


def _fitted(given: Mapping[str, Tensor], layers: Mapping[str, StructuredLinear]) -> dict[str, Tensor]:
    """The caller's state dict, if it is one of these layers, with a cast of their integers undone."""
    state = dict(given)
    for path, layer in layers.items():
        weight = state.get(f"{path}.weight")
        is_signed = weight is not None and weight.numel() and f"{path}.weight_bitmap" not in state
        if is_signed and not _signature.matches(weight, layer.signature()):
            raise ValueError(
                f"{path}.weight in state_dict is {_signature.describe_stored(weight)}, but the model has "
                f"{_signature.describe(layer.signature())} there; save it from the model that it belongs to"
            )
        for key, own in layer.named_buffers(path):
            if key in state and state[key].is_floating_point() and not own.is_floating_point():
                state[key] = given[key].to(own.dtype)
                if not torch.equal(state[key].to(given[key].dtype), given[key]):
                    raise ValueError(f"{key} in state_dict has values that {own.dtype} cannot hold")
    return state


def _visible_parts(name: str) -> list[str]:
    return [part for part in name.split(".") if part not in HIDDEN_CHILDREN]


def _store_finished(state: dict[str, Tensor], model: nn.Module, places: Mapping[str, nn.Module]) -> None:
    """Store each layer that has had its dense finish as an ordinary one.

    All but a dense layer in a dense layer's place get an empty mask. It tells a resumed run of the finish,
    and stops ``from_pretrained`` from making up a masked layer that the model's class puts there.
    """
    for name, module in model.named_modules() if state else ():
        if not (mask := was_masked(module)):
            continue
        path = ".".join(_visible_parts(name))
        if isinstance(module, MaskedLinear) and module.is_finished:
            module.ordinary_state(state, f"{path}.")
        if isinstance(module, KSLinear) or not is_dense(places.get(path)):
            state[f"{path}.{mask}.keep"] = torch.empty(0, dtype=torch.bool, device="cpu")
        elif is_conv1d(places[path]) != is_in_place_of_conv1d(module):
            raise ValueError(
                f"{path} is now dense, but would be stored as the transpose of the "
                f"{type(places[path]).__name__} that belongs there; make masked layers with from_dense"
            )


def _placeholder(layer: StructuredLinear) -> Tensor:
    return torch.empty(0, layer.in_features, dtype=layer.weight.dtype, device="cpu")


def _encoding(path: str, layer: Any, place: nn.Module) -> Encoding | None:
    """How a layer is stored if it is a packed tensor."""
    shape = layer.out_features, layer.in_features
    if shape != dense_weight(place).shape:
        raise ValueError(
            f"{path} has shape {shape}, but the model's config gives {tuple(dense_weight(place).shape)}"
        )
    if layer_class(path, layer) not in LAYERS.values():
        return None
    encoding = encodings.encoding_for(shape, layer.scheme, is_conv1d(place))
    return None if encoding.obstacle(path) else encoding


def _as_stored(
    state: Mapping[str, Tensor], layers: Mapping[str, StructuredLinear], packed: Mapping[str, Encoding]
) -> dict[str, Tensor]:
    """Give each layer a ``weight`` that cannot pass for the dense one. A missing one would be made up."""
    stored = dict(state)
    for path, layer in layers.items():
        if path in packed:
            for own, key in packed[path].keys("weight").items():
                if f"{path}.{own}" in stored:
                    stored[f"{path}.{key}"] = stored.pop(f"{path}.{own}")
        elif state:  # It is empty on a rank that does not write.
            stored[f"{path}.weight"] = _placeholder(layer)
    return stored


def _original_names(
    model: Any, state: Mapping[str, Tensor], layers: Mapping[str, StructuredLinear]
) -> dict[str, str] | None:
    """The stored name of each layer's weight, unless the original format would part it from its siblings."""
    names = original_names(model, {*state, *(f"{path}.weight" for path in layers)})
    prefixes = {path: names.get(f"{path}.weight", "").removesuffix("weight") for path in layers}
    for path, prefix in prefixes.items():
        keys = {"weight", *(key.removeprefix(f"{path}.") for key in state if key.startswith(f"{path}."))}
        if any(names.get(f"{path}.{key}") != prefix + key for key in keys):
            return None
    return {path: f"{prefix}weight" for path, prefix in prefixes.items()}


@contextmanager
def _described(config: Any, description: dict[str, Any] | None) -> Iterator[None]:
    """Give the config this description, or none of ours, while it is saved."""
    if encodings.is_ours(getattr(config, "quantization_config", None)):
        del config.quantization_config  # It came with a packed folder's config, and describes that folder.
    if description is None:
        yield
        return
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError("a quantised model cannot be saved with nmsparse's layers; call restore() first")
    config.quantization_config = description
    try:
        with sealing(description):
            yield
    finally:
        del config.quantization_config
