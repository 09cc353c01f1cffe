"""The tensors of a checkpoint that nmsparse reads itself, because transformers has no place for them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ..packed import encodings, headers
from ..packed.encodings import Encoding

_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


def crc_of(tensor: Tensor) -> int:
    return headers.crc_of(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())


def index_of(paths: Sequence[Any]) -> dict[str, Any] | None:
    """The usual index in these shards' folder, if it is theirs."""
    path = Path(paths[0]).with_name(SAFE_WEIGHTS_INDEX_NAME)
    index = json.loads(path.read_bytes()) if paths[1:] and path.exists() else None
    return index if index and {*index["weight_map"].values()} == {Path(each).name for each in paths} else None


class Files:
    """A checkpoint's safetensors files. ``entries`` comes from their headers."""

    def __init__(self, paths: Sequence[str] | None) -> None:
        if not paths or not all(str(path).endswith(".safetensors") for path in paths):
            raise ValueError("a model with nmsparse's layers loads only from a folder of safetensors files")
        self.folder = Path(paths[0]).parent
        self.entries: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._paths: dict[str, str] = {}
        self._descriptions: dict[str, headers.Description] = {}
        self._crcs: dict[str, int] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
                    self._descriptions[path], crcs = headers.from_metadata(file.metadata(), set(names), path)
                    self._crcs |= crcs
                    for name in names:
                        part = file.get_slice(name)
                        self.entries[name] = part.get_dtype(), tuple(part.get_shape())
                        self._paths[name] = path
            except SafetensorError as error:
                raise ValueError(f"{path} is cut short or damaged ({error})") from None
        if index := index_of(paths):
            headers.require_one_checkpoint(index, self._crcs, self.folder / SAFE_WEIGHTS_INDEX_NAME)

    def contents(self, configured: object) -> tuple[dict[str, Encoding], dict[str, dict[str, Any]]]:
        """The packed tensors and other layers, by the files and by this `quantization_config`."""
        return headers.reconcile(configured, self.folder / "config.json", self._descriptions)

    def read_like(self, name: str, like: Tensor) -> Tensor:
        """On the device of `like` and, unless it holds integers, in its dtype."""
        with safe_open(self._paths[name], "pt") as file:
            tensor = file.get_tensor(name)
        self._check(name, tensor)
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)

    def check_loaded(self, name: str, loaded: Tensor) -> None:
        """Refuse a damaged array by what transformers made of it, unless a narrower dtype lost its bits."""
        stored = _DTYPES.get(self.entries[name][0], loaded.dtype)
        is_whole = name in self._crcs and torch.promote_types(stored, loaded.dtype) == loaded.dtype
        if is_whole and crc_of(loaded.to(stored)) != self._crcs[name]:
            self.read_like(name, loaded)  # A model may change a tensor as it loads, so the file decides.

    def damaged(self, name: str, cause: object) -> ValueError:
        return encodings.damaged(name, self.folder, cause)

    def decode(self, name: str, encoding: Encoding, first: Tensor) -> tuple[dict[str, Tensor], Any]:
        """A tensor's parts and their checked matrix. `first` is the part that transformers has loaded."""
        self.check_loaded(name, first)
        parts = {
            part: first if key == name else self.read_like(key, first)
            for part, key in encoding.keys(name).items()
        }
        try:
            return parts, encoding.matrix(parts)
        except ValueError as error:
            raise self.damaged(name, str(error).partition("; ")[0]) from None

    def _check(self, name: str, tensor: Tensor) -> None:
        if name in self._crcs:
            headers.require_crc(crc_of(tensor), self._crcs[name], name, self._paths[name])
