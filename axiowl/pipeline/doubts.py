"""Looking for uncertain mail at its provider: one task for each lane that has any, however much it has."""

import asyncio
import time

import anyio

from axiowl.host.tasks import Tasks
from axiowl.outbox import lanes
from axiowl.outbox.commit import Outbox
from axiowl.pipeline.handoff import Handoffs
from axiowl.providers.base import Verdict

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 120.0
_REST_PER_SECOND_OF_WORK = 4
_DOUBT_SECONDS = 86_400
"""For how long a message is looked for. Each new broker looks once more."""


class Doubts:
    def __init__(self, outbox: Outbox, handoffs: Handoffs, tasks: Tasks) -> None:
        self._outbox, self._handoffs, self._tasks = outbox, handoffs, tasks
        self._news: dict[str, asyncio.Event] = {}

    def look_on(self, lane: str, *, however_old: bool = False) -> None:
        if lane not in self._news:
            self._news[lane] = asyncio.Event()
            self._tasks.spawn(self._run, lane, however_old)
        self._news[lane].set()

    async def _run(self, lane: str, however_old: bool) -> None:
        """Ask less and less often, until something is known of each or its time is up."""
        news, delay, rest = self._news[lane], _FIRST_DELAY, _FIRST_DELAY
        try:
            while True:
                await anyio.sleep(rest)
                with anyio.move_on_after(delay):
                    await news.wait()
                delay = _FIRST_DELAY if news.is_set() else min(delay * 1.5, _LONGEST_DELAY)
                news.clear()
                began = anyio.current_time()
                if not await self._ask(lane, 0 if however_old else time.time() - _DOUBT_SECONDS) and not news.is_set():
                    return
                worked, however_old = anyio.current_time() - began, False
                rest = max(_FIRST_DELAY, min(worked * _REST_PER_SECOND_OF_WORK, _LONGEST_DELAY))
        finally:
            del self._news[lane]

    async def _ask(self, lane: str, since: float) -> bool:
        """Once about each. Returns whether any is still in doubt."""
        after, unknown = 0, False
        while page := await self._outbox.read(lanes.doubts, lane, after, since):
            after = page[-1].seq
            for message in page:
                outcome = await self._handoffs.confirm(message)
                if not outcome or outcome.verdict == Verdict.POSSIBLY_SENT:
                    unknown = True
                else:
                    await self._handoffs.settle(message, outcome, confirming=True)
        return unknown
