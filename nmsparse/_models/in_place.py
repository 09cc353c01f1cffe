"""Pruning a loaded language model. PyTorch and transformers are imported by the call."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from .._checks import check_pattern
from .._extras import needs_extra
from .._selection import NameFilter, shape_obstacle
from ..pruning.layer import choose_method, prune_with_mask


def prune_model(
    model: Any,
    tokenizer: Any,
    text: str,
    n: int,
    m: int,
    *,
    method: str = "sparsegpt",
    solver: str = "exact",
    transposable: bool = True,
    windows: int | None = None,
    window_length: int | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    device: Any = None,
) -> dict[str, float]:
    """Prune the linear layers in the blocks of a Hugging Face causal language model, in place.

    Block by block, each layer goes through `prune_layer` with the Gram matrix of its inputs on
    `text`. Returns, for each pruned weight, the squared error of the layer's output over its square.

    Parameters
    ----------
    method, solver, transposable
        As in `prune_layer`.
    windows, window_length
        Calibration reads the first `windows` times `window_length` tokens. By default the length is
        256, and there are 32 windows, or ten tokens per hidden unit if that is more.
    include, exclude
        Globs on the weights' names, such as ``"mlp"`` or ``"layers.0"``.
    device
        Where each block is computed; by default the GPU if there is one. The model stays where it is.
    """
    n, m = check_pattern(n, m)
    method = choose_method(method, solver, "text", is_calibrated=True)
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, got {type(text).__name__}; join documents with newlines")
    with needs_extra("llm", "prune_model"):
        from .causal_lm import linear_layers, out_by_in, prune_blocks
        from .runner import Runner, choose_device
        from .windows import calibration_windows

    layers = linear_layers(model)
    names = NameFilter([name for name, _ in model.named_parameters()], include, exclude)
    obstacles = {
        name: shape_obstacle(out_by_in(layer, layer.weight).shape, m, transposable)
        for name, layer in layers.items()
        if not names.reason_to_skip(name)
    }
    uneven = ", ".join(f"{name} ({obstacle})" for name, obstacle in obstacles.items() if obstacle)
    selected = {name for name, obstacle in obstacles.items() if not obstacle}
    if not selected:
        cause = next(filter(None, obstacles.values()), "see include and exclude")
        raise ValueError(f"no layer is selected, of {len(obstacles)} chosen by name: {cause}")
    if uneven:
        warnings.warn(f"left dense: {uneven}", stacklevel=2)
    tokens = calibration_windows(model.config, tokenizer, text, windows, window_length)
    prune = partial(prune_with_mask, n=n, m=m, method=method, solver=solver, transposable=transposable)
    errors = {}
    for _, pruned in prune_blocks(Runner(model, choose_device(device)), tokens, selected, prune):
        for name, layer in pruned.items():
            layers[name].weight.detach().copy_(layer.weights)
            errors[name] = layer.error
    return errors
