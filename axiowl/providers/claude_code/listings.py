"""Which sessions are open. Each running `claude` keeps `sessions/<pid>.json`, and leaves it behind if it is killed."""

import contextlib
import os
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from axiowl.providers import transcripts
from axiowl.providers.transcripts import FileCache, text_at

PEER_PROTOCOL = 1


class Process(NamedTuple):
    """One run of the program: a pid, and enough to tell that the pid was not reused."""

    pid: int
    start_ticks: str
    listed_at: float

    def is_alive(self) -> bool:
        try:
            if sys.platform == "linux":
                # psutil derives start times from the boot time, which moves whenever the clock is set.
                fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
                return fields[0] != b"Z" and fields[19] == self.start_ticks.encode()
            process = psutil.Process(self.pid)
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < self.listed_at + 2
        except (OSError, IndexError, OverflowError, psutil.Error):
            return False


class Listing(NamedTuple):
    process: Process
    session_id: str
    title: str
    folder: str
    status: str
    inbox: str
    """Its socket or pipe; empty if it has none (`--bare`) or speaks a protocol that we do not."""
    job: str
    """The short id of a background session."""
    switched_at: float
    """When it last changed conversation, as on /clear."""
    prompted_at: float
    """When a person last typed a turn. A peer's message does not count."""
    domain: str
    """The machine and the pid namespace in which its pid means something."""

    @property
    def waits_for(self) -> str:
        if not self.inbox:
            return "the session has no inbox that AxiOwl can use: it runs with --bare, or is an unsupported version"
        # "shell" is idle, with a background command still running.
        if self.status in ("idle", "shell"):
            return ""
        return (
            "the session shows a dialog that its user must answer"
            if self.status == "waiting"
            else "the session is busy"
        )


def parse(data: bytes) -> Listing | None:
    found = transcripts.record(data)
    pid, session_id = found.get("pid"), text_at(found, "sessionId")
    if type(pid) is not int or pid <= 0 or not session_id:
        return None
    return Listing(
        Process(pid, text_at(found, "procStart"), _seconds(found.get("startedAt"))),
        session_id,
        title=text_at(found, "name"),
        folder=text_at(found, "cwd"),
        status=text_at(found, "status"),
        inbox=text_at(found, "messagingSocketPath") if found.get("peerProtocol") == PEER_PROTOCOL else "",
        job=text_at(found, "jobId"),
        switched_at=_seconds(found.get("sessionSince")),
        prompted_at=_seconds(found.get("promptedAt")),
        domain=text_at(found, "pidDomain"),
    )


class Listings:
    """Cheap enough for the event loop: one `stat` and one look at the process for each running program."""

    def __init__(self) -> None:
        self._files = FileCache(lambda path: parse(transcripts.read(path)))
        self._last: dict[str, Listing] = {}

    def all(self, config: Path) -> list[Listing]:
        """Dead ones too."""
        try:
            paths = [entry.path for entry in os.scandir(config / "sessions") if entry.name.endswith(".json")]
        except (FileNotFoundError, NotADirectoryError):
            paths = []
        self._files.keep_only(paths)
        # A file caught while it is rewritten must not make its session look closed.
        self._last = {path: found for path in paths if (found := self._files.get(path) or self._last.get(path))}
        return list(self._last.values())

    def live(self, config: Path, session_id: str | None = None) -> list[Listing]:
        """The newest first: a user can open one session twice."""
        wanted = [each for each in self.all(config) if session_id in (None, each.session_id)]
        return sorted((each for each in wanted if each.process.is_alive()), key=lambda each: -each.process.listed_at)

    def elsewhere(self, config: Path) -> set[str]:
        """Sessions listed by a container or machine that shares this home, whose processes cannot be seen from here."""
        return {each.session_id for each in self.all(config) if not _is_local(each.domain)}


def _is_local(domain: str) -> bool:
    if sys.platform != "linux":
        return not domain.startswith("linux:")
    return not domain or all(part in domain for part in _own_domain())


@cache
def _own_domain() -> list[str]:
    parts = ["linux:"]
    with contextlib.suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/pid"))
        parts.append(Path("/etc/machine-id").read_text().strip())
    return parts


def _seconds(milliseconds: object) -> float:
    return milliseconds / 1000 if isinstance(milliseconds, int) and 0 < milliseconds < 2**53 else 0.0
