"""The local endpoint, and the hello that gives each connection its role.

POSIX: a socket in a folder that only its owner can enter. Windows, or `broker.tcp`: loopback TCP, on which each end
first proves a secret from the endpoint file.
"""

import asyncio
import contextlib
import hmac
import json
import os
import re
import secrets
import socket
import stat
import sys
from collections.abc import AsyncIterator
from hashlib import sha256

from axiowl import __version__
from axiowl.broker import roles
from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.host.paths import StateRoot
from axiowl.outbox.lines import EVENTS
from axiowl.service.core import Core
from axiowl.wire import MAX_FRAME_BYTES, PROTOCOL
from axiowl.wire.connection import Connection

_SOCKET_PATH_BYTES = 100
_HELLO_BYTES = 2**20
_HELLO_SECONDS = 10
_UNPROVED_CONNECTIONS = 256
_WATCH_SECONDS = 0.5


@contextlib.asynccontextmanager
async def listening(core: Core) -> AsyncIterator[None]:
    loop, peers = asyncio.get_running_loop(), _Peers(core)
    if sys.platform == "win32" or core.config.settings.broker_tcp:
        peers.secrets = secrets.token_hex(32), secrets.token_hex(32)
        listener = socket.socket()
        if sys.platform == "win32":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
        listener.bind(("127.0.0.1", 0))
        server = await loop.create_server(peers.accept, sock=listener, backlog=1024)
        address = ["tcp", str(port := listener.getsockname()[1]), *peers.secrets]
        core.endpoint = f"tcp://127.0.0.1:{port}"
    else:
        core.endpoint = _socket_path(core.root)
        server = await loop.create_unix_server(peers.accept, core.endpoint, backlog=1024)
        os.chmod(core.endpoint, 0o600)
        address = ["unix", core.endpoint]
    # The last line tells a copy of this state root that the endpoint is not its own.
    lines = [*address, str(os.stat(core.root.join("run")).st_ino)]
    stamp = files.replace(core.root.endpoint, os.fsencode("\n".join(lines)))
    made = [core.root.endpoint, *([core.endpoint] if address[0] == "unix" else [])]
    core.tasks.spawn(_stop_when_unreachable, core, made)
    try:
        yield
    finally:
        # Without this file, waiting pipes and bridges know that the broker was stopped and did not crash.
        if files.stamp(core.root.endpoint) == stamp:
            for path in made:
                with contextlib.suppress(OSError):
                    os.unlink(path)
        server.close()
        for connection in list(peers.open):
            connection.close()


async def _stop_when_unreachable(core: Core, paths: list[str]) -> None:
    """A broker whose endpoint was deleted, as by a cleaner of /tmp, would keep its lock from one that can be found."""
    while all(map(os.path.exists, paths)):
        await asyncio.sleep(_WATCH_SECONDS)
    core.stopping.set()


def _socket_path(root: StateRoot) -> str:
    if sys.platform == "win32":
        raise NotImplementedError
    path = root.join("run", "broker.sock")
    if len(os.fsencode(path)) > _SOCKET_PATH_BYTES or "\n" in path:
        folder = f"/tmp/axiowl-{os.getuid()}"
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        info = os.lstat(folder)
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
            hint = "Remove it, or use a state root with a shorter path."
            raise AxiOwlError("broker_unreachable", f"{folder} is not a folder that only you can enter.", hint)
        path = f"{folder}/{sha256(os.fsencode(root.path)).hexdigest()[:24]}.sock"
    return path


class _Peers:
    def __init__(self, core: Core) -> None:
        self.core = core
        self.secrets: tuple[str, str] | None = None
        self.open: set[Connection] = set()
        self.unproved: dict[Connection, None] = {}

    def accept(self) -> Connection:
        return _Peer(self)


class _Peer(Connection):
    def __init__(self, peers: _Peers) -> None:
        super().__init__()
        self._peers, self._core = peers, peers.core
        self.splitter.limit = _HELLO_BYTES
        self.on_lines = self._prove if peers.secrets else self._greet

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._peers.open.add(self)
        self._timer = asyncio.get_running_loop().call_later(_HELLO_SECONDS, self.close)
        if self._peers.secrets:  # anyone on the machine can connect, so strangers get little memory and few places
            self.splitter.limit = 256
            self._peers.unproved[self] = None
            if len(self._peers.unproved) > _UNPROVED_CONNECTIONS:
                oldest = next(iter(self._peers.unproved))
                del self._peers.unproved[oldest]
                oldest.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._peers.open.discard(self)
        self._peers.unproved.pop(self, None)
        self._core.connections = len(self._peers.open) - len(self._peers.unproved)
        super().connection_lost(exc)

    def _prove(self, lines: list[bytes]) -> None:
        assert self._peers.secrets
        theirs, ours = self._peers.secrets
        if len(lines) > 1 or not hmac.compare_digest(lines[0], theirs.encode()):
            self.close()
            return
        self._peers.unproved.pop(self, None)
        self.splitter.limit, self.on_lines = _HELLO_BYTES, self._greet
        self.write(ours.encode() + b"\n")

    def _greet(self, lines: list[bytes]) -> None:
        core = self._core
        try:
            hello = json.loads(lines[0])  # not orjson: a folder's name need not be valid Unicode
            protocol, newer = hello["axiowl"], _numbers(hello.get("version", "0")) > _numbers(__version__)
        except (ValueError, TypeError, KeyError, RecursionError):
            raise AxiOwlError("bad_request", "That is not an AxiOwl hello.", "Use the axiowl command.") from None
        if newer and not core.stopping.is_set():
            core.outbox.record(EVENTS, "upgrade_requested", {"version": hello["version"][:40]})
            core.stopping.set()
        if core.stopping.is_set():
            self.on_lines = lambda lines: None  # it is closed with the rest, and its caller then starts the next broker
            return
        if protocol != PROTOCOL:
            text = f"The broker ({__version__}) speaks protocol {PROTOCOL}, and this program does not."
            raise AxiOwlError("version_mismatch", text, "Restart this program, or run `axiowl setup` again.")
        core.connections = len(self._peers.open) - len(self._peers.unproved)
        if core.connections > (limit := core.config.settings.broker_max_connections) and hello.get("role") != "stop":
            hint = "Close some, or raise `broker.max_connections`."
            raise AxiOwlError("too_many_connections", f"The broker already has {limit:,} connections.", hint)
        self._timer.cancel()
        self.splitter.limit = MAX_FRAME_BYTES
        roles.attach(core, self, hello)
        if lines[1:]:
            self.on_lines(lines[1:])


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d{1,9}", version)[:3]]
