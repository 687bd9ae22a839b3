"""Claude Code's word on mail that it held, refused or dropped. Mail that it simply takes gets none.

It connects back to the sender's address, provided that is a socket in its own socket folder. Receipts are kept in
memory and none comes under Windows, so their absence proves nothing.
"""

import contextlib
import hashlib
import os
import sys
from typing import NamedTuple

import anyio
from anyio.abc import SocketListener, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from axiowl.providers import transcripts
from axiowl.providers.base import EdgeHost
from axiowl.providers.transcripts import text_at

_KEPT = 4096
_MAX_BYTES = 64 * 1024


class Receipt(NamedTuple):
    status: str
    """held, delivered, denied, expired or dropped."""
    detail: str = ""


def parse(line: bytes) -> dict[str, Receipt]:
    """By frame id. Drops that follow each other are reported together."""
    frame = transcripts.record(line)
    if frame.get("action") != "peer_message_status":
        return {}
    receipt = Receipt(text_at(frame, "status"), text_at(frame, "status_detail") or text_at(frame, "drop_reason"))
    others = frame.get("dropped_msg_ids")
    named = [frame.get("orig_msg_id"), *(others if isinstance(others, list) else [])]
    return {frame_id: receipt for frame_id in named if isinstance(frame_id, str)}


class Receipts:
    def __init__(self, host: EdgeHost) -> None:
        self._host = host
        self._latest: dict[str, Receipt] = {}
        self._listening: set[str] = set()
        self._lock = anyio.Lock(fast_acquire=True)

    def get(self, frame_id: str) -> Receipt | None:
        return self._latest.get(frame_id)

    async def listen(self, inbox: str) -> str:
        """Our address for the session that has this inbox, or an empty one. The next broker will have the same."""
        if sys.platform == "win32" or not inbox:
            return ""
        name = f"axiowl-{hashlib.sha256(os.fsencode(self._host.root.path)).hexdigest()[:8]}.sock"
        path = os.path.join(os.path.dirname(inbox), name)
        async with self._lock:
            # A runtime folder is emptied when its user logs out.
            if path not in self._listening or not os.path.exists(path):
                try:
                    listener = await anyio.create_unix_listener(path, mode=0o600)
                except OSError:
                    return ""
                self._listening.add(path)
                self._host.spawn(lambda: self._serve(listener, path))
        return path

    async def _serve(self, listener: SocketListener, path: str) -> None:
        try:
            async with listener:
                await listener.serve(self._take)
        finally:
            self._listening.discard(path)
            with contextlib.suppress(OSError):
                os.unlink(path)

    async def _take(self, stream: SocketStream) -> None:
        lines = BufferedByteReceiveStream(stream)
        async with stream:
            ended = (anyio.IncompleteRead, anyio.DelimiterNotFound, anyio.BrokenResourceError)
            with contextlib.suppress(*ended), anyio.move_on_after(5):
                while True:
                    self._latest |= parse(await lines.receive_until(b"\n", _MAX_BYTES))
                    while len(self._latest) > _KEPT:
                        del self._latest[next(iter(self._latest))]
                    self._host.nudge()
