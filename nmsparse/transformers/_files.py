"""The tensors of a checkpoint that nmsparse reads itself, because transformers has no place for them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._stored import PackedTensor, bitmap_key
from ..packed import NMMatrix

_FLOATS = ("F16", "BF16", "F32", "F64")


class _Entry(NamedTuple):
    path: str
    dtype: str
    shape: tuple[int, ...]


class Files:
    """A checkpoint's safetensors files. ``entries`` comes from their headers."""

    def __init__(self, paths: Sequence[str] | None) -> None:
        if not paths or not all(str(path).endswith(".safetensors") for path in paths):
            raise ValueError("a model with nmsparse's layers loads only from a folder of safetensors files")
        self.folder = Path(paths[0]).parent
        self.entries: dict[str, _Entry] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (the file cannot be iterated over)
                        part = file.get_slice(name)
                        self.entries[name] = _Entry(path, part.get_dtype(), tuple(part.get_shape()))
            except SafetensorError as error:
                raise ValueError(f"{path} is cut short or damaged ({error})") from None

    def read(self, name: str) -> Tensor:
        with safe_open(self.entries[name].path, "pt") as file:
            return file.get_tensor(name)

    def damaged(self, name: str, cause: object) -> ValueError:
        return ValueError(f"{name!r} in {self.folder} is damaged: {cause}")

    def check(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = _FLOATS) -> None:
        """Refuse a tensor that is missing, or is not what config.json describes."""
        entry = self.entries.get(name)
        if entry is None:
            raise self.damaged(name, "config.json describes it, but no file holds it")
        if entry.shape != shape or entry.dtype not in dtypes:
            raise self.damaged(
                name,
                f"it is {entry.dtype} of shape {entry.shape}, not {' or '.join(dtypes)} of shape {shape}",
            )

    def check_packed(self, name: str, tensor: PackedTensor) -> None:
        self.check(name, tensor.values_shape)
        self.check(bitmap_key(name), tensor.bitmap_shape, ["U8"])

    def matrix(self, name: str, tensor: PackedTensor, values: Tensor) -> NMMatrix:
        """The packed matrix with these values, once its bitmap has been checked."""
        bitmap = self.read(bitmap_key(name)).to(values.device)
        try:
            return NMMatrix(
                values, bitmap, tensor.shape, tensor.n, tensor.m, transposable=tensor.transposable
            )
        except ValueError as error:
            raise self.damaged(name, str(error).partition("; ")[0]) from None

    def expand(self, name: str, tensor: PackedTensor, values: Tensor) -> Tensor:
        """The dense tensor that the packed one stands for."""
        matrix = self.matrix(name, tensor, values)
        return (matrix.T if tensor.transposed else matrix).to_dense().contiguous()
