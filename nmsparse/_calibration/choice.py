"""Which of a loaded model's weights are pruned, and telling the caller of those that are not."""

import warnings
from collections.abc import Callable, Mapping, Sequence

from torch import nn

from .._core.checks import some_of
from .._core.name_filter import NameFilter
from ..torch.dense import count_owners, weight_obstacle
from .fit.layerwise import Result, shortfall
from .trace.weights import Weight


class Errors(dict[str, float]):
    """Each pruned weight's reconstruction error, by name.

    `left_dense` has the reason for each other matrix, and `by_magnitude` says of a pruned weight how much
    of it the data left uncalibrated. `unwrapped` has the reason why a weight got no wrappers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.left_dense: dict[str, str] = {}
        self.by_magnitude: dict[str, str] = {}
        self.unwrapped: dict[str, str] = {}

    def record(self, name: str, result: Result) -> None:
        self[name] = result.error
        if result.by_magnitude.any():
            self.by_magnitude[name] = shortfall(result.by_magnitude)

    def leave_dense(self, reasons: Mapping[str, str], depth: int = 0) -> None:
        """For weights that the user would expect to be pruned. `depth` counts the calls below the user's."""
        self.left_dense |= reasons
        _warn("left dense", reasons, depth)

    def warn_of_magnitude(self) -> None:
        _warn("pruned by magnitude", self.by_magnitude, depth=0)


def choose(
    model: nn.Module,
    weights: Mapping[str, Weight],
    places: Mapping[str, str],
    include: Sequence[str],
    exclude: Sequence[str],
    why_unfit: Callable[[str], str],
    *,
    blocks_only: bool,
) -> tuple[dict[str, Weight], Errors]:
    """Those of `weights` to prune. `why_unfit` says why a matrix is not among them."""
    parameters = dict(model.named_parameters())
    names, errors = NameFilter(parameters, include, exclude, places), Errors()
    chosen, unexpected = {}, {}
    for name in (name for name, parameter in parameters.items() if parameter.ndim > 1):
        if reason := names.reason_to_skip(name, blocks_only=blocks_only):
            errors.left_dense[name] = reason
        elif name not in weights:
            unexpected[name] = why_unfit(name)
        elif obstacle := weights[name].obstacle():
            unexpected[name] = obstacle
        else:
            chosen[name] = weights[name]
    if not chosen:
        cause = next(iter(unexpected.values()), "see include and exclude")
        raise ValueError(f"no layer is selected, of {len(unexpected)} chosen by name: {cause}")
    errors.leave_dense(unexpected, depth=1)
    owners = count_owners(model)
    for name, weight in chosen.items():
        if weight.scheme.wrap and (reason := weight_obstacle(model, name, owners)):
            chosen[name], errors.unwrapped[name] = weight._replace(scheme=weight.scheme.plain), reason
    _warn("pruned without wrappers", errors.unwrapped, depth=0)
    return chosen, errors


def _warn(outcome: str, reasons: Mapping[str, str], depth: int) -> None:
    if reasons:
        shown = some_of([f"{name} ({reason})" for name, reason in reasons.items()])
        warnings.warn(f"{outcome}: {shown}", stacklevel=4 + depth)
