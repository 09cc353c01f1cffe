"""The tensors of a checkpoint that nmsparse reads itself, because transformers has no place for them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..packed import encodings
from ..packed.encodings import Encoding


class Files:
    """A checkpoint's safetensors files. ``entries`` comes from their headers."""

    def __init__(self, paths: Sequence[str] | None) -> None:
        if not paths or not all(str(path).endswith(".safetensors") for path in paths):
            raise ValueError("a model with nmsparse's layers loads only from a folder of safetensors files")
        self.folder = Path(paths[0]).parent
        self.entries: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._paths: dict[str, str] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (the file cannot be iterated over)
                        part = file.get_slice(name)
                        self.entries[name] = part.get_dtype(), tuple(part.get_shape())
                        self._paths[name] = path
            except SafetensorError as error:
                raise ValueError(f"{path} is cut short or damaged ({error})") from None

    def read_like(self, name: str, like: Tensor) -> Tensor:
        """On the device of `like` and, unless it holds integers, in its dtype."""
        with safe_open(self._paths[name], "pt") as file:
            tensor = file.get_tensor(name)
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)

    def damaged(self, name: str, cause: object) -> ValueError:
        return encodings.damaged(name, self.folder, cause)

    def decode(self, name: str, encoding: Encoding, first: Tensor) -> tuple[dict[str, Tensor], Any]:
        """A tensor's parts and their checked matrix. `first` is the part that transformers has loaded."""
        parts = {
            part: first if key == name else self.read_like(key, first)
            for part, key in encoding.keys(name).items()
        }
        try:
            return parts, encoding.matrix(parts)
        except ValueError as error:
            raise self.damaged(name, str(error).partition("; ")[0]) from None
