"""Keeping one connection up: again and again, less and less often, and sooner when someone is waiting for it."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable

import anyio

from axiowl.errors import AxiOwlError
from axiowl.host.tasks import Tasks

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 30.0
_STEADY_SECONDS = 1.0
_SPACING = {"login_failed": (15.0, 300.0), "remote_disabled": (0.0, _LONGEST_DELAY)}
"""The least and most time between tries. Servers ban an address that fails to log in too often."""
log = logging.getLogger(__name__)

Connect = Callable[[Callable[[], None]], Awaitable[AxiOwlError]]
"""Calls its argument once it is connected. Returns or raises why it no longer is."""


class Redial:
    def __init__(self, tasks: Tasks, connect: Connect, on_trouble: Callable[[AxiOwlError], None]) -> None:
        self.is_up = False
        self.trouble: AxiOwlError | None = None
        self._connect, self._on_trouble = connect, on_trouble
        self._scope = anyio.CancelScope()
        self._hurried, self._tried = asyncio.Event(), asyncio.Event()
        self._not_before = 0.0
        tasks.spawn(self._run)

    def stop(self) -> None:
        self._scope.cancel()
        self._tried.set()

    def hurry(self) -> None:
        self._hurried.set()

    async def settle(self, timeout: float) -> None:
        """Unless it is up, try now and wait for the outcome."""
        if not self.is_up and anyio.current_time() + timeout > self._not_before:
            self.hurry()
            with anyio.move_on_after(timeout):
                await self._tried.wait()

    async def _run(self) -> None:
        delay = _FIRST_DELAY
        with self._scope:
            while True:
                started = anyio.current_time()
                self.trouble = trouble = await self._try()
                if self.is_up and anyio.current_time() - started > _STEADY_SECONDS:
                    delay = _FIRST_DELAY
                self.is_up = False
                self._hurried.clear()
                self._on_trouble(trouble)
                self._announce()
                least, most = _SPACING.get(trouble.code, (min(delay, 1.0), _LONGEST_DELAY))
                self._not_before = anyio.current_time() + least
                await anyio.sleep(least)
                with anyio.move_on_after(delay * random.uniform(0.5, 1)):
                    await self._hurried.wait()
                delay = min(max(delay, least) * 2, most)

    async def _try(self) -> AxiOwlError:
        try:
            return await self._connect(self._up)
        except AxiOwlError as error:
            return error
        except Exception as error:
            log.exception("a connection failed")
            return AxiOwlError(
                "internal_error", f"The link failed with {type(error).__name__}.", "See logs/broker.log."
            )

    def _up(self) -> None:
        self.is_up, self.trouble = True, None
        self._announce()

    def _announce(self) -> None:
        if not self._scope.cancel_called:
            tried, self._tried = self._tried, asyncio.Event()
            tried.set()
