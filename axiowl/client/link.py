"""Calls to the broker, from a loop or from threads. A call that is open when the broker goes is repeated on the next.

A request is `{"id":N,"op":OP,...arguments}`, and its answer `{"id":N,"result":...}` or `{"id":N,"error":...}`.
"""

import asyncio
import contextlib
import itertools
import socket
import threading
import time
from typing import Any, Protocol

from axiowl.client.dial import Channel, Patience, reach
from axiowl.errors import AxiOwlError
from axiowl.host.paths import StateRoot
from axiowl.model import Json
from axiowl.settings import body_over_any_limit
from axiowl.wire import MAX_FRAME_BYTES
from axiowl.wire.connection import Connection
from axiowl.wire.frames import decode, encode, error_from, too_large

_FAREWELL_SECONDS = 5.0


class Link(Protocol):
    async def call(self, request: Json) -> Any: ...

    async def post(self, request: Json) -> None:
        """As `call`, with no result, and no point at which the caller can be cancelled."""


class _Request:
    """A `timeout` argument counts from the first try, so a repeat does not start the wait afresh."""

    __slots__ = ("_began", "_fields", "_line")

    def __init__(self, fields: Json) -> None:
        self._fields, self._line, self._began = fields, encode(fields), time.monotonic()
        if len(self._line) > MAX_FRAME_BYTES:
            if "body" not in fields:
                raise too_large()
            raise body_over_any_limit()

    def line(self) -> bytes:
        if not isinstance(timeout := self._fields.get("timeout"), float):
            return self._line
        return encode(self._fields | {"timeout": max(0.0, timeout - (time.monotonic() - self._began))})


class AsyncLink:
    """Any number of calls at once, on one connection."""

    def __init__(self, root: StateRoot) -> None:
        self._root = root
        self._numbers = itertools.count(1)
        self._open: dict[int, tuple[_Request, asyncio.Future[Any]]] = {}
        self._posted: set[asyncio.Future[Any]] = set()
        self._connection: Connection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._patience = Patience(root)

    async def call(self, request: Json) -> Any:
        answer = self._start(request)
        try:
            return await answer
        except asyncio.CancelledError:
            self._open.pop(request["id"], None)
            if self._connection:  # so that a wait ends, and mail that it took goes back
                self._connection.write(encode({"id": 0, "op": "abandon", "call": request["id"]}))
            raise

    async def post(self, request: Json) -> None:
        answer = self._start(request)
        self._posted.add(answer)
        answer.add_done_callback(self._posted.discard)
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def close(self) -> None:
        try:
            if self._posted:
                await asyncio.wait(self._posted, timeout=_FAREWELL_SECONDS)
        finally:
            self._fail(AxiOwlError("broker_unreachable", "The client was closed.", "Finish calls before closing it."))
            if self._connecting:
                self._connecting.cancel()
            if self._connection:
                self._connection.on_close = lambda: None
                self._connection.close()
                self._connection = None

    def _start(self, fields: Json) -> "asyncio.Future[Any]":
        number = fields["id"] = next(self._numbers)
        request, answer = _Request(fields), asyncio.get_running_loop().create_future()
        self._open[number] = request, answer
        if not self._connection:
            self._reconnect(after_loss=False)
        elif len(self._open) == 1:
            self._connection.write(request.line())
        else:
            self._connection.write_soon(request.line())
        return answer

    def _reconnect(self, after_loss: bool) -> None:
        if self._open and not self._connecting:
            self._connecting = asyncio.get_running_loop().create_task(self._connect(after_loss))

    async def _connect(self, after_loss: bool) -> None:
        def open_socket() -> socket.socket:
            if after_loss:
                self._patience.lost()
            return socket.socket(fileno=reach(self._root, {"role": "api"}).detach())

        connection = Connection()
        connection.must_read, connection.splitter.limit, connection.on_lines = True, 2**31, self._receive
        try:
            opened = await asyncio.to_thread(open_socket)
            await asyncio.get_running_loop().create_connection(lambda: connection, sock=opened)
        except AxiOwlError as error:
            self._fail(error)
            return
        finally:
            self._connecting = None
        self._connection, connection.on_close = connection, self._lost
        if connection.closed:
            self._lost()
        else:
            connection.write(b"".join(request.line() for request, _ in self._open.values()))

    def _lost(self) -> None:
        self._connection = None
        self._reconnect(after_loss=True)

    def _receive(self, lines: list[bytes]) -> None:
        self._patience.answered()
        for frame in map(decode, lines):
            if "id" not in frame:
                self._fail(error_from(frame["error"]))
            elif (call := self._open.pop(frame["id"], None)) and not call[1].done():
                if "error" in frame:
                    call[1].set_exception(error_from(frame["error"]))
                else:
                    call[1].set_result(frame["result"])

    def _fail(self, error: AxiOwlError) -> None:
        calls, self._open = self._open, {}
        for _, answer in calls.values():
            with contextlib.suppress(asyncio.InvalidStateError):
                answer.set_exception(error)


class BlockingLink:
    """Its coroutines block and never suspend, so they run with no loop. Each thread has a connection of its own."""

    def __init__(self, root: StateRoot) -> None:
        self._root = root
        self._channels: dict[int, Channel] = {}
        self._numbers = itertools.count(1)

    async def call(self, request: Json) -> Any:
        if not (channel := self._channels.get(thread := threading.get_ident())):
            channel = self._channels[thread] = Channel(self._root, "api")
        request["id"] = next(self._numbers)
        frame = decode(channel.exchange(_Request(request).line))
        if "error" in frame:
            raise error_from(frame["error"])
        return frame["result"]

    async def post(self, request: Json) -> None:
        with contextlib.suppress(AxiOwlError):
            await self.call(request)

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()
