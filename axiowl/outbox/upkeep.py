"""Expiry, removal and retention, each a bounded number of rows at a time so that sends go on between."""

import itertools
import sqlite3
from collections.abc import Iterable
from hashlib import sha256

from axiowl.model import State
from axiowl.outbox import clock
from axiowl.outbox.lines import DELIVERY
from axiowl.outbox.message import Content, Message, Phase, on_lane, select
from axiowl.outbox.transaction import Transaction

CHUNK = 250
DAMAGED = "its stored text is damaged, so it was not handed over"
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


def is_intact(message: Message, stored: Content) -> bool:
    """SQLite keeps no checksum, so a damaged body would otherwise be handed over as if it had been sent so."""
    return sha256(stored.body).hexdigest() == message.digest


def fail_lane(txn: Transaction, lane: str, reason: str) -> bool:
    """Fail what waits for an agent that is gone. Returns whether more may remain."""
    waiting = take(itertools.chain(on_lane(txn.db, lane, Phase.QUEUED), txn.unread(lane)))
    for message in waiting:
        txn.move(message, State.FAILED, Phase.DONE, reason)
    return len(waiting) == CHUNK


def prune(txn: Transaction, after: int) -> int | None:
    """Delete finished messages past their retention. Returns where to go on from, or None at the end."""
    cutoff = txn.now - txn.settings.retention_messages - clock.unspent(txn)
    query = "SELECT seq, created_at FROM messages WHERE seq > ? ORDER BY seq LIMIT ?"
    rows = txn.db.execute(query, (after, CHUNK * 4)).fetchall()
    if all(cutoff <= created_at <= txn.now for _, created_at in rows):
        txn.db.execute("DELETE FROM creates WHERE at < ?", (cutoff,))
        txn.db.execute("DELETE FROM depths WHERE at < ?", (txn.now - txn.settings.brake_memory,))
        return None
    # Until its origin has heard how a relayed message ended, that node may send it again. Until its first line is
    # logged, its row is needed to write that line.
    old = (
        "seq > ? AND seq <= ? AND phase = '' AND updated_at < ? AND NOT report_due "
        "AND CAST(trail AS INTEGER) <= (SELECT value FROM meta WHERE name = ?)"
    )
    values = (after, rows[-1][0], cutoff, f"seq:{DELIVERY}")
    txn.db.execute(f"DELETE FROM contents WHERE seq IN (SELECT seq FROM messages WHERE {old})", values)
    txn.db.execute(f"DELETE FROM messages WHERE {old}", values)
    # What finished while the clock was ahead is kept from now, and not until that day comes.
    ahead = "seq > ?1 AND seq <= ?2 AND phase = '' AND updated_at > ?3"
    txn.db.execute(f"UPDATE messages SET updated_at = ?3 WHERE {ahead}", (after, rows[-1][0], txn.now))
    return int(rows[-1][0])
