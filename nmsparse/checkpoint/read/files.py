"""Writing files so that they are either whole or absent, and noticing when one has changed."""

import json
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

TEMPORARY_SUFFIX = ".tmp"
CHUNK_BYTES = 1 << 20

Stamps = Mapping[Path, tuple[int, int, int]]


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once all of it is on the disk."""
    # Unique, because a cluster may start a job again while a worker it gave up on still writes.
    temporary = path.with_name(uuid.uuid4().hex + TEMPORARY_SUFFIX)
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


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
