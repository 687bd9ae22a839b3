"""One transaction: the only way to add or move a message, so that its evidence and its notice commit with it."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from operator import attrgetter
from typing import Any

from axiowl import envelope
from axiowl.model import LOCAL, SYSTEM, TROUBLE, Identity, Json, State, iso, may_move, new_id
from axiowl.outbox import lines, unread
from axiowl.outbox.lines import DELIVERY, IN_MAILBOX, Facts
from axiowl.outbox.message import COLUMNS, FIELDS, Content, Hold, Message, Phase
from axiowl.outbox.tally import Tally
from axiowl.settings import Settings

PAUSED = "delivery is paused; `axiowl resume` releases it"

_MOVING = FIELDS[FIELDS.index("expires_at") :]
_CHANGING = tuple(name for name in _MOVING if name != "seq")
_SET = ", ".join(f"{name} = ?" for name in _CHANGING)
# Any failure rolls back the whole transaction, so OR FAIL spares SQLite a journal for each statement. And here as in
# every query, a bare `phase = ?` might fit a partial index, so SQLite would compile it again for each value.
_UPDATE = f"UPDATE OR FAIL messages SET {_SET} WHERE seq = ? AND +phase = ?"
_BLANK = {"released": "''", "mark": "''", "reply_id": "''", "drops": "0", "redelivered": "0"}
"""What only a later move can set. A literal costs less than a bound value."""
_NEW_ROW = ",".join(_BLANK.get(name, "?") for name in FIELDS)
_row, _changing = attrgetter(*(name for name in FIELDS if name not in _BLANK)), attrgetter(*_CHANGING)
_AT_PROVIDER, _ACCEPTED = State.AT_PROVIDER.value, State.ACCEPTED.value
_OFF_LANE = (Phase.DONE, Phase.DOUBT)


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
        self._stored_lines: dict[str, bytearray] = defaultdict(bytearray)
        self._new_rows: list[object] = []
        self._new_contents: list[object] = []

    def record(self, log: str, event: str, fields: Json) -> int:
        """Add a line of evidence, and return its seq."""
        seq = self.tally.log_seq[log] + 1
        self.lines[log] += (line := lines.line(seq, self._at, event, fields))
        self._stored_lines[log] += line
        self.tally.log_seq[log] = seq
        return seq

    def trace(self, message: Message, event: str, fields: Json) -> None:
        """Add a line to a message's own trail. The message must then be saved."""
        fields = lines.about(message.id, message.to_name, message.sender_name, message.run_id, fields)
        message.trail = f"{message.trail} {self.record(DELIVERY, event, fields)}"

    def add(self, message: Message, content: Content, facts: Facts) -> None:
        """Put a new message on its lane. It is in the table after `save_added`."""
        tally, for_mailbox = self.tally, message.is_for_mailbox
        tally.last_seq = message.seq = tally.last_seq + 1
        tally.count(message.lane, 1, message.size)
        if message.id > tally.highest_id:
            tally.highest_id = message.id
        if tally.paused and not message.hold and (message.sender_lane or not for_mailbox):
            message.hold, message.reason = Hold.PAUSE, PAUSED
        # All afresh, since a job is run again after a commit that failed.
        message.updated_at = self.now
        first = last = tally.log_seq[DELIVERY] + 1
        if in_mailbox := for_mailbox and not message.hold:
            message.state, message.phase, message.reason = _AT_PROVIDER, Phase.INBOX, IN_MAILBOX
            last += 2
            message.trail = f" {first} {first + 1} {last}"
        else:
            message.state, message.phase, message.trail = _ACCEPTED, Phase.QUEUED, f" {first}"
        text, stub = lines.opening(message, first, self._at, in_mailbox, facts)
        self.lines[DELIVERY] += text
        self._stored_lines[DELIVERY] += stub
        tally.log_seq[DELIVERY] = last
        if message.hold:
            tally.held += 1
            message.state = message.noticed = State.HELD  # the receipt itself tells the sender
            self.trace(message, State.HELD, {"state": State.HELD, "reason": message.reason})
        self._new_rows += _row(message)
        self._new_contents += (message.seq, *content)
        self.added.append(message)

    def save_added(self) -> None:
        self._insert(f"messages ({COLUMNS})", _NEW_ROW, self._new_rows)
        self._insert("contents (seq, head, tail, body)", "?,?,?,?", self._new_contents)
        self._new_rows, self._new_contents = [], []
        if self.tally.last_seq - self.tally.filed > unread.MOST_UNFILED:
            self.file_unread()

    def file_unread(self) -> None:
        if self.tally.filed < self.tally.last_seq:
            unread.file(self.db, self.tally.filed)
            self.tally.filed = self.tally.last_seq

    def unread(self, lane: str, after: int = 0) -> Iterator[Message]:
        """A mailbox's unread mail, oldest first."""
        return unread.messages(self.db, self.tally.filed, lane, after)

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
        for log, text in self._stored_lines.items():
            self._insert("evidence (log, last_seq, lines)", "?,?,?", [log, self.tally.log_seq[log], text])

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
        self.add(notice, Content(*envelope.wrap_notice(body, notice_id), data), (("sender_resolved_by", "notice"),))
        self.save_added()

    def _insert(self, table: str, row: str, values: list[object]) -> None:
        """Many rows to a statement: `executemany` would give up the interpreter's lock at each row."""
        start, width = 0, row.count("?")
        while left := (len(values) - start) // width:
            count = min(64, 1 << left.bit_length() - 1)
            end = start + count * width
            self.db.execute(_insert_statement(table, row, count), values[start:end])
            start = end


@cache
def _insert_statement(table: str, row: str, count: int) -> str:
    return f"INSERT OR FAIL INTO {table} VALUES {','.join([f'({row})'] * count)}"
