"""Reaching a Codex app server: the shared daemon while one runs, else a private one that ends when it has no work.

AxiOwl never starts the daemon, since whoever does gives its environment to every later session. The private server is
the broker's child, so a turn that it hosts is interrupted if the broker stops. No window can attach to it.
"""

import contextlib
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.abc import ByteStream
from anyio.streams.stapled import StapledByteStream

from axiowl import __version__
from axiowl.host import files
from axiowl.host.children import child
from axiowl.model import Json
from axiowl.providers import rpc
from axiowl.providers.base import EdgeHost
from axiowl.providers.codex import threads
from axiowl.providers.codex.websocket import WebSocket
from axiowl.providers.transcripts import text_at

LINGER = 10.0
"""Seconds that an unused private server stays: longer than a waiting lane's backoff, so that one start serves it."""
_HANDSHAKE_TIMEOUT = 10.0
_START_TIMEOUT = 60.0
"""A first start indexes every thread in the home."""
_UNLOAD_SOON = ("-c", "thread_unload_delay_secs=2")
"""A loaded thread is locked against its user, by default for a minute after its turn."""
_HELLO = {
    "clientInfo": {"name": "axiowl", "title": "AxiOwl", "version": __version__},
    "capabilities": {"experimentalApi": True},  # for thread/queue/*
}
_FAILURES = (OSError, rpc.RpcError, anyio.EndOfStream, anyio.BrokenResourceError)


class NoServer(ConnectionError):
    """Its text is the reason that a sender is given."""


class Seat(NamedTuple):
    """What holds of a thread for as long as it stays loaded."""

    lock: files.Stamp
    port: int
    """Of the terminal that loaded it in this server, or 0."""
    is_main: bool
    """It takes the place of the thread that its terminal had, as a subagent or a side chat does not."""


class Server:
    """One connection, and what has been learnt over it."""

    rpc: rpc.Rpc

    def __init__(self, *, is_private: bool) -> None:
        self.is_private = is_private
        self.loaded: set[str] = set()
        """Threads that it has been seen to load, and not yet to unload."""
        self.seats: dict[str, Seat] = {}
        self.users = 0
        self.last_used = anyio.current_time()

    async def leave(self, thread_id: str) -> None:
        """A subscriber keeps a thread loaded, and so locked against the desktop app and `codex exec`."""
        with contextlib.suppress(*_FAILURES):
            await self.rpc.call("thread/unsubscribe", {"threadId": thread_id})


class Servers:
    def __init__(self, host: EdgeHost, folder: Callable[[], Path], *, by_proxy: bool = sys.platform == "win32") -> None:
        """`by_proxy` reaches the daemon through a child, since Python on Windows has no Unix sockets."""
        self._host, self.folder, self._by_proxy = host, folder, by_proxy
        self._open: dict[bool, Server] = {}
        self._opening: dict[bool, anyio.Event] = {}
        """Both by `is_private`."""
        self._no_proxy_until = 0.0
        self.on_load: Callable[[Server, str], None] = lambda server, thread_id: None
        """Told of each thread that the daemon may just have loaded."""

    def may_answer(self) -> bool:
        return bool(self._open or self._host.program()) or os.path.lexists(self._socket)

    def hosts(self, thread_id: str) -> bool:
        """Whether the private server has this thread."""
        return True in self._open and thread_id in self._open[True].loaded

    @contextlib.asynccontextmanager
    async def use(self, thread_id: str = "") -> AsyncIterator[Server]:
        """The best server for this thread. Raises NoServer."""
        server = None if self.hosts(thread_id) else await self._daemon()
        if not server and not (self._host.program() and self.folder().is_dir()):
            raise NoServer("Codex is not installed, or has never been run")
        if not (server := server or await self._get(is_private=True)):
            raise NoServer("`codex app-server` does not start; run it by hand to see why")
        server.users += 1
        try:
            yield server
        finally:
            server.users -= 1
            server.last_used = anyio.current_time()

    async def tell_daemon(self, method: str) -> None:
        """One call if a daemon runs, on a connection that needs no broker behind it."""
        if os.path.lexists(self._socket):
            with contextlib.suppress(*_FAILURES):
                async with self._dial() as transport, rpc.calling(transport) as caller:
                    await _initialize(caller, _HANDSHAKE_TIMEOUT)
                    await caller.call(method)

    @property
    def _socket(self) -> Path:
        return self.folder() / "app-server-control" / "app-server-control.sock"

    async def _daemon(self) -> Server | None:
        if server := self._open.get(False):
            return server
        if not os.path.lexists(self._socket) or anyio.current_time() < self._no_proxy_until:
            return None
        if not (server := await self._get(is_private=False)) and self._by_proxy:
            self._no_proxy_until = anyio.current_time() + LINGER  # a stale socket costs a process to find out
        return server

    async def _get(self, *, is_private: bool) -> Server | None:
        """The connection is made in a task of its own, so that a caller who runs out of time does not undo it."""
        if is_private not in self._open:
            if is_private not in self._opening:
                self._opening[is_private] = anyio.Event()
                self._host.spawn(partial(self._hold, Server(is_private=is_private)))
            await self._opening[is_private].wait()
        return self._open.get(is_private)

    async def _hold(self, server: Server) -> None:
        kind = server.is_private
        opened = self._opening[kind]
        connect: AbstractAsyncContextManager[rpc.Transport] = self._start() if kind else self._dial()
        try:
            with contextlib.suppress(*_FAILURES):
                async with connect as transport, rpc.calling(transport, partial(self._notice, server)) as server.rpc:
                    await _initialize(server.rpc, _START_TIMEOUT if kind else _HANDSHAKE_TIMEOUT)
                    self._open[kind] = server
                    self._opening.pop(kind).set()
                    try:
                        await (_while_needed(server) if kind else server.rpc.ended.wait())
                    finally:
                        del self._open[kind]
                self._host.nudge()
        finally:
            if not opened.is_set():
                self._opening.pop(kind).set()

    @contextlib.asynccontextmanager
    async def _start(self) -> AsyncIterator[rpc.Transport]:
        async with child(self._command(*_UNLOAD_SOON), env=self._host.environment(), cwd=str(self.folder())) as process:
            yield rpc.Lines(process)
            with anyio.move_on_after(2):
                assert process.stdin
                await process.stdin.aclose()
                await process.wait()

    @contextlib.asynccontextmanager
    async def _dial(self) -> AsyncIterator[rpc.Transport]:
        async with contextlib.AsyncExitStack() as stack:
            stream: ByteStream
            if self._by_proxy:
                proxy = await stack.enter_async_context(child(self._command("proxy"), env=self._host.environment()))
                assert proxy.stdin and proxy.stdout
                stream = StapledByteStream(proxy.stdin, proxy.stdout)
            else:
                # A link into the shared temporary folder, which may since have been cleared and filled by anyone.
                path = self._socket.resolve()
                if sys.platform != "win32" and path.stat().st_uid != os.getuid():
                    raise PermissionError(f"{path} is another user's")
                stream = await stack.enter_async_context(await anyio.connect_unix(path))
            socket = WebSocket(stream)
            with anyio.fail_after(_HANDSHAKE_TIMEOUT):
                await socket.shake_hands()
            yield socket

    def _command(self, *words: str) -> list[str]:
        return [self._host.program() or "codex", "app-server", *words]

    def _notice(self, server: Server, method: str, params: Json) -> None:
        thread_id, status = text_at(params, "threadId"), threads.status_of(params)
        if method == "turn/started":  # only subscribers are told, and Codex subscribes every client to a new subagent
            self._host.spawn(partial(server.leave, thread_id))
        if method == "thread/started" and not server.is_private and threads.parse(params.get("thread")).is_root:
            self.on_load(server, text_at(params, "thread", "id"))
        if method != "thread/status/changed":
            return
        if status is threads.Status.UNLOADED:
            server.loaded.discard(thread_id)
            server.seats.pop(thread_id, None)
        elif thread_id not in server.loaded:
            server.loaded.add(thread_id)
            if not server.is_private:
                self.on_load(server, thread_id)
        if server.is_private and status is threads.Status.ASKING:
            self._host.spawn(partial(_interrupt, server, thread_id))
        self._host.nudge(thread_id)


async def _initialize(caller: rpc.Rpc, timeout: float) -> None:
    await caller.call("initialize", _HELLO, timeout=timeout)
    await caller.notify("initialized")


async def _while_needed(server: Server) -> None:
    while server.users or server.loaded or anyio.current_time() < server.last_used + LINGER:
        with anyio.move_on_after(1):
            await server.rpc.ended.wait()
            break


async def _interrupt(server: Server, thread_id: str) -> None:
    """Nobody can ever answer a question on the private server, and its thread would stay locked against its user."""
    with contextlib.suppress(*_FAILURES):
        for turn in await threads.last_turns(server.rpc, thread_id, 1):
            await server.rpc.call("turn/interrupt", {"threadId": thread_id, "turnId": turn.id})
