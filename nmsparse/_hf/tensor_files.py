"""The tensors of a checkpoint that nmsparse reads itself, because transformers has no place for them."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..packed import NMMatrix, encodings
from ..packed.encodings import PackedTensor, bitmap_key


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

    def read(self, name: str) -> Tensor:
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name)

    def damaged(self, name: str, cause: object) -> ValueError:
        return encodings.damaged(name, self.folder, cause)

    def matrix(self, name: str, tensor: PackedTensor, values: Tensor) -> NMMatrix:
        """The checked matrix with these values, laid out as the dense tensor is."""
        bitmap = self.read(bitmap_key(name)).to(values.device)
        return encodings.checked_matrix(name, self.folder, tensor, values, bitmap)
