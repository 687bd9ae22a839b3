"""A stored message, the queries that fetch one, and the objects that users see of it."""

import dataclasses
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

import orjson

from axiowl import envelope
from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL, MAILBOX, Json, iso


class Phase:
    """Where a message is. Users see its state; this is what the broker must do next. Plain text binds faster."""

    QUEUED: Final = "queued"
    """With us, held or not. It can be cancelled."""
    ATTEMPT: Final = "attempt"
    """The handoff has begun."""
    WATCH: Final = "watch"
    """With the provider, and not yet seen."""
    DOUBT: Final = "doubt"
    """Uncertain: off its lane, and still looked for."""
    INBOX: Final = "inbox"
    """Unread in a mailbox. It can be cancelled."""
    LENT: Final = "lent"
    """With a reader that has not yet written it out."""
    FAR: Final = "far"
    """Committed on another node."""
    DONE: Final = ""


class Hold:
    PAUSE: Final = "pause"
    BRAKE: Final = "brake"
    EDGE: Final = "edge"
    PROVIDER: Final = "provider"
    """Not ours to release. A hold on another node is one too."""


@dataclasses.dataclass(slots=True)
class Message:
    """A row of `messages`. Only a transaction changes one."""

    id: str
    lane: str
    to_name: str
    provider: str
    session_id: str
    node: str
    sender_lane: str
    """Empty for a notice."""
    sender_name: str
    sender_provider: str
    sender_session: str
    sender_node: str
    identity: str
    size: int
    digest: str
    created_at: float
    run_id: str = ""
    receipt_for: str = ""
    key: str = ""
    """The user's key, joined to all that it belongs to."""
    method: str = ""
    """The method that the sender chose, if any."""
    origin: str = ""
    """The node whose link brought it, if any."""
    expires_at: float = 0.0
    reason: str = ""
    seq: int = 0
    state: str = ""
    phase: str = ""
    hold: str = ""
    released: str = ""
    """The kinds of hold that the operator has lifted from it."""
    mark: str = ""
    """What the last attempt left for whoever must confirm it."""
    drops: int = 0
    redelivered: int = 0
    noticed: str = ""
    """The states that its sender has been told of."""
    depth: int = 0
    hops: str = ""
    """When the latest hops of its chain were sent, in whole seconds."""
    reply_id: str = ""
    report_due: int = 0
    """Its origin has not acknowledged its present state."""
    updated_at: float = 0.0
    trail: str = ""
    """The `seq` of each of its lines in the delivery log."""

    @property
    def is_for_mailbox(self) -> bool:
        return self.provider == MAILBOX and self.node == LOCAL

    @property
    def sender(self) -> str:
        return self.sender_name if self.sender_node == LOCAL else f"{self.sender_name}@{self.sender_node}"

    @property
    def target(self) -> str:
        return self.to_name if self.node == LOCAL else f"{self.to_name}@{self.node}"


class Content(NamedTuple):
    """A body and its envelope. A mailbox's mail may be stored with none, and then gets it as it is read."""

    head: str
    tail: str
    body: bytes

    @property
    def text(self) -> str:
        return self.head + self.body.decode() + self.tail


FIELDS = tuple(field.name for field in dataclasses.fields(Message))
COLUMNS = ", ".join(FIELDS)
ON_LANE = "phase != '' AND phase != 'inbox'"
"""What a query must say to use the index `unfinished`. A mailbox's unread mail is found through `unread`."""


def select(db: sqlite3.Connection, where: str, *values: object) -> Iterator[Message]:
    for row in db.execute(f"SELECT {COLUMNS} FROM messages WHERE {where}", values):
        yield Message(*row)


def find(db: sqlite3.Connection, message_id: str) -> Message | None:
    return next(select(db, "id = ?", message_id), None)


def find_all(db: sqlite3.Connection, ids: Iterable[str]) -> dict[str, Message]:
    listed = orjson.dumps(list(ids)).decode()
    return {found.id: found for found in select(db, "id IN (SELECT value FROM json_each(?))", listed)}


def require(db: sqlite3.Connection, ids: list[str]) -> list[Message]:
    """These messages, in this order. Ids are taken as people paste them."""
    ids = [each.strip().lower() for each in ids]
    found = find_all(db, ids)
    for message_id in ids:
        if message_id not in found:
            raise not_found(message_id)
    return [found[message_id] for message_id in ids]


def not_found(message_id: str) -> AxiOwlError:
    hint = "Use the whole id from its receipt. Finished messages are kept for `retention.messages`."
    return AxiOwlError("message_not_found", f"There is no message {message_id[:64]!r}.", hint)


def on_lane(db: sqlite3.Connection, lane: str, phase: str, after: int = 0) -> Iterator[Message]:
    """Oldest first."""
    assert phase != Phase.INBOX
    return select(db, f"lane = ? AND phase = '{phase}' AND {ON_LANE} AND seq > ? ORDER BY seq", lane, after)


def in_run(db: sqlite3.Connection, run_id: str, after: int, limit: int) -> list[Message]:
    return list(select(db, "run_id = ? AND run_id != '' AND seq > ? ORDER BY seq LIMIT ?", run_id, after, limit))


def content(db: sqlite3.Connection, message: Message) -> Content:
    return Content(*db.execute("SELECT head, tail, body FROM contents WHERE seq = ?", (message.seq,)).fetchone())


def status_of(message: Message, duplicate: bool = False) -> Json:
    return {
        "message_id": message.id,
        "state": message.state,
        "reason": message.reason,
        "to": message.to_name,
        "provider": message.provider,
        "provider_session_id": message.session_id,
        "node_id": message.node,
        "from": message.sender_name,
        "from_node": message.sender_node,
        "identity": message.identity,
        "run_id": message.run_id or None,
        "receipt_for": message.receipt_for or None,
        "reply_id": message.reply_id or None,
        "sent_at": iso(message.created_at),
        "duplicate": duplicate,
    }


def envelope_of(message: Message, body: str, own_node: str = LOCAL) -> tuple[str, str]:
    """`own_node` is what other nodes call this one."""
    at = ""
    if message.sender_node != message.node:
        at = f"@{own_node if message.sender_node == LOCAL else message.sender_node}"
    return envelope.wrap(
        envelope.fence_for(body),
        message.id,
        message.sender_name + at,
        message.sender_provider,
        message.identity,
        message.sender_session + at,
        message.run_id,
        bool(message.receipt_for),
    )


def mail_of(message: Message, stored: Content) -> Json:
    body = stored.body.decode()
    head, tail = (stored.head, stored.tail) if stored.head else envelope_of(message, body)
    return {
        "message_id": message.id,
        "from": message.sender_name,
        "from_provider": message.sender_provider,
        "from_session_id": message.sender_session,
        "from_node": message.sender_node,
        "identity": message.identity,
        "body": body,
        "run_id": message.run_id or None,
        "receipt_for": message.receipt_for or None,
        "sent_at": iso(message.created_at),
        "redelivered": bool(message.redelivered),
        "position": message.seq,
        "text": head + body + tail,
    }
