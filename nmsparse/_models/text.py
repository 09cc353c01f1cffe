"""Reading calibration and evaluation text from a plain or a JSON Lines file."""

import io
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

MAX_CHARACTERS = 1 << 26  # about 15 million tokens; the rest of a longer file is not read

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_text(path: Path) -> str:
    """The file's text, the same whatever its Unicode encoding and line endings."""
    with path.expanduser().open("rb") as raw:
        file = io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)[:4]))
        try:
            text = "".join(_up_to_limit(_pieces(file, path)))
        except UnicodeError:
            raise ValueError(f"{path} is not UTF-8 or UTF-16 text; unpack it, or save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is not plain text")
    return text


def _pieces(file: io.TextIOWrapper, path: Path) -> Iterator[str]:
    """Lines or documents, each ending in a newline."""
    lines = iter(lambda: file.readline(MAX_CHARACTERS), "")
    opening = []
    for line in lines:
        opening.append(line)
        if line.strip():
            break
    is_json = path.suffix.lower() in _JSON_SUFFIXES or _record("".join(opening)) is not None
    pieces: Iterable[str] = itertools.chain(opening, lines)
    if is_json:
        pieces = (_document(line, number, path) for number, line in enumerate(pieces, 1) if line.strip())
    return (piece if piece.endswith("\n") else piece + "\n" for piece in pieces)


def _up_to_limit(pieces: Iterable[str]) -> Iterator[str]:
    characters = 0
    for piece in pieces:
        yield piece
        characters += len(piece)
        if characters >= MAX_CHARACTERS:
            return


def _record(line: str) -> dict[str, object] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _document(line: str, number: int, path: Path) -> str:
    text = (_record(line) or {}).get("text")
    if not isinstance(text, str):
        raise ValueError(
            f'{path}, line {number}: expected JSON Lines like {{"text": "..."}}, got {line[:60].strip()!r}'
        )
    text = text.encode(errors="replace").decode()  # JSON can hold half of an emoji, which no tokenizer takes
    return io.StringIO(text, newline=None).read()
