"""The task graph. Five stages talk over bounded channels, and each passes on all that has queued as one list.

    resolve -> [repair_discovery] -> build_body -> dispatch -> receipt

Repair passes sends forward: a channel back to resolve would deadlock. A refusal travels to the end like any send.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import anyio

from axiowl.errors import AxiOwlError
from axiowl.host.tasks import Tasks
from axiowl.model import Json
from axiowl.pipeline import receipt
from axiowl.pipeline.build_body import Builder
from axiowl.pipeline.dispatch import Dispatcher
from axiowl.pipeline.repair_discovery import Repairer
from axiowl.pipeline.resolve import Resolver
from axiowl.pipeline.send import Result, Send, Sender, read_send
from axiowl.providers.base import Caller

_INTAKE_LISTS = 16_384
_STAGE_LISTS = 256
_BATCH_SENDS = 512
log = logging.getLogger(__name__)


class Channel:
    """A memory channel with one reader, which waits on a bare event: anyio's `receive` costs more than most stages."""

    def __init__(self, size: int) -> None:
        self._into, self._out = anyio.create_memory_object_stream[list[Send]](size)
        self._filled = asyncio.Event()

    def offer(self, sends: list[Send]) -> None:
        self._into.send_nowait(sends)
        self._filled.set()

    async def put(self, sends: list[Send]) -> None:
        try:
            self.offer(sends)
        except anyio.WouldBlock:
            await self._into.send(sends)
            self._filled.set()

    async def feed(self, work: Callable[[list[Send]], Awaitable[None]]) -> None:
        with self._into, self._out:
            while await self._filled.wait():
                sends: list[Send] = []
                try:
                    while len(sends) < _BATCH_SENDS:
                        sends += self._out.receive_nowait()
                    await anyio.lowlevel.checkpoint()  # more is waiting, and so may other tasks be
                except anyio.WouldBlock:
                    self._filled.clear()
                if sends:
                    await _guarded(work, sends)
                del sends  # bodies are not kept while the stage is idle


class Pipeline:
    def __init__(
        self,
        refresh: Callable[[], Awaitable[None]],
        resolver: Resolver,
        repairer: Repairer,
        builder: Builder,
        dispatcher: Dispatcher,
        watches: receipt.Watches,
        tasks: Tasks,
    ) -> None:
        """`refresh` takes in any edit of the registry or the settings."""
        self._refresh, self._watches, self._tasks = refresh, watches, tasks
        self._resolver, self._repairer, self._builder, self._dispatcher = resolver, repairer, builder, dispatcher
        self._to_resolve = Channel(_INTAKE_LISTS)
        self._to_repair, self._to_build, self._to_dispatch, self._to_receipt = (Channel(_STAGE_LISTS) for _ in range(4))
        self._detoured: dict[int, int] = {}
        """By caller: how many of its sends are in repair. Its later ones follow them, to keep their order."""
        self._repairing: dict[int, list[Send]] = {}

    def submit(self, sends: list[Send]) -> None:
        try:
            self._to_resolve.offer(sends)
        except anyio.WouldBlock:
            _fail(sends, AxiOwlError("queue_full", "The broker has too many sends in hand.", "Try again shortly."))

    async def send(self, fields: Json, caller: Caller, sender: Sender | None = None) -> list[Json]:
        """One send, for callers that can spare a task for it. It goes on even if they are cancelled."""
        finished: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        send = read_send(fields, caller, lambda result: None if finished.done() else finished.set_result(result))
        send.sender = sender
        self.submit([send])
        if isinstance(result := await finished, AxiOwlError):
            raise result
        return result

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._to_resolve.feed, self._resolve)
            group.start_soon(self._to_repair.feed, self._repair_discovery)
            group.start_soon(self._to_build.feed, self._build_body)
            group.start_soon(self._to_dispatch.feed, self._dispatch)
            group.start_soon(self._to_receipt.feed, self._receipt)

    async def _resolve(self, sends: list[Send]) -> None:
        await self._refresh()
        self._resolver.begin_batch()
        settled, unsettled, detoured = [], [], self._detoured
        for send in sends:
            if id(send.caller) not in detoured and self._resolver.settle(send):
                settled.append(send)
            else:
                detoured[id(send.caller)] = detoured.get(id(send.caller), 0) + 1
                unsettled.append(send)
        if settled:
            await self._to_build.put(settled)
        if unsettled:
            await self._to_repair.put(unsettled)

    async def _repair_discovery(self, sends: list[Send]) -> None:
        """A task for each caller, so that one who waits for a scan delays no other."""
        for send in sends:
            if (caller := id(send.caller)) not in self._repairing:
                self._repairing[caller] = []
                self._tasks.spawn(self._repair_for, caller)
            self._repairing[caller].append(send)

    async def _repair_for(self, caller: int) -> None:
        while sends := self._repairing[caller]:
            self._repairing[caller] = []
            if await _guarded(self._repairer.repair, sends):
                await self._to_build.put(sends)
            self._detoured[caller] -= len(sends)
        del self._repairing[caller]
        if not self._detoured[caller]:
            del self._detoured[caller]

    async def _build_body(self, sends: list[Send]) -> None:
        for send in sends:
            send.intake = self._builder.build(send)
        await self._to_dispatch.put(sends)

    async def _dispatch(self, sends: list[Send]) -> None:
        self._watches.foretell(sends)
        await self._dispatcher.commit(sends)
        await self._to_receipt.put(sends)

    async def _receipt(self, sends: list[Send]) -> None:
        receipt.answer(sends)


async def _guarded(work: Callable[[list[Send]], Awaitable[None]], sends: list[Send]) -> bool:
    try:
        await work(sends)
    except Exception as error:
        _fail([send for send in sends if send.result is None], own_fault(error))
        return False
    return True


def own_fault(error: Exception) -> AxiOwlError:
    """Any error as one that a caller can be given."""
    if isinstance(error, AxiOwlError):
        return error
    log.error("an operation failed", exc_info=error)
    return AxiOwlError("internal_error", f"AxiOwl failed with {type(error).__name__}.", "See logs/broker.log.")


def _fail(sends: list[Send], error: AxiOwlError) -> None:
    for send in sends:
        send.result = error
    receipt.answer(sends)
