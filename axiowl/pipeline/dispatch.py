"""Stage 4: commit the sends, then run one lane for each session that has mail. A slow lane blocks only itself."""

import contextlib
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import anyio

from axiowl.errors import AxiOwlError
from axiowl.host.tasks import Tasks
from axiowl.model import LOCAL, MAILBOX, Reach
from axiowl.outbox import brake, intake, placement, reading
from axiowl.outbox.commit import Outbox
from axiowl.outbox.message import Message, Phase
from axiowl.outbox.transaction import Transaction
from axiowl.pipeline.doubts import Doubts
from axiowl.pipeline.handoff import Handoffs
from axiowl.pipeline.lane import Lane
from axiowl.pipeline.send import Send
from axiowl.providers.discovery import Discovery
from axiowl.providers.edges import Edges
from axiowl.registry.agents import Registry
from axiowl.relay.remote import Remote

_WAITS_FOR = {
    Reach.WAKES_NOW: "queued for the open session",
    Reach.NEXT_TURN: "the session cannot be woken; it will see the message when it is next used",
    Reach.ON_RESUME: "the session is closed; the message waits for it to be resumed",
    Reach.PULL_ONLY: "the session cannot be woken; it will see the message when it reads its inbox",
    Reach.UNREACHABLE: "the session is not known to be reachable; the message waits until it is",
}


class Dispatcher:
    def __init__(
        self, outbox: Outbox, registry: Registry, edges: Edges, discovery: Discovery, remote: Remote, tasks: Tasks
    ) -> None:
        self.awaited: Counter[str] = Counter()
        """Questions whose replies an open wait will take."""
        self.spawn: Callable[[Callable[[], Coroutine[Any, Any, None]]], None] = tasks.spawn
        self._outbox, self._registry, self._discovery, self._remote = outbox, registry, discovery, remote
        self._tasks = tasks
        self._lanes: dict[str, Lane] = {}
        self._handoffs = Handoffs(outbox, registry, edges, discovery)
        self._doubts = Doubts(outbox, self._handoffs, tasks)
        self._mailboxes = registry.lane(MAILBOX, "")
        outbox.listeners.append(self._on_commit)

    async def commit(self, sends: list[Send]) -> None:
        intakes, count, size = [send.intake for send in sends if send.intake], 0, 0
        for each in intakes:
            for offer in each.offers:
                count += 1
                if type(offer.draft) is tuple:
                    size += (message := offer.draft[0]).size
                    if not message.is_for_mailbox:
                        message.reason = self.waits_for(message)
        try:
            brief = placement.is_brief(count, size)
            results = await self._outbox.write(lambda txn: intake.accept(txn, intakes), brief=brief)
        except AxiOwlError as error:
            results = [error] * len(sends)
        for send, result in zip(sends, results, strict=True):
            send.result = result

    def waits_for(self, message: Message) -> str:
        """What queued mail on this message's lane is waiting for now."""
        if message.node != LOCAL:
            return self._remote.waits_for(message.node, message.lane)
        if (lane := self._lanes.get(message.lane)) and lane.blocked_by:
            return lane.blocked_by
        seen = self._discovery.live.get(message.lane)
        return (seen and seen.waits_for) or _WAITS_FOR[seen.reach if seen else Reach.UNREACHABLE]

    async def recover(self) -> None:
        """Take up what the last broker left: its loans end, and lanes and doubts start again."""
        left = self._outbox.tally.phases_at_start
        if lent := [lane for lane, phase in left if phase == Phase.LENT]:
            ids = await self._outbox.read(reading.lent_on, lent)
            self._tasks.spawn(self._outbox.insist_on_each, reading.take_up_loans, ids)
        for key, phase in left:
            if phase != Phase.DOUBT:
                self._start(key)
            elif self._is_ours(key):
                self._doubts.look_on(key, however_old=True)

    async def drain(self) -> None:
        """Begin no more handoffs, and wait for those under way, which would otherwise be left uncertain."""
        self._handoffs.draining = True
        while self._handoffs.under_way:
            await anyio.sleep(0.02)

    def nudge(self, key: str) -> None:
        if lane := self._start(key):
            lane.nudge()

    def nudge_all(self) -> None:
        for lane in self._lanes.values():
            lane.nudge(reconsider=True)

    def nudge_session(self, provider: str, session_id: str | None) -> None:
        key = self._registry.lane(provider, session_id or "")
        for each in [key] if session_id else [each for each in self._lanes if each.startswith(key)]:
            self.nudge(each)

    def has_mail(self, provider: str, session_id: str) -> bool:
        lane = self._lanes.get(self._registry.lane(provider, session_id))
        return bool(lane and not lane.is_held)

    async def user_turn(self, provider: str, session_id: str) -> None:
        key = self._registry.lane(provider, session_id)
        await self._outbox.insist(lambda txn: brake.reset(txn, key), sync=False)

    @contextlib.contextmanager
    def resuming(self) -> Iterator[None]:
        self._handoffs.resuming += 1
        try:
            yield
        finally:
            self._handoffs.resuming -= 1

    def _on_commit(self, txn: Transaction) -> None:
        for message in txn.added:
            if message.phase == Phase.QUEUED and (lane := self._start(message.lane)):
                lane.has_more = True
        for key in txn.stirred:
            self.nudge(key)
        for message in txn.moved:
            if message.phase == Phase.DOUBT and message.node == LOCAL:
                self._doubts.look_on(message.lane)

    def _is_ours(self, key: str) -> bool:
        """Mailboxes need no lane, and other nodes' lanes are the relay's."""
        return key.startswith(LOCAL + "/") and not key.startswith(self._mailboxes)

    def _start(self, key: str) -> Lane | None:
        if key not in self._lanes and self._is_ours(key) and key in self._outbox.tally.lanes:
            self._lanes[key] = Lane(key, self._outbox, self._handoffs, self.awaited, self._lanes)
            self._tasks.spawn(self._lanes[key].run)
        return self._lanes.get(key)
