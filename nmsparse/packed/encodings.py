"""How a checkpoint describes its packed tensors. docs/formats.md has the format.

The command writes this description and the loader for transformers reads it, so it needs neither.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._core.arrays import Array
from .._core.checks import check_pattern
from .._core.scheme import Scheme
from . import NMMatrix
from .layout import PackedLayout

QUANT_METHOD = "nmsparse"
FORMAT_VERSION = 1
_FLOATS = ("F16", "BF16", "F32", "F64")

Headers = Mapping[str, tuple[str, tuple[int, ...]]]
"""The dtype, as safetensors names it, and the shape of each array in a checkpoint."""


class PackedTensor(NamedTuple):
    """A packed matrix of `shape` (out, in). If `transposed`, the dense tensor is stored as (in, out)."""

    shape: tuple[int, int]
    n: int
    m: int
    transposable: bool
    transposed: bool

    @property
    def dense_shape(self) -> tuple[int, int]:
        return (self.shape[1], self.shape[0]) if self.transposed else self.shape

    @property
    def layout(self) -> PackedLayout:
        return PackedLayout(self.shape, Scheme(self.n, self.m, self.transposable))

    @property
    def values_shape(self) -> tuple[int, int]:
        return self.layout.values_shape

    @property
    def bitmap_shape(self) -> tuple[int, int]:
        return self.layout.bitmap_shape


def bitmap_key(name: str) -> str:
    """The key of the bitmap whose values are stored under `name`."""
    return f"{name}_bitmap"


def damaged(name: str, where: object, cause: object) -> ValueError:
    return ValueError(f"{name!r} in {where} is damaged: {cause}")


def check_array(
    headers: Headers, name: str, where: object, shape: tuple[int, ...], dtypes: Sequence[str] = _FLOATS
) -> None:
    """Refuse an array that is missing, or is not what the description says."""
    if name not in headers:
        raise damaged(name, where, "config.json describes it, but no file holds it")
    dtype, found = headers[name]
    if found != shape or dtype not in dtypes:
        raise damaged(
            name, where, f"it is {dtype} of shape {found}, not {' or '.join(dtypes)} of shape {shape}"
        )


def check_packed(headers: Headers, name: str, where: object, tensor: PackedTensor) -> None:
    check_array(headers, name, where, tensor.values_shape)
    check_array(headers, bitmap_key(name), where, tensor.bitmap_shape, ["U8"])


def checked_matrix(name: str, where: object, tensor: PackedTensor, values: Array, bitmap: Array) -> NMMatrix:
    """The matrix with these arrays, laid out as the dense tensor is, once its bitmap has been checked."""
    try:
        matrix = NMMatrix(values, bitmap, tensor.shape, tensor.n, tensor.m, transposable=tensor.transposable)
    except ValueError as error:
        raise damaged(name, where, str(error).partition("; ")[0]) from None
    return matrix.T if tensor.transposed else matrix


def describe(tensors: Mapping[str, PackedTensor], layers: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The `quantization_config` of a checkpoint with these packed tensors, by their stored names.

    `layers` has the class and settings of any other layer of ours, by the name of its empty weight.
    """
    entries = {name: tensor._asdict() | {"shape": list(tensor.shape)} for name, tensor in tensors.items()}
    description = {"quant_method": QUANT_METHOD, "format_version": FORMAT_VERSION, "packed": entries}
    return description | ({"layers": dict(layers)} if layers else {})


def is_ours(description: object) -> bool:
    """Whether a `quantization_config` is in this format, of whatever version."""
    return isinstance(description, dict) and description.get("quant_method") == QUANT_METHOD


def packed_tensors(description: Mapping[str, Any], where: object) -> dict[str, PackedTensor]:
    """The packed tensors of a description that was read from `where`, which may have no other layers."""
    tensors, layers = contents(description, where)
    if layers:
        raise ValueError(
            f"{where} has layers that only nmsparse.transformers loads, such as {next(iter(layers))!r}; "
            "save the model after restore(), or with PackedLinear layers alone"
        )
    return tensors


def contents(
    description: Mapping[str, Any], where: object
) -> tuple[dict[str, PackedTensor], dict[str, dict[str, Any]]]:
    """The inverse of `describe`."""
    version = description.get("format_version")
    if type(version) is not int or version != FORMAT_VERSION:
        raise ValueError(
            f"{where} has packed format version {version!r}, not {FORMAT_VERSION}; upgrade nmsparse"
        )
    entries = description.get("packed")
    if not isinstance(entries, dict):
        raise ValueError(f"{where} is damaged: it does not list its packed tensors")
    tensors = {}
    for name, entry in entries.items():
        try:
            tensors[name] = _read_entry(entry)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{where} is damaged: its entry for {name!r} is not valid ({cause})") from None
    layers = description.get("layers", {})
    if not isinstance(layers, dict) or not all(isinstance(entry, dict) for entry in layers.values()):
        raise ValueError(f"{where} is damaged: its list of layers is not valid")
    return tensors, layers


def _read_entry(entry: Mapping[str, Any]) -> PackedTensor:
    shape, flags = tuple(entry["shape"]), (entry["transposable"], entry["transposed"])
    if len(shape) != 2 or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"the shape {list(shape)} is not that of a matrix")
    if not all(isinstance(flag, bool) for flag in flags):
        raise ValueError("transposable and transposed must be true or false")
    return PackedTensor(shape, *check_pattern(entry["n"], entry["m"]), *flags)
