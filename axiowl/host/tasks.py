"""The owner of the broker's background work: one task's fault is logged and ends no other."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

T = TypeVar("T")
log = logging.getLogger(__name__)


class Tasks:
    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._next: dict[Hashable, asyncio.Future[Any]] = {}
        self._running: set[Hashable] = set()

    def spawn(self, work: Callable[..., Awaitable[object]], *arguments: object) -> None:
        if not self._group.cancel_scope.cancel_called:
            self._group.start_soon(_guarded, work, arguments)

    async def shared(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        """The result of a run of `work` that starts after this call. All who wait meanwhile share that one run."""
        if key not in self._next:
            self._next[key] = asyncio.get_running_loop().create_future()
            self._next[key].add_done_callback(lambda done: done.cancelled() or done.exception())
        result = self._next[key]
        if key not in self._running:
            self._running.add(key)
            self.spawn(self._serve, key, work)
        return await asyncio.shield(result)  # type: ignore[no-any-return]

    async def _serve(self, key: Hashable, work: Callable[[], Awaitable[object]]) -> None:
        try:
            while result := self._next.pop(key, None):
                try:
                    result.set_result(await work())
                except Exception as error:
                    result.set_exception(error)
                except asyncio.CancelledError:
                    await anyio.lowlevel.checkpoint_if_cancelled()
                    result.set_exception(RuntimeError("it awaited something that was cancelled"))
        finally:
            self._running.discard(key)


async def _guarded(work: Callable[..., Awaitable[object]], arguments: tuple[object, ...]) -> None:
    try:
        await work(*arguments)
    except (Exception, asyncio.CancelledError):
        # Awaiting a future that someone cancelled raises that too, and the task group would take it as an order to end.
        await anyio.lowlevel.checkpoint_if_cancelled()
        log.exception("a background task failed")
