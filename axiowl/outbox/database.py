"""Opening the outbox: its durability settings, its migrations, and what SQLite's errors mean for a user."""

import asyncio
import contextlib
import os
import sqlite3
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite

from axiowl.errors import AxiOwlError
from axiowl.host import files

T = TypeVar("T")

_PATH_BYTES = 504
_HEAD_START_SECONDS = 0.001
_PRAGMAS = (
    # One connection only. That also rules out the WAL-reset corruption of SQLite before 3.51.3, which needs two.
    "locking_mode = EXCLUSIVE",
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",  # on macOS a plain fsync stops at the drive's cache
    "temp_store = MEMORY",
    "cache_size = -8000",
    "journal_size_limit = 16777216",
)


class Database(aiosqlite.Connection):
    """Runs a whole function on aiosqlite's thread: one hop for a transaction, which nothing can cancel half-way."""

    def __init__(self, path: str) -> None:
        super().__init__(lambda: _open(path), iter_chunk_size=64)
        self.path = path
        self._given = self._finished = 0

    def run(self, work: Callable[..., T], *arguments: Any, head_start: bool = False) -> "asyncio.Future[T]":
        """With `head_start`, the loop stands still until the thread has begun.

        A busy loop takes the interpreter's lock back faster than a sleeping thread can wake to take it.
        """
        if not self._running:
            raise ValueError("the database is closed")
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        (begun := threading.Lock()).acquire()
        self._given += 1
        self._tx.put_nowait((result, partial(self._on_thread, begun, work, arguments)))
        if head_start:
            begun.acquire(timeout=_HEAD_START_SECONDS)
        return result

    @property
    def is_idle(self) -> bool:
        """The thread has nothing in hand, not even for a caller that was cancelled."""
        return self._given == self._finished

    def run_here(self, work: Callable[..., T], *arguments: Any) -> T:
        """On the caller's own thread, which for the loop is safe only while `is_idle`."""
        try:
            return work(self._conn, *arguments)
        except sqlite3.Error as error:
            raise translate(self.path, error) from error

    def _on_thread(self, begun: threading.Lock, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        begun.release()
        try:
            return self.run_here(work, *arguments)
        finally:
            self._finished += 1


def migrations() -> list[Path]:
    """Inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent.parent
    folder = package / "migrations" if (package / "migrations").is_dir() else package.parent / "migrations"
    return sorted(folder.glob("[0-9]*.sql"))


def translate(path: str, error: sqlite3.Error) -> AxiOwlError:
    kind = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if kind == sqlite3.SQLITE_FULL:
        return AxiOwlError("storage_full", f"The disk that holds {path} is full.", "Free some space, then try again.")
    if kind in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return damaged(path, str(error))
    return AxiOwlError("storage_failed", f"{path}: {error}.", "Check that its disk works, has room and can be written.")


def damaged(path: str, how: str) -> AxiOwlError:
    return AxiOwlError(
        "storage_damaged",
        f"{path} is damaged: {how}. It has not been replaced.",
        "Run `axiowl broker stop`. Then restore it from a backup or with `sqlite3 .recover`; or move it and its -wal "
        "file away to start empty.",
    )


def _open(path: str) -> sqlite3.Connection:
    if os.name == "posix" and len(os.fsencode(os.path.realpath(path))) > _PATH_BYTES:
        text = f"SQLite takes paths of up to {_PATH_BYTES} bytes, and this is longer: {path}."
        raise AxiOwlError("storage_failed", text, "Use a state root with a shorter path.")
    try:
        if not os.path.lexists(path):
            _create(path)
        elif not os.path.getsize(path):  # which SQLite would take for a new database
            raise damaged(path, "it is empty")
        db = sqlite3.connect(path, isolation_level=None, cached_statements=256, timeout=2, check_same_thread=False)
        try:
            for pragma in _PRAGMAS:
                db.execute(f"PRAGMA {pragma}")
            _migrate(db, path)
        except BaseException:
            db.close()
            raise
    except sqlite3.Error as error:
        raise translate(path, error) from error
    return db


def _create(path: str) -> None:
    """Whole or not at all, so that an empty file can only be damage."""
    Path(f"{path}-wal").unlink(missing_ok=True)  # a deleted database's, which would be replayed into this one
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute("PRAGMA page_size = 8192")  # each page costs system calls, in the commit and the checkpoint
        db.execute("PRAGMA user_version = 0")
        files.replace(path, db.serialize())


def _migrate(db: sqlite3.Connection, path: str) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    scripts = migrations()
    if version > len(scripts):
        message = f"{path} has format {version}, and this AxiOwl knows formats up to {len(scripts)}."
        raise AxiOwlError("newer_database", message, "Upgrade AxiOwl. The file has not been changed.")
    for number, script in enumerate(scripts[version:], version + 1):
        db.executescript(f"BEGIN; {script.read_text('utf-8')}\nPRAGMA user_version = {number}; COMMIT;")
