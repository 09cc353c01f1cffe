"""``from_pretrained`` for a folder that describes packed tensors or other layers of ours.

The model's dense layers stay in place while transformers loads, each with a weight of the stored shape, so
transformers renames, casts and places that weight and the bias as it would any other. Then each gives way
to our layer, which takes those two and reads the rest of its tensors from the files.
"""

import re
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torch import Tensor, nn

from .._core.checks import some_of
from ..packed import encodings
from ..packed.encodings import Encoding
from ..torch._packed_base import compile_kernels
from ..torch.dense import count_owners, dense_weight, is_conv1d, is_dense, obstacle
from .layer_entries import build_layer, layer_for
from .renaming import Target, targets
from .tensor_files import Files
from .versions import TRANSFORMERS

with TRANSFORMERS.guard():
    from transformers.core_model_loading import WeightConverter
    from transformers.quantizers import HfQuantizer, auto
    from transformers.utils.quantization_config import QuantizationConfigMixin


class Description(QuantizationConfigMixin):
    """config.json's ``quantization_config``, as transformers wants it."""

    def __init__(self, /, **fields: Any) -> None:
        self.quant_method, self.fields = encodings.QUANT_METHOD, fields

    def to_dict(self) -> dict[str, Any]:
        return dict(self.fields)


class Loader(HfQuantizer):
    """Takes part in one call of ``from_pretrained``, and leaves an ordinary model that holds our layers."""

    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._files = Files(options.get("checkpoint_files"))
        self._packed, self._entries = self._files.contents(self.quantization_config.to_dict())
        for name, tensor in self._packed.items():
            tensor.check_headers(self._files.entries, name, self._files.folder)
        for name in self._files.entries.keys() - self._packed.keys():
            if encodings.looks_packed(self._files.entries, name):
                raise self._files.damaged(name, "it is packed, but nothing describes it")
        # By stored name: the model's key and the layer that will take it, or None if it is to be expanded.
        self._places: dict[str, tuple[str, nn.Module | None]] = {}
        # transformers 5.17 does not pass the model to the next step. Nor does it compare shapes
        # for a quantiser, or cast a renamed tensor for one that is pre_quantized.
        self._model, self.pre_quantized = model, False
        self._shapes = {key: tensor.shape for key, tensor in model.named_parameters(remove_duplicate=False)}

    @TRANSFORMERS.guard()
    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """The first moment at which the model and all its renamings are known."""
        model = self._model
        found, owners = targets(model, conversions, self._files.entries), count_owners(model)
        ours = {*self._packed, *self._entries}
        self._dense = {to.key: name for name, to in found.items() if name not in ours and not to.is_converted}
        expanded: dict[str, list[str]] = {}
        for name, tensor in self._packed.items():
            if name in found and (reason := self._prepare_packed(model, name, tensor, found[name], owners)):
                expanded.setdefault(reason, []).append(name)
        for name in self._entries:
            self._prepare_layer(model, name, found.get(name))
        if expanded:
            causes = "; ".join(f"{some_of(names)} ({reason})" for reason, names in expanded.items())
            warnings.warn(f"these tensors cannot run packed, and are made dense: {causes}", stacklevel=2)

        # A converter may rename all of a part's key but its ending.
        ignored = {f"{end}$" for tensor in self._packed.values() for end in tensor.keys("").values() if end}
        ignored |= {rf"(^|\.){re.escape(key)}$" for name in self._entries for key in self._own_keys(name)}
        model._keys_to_ignore_on_load_unexpected = ignored.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )
        return [_Expanding.around(each, self._expand) for each in conversions]

    @TRANSFORMERS.guard()
    def postprocess_model(self, model: Any, **options: Any) -> Any:
        for name, (key, layer) in self._places.items():
            loaded = model.get_parameter_or_buffer(key)
            if loaded.is_meta or type(loaded) not in (nn.Parameter, Tensor):
                raise ValueError(
                    f"{key} was offloaded or sharded while loading, which nmsparse's layers do not support; "
                    "give it a device in device_map, and call fully_shard afterwards"
                )
            if layer is None:
                loaded.data = self._expand(name, loaded)
            else:
                self._install(model, name, key.rpartition(".")[0], layer)
        for key, tensor in model.named_parameters():
            if tensor.shape != (shape := self._shapes.get(key, tensor.shape)):
                cause = f"it has shape {tuple(tensor.shape)}, and the model needs {tuple(shape)}"
                raise self._files.damaged(key, cause)
            if key in self._dense and type(tensor) is nn.Parameter and not tensor.is_meta:
                self._files.check_loaded(self._dense[key], tensor)
        conversions = [getattr(each, "original", each) for each in model._weight_conversions]
        self.remove_quantization_config(model)
        model._weight_conversions = conversions
        compile_kernels(model)
        return model

    def _prepare_packed(
        self, model: Any, name: str, tensor: Encoding, target: Target, owners: Counter[nn.Parameter]
    ) -> str | None:
        """Make room for a packed tensor, and say why if it must be expanded."""
        if target.is_converted:
            return "transformers splits, merges or permutes it"
        shape = tuple(model.get_parameter_or_buffer(target.key).shape)
        if shape != tensor.dense_shape:
            raise self._files.damaged(
                name, f"it stands for shape {tensor.dense_shape}, and the model needs {shape}"
            )
        reason = _why_dense(model, target.key, tensor, owners)
        layer = None
        if reason is None:
            layer = layer_for(tensor.scheme, tensor.shape, self._prepare_bias(model, name, target.key))
        self._reserve(model, name, target.key, layer)
        return reason

    def _prepare_layer(self, model: Any, name: str, target: Target | None) -> None:
        if name not in self._files.entries:
            raise self._files.damaged(name, "config.json describes it, but no file holds it")
        if target is None:
            return  # It belongs to a part that this class lacks, such as a head.
        dense = None if target.is_converted else _dense_layer(model, target.key)
        if dense is None:
            raise self._files.damaged(name, "the model has no linear layer for it")
        shape, bias = tuple(dense_weight(dense).shape), self._prepare_bias(model, name, target.key)
        encodings.check_array(self._files.entries, name, self._files.folder, (0, shape[1]))
        try:
            layer = build_layer(self._entries[name], shape, bias)
        except (TypeError, ValueError) as error:
            raise self._files.damaged(name, f"its entry in config.json is not valid ({error})") from None
        self._reserve(model, name, target.key, layer)

    def _prepare_bias(self, model: Any, name: str, key: str) -> bool:
        """Whether the layer has a bias. One that was put in by hand may have gained it."""
        dense = model.get_submodule(key.rpartition(".")[0])
        if dense.bias is None and name.removesuffix("weight") + "bias" in self._files.entries:
            dense.bias = nn.Parameter(dense.weight.new_empty(len(dense_weight(dense))))
        return dense.bias is not None

    def _reserve(self, model: Any, name: str, key: str, layer: nn.Module | None) -> None:
        place = model.get_parameter_or_buffer(key)
        place.data = place.new_empty(self._files.entries[name][1])
        self._places[name] = key, layer

    def _own_keys(self, name: str) -> list[str]:
        """The keys in a layer's state dict of the stored tensors that transformers does not load."""
        prefix = name.removesuffix("weight")
        keys = [each.removeprefix(prefix) for each in self._files.entries if each.startswith(prefix)]
        return [key for key in keys if key not in ("weight", "bias")]

    def _expand(self, name: str, loaded: Tensor) -> Tensor:
        if name not in self._packed:
            return loaded
        tensor = self._packed[name]
        dense = self._files.decode(name, tensor, loaded)[1].to_dense()
        return (dense.T if tensor.transposed else dense).contiguous()

    def _install(self, model: Any, name: str, path: str, layer: nn.Module) -> None:
        dense = model.get_submodule(path)
        if name in self._packed:
            for part, tensor in self._files.decode(name, self._packed[name], dense.weight)[0].items():
                is_new = isinstance(getattr(layer, part), nn.Parameter) and tensor is not dense.weight
                setattr(layer, part, nn.Parameter(tensor) if is_new else tensor)
            layer.bias, layer.is_checked = dense.bias, True
        else:
            self._fill(layer, name, dense)
        if hasattr(dense, "_hf_hook"):  # It moves the input, if the model spans several devices.
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(layer, dense._hf_hook)
        layer.replaces_conv1d = is_conv1d(dense)
        for parameter in layer.parameters():
            parameter._is_hf_initialized = True  # as on all else that comes from the folder
        model.set_submodule(path, layer.train(dense.training))

    def _fill(self, layer: nn.Module, name: str, dense: nn.Module) -> None:
        state = {} if dense.bias is None else {"bias": dense.bias}
        for key in self._own_keys(name):
            state[key] = self._files.read_like(name.removesuffix("weight") + key, dense.weight)
        try:
            layer.load_state_dict(state, assign=True)
        except (RuntimeError, TypeError, ValueError) as error:
            raise self._files.damaged(name, " ".join(str(error).split())) from None


class _Expanding(WeightConverter):
    """A converter that gets dense tensors in place of packed ones."""

    @classmethod
    def around(cls, conversion: Any, expand: Callable[[str, Tensor], Tensor]) -> Any:
        if not isinstance(conversion, WeightConverter):
            return conversion
        patterns = conversion._original_source_patterns, conversion._original_target_patterns
        self = cls(*map(list, patterns), conversion.operations, conversion.force_cpu)
        self.scope_prefix, self.base_model_prefix = conversion.scope_prefix, conversion.base_model_prefix
        # transformers copies a converter deeply for each tensor, which would copy a bound method's object.
        self.original, self._expand = conversion, lambda name, tensor: expand(name, tensor)
        return self

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        def load() -> Tensor:
            return self._expand(source_key, future.result() if isinstance(future, Future) else future())

        super().add_tensor(target_key, source_key, source_pattern, load)


def _dense_layer(model: nn.Module, key: str) -> nn.Module | None:
    path, _, leaf = key.rpartition(".")
    module = model.get_submodule(path)
    return module if leaf == "weight" and is_dense(module) else None


def _why_dense(model: Any, key: str, tensor: Encoding, owners: Counter[nn.Parameter]) -> str | None:
    dense, ties = _dense_layer(model, key), model.all_tied_weights_keys
    if dense is None:
        return "it is not a linear layer's weight"
    if key in ties or key in ties.values():
        return "it is tied to another tensor"
    if tensor.transposed != is_conv1d(dense):
        return "it was packed along the layer's outputs"
    return obstacle(dense, owners)


def register() -> None:
    if encodings.QUANT_METHOD not in auto.AUTO_QUANTIZER_MAPPING:
        auto.register_quantization_config(encodings.QUANT_METHOD)(Description)
        auto.register_quantizer(encodings.QUANT_METHOD)(Loader)
