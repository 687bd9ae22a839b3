"""Calling an edge, and what each of its verdicts does to a message.

An instruction run twice is worse than one reported as doubtful: the attempt is synced before the provider can have
the text, and from then on only proof that it was dropped puts it back in the queue.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import Json, State
from axiowl.outbox import lanes, upkeep
from axiowl.outbox.commit import Outbox
from axiowl.outbox.message import Hold, Message, Phase
from axiowl.outbox.transaction import Transaction
from axiowl.providers.base import Outcome, Parcel, Verdict
from axiowl.providers.discovery import Discovery, describe
from axiowl.providers.edges import Edges
from axiowl.registry.agents import Registry
from axiowl.settings import Settings
from axiowl.text import one_line

_MOVES = {
    Verdict.NOT_SENT: (State.ACCEPTED, Phase.QUEUED, ""),
    Verdict.ACCEPTED: (State.AT_PROVIDER, Phase.WATCH, ""),
    Verdict.SEEN: (State.SEEN, Phase.DONE, ""),
    Verdict.HELD: (State.HELD, Phase.QUEUED, Hold.EDGE),
    Verdict.HELD_BY_PROVIDER: (State.HELD, Phase.WATCH, Hold.PROVIDER),
    Verdict.REFUSED: (State.FAILED, Phase.DONE, ""),
    Verdict.POSSIBLY_SENT: (State.UNCERTAIN, Phase.DOUBT, ""),
}
_SLOW_SECONDS = 2.0
"""A call that starts no session gives up its place after this long, so that hung ones cannot take them all."""


class _Withdrawn(Exception):
    """Raised through the edge by `begin`."""


class Handoffs:
    def __init__(self, outbox: Outbox, registry: Registry, edges: Edges, discovery: Discovery) -> None:
        self._outbox, self._registry, self._edges, self._discovery = outbox, registry, edges, discovery
        self._places: dict[Hashable, anyio.Semaphore] = {}
        self.draining = False
        self.resuming = 0
        """How many `resume` calls are under way. Until they end, the pause is still in force but holds no more."""
        self.under_way: set[str] = set()

    @property
    def settings(self) -> Settings:
        return self._edges.config.settings

    async def is_open(self, message: Message) -> bool:
        agent = self._registry.rows.get(message.lane)
        seen = agent and await self._discovery.probe(agent, self.settings.discovery_timeout)
        return bool(seen and seen.is_open)

    async def deliver(self, message: Message) -> Outcome | None:
        """One try, settled. None if the message was withdrawn meanwhile."""
        try:
            return await self._deliver(message)
        finally:
            self.under_way.discard(message.id)

    async def _deliver(self, message: Message) -> Outcome | None:
        attempt: Message | None = None
        withdrawn = False

        async def begin(method: str, mark: str) -> None:
            nonlocal attempt, withdrawn
            if self.draining:
                await anyio.sleep_forever()
            self.under_way.add(message.id)
            with anyio.CancelScope(shield=True):
                attempt = await self._outbox.write(
                    lambda txn: lanes.begin(txn, attempt or message, parcel.provider, method, mark)
                )
            if withdrawn := not attempt:
                raise _Withdrawn
            scope.deadline = anyio.current_time() + self.settings.delivery_handoff_timeout

        agent = self._registry.rows.get(message.lane)
        if not agent or not agent.enabled:
            outcome = Outcome(Verdict.NOT_SENT, "its agent is disabled or missing from the registry")
        else:
            seen = self._discovery.live.get(message.lane)
            async with self._place(message.provider, "open" if seen and seen.is_open else "resume"):
                if not (found := await self._parcel(message, message.method, "", begin)):
                    return None
                parcel = found
                try:
                    with anyio.fail_after(self.settings.delivery_prepare_timeout) as scope:
                        outcome = await self._edges.of(parcel.provider).deliver(parcel)
                except (Exception, asyncio.CancelledError) as error:
                    await (
                        anyio.lowlevel.checkpoint_if_cancelled()
                    )  # else it was the edge's own future that was cancelled
                    if withdrawn:
                        return None
                    final = isinstance(error, AxiOwlError) and error.code == "unsupported"
                    verdict = Verdict.POSSIBLY_SENT if attempt else Verdict.REFUSED if final else Verdict.NOT_SENT
                    outcome = Outcome(verdict, describe(error))
        if withdrawn:
            return None
        await self.settle(attempt or message, outcome, confirming=False)
        return outcome

    async def confirm(self, message: Message) -> Outcome | None:
        """Look for a message at its provider. Changes nothing."""

        async def never(method: str, mark: str) -> None:
            raise AssertionError("confirm must not send")

        async with self._place(message.provider, "confirm"):
            if not (parcel := await self._parcel(message, *lanes.attempt_of(message), never)):
                return None
            try:
                with anyio.fail_after(self.settings.delivery_prepare_timeout):
                    return await self._edges.of(parcel.provider).confirm(parcel)
            except (Exception, asyncio.CancelledError) as error:
                await anyio.lowlevel.checkpoint_if_cancelled()
                return Outcome(Verdict.POSSIBLY_SENT, describe(error))

    async def hold(self, message: Message, kind: str, reason: str) -> None:
        def work(txn: Transaction) -> None:
            if txn.tally.paused and not self.resuming and (now := lanes.unchanged(txn.db, message)):
                txn.move(now, State.HELD, Phase.QUEUED, reason, hold=kind, stir=False)

        await self._outbox.insist(work)

    async def settle(self, message: Message, outcome: Outcome, *, confirming: bool) -> None:
        state, phase, hold = _MOVES[outcome.verdict]
        reason = one_line(outcome.reason, 1000)
        if (state, phase, reason) == (message.state, message.phase, message.reason):
            return
        was_given = not outcome.untouched and (confirming or message.phase == Phase.ATTEMPT)
        dropped = was_given and outcome.verdict == Verdict.NOT_SENT

        def work(txn: Transaction) -> None:
            if not (now := lanes.unchanged(txn.db, message)):
                return
            facts: Json = {"edge": now.provider, "method": lanes.attempt_of(now)[0] or None, "verdict": outcome.verdict}
            stir = now.phase == Phase.DOUBT
            # A handoff that our own crash cut short is not the provider's doing.
            now.drops += dropped and not (confirming and now.phase == Phase.ATTEMPT)
            if now.drops > txn.settings.delivery_max_drops:
                gave_up = f"the provider dropped it {now.drops} times: {reason}"
                txn.move(now, State.FAILED, Phase.DONE, gave_up, stir=stir, **facts)
            else:
                event = "dropped" if dropped else "waiting" if outcome.verdict == Verdict.NOT_SENT else ""
                txn.move(now, state, phase, reason, event=event, hold=hold, stir=stir, **facts)

        await self._outbox.insist(work)

    @contextlib.asynccontextmanager
    async def _place(self, provider: str, purpose: str) -> AsyncIterator[None]:
        """One of `delivery.per_provider` places. Resumes have their own, since a headless turn may take an hour."""
        if (key := (provider, purpose, count := self.settings.delivery_per_provider)) not in self._places:
            self._places[key] = anyio.Semaphore(count, fast_acquire=True)
        await self._places[key].acquire()
        with contextlib.ExitStack() as held:
            held.callback(self._places[key].release)
            if purpose != "resume":
                held.callback(asyncio.get_running_loop().call_later(_SLOW_SECONDS, held.close).cancel)
            yield

    async def _parcel(
        self, message: Message, method: str, mark: str, begin: Callable[[str, str], Awaitable[None]]
    ) -> Parcel | None:
        if not (content := await self._outbox.read(lanes.content_if_unchanged, message)):
            return None
        if message.phase == Phase.QUEUED and not upkeep.is_intact(message, content):
            await self.settle(message, Outcome(Verdict.REFUSED, upkeep.DAMAGED), confirming=False)
            return None
        agent = self._registry.rows.get(message.lane)
        provider, folder = (agent.provider, agent.folder) if agent else (message.provider, "")
        released = Hold.EDGE in message.released
        return Parcel(message.id, provider, message.session_id, folder, content.text, method, released, mark, begin)
