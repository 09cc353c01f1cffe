"""Replacing a model's linear layers, and putting plain ones back."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from .._selection import NameFilter
from ._dense import check_model, is_conv1d, take_over


class _Swap(NamedTuple):
    names: list[str]  # more than one if the model uses the layer in several places
    dense_type: type[nn.Module]
    is_conv1d: bool
    dense_parameters: int
    layer: nn.Module


class SwapReport:
    """What :func:`swap_linear_layers` did; ``print`` lists it.

    Attributes
    ----------
    swapped : dict from a name to its new layer
    skipped : dict from a name to the reason why that linear layer was left alone
    """

    def __init__(self, model: nn.Module, swaps: list[_Swap], skipped: dict[str, str]) -> None:
        self._model, self._swaps = model, swaps
        self.swapped = {name: swap.layer for swap in swaps for name in swap.names}
        self.skipped = skipped

    def __str__(self) -> str:
        lines = [
            f"{', '.join(swap.names)}: {swap.dense_type.__name__} → {type(swap.layer).__name__}, "
            f"{swap.dense_parameters:,} → {_count_parameters(swap.layer):,} parameters"
            for swap in self._swaps
        ]
        return "\n".join(lines + [f"{name}: left alone ({reason})" for name, reason in self.skipped.items()])

    def restore(self) -> None:
        """Put layers of the original classes back, with the present weights, for use without nmsparse."""
        for swap in self._swaps:
            with torch.no_grad():
                weight = swap.layer.weight
            rows, columns = weight.shape
            sizes = (rows, columns) if swap.is_conv1d else (columns, rows, swap.layer.bias is not None)
            with torch.device("meta"):
                dense = swap.dense_type(*sizes).to(weight.dtype)
            take_over(dense, swap.layer, {"weight": weight.T if swap.is_conv1d else weight})
            _install(self._model, swap.names, dense)


def swap_linear_layers(
    model: nn.Module,
    convert: Callable[[nn.Module], nn.Module],
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> SwapReport:
    """Replace, in place, each chosen ``nn.Linear`` or GPT-2 ``Conv1D`` by ``convert(layer)``.

    Call it before making the optimiser. A layer that cannot be replaced faithfully is left alone and
    reported, as is one for which ``convert`` raises ``ValueError``. It is an error if none is replaced.

    Parameters
    ----------
    convert : callable
        Such as ``MonarchLinear.from_dense`` or ``partial(TransposableSparseLinear.from_dense, n=8, m=16)``.
    include, exclude : globs on the names, such as ``"mlp"`` or ``"layers.*.q_proj"``
        They choose as in :func:`nmsparse.prune_model`: by default, all but output heads and routers.

    Examples
    --------
    >>> from nmsparse.torch import MonarchLinear
    >>> print(swap_linear_layers(nn.Sequential(nn.Linear(64, 64)), MonarchLinear.from_dense))
    0: Linear → MonarchLinear, 4,160 → 1,088 parameters
    """
    check_model(model)
    places: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if name and (isinstance(module, nn.Linear) or is_conv1d(module)):
            places.setdefault(module, []).append(name)
    if not places:
        raise ValueError("model holds no nn.Linear or Conv1D; for a single layer, call from_dense")
    choice = NameFilter([f"{name}.weight" for names in places.values() for name in names], include, exclude)
    owners = Counter(
        parameter for module in model.modules() for parameter in module.parameters(recurse=False)
    )

    swaps: list[_Swap] = []
    skipped: dict[str, str] = {}
    for dense, names in places.items():
        reasons = [*(choice.reason_to_skip(f"{name}.weight") for name in names), _obstacle(dense, owners)]
        reason = next(filter(None, reasons), None)
        if reason is None:
            try:
                swaps.append(_converted(dense, names, convert))
                continue
            except ValueError as error:
                reason = str(error)
        skipped |= dict.fromkeys(names, reason)
    report = SwapReport(model, swaps, skipped)
    if not swaps:
        raise ValueError(f"no layer was swapped:\n{report}")
    for swap in swaps:
        _install(model, swap.names, swap.layer)
    return report


def _converted(dense: nn.Module, names: list[str], convert: Callable[[nn.Module], nn.Module]) -> _Swap:
    layer = convert(dense)
    if not isinstance(layer, nn.Module):
        raise TypeError(f"convert must return an nn.Module, got {type(layer).__name__} for {names[0]}")
    return _Swap(names, type(dense), is_conv1d(dense), _count_parameters(dense), layer)


def _obstacle(dense: nn.Module, owners: Counter[nn.Parameter]) -> str | None:
    """What a replacement would lose."""
    if "forward" in vars(dense) or not (is_conv1d(dense) or type(dense).forward is nn.Linear.forward):
        return f"this {type(dense).__name__} has a forward of its own"
    if type(dense.weight) is not nn.Parameter:
        return "its weight is lazy, quantised, sharded or parametrised"
    if dense._forward_hooks or dense._forward_pre_hooks or dense._backward_hooks or dense._backward_pre_hooks:
        return "it has hooks"
    if any(owners[parameter] > 1 for parameter in dense.parameters()):
        return "it shares a parameter with another layer"
    return None


def _count_parameters(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters())


def _install(model: nn.Module, names: list[str], layer: nn.Module) -> None:
    for name in names:
        model.set_submodule(name, layer)
