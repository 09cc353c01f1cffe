"""Calibrated pruning and perplexity of a causal language model, a block at a time."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from .. import _arrays
from ..pruning.layer import Pruned
from .memory import needing_memory
from .replay import start_replay
from .runner import Runner, State, find_blocks

LayerPruner = Callable[..., Pruned]
"""`prune_with_mask` with its pattern and method bound: (w, gram=...) -> weights and mask."""

_STRIP_ROWS = 512


class PrunedLayer(NamedTuple):
    """Weights and mask laid out like the layer's weight, and the relative reconstruction error."""

    weights: torch.Tensor
    mask: torch.Tensor
    error: float


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The floating-point linear layers inside the blocks, by the name of their weight."""
    return {
        f"{name}.weight": layer
        for prefix, block in find_blocks(model).items()
        for name, layer in block.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear | Conv1D)
        and isinstance(layer.weight, nn.Parameter)
        and _arrays.is_float(layer.weight.dtype)
    }


def out_by_in(layer: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """Turn a tensor that is laid out like the layer's weight to (out, in), or back."""
    return weight.T if isinstance(layer, Conv1D) else weight


def prune_blocks(
    runner: Runner,
    windows: torch.Tensor,
    names: Collection[str],
    prune: LayerPruner,
    on_layer: Callable[[], None] = lambda: None,
) -> Iterator[tuple[str, dict[str, PrunedLayer]]]:
    """Yield each block that has some of the named weights, with those weights pruned.

    Each block is calibrated on the outputs of the pruned blocks before it. The model is not changed.
    """
    layers = {name: layer for name, layer in linear_layers(runner.model).items() if name in names}
    with (
        _memory_for(runner, "calibration", windows.numel(), "use fewer or shorter windows"),
        runner.evaluating(),
    ):
        replay = start_replay(runner, windows)
        for block in runner.blocks:
            tensors = runner.load(block)
            if own := {name: layers.pop(name) for name in tensors if name in layers}:
                with runner.holding(tensors):
                    grams = _collect_grams(replay.outputs(block), own)
                pruned: dict[str, PrunedLayer] = {}
                while grams:
                    group, gram = grams.pop(0)
                    pruned |= _prune_together({name: own[name] for name in group}, tensors, gram, prune)
                    for _ in group:
                        on_layer()
                tensors |= {name: layer.weights for name, layer in pruned.items()}
                yield block, pruned
            if not layers:
                return
            with runner.holding(tensors):
                replay.advance(block)
            del tensors  # before the next block is read


def perplexity(runner: Runner, windows: torch.Tensor) -> float:
    """exp of the mean loss of predicting each token of each window but the first."""
    losses = []
    memory = _memory_for(runner, "perplexity", 0, "leave out the evaluation")
    with memory, runner.evaluating(), runner.holding(runner.load(None)):
        for tokens in runner.batches(windows):
            logits = runner.forward(tokens).logits
            losses += [
                nn.functional.cross_entropy(window_logits[:-1], window[1:])
                for window, window_logits in zip(tokens, logits, strict=True)
            ]
    return float(torch.stack(losses).double().mean().exp())


def _memory_for(runner: Runner, work: str, tokens: int, advice: str) -> AbstractContextManager[None]:
    """A floor: the hidden states of `tokens` tokens, and the float32 copy of the largest part."""

    def copied(tensors: State) -> int:
        distinct = {id(tensor): tensor for tensor in tensors.values()}.values()
        return sum(
            t.numel() for t in distinct if (t.device.type, t.dtype) != (runner.device.type, torch.float32)
        )

    values = tokens * runner.model.config.get_text_config().hidden_size + max(
        map(copied, runner.parts.values())
    )
    return needing_memory(values * torch.float32.itemsize, runner.device, work, advice)


def _collect_grams(
    outputs: Iterable[torch.Tensor], layers: dict[str, nn.Module]
) -> list[tuple[list[str], torch.Tensor]]:
    """One Gram matrix for each distinct input in a block, with the layers that read it, as `outputs` runs."""
    grams: dict[str, torch.Tensor] = {}
    first_readers: dict[str, str] = {}
    batch_inputs: list[tuple[torch.Tensor, str]] = []

    def observe(name: str, _: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        first_readers[name] = next((reader for seen, reader in batch_inputs if seen is args[0]), name)
        if first_readers[name] == name:
            batch_inputs.append((args[0], name))
            x = args[0].flatten(0, -2).float()
            if name not in grams:
                grams[name] = x.new_zeros(x.shape[1], x.shape[1])
            for start in range(0, x.shape[1], _STRIP_ROWS):  # the upper triangle is half the work
                strip = slice(start, start + _STRIP_ROWS)
                grams[name][strip, start:].addmm_(x[:, strip].T, x[:, start:])

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(observe, name)))
        for _ in outputs:
            batch_inputs.clear()
    for gram in grams.values():
        gram.triu_().add_(gram.triu(1).T)

    for name in sorted(layers.keys() - first_readers.keys()):
        warnings.warn(f"the calibration text never reached {name}; all its inputs count alike", stacklevel=2)
        first_readers[name] = name
        weight = out_by_in(layers[name], layers[name].weight)
        grams[name] = torch.eye(weight.shape[1], device=weight.device)
    return [
        ([name for name in layers if first_readers[name] == first], gram) for first, gram in grams.items()
    ]


def _prune_together(
    layers: dict[str, nn.Module], tensors: State, gram: torch.Tensor, prune: LayerPruner
) -> dict[str, PrunedLayer]:
    """Prune layers with one input as one tall layer, so that they share the factorisation too."""
    weights = [out_by_in(layer, tensors[name]) for name, layer in layers.items()]
    dense = torch.cat(weights).to(gram.device)
    try:
        pruned = prune(dense, gram=gram)
    except ValueError as cause:
        raise ValueError(f"while pruning {', '.join(layers)}: {cause}") from cause
    pieces = (whole.split([len(weight) for weight in weights]) for whole in (dense, *pruned))
    return {
        name: PrunedLayer(
            out_by_in(layer, after).to(tensors[name].dtype),
            out_by_in(layer, mask),
            _relative_error(before.float(), after.float(), gram),
        )
        for (name, layer), before, after, mask in zip(layers.items(), *pieces, strict=True)
    }


def _relative_error(dense: torch.Tensor, pruned: torch.Tensor, gram: torch.Tensor) -> float:
    """|X (W - P)^T|^2 / |X W^T|^2."""
    lost, whole = (float((w @ gram * w).sum(1).double().sum()) for w in (dense - pruned, dense))
    return max(lost, 0.0) / whole if whole > 0 else 0.0
