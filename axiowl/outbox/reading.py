"""Reading mail. It is lent to one reader, seen once that reader has written it out, and else returned."""

import itertools
import sqlite3
from collections.abc import Callable, Iterable
from typing import NamedTuple

from axiowl.model import LOCAL, Json, State, may_move
from axiowl.outbox import brake, controls, unread, upkeep
from axiowl.outbox.message import ON_LANE, Hold, Message, Phase, content, find_all, mail_of, on_lane, require
from axiowl.outbox.transaction import Transaction

PAGE_MESSAGES = 500
PAGE_BYTES = 2 * 2**20
_OTHER_MAIL_SEARCHED = 10_000
_READABLE = (Phase.INBOX, Phase.QUEUED)
_RETURNS_TO: dict[str, str] = {State.AT_PROVIDER: Phase.INBOX, State.UNCERTAIN: Phase.DOUBT}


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
    if lend and shelf.is_mailbox:  # a peek writes nothing, so that it works on a full disk
        txn.file_unread()
    while True:
        messages, more = _readable(txn, shelf)
        mail = [each for message in messages if (each := _mail(txn, message, lend))]
        if mail or not more:
            return Page(mail, more)


def mark_seen(txn: Transaction, ids: Iterable[str]) -> None:
    """Also takes mail that a broker's restart returned before its reader could say that it was written."""
    for message in find_all(txn.db, ids).values():
        returned = message.redelivered and _can_be_lent(message)
        if (message.phase == Phase.LENT or returned) and may_move(message.state, State.SEEN):
            txn.move(message, State.SEEN, Phase.DONE, "read from the inbox", stir=bool(returned))


def give_back(txn: Transaction, ids: Iterable[str]) -> None:
    for message in find_all(txn.db, ids).values():
        _give_back(txn, message)


def lent_on(db: sqlite3.Connection, lanes: Iterable[str]) -> list[str]:
    query = f"SELECT id FROM messages WHERE lane = ? AND phase = 'lent' AND {ON_LANE} ORDER BY seq"
    return [message_id for lane in lanes for (message_id,) in db.execute(query, (lane,))]


def take_up_loans(txn: Transaction, ids: Iterable[str]) -> None:
    """What the last broker had lent. A session may well have read its mail, so that is not pushed to it as well.

    It has no mark, since no provider can be asked about it. The session's next read gives it, as redelivered.
    """
    for message in find_all(txn.db, ids).values():
        if message.is_for_mailbox:
            _give_back(txn, message)
        elif message.phase == Phase.LENT:
            message.redelivered, message.mark = 1, ""
            txn.move(message, State.UNCERTAIN, Phase.DOUBT, "the broker stopped while the session was reading it")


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
            if not (mail := _mail(txn, reply, lend=False)):
                continue
            replies[question.id] = mail
        else:
            left.add(question.id)
        # A client fetches what did not fit straight away, so that is kept for it too. A model may not.
        if _can_be_lent(reply) and reply.node == LOCAL and (fits or not asker):
            lent.append(reply.id)
            _lend(txn, reply)
    return Gathered(questions, replies, left, lent, _other_mail(txn, own))


def _other_mail(txn: Transaction, questions: list[Message]) -> dict[str, list[str]]:
    """What each silent target has sent its asker since, without naming the question."""
    silent = [question for question in questions if not question.reply_id]
    since: dict[tuple[str, str], list[tuple[int, str]]] = {}
    for asker in {question.sender_lane for question in silent}:
        after, columns = min(question.seq for question in silent), "seq, id, sender_lane"
        query = f"SELECT {columns} FROM messages WHERE lane = ? AND phase = 'queued' AND {ON_LANE} AND seq > ?"
        waiting = itertools.chain(
            unread.rows(txn.db, txn.tally.filed, asker, after, columns), txn.db.execute(query, (asker, after))
        )
        for seq, message_id, sender in itertools.islice(waiting, _OTHER_MAIL_SEARCHED):
            since.setdefault((asker, sender), []).append((seq, message_id))
    return {q.id: [each for seq, each in since.get((q.sender_lane, q.lane), []) if seq > q.seq][:20] for q in silent}


def _readable(txn: Transaction, shelf: Shelf) -> tuple[list[Message], bool]:
    """A session's mail stops at a brake, as it would if it were pushed."""
    chosen: list[Message] = []
    size = 0
    if shelf.is_mailbox:
        waiting = txn.unread(shelf.lane, shelf.after)
    else:
        waiting = on_lane(txn.db, shelf.lane, Phase.QUEUED, shelf.after)
    if txn.tally.uncertain and not shelf.is_mailbox:
        waiting = itertools.chain(filter(_can_be_lent, on_lane(txn.db, shelf.lane, Phase.DOUBT, shelf.after)), waiting)
    for message in waiting:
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


def _can_be_lent(message: Message) -> bool:
    return message.phase in _READABLE or (message.phase == Phase.DOUBT and not message.mark)


def _mail(txn: Transaction, message: Message, lend: bool) -> Json | None:
    """None for a damaged message. It fails, so that it blocks no other."""
    if not upkeep.is_intact(message, stored := content(txn.db, message)):
        if _can_be_lent(message):
            txn.move(message, State.FAILED, Phase.DONE, upkeep.DAMAGED)
        return None
    if lend:
        _lend(txn, message)
    return mail_of(message, stored)


def _lend(txn: Transaction, message: Message) -> None:
    brake.handed(txn, message)
    txn.save(message, Phase.LENT, stir=not message.is_for_mailbox)


def _give_back(txn: Transaction, message: Message) -> None:
    if message.phase == Phase.LENT:
        message.redelivered = 1
        txn.trace(message, "returned_unread", {"reason": "its reader went away before writing it out"})
        txn.save(message, _RETURNS_TO.get(message.state, Phase.QUEUED))
        if message.hold == Hold.PAUSE and not txn.tally.paused:  # the pause ended while it was lent
            controls.lift(txn, message, "resumed")
