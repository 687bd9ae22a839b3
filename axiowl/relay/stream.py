"""A carrier on a byte stream: an SSH session at the end that dials, and `axiowl relay-session` at the other."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import Json
from axiowl.registry.nodes import SSH
from axiowl.relay import frames
from axiowl.relay.link import Link
from axiowl.wire.connection import Connection
from axiowl.wire.frames import encode

HELLO_SECONDS = 40
"""The far end may have to start its broker."""
_PING_SECONDS, _PINGS_UNANSWERED = 15, 4
_BYTES_WAITING = 4 * 2**20
_LINES_AT_ONCE = 1024


class Stream:
    method = SSH

    def __init__(self, connection: Connection, *, dialled_in: bool) -> None:
        self.dialled_in, self.store = dialled_in, ""
        self._connection = connection
        self._lines: list[bytes] = []
        self._bytes = 0
        self._stirred = asyncio.Event()
        self._is_closed = False
        connection.on_lines, connection.on_close = self._gather, self._stirred.set

    def send(self, frames: Sequence[Json], *, keep: bool = False) -> None:
        data = bytearray()  # each of orjson's results holds far more memory than its length
        for frame in frames:
            data += encode(frame)
        self._connection.write(bytes(data))

    async def writable(self) -> None:
        await self._connection.writable()

    def close(self, error: AxiOwlError | None = None) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._stirred.set()
            self._connection.refuse(error) if error else self._connection.close()

    async def first_line(self) -> bytes | None:
        """None if the stream ends or stays silent."""
        with anyio.move_on_after(HELLO_SECONDS):
            while not self._lines and not self._has_ended:
                await self._next_event()
        return self._lines.pop(0) if self._lines else None

    async def carry(self, link: Link) -> AxiOwlError:
        """Feed the link until the stream ends, and return why it did."""
        try:
            return await self._carry(link)
        except AxiOwlError as error:
            self.close(error)
            return error
        finally:
            link.detach(self)
            self.close()

    async def _carry(self, link: Link) -> AxiOwlError:
        silences, said = 0, list[AxiOwlError]()
        while not self._is_closed and not said:
            if self._lines:
                lines, self._lines, silences = self._lines[:_LINES_AT_ONCE], self._lines[_LINES_AT_ONCE:], 0
                self._bytes -= sum(map(len, lines))
                self._connection.hold_reading(self._bytes > _BYTES_WAITING)
                await link.receive(self, _frames(lines, link.node, said))
                continue
            if self._has_ended:
                break
            held = self._connection.splitter.held
            if await self._next_event(_PING_SECONDS):
                continue
            # While a long frame is coming in, the far end's own pings are behind it, so it needs ours.
            silences = silences + 1 if held == self._connection.splitter.held else 0
            if silences > _PINGS_UNANSWERED:
                return AxiOwlError("node_unreachable", f"Node {link.node} stopped answering.")
            self.send([{"type": "ping"}])
        return said[0] if said else AxiOwlError("node_unreachable", f"The link to node {link.node} was closed.")

    @property
    def _has_ended(self) -> bool:
        return self._is_closed or self._connection.closed

    async def _next_event(self, timeout: float = HELLO_SECONDS) -> bool:
        self._stirred.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._stirred.wait()
        return self._stirred.is_set()

    def _gather(self, lines: list[bytes]) -> None:
        self._lines += (lines := [line for line in lines if line and not line.isspace()])
        self._bytes += sum(map(len, lines))
        self._connection.hold_reading(self._bytes > _BYTES_WAITING)
        self._stirred.set()


def _frames(lines: list[bytes], node: str, said: list[AxiOwlError]) -> Iterator[Json]:
    """Up to the error with which the far end closes, which goes in `said`."""
    for line in lines:
        frame = frames.parse(line)
        if "error" in frame and "type" not in frame:
            said.append(frames.error_in(frame["error"], node))
            return
        yield frame
