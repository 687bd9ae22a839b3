"""Reading a vendor's SQLite file while the vendor writes it. Never writes, copies or keeps it open.

These calls block, so run them in a thread. Such files may hold credentials: select by name only what is needed.
"""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from axiowl.errors import AxiOwlError
from axiowl.host import files

T = TypeVar("T")
_LOCK_SECONDS = 2.0
_QUERY_SECONDS = 10.0
"""Some of these files reach gigabytes, and a thread cannot be cancelled."""


def query(path: Path, sql: str, parameters: Sequence[object] = ()) -> list[dict[str, Any]]:
    """The rows of one SELECT, by column name; none while the file is missing.

    Raises `provider_failed` if it cannot be read, so that a locked or damaged file is never taken for an empty one.
    """
    if not path.is_file():
        return []
    deadline = time.monotonic() + _QUERY_SECONDS
    try:
        address = f"{path.absolute().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(address, uri=True, timeout=_LOCK_SECONDS)) as database:
            database.row_factory = sqlite3.Row
            database.text_factory = lambda data: data.decode(errors="replace")
            database.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
            return [dict(row) for row in database.execute(sql, parameters)]
    except sqlite3.Error as error:
        hint = "`axiowl doctor` compares the program's version with the one that was tested."
        raise AxiOwlError("provider_failed", f"{path} cannot be read: {error}.", hint) from error


def columns(path: Path, table: str) -> set[str]:
    """The names of a table's columns; none if this version of the vendor's program has no such table."""
    return {row["name"] for row in query(path, "SELECT name FROM pragma_table_info(?)", [table])}


def stamp(path: Path) -> tuple[files.Stamp, files.Stamp]:
    """Changes with every commit, which in WAL mode leaves the main file as it was."""
    return files.stamp(path), files.stamp(f"{path}-wal")


class Cache(Generic[T]):
    """What `read(path)` gave for each database, until its next commit. What `read` raises passes, and is not kept."""

    def __init__(self, read: Callable[[Path], T]) -> None:
        self._read = read
        self._known: dict[Path, tuple[object, T]] = {}

    def get(self, path: Path) -> T:
        now = stamp(path)  # before the read, so that a commit during it makes the next call read again
        if not (known := self._known.get(path)) or known[0] != now:
            known = self._known[path] = now, self._read(path)
        return known[1]
