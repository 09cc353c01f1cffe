"""Running a Hugging Face text model in float32, with one block on the device at a time."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..._core.arrays import cuda_problem
from ..._hf.models import is_causal
from ...torch._compat import version_of
from ...torch._state import State, named_tensors, override_tensors, widen, widen_all
from ..memory import return_freed_memory
from .deferred import Deferred
from .modes import evaluating, override_forward
from .structure import block_of, find_stacks

StandIn = Callable[..., Any]
"""Called in place of a block's forward, with the block's name and that forward before its arguments."""

_BATCH_TOKENS = 2048


class Runner:
    """A model, and the device that computes it. A *part* is a block, or None for all outside the blocks.

    The model is never moved or converted. Each step runs on float32 copies of the tensors that it needs,
    so half types need no fast kernels of their own. `read(names)` supplies those that are on the meta device.
    """

    def __init__(
        self, model: nn.Module, device: torch.device, read: Callable[[Collection[str]], State] | None = None
    ) -> None:
        self.model, self.device, self._read = model, device, read
        self.stacks = find_stacks(model)
        self.blocks = {name: block for stack in self.stacks for name, block in stack.items()}
        self.parts: dict[str | None, State] = {part: {} for part in [None, *self.blocks]}
        for name, tensor in named_tensors(model).items():
            if tensor.is_meta and read is None:
                raise ValueError(
                    f"{name} is offloaded; load the model on the CPU, and each block will move to the GPU"
                )
            self.parts[block_of(name, self.blocks)][name] = tensor

    @property
    def in_blocks(self) -> State:
        """The model's own tensors of all the blocks."""
        return {name: tensor for block in self.blocks for name, tensor in self.parts[block].items()}

    def load(self, part: str | None, names: Collection[str] | None = None) -> State:
        """The part's tensors, or some of them, each in its own dtype."""
        tensors = {name: t for name, t in self.parts[part].items() if names is None or name in names}
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items()) if tensor.is_meta}
        read = self._read(first_names.values()) if self._read else {}
        return {name: read[first_names[id(t)]] if t.is_meta else t for name, t in tensors.items()}

    def load_wide(self, part: str | None) -> State:
        return widen_all(self.load(part), self.device)

    @contextmanager
    def outside(self, *, wide: bool = False) -> Iterator[None]:
        """The model is ready for `forward`. With `wide`, no matrix is widened twice, which takes memory."""

        def read(name: str) -> torch.Tensor:
            tensor = self.load(None, [name])[name].detach()
            return widen(tensor, self.device) if wide else tensor

        own = self.parts[None]
        deferred = {
            id(tensor): Deferred(partial(read, name), tensor, self.device)
            for name, tensor in own.items()
            if isinstance(tensor, nn.Parameter) and tensor.ndim > 1 and tensor.is_floating_point()
        }
        tensors = {name: deferred[id(tensor)] for name, tensor in own.items() if id(tensor) in deferred}
        tensors |= widen_all(self.load(None, own.keys() - tensors.keys()), self.device)
        with evaluating(self.model, self.device), override_tensors(self.model, tensors):
            yield

    def load_blocks(self) -> State:
        """Every block's tensors, widened, for work that passes through them too often to read them."""
        return {name: tensor for block in self.blocks for name, tensor in self.load_wide(block).items()}

    def batches(self, windows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The windows, a few at a time."""
        return windows.split(max(1, _BATCH_TOKENS // windows.shape[1]))

    def call(self, tokens: torch.Tensor) -> Any:
        """The model's own forward, on whatever it holds. A decoder reads its encoder's text too."""
        require_known_tokens(tokens, self.model)
        inputs: dict[str, Any] = {"input_ids": tokens.to(self.device)}
        config = self.model.config
        if config.is_encoder_decoder:
            starts = (getattr(config, f"{kind}_token_id", None) for kind in ("decoder_start", "bos", "pad"))
            start = next((token for token in starts if token is not None), 0)
            inputs["decoder_input_ids"] = nn.functional.pad(inputs["input_ids"], (1, -1), value=start)
        if config.is_encoder_decoder or is_causal(self.model):
            inputs["use_cache"] = False
        return self.model(**inputs, return_dict=True)

    def forward(self, tokens: torch.Tensor, stand_in: StandIn | None = None) -> Any:
        """`call`, inside `outside` and `block_by_block`."""
        with self.block_by_block(stand_in):
            return self.call(tokens)

    @contextmanager
    def block_by_block(self, stand_in: StandIn | None = None) -> Iterator[None]:
        """Without `stand_in`, each block is loaded for its call alone."""
        stored = {name: tensor for name, tensor in self.in_blocks.items() if tensor.is_meta}
        versions = {name: version_of(tensor) for name, tensor in stored.items()}
        run = stand_in or self.run_block
        with override_forward({block: partial(run, name) for name, block in self.blocks.items()}):
            yield
        if changed := [name for name, tensor in stored.items() if version_of(tensor) != versions[name]]:
            raise self.refusal(f"rewrites {changed[0]} as it runs")

    def run_block(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return_freed_memory()
        with override_tensors(self.model, self.load_wide(name)):
            return forward(*args, **kwargs)

    def refusal(self, reason: str) -> "Refusal":
        return Refusal(f"{type(self.model).__name__} {reason}, so it cannot be run a block at a time")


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


class Refusal(ValueError):
    """A model or a text that cannot be run, as opposed to whatever a model's own code may raise."""


def require_known_tokens(tokens: torch.Tensor, model: nn.Module) -> None:
    """Refuse a token that the model's embedding has no row for."""
    table = model.get_input_embeddings()
    if isinstance(table, nn.Embedding) and (largest := int(tokens.max())) >= table.num_embeddings:
        raise Refusal(
            f"the tokenizer gave token {largest}, but the model knows only {table.num_embeddings} tokens; "
            "use the tokenizer that the model was trained with"
        )
