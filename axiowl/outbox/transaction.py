"""One transaction: the only way to add or move a message, so that its evidence and its notice commit with it."""

import itertools
import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from operator import attrgetter
from typing import Any

import orjson

from axiowl import envelope
from axiowl.model import LOCAL, SYSTEM, TROUBLE, Identity, Json, State, iso, may_move, new_id
from axiowl.outbox.message import COLUMNS, FIELDS, Content, Hold, Message, Phase
from axiowl.settings import Settings

DELIVERY, EVENTS, CREATES = LOGS = ("delivery", "events", "create-lifecycle")
PAUSED = "delivery is paused; `axiowl resume` releases it"
IN_MAILBOX = "in the mailbox, until it is read"
MAILBOX_HANDOFF = {"edge": "mailbox", "method": "inbox"}

_MOVING = FIELDS[FIELDS.index("expires_at") :]
_CHANGING = tuple(name for name in _MOVING if name != "seq")
_UPDATE = f"UPDATE messages SET {', '.join(f'{name} = ?' for name in _CHANGING)} WHERE seq = ? AND phase = ?"
_row, _changing = attrgetter(*FIELDS), attrgetter(*_CHANGING)
_AT_PROVIDER, _ACCEPTED = State.AT_PROVIDER.value, State.ACCEPTED.value
_IN_MAILBOX = {"state": _AT_PROVIDER, "reason": IN_MAILBOX}
_OFF_LANE = (Phase.DONE, Phase.DOUBT)


class Tally:
    """What the tables hold, kept in memory. Read afresh after a rollback."""

    def __init__(self, db: sqlite3.Connection, log_floors: dict[str, int]) -> None:
        self.lanes: dict[str, list[int]] = {}
        """Lane -> [messages, bytes] that wait on it."""
        self.total_messages = self.total_bytes = self.uncertain = 0
        self.held: int = db.execute("SELECT count(*) FROM messages WHERE hold != ''").fetchone()[0]
        self.phases_at_start: list[tuple[str, str]] = []
        query = "SELECT lane, phase, count(*), sum(size) FROM messages WHERE phase != '' GROUP BY lane, phase"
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


class Transaction:
    def __init__(self, db: sqlite3.Connection, tally: Tally, settings: Settings) -> None:
        self.db, self.tally, self.settings = db, tally, settings
        self.now = time.time()
        self.added: list[Message] = []
        self.moved: list[Message] = []
        self.stirred: set[str] = set()
        """Lanes whose next message may have changed, other than by the lane's own doing."""
        self.lines: dict[str, bytearray] = defaultdict(bytearray)
        self._at = iso(self.now)
        self._unsaved: list[tuple[Message, Content]] = []

    def record(self, log: str, event: str, fields: Json) -> None:
        """Add a line of evidence."""
        self._append(log, {"seq": 0, "at": self._at, "event": event, **fields})

    def trace(self, message: Message, event: str, fields: Json) -> None:
        """Add a line to a message's own trail. The message must then be saved."""
        line = {
            "seq": 0,
            "at": self._at,
            "event": event,
            "message_id": message.id,
            "to": message.to_name,
            "from": message.sender_name,
            **fields,
        }
        if message.run_id:
            line["run_id"] = message.run_id
        message.trail = f"{message.trail} {self._append(DELIVERY, line)}"

    def add(self, message: Message, content: Content, facts: Json) -> None:
        """Put a new message on its lane. It is in the table after `save_added`."""
        self.tally.last_seq = message.seq = self.tally.last_seq + 1
        self.tally.count(message.lane, 1, message.size)
        # All afresh, since a job is run again after a commit that failed.
        message.updated_at, message.state, message.phase, message.trail = self.now, _ACCEPTED, Phase.QUEUED, ""
        route = {
            "state": _ACCEPTED,
            "provider": message.provider,
            "provider_session_id": message.session_id,
            "node_id": message.node,
            "from_session_id": message.sender_session,
            "from_node": message.sender_node,
            "identity": message.identity,
            "receipt_for": message.receipt_for or None,
            "body_policy": "fenced_verbatim",
            "body_bytes": message.size,
            "body_sha256": message.digest,
            **facts,
        }
        self.trace(message, _ACCEPTED, route)
        for_mailbox = message.is_for_mailbox
        if self.tally.paused and not message.hold and (message.sender_lane or not for_mailbox):
            message.hold, message.reason = Hold.PAUSE, PAUSED
        if message.hold:
            self.tally.held += 1
            message.state = message.noticed = State.HELD  # the receipt itself tells the sender
            self.trace(message, State.HELD, {"state": State.HELD, "reason": message.reason})
        elif for_mailbox:
            message.state, message.phase, message.reason = _AT_PROVIDER, Phase.INBOX, IN_MAILBOX
            self.trace(message, "handoff_started", MAILBOX_HANDOFF)
            self.trace(message, _AT_PROVIDER, _IN_MAILBOX)
        self._unsaved.append((message, content))
        self.added.append(message)

    def save_added(self) -> None:
        unsaved, self._unsaved = self._unsaved, []
        self._insert("messages", COLUMNS, [_row(message) for message, _ in unsaved])
        self._insert("contents", "seq, head, tail, body", [(message.seq, *content) for message, content in unsaved])

    def move(
        self,
        message: Message,
        state: str,
        phase: str,
        reason: str,
        *,
        event: str = "",
        hold: str = "",
        stir: bool = True,
        **facts: Any,
    ) -> None:
        """Change a message that was read in this transaction, with any other fields that the caller has set."""
        if not may_move(message.state, state):
            raise AssertionError(f"a message cannot go from {message.state} to {state}")
        if (state, reason) != (message.state, message.reason) and message.origin:
            message.report_due = 1
        self.tally.held += bool(hold) - bool(message.hold)
        message.state, message.reason, message.hold = str(state), reason, hold
        self.trace(message, event or state, {"state": message.state, "reason": reason, **facts})
        tell = state in TROUBLE and state not in message.noticed
        if tell:
            message.noticed += f" {state}"
        self.save(message, phase, stir=stir)
        if tell and message.sender_lane and message.sender_node == LOCAL:
            self._notify(message)

    def save(self, message: Message, phase: str, *, stir: bool = True) -> None:
        """Write a message back, in this phase. With no `move`, users see no change."""
        was, message.phase, message.updated_at = message.phase, phase, self.now
        if not self.db.execute(_UPDATE, (*_changing(message), message.seq, was)).rowcount:
            raise AssertionError(f"message {message.id} was not in phase {was!r}")
        if step := (phase not in _OFF_LANE) - (was not in _OFF_LANE):
            self.tally.count(message.lane, step, step * message.size)
        self.tally.uncertain += (phase == Phase.DOUBT) - (was == Phase.DOUBT)
        self.moved.append(message)
        if stir:
            self.stirred.add(message.lane)

    def set_meta(self, name: str, value: object) -> None:
        self.db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (name, value))

    def save_evidence(self) -> None:
        rows = [(log, self.tally.log_seq[log], lines) for log, lines in self.lines.items()]
        self._insert("evidence", "log, last_seq, lines", rows)

    def _append(self, log: str, line: Json) -> int:
        log_seq = self.tally.log_seq
        line["seq"] = seq = log_seq[log] + 1
        self.lines[log] += orjson.dumps(line, None, orjson.OPT_APPEND_NEWLINE)
        log_seq[log] = seq
        return seq

    def _notify(self, about: Message) -> None:
        """A notice has no sender's lane, so it causes no notice. It fits whatever the backlog."""
        body = f"Your message {about.id} to {about.target} is now in the state {about.state}: {about.reason}."
        data, notice_id = body.encode(), new_id()
        notice = Message(
            id=notice_id,
            lane=about.sender_lane,
            to_name=about.sender_name,
            provider=about.sender_provider,
            session_id=about.sender_session,
            node=LOCAL,
            sender_lane="",
            sender_name=SYSTEM,
            sender_provider=SYSTEM,
            sender_session=SYSTEM,
            sender_node=LOCAL,
            identity=Identity.CLAIMED,
            size=len(data),
            digest=sha256(data).hexdigest(),
            created_at=self.now,
            run_id=about.run_id,
            receipt_for=about.id,
        )
        if not notice.is_for_mailbox and self.settings.expiry_session:
            notice.expires_at = self.now + self.settings.expiry_session
        self.add(notice, Content(*envelope.wrap_notice(body, notice_id), data), {"sender_resolved_by": "notice"})
        self.save_added()

    def _insert(self, table: str, columns: str, rows: Sequence[Sequence[object]]) -> None:
        """Many rows to a statement: `executemany` would wait for the interpreter's lock after each row."""
        start = 0
        while start < len(rows):
            count = min(64, 1 << (len(rows) - start).bit_length() - 1)
            values = list(itertools.chain.from_iterable(rows[start : start + count]))
            self.db.execute(_insert_statement(table, columns, count), values)
            start += count


@cache
def _insert_statement(table: str, columns: str, count: int) -> str:
    row = "(" + ",".join("?" * len(columns.split(","))) + ")"
    return f"INSERT INTO {table} ({columns}) VALUES {','.join([row] * count)}"
