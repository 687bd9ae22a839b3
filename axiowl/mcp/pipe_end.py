"""The broker's end of an `axiowl mcp` pipe (see client/pipe.py), shaped as the text files that the SDK reads and writes."""

from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass

import orjson

from axiowl.model import Json
from axiowl.providers.base import Caller
from axiowl.service import reading
from axiowl.service.core import Core, Party
from axiowl.wire.connection import Connection

_HANDSHAKE = ("initialize", "notifications/initialized")
_OPEN_REQUESTS = 1024


@dataclass(slots=True)
class Request:
    number: int
    milliseconds: int
    """When the host made it."""
    is_handshake: bool
    party: Party | None = None


class PipeEnd:
    def __init__(
        self, core: Core, connection: Connection, caller: Caller, hello: Json, lines: AsyncIterator[bytes]
    ) -> None:
        self.core, self.caller = core, caller
        self.id, self.mailbox = str(hello.get("pipe")), hello.get("as")
        self._connection, self._lines = connection, lines
        self._open: dict[int | str, Request] = {}
        self._lent: dict[int, Party] = {}

    def request(self, request_id: int | str) -> Request:
        return self._open[request_id]

    async def __aiter__(self) -> AsyncIterator[str]:
        async for frame in self._lines:
            first, second, *rest = frame.split(b" ", 2)
            if first == b"written":
                if party := self._lent.pop(int(second), None):
                    self.core.tasks.spawn(_settled, reading.written(self.core, party, list(party.lent)))
            elif self._note(int(first), int(second), rest[0]):
                await self._connection.writable()
                yield rest[0].decode(errors="replace")

    async def write(self, line: str) -> None:
        data = line.encode()
        frame = orjson.loads(data)
        if "method" in frame or not (request := self._open.pop(frame.get("id"), None)):
            self._connection.write(b"say 0 " + data)
            return
        verb = b"keep" if request.is_handshake and "result" in frame else b"end"
        if party := request.party:
            if party.lent and not frame.get("result", {"isError": True}).get("isError"):
                verb, self._lent[request.number] = b"lend", party
            else:
                reading.leave(self.core, party)
        self._connection.write(b"%b %d %b" % (verb, request.number, data))

    async def flush(self) -> None:
        pass

    def close(self) -> None:
        for party in (*self._lent.values(), *(request.party for request in self._open.values())):
            if party:
                reading.leave(self.core, party)

    def _note(self, number: int, milliseconds: int, line: bytes) -> bool:
        """Keep a request until it is answered, and settle at once whatever takes no answer. False to drop the line."""
        try:
            frame = orjson.loads(line)
            method, request_id = frame.get("method"), frame.get("id")
        except (orjson.JSONDecodeError, AttributeError):
            method = request_id = None
        if method and type(request_id) in (int, str):
            if request_id in self._open or len(self._open) >= _OPEN_REQUESTS:
                error = {"code": -32600, "message": "bad_request: this id is in use, or too many calls are open."}
                refusal = orjson.dumps({"jsonrpc": "2.0", "id": request_id, "error": error})
                self._connection.write(b"end %d %b\n" % (number, refusal))
                return False
            self._open[request_id] = Request(number, milliseconds, method in _HANDSHAKE)
            return True
        self._connection.write(b"%b %d \n" % (b"keep" if method in _HANDSHAKE else b"end", number))
        if method == "notifications/cancelled" and isinstance(params := frame.get("params"), dict):
            cancelled = params.get("requestId")
            if isinstance(cancelled, int | str) and (request := self._open.pop(cancelled, None)):
                self._connection.write(b"end %d \n" % request.number)
                if request.party:
                    reading.leave(self.core, request.party)
        return True


async def _settled(commit: Awaitable[None]) -> None:
    await commit
