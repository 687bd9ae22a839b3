"""The broker's end of the bridge protocol, which every plugin, extension and sidecar speaks. `bridge.js` is the other.

After the hello, `{"axiowl":1,"role":"bridge","provider":P,"pid":N,"info":{...}}`, there are three frames:

    broker to bridge   {"id":1,"method":M,"params":{...}}
    bridge to broker   {"id":1,"result":{...}}  or  {"id":1,"error":"text"}
    bridge to broker   {"event":E,"params":{...}}

A bridge holds no routing logic. Its edge defines its methods and events.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator
from importlib import resources
from typing import NamedTuple

import anyio

from axiowl.model import Json
from axiowl.wire.connection import Connection
from axiowl.wire.frames import decode, encode

_EVENTS_WAITING = 1024


class BridgeLost(Exception):
    """No answer came, so the call may or may not have been carried out."""


class BridgeError(Exception):
    """The bridge's method threw."""


class Event(NamedTuple):
    name: str
    params: Json


class Bridge:
    def __init__(self, connection: Connection, pid: int, info: Json) -> None:
        self.pid, self.info = pid, info
        self._connection = connection
        self._ids = itertools.count(1)
        self._calls: dict[int, asyncio.Future[Json]] = {}
        self._publish, self._events = anyio.create_memory_object_stream[Event](_EVENTS_WAITING)
        connection.on_lines, connection.on_close = self._receive, self._lost

    @property
    def closed(self) -> bool:
        return self._connection.closed

    async def call(self, method: str, params: Json | None = None, *, timeout: float = 10) -> Json:
        if self.closed:
            raise BridgeLost("the bridge has gone")
        number = next(self._ids)
        answer: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._calls[number] = answer
        try:
            self._connection.write(encode({"id": number, "method": method, "params": params or {}}))
            with anyio.move_on_after(timeout):
                return await answer
            raise BridgeLost(f"the bridge did not answer {method} within {timeout:g} s")
        finally:
            del self._calls[number]

    async def __aiter__(self) -> AsyncIterator[Event]:
        """Events, until the bridge goes."""
        with self._events:
            async for event in self._events:
                yield event

    def _receive(self, lines: list[bytes]) -> None:
        for frame in map(decode, lines):
            if "event" in frame:
                try:
                    self._publish.send_nowait(Event(frame["event"], frame.get("params") or {}))
                except (anyio.WouldBlock, anyio.BrokenResourceError):
                    self._connection.close()  # it reconnects, and its hello says the state afresh
            elif (answer := self._calls.get(frame.get("id", 0))) and not answer.done():
                if "error" in frame:
                    answer.set_exception(BridgeError(str(frame["error"])[:300]))
                else:
                    answer.set_result(frame.get("result") or {})

    def _lost(self) -> None:
        self._publish.close()
        for answer in self._calls.values():
            if not answer.done():
                answer.set_exception(BridgeLost("the bridge went away before it answered"))


def script(package: str, name: str, config: Json) -> str:
    """One self-contained file: `const AXIOWL = config`, then bridge.js, then the script `name` from `package`."""
    shared = resources.files("axiowl.providers").joinpath("bridge.js").read_text("utf-8")
    own = resources.files(package).joinpath(name).read_text("utf-8")
    head = "// Written by `axiowl setup`; `axiowl setup --remove` deletes it."
    return f"{head}\nconst AXIOWL = {encode(config).decode().strip()};\n\n{shared}\n{own}"
