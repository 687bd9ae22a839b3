"""Expiry, removal and retention, each a bounded number of rows at a time so that sends go on between."""

import itertools
import sqlite3
from collections.abc import Iterable

from axiowl.model import State
from axiowl.outbox.message import Message, Phase, on_lane, select
from axiowl.outbox.transaction import Transaction

CHUNK = 250
_DUE = "expires_at > 0 AND (phase = 'queued' OR phase = 'inbox') AND expires_at <= ?"


def take(messages: Iterable[Message]) -> list[Message]:
    return list(itertools.islice(messages, CHUNK))


def any_due(db: sqlite3.Connection, now: float) -> bool:
    return bool(db.execute(f"SELECT 1 FROM messages WHERE {_DUE} LIMIT 1", (now,)).fetchone())


def expire(txn: Transaction) -> None:
    for message in take(select(txn.db, _DUE, txn.now)):
        expire_if_due(txn, message)


def expire_if_due(txn: Transaction, message: Message) -> bool:
    if due := 0 < message.expires_at <= txn.now:
        txn.move(message, State.EXPIRED, Phase.DONE, f"its time ran out; until then: {message.reason}")
    return due


def fail_lane(txn: Transaction, lane: str, reason: str) -> bool:
    """Fail what waits for an agent that is gone. Returns whether more may remain."""
    waiting = take(itertools.chain(on_lane(txn.db, lane, Phase.QUEUED), on_lane(txn.db, lane, Phase.INBOX)))
    for message in waiting:
        txn.move(message, State.FAILED, Phase.DONE, reason)
    return len(waiting) == CHUNK


def prune(txn: Transaction, after: int) -> int | None:
    """Delete finished messages past their retention. Returns where to go on from, or None at the end."""
    cutoff = txn.now - txn.settings.retention_messages
    query = "SELECT seq, created_at FROM messages WHERE seq > ? ORDER BY seq LIMIT ?"
    rows = txn.db.execute(query, (after, CHUNK * 4)).fetchall()
    if not any(created_at < cutoff for _, created_at in rows):
        txn.db.execute("DELETE FROM creates WHERE at < ?", (cutoff,))
        txn.db.execute("DELETE FROM depths WHERE at < ?", (txn.now - txn.settings.brake_memory,))
        return None
    old = "seq > ? AND seq <= ? AND phase = '' AND updated_at < ?"
    values = (after, rows[-1][0], cutoff)
    txn.db.execute(f"DELETE FROM contents WHERE seq IN (SELECT seq FROM messages WHERE {old})", values)
    txn.db.execute(f"DELETE FROM messages WHERE {old}", values)
    return int(rows[-1][0])
