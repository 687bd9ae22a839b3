"""Headless turns: at most one child process for a session, across broker restarts too.

A turn cut short leaves work half done, so it is left to finish when the broker stops or is killed. No pipe ties it to
the broker: its input and output are nameless files, which also means that it never reads half a message. A record
under `run/headless/` tells the next broker that it still runs. Known weakness: a kill in the instant between
starting the child and writing that record leaves the turn unknown to the next broker.
"""

import contextlib
import hashlib
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import anyio
import psutil

from axiowl.host import children
from axiowl.host.children import Finished
from axiowl.providers import processes
from axiowl.providers.base import EdgeHost

BUSY = "a headless turn is running in the session"
_POLL_SECONDS = 0.1
_OUTPUT_KEPT = 64 * 1024
_RESULTS_KEPT = 256


class HeadlessTurns:
    """One for each edge. In `deliver`: check `obstacle`, `await parcel.begin(...)`, then `start`."""

    def __init__(self, host: EdgeHost, store: str) -> None:
        self._host = host
        self._records = Path(host.root.join("run", "headless", store))
        self._running: dict[str, psutil.Process] = {}
        self._results: dict[str, Finished] = {}
        self._given: dict[str, str] = {}

    def is_running(self, session_id: str) -> bool:
        """Call it on the event loop: it takes over a turn that an earlier broker started."""
        if session_id not in self._running and (recorded := self._recorded(session_id)):
            process, self._given[session_id] = recorded
            self._running[session_id] = process
            self._host.spawn(lambda: self._watch(session_id, process))
        return session_id in self._running

    def obstacle(self, session_id: str) -> str:
        """Why no turn may start in this session now, as a reason for NOT_SENT; empty if one may."""
        if self.is_running(session_id):
            return BUSY
        crowded = len(self._running) >= self._host.settings.delivery_per_provider
        return "other headless turns must end first (delivery.per_provider)" if crowded else ""

    def owns(self, session_id: str, pid: int) -> bool:
        """Whether a process is this session's headless turn or a descendant of it, and so no person's program."""
        if not self.is_running(session_id):
            return False
        return self._running[session_id].pid in (pid, *(parent.pid for parent in children.ancestors(pid)))

    def was_given(self, session_id: str, message_id: str) -> bool:
        """Whether the session's present or last turn was started with this message."""
        self.is_running(session_id)
        return self._given.get(session_id) == message_id

    def result(self, session_id: str) -> Finished | None:
        """How the last turn ended; None while it runs, or if an earlier broker started it.

        The output is the end of each stream. It may quote the message, so it does not belong in a reason.
        """
        return self._results.get(session_id)

    def start(
        self,
        session_id: str,
        command: Sequence[str],
        *,
        cwd: str,
        stdin: bytes | int,
        message_id: str = "",
    ) -> None:
        """Start a turn, and nudge the session when it ends. OSError means that nothing was started.

        `stdin` is all of its input, or a descriptor that it inherits and the caller closes.
        """
        if self.is_running(session_id):
            raise BlockingIOError(BUSY)
        self._results.pop(session_id, None)
        self._given[session_id] = message_id
        self._records.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as opened:
            source, out, err = (opened.enter_context(tempfile.TemporaryFile(dir=self._records)) for _ in range(3))
            if isinstance(stdin, bytes):
                source.write(stdin)
                source.seek(0)
            child = subprocess.Popen(
                line := children.spelled(command),
                shell=isinstance(line, str),
                stdin=source if isinstance(stdin, bytes) else stdin,
                stdout=out,
                stderr=err,
                cwd=cwd,
                env=children.in_folder(self._host.environment(), cwd),
                start_new_session=True,
                creationflags=children.NO_WINDOW,
            )
            streams = opened.pop_all()
        process = self._running[session_id] = psutil.Process(child.pid)
        with contextlib.suppress(OSError):  # it has started, so no OSError may escape
            self._record(session_id).write_text(processes.note_of(process, message_id))

        async def watch() -> None:
            with streams:
                await self._watch(session_id, process)
                self._results[session_id] = Finished(child.wait(), _tail(out), _tail(err))
            if len(self._results) > _RESULTS_KEPT:
                del self._results[next(iter(self._results))]

        self._host.spawn(watch)

    async def wait(self, session_id: str) -> Finished | None:
        """Wait until no turn runs in this session, and return `result`."""
        while self.is_running(session_id):
            await anyio.sleep(_POLL_SECONDS)
        return self.result(session_id)

    async def _watch(self, session_id: str, process: psutil.Process) -> None:
        deadline = process.create_time() + self._host.settings.delivery_handoff_timeout
        while children.runs(process):
            if time.time() > deadline:
                await children.end_tree(process.pid)
            await anyio.sleep(_POLL_SECONDS)
        del self._running[session_id]
        self._record(session_id).unlink(missing_ok=True)
        self._host.nudge(session_id)

    def _record(self, session_id: str) -> Path:
        return self._records / hashlib.sha256(session_id.encode()).hexdigest()[:32]

    def _recorded(self, session_id: str) -> tuple[psutil.Process, str] | None:
        record = self._record(session_id)
        if not record.exists():
            return None
        with contextlib.suppress(OSError, ValueError):
            if noted := processes.from_note(record.read_text()):
                return noted
        record.unlink(missing_ok=True)
        return None


def _tail(stream: IO[bytes]) -> str:
    stream.seek(max(0, stream.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
    return stream.read().decode(errors="replace")
