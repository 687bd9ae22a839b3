"""Who has a thread: a terminal on the daemon, another process, or nobody.

The protocol does not say. A thread stays loaded for a minute after its window has gone, and one that is open in
another process reads as closed. So this looks, without touching either, at two private signs of Codex 0.177: the
writer lock that a thread's owner keeps open, and the port on which a terminal serves its own tools to its thread.
Threads that share a port or an owner share a terminal, and the dates of their locks say which it opened last.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Collection
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil
from anyio import to_thread

from axiowl.host import files
from axiowl.providers.base import EdgeHost
from axiowl.providers.codex import threads
from axiowl.providers.codex.departures import Departures
from axiowl.providers.codex.servers import Seat, Server, Servers
from axiowl.providers.codex.threads import Status, Thread
from axiowl.providers.rpc import NoAnswer, RpcError
from axiowl.providers.transcripts import text_at, value_at

_SERVERS = {"app-server", "mcp-server"}
_LOADING_SECONDS = 10.0
"""A thread is locked before it is loaded, so for this long a lack of a port is not believed."""


class Place(Enum):
    WINDOW = auto()
    """Loaded in the daemon, with a terminal attached."""
    UNATTENDED = auto()
    """Loaded in the daemon or the private server, with no sign of a window."""
    ELSEWHERE = auto()
    """Open in another process: the desktop app, an IDE, or a terminal off the daemon."""
    ONE_SHOT = auto()
    """In a running `codex exec`, which records queued mail and exits without showing it to the model."""
    CLOSED = auto()


class _Owner(NamedTuple):
    place: Place
    terminal_threads: frozenset[str] = frozenset()
    """If it is a terminal, all that it has loaded. An app shows many threads at once, so it leaves none."""


class Presence:
    def __init__(self, host: EdgeHost, servers: Servers) -> None:
        self._servers = servers
        self.left = Departures(host, servers.folder)
        """Up to date for the threads that `places` was last asked about."""
        self.unseen_owners: set[str] = set()
        """Threads that Codex said have a writer whose process is hidden from us, as one in a container is."""
        servers.on_load = lambda server, thread_id: host.spawn(partial(self._witness, server, thread_id))

    async def places(self, server: Server, found: Collection[Thread]) -> dict[str, Place]:
        """Of all but the closed ones."""
        places, every_lock = {}, self.locked()
        locked = every_lock & {thread.id for thread in found}
        terminals: set[frozenset[str]] = set()
        for thread in found:
            if thread.status is not Status.UNLOADED:
                port = 0 if server.is_private else await self._port(server, thread)
                places[thread.id] = Place.WINDOW if _is_taken(port) else Place.UNATTENDED
                if port:
                    seats = {each: await self._seat(server, each) for each in every_lock}
                    terminals.add(frozenset(each for each, seat in seats.items() if seat.port == port))
            elif thread.id in locked and self._servers.hosts(thread.id):
                places[thread.id] = Place.UNATTENDED
        if others := locked - places.keys():
            places |= dict.fromkeys(others & self.unseen_owners, Place.ELSEWHERE)
            owners = await to_thread.run_sync(_owners, self._locks, every_lock, abandon_on_cancel=True)
            for thread_id in others & owners.keys():
                places[thread_id] = owners[thread_id].place
                terminals.add(owners[thread_id].terminal_threads)
        attended = {thread_id for thread_id, place in places.items() if place in (Place.WINDOW, Place.ELSEWHERE)}
        for thread_id in attended:
            self.left.note_opened(thread_id, self._loaded_at(thread_id))
        were_shared = [await self._note_departures(server, each) for each in terminals]
        # The usual send, to the one thread of an open terminal, reads no file.
        is_plain = all(thread.id in attended and thread.id not in self.left for thread in found)
        if any(were_shared) or not is_plain or not self.left.is_settled:
            await self.left.catch_up()
        return {
            thread_id: Place.UNATTENDED if place is Place.WINDOW and thread_id in self.left else place
            for thread_id, place in places.items()
        }

    async def place(self, server: Server, thread: Thread) -> Place:
        return (await self.places(server, [thread])).get(thread.id, Place.CLOSED)

    def locked(self) -> set[str]:
        """Threads with a lock file. A killed owner leaves its own behind."""
        try:
            locked = {name.removesuffix(".lock") for name in os.listdir(self._locks) if name[0] != "."}
        except OSError:
            locked = set()
        self.unseen_owners &= locked
        return locked

    @property
    def _locks(self) -> Path:
        return self._servers.folder() / "thread-writer-locks"

    def _lock(self, thread_id: str) -> files.Stamp:
        return files.stamp(self._locks / f"{thread_id}.lock")

    def _loaded_at(self, thread_id: str) -> float:
        return lock[1] / 1e9 if (lock := self._lock(thread_id)) else 0

    async def _witness(self, server: Server, thread_id: str) -> None:
        """The thread that this one replaces shows it only for the minute that it stays loaded."""
        with contextlib.suppress(RpcError, NoAnswer):
            if (thread := await threads.read(server.rpc, thread_id)) and thread.is_root:
                await self.places(server, [thread])
                await self.left.catch_up()

    async def _note_departures(self, server: Server, thread_ids: Collection[str]) -> bool:
        """Of one terminal's threads, it has left those loaded before its last main one. True if it has several such."""
        if len(thread_ids) < 2:
            return False
        times = [self._loaded_at(each) for each in thread_ids if (await self._seat(server, each)).is_main]
        for thread_id in thread_ids:
            if 0 < self._loaded_at(thread_id) < max(times, default=0):
                self.left.note_left(thread_id, max(times))
        return len(times) > 1

    async def _port(self, server: Server, thread: Thread) -> int:
        if (seat := server.seats.get(thread.id)) and seat.lock == self._lock(thread.id) and _is_taken(seat.port):
            return seat.port
        server.seats.pop(thread.id, None)
        return (await self._seat(server, thread.id, thread)).port

    async def _seat(self, server: Server, thread_id: str, thread: Thread | None = None) -> Seat:
        lock = self._lock(thread_id)
        if (seat := server.seats.get(thread_id)) and seat.lock == lock:
            return seat
        with contextlib.suppress(RpcError):
            thread = thread or await threads.read(server.rpc, thread_id)
        if thread:
            port = 0 if thread.status is Status.UNLOADED else await _tool_port(server, thread_id)
            seat = Seat(lock, port, thread.is_root and not thread.is_side_chat)
        else:  # new in another process, and not saved yet. A terminal makes this file for each thread that it starts.
            seat = Seat(lock, 0, (self._servers.folder() / "tui-thread-reference-capabilities" / thread_id).exists())
        if seat.port or files.age(lock) > _LOADING_SECONDS:
            server.seats[thread_id] = seat
        return seat


def _owners(locks: Path, thread_ids: Collection[str]) -> dict[str, _Owner]:
    wanted = {os.path.normcase(locks.resolve() / f"{thread_id}.lock"): thread_id for thread_id in thread_ids}
    owners: dict[str, _Owner] = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if "codex" in process.name().lower():
                paths = wanted.keys() & {os.path.normcase(file.path) for file in process.open_files()}
                held, words = frozenset(wanted[path] for path in paths), set(process.cmdline())
                if {"exec", "e", "review"} & words:
                    owners |= dict.fromkeys(held, _Owner(Place.ONE_SHOT))
                else:
                    owners |= dict.fromkeys(held, _Owner(Place.ELSEWHERE, frozenset() if _SERVERS & words else held))
    return owners


async def _tool_port(server: Server, thread_id: str) -> int:
    query = {"threadId": thread_id, "serverName": "codex_tui", "detail": "toolsAndAuthOnly"}
    try:
        (tools,) = value_at(await server.rpc.call("mcpServerStatus/list", query), "data")
        return urlsplit(text_at(tools, "httpUrl")).port or 0
    except (RpcError, TypeError, ValueError):
        return 0


def _is_taken(port: int) -> bool:
    with socket.socket() as trial:
        if sys.platform != "win32":  # or a dead terminal's last connections would count; on Windows it means "share"
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind(("127.0.0.1", port))
        except OSError:
            return bool(port)
    return False
