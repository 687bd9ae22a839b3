"""Lines of evidence: their logs, and their text.

A message's opening lines only repeat its row, so until they are logged the database holds a stub in their place.
"""

import sqlite3
from functools import lru_cache

import orjson

from axiowl.model import Json, State
from axiowl.outbox.message import Message, select

DELIVERY, EVENTS, CREATES = LOGS = ("delivery", "events", "create-lifecycle")
IN_MAILBOX = "in the mailbox, until it is read"
MAILBOX_HANDOFF = {"edge": "mailbox", "method": "inbox"}

Facts = tuple[tuple[str, object], ...]
"""Fields of a line, in a form that can be a key."""

# Holes in a form. JSON has no raw NUL, so that stands for `%` until the text's own have been doubled.
_NUMBER, _TEXT = orjson.Fragment(b"\0d"), orjson.Fragment(b'"\0b"')


def line(seq: object, at: object, event: str, fields: Json) -> bytes:
    return orjson.dumps({"seq": seq, "at": at, "event": event, **fields}, None, orjson.OPT_APPEND_NEWLINE)


def about(message_id: object, to: str, sender: str, run_id: str, fields: Json) -> Json:
    """The fields of a line on a message's trail."""
    fields = {"message_id": message_id, "to": to, "from": sender, **fields}
    if run_id:
        fields["run_id"] = run_id
    return fields


def opening(message: Message, seq: int, at: str, in_mailbox: bool, facts: Facts) -> tuple[bytes, bytes]:
    """A new message's first lines, numbered from `seq`, and their stub. One line, or three in a mailbox."""
    accepted, arrived = _forms(
        message.to_name,
        message.provider,
        message.session_id,
        message.node,
        message.sender_name,
        message.sender_session,
        message.sender_node,
        message.identity,
        message.run_id,
        facts,
    )
    time, message_id = at.encode(), message.id.encode()
    receipt_for = orjson.dumps(message.receipt_for) if message.receipt_for else b"null"
    text = accepted % (seq, time, message_id, receipt_for, message.size, message.digest.encode())
    if in_mailbox:
        text += arrived % (seq + 1, time, message_id, seq + 2, time, message_id)
    return text, orjson.dumps((message.seq, seq, at, in_mailbox, facts), None, orjson.OPT_APPEND_NEWLINE)


def restored(db: sqlite3.Connection, stored: bytes) -> bytes:
    """Stored lines as they are logged."""

    def of_stub(stub: bytes) -> bytes:
        message_seq, seq, at, in_mailbox, facts = orjson.loads(stub)
        message = next(select(db, "seq = ?", message_seq), None)  # only damage removes it this early
        return opening(message, seq, at, in_mailbox, tuple(map(tuple, facts)))[0] if message else b""

    return b"".join(of_stub(each) if each.startswith(b"[") else each for each in stored.splitlines(keepends=True))


@lru_cache(maxsize=1024)
def _forms(
    to: str,
    provider: str,
    session_id: str,
    node: str,
    sender: str,
    sender_session: str,
    sender_node: str,
    identity: str,
    run_id: str,
    facts: Facts,
) -> tuple[bytes, bytes]:
    """Those lines, with holes for what differs between messages on one route. Ids and digests need no escaping."""

    def form(event: str, fields: Json) -> bytes:
        text = line(_NUMBER, _TEXT, event, about(_TEXT, to, sender, run_id, fields))
        return text.replace(b"%", b"%%").replace(b"\0", b"%")

    route = {
        "state": State.ACCEPTED,
        "provider": provider,
        "provider_session_id": session_id,
        "node_id": node,
        "from_session_id": sender_session,
        "from_node": sender_node,
        "identity": identity,
        "receipt_for": orjson.Fragment(b"\0b"),
        "body_policy": "fenced_verbatim",
        "body_bytes": _NUMBER,
        "body_sha256": _TEXT,
        **dict(facts),
    }
    arrival = form(State.AT_PROVIDER, {"state": State.AT_PROVIDER, "reason": IN_MAILBOX})
    return form(State.ACCEPTED, route), form("handoff_started", MAILBOX_HANDOFF) + arrival
