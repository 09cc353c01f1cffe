"""What a model is started on when it writes its own text: questions, free chats and plain passages."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..trace.runner import Refusal

# Left to itself, a model's user asks for essays and code, and the replies seldom recall a fact.
_QUESTION_STARTS = (
    *("What is the", "What is the", "What is a", "What are", "What do", "What does", "What", "Which"),
    *("In which", "Who", "Who was", "Where is", "When did", "How many", "Why do", "Name the"),
)
_BEFORE_A_WORD = "What is", "What is the", "What do", "Which", "Who is", "Where is", "Tell me about"
# Many short pieces have more subjects than one long one.
_EXCHANGE_TOKENS, _PASSAGE_TOKENS = 48, 64
_WORDS, _COMMON_TOKENS = 6000, 32768  # most vocabularies start with their most frequent pieces
_PLACEHOLDER = "nmsparse0turn"


class Form(NamedTuple):
    """A window is `opening`, and then pieces of about `piece_tokens` with `separator` between them.

    The model writes each piece alone, after `opening` and one of the `starts`, among its `top_k` likeliest
    tokens. With `to_reply`, a piece starts as a question, which is followed by those tokens.
    """

    opening: list[int]
    piece_tokens: int
    top_k: int
    starts: Sequence[list[int]] = ()
    separator: Sequence[int] = ()
    to_reply: Sequence[int] = ()

    def pieces(self, length: int) -> tuple[int, int]:
        """How many fill a window, and the tokens of each."""
        room = length - len(self.opening) + len(self.separator)
        count = max(1, round(room / (self.piece_tokens + len(self.separator))))
        return count, -(-room // count) - len(self.separator)


def chats(opening: list[int], length: int) -> Form:
    return Form(opening, length, 50)


def questions(tokenizer: Any, opening: list[int]) -> Form:
    """Short exchanges, half of them about a random word."""
    bare = [_tokens(tokenizer, start) for start in _QUESTION_STARTS]
    leading = [_tokens(tokenizer, start) for start in _BEFORE_A_WORD]
    words = list(_words(tokenizer))[:_WORDS]
    starts = [[*lead, word] for lead, word in zip(itertools.cycle(leading), words)]
    starts += itertools.islice(itertools.cycle(bare), len(starts))
    to_reply = _as_chat(tokenizer, [_PLACEHOLDER], add_generation_prompt=True).partition(_PLACEHOLDER)[2]
    return Form(
        opening, _EXCHANGE_TOKENS, 200, starts, _to_next_turn(tokenizer), _tokens(tokenizer, to_reply)
    )


def passages(tokenizer: Any, opening: list[int]) -> Form:
    """Each starts a line with a random name, and so leads to a subject of its own, and not into a chat."""
    words, line = _words(tokenizer), _tokens(tokenizer, "\n")
    names = [token for token, word in words.items() if word.istitle()] or list(words)
    return Form(opening, _PASSAGE_TOKENS, 200, [[*line, token] for token in names[: _WORDS // 2]])


def chat_opening(tokenizer: Any) -> list[int]:
    """What the chat template puts before the user's first words; nothing if there is no template."""
    if not tokenizer.chat_template:
        return []
    before, found, _ = _as_chat(tokenizer, [_PLACEHOLDER]).partition(_PLACEHOLDER)
    if not found:
        raise ValueError("the model's chat template leaves out the user's words; calibrate on text")
    return _tokens(tokenizer, before)


def chat_prompt(tokenizer: Any, question: str) -> list[int]:
    """The question, up to where the model's reply starts."""
    return _tokens(tokenizer, _as_chat(tokenizer, [question], add_generation_prompt=True))


def special_tokens(tokenizer: Any) -> set[int]:
    return {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}


def _to_next_turn(tokenizer: Any) -> list[int]:
    """From the end of a reply to the user's next words; nothing if the template takes only one turn."""
    try:
        parts = _as_chat(tokenizer, [_PLACEHOLDER] * 3).split(_PLACEHOLDER)
    except Refusal:
        return []
    return _tokens(tokenizer, parts[-2]) if len(parts) > 2 else []


def _words(tokenizer: Any) -> dict[int, str]:
    """The common tokens that are words of some length, or all of them if none is."""
    special = special_tokens(tokenizer)
    ordinary = [token for token in sorted(tokenizer.get_vocab().values()) if token not in special]
    texts = {token: tokenizer.decode([token]).strip() for token in ordinary[:_COMMON_TOKENS]}
    return {
        token: word
        for token, word in texts.items()
        if word.isalpha() and len(word) > 3 and _tokens(tokenizer, f"a {word}")[-1] == token
    } or texts


def _tokens(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def _as_chat(tokenizer: Any, turns: list[str], **options: bool) -> str:
    messages = [
        {"role": "assistant" if number % 2 else "user", "content": words}
        for number, words in enumerate(turns)
    ]
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # a template can raise anything
        raise Refusal(f"the model's chat template refuses a user's turn ({error})") from None
