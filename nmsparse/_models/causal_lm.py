"""Calibrated pruning and perplexity of a loaded causal language model."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from .replay import BlockStream, State, evaluating, find_blocks

LayerPruner = Callable[..., torch.Tensor]
"""`prune_layer` with its pattern and method bound: (w, gram=...) -> pruned weights."""

_STRIP_ROWS = 512


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The floating-point linear layers inside the blocks, by the name of their weight."""
    return {
        f"{name}.weight": layer
        for prefix, block in find_blocks(model).items()
        for name, layer in block.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear | Conv1D)
        and layer.weight.is_floating_point()
        and layer.weight.itemsize > 1
    }


def prune_blocks(
    model: nn.Module,
    windows: torch.Tensor,
    names: Collection[str],
    prune: LayerPruner,
    device: torch.device,
    finished: Mapping[str, Callable[[], torch.Tensor]],
) -> Iterator[tuple[str, float]]:
    """Prune the named weights in place, yielding each name with its relative reconstruction error.

    Each block is calibrated on the outputs of the pruned blocks before it. `finished` supplies the
    weights that an interrupted run has already pruned; those are not yielded.
    """
    layers = {name: layer for name, layer in linear_layers(model).items() if name in names}
    for name, layer in layers.items():
        if layer.weight.is_meta:
            raise ValueError(
                f"{name} is offloaded; load the model on the CPU, and one block at a time moves to the GPU"
            )
    with evaluating(model):
        stream = BlockStream(model, windows, device)
        for prefix, block in stream.blocks.items():
            own = {name: layers.pop(name) for name in list(layers) if name.startswith(f"{prefix}.")}
            state = stream.state_of(block)
            if own.keys() - finished.keys():
                grams = _collect_grams(stream, prefix, state, own)
                while grams:
                    group, gram = grams.pop(0)
                    errors = _prune_together({name: own[name] for name in group}, gram, prune)
                    yield from ((name, error) for name, error in errors.items() if name not in finished)
            for name in own.keys() & finished.keys():
                own[name].weight.detach().copy_(finished[name]())
            if not layers:
                return
            stream.advance(prefix, stream.state_of(block))


def perplexity(model: nn.Module, windows: torch.Tensor, device: torch.device) -> float:
    """exp of the mean loss of predicting each token of each window but the first."""
    with evaluating(model):
        stream = BlockStream(model, windows, device)
        for name, block in stream.blocks.items():
            stream.advance(name, stream.state_of(block))
        losses = [
            nn.functional.cross_entropy(window_logits[:-1], window[1:])
            for tokens, logits in stream.logits()
            for window, window_logits in zip(tokens, logits, strict=True)
        ]
    return float(torch.stack(losses).double().mean().exp())


def _collect_grams(
    stream: BlockStream, prefix: str, state: State, layers: dict[str, nn.Module]
) -> list[tuple[list[str], torch.Tensor]]:
    """One Gram matrix for each distinct input in a block, with the layers that read it."""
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
        for _ in stream.outputs(prefix, state):
            batch_inputs.clear()
    for gram in grams.values():
        gram.triu_().add_(gram.triu(1).T)

    for name in sorted(layers.keys() - first_readers.keys()):
        warnings.warn(f"the calibration text never reached {name}; all its inputs count alike", stacklevel=2)
        first_readers[name] = name
        grams[name] = torch.eye(_out_by_in(layers[name]).shape[1], device=stream.device)
    return [
        ([name for name in layers if first_readers[name] == first], gram) for first, gram in grams.items()
    ]


def _prune_together(layers: dict[str, nn.Module], gram: torch.Tensor, prune: LayerPruner) -> dict[str, float]:
    """Prune layers with one input as one tall layer, so that they share the factorisation too."""
    weights = [_out_by_in(layer) for layer in layers.values()]
    dense = torch.cat(weights).to(gram.device)
    try:
        pruned = prune(dense, gram=gram)
    except ValueError as cause:
        raise ValueError(f"while pruning {', '.join(layers)}: {cause}") from cause
    heights = [len(weight) for weight in weights]
    errors = {}
    for name, weight, before, after in zip(
        layers, weights, dense.split(heights), pruned.split(heights), strict=True
    ):
        errors[name] = _relative_error(before.float(), after.float(), gram)
        weight.copy_(after)
    return errors


def _out_by_in(layer: nn.Module) -> torch.Tensor:
    """A writable view of the weight, shaped (out, in)."""
    weight = layer.weight.detach()
    return weight.T if isinstance(layer, Conv1D) else weight


def _relative_error(dense: torch.Tensor, pruned: torch.Tensor, gram: torch.Tensor) -> float:
    """|X (W - P)^T|^2 / |X W^T|^2."""
    lost, whole = (float((w @ gram * w).sum(1).double().sum()) for w in (dense - pruned, dense))
    return max(lost, 0.0) / whole if whole > 0 else 0.0
