"""The documents in a file of calibration or evaluation text, as the model should read them."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from .datasets import LimitReachedError, read_records
from .tables import plain_name

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_DOCUMENT_FIELDS = ("text", *_CHAT_FIELDS)
# A request, what may follow it in the same turn, and the reply.
_EXCHANGES = (("instruction", "input", "output"), ("prompt", "input", "completion"))
_FIELDS = {*_DOCUMENT_FIELDS, *(name for names in _EXCHANGES for name in names)}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_OPENS_TURNS = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")

Turn = dict[str, Any]


def read_documents(path: Path, tokenizer: Any, field: str | None = None) -> Generator[str, None, None]:
    """Each document, ending in a newline, the same however the file was saved.

    `field` names the one field to read. Records with no text are skipped, and on closing a warning counts
    them. If no record has any, that is an error.
    """
    kept, skipped, first_reason = 0, 0, ""
    try:
        with closing(read_records(path, {plain_name(field)} if field else _FIELDS)) as records:
            for place, record in records:
                try:
                    document = _document(record, field, tokenizer, is_first=not kept)
                except ValueError as reason:
                    skipped, first_reason = skipped + 1, first_reason or f"{place}: {reason}"
                else:
                    kept += 1
                    yield document
    except ValueError as fault:
        why = f" ({first_reason})" if skipped and isinstance(fault, LimitReachedError) else ""
        fault.args = (f"{path}: {fault}{why}",)  # the caller tells a limit from a fault by its type
        raise
    finally:
        if skipped and kept:
            message = f"{path}: skipped {skipped:,} of {kept + skipped:,} records, the first at"
            warnings.warn(f"{message} {first_reason}", stacklevel=2)
    if skipped and not kept:
        raise ValueError(f"{path}: no record has text; {first_reason}")


def _document(record: Any, field: str | None, tokenizer: Any, is_first: bool) -> str:
    content = _content(record, field) if isinstance(record, dict) else record
    if content is None:
        raise ValueError("it is empty, damaged or cut short")
    text = content if isinstance(content, str) else _chat(_turns(content), tokenizer, is_first)
    text = text.replace("\0", "")  # fixed-width exports pad with these
    text = text.encode(errors="replace").decode()  # JSON can hold half of an emoji, which no tokenizer takes
    text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
    return text if text.endswith("\n") else text + "\n"


def _content(record: Mapping[str, Any], field: str | None) -> Any:
    """A record's text or chat, or None if the fields for them are empty."""
    values = {plain_name(name): value for name, value in record.items()} | dict(record)
    names = [field if field in record else plain_name(field)] if field else _DOCUMENT_FIELDS
    found = [values[name] for name in names if name in values]
    exchanges = [each for each in _EXCHANGES if not field and each[0] in values and each[-1] in values]
    if not found and not exchanges:
        wanted = repr(field) if field else "text, messages, conversations, or instruction and output"
        raise ValueError(
            f"there is no field {wanted}, only {', '.join(map(repr, record))[:200] or 'none'}; "
            "name the one to read with --text-field"
        )
    found += [_exchange(*(values.get(name) for name in each)) for each in exchanges]
    usable = [_from_cell(value) for value in found if isinstance(value, str | list)]
    return next(filter(None, usable), usable[0] if usable else None)


def _exchange(request: Any, addition: Any, reply: Any) -> list[Any] | None:
    request, reply = _from_cell(request), _from_cell(reply)
    if isinstance(request, list) and isinstance(reply, list):
        return request + reply
    if any(_is_missing(each) for each in (request, reply)):
        return None
    asked = "\n\n".join(str(each) for each in (request, addition) if each and not _is_missing(each))
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": str(reply)}]


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _from_cell(value: Any) -> Any:
    """A table's cell holds a chat as JSON, or as Python prints it."""
    if not isinstance(value, str) or not _OPENS_TURNS.match(value):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    raise ValueError("its chat is not valid JSON")


def _turns(messages: Any) -> list[Turn]:
    """With the keys and roles that chat templates know, and each content as one string."""
    if not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
        raise ValueError(f"expected text or a chat, got {str(messages)[:60]!r}")
    turns = [{_SHAREGPT_KEYS.get(key, key): value for key, value in turn.items()} for turn in messages]
    for turn in turns:
        if not isinstance(role := turn.get("role"), str):
            raise ValueError(f"expected turns with a role and a content, got {str(turn)[:60]!r}")
        turn.update(role=_ROLES.get(role.lower(), role.lower()), content=_text_of(turn.get("content")))
    if not any(turn["content"].strip() for turn in turns):
        raise ValueError("expected turns with a role and a content, but none has any text")
    return turns


def _text_of(content: Any) -> str:
    """A content may be a list of parts, of which images and the like have no text."""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "".join(str(text) for text in texts if not _is_missing(text))


def _chat(turns: list[Turn], tokenizer: Any, is_first: bool) -> str:
    """Through the tokenizer's chat template; without one, a turn a line."""
    if not tokenizer.chat_template:
        return "\n".join(turn["content"] for turn in turns if turn["content"])
    text = _apply_template(turns, tokenizer)
    adds_its_own = is_first and tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]
    return text.removeprefix(tokenizer.bos_token) if adds_its_own else text


def _apply_template(turns: list[Turn], tokenizer: Any) -> str:
    """A multimodal model's template may take only lists of parts, and leave out a string in silence."""
    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    longest_words = [max(words, key=len) for turn in turns if (words := turn["content"].split())]
    reason = "it leaves out the text"
    for chat in (turns, in_parts):
        try:
            text = tokenizer.apply_chat_template(chat, tokenize=False)
        except Exception as error:  # a template can raise anything
            reason = str(error) if chat is turns else reason
        else:
            if any(word in text for word in longest_words):
                return text
    raise ValueError(f"the model's chat template refuses this chat ({reason})")
