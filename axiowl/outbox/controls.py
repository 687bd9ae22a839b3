"""What an operator can do to stored mail. Those that take many rows do a bounded number, and say if more remain."""

from axiowl.errors import AxiOwlError
from axiowl.model import State
from axiowl.outbox import brake
from axiowl.outbox.lines import EVENTS, IN_MAILBOX, MAILBOX_HANDOFF
from axiowl.outbox.message import Hold, Message, Phase, require, select
from axiowl.outbox.transaction import Transaction
from axiowl.outbox.upkeep import CHUNK, take

_OURS = (Hold.PAUSE, Hold.BRAKE, Hold.EDGE)


def cancel(txn: Transaction, message_id: str) -> Message:
    (message,) = require(txn.db, [message_id])
    if message.phase in (Phase.QUEUED, Phase.INBOX):
        txn.move(message, State.CANCELLED, Phase.DONE, "cancelled by the operator")
    elif message.state != State.CANCELLED:
        raise _wrong_state(message, "Only mail that has not been handed over or read can be cancelled.")
    return message


def retry(txn: Transaction, message_id: str) -> Message:
    (message,) = require(txn.db, [message_id])
    if message.state != State.UNCERTAIN:
        raise _wrong_state(message, "Only an uncertain message can be retried. Send others afresh.")
    if message.expires_at:
        message.expires_at = txn.now + message.expires_at - message.created_at
    message.drops, message.noticed, message.mark = 0, "", ""
    txn.move(message, State.ACCEPTED, Phase.QUEUED, "queued again by the operator", event="retried")
    return message


def release(txn: Transaction, message_id: str) -> Message:
    (message,) = require(txn.db, [message_id])
    if message.hold not in _OURS or message.phase != Phase.QUEUED:
        theirs = message.hold == Hold.PROVIDER
        raise _wrong_state(message, "That hold is not this broker's to lift." if theirs else "It is not held.")
    _release(txn, message)
    return message


def release_all(txn: Transaction, after: int, until: int) -> list[Message]:
    """The next of the messages that we hold, in order."""
    where = "hold != '' AND hold = ? AND phase = 'queued' AND seq > ? AND seq <= ? ORDER BY seq LIMIT ?"
    of_each_kind = [message for kind in _OURS for message in select(txn.db, where, kind, after, until, CHUNK)]
    held = take(sorted(of_each_kind, key=lambda message: message.seq))
    for message in held:
        _release(txn, message)
    return held


def pause(txn: Transaction) -> None:
    """New mail is held as it is accepted, and waiting mail as it reaches the front of its lane."""
    if not txn.tally.paused:
        _set_paused(txn, True)


def resume(txn: Transaction) -> tuple[int, bool]:
    """The pause ends with the last of its mail, so that new mail cannot overtake. Returns (released, more)."""
    held = list(select(txn.db, "hold != '' AND hold = ? AND phase = 'queued' ORDER BY seq LIMIT ?", Hold.PAUSE, CHUNK))
    for message in held:
        lift(txn, message, "resumed")
    if len(held) < CHUNK and txn.tally.paused:
        _set_paused(txn, False)
    return len(held), len(held) == CHUNK


def purge(txn: Transaction, lane: str) -> tuple[int, bool]:
    unread = take(txn.unread(lane))
    for message in unread:
        txn.move(message, State.CANCELLED, Phase.DONE, "purged from the inbox, unread")
    return len(unread), len(unread) == CHUNK


def _set_paused(txn: Transaction, paused: bool) -> None:
    txn.tally.paused = paused
    txn.set_meta("paused", paused)
    txn.record(EVENTS, "paused" if paused else "resumed", {})
    txn.stirred.update(txn.tally.lanes)


def _release(txn: Transaction, message: Message) -> None:
    message.released += f" {message.hold}"
    if message.hold == Hold.BRAKE:
        message.depth, message.hops = 0, ""
        brake.reset(txn, message.lane)
        brake.reset(txn, message.sender_lane)
    lift(txn, message, "released")


def lift(txn: Transaction, message: Message, event: str) -> None:
    txn.move(message, State.ACCEPTED, Phase.QUEUED, f"{event} by the operator", event=event)
    if message.is_for_mailbox:
        txn.trace(message, "handoff_started", MAILBOX_HANDOFF)
        txn.move(message, State.AT_PROVIDER, Phase.INBOX, IN_MAILBOX)


def _wrong_state(message: Message, hint: str) -> AxiOwlError:
    return AxiOwlError("wrong_state", f"Message {message.id} is {message.state}: {message.reason}.", hint)
