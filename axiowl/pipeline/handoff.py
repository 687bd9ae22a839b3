"""Calling an edge, and what each of its verdicts does to a message.

An instruction run twice is worse than one reported as doubtful: the attempt is synced before the provider can have
the text, and from then on only proof that it was dropped puts it back in the queue.
"""

import time
from collections.abc import Awaitable, Callable, Mapping

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import Json, State
from axiowl.outbox import lanes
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
_DOUBT_SECONDS = 86_400
"""For how long an uncertain message is looked for."""


class _Withdrawn(Exception):
    """Raised through the edge by `begin`."""


class Handoffs:
    def __init__(
        self,
        outbox: Outbox,
        registry: Registry,
        edges: Edges,
        discovery: Discovery,
        limiters: Mapping[str, anyio.Semaphore],
    ) -> None:
        self._outbox, self._registry, self._edges, self._discovery = outbox, registry, edges, discovery
        self._limiters = limiters
        self.draining = False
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
            async with self._limiters[message.provider]:
                if not (found := await self._parcel(message, message.method, "", begin)):
                    return None
                parcel = found
                try:
                    with anyio.fail_after(self.settings.delivery_prepare_timeout) as scope:
                        outcome = await self._edges.of(parcel.provider).deliver(parcel)
                except Exception as error:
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

        async with self._limiters[f"{message.provider} confirm"]:
            if not (parcel := await self._parcel(message, *lanes.attempt_of(message), never)):
                return None
            try:
                with anyio.fail_after(self.settings.delivery_prepare_timeout):
                    return await self._edges.of(parcel.provider).confirm(parcel)
            except Exception as error:
                return Outcome(Verdict.POSSIBLY_SENT, describe(error))

    async def look_for(self, message: Message) -> None:
        """Ask about an uncertain message, less and less often, until something is known."""
        delay = 0.25
        while time.time() - message.updated_at < _DOUBT_SECONDS:
            await anyio.sleep(delay)
            if not (outcome := await self.confirm(message)):
                return
            if outcome.verdict != Verdict.POSSIBLY_SENT:
                await self.settle(message, outcome, confirming=True)
                return
            delay = min(delay * 1.5, 120)

    async def hold(self, message: Message, kind: str, reason: str) -> None:
        def work(txn: Transaction) -> None:
            if txn.tally.paused and (now := lanes.unchanged(txn.db, message)):
                txn.move(now, State.HELD, Phase.QUEUED, reason, hold=kind, stir=False)

        await self._outbox.insist(work)

    async def settle(self, message: Message, outcome: Outcome, *, confirming: bool) -> None:
        state, phase, hold = _MOVES[outcome.verdict]
        reason = one_line(outcome.reason, 1000)
        if (state, phase, reason) == (message.state, message.phase, message.reason):
            return
        dropped = outcome.verdict == Verdict.NOT_SENT and (confirming or message.phase == Phase.ATTEMPT)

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

    async def _parcel(
        self, message: Message, method: str, mark: str, begin: Callable[[str, str], Awaitable[None]]
    ) -> Parcel | None:
        if not (content := await self._outbox.read(lanes.content_if_unchanged, message)):
            return None
        agent = self._registry.rows.get(message.lane)
        provider, folder = (agent.provider, agent.folder) if agent else (message.provider, "")
        released = Hold.EDGE in message.released
        return Parcel(message.id, provider, message.session_id, folder, content.text, method, released, mark, begin)
