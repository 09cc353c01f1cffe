"""Cutting text into windows of tokens, for calibration and for perplexity."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._checks import check_integer

MAX_TOKENS = 1 << 24

Text = str | Iterable[str]
"""A text, whole or as documents that are read only as far as they are needed."""

_CALIBRATION_LENGTH = 256
_FEWEST_WINDOWS = 32
# A Gram matrix needs a few tokens per input, and the widest layer has about four inputs per hidden unit.
_TOKENS_PER_HIDDEN_UNIT = 10
_EVALUATION_WINDOWS, _EVALUATION_LENGTH = 24, 512
_PIECE_CHARACTERS, _CONTEXT_CHARACTERS = 1 << 16, 64
_WORD_END = re.compile(r"\w(?= \w)")


def calibration_windows(
    config: Any, tokenizer: Any, text: Text, count: int | None, length: int | None
) -> torch.Tensor:
    """The first `count` windows of `length` tokens; too little text is an error."""
    length = _window_length(config, length, _CALIBRATION_LENGTH)
    if count is None:
        width = config.get_text_config().hidden_size
        count = max(_FEWEST_WINDOWS, -(-_TOKENS_PER_HIDDEN_UNIT * width // length))
    elif check_integer("windows", count) < 1:
        raise ValueError(f"windows must be at least 1, got {count}")
    needed = count * length
    if needed > MAX_TOKENS:
        raise ValueError(
            f"{count:,} windows of {length} are {needed:,} tokens, but calibration takes at most "
            f"{MAX_TOKENS:,}; ask for fewer windows"
        )
    tokens = _first_tokens(tokenizer, text, needed)
    if len(tokens) < needed:
        share = f" ({needed / len(tokens):,.1f} times as much)" if tokens else ""
        raise ValueError(
            f"the calibration text has {len(tokens):,} tokens, but {count} windows of {length} need "
            f"{needed:,}{share}; give more text, or ask for fewer windows"
        )
    return torch.tensor(tokens).reshape(count, length)


def evaluation_windows(config: Any, tokenizer: Any, text: Text) -> torch.Tensor:
    """The first 24 windows of 512 tokens, or as many as the text fills; a shorter text is one window."""
    length = _window_length(config, None, _EVALUATION_LENGTH)
    tokens = _first_tokens(tokenizer, text, _EVALUATION_WINDOWS * length)
    if len(tokens) < 2:
        raise ValueError(f"the evaluation text has {len(tokens)} tokens, but perplexity needs at least 2")
    length = min(length, len(tokens))
    return torch.tensor(tokens[: len(tokens) // length * length]).reshape(-1, length)


def describe_windows(windows: torch.Tensor) -> dict[str, Any]:
    """What a report says of them."""
    digest = hashlib.sha256(windows.numpy().tobytes()).hexdigest()
    return {"windows": windows.shape[0], "window_length": windows.shape[1], "tokens_sha256": digest}


def _window_length(config: Any, length: int | None, default: int) -> int:
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or float("inf")
    if length is None:
        return int(min(default, context))
    if not 1 <= check_integer("window_length", length) <= context:
        raise ValueError(
            f"the window length must be from 1 to the model's context of {context}, got {length}"
        )
    return length


def _first_tokens(tokenizer: Any, text: Text, count: int) -> list[int]:
    return list(
        itertools.islice(_tokens(tokenizer, _pieces([text] if isinstance(text, str) else text)), count)
    )


def _tokens(tokenizer: Any, pieces: Iterator[str]) -> Iterator[int]:
    """The tokens of the whole text, made a piece at a time: a tokenizer takes 100 bytes a character."""

    def plain(piece: str) -> list[int]:
        return tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]

    previous = next(pieces)
    first = tokenizer(previous, return_special_tokens_mask=True, verbose=False)
    closing = sum(itertools.takewhile(bool, reversed(first["special_tokens_mask"])))
    body_length = len(first["input_ids"]) - closing
    yield from first["input_ids"][:body_length]
    for piece in pieces:
        context = previous[-_CONTEXT_CHARACTERS:]  # many tokenizers mark where a text begins
        yield from plain(context + piece)[len(plain(context)) :]
        previous = piece
    yield from first["input_ids"][body_length:]


def _pieces(documents: Iterable[str]) -> Iterator[str]:
    """The text, cut between two words where there is such a place near, since no token spans it."""
    held = ""
    try:
        for document in documents:
            held, start = held + document, 0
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
