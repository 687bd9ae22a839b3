"""Writing to an open session's inbox: one JSON line on a Unix socket, or on a named pipe under Windows.

Nothing comes back on that connection. No frame claims a permission mode or carries the token that a session gives its
own children, since either would get past the hold that Claude Code puts on other senders.
"""

import asyncio
import contextlib
import hashlib
import json
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import anyio

from axiowl.model import Json
from axiowl.providers import transcripts
from axiowl.providers.claude_code.listings import Listing, Process

MAX_LINE = 1_048_576
"""In UTF-16 units. A longer line resets the connection."""
PIPE_PREFIX = "\\\\.\\pipe\\"
ERRORS = (OSError, anyio.BrokenResourceError)
_WRITE_SECONDS = 25  # Claude Code hangs up after 30

Write = Callable[[bytes], Awaitable[None]]


def message(session_id: str, text: str, frame_id: str, receipts_to: str) -> bytes:
    """A frame for another `session_id` is dropped, so mail never lands in the conversation that follows a /clear.
    `later` keeps it out of a turn that the user started in the same instant."""
    frame = {"type": "user", "message": {"role": "user", "content": text}, "session_id": session_id}
    return _line(
        frame | {"msg_id": frame_id, "priority": "later"} | ({"from": f"uds:{receipts_to}"} if receipts_to else {})
    )


def rename(session_id: str, name: str) -> bytes:
    return _line({"type": "control", "action": "rename", "name": name, "session_id": session_id})


def fits(text: str) -> bool:
    """JSON escapes count. The rest of a frame is under 500 units."""
    return len(json.dumps(text, ensure_ascii=False).encode("utf-16-le")) // 2 + 500 <= MAX_LINE


def sign_in(config: Path, listing: Listing) -> bytes:
    """The line that must come first on a pipe. Its token is the one that Claude Code publishes for peers."""
    name = listing.inbox.lower() if listing.inbox.startswith(PIPE_PREFIX) else listing.inbox
    key = config / "sessions" / f"{listing.process.pid}.{hashlib.sha256(name.encode()).hexdigest()}.key"
    return _line({"type": "auth", "token": transcripts.text_at(transcripts.record(key.read_bytes()), "peerToken")})


@contextlib.asynccontextmanager
async def connect(config: Path, listing: Listing) -> AsyncIterator[Write]:
    """Raises one of `ERRORS`. If it does so before the block is entered, nothing was written."""
    async with (_pipe if sys.platform == "win32" else _socket)(config, listing) as send:

        async def write(line: bytes) -> None:
            with anyio.fail_after(_WRITE_SECONDS):
                await send(line)

        yield write


@contextlib.asynccontextmanager
async def _socket(config: Path, listing: Listing) -> AsyncIterator[Write]:
    with anyio.fail_after(_WRITE_SECONDS):
        stream = await anyio.connect_unix(listing.inbox)
    async with stream:
        yield stream.send


@contextlib.asynccontextmanager
async def _pipe(config: Path, listing: Listing) -> AsyncIterator[Write]:
    if not listing.inbox.lower().startswith(PIPE_PREFIX):
        raise FileNotFoundError("not a local pipe")
    first = sign_in(config, listing)
    # Overlapped, since closing a pipe that a thread is stuck writing to would block the whole broker.
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    with anyio.fail_after(_WRITE_SECONDS):
        dial = getattr(loop, "create_pipe_connection")  # noqa: B009 (only Windows has it)
        transport, protocol = await dial(lambda: asyncio.StreamReaderProtocol(reader), listing.inbox)
    transport.set_write_buffer_limits(0)
    writer = asyncio.StreamWriter(transport, protocol, reader, loop)

    async def send(line: bytes) -> None:
        writer.write(first + line)
        await writer.drain()

    try:
        yield send
    finally:
        transport.abort()


def _line(frame: Json) -> bytes:
    return json.dumps(frame, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


class Pace:
    """Keeps within what a session takes from one sender, 30 at once and then one in 2 s, beyond which it drops mail."""

    BURST, SECONDS_EACH = 30, 2.05

    def __init__(self) -> None:
        self._full_at: dict[Process, float] = {}

    def delay(self, process: Process) -> float:
        return max(0, self._full_at.get(process, 0) - time.monotonic() - (self.BURST - 1) * self.SECONDS_EACH)

    def spend(self, process: Process, messages: int = 1) -> None:
        now = time.monotonic()
        self._full_at = {each: at for each, at in self._full_at.items() if at > now}
        later = self._full_at.get(process, now) + messages * self.SECONDS_EACH
        self._full_at[process] = min(later, now + self.BURST * self.SECONDS_EACH)
