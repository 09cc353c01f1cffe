"""Reading a file as it is needed: as records if it is JSON, a table or Parquet, and else as lines of text."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ..._core.extras import needs_extra

with needs_extra("llm", "reading a text file"):
    import pyarrow.csv
    import pyarrow.parquet

MAX_CHARACTERS = 1 << 26  # about 15 million tokens

Record = tuple[str, Any]
"""Where in the file it is, and a dict of fields, a string of text, or None for a line that was cut short."""

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITERS = {".csv": ",;\t", ".tsv": "\t"}  # many locales' spreadsheets save a CSV file with semicolons
_PARQUET_ROWS = 256


def read_records(path: Path, fields: Collection[str]) -> Generator[Record, None, None]:
    """The format follows the suffix, and JSON Lines is known under any. `fields` are those that matter."""
    path = path.expanduser()
    is_gzip = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if is_gzip else path).suffix.lower()
    with _explained(path), gzip.open(path) if is_gzip else path.open("rb") as raw:
        if suffix == ".parquet":
            yield from _parquet(raw, path, fields)
            return
        file = io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)[:4]))
        rest, opening = iter(lambda: file.readline(MAX_CHARACTERS), ""), []
        for line in rest:
            opening.append(line)
            if line.strip():
                break
        lines, start = itertools.chain(opening, rest), "".join(opening).lstrip()
        if start.startswith("{\\rtf"):
            raise ValueError(f"{path} is rich text (RTF); save it as plain text")
        if suffix in _JSON_SUFFIXES and start.startswith("["):
            yield from _json_array(start + file.read(MAX_CHARACTERS), path)
        elif suffix in _JSON_SUFFIXES or _json_object(start) is not None:
            yield from _json_lines(lines, path)
        elif suffix in _DELIMITERS:
            yield from _table(start + file.read(MAX_CHARACTERS), path, _DELIMITERS[suffix], fields)
        else:
            yield from ((f"line {number}", line) for number, line in enumerate(lines, 1))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise ValueError(
            f"{path} is not UTF-8 or UTF-16 text; if it is in an older encoding such as Windows-1252, "
            "save it as UTF-8, and if it is an archive or a document, save its text"
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error})") from None


def _json_object(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _json_lines(lines: Iterator[str], path: Path) -> Iterator[Record]:
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for count, (number, line) in enumerate(numbered):
        record = _json_object(line)
        if record is None and (not count or next(numbered, None)):
            got = line[:60].strip()
            raise ValueError(
                f'{path}, line {number}: expected JSON Lines like {{"text": "..."}}, got {got!r}'
            )
        yield f"line {number}", record


def _json_array(text: str, path: Path) -> Iterator[Record]:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"{path} is a JSON array of over {MAX_CHARACTERS:,} characters; save it as JSON Lines"
        )
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a valid JSON array ({error})") from None
    return ((f"item {number}", item) for number, item in enumerate(items, 1))


def _table(text: str, path: Path, delimiters: str, fields: Collection[str]) -> Iterator[Record]:
    header, wanted = text.partition("\n")[0], {field.casefold(): field for field in fields}
    delimiter = max(delimiters, key=header.count)
    if f"{delimiter} " in header:
        text = re.sub(f'("[^"]*")|(?<={delimiter}) +', r"\1", text)
    names = [wanted.get(name.strip(' "').casefold(), name) for name in header.split(delimiter)]
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(text.encode()),
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=1, block_size=4 * len(text)),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, "string")),
        )
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path}: {error}; see how its text is quoted") from None
    rows = enumerate(table.to_pylist(), 2)
    return ((f"row {number}", row) for number, row in rows if len(row) == 1 or any(row.values()))


def _parquet(file: IO[bytes] | gzip.GzipFile, path: Path, fields: Collection[str]) -> Iterator[Record]:
    try:
        table = pyarrow.parquet.ParquetFile(file)
        columns = [name for name in table.schema_arrow.names if name in fields] or None
        rows = (
            row for batch in table.iter_batches(_PARQUET_ROWS, columns=columns) for row in batch.to_pylist()
        )
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a whole Parquet file ({error})") from None
