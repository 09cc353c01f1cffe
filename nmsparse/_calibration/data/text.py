"""The documents in a file of calibration or evaluation text, as the model should read them."""

import io
import warnings
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from .datasets import MAX_CHARACTERS, read_records

_DOCUMENT_FIELDS = ("text", "messages")
# A request, what may follow it in the same turn, and the reply.
_EXCHANGES = (("instruction", "input", "output"), ("prompt", "input", "completion"))


def read_documents(path: Path, tokenizer: Any, field: str | None = None) -> Generator[str, None, None]:
    """Each document, ending in a newline, the same however the file was saved.

    `field` names the one field to read. Nothing is read past `MAX_CHARACTERS` characters of documents.
    On closing, a warning counts the records that were skipped.
    """
    fields = {field} if field else {*_DOCUMENT_FIELDS, *(name for names in _EXCHANGES for name in names)}
    characters, skipped = 0, []
    try:
        with closing(read_records(path, fields)) as records:
            for count, (place, record) in enumerate(records):
                try:
                    content = (
                        _content(record, field, is_first=not count) if isinstance(record, dict) else record
                    )
                    document = None if content is None else _document(content, tokenizer, not characters)
                except ValueError as error:
                    raise ValueError(f"{path}, {place}: {error}") from None
                if document is None:
                    skipped.append(place)
                    continue
                yield document
                if (characters := characters + len(document)) >= MAX_CHARACTERS:
                    return
    finally:
        if skipped:
            message = f"{path}: skipped {len(skipped)} records that have no text or are cut short"
            warnings.warn(f"{message}, the first at {skipped[0]}", stacklevel=2)


def _content(record: Mapping[str, Any], field: str | None, is_first: bool) -> Any:
    """A record's text or chat, or None if it has neither. The first record must at least have the field."""
    names = [field] if field else _DOCUMENT_FIELDS
    exchanges = [each for each in _EXCHANGES if not field and each[0] in record and each[-1] in record]
    if is_first and not exchanges and not any(name in record for name in names):
        wanted = repr(field) if field else "text, messages, or instruction and output"
        raise ValueError(
            f"there is no field {wanted}, only {', '.join(map(repr, record)) or 'none'}; "
            "name the one to read with --text-field"
        )
    for name in (name for name in names if record.get(name) is not None):
        return record[name]
    for request, addition, reply in exchanges:
        if record[request] is not None and record[reply] is not None:
            if isinstance(record[request], list) and isinstance(record[reply], list):
                return record[request] + record[reply]
            asked = "\n\n".join(str(record[name]) for name in (request, addition) if record.get(name))
            return [{"role": "user", "content": asked}, {"role": "assistant", "content": str(record[reply])}]
    return None


def _document(content: Any, tokenizer: Any, is_first: bool) -> str:
    text = content if isinstance(content, str) else _chat(content, tokenizer, is_first)
    if "\0" in text:
        raise ValueError("it holds NUL characters, so it is not plain text")
    text = text.encode(errors="replace").decode()  # JSON can hold half of an emoji, which no tokenizer takes
    text = io.StringIO(text, newline=None).read()
    return text if text.endswith("\n") else text + "\n"


def _chat(messages: Any, tokenizer: Any, is_first: bool) -> str:
    """Through the tokenizer's chat template; without one, a turn a line."""
    if not isinstance(messages, list) or not all(
        isinstance(turn, dict) and turn.keys() >= {"role", "content"} for turn in messages
    ):
        raise ValueError(f"expected text, or turns with a role and a content, got {str(messages)[:60]!r}")
    if not messages or not tokenizer.chat_template:
        return "\n".join(turn["content"] for turn in messages if isinstance(turn["content"], str))
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # a template can raise anything
        raise ValueError(f"the model's chat template refuses this chat ({error})") from None
    adds_its_own = is_first and tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]
    return text.removeprefix(tokenizer.bos_token) if adds_its_own else text
