"""One end of a local connection, as an asyncio protocol: it serves twice the rate of a stream with a reader task."""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import AsyncIterator, Callable
from typing import cast

from axiowl.errors import AxiOwlError
from axiowl.wire.frames import LineSplitter, encode

_WRITE_BUFFER_BYTES = 2**20
_BYTES_AT_ONCE = 2**16
"""One read may bring thousands of sends, and every other caller would wait behind them all."""
_GATHERED_BYTES = 2**13
"""Past this the other end gets to start on them, so that both ends work at once."""
_LARGE_ANSWERS_AT_ONCE = 4
_CLOSING_SECONDS = 10


class _Landing(threading.local):
    """Where a thread's connections read into. Otherwise asyncio allocates 256 KB for each read, by a system call."""

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(2**18))


_landing = _Landing()


class Connection(asyncio.BufferedProtocol):
    """Calls `on_lines` with the lines that have arrived, and `on_close` once.

    It stops reading while the other end does not read, or while `hold_reading` says so. That bounds both buffers.
    """

    def __init__(self) -> None:
        self.on_lines: Callable[[list[bytes]], None] = lambda lines: None
        self.on_close: Callable[[], None] = lambda: None
        self.splitter = LineSplitter()
        self.closed = False
        self.must_read = False
        """Set on the calling end: if both ends stopped reading to wait for the other, neither would go on."""
        self._writable = asyncio.Event()
        self._writable.set()
        self._held = False
        self._gathered = bytearray()
        self._unread: list[bytes] = []
        self._turns = asyncio.Semaphore(_LARGE_ANSWERS_AT_ONCE)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _landing.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(_landing.buffer[:nbytes]))

    def data_received(self, data: bytes) -> None:
        try:
            if lines := self.splitter.feed(data):
                if len(data) > _BYTES_AT_ONCE and len(lines) > 1 and not self.must_read:
                    self._unread += lines
                    self._hand_over_some()
                else:
                    self.on_lines(lines)
        except AxiOwlError as error:
            self.refuse(error)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._writable.set()
        self.on_close()

    def pause_writing(self) -> None:
        self._writable.clear()
        self._steer()

    def resume_writing(self) -> None:
        self._writable.set()
        self._steer()

    def hold_reading(self, held: bool) -> None:
        if held != self._held:
            self._held = held
            self._steer()

    def write(self, data: bytes = b"") -> None:
        """Send this now, after whatever `write_soon` has gathered."""
        if self._gathered:
            data, self._gathered = self._gathered + data, bytearray()  # type: ignore[assignment]
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def write_soon(self, data: bytes) -> None:
        """Send this in one system call with all else that is written in this turn of the loop."""
        if not self._gathered:
            asyncio.get_running_loop().call_soon(self.write)
        self._gathered += data
        if len(self._gathered) > _GATHERED_BYTES:
            self.write()

    async def writable(self) -> None:
        await self._writable.wait()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Hold this while making an answer that may be large, so that none is made faster than the other end reads."""
        async with self._turns:
            self.write()
            while not self._writable.is_set():
                await self._writable.wait()
            yield

    def refuse(self, error: AxiOwlError) -> None:
        """Say why the whole connection ends, and end it."""
        with contextlib.suppress(AxiOwlError):
            self.write(encode({"error": error.as_json()}))
        self.close()

    def close(self) -> None:
        self.write()
        self._transport.close()
        if not self.closed and self._transport.get_write_buffer_size():  # which a peer that never reads would keep open
            asyncio.get_running_loop().call_later(_CLOSING_SECONDS, self._abort)

    def _abort(self) -> None:
        if not self.closed:
            self._transport.abort()

    @property
    def _may_read(self) -> bool:
        return self.must_read or (not self._held and self._writable.is_set())

    def _steer(self) -> None:
        if self._may_read and not self._unread:
            self._transport.resume_reading()
        else:
            self._transport.pause_reading()
            if self._may_read:
                asyncio.get_running_loop().call_soon(self._hand_over_some)

    def _hand_over_some(self) -> None:
        if self._transport.is_closing() or not self._unread:
            return
        if self._may_read:
            sizes = itertools.accumulate(len(line) + 1 for line in self._unread)
            count = sum(1 for _ in itertools.takewhile(lambda size: size <= _BYTES_AT_ONCE, sizes)) or 1
            lines, self._unread = self._unread[:count], self._unread[count:]
            try:
                self.on_lines(lines)
            except AxiOwlError as error:
                self.refuse(error)
            except Exception:
                self._transport.abort()  # as asyncio does when `data_received` raises
                raise
        self._steer()
