"""Running a Hugging Face causal language model in float32, with one block on the device at a time."""

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from .._arrays import cuda_problem

State = dict[str, torch.Tensor]
"""Tensors by their names in the whole model."""

StandIn = Callable[..., Any]
"""Called in place of a block's forward, with the block's name and that forward before its arguments."""

_BATCH_TOKENS = 2048


def choose_device(device: Any) -> torch.device:
    """The named device, or the GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu, cuda or cuda:INDEX, got {device!r}")
    if chosen.type == "cuda":
        if (chosen.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"device is {device!r}, but PyTorch sees {torch.cuda.device_count()} GPUs")
        if problem := cuda_problem():
            raise ValueError(f"{problem}; or choose the device 'cpu'")
    return chosen


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The decoder's blocks by name: the items of the list that holds the most weights."""
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    if not lists or getattr(getattr(model, "config", None), "is_encoder_decoder", True):
        raise ValueError(
            f"{type(model).__name__} is not a Hugging Face causal language model with a list of blocks"
        )
    name = max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
    return {f"{name}.{number}": block for number, block in enumerate(lists[name])}


def named_tensors(model: nn.Module) -> State:
    """Every parameter and buffer; a shared one under each of its names."""
    every = {"remove_duplicate": False}
    return dict(itertools.chain(model.named_parameters(**every), model.named_buffers(**every)))


class Runner:
    """A model, and the device that computes it. A *part* is a block, or None for all outside the blocks.

    The model is never moved or converted. Each step runs on float32 copies of the tensors that it needs,
    so half types need no fast kernels of their own. `read(names)` supplies those that are on the meta device.
    """

    def __init__(
        self, model: nn.Module, device: torch.device, read: Callable[[Collection[str]], State] | None = None
    ) -> None:
        self.model, self.device, self._read = model, device, read
        self.blocks = find_blocks(model)
        self.parts: dict[str | None, State] = {part: {} for part in [None, *self.blocks]}
        depth = next(iter(self.blocks)).count(".") + 1
        for name, tensor in named_tensors(model).items():
            block = ".".join(name.split(".")[:depth])
            self.parts[block if block in self.blocks else None][name] = tensor

    def load(self, part: str | None) -> State:
        """The part's tensors, each in its own dtype."""
        tensors = {name: tensor.detach() for name, tensor in self.parts[part].items()}
        if absent := [name for name, tensor in tensors.items() if tensor.is_meta]:
            if self._read is None:
                raise ValueError(
                    f"{absent[0]} is offloaded; load the model on the CPU, and one block at a time "
                    "moves to the GPU"
                )
            tensors |= self._read(absent)
        return tensors

    @contextmanager
    def holding(self, tensors: State) -> Iterator[None]:
        """Give the model these tensors for the duration: on the device, and float32 unless integers."""
        copies: dict[tuple[Any, ...], torch.Tensor] = {}  # a head that is tied to the embedding is held once
        originals = []
        try:
            for name, tensor in tensors.items():
                key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device
                if key not in copies:
                    copies[key] = tensor.to(
                        self.device, torch.float32 if tensor.is_floating_point() else None
                    )
                parent, _, leaf = name.rpartition(".")
                owner = self.model.get_submodule(parent)
                slots = owner._parameters if leaf in owner._parameters else owner._buffers
                originals.append((slots, leaf, slots[leaf]))
                slots[leaf] = copies[key]
            yield
        finally:
            for slots, leaf, original in reversed(originals):
                slots[leaf] = original

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout for the duration."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def batches(self, windows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The windows on the device, a few at a time."""
        require_known_tokens(windows, self.model)
        return windows.to(self.device).split(max(1, _BATCH_TOKENS // windows.shape[1]))

    def forward(self, tokens: torch.Tensor, stand_in: StandIn | None = None) -> Any:
        """The model's own forward, while it holds the tensors outside its blocks.

        Without `stand_in`, each block is loaded for its call and freed after it.
        """
        own = {block: (name, vars(block).get("forward")) for name, block in self.blocks.items()}
        stored = {name: t for block in self.blocks for name, t in self.parts[block].items() if t.is_meta}
        versions = {name: tensor._version for name, tensor in stored.items()}
        try:
            for block, (name, _) in own.items():
                block.forward = partial(stand_in or self.run_block, name, block.forward)
            with torch.no_grad():
                output = self.model(input_ids=tokens, use_cache=False)
        finally:
            for block, (_, forward) in own.items():
                del block.forward
                if forward is not None:
                    block.forward = forward
        if changed := [name for name, tensor in stored.items() if tensor._version != versions[name]]:
            raise self.refusal(f"rewrites {changed[0]} as it runs")
        return output

    def run_block(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.holding(self.load(name)):
            return forward(*args, **kwargs)

    def refusal(self, habit: str) -> ValueError:
        return ValueError(f"{type(self.model).__name__} {habit}, so it cannot be run a block at a time")


def require_known_tokens(tokens: torch.Tensor, model: nn.Module) -> None:
    """Refuse a token that the model's embedding or its head has no row for."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    sizes = [len(table.weight) for table in tables if isinstance(table, nn.Embedding | nn.Linear)]
    if sizes and (largest := int(tokens.max())) >= (known := min(sizes)):
        raise ValueError(
            f"the tokenizer gave token {largest}, but the model knows only {known} tokens; "
            "use the tokenizer that the model was trained with"
        )
