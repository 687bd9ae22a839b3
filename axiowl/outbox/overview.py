"""The operator's queries. Each reads a bounded number of rows through an index, however much mail there is."""

import sqlite3
from typing import NamedTuple

from axiowl.outbox import unread
from axiowl.outbox.message import Hold, Message, Phase, content, find_all, on_lane, select
from axiowl.outbox.reading import PAGE_BYTES
from axiowl.outbox.tally import Tally

_ON_LANE = (Phase.QUEUED, Phase.ATTEMPT, Phase.WATCH, Phase.LENT, Phase.FAR)
_HOLDS = (Hold.BRAKE, Hold.EDGE, Hold.PROVIDER, Hold.PAUSE)


class Overview(NamedTuple):
    oldest: dict[str, Message]
    """By lane."""
    stuck: list[Message]
    """Uncertain mail, then held mail. What a pause holds comes last, since it may be everything."""
    recent: list[Message]
    """Newest first."""


def overview(db: sqlite3.Connection, tally: Tally, lanes: list[str], limit: int) -> Overview:
    oldest = {}
    for lane in lanes:
        queues = [unread.messages(db, tally.filed, lane), *(on_lane(db, lane, phase) for phase in _ON_LANE)]
        if heads := [head for queue in queues if (head := next(queue, None))]:
            oldest[lane] = min(heads, key=lambda head: head.seq)
    stuck = list(select(db, "phase = 'doubt' ORDER BY seq LIMIT ?", limit)) if tally.uncertain else []
    for hold in _HOLDS:
        stuck += select(db, "hold != '' AND hold = ? ORDER BY seq LIMIT ?", hold, limit - len(stuck))
    return Overview(oldest, stuck, list(select(db, "true ORDER BY seq DESC LIMIT ?", limit)))


def bodies(db: sqlite3.Connection, ids: list[str]) -> list[str | None]:
    """The bodies of as many of the first ids as fit a page, and at least one. None for a message that is not kept."""
    found, size = find_all(db, ids), 0
    texts: list[str | None] = []
    for message in map(found.get, ids):
        size += message.size if message else 0
        if texts and size > PAGE_BYTES:
            break
        texts.append(content(db, message).body.decode() if message else None)
    return texts
