"""Noticing that the clock was set, so that mail neither expires nor is pruned for time that never passed.

Only a step made while the broker runs can be told from time passing.
"""

import sqlite3
import sys
import time

import orjson

from axiowl.outbox.lines import EVENTS
from axiowl.outbox.message import ON_LANE
from axiowl.outbox.transaction import Transaction

SMALLEST_STEP = 30.0


def offset() -> float:
    """The clock, less one that no one sets and that counts a laptop's sleep. Only a step changes this much."""
    if sys.platform == "linux":
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    if sys.platform == "darwin":
        return time.time() - time.clock_gettime(time.CLOCK_MONOTONIC)
    return time.time() - time.monotonic()


def follow(txn: Transaction, step: float) -> None:
    """Restate in the new clock the times of mail that has a deadline, and remember the step for `unspent`."""
    update = (
        "UPDATE messages SET created_at = created_at + ?1, updated_at = updated_at + ?1, "
        "expires_at = iif(expires_at, max(1, expires_at + ?1), 0)"
    )
    txn.db.execute(f"{update} WHERE {ON_LANE} AND (expires_at > 0 OR phase = 'doubt')", (step,))
    txn.db.execute(f"{update} WHERE expires_at > 0 AND phase = 'inbox'", (step,))
    steps = [(at + step, size) for at, size in _steps(txn.db)] + [(txn.now, step)]
    txn.set_meta("clock_steps", orjson.dumps(_recent(txn, steps)))
    txn.record(EVENTS, "clock_stepped", {"seconds": round(step)})


def unspent(txn: Transaction) -> float:
    """The most by which a message still within its retention may look older than it is."""
    most = total = 0.0
    for _, size in reversed(_recent(txn, _steps(txn.db))):
        most = max(most, total := total + size)
    return most


def _steps(db: sqlite3.Connection) -> list[tuple[float, float]]:
    """When each was made, and its size."""
    row = db.execute("SELECT value FROM meta WHERE name = 'clock_steps'").fetchone()
    return orjson.loads(row[0]) if row else []


def _recent(txn: Transaction, steps: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return [(at, size) for at, size in steps if at > txn.now - txn.settings.retention_messages]
