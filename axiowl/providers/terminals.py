"""Which sessions of a terminal program are open, for vendors that keep no list of them.

Either of two signs makes a session open: the program holds one of the session's files, or a program that still runs
last ran a hook for it. A program that runs a hook for another session has left the first: its user cleared it.
Known weakness: a session left while the broker was down, or before any hook ran in the next one, reads as closed.
All of it blocks.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath

import psutil

from axiowl.providers.base import Caller, EdgeHost

_SESSION_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")
_HOOK_DEPTH = 4
"""Between a program and its hook there may be a shell or two and a launcher. Anything further up only started it."""


def is_plain_id(session_id: str) -> bool:
    """Ids come from hand-edited rows too, and go into paths and command lines."""
    return bool(_SESSION_ID.fullmatch(session_id))


def is_program(process: psutil.Process, name: str) -> bool:
    """By the name of its program or script, or of an installation laid out as `NAME/versions/VERSION/PROGRAM`."""
    with contextlib.suppress(psutil.Error):
        paths = (re.split(r"[\\/]", word.lower()) for word in (*process.cmdline()[:2], process.exe()))
        return any(name in (path[-1].removesuffix(".exe"), *path[-4:-3]) for path in paths)
    return False


def processes(name: str) -> list[psutil.Process]:
    """Other users' copies cannot be looked into, and hold no session of ours."""
    return [process for process in psutil.process_iter() if is_program(process, name)]


def held_files(process: psutil.Process) -> Iterator[PurePath]:
    with contextlib.suppress(psutil.Error):
        yield from (PurePath(file.path) for file in process.open_files())


class Terminals:
    """`held` matches the end of the path of a file that an open session holds; its one group is the session id."""

    def __init__(self, host: EdgeHost, program: str, held: str) -> None:
        self._program, self._held = program, re.compile(held)
        self._showing = Path(host.root.join("run", "terminals", program, "showing"))
        self._left = self._showing.with_name("left")

    def open_sessions(self) -> set[str]:
        running = processes(self._program)
        paths = (path.as_posix() for process in running for path in held_files(process))
        found = {match[1] for path in paths if (match := self._held.search(path))}
        for record in self._showing.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                if record.name == _name_of(int(record.name.partition("-")[0])):
                    found.add(record.read_text("ascii"))
                else:
                    record.unlink()
        return found

    def heard(self, caller: Caller, session_id: str, is_subagent: Callable[[], object] = bool) -> None:
        """A person's program ran a hook for this session. The hook waits for this, so the usual case does little."""
        if not (name := self._host_of(caller.pid)):
            return
        record = self._showing / name
        before = record.read_text("ascii") if record.exists() else ""
        if before == session_id or is_subagent():
            return
        for folder in (self._showing, self._left):
            folder.mkdir(parents=True, exist_ok=True)
        record.write_text(session_id, "ascii")
        (self._left / session_id).unlink(missing_ok=True)
        if before:
            (self._left / before).touch()

    def was_left(self, session_id: str) -> bool:
        return (self._left / session_id).exists()

    def _host_of(self, pid: int) -> str:
        with contextlib.suppress(psutil.Error):
            for _ in range(_HOOK_DEPTH):
                pid = psutil.Process(pid).ppid()
                if is_program(psutil.Process(pid), self._program):
                    return _name_of(pid)
        return ""


def _name_of(pid: int) -> str:
    """Empty once the process is gone. The start time tells a reused pid apart."""
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return f"{pid}-{process.create_time():.0f}"
    return ""
