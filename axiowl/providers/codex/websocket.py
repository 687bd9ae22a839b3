"""The daemon's WebSocket, over any byte stream: its Unix socket, or the pipes of `codex app-server proxy`."""

from collections import deque

from anyio.abc import ByteStream
from websockets.client import ClientProtocol
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import State
from websockets.uri import parse_uri

from axiowl.providers.rpc import MAX_MESSAGE_BYTES


class WebSocket:
    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._protocol = ClientProtocol(parse_uri("ws://localhost/"), max_size=MAX_MESSAGE_BYTES)
        self._frames: deque[Frame] = deque()
        self._is_writing = False

    async def shake_hands(self) -> None:
        self._protocol.send_request(self._protocol.connect())
        await self._write()
        while self._protocol.state is State.CONNECTING:
            await self._read()

    async def send(self, message: bytes) -> None:
        self._check_open()
        self._protocol.send_text(message)
        await self._write()

    async def receive(self) -> bytes:
        message = bytearray()
        while True:
            while not self._frames:
                await self._read()
            frame = self._frames.popleft()
            message += frame.data
            if frame.fin:
                return bytes(message)

    async def _read(self) -> None:
        self._check_open()
        self._protocol.receive_data(await self._stream.receive())
        events = self._protocol.events_received()
        self._frames.extend(event for event in events if isinstance(event, Frame) and event.opcode in DATA_OPCODES)
        await self._write()  # the answer to a ping

    async def _write(self) -> None:
        """The stream takes one writer at a time, so whoever is writing also takes what others queue meanwhile."""
        if self._is_writing:
            return
        self._is_writing = True
        try:
            while data := b"".join(self._protocol.data_to_send()):
                await self._stream.send(data)
        finally:
            self._is_writing = False

    def _check_open(self) -> None:
        if self._protocol.handshake_exc or self._protocol.state in (State.CLOSING, State.CLOSED):
            raise ConnectionError("the WebSocket is closed")
