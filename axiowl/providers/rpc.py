"""Calling a vendor's JSON-RPC server over anything that carries whole messages.

It only calls. A request from the server, such as one for approval, is shown to the listener and never answered.
"""

import contextlib
import itertools
import json
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from axiowl.model import Json

MAX_MESSAGE_BYTES = 64 * 2**20
"""A page of a transcript may hold many bodies of the largest size."""
CALL_TIMEOUT = 30.0

Listener = Callable[[str, Json], None]
"""Takes the method and the parameters of each notification or request from the server."""

_BROKEN = (
    OSError,
    ConnectionClosed,
    anyio.EndOfStream,
    anyio.IncompleteRead,
    anyio.DelimiterNotFound,
    anyio.BrokenResourceError,
    anyio.ClosedResourceError,
)


class RpcError(Exception):
    """The server answered with an error. Its `message` is the vendor's, and may quote the request."""

    def __init__(self, method: str, code: object, message: str) -> None:
        super().__init__(f"{method} failed with code {code}")
        self.code, self.message = code, message


class NoAnswer(ConnectionError):
    """The connection ended or the time ran out. The server may or may not have acted on the call."""


class Transport(Protocol):
    """Once the connection has ended, both methods raise OSError, or what anyio or websockets raises then."""

    async def send(self, message: bytes) -> None: ...

    async def receive(self) -> bytes: ...


class Pipes:
    """A child's standard input and output. A subclass says where a message ends."""

    def __init__(self, process: Process) -> None:
        assert process.stdin and process.stdout
        self.stdin, self.stdout = process.stdin, BufferedByteReceiveStream(process.stdout)


class Lines(Pipes):
    """One message a line."""

    async def send(self, message: bytes) -> None:
        await self.stdin.send(message + b"\n")

    async def receive(self) -> bytes:
        return await self.stdout.receive_until(b"\n", MAX_MESSAGE_BYTES)


class TextFrames:
    """One message a WebSocket text frame. Connect with `max_size=MAX_MESSAGE_BYTES`."""

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket

    async def send(self, message: bytes) -> None:
        await self._socket.send(message, text=True)

    async def receive(self) -> bytes:
        return await self._socket.recv(decode=False)


class Rpc:
    """Many tasks may call at once. Some task must run `listen`, as `calling` does."""

    def __init__(self, transport: Transport, listener: Listener | None = None) -> None:
        self._transport, self._listener = transport, listener
        self._ids = itertools.count(1)
        self._waiting: dict[int, tuple[anyio.Event, Json]] = {}
        self._sending = anyio.Lock(fast_acquire=True)
        self.ended = anyio.Event()
        """Set once no more answers can come."""

    async def call(self, method: str, params: Json | None = None, *, timeout: float = CALL_TIMEOUT) -> Any:
        """The call's result. Raises RpcError or NoAnswer."""
        number = next(self._ids)
        answered, answer = self._waiting[number] = anyio.Event(), {}
        try:
            with anyio.move_on_after(timeout):
                await self._send({"id": number, "method": method, "params": params or {}})
                await answered.wait()
        finally:
            del self._waiting[number]
        if not answer:
            raise NoAnswer(f"{method} got no answer")
        if isinstance(error := answer.get("error"), dict):
            raise RpcError(method, error.get("code"), str(error.get("message", "")))
        return answer.get("result")

    async def notify(self, method: str, params: Json | None = None) -> None:
        await self._send({"method": method} if params is None else {"method": method, "params": params})

    async def listen(self) -> None:
        """Hand out what the server sends, until the connection ends."""
        try:
            with contextlib.suppress(*_BROKEN):
                while True:
                    self._take(await self._transport.receive())
        finally:
            self.ended.set()
            for answered, _ in self._waiting.values():
                answered.set()

    async def _send(self, message: Json) -> None:
        if not self.ended.is_set():
            with contextlib.suppress(*_BROKEN):
                async with self._sending:
                    return await self._transport.send(json.dumps({"jsonrpc": "2.0", **message}).encode())
        raise NoAnswer(f"the connection ended before {message['method']}")

    def _take(self, data: bytes) -> None:
        try:
            message = json.loads(data)  # unlike orjson, it takes the lone surrogates that transcripts hold
        except (ValueError, RecursionError):
            return
        match message:
            # First, since the server numbers its own requests and may use an id that we are waiting on.
            case {"method": str(method)}:
                if self._listener:
                    self._listener(method, params if isinstance(params := message.get("params"), dict) else {})
            case {"id": int(number)} if number in self._waiting:
                answered, answer = self._waiting[number]
                answer.update(message)
                answered.set()


@contextlib.asynccontextmanager
async def calling(transport: Transport, listener: Listener | None = None) -> AsyncIterator[Rpc]:
    """An Rpc that listens for as long as the block runs. What the block raises comes out as it is, in no group."""
    rpc = Rpc(transport, listener)
    failure = None
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(rpc.listen)
        try:
            yield rpc
        except Exception as error:
            failure = error
        tasks.cancel_scope.cancel()
    if failure:
        raise failure
