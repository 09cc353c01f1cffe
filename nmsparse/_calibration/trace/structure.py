"""What a module's parts are, told by their places in it rather than by their names."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from ..._core.name_filter import EXPERTS, ROUTER

Stack = dict[str, nn.Module]
"""Blocks that run one after another, by name."""

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def find_stacks(model: Any) -> list[Stack]:
    """The blocks that text runs through: an encoder's and a decoder's, or just one list."""
    kind = type(model).__name__
    if not hasattr(model, "can_generate"):
        raise ValueError(f"{kind} is not a Hugging Face model; calibrate it with nmsparse.torch.prune_module")
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"{kind} takes {model.main_input_name}, which no text can supply; calibrate it on such input "
            "with nmsparse.torch.prune_module"
        )
    names = {module: name for name, module in model.named_modules()}
    scopes = [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else [model]
    stacks = []
    for scope in scopes:
        text_config = getattr(scope, "config", model.config).get_text_config()
        # A vision tower has a configuration of its own, and may well be the larger.
        ranks = {
            blocks: (type(config) is type(text_config), sum(w.numel() for w in blocks.parameters()))
            for blocks, config in _lists_in(scope, text_config)
            if any(w.ndim > 1 for w in blocks.parameters())
        }
        if not ranks:
            raise ValueError(f"{kind} has no list of blocks; calibrate it with nmsparse.torch.prune_module")
        blocks = max(ranks, key=ranks.__getitem__)
        stacks.append({f"{names[blocks]}.{number}": block for number, block in enumerate(blocks)})
    return stacks


def block_of(name: str, blocks: Collection[str]) -> str | None:
    """The block that holds the named tensor."""
    while name and name not in blocks:
        name = name.rpartition(".")[0]
    return name or None


def _lists_in(module: nn.Module, config: Any) -> Iterator[tuple[nn.ModuleList, Any]]:
    """Each list of modules, and the configuration of the innermost model around it."""
    if isinstance(module, nn.ModuleList):
        yield module, config
    for child in module.children():
        yield from _lists_in(child, getattr(module, "config", config))


def find_places(model: nn.Module) -> dict[str, str]:
    """`EXPERTS` or `ROUTER` for each weight of a mixture of experts.

    A mixture is a module that holds some like weights or modules beside a matrix with a row for each.
    """
    places: dict[str, str] = {}
    for prefix, mixture in model.named_modules():
        for name, child in mixture.named_children():
            count, experts = _as_experts(child, mixture)
            routers = [
                other
                for other, weight in mixture.named_parameters()
                if weight.ndim == 2 and not other.startswith(f"{name}.") and _routes(weight, count, experts)
            ]
            if routers:
                start = f"{prefix}." if prefix else ""
                nearest = min(routers, key=lambda other: other.count("."))
                places |= {f"{start}{name}.{leaf}": EXPERTS for leaf in experts} | {start + nearest: ROUTER}
    return places


def _as_experts(module: nn.Module, mixture: nn.Module) -> tuple[int, dict[str, nn.Parameter]]:
    """How many experts the module would be, and their weights."""
    weights = {name: w for name, w in module.named_parameters() if w.ndim > 1}
    if isinstance(module, CONVOLUTIONS) or isinstance(mixture, nn.ModuleList | nn.Sequential):
        return 0, {}
    if stacks := {name: w for name, w in weights.items() if w.ndim == 3 and "." not in name}:
        return len(next(iter(stacks.values()))), stacks
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        layouts = {tuple(w.shape for w in expert.parameters()) for expert in module.children()}
        has_blocks = any("norm" in type(part).__name__.lower() for part in module.modules())
        if len(layouts) == 1 and not has_blocks:
            return len(module), weights
    return 0, {}


def _routes(weight: nn.Parameter, count: int, experts: dict[str, nn.Parameter]) -> bool:
    """Whether the matrix could score `count` experts on what they read or write."""
    widths = {width for expert in experts.values() for width in expert.shape[-2:]}
    return count > 1 and any(
        rows == count and columns in widths for rows, columns in (weight.shape, weight.T.shape)
    )
