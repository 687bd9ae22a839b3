"""Copilot's session store: a folder for each session under `session-state/`. The CLI and VS Code both write there.

The layout is private; this is as Copilot CLI 1.0.102 has it. All of it blocks.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import psutil

from axiowl import envelope
from axiowl.model import Json
from axiowl.providers import transcripts
from axiowl.providers.session_ids import is_plain_id

HOME_VARIABLE = "COPILOT_HOME"
SESSION_VARIABLE = "COPILOT_AGENT_SESSION_ID"
_WORKSPACE_BYTES = 2**20
"""An unnamed session's name is its whole first prompt."""
_FIELD = re.compile(r"^(\w+):[ \t]*(.*(?:\n(?:[ \t].*)?$)*)", re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)")
_ESCAPES = dict(zip("0abtnvfreN_LP", "\0\a\b\t\n\v\f\r\x1b\x85\xa0\u2028\u2029", strict=True))
_LOCK = re.compile(r"inuse\.([0-9]{1,9})\.lock")


class Session(NamedTuple):
    session_id: str
    title: str
    folder: str
    client_name: str
    """The program that created it: `github/cli`, `vscode` or `vscode-agent-host`, among others."""
    has_turns: bool
    """Without one, it cannot be resumed once it is closed."""
    in_use: bool
    """Some process holds its lock. A terminal that resumed it takes the lock only with its first turn."""
    opened_at: float = 0.0
    """When a terminal opened it, unless that terminal has closed it since. It stays after a kill."""

    @property
    def is_editors(self) -> bool:
        return self.client_name.startswith("vscode")


def folder_of(home: Path, env: Mapping[str, str]) -> Path:
    """Copilot's own folder, on every OS."""
    return Path(env.get(HOME_VARIABLE) or home / ".copilot")


def parse_workspace(data: bytes) -> dict[str, str]:
    """The top-level scalars of `workspace.yaml`, in each of the styles that Copilot writes."""
    text = data.decode(errors="replace").replace("\r\n", "\n")
    return {key: _scalar(value.rstrip()) for key, value in _FIELD.findall(text)}


def _scalar(source: str) -> str:
    first, *rest = source.split("\n")
    if first.startswith(("|", ">")):
        return "\n".join(line.strip() for line in rest)
    text = " ".join([first, *map(str.strip, rest)])
    if text.startswith("'"):
        return text[1:].removesuffix("'").replace("''", "'")
    if text.startswith('"'):
        return _ESCAPE.sub(_unescape, text[1:].removesuffix('"')).encode(errors="replace").decode()
    return text


def _unescape(found: re.Match[str]) -> str:
    return chr(int(found[1][1:], 16)) if len(found[1]) > 1 else _ESCAPES.get(found[1], found[1])


def holds_message(events: Iterable[Json], text: str) -> bool:
    """Whether a user's turn starts with this text. A subagent's prompt is logged as one too, but names the agent."""
    return any(
        event.get("type") == "user.message"
        and not event.get("agentId")
        and transcripts.text_at(event, "data", "content").startswith(text)
        for event in events
    )


class Store:
    """Keep one for as long as the broker runs, since it caches. `folder` is what `folder_of` gives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sessions = os.path.join(folder, "session-state")
        self._workspaces = transcripts.FileCache(_read_workspace)
        self._openings = transcripts.FileCache(_read_openings)
        self._openings_file = os.path.join(folder, "open-sessions-state.json")

    def sessions(self) -> list[Session]:
        """Those that are open or can be resumed, whichever program created them."""
        try:
            names = os.listdir(self._sessions)
        except FileNotFoundError:
            names = []
        self._workspaces.keep_only({self._file(name, "workspace.yaml") for name in names})
        return [found for name in names if (found := self.session(name))]

    def session(self, session_id: str) -> Session | None:
        if not is_plain_id(session_id):
            return None
        try:
            names = os.listdir(os.path.join(self._sessions, session_id))
        except (FileNotFoundError, NotADirectoryError):
            return None
        locks = (self._file(session_id, name) for name in names if name.startswith("inuse."))
        has_turns, in_use = "events.jsonl" in names, any(map(_is_held, locks))
        fields = self._workspaces.get(self._file(session_id, "workspace.yaml"))
        if not fields or not (has_turns or in_use):
            return None
        opened_at = (self._openings.get(self._openings_file) or {}).get(session_id, 0.0)
        return Session(session_id, *fields, has_turns, in_use, opened_at)

    def events(self, session_id: str) -> str:
        """The path of a session's log."""
        return self._file(session_id, "events.jsonl")

    def used_own_provider(self, session_id: str) -> bool:
        """Whether the last model call went to a provider that its user brought, and not to GitHub."""
        events = transcripts.latest(self.events(session_id), b'"session.usage_record"')
        last = next((event for event in events if event.get("type") == "session.usage_record"), None)
        return transcripts.value_at(last, "data", "usage", "isByok") is True

    def _file(self, session_id: str, name: str) -> str:
        return f"{self._sessions}{os.sep}{session_id}{os.sep}{name}"


def _read_workspace(path: str) -> tuple[str, str, str]:
    fields = parse_workspace(transcripts.read(path, 0, _WORKSPACE_BYTES))
    title = fields.get("name") or fields.get("summary", "")
    if envelope.is_mail(title):
        title = ""  # its first prompt was mail, and a name goes into lists and logs
    return title[:1000], fields.get("cwd", ""), fields.get("client_name", "")


def _read_openings(path: str) -> dict[str, float]:
    openings = {}
    for session_id, entry in transcripts.document(path).items():
        with contextlib.suppress(ValueError, OverflowError, OSError):
            openings[session_id] = datetime.fromisoformat(transcripts.text_at(entry, "openedAt")).timestamp()
    return openings


def _is_held(lock: str) -> bool:
    """Lock files outlive a kill. Their owner keeps a `flock` on the `.hold` file beside each, where there is one."""
    if not (named := _LOCK.fullmatch(os.path.basename(lock))):
        return False
    if sys.platform != "win32":
        import fcntl

        try:
            with open(lock.removesuffix("lock") + "hold", "rb") as hold:
                fcntl.flock(hold, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            pass
        else:
            return False
    with contextlib.suppress(psutil.Error, OSError):
        # A process that is younger than the lock has only reused the pid.
        return psutil.Process(int(named[1])).create_time() < os.stat(lock).st_mtime + 2
    return False
