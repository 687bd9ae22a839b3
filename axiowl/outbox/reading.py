"""Reading mail. It is lent to one reader, seen once that reader has written it out, and else returned."""

import sqlite3
from collections.abc import Callable, Iterable
from typing import NamedTuple

from axiowl.model import LOCAL, Json, State, may_move
from axiowl.outbox import brake
from axiowl.outbox.message import Hold, Message, Phase, content, find_all, mail_of, on_lane, require
from axiowl.outbox.transaction import Transaction

PAGE_MESSAGES = 500
PAGE_BYTES = 2 * 2**20
_READABLE = (Phase.INBOX, Phase.QUEUED)


class Page(NamedTuple):
    mail: list[Json]
    more: bool


class Shelf(NamedTuple):
    """Which of a lane's mail a reader wants."""

    lane: str
    is_mailbox: bool
    wanted: Callable[[Message], bool]
    limit: int = PAGE_MESSAGES
    after: int = 0
    budget: int = PAGE_BYTES


def read(txn: Transaction, shelf: Shelf, lend: bool) -> Page:
    messages, more = _readable(txn, shelf)
    for message in messages if lend else ():
        _lend(txn, message)
    return Page([mail_of(message, content(txn.db, message)) for message in messages], more)


def mark_seen(txn: Transaction, ids: Iterable[str]) -> None:
    """Also takes mail that a broker's restart returned before its reader could say that it was written."""
    for message in find_all(txn.db, ids).values():
        returned = message.redelivered and message.phase in _READABLE
        if (message.phase == Phase.LENT or returned) and may_move(message.state, State.SEEN):
            txn.move(message, State.SEEN, Phase.DONE, "read from the inbox", stir=bool(returned))


def give_back(txn: Transaction, ids: Iterable[str]) -> None:
    for message in find_all(txn.db, ids).values():
        _give_back(txn, message)


def give_back_lanes(txn: Transaction, lanes: Iterable[str]) -> None:
    for message in [lent for lane in lanes for lent in on_lane(txn.db, lane, Phase.LENT)]:
        _give_back(txn, message)


class Gathered(NamedTuple):
    questions: list[Message]
    replies: dict[str, Json]
    """By question."""
    left: set[str]
    """Questions whose replies did not fit the budget."""
    lent: list[str]
    other_mail: dict[str, list[str]]


def gather(txn: Transaction, ids: list[str], asker: str | None, budget: int) -> Gathered:
    """Questions with their replies, lending those that are unread. With `asker`, only that lane's replies."""
    questions = require(txn.db, ids)
    own = [question for question in questions if asker in (None, question.sender_lane)]
    stored = find_all(txn.db, [question.reply_id for question in own if question.reply_id])
    replies: dict[str, Json] = {}
    left, lent = set(), []
    for question in own:
        if question.id in replies or not (reply := stored.get(question.reply_id)):
            continue
        if reply.hold in (Hold.BRAKE, Hold.PAUSE) and asker:
            continue  # a brake holds a session's mail however that session would take it
        if fits := not replies or reply.size <= budget:
            budget -= reply.size
            replies[question.id] = mail_of(reply, content(txn.db, reply))
        else:
            left.add(question.id)
        # A client fetches what did not fit straight away, so that is kept for it too. A model may not.
        if reply.phase in _READABLE and reply.node == LOCAL and (fits or not asker):
            lent.append(reply.id)
            _lend(txn, reply)
    return Gathered(questions, replies, left, lent, _other_mail(txn.db, own))


def _other_mail(db: sqlite3.Connection, questions: list[Message]) -> dict[str, list[str]]:
    """What each silent target has sent its asker since, without naming the question."""
    silent = [question for question in questions if not question.reply_id]
    since: dict[tuple[str, str], list[tuple[int, str]]] = {}
    for asker in {question.sender_lane for question in silent}:
        query = (
            "SELECT seq, id, sender_lane FROM messages WHERE lane = ? AND phase IN ('inbox', 'queued') "
            "AND phase != '' AND seq > ? LIMIT 10000"
        )
        for seq, message_id, sender in db.execute(query, (asker, min(question.seq for question in silent))):
            since.setdefault((asker, sender), []).append((seq, message_id))
    return {q.id: [each for seq, each in since.get((q.sender_lane, q.lane), []) if seq > q.seq][:20] for q in silent}


def _readable(txn: Transaction, shelf: Shelf) -> tuple[list[Message], bool]:
    """A session's mail stops at a brake, as it would if it were pushed."""
    chosen: list[Message] = []
    size = 0
    for message in on_lane(txn.db, shelf.lane, Phase.INBOX if shelf.is_mailbox else Phase.QUEUED, shelf.after):
        paused = txn.tally.paused and Hold.PAUSE not in message.released
        if not shelf.is_mailbox and (paused or message.hold in (Hold.BRAKE, Hold.PAUSE)):
            break
        if 0 < message.expires_at <= txn.now or not shelf.wanted(message):
            continue
        size += message.size
        if chosen and (len(chosen) >= min(shelf.limit, PAGE_MESSAGES) or size > shelf.budget):
            return chosen, True
        chosen.append(message)
    return chosen, False


def _lend(txn: Transaction, message: Message) -> None:
    brake.handed(txn, message)
    txn.save(message, Phase.LENT, stir=not message.is_for_mailbox)


def _give_back(txn: Transaction, message: Message) -> None:
    if message.phase == Phase.LENT:
        message.redelivered = 1
        txn.trace(message, "returned_unread", {"reason": "its reader went away before writing it out"})
        txn.save(message, Phase.INBOX if message.state == State.AT_PROVIDER else Phase.QUEUED)
