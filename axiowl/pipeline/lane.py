"""One session's lane: commit order, one message at a time, each seen or given up on before the next is handed over."""

import asyncio
import logging
import math
from collections.abc import Container

import anyio

from axiowl.outbox import lanes
from axiowl.outbox.commit import Outbox
from axiowl.outbox.message import Hold, Message, Phase
from axiowl.outbox.transaction import PAUSED
from axiowl.pipeline.handoff import Handoffs
from axiowl.providers.base import Outcome, Verdict

_FIRST_DELAY, _LONGEST_DELAY = 0.05, 5.0
_LOOKS_PER_SECOND = 50
"""Over all waiting lanes. With thousands of them, each looks less often."""
log = logging.getLogger(__name__)


class Lane:
    def __init__(
        self, key: str, outbox: Outbox, handoffs: Handoffs, awaited: Container[str], running: dict[str, "Lane"]
    ) -> None:
        self.has_more = False
        self.is_held = False
        self.blocked_by = ""
        """What mail behind the first is waiting for."""
        self._key, self._outbox, self._handoffs, self._awaited, self._running = key, outbox, handoffs, awaited, running
        self._nudged = asyncio.Event()
        self._reconsider = True
        self._delay = _FIRST_DELAY
        self._stage: tuple[str, bool] = ("", False)
        self._untraceable_since = math.inf

    def nudge(self, *, reconsider: bool = False) -> None:
        """With `reconsider`, mail that the edge holds is offered to it again."""
        self._reconsider |= reconsider
        self._nudged.set()

    async def run(self) -> None:
        """Until the lane is empty."""
        try:
            while True:
                self._nudged.clear()
                self.has_more = False
                try:
                    if head := await self._outbox.read(lanes.head, self._key, self._awaited):
                        delay = await self._step(head)
                    elif self.has_more or self._nudged.is_set():
                        continue
                    else:
                        return
                except Exception:
                    log.exception("lane %s failed, and will try again", self._key)
                    delay = _LONGEST_DELAY
                if delay:
                    with anyio.move_on_after(delay):
                        await self._nudged.wait()
        finally:
            del self._running[self._key]

    async def _step(self, head: Message) -> float:
        """Move the first message on if it can be. Returns how long to wait before the next step."""
        if (stage := (head.id, head.phase == Phase.QUEUED)) != self._stage:
            self._stage, self._delay, self._untraceable_since = stage, _FIRST_DELAY, math.inf
        self.is_held = bool(head.hold)
        self.blocked_by = f"behind held message {head.id}" if head.hold else self.blocked_by
        if head.phase != Phase.QUEUED:
            outcome = await self._confirm(head)
        elif head.hold in (Hold.BRAKE, Hold.PAUSE):
            return math.inf
        elif self._outbox.tally.paused and Hold.PAUSE not in head.released:
            await self._handoffs.hold(head, Hold.PAUSE, PAUSED)
            return self._backoff() if self._handoffs.resuming else 0
        elif head.hold and not self._reconsider and not await self._handoffs.is_open(head):
            return self._backoff()
        else:
            self._reconsider = False
            outcome = await self._handoffs.deliver(head)
        if not outcome or outcome.verdict in (Verdict.SEEN, Verdict.REFUSED):
            self.blocked_by = ""
            return 0
        self.is_held = outcome.verdict in (Verdict.HELD, Verdict.HELD_BY_PROVIDER)
        if self.is_held:
            self.blocked_by = f"behind held message {head.id}"
        else:
            waiting = outcome.verdict == Verdict.NOT_SENT
            self.blocked_by = outcome.reason if waiting else f"behind message {head.id}, which the provider has"
        return self._backoff() if outcome.retry_in is None else outcome.retry_in

    async def _confirm(self, head: Message) -> Outcome | None:
        outcome = await self._handoffs.confirm(head)
        if outcome and outcome.verdict == Verdict.POSSIBLY_SENT and head.phase == Phase.WATCH:
            # A provider may show nothing for a moment, between its queue and its transcript.
            self._untraceable_since = min(self._untraceable_since, now := anyio.current_time())
            if now - self._untraceable_since < self._handoffs.settings.delivery_confirm_within:
                return outcome
        else:
            self._untraceable_since = math.inf
        if outcome:
            await self._handoffs.settle(head, outcome, confirming=True)
        return outcome

    def _backoff(self) -> float:
        delay = self._delay
        self._delay = min(delay * 1.5, max(_LONGEST_DELAY, len(self._running) / _LOOKS_PER_SECOND))
        return delay
