"""A checkpoint as a running language model: for calibration, and for perplexity."""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .. import _arrays
from .._models.causal_lm import linear_layers, perplexity, prune_blocks
from .._models.replay import choose_device
from .._models.text import read_text
from .._models.windows import calibration_windows, evaluation_windows
from ..pruning import prune_layer
from .plan import Plan
from .rewrite import Pruner
from .shards import Shard, Tensor, open_shard
from .source import CONFIG, Checkpoint, read_json

_LOCAL_AND_SAFE = {"local_files_only": True, "trust_remote_code": False}
_TORCH_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


class Calibration:
    """A model and its calibration windows, pruned block by block as the shards ask for its weights."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        text: Path,
        windows: int | None,
        window_length: int | None,
        device: str | None,
    ) -> None:
        self._checkpoint, self._device = checkpoint, choose_device(device)
        self._windows = calibration_windows(
            *_load_preprocessing(checkpoint), read_text(text), windows, window_length
        )
        self._model = _load_model(checkpoint)
        self._layers = linear_layers(self._model)
        self._model_names: dict[str, str] = {}
        self.settings = _describe(self._windows)

    def restrict(self, plan: Plan) -> None:
        """Match the plan's tensors to the model's layers, and take the others off the plan."""
        prefix = f"{self._model.base_model_prefix}."  # older checkpoints leave it out
        for shard, tensor in self._checkpoint.tensors():
            if tensor.name not in plan.layouts:
                continue
            name = tensor.name if tensor.name in self._layers else prefix + tensor.name
            if name not in self._layers:
                plan.skip(tensor.name, "not a linear layer in a block, so it cannot be calibrated")
            elif _differ(self._layers[name].weight, _read_as_torch(shard, tensor)):
                plan.skip(tensor.name, "rearranged by transformers on loading, so it cannot be calibrated")
            else:
                self._model_names[tensor.name] = name

    def pruner(
        self, n: int, m: int, method: str, solver: str, completed: list[Path], on_tensor: Callable[[], None]
    ) -> Pruner:
        """Supplies `rewrite_shard` with pruned weights. Those in the `completed` shards are read back."""
        finished = {
            self._model_names[tensor.name]: partial(_read_as_torch, shard, tensor)
            for shard in map(open_shard, completed)
            for tensor in shard.tensors
            if tensor.name in self._model_names
        }
        prune = partial(prune_layer, n=n, m=m, method=method, solver=solver)
        steps = prune_blocks(
            self._model, self._windows, {*self._model_names.values()}, prune, self._device, finished
        )
        errors: dict[str, float] = {}

        def pruned(name: str, values: np.ndarray) -> tuple[np.ndarray, float]:
            model_name = self._model_names[name]
            while model_name not in errors:
                errors.update([next(steps)])
                on_tensor()
            with _arrays.borrow(weight=self._layers[model_name].weight) as call:
                return call.arrays[0].astype(values.dtype, copy=False), errors[model_name]

        return pruned


class Evaluation:
    """Perplexity on the first windows of a text file. Made early, so that bad input fails early."""

    def __init__(self, source: Checkpoint, text: Path, device: str | None) -> None:
        self._source, self._device = source, choose_device(device)
        self._windows = evaluation_windows(*_load_preprocessing(source), read_text(text))

    def compare(self, pruned: Checkpoint) -> dict[str, Any]:
        """The report's entry, from the two models as they load from disk."""
        entry = _describe(self._windows)
        for when, checkpoint in (("before", self._source), ("after", pruned)):
            value = perplexity(_load_model(checkpoint), self._windows, self._device)
            entry[when] = value if math.isfinite(value) else None
        return entry


def _describe(windows: torch.Tensor) -> dict[str, Any]:
    digest = hashlib.sha256(windows.numpy().tobytes()).hexdigest()
    return {"windows": windows.shape[0], "window_length": windows.shape[1], "tokens_sha256": digest}


def _differ(loaded: torch.Tensor, stored: torch.Tensor) -> bool:
    return not loaded.detach().nan_to_num().equal(stored.to(loaded.dtype).nan_to_num())


def _read_as_torch(shard: Shard, tensor: Tensor) -> torch.Tensor:
    return torch.from_numpy(shard.read(tensor).view(np.uint8)).view(_TORCH_DTYPES[tensor.dtype])


def _load_preprocessing(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The configuration and the tokenizer, if the checkpoint is a causal language model that we can run."""
    folder = checkpoint.path
    if not checkpoint.has_config:
        raise ValueError(
            f"running a model needs a folder with {CONFIG} and a tokenizer, which {folder} is not"
        )
    settings = read_json(folder / CONFIG)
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
    if "quantization_config" in settings:
        raise ValueError(f"{folder} is quantised; prune the floating-point model, then quantise it")
    with _loading(folder, "configuration and tokenizer"):
        config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL_AND_SAFE)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_LOCAL_AND_SAFE)
    # Finding no files, transformers makes up a tokenizer of special tokens and perhaps a space.
    if len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) < 2:
        raise ValueError(f"{folder} has no tokenizer files; copy them in from the original model")
    return config, tokenizer


def _load_model(checkpoint: Checkpoint) -> Any:
    # Not the configuration's dtype, which may be narrower than the stored weights.
    stored = {
        tensor.dtype
        for _, tensor in checkpoint.tensors()
        if tensor.dtype in _TORCH_DTYPES and tensor.shape[1:]
    }
    dtype = _TORCH_DTYPES[stored.pop()] if len(stored) == 1 else torch.float32
    with _loading(checkpoint.path, "weights"):
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.path,
            dtype=dtype,
            use_safetensors=True,
            attn_implementation=None,  # the default, and not a hub kernel that the configuration names
            output_loading_info=True,
            **_LOCAL_AND_SAFE,
        )
    if info["missing_keys"]:
        raise ValueError(
            f"{checkpoint.path} lacks weights that its model needs, such as {min(info['missing_keys'])}"
        )
    return model


@contextmanager
def _loading(folder: Path, what: str) -> Iterator[None]:
    """No progress bars from transformers, and its many kinds of error as one."""
    logging = transformers.utils.logging
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        raise ValueError(f"transformers cannot load the {what} in {folder}: {error}") from error
    finally:
        if had_bars:
            logging.enable_progress_bar()
