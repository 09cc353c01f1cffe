"""Reading small files, and noticing when a file has changed."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CHUNK_BYTES = 1 << 20

Stamps = Mapping[Path, tuple[int, int, int]]


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an error that names the file."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return content


def checksum(path: Path) -> dict[str, Any]:
    """The file's length and CRC-32, as reports and receipts hold them."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
        return {"bytes": file.tell(), "crc32": f"{crc:08x}"}


def stamp(path: Path) -> tuple[int, int, int]:
    """Changes whenever the file is written or replaced, even if its modification time is then set back."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def require_unchanged(stamps: Stamps) -> None:
    for path, before in stamps.items():
        if not path.exists() or stamp(path) != before:
            raise ValueError(f"{path} changed while the job was reading the source")
