"""The loop brake. A session's message is one hop deeper than the last one handed to it, whatever either says."""

from axiowl.model import MAILBOX
from axiowl.outbox.message import Hold, Message
from axiowl.outbox.transaction import Transaction


def apply(txn: Transaction, message: Message) -> None:
    """Give a session's new message its depth, and hold it if that is too deep. Relayed mail comes with its depth."""
    settings = txn.settings
    if not message.origin:
        query = "SELECT depth, hops FROM depths WHERE lane = ? AND at > ?"
        last = txn.db.execute(query, (message.sender_lane, txn.now - settings.brake_memory)).fetchone()
        depth, hops = last or (0, "")
        recent = [hop for hop in hops.split() if int(hop) > txn.now - settings.brake_window][-settings.brake_hops :]
        message.depth, message.hops = depth + 1, " ".join([*recent, str(int(txn.now))])
    if message.provider == MAILBOX:
        return
    if len(message.hops.split()) > settings.brake_hops:
        limit = f"more than {settings.brake_hops} hops in {settings.brake_window / 60:g} minutes"
    elif message.depth > settings.brake_total_hops:
        limit = f"more than {settings.brake_total_hops} hops"
    else:
        return
    message.hold = Hold.BRAKE
    message.reason = f"the loop brake stopped it after {limit}; the operator can run `axiowl release {message.id}`"


def handed(txn: Transaction, message: Message) -> None:
    """A notice does not count: it would reset the depth of the very loop that it reports."""
    if message.sender_lane and message.provider != MAILBOX:
        values = (message.lane, message.depth, message.hops, txn.now)
        txn.db.execute("INSERT OR REPLACE INTO depths VALUES (?, ?, ?, ?)", values)


def reset(txn: Transaction, lane: str) -> None:
    txn.db.execute("DELETE FROM depths WHERE lane = ?", (lane,))
