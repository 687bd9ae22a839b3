"""Each mailbox's unread mail, in order.

An index would cost each commit a page for every mailbox that it touches. So new mail is filed in the table `unread`
many messages at a time, and what came after the last filing is found at the end of `messages`.
"""

import itertools
import sqlite3
from collections.abc import Iterator
from typing import Any

from axiowl.outbox.message import COLUMNS, Message

MOST_UNFILED = 2048
"""After any commit. A broker starts by taking this many as unfiled, so a later version must not lower it."""
_UNFILED = "FROM messages WHERE seq > ? AND phase = 'inbox'"


def file(db: sqlite3.Connection, filed: int) -> None:
    """File all that follows the seq `filed`."""
    db.execute(f"INSERT OR IGNORE INTO unread SELECT lane, seq, size {_UNFILED}", (filed,))


def totals(db: sqlite3.Connection, filed: int) -> Iterator[tuple[str, int, int]]:
    """Lanes with their messages and bytes. A lane may come twice."""
    for source in ("FROM unread WHERE seq <= ?", _UNFILED):
        yield from db.execute(f"SELECT lane, count(*), sum(size) {source} GROUP BY lane", (filed,))


def rows(db: sqlite3.Connection, filed: int, lane: str, after: int, columns: str) -> Iterator[Any]:
    """These columns of the mail that follows the seq `after`, oldest first."""
    source = "FROM unread CROSS JOIN messages USING (lane, seq, size) WHERE seq > ? AND seq <= ?"
    yield from db.execute(f"SELECT {columns} {source} AND lane = ? ORDER BY seq", (after, filed, lane))
    yield from db.execute(f"SELECT {columns} {_UNFILED} AND lane = ? ORDER BY seq", (max(after, filed), lane))


def messages(db: sqlite3.Connection, filed: int, lane: str, after: int = 0) -> Iterator[Message]:
    return itertools.starmap(Message, rows(db, filed, lane, after, COLUMNS))
