"""The broker's end of an `axiowl mcp` pipe (see client/pipe.py), shaped as the SDK's input and output files."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterator
from dataclasses import dataclass

import orjson

from axiowl.errors import AxiOwlError
from axiowl.model import Json
from axiowl.providers.base import Caller
from axiowl.service import reading
from axiowl.service.core import Core, Party
from axiowl.wire.connection import Connection
from axiowl.wire.frames import decode, encode

_HANDSHAKE = ("initialize", "notifications/initialized")
_OPEN_REQUESTS = 1024


@dataclass(slots=True)
class Request:
    number: int
    milliseconds: int
    """When the host made it."""
    is_handshake: bool
    party: Party


class PipeEnd:
    def __init__(
        self, core: Core, connection: Connection, caller: Caller, hello: Json, lines: AsyncIterator[bytes]
    ) -> None:
        self.core, self.caller = core, caller
        self.id, self.mailbox = str(hello.get("pipe")), hello.get("as")
        self._connection, self._lines = connection, lines
        self._open: dict[int | str, Request] = {}
        self._lent: dict[int, Party] = {}

    @contextlib.contextmanager
    def serving(self, request_id: int | str) -> Iterator[Request]:
        """What a call borrowed goes back if its host cancelled it or went away, even at the last moment."""
        if not (request := self._open.get(request_id)):
            raise AxiOwlError("bad_request", "The call was cancelled.")
        try:
            yield request
        finally:
            if self._open.get(request_id) is not request:
                reading.leave(self.core, request.party)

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
            if "result" not in frame:  # which would be the answer to a cancelled call
                self._connection.write(b"say 0 " + data)
            return
        verb = b"keep" if request.is_handshake and "result" in frame else b"end"
        if request.party.lent and "result" in frame and not frame["result"].get("isError"):
            verb, self._lent[request.number] = b"lend", request.party
        else:
            reading.leave(self.core, request.party)
        self._connection.write(b"%b %d %b" % (verb, request.number, data))

    async def flush(self) -> None:
        pass

    def close(self) -> None:
        for party in (*self._lent.values(), *(request.party for request in self._open.values())):
            reading.leave(self.core, party)
        self._open.clear()

    def _note(self, number: int, milliseconds: int, line: bytes) -> bool:
        """Keep a request until it is answered, and settle at once whatever takes no answer. False to drop the line."""
        try:
            frame = decode(line)
        except AxiOwlError as error:
            if error.code == "frame_too_large":
                return self._refuse(number, None, str(error))
            frame = {}  # the SDK answers what it can of a malformed line
        method, request_id = frame.get("method"), frame.get("id")
        if method and isinstance(request_id, int | str):
            if request_id in self._open or len(self._open) >= _OPEN_REQUESTS:
                return self._refuse(number, request_id, "bad_request: this id is in use, or too many calls are open.")
            party = Party(self.caller, turn=self._connection.turn)
            self._open[request_id] = Request(number, milliseconds, method in _HANDSHAKE, party)
            return True
        self._connection.write(b"%b %d \n" % (b"keep" if method in _HANDSHAKE else b"end", number))
        if method == "notifications/cancelled" and isinstance(params := frame.get("params"), dict):
            cancelled = params.get("requestId")
            if isinstance(cancelled, int | str) and (request := self._open.pop(cancelled, None)):
                self._connection.write(b"end %d \n" % request.number)
                reading.leave(self.core, request.party)
        return True

    def _refuse(self, number: int, request_id: int | str | None, message: str) -> bool:
        refusal = {"jsonrpc": "2.0", "id": request_id, "error": {"code": -32600, "message": message}}
        self._connection.write(b"end %d %b" % (number, encode(refusal)))
        return False


async def _settled(commit: Awaitable[None]) -> None:
    await commit
