"""Finding a vendor's running programs, and knowing one of them again later. The searches block."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import PurePath

import psutil

from axiowl.host import children

_DRIFT_SECONDS = 2
"""A start time may be derived from the boot time, which moves a little as the clock is corrected."""
_UNREADABLE = (psutil.Error, OSError)
"""psutil passes on the errors that it does not know, and one odd process must not hide all the others."""


def is_program(process: psutil.Process, name: str) -> bool:
    """By the name of its program or script, or of an installation laid out as `NAME/versions/VERSION/PROGRAM`."""
    words = []
    with contextlib.suppress(*_UNREADABLE):
        words += process.cmdline()[:2]
        words.append(process.exe())
    paths = (re.split(r"[\\/]", word.lower()) for word in words)
    return any(name in (path[-1].removesuffix(".exe"), *path[-4:-3]) for path in paths)


def named(name: str) -> list[psutil.Process]:
    """Other users' copies cannot be looked into, and hold no session of ours."""
    return [process for process in psutil.process_iter() if is_program(process, name)]


def held_files(process: psutil.Process) -> Iterator[PurePath]:
    with contextlib.suppress(*_UNREADABLE):
        yield from (PurePath(file.path) for file in process.open_files())


def note_of(process: psutil.Process, fact: str) -> str:
    """A line that keeps a fact for as long as this process runs. The start time tells a reused pid apart."""
    return f"{process.pid} {process.create_time()} {fact}"


def from_note(note: str) -> tuple[psutil.Process, str] | None:
    """The process and the fact; None once the process has ended, or if this is no such line."""
    with contextlib.suppress(ValueError, psutil.Error):
        pid, started, fact = note.split(" ", 2)
        process = psutil.Process(int(pid))
        if abs(process.create_time() - float(started)) < _DRIFT_SECONDS and children.runs(process):
            return process, fact
    return None
