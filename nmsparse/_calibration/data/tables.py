"""CSV and TSV as people save them: where the header is, what the quotes mean, and the rows."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ..._core.extras import needs_extra

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # many locales' spreadsheets use semicolons
_OPENING_CHARACTERS, _OPENING_LINES = 1 << 16, 50
_BARE_NAMES = re.compile(r'[\w"]*([,;\t][\w"]*)+')
_INSIDE_QUOTES = r'[^"]*(?:""[^"]*)*'


class Header(NamedTuple):
    start: int
    delimiter: str
    names: list[str]


def plain_name(name: str) -> str:
    """A field's name, whatever its case and the spaces around it."""
    return name.strip().casefold()


def find_header(text: str, suffix: str, fields: Collection[str]) -> Header | None:
    """The first line that names one of the `fields` and has only titles above it, or else the first line.

    Under another suffix, a text is a table only if its first line is clearly such a header.
    """
    opening = text[:_OPENING_CHARACTERS]
    lines = list(re.finditer(r"(?m)^.*\S.*", opening))[:_OPENING_LINES]
    delimiters = _DELIMITERS.get(suffix, "\t,;")
    if suffix not in _DELIMITERS:
        lines = [line for line in lines[:1] if _BARE_NAMES.fullmatch(line[0])]
    elif lines and (hint := re.fullmatch(r'"?sep=([ -~\t])\W*', lines[0][0])):
        delimiters, lines = hint[1], lines[1:]
    headers = []
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            names = _cells(line[0], delimiter, skipinitialspace=True)
            headers.append(Header(line.start(), delimiter, names))
            if any(plain_name(name) in fields for name in names) and all(
                _is_title(above[0], headers[-1]) for above in lines[:number]
            ):
                return headers[-1]
    first = headers[: len(delimiters)] if suffix in _DELIMITERS else []
    return max(first, key=lambda header: len(header.names), default=None)


def read_rows(text: str, header: Header, *, is_whole: bool) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row that holds anything, with its place. The header is row 1."""
    start, delimiter, names = header
    text, separators = text[start:], re.escape(delimiter) + "\n"
    first_line = text[: text.find("\n")]
    if delimiter != "\t" and f"{delimiter} " in first_line:
        text = re.sub(f'((?<![^ {separators}])"{_INSIDE_QUOTES}")|(?<={re.escape(delimiter)}) +', r"\1", text)
    opening = f'"(?<![^{separators}]"){_INSIDE_QUOTES}'
    closing = f'"(?![^{separators}])' + ("" if is_whole else r"|\Z")
    is_quoted = delimiter != "\t" or '"' in first_line or _is_quoted(text, f"{opening}(?:{closing})", header)
    cells = re.finditer(f"{opening}({closing})?", text) if is_quoted else ()
    unclosed = next((cell.start() for cell in cells if cell[1] is None), None)
    if unclosed is not None:  # pyarrow would take the rows that follow for the rest of that cell
        text = text[: text.rfind("\n", 0, unclosed) + 1]
    number = 0
    for number, row in enumerate(_parse(text, header, is_quoted) if text else (), 1):
        if any(row[len(names) :]):
            raise ValueError(
                f"row {number}: it has {len(row)} cells, but the header names {len(names)} columns; "
                "see how its text is quoted"
            )
        is_filled = row == [""] or any(cell.strip() for cell in row)
        if number > 1 and is_filled and row != names:  # files that were joined keep their headers
            yield f"row {number}", dict(zip(names, row, strict=False))
    if unclosed is not None:
        raise ValueError(f"row {number + 1}: a cell opens with a quote but does not end with one")


def _cells(line: str, delimiter: str, **dialect: Any) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, **dialect))
    except csv.Error as error:
        raise ValueError(f"a row does not fit the header ({error})") from None


def _is_title(line: str, header: Header) -> bool:
    """Or else it is the real header, and the other a row that happens to hold a field's name."""
    cells = _cells(line, header.delimiter)
    return line.startswith("#") or len(cells) != len(header.names) or sum(map(bool, cells)) <= 1


def _is_quoted(text: str, quoted_cell: str, header: Header) -> bool:
    """Spreadsheets and pandas quote a TSV's cells as in CSV. To most other tools, a quote is just text."""
    rest = re.sub(quoted_cell, "", text)
    if '"' in rest:
        return False
    tabs = len(header.names) - 1
    spans_lines = rest.count("\n") < text.count("\n")
    lines_are_rows = tabs > 0 and all(line.count("\t") == tabs for line in text.split("\n") if line)
    return '""' in text or not (spans_lines and lines_are_rows)


def _parse(text: str, header: Header, is_quoted: bool) -> Iterator[list[str]]:
    """All rows in order, with those that have fewer or more cells than the header."""
    with needs_extra("llm", "reading a table"):
        import pyarrow.csv

    data, columns, ragged = text.encode(), [str(number) for number in range(len(header.names))], {}

    def set_aside(row: Any) -> str:
        ragged[row.number] = row.text
        return "skip"

    table = pyarrow.csv.read_csv(
        io.BytesIO(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=columns),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter,
            quote_char=is_quoted and '"',
            newlines_in_values=True,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, "string")),
    )
    rows = (list(row.values()) for batch in table.to_batches(256) for row in batch.to_pylist())
    quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    for number in range(1, len(table) + len(ragged) + 1):
        yield _cells(ragged[number], header.delimiter, quoting=quoting) if number in ragged else next(rows)
