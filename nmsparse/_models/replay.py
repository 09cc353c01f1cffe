"""Running a Hugging Face causal language model one block at a time, in float32 on one device."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from .._arrays import cuda_problem

State = dict[str, torch.Tensor]

_BATCH_TOKENS = 2048
_PROBE_TOKENS = 8


class _Recorded(Exception):
    """Ends a forward pass at the last block, before the head's large product."""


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


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Dropout off for the duration."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class BlockStream:
    """The hidden states of some windows of tokens, advanced through the model a block at a time.

    The model is never moved or converted. Each step runs on float32 copies of the tensors it needs,
    so the device holds one block, and half types need no fast kernels of their own.
    """

    def __init__(self, model: nn.Module, windows: torch.Tensor, device: torch.device) -> None:
        self.blocks = find_blocks(model)
        self._model, self.device = model, device
        self._batches = windows.to(device).split(max(1, _BATCH_TOKENS // windows.shape[1]))
        self._hidden: list[torch.Tensor] = []
        # What the model passes to each block beside the hidden state, for each batch: masks, positions.
        self._arguments: dict[str, list[tuple[tuple[Any, ...], dict[str, Any]]]] = {
            b: [] for b in self.blocks
        }
        self._output_length: int | None = None
        state = self._state_outside_blocks()
        self._output_length = self._probe(state, self._batches[0][:1, :_PROBE_TOKENS])
        for tokens in self._batches:
            self._record(state, tokens)

    def state_of(self, module: nn.Module, skipping: tuple[str, ...] = ()) -> State:
        """The module's tensors on the device, as float32 unless they are integers."""
        tensors = itertools.chain(module.named_parameters(), module.named_buffers())
        return {
            name: tensor.detach().to(self.device, torch.float32 if tensor.is_floating_point() else None)
            for name, tensor in tensors
            if not name.startswith(skipping)
        }

    def outputs(self, name: str, state: State) -> Iterator[torch.Tensor]:
        """Run the named block with the tensors in `state`, on each batch."""
        for hidden, (args, kwargs) in zip(self._hidden, self._arguments[name], strict=True):
            with torch.no_grad():
                # A copy, because some blocks add to their input in place.
                output = functional_call(self.blocks[name], state, (hidden.clone(), *args), kwargs)
            yield output[0] if self._output_length else output

    def advance(self, name: str, state: State) -> None:
        for number, hidden in enumerate(self.outputs(name, state)):
            self._hidden[number] = hidden

    def logits(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each batch's tokens and logits, once the stream has advanced through every block."""
        state = self._state_outside_blocks()
        for tokens, hidden in zip(self._batches, self._hidden, strict=True):
            output = self._as_block_output(hidden)
            yield tokens, self._run_model(state, tokens, lambda *_, output=output, **__: output).logits

    def _record(self, state: State, tokens: torch.Tensor) -> None:
        """Note the first block's input and every block's arguments, without running the blocks."""
        names = list(self.blocks)

        def stand_in(name: str, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if name == names[0]:
                self._hidden.append(hidden)
            elif not torch.allclose(hidden, self._hidden[-1], rtol=0, atol=0, equal_nan=True):
                raise ValueError(
                    f"{type(self._model).__name__} changes the hidden state between its blocks, "
                    "so it cannot be run a block at a time"
                )
            self._arguments[name].append((args, kwargs))
            if name == names[-1] or self._output_length is None:
                raise _Recorded
            return self._as_block_output(hidden)

        with suppress(_Recorded):
            self._run_model(state, tokens, stand_in)

    def _probe(self, state: State, tokens: torch.Tensor) -> int:
        """The length of the tuple that a block returns, or 0 if it returns the hidden state alone."""
        name, block = next(iter(self.blocks.items()))
        self._record(state, tokens)
        args, kwargs = self._arguments[name].pop()
        with torch.no_grad():
            output = functional_call(block, self.state_of(block), (self._hidden.pop(), *args), kwargs)
        return 0 if isinstance(output, torch.Tensor) else len(output)

    def _as_block_output(self, hidden: torch.Tensor) -> Any:
        return (hidden, *[None] * (self._output_length - 1)) if self._output_length else hidden

    def _state_outside_blocks(self) -> State:
        return self.state_of(self._model, skipping=tuple(f"{name}." for name in self.blocks))

    def _run_model(self, state: State, tokens: torch.Tensor, stand_in: Callable[..., Any]) -> Any:
        """Run the model with `stand_in(name, ...)` in place of every block."""
        own = {block: vars(block).get("forward") for block in self.blocks.values()}
        try:
            for name, block in self.blocks.items():
                block.forward = partial(stand_in, name)
            with torch.no_grad():
                return functional_call(self._model, state, (), {"input_ids": tokens, "use_cache": False})
        finally:
            for block, forward in own.items():
                del block.forward
                if forward is not None:
                    block.forward = forward
