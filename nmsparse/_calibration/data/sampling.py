"""Text that a model writes itself."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch

from ..._hf.models import generate
from ...torch._state import override_tensors
from ..memory import WIDE, MemoryNeed, wide_bytes
from ..snapshots import Snapshots
from ..trace.modes import seeded
from ..trace.runner import Runner
from .prompts import Form, special_tokens

_WINDOWS_AT_ONCE = 64
_LONGEST_QUESTION = 0.6  # of its piece
_QUESTION_MARKS = "?\N{FULLWIDTH QUESTION MARK}"


def sampling_need(runner: Runner, length: int) -> MemoryNeed:
    """The blocks, and beside them nothing less than the head and one batch of hidden states."""
    table = runner.model.get_input_embeddings().weight
    hidden_states = WIDE * _WINDOWS_AT_ONCE * length * table.shape[1]
    min_bytes = wide_bytes([*runner.in_blocks.values(), table]) + hidden_states
    advice = "calibration on a text alone holds one block at a time"
    return MemoryNeed("self-calibration, which holds the whole model,", min_bytes, runner.device, advice)


def sample_windows(
    runner: Runner,
    tokenizer: Any,
    orders: Sequence[tuple[Form | None, int]],
    length: int,
    snapshots: Snapshots,
    on_step: Callable[[int, int], None],
) -> list[torch.Tensor]:
    """So many windows of each form, whatever the later orders are. A stored batch is not written again."""
    batches = {
        number * len(orders) + place: (form, size)
        for place, (form, count) in enumerate(orders)
        if form and count
        for number, size in enumerate(_batch_sizes(form, count, length))
    }
    stored = {seed: snapshots.load(f"samples-{seed}") for seed in batches}
    samples = {seed: saved["tokens"] for seed, saved in stored.items() if saved}
    if missing := {seed: batch for seed, batch in batches.items() if seed not in samples}:
        done, total = 0, sum(size for _, size in missing.values()) * length

        def on_tokens(count: int) -> None:
            on_step(done + count, total)

        with (
            sampling_need(runner, length).met(),
            runner.outside(wide=True),
            override_tensors(runner.model, runner.load_blocks()),
        ):
            for seed, (form, size) in missing.items():
                with seeded(seed, runner.device):
                    samples[seed] = _sample(runner, tokenizer, form, size, length, on_tokens)
                snapshots.save(f"samples-{seed}", {"tokens": samples[seed]})
                on_step(done := done + size * length, total)
    nothing = torch.empty(0, length, dtype=torch.long)
    return [
        torch.cat([nothing, *(samples[seed] for seed in batches if seed % len(orders) == place)])
        for place in range(len(orders))
    ]


def _batch_sizes(form: Form, count: int, length: int) -> list[int]:
    """Each piece has its own copy of the opening in the model's cache."""
    pieces, tokens = form.pieces(length)
    most = max(1, _WINDOWS_AT_ONCE * length // (pieces * (len(form.opening) + tokens)))
    return [len(part) for part in torch.arange(count).tensor_split(-(-count // most))]


def _steering(
    tokenizer: Any, special: set[int], start: list[int], to_reply: Sequence[int], longest: int
) -> Generator[int, int, None]:
    """Forces `start`, lets the model end the question, forces `to_reply`, and then lets it write freely.

    It is sent each token that the model has drawn, and yields the one to write in its place.
    """
    drawn = yield 0
    for token in start:
        drawn = yield token
    for _ in range(longest - len(start) if to_reply else 0):
        if drawn in special:
            break
        words, drawn = tokenizer.decode([drawn]), (yield drawn)
        if any(mark in words for mark in _QUESTION_MARKS):
            break
    for token in to_reply:
        drawn = yield token
    while True:
        drawn = yield drawn


def _sample(
    runner: Runner, tokenizer: Any, form: Form, count: int, length: int, on_tokens: Callable[[int], None]
) -> torch.Tensor:
    """Write `count` windows, past the end of a turn or a text, while the model holds all its tensors."""
    each, tokens = form.pieces(length)
    choices = torch.randint(len(form.starts) or 1, (count * each,)).tolist()
    starts: list[list[int]] = [form.starts[choice] if form.starts else [] for choice in choices]
    special, longest = special_tokens(tokenizer), int(_LONGEST_QUESTION * tokens)
    pieces = [_steering(tokenizer, special, start[1:], form.to_reply, longest) for start in starts]
    for piece in pieces:
        next(piece)
    written = torch.tensor([form.opening + start[:1] for start in starts])

    def choose(before: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """With no start, the first is any of the likeliest, or most chats would open with "Can you"."""
        top, place = scores.topk(min(form.top_k, scores.shape[1])), before.shape[1] - len(form.opening)
        odds = top.values.softmax(1) if place else top.values.isfinite().float()
        drawn = top.indices.gather(1, odds.multinomial(1)).flatten().tolist()
        chosen = before.new_tensor([[piece.send(token)] for piece, token in zip(pieces, drawn, strict=True)])
        on_tokens(int(place / tokens * count * length))
        return torch.zeros_like(scores).scatter_(1, chosen, 1.0)

    if missing := len(form.opening) + tokens - written.shape[1]:
        written = generate(
            runner.model, written.to(runner.device), missing, use_cache=True, logits_processor=[choose]
        ).cpu()
    opening, separator = (written.new_tensor(part) for part in (form.opening, form.separator))
    body = torch.cat([written[:, len(opening) :], separator.expand(len(written), -1)], 1)
    return torch.cat([opening.expand(count, -1), body.view(count, -1)], 1)[:, :length].contiguous()
