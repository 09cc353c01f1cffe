"""Which windows a job calibrates on, holds out and distils on: of a text, of the model's own, or both."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._core.checks import check_integer
from ..._hf.models import is_causal, require_causal
from ..options import WINDOWS_PER_STEP, Options
from ..snapshots import Snapshots
from ..trace.runner import Runner, require_known_tokens
from . import prompts
from .datasets import LimitReachedError
from .sampling import sample_windows
from .windows import Frame, Text, describe_windows, require_variety, tokens_of, window_length

MAX_TOKENS = 1 << 24

_LENGTH = 256
_WINDOWS, _FEWEST_WINDOWS, _HELD_OUT = 128, 32, 4
# A Gram matrix needs a few tokens per input, and the widest layer has about four inputs per hidden unit.
_TOKENS_PER_HIDDEN_UNIT = 10
# A text's first windows have few subjects, so by default they are drawn from this many times as many.
_SPREAD = 8
_SHORTENINGS = 1, 4, 8, 16
_QUESTION_SHARE, _CHAT_SHARE = 0.5, 0.25
_TEXT_SHARE_WITHOUT_CHATS = 0.5


class Windows(NamedTuple):
    """`training` starts with the calibration windows."""

    calibration: torch.Tensor
    held_out: torch.Tensor
    training: torch.Tensor


class _Mix(NamedTuple):
    """Windows of the text, and how many of each form the model adds to them."""

    text: torch.Tensor
    questions: int
    chats: int
    plain: int

    @property
    def size(self) -> int:
        return len(self.text) + self.questions + self.chats + self.plain


class Corpus:
    """Reads and checks the text at once. The model writes its share only in `windows`."""

    def __init__(self, model: Any, tokenizer: Any, text: Text | None, options: Options) -> None:
        count, length, self_calibration, steps, _ = self.options = options
        require_causal(model, self_calibration=self_calibration, distillation=steps)
        self._tokenizer, self._config = tokenizer, model.config
        self._chat_opening = prompts.chat_opening(tokenizer) if self_calibration else []
        # A long system prompt comes on top of the usual length.
        extra = len(self._chat_opening) if 4 * len(self._chat_opening) > _LENGTH else 0
        self.length = window_length(model.config, length, _LENGTH + extra)
        self._frame = Frame.of(tokenizer, self.length, is_closed=not is_causal(model))
        if (
            self_calibration
            and (taken := max(len(self._chat_opening), len(self._frame.opening) + 1)) >= self.length
        ):
            raise ValueError(
                f"the model's opening takes {taken} tokens, so a window of {self.length} leaves none to write"
            )
        self._forms: list[prompts.Form | None] = [None, None, None]
        if self._chat_opening:
            self._forms[0] = prompts.questions(tokenizer, self._chat_opening)
            self._forms[1] = prompts.chats(self._chat_opening, self.length)
        if self_calibration:
            self._forms[2] = prompts.passages(tokenizer, self._frame.opening)
        self._varies_lengths = not is_causal(model) and length is None and self.length == _LENGTH
        self._fewest, wanted = self._counts(model.config, count)
        sizes = [wanted, _HELD_OUT, max(0, min(steps * WINDOWS_PER_STEP, MAX_TOKENS // self.length) - wanted)]
        shares = [0 if text is None else self._text_share(size) for size in sizes]
        span = min(_SPREAD * (shares[0] + shares[1]), MAX_TOKENS // self.length) if count is None else 0
        windows = self._frame.cut([] if text is None else self._read(text, shares, span), self.length)
        if len(windows) > shares[0]:
            order = torch.randperm(min(span, len(windows)), generator=torch.Generator().manual_seed(0))
            windows[: len(order)] = windows[order]
        if len(windows):
            require_known_tokens(windows, model)
        texts = windows.tensor_split(list(itertools.accumulate(shares)))[:-1]
        self._mixes = [self._mix(text, size) for text, size in zip(texts, sizes, strict=True)]
        require_variety(self._mixes[0].text, model.config, "the calibration text", "give ordinary text")

    @property
    def settings(self) -> dict[str, Any]:
        """What a report says of the windows. The digests are of those that come from the text."""
        own, *others = self._mixes
        rest = describe_windows(torch.cat([mix.text for mix in others]))["tokens_sha256"]
        settings = describe_windows(own.text) | {"windows": own.size, "other_tokens_sha256": rest}
        written = {"own_questions": own.questions, "own_chats": own.chats, "own_texts": own.plain}
        return settings | (written if self.options.self_calibration else {})

    @property
    def calibration_tokens(self) -> int:
        return self._mixes[0].size * self.length

    def probe(self) -> torch.Tensor:
        """One window that is at hand before the model has written any."""
        if len(text := self._mixes[0].text) or not (plain := self._forms[-1]):
            return text[:1]
        return torch.tensor(
            [[start[-1] for start in itertools.islice(itertools.cycle(plain.starts), self.length)]]
        )

    def windows(self, runner: Runner, snapshots: Snapshots, on_step: Callable[[int, int], None]) -> Windows:
        """The calibration and held-out windows are the same with or without distillation."""
        own, held_out, more = self._mixes
        counts = [*map(operator.add, own[1:], held_out[1:]), *more[1:]]
        orders = list(zip(self._forms * 2, counts, strict=True))
        written = sample_windows(runner, self._tokenizer, orders, self.length, snapshots, on_step)
        ours, theirs = zip(
            *(w.tensor_split([count]) for w, count in zip(written, own[1:], strict=False)), strict=True
        )
        if len(samples := torch.cat(ours)):
            advice = "check that the model works, or calibrate on a text alone"
            words = samples[:, len(self._chat_opening) :]
            require_variety(words, self._config, "the text that the model wrote", advice)
        calibration = torch.cat([own.text, samples])
        further = written[len(self._forms) :]
        return Windows(
            calibration, torch.cat([held_out.text, *theirs]), torch.cat([calibration, more.text, *further])
        )

    def in_groups(self, windows: torch.Tensor) -> list[torch.Tensor]:
        """As calibration runs them. An encoder's input is often a sentence, so most are cut shorter."""
        if not self._varies_lengths:
            return [windows]
        parts = windows.tensor_split(len(_SHORTENINGS))
        return [
            self._frame.recut(part, self.length // by)
            for part, by in zip(parts, _SHORTENINGS, strict=True)
            if len(part)
        ]

    def _counts(self, config: Any, count: int | None) -> tuple[int, int]:
        """The fewest windows that will do, and how many are taken if there are more."""
        if count is None:
            width = getattr(config.get_text_config(), "hidden_size", 0)
            fewest = max(_FEWEST_WINDOWS, -(-_TOKENS_PER_HIDDEN_UNIT * width // self.length))
            count = max(fewest, min(_WINDOWS, MAX_TOKENS // self.length))
        elif (fewest := check_integer("windows", count)) < 1:
            raise ValueError(f"windows must be at least 1, got {count}")
        if (needed := count * self.length) > MAX_TOKENS:
            raise ValueError(
                f"{count:,} windows of {self.length} are {needed:,} tokens, but calibration takes at most "
                f"{MAX_TOKENS:,}; ask for fewer windows"
            )
        return fewest, count

    def _text_share(self, size: int) -> int:
        if not self.options.self_calibration:
            return size
        share = 1 - _QUESTION_SHARE - _CHAT_SHARE if self._chat_opening else _TEXT_SHARE_WITHOUT_CHATS
        return max(int(size * share), min(size, 1))

    def _read(self, text: Text, shares: list[int], span: int) -> list[int]:
        """Too little text is an error, and so is a fault in the part of a file that the windows come from."""
        fewest = 1 if self.options.self_calibration else self._fewest
        needed, tokens = self._frame.tokens_for(fewest, self.length), []
        wanted = max(self._frame.tokens_for(max(sum(shares), span), self.length), fewest * self.length)
        try:
            for token in itertools.islice(tokens_of(self._tokenizer, text), wanted):
                tokens.append(token)  # those before the limit are kept
        except LimitReachedError:
            if len(tokens) < needed:
                raise
        if len(tokens) < needed:
            share = f" ({needed / len(tokens):,.1f} times as much)" if tokens else ""
            raise ValueError(
                f"the calibration text has {len(tokens):,} tokens, but {fewest} windows of {self.length} "
                f"need {needed:,}{share}; give more text, or ask for fewer windows"
            )
        return tokens

    def _mix(self, text: torch.Tensor, size: int) -> _Mix:
        if not self.options.self_calibration:
            return _Mix(text[:size], 0, 0, 0)
        if not self._chat_opening:
            return _Mix(text, 0, 0, size - len(text))
        both = min(size - len(text), round(size * (_QUESTION_SHARE + _CHAT_SHARE)))
        chats = min(both, int(size * _CHAT_SHARE))
        return _Mix(text, both - chats, chats, size - len(text) - both)
