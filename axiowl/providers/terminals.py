"""Which sessions of a terminal program are open, for vendors that keep no list of them.

Either of two signs makes a session open: the program holds one of the session's files, or a program that still runs
last ran a hook for it. A program that runs a hook for another session has left the first: its user cleared it.
Known weakness: a session left while the broker was down, or before any hook ran in the next one, reads as closed.
All of it blocks.
"""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path

import psutil

from axiowl.host import files
from axiowl.providers import processes, transcripts
from axiowl.providers.base import Caller, EdgeHost

_HOOK_DEPTH = 4
"""Between a program and its hook there may be a shell or two and a launcher. Anything further up only started it."""
_WRITE_SECONDS = 10
"""A younger record that names no running program may be one that a hook is writing."""


class Terminals:
    """`held` matches the end of the path of a file that an open session holds; its one group is the session id."""

    def __init__(self, host: EdgeHost, program: str, held: str) -> None:
        self._program, self._held = program, re.compile(held)
        self._showing = Path(host.root.join("run", "terminals", program, "showing"))
        self._left = self._showing.with_name("left")

    def open_sessions(self) -> set[str]:
        running = processes.named(self._program)
        paths = (path.as_posix() for process in running for path in processes.held_files(process))
        found = {match[1] for path in paths if (match := self._held.search(path))}
        for record in self._showing.glob("[0-9]*"):
            if session_id := _shown_in(record):
                found.add(session_id)
            elif files.age(files.stamp(record)) > _WRITE_SECONDS:
                record.unlink(missing_ok=True)
        return found

    def heard(self, caller: Caller, session_id: str, is_subagent: Callable[[], object] = bool) -> None:
        """A person's program ran a hook for this session. The hook waits for this, so the usual case does little."""
        if not (program := self._host_of(caller.pid)):
            return
        record = self._showing / str(program.pid)
        before = _shown_in(record)
        if before == session_id or is_subagent():
            return
        for folder in (self._showing, self._left):
            folder.mkdir(parents=True, exist_ok=True)
        record.write_text(processes.note_of(program, session_id), "ascii")
        (self._left / session_id).unlink(missing_ok=True)
        if before:
            (self._left / before).touch()

    def was_left(self, session_id: str) -> bool:
        return (self._left / session_id).exists()

    def _host_of(self, pid: int) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error):
            for _ in range(_HOOK_DEPTH):
                pid = psutil.Process(pid).ppid()
                if processes.is_program(parent := psutil.Process(pid), self._program):
                    return parent
        return None


def _shown_in(record: Path) -> str:
    """The session that a record names, while its program runs."""
    noted = processes.from_note(transcripts.read(record).decode(errors="replace"))
    return noted[1] if noted else ""
