"""A session's lane: its next message, and the commits on either side of a handoff."""

import sqlite3
from collections.abc import Container

import orjson

from axiowl.model import State
from axiowl.outbox import brake
from axiowl.outbox.message import ON_LANE, Content, Hold, Message, Phase, content, find, on_lane, select
from axiowl.outbox.transaction import Transaction
from axiowl.outbox.upkeep import CHUNK, expire_if_due


def head(db: sqlite3.Connection, lane: str, awaited: Container[str]) -> Message | None:
    """What is with the provider comes first. A reply that an open wait will take is passed over."""
    for phase in (Phase.ATTEMPT, Phase.WATCH, Phase.QUEUED):
        for message in on_lane(db, lane, phase):
            if phase != Phase.QUEUED or message.receipt_for not in awaited:
                return message
    return None


def doubts(db: sqlite3.Connection, lane: str, after: int, since: float) -> list[Message]:
    """The next uncertain messages that an edge can look for: those that an attempt has marked."""
    where = f"lane = ? AND phase = 'doubt' AND {ON_LANE} AND seq > ? AND updated_at >= ? AND mark != ''"
    return list(select(db, f"{where} ORDER BY seq LIMIT ?", lane, after, since, CHUNK))


def unchanged(db: sqlite3.Connection, message: Message) -> Message | None:
    """A fresh copy, unless a cancel, a reader, a release or a reply has moved it since it was read."""
    now = find(db, message.id)
    if now and now.phase == Phase.DOUBT and now.trail != message.trail:
        return None  # it was retried and is in doubt again: what was learnt of one attempt says nothing of the next
    return now if now and (now.phase, now.hold) == (message.phase, message.hold) else None


def content_if_unchanged(db: sqlite3.Connection, message: Message) -> Content | None:
    return content(db, message) if unchanged(db, message) else None


def begin(txn: Transaction, message: Message, edge: str, method: str, mark: str) -> Message | None:
    """Commit the attempt. None if the message must not be handed over after all."""
    now = unchanged(txn.db, message)
    if not now or expire_if_due(txn, now) or (txn.tally.paused and Hold.PAUSE not in now.released):
        return None
    now.mark = orjson.dumps([method, mark]).decode()
    reason = "being handed to the provider"
    txn.move(now, State.ACCEPTED, Phase.ATTEMPT, reason, event="handoff_started", stir=False, edge=edge, method=method)
    brake.handed(txn, now)
    return now


def attempt_of(message: Message) -> tuple[str, str]:
    """The method and mark that `begin` stored."""
    method, mark = orjson.loads(message.mark or '["",""]')
    return method, mark
