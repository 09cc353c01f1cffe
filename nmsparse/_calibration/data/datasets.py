"""The records at the start of a file: of JSON, a table or Parquet, and else its lines of text."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..._core.extras import needs_extra
from . import tables

# A default calibration takes about 1 MB of text. Lines count as records, whatever they hold.
MAX_BYTES, MAX_RECORDS = 1 << 26, 1_000_000

Record = tuple[str, Any]
"""Where in the file it is, and its value, which is None if it is damaged."""

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# None of these gives every byte a meaning, or damaged UTF-8 would always pass for it.
_CODE_PAGES = ["cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp932", "cp949", "gb18030", "big5hkscs"]
_LONGEST_CHARACTER, _CHUNK_BYTES, _PARQUET_ROWS = 4, 1 << 16, 256
_GZIP_MAGIC, _PARQUET_MAGIC = b"\x1f\x8b", b"PAR1"
_GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_LINE = re.compile(r".*\n|.+")
_OPENS_OBJECT = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')
_OPENS_INDENTED_OBJECT = re.compile(r'\s*\{ *\n\s*"')
_OPENS_ARRAY = re.compile(r"\s*\[")
_OPENS_ARRAY_OF_TEXT = re.compile(r'\s*\[[\s\[]*(null\s*,|\{\s*["}]|"[^"\\\n]*(\\.[^"\\\n]*)*"\s*[,\]])')
_NEXT_ITEM = re.compile(r"[^\s,]")
_CUT_SHORT = re.compile(r'("[^"\\\n]*(\\.[^"\\\n]*)*\\?|[\\\w.+-]*)\s*\Z')


class LimitReachedError(ValueError):
    """The file goes on, but no more of it is read."""

    def __init__(self) -> None:
        super().__init__(
            f"there is too little text in its first {MAX_BYTES >> 20} MiB or {MAX_RECORDS:,} lines or "
            "records, and no more is read; leave out the empty records and the other fields"
        )


def read_records(path: Path, fields: Collection[str]) -> Generator[Record, None, None]:
    """`fields` are those that matter, in lower case. A fault is raised after the records before it."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.expanduser().open("rb"))
        if file.peek().startswith(_GZIP_MAGIC):
            file = stack.enter_context(gzip.open(file))
        try:
            is_parquet = suffix == ".parquet" or file.peek(len(_PARQUET_MAGIC)).startswith(_PARQUET_MAGIC)
            records = _parquet(file, fields) if is_parquet else _text_file(file, suffix, fields)
            for count, record in enumerate(records):
                if count == MAX_RECORDS:
                    raise LimitReachedError
                yield record
        except _GZIP_ERRORS as error:
            raise ValueError(f"it is not a whole gzip file ({error})") from None


def _parquet(file: io.BufferedIOBase, fields: Collection[str]) -> Iterator[Record]:
    with needs_extra("llm", "reading Parquet"):
        import pyarrow.parquet

    try:
        table, size, count = pyarrow.parquet.ParquetFile(file), 0, 0
        names = table.schema_arrow.names
        if not (columns := [name for name in names if tables.plain_name(name) in fields]):
            yield "row 1", dict.fromkeys(names)
            return
        for batch in table.iter_batches(_PARQUET_ROWS, columns=columns):
            for row in batch.to_pylist():
                yield f"row {(count := count + 1)}", row
            if (size := size + batch.nbytes) > MAX_BYTES:
                raise LimitReachedError
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"it is not a whole Parquet file ({error})") from None


def _text_file(file: io.BufferedIOBase, suffix: str, fields: Collection[str]) -> Iterator[Record]:
    text, fault = _read_start(file)
    is_json = suffix in _JSON_SUFFIXES
    if text.startswith("{\\rtf"):
        raise ValueError("it is rich text (RTF); save it as plain text")
    if (_OPENS_ARRAY if is_json else _OPENS_ARRAY_OF_TEXT).match(text) or _OPENS_INDENTED_OBJECT.match(text):
        yield from _json_items(text)
    elif is_json or _OPENS_OBJECT.match(text):
        yield from _json_lines(text)
    elif header := tables.find_header(text, suffix, fields):
        yield from tables.read_rows(text, header, is_whole=not fault)
    else:
        yield from _lines(text)
    if fault:
        raise fault


def _read_start(file: io.BufferedIOBase) -> tuple[str, Exception | None]:
    """The text with Unix line ends, and why it stops before the end of the file, if it does."""
    with needs_extra("llm", "reading a text file"):
        import chardet

    data, fault = _read_bytes(file)
    encoding = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_UNICODE + _CODE_PAGES, no_match_encoding="utf-8"
    )["encoding"]
    if not encoding:
        raise ValueError(
            "it is not plain text; if it is an archive, a spreadsheet or a document, save its text, "
            "and if it has control characters, remove them"
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = error.object[: error.start].decode(error.encoding)
        if len(error.object) - error.start >= _LONGEST_CHARACTER:  # or else the last one is cut short
            line = text.count("\n") + 1
            fault = ValueError(f"line {line}: it is damaged or in another encoding; save it as UTF-8")
    # Files that were joined keep their byte-order marks.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n"), fault


def _read_bytes(file: io.BufferedIOBase) -> tuple[bytearray, Exception | None]:
    data, lines = bytearray(), 0
    try:
        while chunk := file.read1(_CHUNK_BYTES):
            if len(data) >= MAX_BYTES or lines >= MAX_RECORDS:
                return data, LimitReachedError()
            data += chunk
            lines += max(chunk.count(b"\n"), chunk.count(b"\r"))
    except _GZIP_ERRORS as error:
        return data, error
    return data, None


def _lines(text: str) -> Iterator[Record]:
    return ((f"line {number}", line[0]) for number, line in enumerate(_LINE.finditer(text), 1))


def _json_lines(text: str) -> Iterator[Record]:
    """One line that is not JSON is a damaged record. Two in a row are another format."""
    damaged = None
    for place, line in _lines(text):
        if not line.strip():
            continue
        try:
            record, damaged = json.loads(line), None
        except (ValueError, RecursionError):
            if damaged:
                raise ValueError(damaged) from None
            record = None
            damaged = f'{place}: expected JSON Lines like {{"text": "..."}}, got {line[:60].strip()!r}'
        yield place, record


def _json_items(text: str) -> Iterator[Record]:
    """Those of arrays, or indented objects one after another. The start of a long array will do."""
    decoder, at, is_in_array, count = json.JSONDecoder(), 0, False, 0
    while item := _NEXT_ITEM.search(text, at):
        if item[0] == ("]" if is_in_array else "["):
            at, is_in_array = item.end(), not is_in_array
            continue
        count += 1
        try:
            record, at = decoder.raw_decode(text, item.start())
        except json.JSONDecodeError as error:
            if not _CUT_SHORT.match(text, error.pos):
                raise ValueError(f"it is not valid JSON ({error})") from None
            record, at = None, len(text)
        except RecursionError:
            raise ValueError(f"item {count}: it is nested too deeply") from None
        yield f"item {count}", record
