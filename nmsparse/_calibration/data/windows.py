"""Cutting text into windows of tokens, for calibration and for perplexity."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..._core.checks import check_integer

Text = str | Iterable[str]
"""A text, whole or as documents that are read only as far as they are needed."""

_EVALUATION_WINDOWS, _EVALUATION_LENGTH = 24, 512
_PIECE_CHARACTERS, _CONTEXT_CHARACTERS = 1 << 16, 64
# Prose has four characters to a token, and nearly every run of four tokens in it is new.
_MOST_CHARACTERS_PER_TOKEN, _BLANK_CHARACTERS = 50, 1 << 20
_NGRAM, _LEAST_NEW_SHARE, _ENOUGH_NGRAMS, _SAMPLED_TOKENS = 4, 0.1, 256, 1 << 16
_WORD_END = re.compile(r"\w(?= \w)")


class Frame(NamedTuple):
    """The special tokens that the tokenizer puts around a text, and that so belong around each window."""

    opening: list[int]
    closing: list[int]

    @classmethod
    def of(cls, tokenizer: Any, length: int, *, is_closed: bool) -> "Frame":
        """A model that goes on with a text is not told that it has ended."""
        probe = tokenizer("a 0", return_special_tokens_mask=True)
        tokens, is_special = probe["input_ids"], probe["special_tokens_mask"]
        first = sum(itertools.takewhile(bool, is_special))
        last = sum(itertools.takewhile(bool, reversed(is_special[first:]))) if is_closed else 0
        return cls(tokens[:first], tokens[len(tokens) - last :]) if first + last < length else cls([], [])

    def tokens_for(self, count: int, length: int) -> int:
        """How many of a text's tokens, with its own opening, fill the windows."""
        return len(self.opening) + count * (length - len(self.opening) - len(self.closing))

    def cut(self, tokens: list[int], length: int) -> torch.Tensor:
        """As many windows as the tokens fill."""
        step = length - len(self.opening) - len(self.closing)
        starts = range(len(self.opening), len(tokens) - step + 1, step)
        windows = [self.opening + tokens[start : start + step] + self.closing for start in starts]
        return torch.tensor(windows, dtype=torch.long).reshape(-1, length)

    def recut(self, windows: torch.Tensor, length: int) -> torch.Tensor:
        """The same text in windows of another length."""
        text = windows[:, len(self.opening) : windows.shape[1] - len(self.closing)]
        return self.cut(self.opening + text.flatten().tolist(), length)


def evaluation_windows(config: Any, tokenizer: Any, text: Text) -> torch.Tensor:
    """The first 24 windows of 512 tokens, or as many as the text fills; a shorter text is one window."""
    length = window_length(config, None, _EVALUATION_LENGTH)
    frame = Frame.of(tokenizer, length, is_closed=False)
    tokens = list(itertools.islice(tokens_of(tokenizer, text), frame.tokens_for(_EVALUATION_WINDOWS, length)))
    if len(tokens) < 2:
        raise ValueError(f"the evaluation text has {len(tokens)} tokens, but perplexity needs at least 2")
    windows = frame.cut(tokens, min(length, len(tokens)))
    require_variety(windows, config, "the evaluation text", "give ordinary text")
    return windows


def require_variety(windows: torch.Tensor, config: Any, source: str, advice: str) -> None:
    """Refuse windows that mostly repeat a few tokens, or each other: any model predicts those well."""
    sample = windows[:: 1 + windows.numel() // _SAMPLED_TOKENS].tolist()
    ngrams = [set(zip(*(window[at:] for at in range(_NGRAM)), strict=False)) for window in sample]
    least = _LEAST_NEW_SHARE * (windows.shape[1] - _NGRAM + 1)
    monotonous = sum(len(each) < least for each in ngrams)
    # A small vocabulary has less to say.
    enough = min(_ENOUGH_NGRAMS, getattr(config.get_text_config(), "vocab_size", math.inf) / 2)
    if 2 * monotonous > len(sample) or len(set().union(*ngrams)) < min(least * len(sample), enough):
        raise ValueError(f"{source} has next to no variety: it repeats the same few tokens; {advice}")


def describe_windows(windows: torch.Tensor) -> dict[str, Any]:
    """What a report says of them."""
    digest = hashlib.sha256(windows.numpy().tobytes()).hexdigest()
    return {"windows": windows.shape[0], "window_length": windows.shape[1], "tokens_sha256": digest}


def window_length(config: Any, length: int | None, default: int) -> int:
    """`length` or `default`, within the model's context."""
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    context = context if context > 0 else float("inf")
    if length is None:
        return int(min(default, context))
    if not 1 <= check_integer("window_length", length) <= context:
        raise ValueError(
            f"the window length must be from 1 to the model's context of {context}, got {length}"
        )
    return length


def tokens_of(tokenizer: Any, text: Text) -> Iterator[int]:
    """The tokens of the whole text, made a piece at a time: a tokenizer takes 100 bytes a character."""

    def plain(piece: str) -> list[int]:
        return tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]

    pieces = _pieces([text] if isinstance(text, str) else text)
    previous = next(pieces)
    first = tokenizer(previous, return_special_tokens_mask=True, verbose=False)
    closing = sum(itertools.takewhile(bool, reversed(first["special_tokens_mask"])))
    body_length = len(first["input_ids"]) - closing
    yield from first["input_ids"][:body_length]
    spare = _BLANK_CHARACTERS
    for piece in pieces:
        context = previous[-_CONTEXT_CHARACTERS:]  # many tokenizers mark where a text begins
        tokens = plain(context + piece)[len(plain(context)) :]
        yield from tokens
        if (spare := spare + _MOST_CHARACTERS_PER_TOKEN * len(tokens) - len(piece)) < 0:
            raise ValueError("the text is nearly all blank: the tokenizer finds next to no tokens in it")
        previous = piece
    yield from first["input_ids"][body_length:]


def _pieces(documents: Iterable[str]) -> Iterator[str]:
    """The text, cut between two words where there is such a place near, since no token spans it."""
    held = ""
    try:
        for document in documents:
            held += document
            start = 0
            while (limit := start + _PIECE_CHARACTERS) + _PIECE_CHARACTERS <= len(held):
                between_words = _WORD_END.search(held, limit, limit + _PIECE_CHARACTERS)
                stop = between_words.end() if between_words else limit
                yield held[start:stop]
                start = stop
            held = held[start:]
    except ValueError:  # a fault in a file counts only if the text before it is not enough
        yield held
        raise
    yield held
