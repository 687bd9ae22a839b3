"""Reading the JSON-lines files that vendors keep, while the vendor is still writing them.

The formats are private, so nothing here trusts one: a torn line, garbage or a value of the wrong type reads as absent.
`containing` skips, unparsed, each line that lacks those bytes, which is what keeps large files cheap. A missing file
reads as empty; any other OSError passes, so that "unreadable" is never taken for "not there". All of it blocks.
"""

import contextlib
import json
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from axiowl.host import files
from axiowl.model import Json

T = TypeVar("T")
BLOCK = 64 * 1024


def record(data: bytes) -> Json:
    """One JSON object, or an empty one for anything else."""
    try:
        # Not orjson: JavaScript writes a lone surrogate where it cut a string, and orjson refuses the whole record.
        value = json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def records(data: bytes, containing: bytes = b"") -> Iterator[Json]:
    """The records in some lines, in order."""
    start = 0
    while (hit := data.find(containing, start)) >= 0:
        end = data.find(b"\n", hit)
        end = len(data) if end < 0 else end
        if found := record(data[data.rfind(b"\n", 0, hit) + 1 : end]):
            yield found
        start = end + 1


def records_reversed(data: bytes, containing: bytes = b"") -> Iterator[Json]:
    """The records in some lines, the last first."""
    end = len(data)
    while end >= 0 and (hit := data.rfind(containing, 0, end)) >= 0:
        start, stop = data.rfind(b"\n", 0, hit) + 1, data.find(b"\n", hit)
        if found := record(data[start : len(data) if stop < 0 else stop]):
            yield found
        end = start - 1


def value_at(value: object, *keys: str) -> Any:
    """`value[a][b]...`, or None where there is no such thing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text_at(value: object, *keys: str) -> str:
    """The string at `value[a][b]...`, made safe to encode, or an empty one."""
    found = value_at(value, *keys)
    return found.encode(errors="replace").decode() if isinstance(found, str) else ""


def size(path: str | Path) -> int:
    """Where the next record will start. Note it before a handoff, and read on from there."""
    stamp = files.stamp(path)
    return stamp[2] if stamp else 0


def read(path: str | Path, offset: int = 0, length: int = -1) -> bytes:
    """Bytes from `offset`, which counts back from the end if negative. So a head is `read(path, 0, n)`, a tail
    `read(path, -n)`; the line that either cuts does not parse, and is skipped like any other."""
    try:
        with open(path, "rb") as file:
            file.seek(offset if offset >= 0 else max(0, file.seek(0, os.SEEK_END) + offset))
            return file.read(length)
    except FileNotFoundError:
        return b""


def document(path: str | Path) -> Json:
    """A file that is one JSON object."""
    return record(read(path))


class Progress(NamedTuple):
    records: list[Json]
    offset: int
    """Where to read on from: just past the last whole line."""


def since(path: str | Path, offset: int = 0, containing: bytes = b"") -> Progress:
    """The records on whole lines from `offset` on. A file now shorter than that was rewritten, and is read again."""
    found: list[Json] = []
    try:
        with open(path, "rb", buffering=BLOCK) as file:
            offset = file.seek(offset if 0 <= offset <= os.fstat(file.fileno()).st_size else 0)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                offset += len(line)
                found.extend(records(line, containing))
    except FileNotFoundError:
        return Progress([], 0)
    return Progress(found, offset)


def earliest(path: str | Path, containing: bytes = b"") -> Iterator[Json]:
    """A file's records in order, reading only as far as the caller goes."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            yield from records(line, containing)


def latest(path: str | Path, containing: bytes = b"") -> Iterator[Json]:
    """A file's records, the last first, reading only as far back as the caller goes."""
    end, torn, step = size(path), b"", BLOCK
    while end:
        start = max(0, end - step)
        data = read(path, start, end - start) + torn
        torn, _, whole = data.partition(b"\n") if start else (b"", b"", data)
        yield from records_reversed(whole, containing)
        end, step = start, min(step * 2, 64 * BLOCK)


class FileCache(Generic[T]):
    """What `parse(path)` gave for each file, until that file changes. Threads may share one."""

    def __init__(self, parse: Callable[[str], T]) -> None:
        self._parse = parse
        self._known: dict[str, tuple[files.Stamp, T]] = {}

    def get(self, path: str | Path) -> T | None:
        """None for a file that is missing or cannot be read."""
        path = os.fspath(path)
        # Stamped before it is read, so that a write during the read makes the next call read again.
        if not (stamp := files.stamp(path)):
            self._known.pop(path, None)
            return None
        known = self._known.get(path)
        if not known or known[0] != stamp:
            try:
                known = self._known[path] = stamp, self._parse(path)
            except OSError:
                return None
        return known[1]

    def keep_only(self, paths: Collection[str]) -> None:
        """Forget the other files. Call it after a full scan, so that deleted ones do not pile up."""
        for path in self._known.copy().keys() - paths:
            self._known.pop(path, None)
