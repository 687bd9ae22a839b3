"""Inboxes and waits. Mail is lent to a party until it says `written`; what it never confirms goes back."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import DEAD, LOCAL, Agent, Json, State
from axiowl.outbox import controls, reading
from axiowl.outbox.commit import IDS_AT_ONCE
from axiowl.outbox.message import Message, Phase, not_found, require, status_of
from axiowl.outbox.reading import PAGE_BYTES, PAGE_MESSAGES, Gathered, Page, Shelf
from axiowl.outbox.transaction import Transaction
from axiowl.pipeline.send import MAX_TARGETS
from axiowl.registry.agents import is_mailbox, label
from axiowl.service.core import Core, Party

T = TypeVar("T")
_ANSWERED = {State.REPLIED, *DEAD}
_READABLE = (Phase.INBOX, Phase.QUEUED)
_WAIT_FOLLOWS_SECONDS = 5.0


async def inbox(
    core: Core, party: Party, mailbox: str, timeout: float | None, limit: int | None, peek: bool, after: int
) -> Json:
    page = await read_mail(core, party, find_mailbox(core, mailbox), timeout, limit or PAGE_MESSAGES, peek, after)
    return page._asdict()


async def read_mail(
    core: Core,
    party: Party,
    agent: Agent,
    timeout: float | None,
    limit: int = PAGE_MESSAGES,
    peek: bool = False,
    after: int = 0,
    budget: int = PAGE_BYTES,
) -> Page:
    awaited, lane = core.dispatcher.awaited, core.registry.key(agent)
    shelf = Shelf(lane, is_mailbox(agent), lambda mail: peek or mail.receipt_for not in awaited, limit, after, budget)
    deadline = _deadline(timeout)
    with core.watches.watch([lane], lambda mail: mail.phase in _READABLE) as arrived:
        is_empty = lane not in core.outbox.tally.lanes and (shelf.is_mailbox or not core.outbox.tally.uncertain)
        while True:
            woken = arrived.is_set()
            arrived.clear()
            if is_empty:
                page, is_empty = Page([], False), False
            elif peek:
                async with party.turn():
                    page = await core.outbox.write(lambda txn: reading.read(txn, shelf, lend=False), sync=False)
            else:
                page = await _borrow_page(core, party, shelf, brief=woken)
            if page.mail or not await _happens(arrived, deadline):
                return page


async def wait(core: Core, party: Party, ids: list[str], timeout: float | None, first: bool) -> list[Json]:
    return (await gather(core, party, ids, timeout, first))[0]


async def gather(
    core: Core, party: Party, ids: list[str], timeout: float | None, first: bool, budget: int = 4 * PAGE_BYTES
) -> tuple[list[Json], list[Json]]:
    """Wait until every question has a reply or has failed, or with `first` until one has a reply.

    Returns each one's status and reply. A session's wait also ends at a question put to that session, since two that
    asked each other would otherwise both wait; such mail is returned too.
    """
    ids = [each.strip().lower() for each in ids]
    asker = party.sender and core.registry.key(party.sender.agent)
    pending, replied, since = set(ids), False, 0

    def matters(message: Message) -> bool:
        nonlocal replied
        if message.id in pending and message.state in _ANSWERED:
            pending.discard(message.id)
            replied |= message.state == State.REPLIED
        return not pending or (first and replied)

    def is_question(mail: Message) -> bool:
        return mail.seq > since and not mail.receipt_for and mail.phase in _READABLE and not mail.hold

    deadline, mail = _deadline(timeout), []
    with (
        _awaiting(core, party, ids) as reply_lanes,
        core.watches.watch([*ids, asker or ""], lambda m: matters(m) or (m.lane == asker and is_question(m))) as news,
    ):
        questions = await own_messages(core, party, ids)
        reply_lanes.update(question.sender_lane for question in questions)
        since = min((question.seq for question in questions), default=0)
        for question in questions:
            matters(question)
        while pending and not (first and replied):
            news.clear()
            if party.sender and asker and timeout:
                shelf = Shelf(asker, is_mailbox(party.sender.agent), is_question, budget=budget)
                if mail := (await _borrow_page(core, party, shelf)).mail:
                    break
            if not await _happens(news, deadline):
                break
        found: Gathered = await _borrow(
            core, party, lambda txn: reading.gather(txn, ids, asker, budget), lambda result: result.lent, bool(asker)
        )
    answers = []
    for question in found.questions:
        reply = found.replies.get(question.id)
        extra = {"reply": reply, "other_mail": found.other_mail.get(question.id, [])}
        answers.append(
            describe(core, question) | extra | ({"reply_follows": True} if question.id in found.left else {})
        )
    return answers, mail


async def statuses(core: Core, party: Party, ids: list[str]) -> list[Json]:
    return [describe(core, message) for message in await own_messages(core, party, ids)]


async def arrival(core: Core, party: Party, ids: list[str], timeout: float | None) -> list[Json]:
    """Wait until each message has moved on from `accepted_by_axiowl`."""
    deadline = _deadline(timeout)
    with core.watches.watch(ids, lambda message: message.state != State.ACCEPTED) as moved:
        while True:
            moved.clear()
            now = await statuses(core, party, ids)
            if all(status["state"] != State.ACCEPTED for status in now) or not await _happens(moved, deadline):
                return now


async def written(core: Core, party: Party, ids: list[str]) -> None:
    """What the disk will not take now is recorded when it does, or that mail would stay lent to no one."""
    party.lent.difference_update(ids)
    for start in range(0, len(ids), IDS_AT_ONCE):
        try:
            await core.outbox.write(lambda txn: reading.mark_seen(txn, ids[start : start + IDS_AT_ONCE]))  # noqa: B023
        except AxiOwlError:
            core.tasks.spawn(core.outbox.insist_on_each, reading.mark_seen, ids[start:])
            raise


async def purge(core: Core, party: Party, mailbox: str) -> Json:
    lane, purged, more = core.registry.key(find_mailbox(core, mailbox)), 0, True
    while more:
        count, more = await core.outbox.write(lambda txn: controls.purge(txn, lane))
        purged += count
    return {"purged": purged}


def expect(core: Core, party: Party, ids: Iterable[str]) -> None:
    """Keep the replies to these questions for the wait that follows."""
    core.dispatcher.awaited.update(fresh := set(ids) - party.asked)
    party.asked |= fresh


def unexpect(core: Core, party: Party, ids: set[str]) -> None:
    """These were never sent."""
    _stop_awaiting(core, ids & party.asked, ())
    party.asked -= ids


def lapse_later(core: Core, party: Party, ids: set[str]) -> None:
    """An ask may be given up between its send and its wait, by a client that stays connected."""
    asyncio.get_running_loop().call_later(_WAIT_FOLLOWS_SECONDS, _let_go, core, party, ids)


def leave(core: Core, party: Party) -> None:
    """The party has gone, or has abandoned a call."""
    _let_go(core, party, party.asked)
    give_back(core, party, set(party.lent))


def give_back(core: Core, party: Party, ids: set[str]) -> None:
    if ids := ids & party.lent:
        party.lent -= ids
        core.tasks.spawn(core.outbox.insist_on_each, reading.give_back, sorted(ids))


def describe(core: Core, message: Message) -> Json:
    """Queued mail is given its lane's present reason, which is not written to every row."""
    status = status_of(message)
    on_its_way = message.node != LOCAL and message.phase == Phase.ATTEMPT
    if (message.phase == Phase.QUEUED or on_its_way) and message.state == State.ACCEPTED:
        status["reason"] = core.dispatcher.waits_for(message)
    return status


async def own_messages(core: Core, party: Party, ids: list[str]) -> list[Message]:
    if len(ids) > MAX_TARGETS:
        raise AxiOwlError("bad_request", f"At most {MAX_TARGETS:,} ids can be given at once.", "Split the list.")
    messages = await core.outbox.read(require, ids)
    if party.sender:
        own = core.registry.key(party.sender.agent)
        for message in messages:
            if own not in (message.lane, message.sender_lane):
                raise not_found(message.id)
    return messages


def find_mailbox(core: Core, name: str) -> Agent:
    address = core.resolver.parse(name)
    mailboxes = [row for row in core.registry.matches(*address) if is_mailbox(row)]
    try:
        agent = mailboxes[0] if len(mailboxes) == 1 else core.resolver.one(address)
    except AxiOwlError as error:
        if error.code == "target_not_found":
            error.hint += " `axiowl create --provider mailbox --name NAME` makes a mailbox."
        raise
    if not is_mailbox(agent):
        hint = "A session's mail is read only by that session."
        raise AxiOwlError("not_a_mailbox", f"{label(agent)} is not a mailbox on this node.", hint)
    return agent


@contextlib.contextmanager
def _awaiting(core: Core, party: Party, ids: list[str]) -> Iterator[set[str]]:
    """Meanwhile, replies to these are neither pushed nor given to an inbox reader. Yields a set for their lanes."""
    unique, lanes = set(ids), set[str]()
    core.dispatcher.awaited.update(unique - party.asked)
    party.asked -= unique
    try:
        yield lanes
    finally:
        _stop_awaiting(core, unique, lanes or list(core.outbox.tally.lanes))  # none, if it ended before it knew them


def _let_go(core: Core, party: Party, ids: set[str]) -> None:
    if ids := ids & party.asked:
        party.asked -= ids
        _stop_awaiting(core, ids, list(core.outbox.tally.lanes))


def _stop_awaiting(core: Core, ids: set[str], lanes: Iterable[str]) -> None:
    awaited = core.dispatcher.awaited
    for message_id in ids:
        awaited[message_id] -= 1
        if awaited[message_id] <= 0:
            del awaited[message_id]
    for lane in lanes:
        core.dispatcher.nudge(lane)
        core.watches.wake(lane)


async def _borrow_page(core: Core, party: Party, shelf: Shelf, brief: bool = False) -> Page:
    def ids(page: Page) -> list[str]:
        return [mail["message_id"] for mail in page.mail]

    # A loan that a power cut undid would leave a mailbox's mail unread, but would push a session's a second time.
    return await _borrow(core, party, lambda txn: reading.read(txn, shelf, lend=True), ids, not shelf.is_mailbox, brief)


async def _borrow(
    core: Core,
    party: Party,
    lend: Callable[[Transaction], T],
    ids: Callable[[T], list[str]],
    sync: bool,
    brief: bool = False,
) -> T:
    """The loan is made even if the caller is cancelled meanwhile, and is then given back."""

    def undo(done: "asyncio.Future[T]") -> None:
        if not done.exception():
            party.lent.update(ids(done.result()))
            give_back(core, party, set(ids(done.result())))

    async with party.turn():
        loan = core.outbox.write(lend, sync=sync, brief=brief)
        try:
            result = await asyncio.shield(loan)
        except asyncio.CancelledError:
            loan.add_done_callback(undo)
            raise
    party.lent.update(ids(result))
    return result


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else anyio.current_time() + timeout


async def _happens(event: asyncio.Event, deadline: float) -> bool:
    if anyio.current_time() >= deadline:
        return False
    with anyio.CancelScope(deadline=deadline):
        await event.wait()
    return event.is_set()
