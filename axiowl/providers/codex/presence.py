"""Who has a thread: a terminal on the daemon, another process, or nobody.

The protocol does not say. A thread stays loaded for a minute after its window has gone, and one that is open in
another process reads as closed. So this looks, without touching either, at two private signs of Codex 0.177: the
writer lock that a thread's owner keeps open, and the port on which a terminal serves its own tools to its thread.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from anyio import to_thread

from axiowl.providers.codex.servers import Server, Servers
from axiowl.providers.codex.threads import Status, Thread
from axiowl.providers.rpc import RpcError
from axiowl.providers.transcripts import text_at, value_at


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


class Presence:
    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self.unseen_owners: set[str] = set()
        """Threads that Codex said have a writer whose process is hidden from us, as one in a container is."""

    async def places(self, server: Server, found: Collection[Thread]) -> dict[str, Place]:
        """Of all but the closed ones."""
        places = {}
        locked = self.locked() & {thread.id for thread in found}
        for thread in found:
            if thread.status is not Status.UNLOADED:
                places[thread.id] = Place.WINDOW if await _has_window(server, thread.id) else Place.UNATTENDED
            elif thread.id in locked and self._servers.hosts(thread.id):
                places[thread.id] = Place.UNATTENDED
        if others := locked - places.keys():
            places |= dict.fromkeys(others & self.unseen_owners, Place.ELSEWHERE)
            places |= await to_thread.run_sync(_owners, self._locks, others, abandon_on_cancel=True)
        return places

    async def place(self, server: Server, thread: Thread) -> Place:
        return (await self.places(server, [thread])).get(thread.id, Place.CLOSED)

    def locked(self) -> set[str]:
        """Threads with a lock file. A killed owner leaves its own behind."""
        try:
            locked = {name.removesuffix(".lock") for name in os.listdir(self._locks)}
        except OSError:
            locked = set()
        self.unseen_owners &= locked
        return locked

    @property
    def _locks(self) -> Path:
        return self._servers.folder() / "thread-writer-locks"


def _owners(locks: Path, thread_ids: Collection[str]) -> dict[str, Place]:
    wanted = {os.path.normcase(locks.resolve() / f"{thread_id}.lock"): thread_id for thread_id in thread_ids}
    places = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if "codex" in process.name().lower():
                for path in wanted.keys() & {os.path.normcase(file.path) for file in process.open_files()}:
                    is_one_shot = {"exec", "e", "review"} & set(process.cmdline())
                    places[wanted[path]] = Place.ONE_SHOT if is_one_shot else Place.ELSEWHERE
    return places


async def _has_window(server: Server, thread_id: str) -> bool:
    if server.is_private:
        return False
    if _is_taken(server.window_ports.get(thread_id, 0)):
        return True
    query = {"threadId": thread_id, "serverName": "codex_tui", "detail": "toolsAndAuthOnly"}
    try:
        (tools,) = value_at(await server.rpc.call("mcpServerStatus/list", query), "data")
        server.window_ports[thread_id] = port = urlsplit(text_at(tools, "httpUrl")).port or 0
    except (RpcError, TypeError, ValueError):
        return False
    return _is_taken(port)


def _is_taken(port: int) -> bool:
    with socket.socket() as trial:
        if sys.platform != "win32":  # or a dead terminal's last connections would count; on Windows it means "share"
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind(("127.0.0.1", port))
        except OSError:
            return bool(port)
    return False
