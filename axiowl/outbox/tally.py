"""Counts and counters, which would otherwise cost each send a query."""

import sqlite3

from axiowl.outbox import unread
from axiowl.outbox.lines import LOGS
from axiowl.outbox.message import ON_LANE, Phase


class Tally:
    """What the tables hold, kept in memory. Read afresh after a rollback."""

    def __init__(self, db: sqlite3.Connection, log_floors: dict[str, int]) -> None:
        self.lanes: dict[str, list[int]] = {}
        """Lane -> [messages, bytes] that wait on it."""
        self.total_messages = self.total_bytes = self.uncertain = 0
        self.held: int = db.execute("SELECT count(*) FROM messages WHERE hold != ''").fetchone()[0]
        self.phases_at_start: list[tuple[str, str]] = []
        query = f"SELECT lane, phase, count(*), sum(size) FROM messages WHERE {ON_LANE} GROUP BY lane, phase"
        for lane, phase, messages, size in db.execute(query):
            self.phases_at_start.append((lane, phase))
            if phase == Phase.DOUBT:
                self.uncertain += messages
            else:
                self.count(lane, messages, size)
        meta = dict(db.execute("SELECT name, value FROM meta"))
        self.store_id: str = meta["store_id"]
        self.paused = bool(meta.get("paused"))
        self.last_seq: int = db.execute("SELECT coalesce(max(seq), 0) FROM messages").fetchone()[0]
        self.highest_id: str = db.execute("SELECT coalesce(max(id), '') FROM messages").fetchone()[0]
        """An id above this repeats nothing."""
        self.filed = max(0, self.last_seq - unread.MOST_UNFILED)
        """The seq up to which mailboxes' mail is known to be in the table `unread`."""
        for backlog in unread.totals(db, self.filed):
            self.count(*backlog)
        unwritten = dict(db.execute("SELECT log, max(last_seq) FROM evidence GROUP BY log"))
        self.log_seq: dict[str, int] = {
            log: max(unwritten.get(log, 0), meta.get(f"seq:{log}", 0), log_floors.get(log, 0)) for log in LOGS
        }

    def count(self, lane: str, messages: int, size: int) -> None:
        self.total_messages += messages
        self.total_bytes += size
        if not (backlog := self.lanes.get(lane)):
            self.lanes[lane] = [messages, size]
        elif backlog[0] + messages:
            backlog[0] += messages
            backlog[1] += size
        else:
            del self.lanes[lane]
