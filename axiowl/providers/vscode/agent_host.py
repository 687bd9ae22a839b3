"""VS Code's agent host, through the endpoint that it publishes for the user's other programs.

It speaks the Agent Host Protocol: JSON-RPC over WebSocket. A client subscribes to a session or a chat to get its state,
and changes that by dispatching actions, which come back to every subscriber once applied or rejected.
"""

import asyncio
import contextlib
import sys
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import anyio
import psutil
from websockets.asyncio.client import ClientConnection
from websockets.client import ClientProtocol
from websockets.exceptions import WebSocketException
from websockets.uri import parse_uri

from axiowl.model import Json
from axiowl.providers import rpc, transcripts
from axiowl.providers.transcripts import text_at, value_at

_VERSIONS = ["1.0.0", "0.9.0"]
_ANSWER_SECONDS = 20


class Endpoint(NamedTuple):
    pid: int
    path: str
    token: str

    def __repr__(self) -> str:
        return f"Endpoint(pid={self.pid})"


def endpoint_of(root: Path) -> Endpoint | None:
    """The editor's own running host. Blocks."""
    for file in sorted(root.glob("agent-host/local-endpoint/entries/*.json")):
        with contextlib.suppress(OSError, psutil.Error, OverflowError):
            match transcripts.record(transcripts.read(file)):
                case {
                    "schemaVersion": 2,
                    "type": "editor",
                    "pid": int(pid),
                    "connectionToken": str(token),
                    "endpoint": {"type": "socket", "path": str(path)},
                } if pid > 0 and psutil.Process(pid).create_time() < file.stat().st_mtime + 2:
                    # An entry outlives a crash. A process that is younger than it has only reused the pid.
                    return Endpoint(pid, path, token)
    return None


class Client:
    """Its methods raise `rpc.RpcError`, or OSError if no answer came."""

    caller: rpc.Rpc

    def __init__(self) -> None:
        self.id = f"axiowl-{uuid.uuid4()}"
        self._sequence = 0
        self._echoed = anyio.Event()
        self._rejected = False

    async def state_of(self, channel: str) -> Json:
        """Subscribing loads a session that the host had let go."""
        answer = await self.caller.call("subscribe", {"channel": channel, "view": {"turns": 1}})
        return state if isinstance(state := value_at(answer, "snapshot", "state"), dict) else {}

    async def dispatch(self, channel: str, action: Json) -> bool:
        """Whether the host applied an action. Subscribe to the channel first, and dispatch one at a time."""
        self._sequence += 1
        self._echoed = anyio.Event()
        await self.caller.notify("dispatchAction", {"channel": channel, "clientSeq": self._sequence, "action": action})
        with anyio.fail_after(_ANSWER_SECONDS):
            await self._echoed.wait()
        return not self._rejected

    def hear(self, method: str, params: Json) -> None:
        if method == "action" and params.get("origin") == {"clientId": self.id, "clientSeq": self._sequence}:
            self._rejected = bool(text_at(params, "rejectionReason"))
            self._echoed.set()


@contextlib.asynccontextmanager
async def connected(endpoint: Endpoint) -> AsyncIterator[Client]:
    # Put together by hand, since websockets' `connect` cannot dial a named pipe.
    address = parse_uri(f"ws://localhost/?tkn={quote(endpoint.token, safe='')}")
    socket = ClientConnection(ClientProtocol(address, max_size=rpc.MAX_MESSAGE_BYTES))
    loop = asyncio.get_running_loop()
    dial = getattr(loop, "create_pipe_connection" if sys.platform == "win32" else "create_unix_connection")
    with anyio.fail_after(_ANSWER_SECONDS):
        transport, _ = await dial(lambda: socket, endpoint.path)
    try:
        with anyio.fail_after(_ANSWER_SECONDS):
            try:
                await socket.handshake()
            except WebSocketException:
                raise ConnectionRefusedError("the agent host refused the connection") from None
        client = Client()
        async with rpc.calling(rpc.TextFrames(socket), client.hear) as client.caller:
            hello = {"channel": "ahp-root://", "protocolVersions": _VERSIONS, "clientId": client.id}
            await client.caller.call("initialize", hello)
            yield client
    finally:
        transport.close()
