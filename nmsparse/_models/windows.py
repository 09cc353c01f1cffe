"""Cutting text into windows of tokens, for calibration and for perplexity."""

from typing import Any

import torch

from .._checks import check_integer

_CALIBRATION_LENGTH = 256
_FEWEST_WINDOWS = 32
# A Gram matrix needs a few tokens per input, and the widest layer has about four inputs per hidden unit.
_TOKENS_PER_HIDDEN_UNIT = 10
_EVALUATION_WINDOWS, _EVALUATION_LENGTH = 24, 512
_GUESSED_TOKEN_CHARACTERS = 8


def calibration_windows(
    config: Any, tokenizer: Any, text: str, count: int | None, length: int | None
) -> torch.Tensor:
    """The first `count` windows of `length` tokens; too little text is an error."""
    length = _window_length(config, length, _CALIBRATION_LENGTH)
    if count is None:
        width = config.get_text_config().hidden_size
        count = max(_FEWEST_WINDOWS, -(-_TOKENS_PER_HIDDEN_UNIT * width // length))
    elif check_integer("windows", count) < 1:
        raise ValueError(f"windows must be at least 1, got {count}")
    needed = count * length
    tokens = _first_tokens(tokenizer, text, needed)
    if len(tokens) < needed:
        characters = f" (about {needed * len(text) // len(tokens):,} characters like these)" if tokens else ""
        raise ValueError(
            f"the calibration text has {len(tokens):,} tokens, but {count} windows of {length} need "
            f"{needed:,}{characters}; give more text, or ask for fewer windows"
        )
    return torch.tensor(tokens).reshape(count, length)


def evaluation_windows(config: Any, tokenizer: Any, text: str) -> torch.Tensor:
    """The first 24 windows of 512 tokens, or as many as the text fills; a shorter text is one window."""
    length = _window_length(config, None, _EVALUATION_LENGTH)
    tokens = _first_tokens(tokenizer, text, _EVALUATION_WINDOWS * length)
    if len(tokens) < 2:
        raise ValueError(f"the evaluation text has {len(tokens)} tokens, but perplexity needs at least 2")
    length = min(length, len(tokens))
    return torch.tensor(tokens[: len(tokens) // length * length]).reshape(-1, length)


def _window_length(config: Any, length: int | None, default: int) -> int:
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or float("inf")
    if length is None:
        return int(min(default, context))
    if not 1 <= check_integer("window_length", length) <= context:
        raise ValueError(
            f"the window length must be from 1 to the model's context of {context}, got {length}"
        )
    return length


def _first_tokens(tokenizer: Any, text: str, count: int) -> list[int]:
    """Tokenise little more of a long text than is needed."""
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, got {type(text).__name__}; join documents with newlines")
    characters = count * _GUESSED_TOKEN_CHARACTERS
    while True:
        tokens = tokenizer(text[:characters], verbose=False)["input_ids"]
        # With a wide margin, a word cut at the end of the prefix does not reach the result.
        if characters >= len(text) or len(tokens) > count + _CALIBRATION_LENGTH:
            return tokens[:count]
        characters *= 2
