"""What Claude Code has stored: `projects/<folder>/<session id>.jsonl`, and the prompts in `history.jsonl`. Blocks."""

import contextlib
import os
import re
import threading
from pathlib import Path
from typing import NamedTuple

from axiowl.host import files
from axiowl.model import Json
from axiowl.providers import transcripts
from axiowl.providers.transcripts import BLOCK, FileCache, text_at

# Ids become file names and arguments, and a person can write any in the registry.
_SESSION_ID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_CLEAR = re.compile(r"\s*/(clear|new|reset)(\s|$)")


class Conversation(NamedTuple):
    title: str
    folder: str
    """Where the session was started. Empty if the file holds no conversation."""


def title_in(data: bytes) -> str:
    """The user's last title, else the model's."""
    for kind, key in (("custom-title", "customTitle"), ("ai-title", "aiTitle")):
        for found in transcripts.records_reversed(data, f'"{key}"'.encode()):
            if found.get("type") == kind and (title := text_at(found, key)):
                return title
    return ""


def origin_of(record: Json, key: str) -> str:
    """Who started a turn (`kind`) and with which `msg_id`. A message that joined a running turn is an attachment."""
    if record.get("type") == "user":
        return text_at(record, "origin", key)
    is_queued = text_at(record, "attachment", "type") == "queued_command"
    return text_at(record, "attachment", "origin", key) if is_queued else ""


def stored_mode(path: str) -> str:
    """The permission mode that was recorded last, with a turn or on exit."""
    modes = (text_at(found, "permissionMode") for found in transcripts.latest(path, b'"permissionMode"'))
    return next(filter(None, modes), "")


def was_typed_last(path: str) -> bool:
    """Whether a person has typed a turn since the last message from a peer."""
    kinds = (origin_of(found, "kind") for found in transcripts.latest(path, b'"origin"'))
    return next((kind for kind in kinds if kind in ("human", "peer")), "") == "human"


def _read(path: str) -> Conversation:
    # Claude Code appends the title again as the file grows, so only a session killed mid-turn needs the longer look.
    windows = ((-BLOCK, -1), (-8 * BLOCK, -1), (0, BLOCK))
    title = next(filter(None, (title_in(transcripts.read(path, *window)) for window in windows)), "")
    folder = next(filter(None, (text_at(found, "cwd") for found in transcripts.earliest(path, b'"cwd"'))), "")
    # Records follow the shell's `cd`, so the first is the one to trust, unless the file has moved, as to a worktree.
    if folder and not _is_filed_under(path, folder):
        recent = (text_at(found, "cwd") for found in transcripts.records(transcripts.read(path, -8 * BLOCK), b'"cwd"'))
        folder = next((each for each in recent if _is_filed_under(path, each)), folder)
    return Conversation(title, folder)


def _is_filed_under(path: str, folder: str) -> bool:
    """The name of a project's folder is lossy, and is cut at 200 characters."""
    return os.path.basename(os.path.dirname(path))[:200] == re.sub("[^A-Za-z0-9]", "-", folder)[:200]


class Store:
    def __init__(self) -> None:
        self._conversations = FileCache(_read)
        self._paths: dict[str, str] = {}
        self._cleared: set[str] = set()
        self._history: tuple[files.Stamp, int] = (None, 0)
        self._history_lock = threading.Lock()

    def known_path(self, session_id: str) -> str:
        """`path` without the search, at the cost of one `stat`."""
        known = self._paths.get(session_id, "")
        return known if os.path.exists(known) else ""

    def path(self, config: Path, session_id: str) -> str:
        """A session's transcript. Empty if it has none, as before its first turn."""
        if (known := self.known_path(session_id)) or not _SESSION_ID.fullmatch(session_id):
            return known
        candidates = (os.path.join(project, f"{session_id}.jsonl") for project in _entries(config / "projects"))
        if found := max(filter(os.path.exists, candidates), key=_changed_at, default=""):
            self._paths[session_id] = found
        return found

    def conversation(self, config: Path, session_id: str) -> Conversation | None:
        found = self._conversations.get(self.path(config, session_id))
        return found if found and found.folder else None

    def conversations(self, config: Path) -> dict[str, Conversation]:
        """By session id. Subagents' transcripts lie a level deeper, and are not sessions."""
        paths: dict[str, str] = {}
        for path in (path for project in _entries(config / "projects") for path in _entries(project)):
            session_id, suffix = os.path.splitext(os.path.basename(path))
            if suffix == ".jsonl" and _SESSION_ID.fullmatch(session_id):
                paths[session_id] = max(path, paths[session_id], key=_changed_at) if session_id in paths else path
        self._paths = dict(paths)
        self._conversations.keep_only(paths.values())
        return {key: found for key, path in paths.items() if (found := self._conversations.get(path)) and found.folder}

    def cleared(self, config: Path) -> frozenset[str]:
        """Sessions in which the last thing typed was /clear. Their own transcripts show no sign of it."""
        with self._history_lock:
            path, (before, offset) = config / "history.jsonl", self._history
            if (stamp := files.stamp(path)) != before:
                if not (stamp and before and stamp[0] == before[0]):
                    offset = 0
                prompts, offset = transcripts.since(path, offset)
                for prompt in prompts:
                    is_clear = _CLEAR.match(text_at(prompt, "display"))
                    (self._cleared.add if is_clear else self._cleared.discard)(text_at(prompt, "sessionId"))
                self._history = stamp, offset
            return frozenset(self._cleared)


def beside(path: str, changed_since: float) -> list[str]:
    """The transcripts of the same project, this one included, that were written to since then."""
    return [
        each
        for each in _entries(os.path.dirname(path))
        if each.endswith(".jsonl") and _changed_at(each) >= changed_since
    ]


def _entries(folder: str | Path) -> list[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return [entry.path for entry in os.scandir(folder)]
    return []


def _changed_at(path: str) -> float:
    stamp = files.stamp(path)
    return stamp[1] / 1e9 if stamp else 0.0
