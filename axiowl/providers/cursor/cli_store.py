"""cursor-agent's chats, and the transcripts that it and the editor both write. Read-only, and all of it blocks."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from axiowl.model import Json
from axiowl.providers import transcripts, vendor_db
from axiowl.providers.session_ids import is_plain_id
from axiowl.providers.transcripts import text_at, value_at

HELD_WHILE_OPEN = r"/chats/[0-9a-f]{32}/([\w-]+)/store\.db$"


class CliChat(NamedTuple):
    place: str
    """`chats/<hash of its folder>/<id>`."""
    title: str
    folder: str
    hidden: bool
    """A subagent, or a chat that has had no turn."""
    created: float

    @property
    def resumes_in_its_folder(self) -> bool:
        """cursor-agent looks only under the hash of its real folder. Finding nothing, it silently starts an empty
        chat with the same id."""
        digest = hashlib.md5(os.fsencode(os.path.realpath(self.folder)), usedforsecurity=False).hexdigest()
        return Path(self.place).parent.name == digest and Path(self.place, "store.db").exists()


class Stored(NamedTuple):
    """What store.db says of a chat. Its row also holds an encryption key, which goes no further than this."""

    mode: str
    runs_everything: bool
    root: str


def places(home: Path, env: Mapping[str, str]) -> tuple[tuple[Path, ...], Path]:
    """Each folder that may hold chats, the one in use first; and the folder of transcripts."""
    chosen = [env.get("CURSOR_CONFIG_DIR"), (xdg := env.get("XDG_CONFIG_HOME")) and os.path.join(xdg, "cursor")]
    folders = dict.fromkeys([*(Path(folder) for folder in chosen if folder), home / ".cursor"])
    return tuple(folders), Path(env.get("CURSOR_DATA_DIR") or home / ".cursor") / "projects"


def chat_from(place: str, data: bytes) -> CliChat:
    meta = transcripts.record(data)
    hidden = not meta or bool(meta.get("isSubagent")) or meta.get("hasConversation") is False
    created = made if isinstance(made := meta.get("createdAtMs"), int | float) else 0
    return CliChat(place, text_at(meta, "title"), text_at(meta, "cwd"), hidden, created)


def stored_from(hexadecimal: str) -> Stored:
    meta: Json = {}
    with contextlib.suppress(ValueError):
        meta = transcripts.record(bytes.fromhex(hexadecimal))
    everything = meta.get("approvalMode") == "unrestricted" or meta.get("isRunEverything") is True
    return Stored(text_at(meta, "mode"), everything, text_at(meta, "subagentInfo", "rootParentAgentId"))


def user_text(line: Json) -> str:
    parts = value_at(line, "message", "content")
    if line.get("role") != "user" or not isinstance(parts, list):
        return ""
    return "\n".join(text_at(part, "text") for part in parts)


class CliStore:
    def __init__(self, folders: tuple[Path, ...], projects: Path) -> None:
        self.folders, self._projects = folders, projects
        self._metas = transcripts.FileCache(lambda path: chat_from(os.path.dirname(path), transcripts.read(path)))

    def chats(self, only: str = "") -> dict[str, CliChat]:
        """Where a wrong resume has made a second chat with the same id, the older one is the real one."""
        paths = [
            os.path.join(workspace, chat_id, "meta.json")
            for workspace in self._workspaces()
            for chat_id in ([only] if only else _names(workspace))
        ]
        if not only:
            self._metas.keep_only(paths)
        found = sorted(filter(None, map(self._metas.get, paths)), key=lambda chat: chat.created, reverse=True)
        return {os.path.basename(chat.place): chat for chat in found}

    def stored(self, place: str) -> Stored:
        rows = vendor_db.query(Path(place, "store.db"), "SELECT CAST(value AS TEXT) AS text FROM meta WHERE key = '0'")
        return stored_from(text_at(rows[0], "text") if rows else "")

    def root_of(self, chat_id: str) -> str:
        """The chat that started this subagent; empty for any other. Subagents may have no meta.json."""
        places = (os.path.join(workspace, chat_id) for workspace in self._workspaces())
        return next((self.stored(place).root for place in places if os.path.isdir(place)), "")

    def is_unrestricted(self, stored: Stored) -> bool:
        config = transcripts.document(self.folders[0] / "cli-config.json")
        no_approvals = stored.runs_everything or config.get("approvalMode") == "unrestricted"
        return no_approvals and value_at(config, "sandbox", "mode") != "enabled"

    def has_transcript(self, chat_id: str) -> bool:
        return bool(self._transcripts(chat_id))

    def _transcripts(self, chat_id: str) -> list[Path]:
        """The project's folder is named by a slug that cannot always be worked out, so look in each."""
        return list(self._projects.glob(f"*/agent-transcripts/{chat_id}/{chat_id}.jsonl"))

    def user_turns(self, chat_id: str, containing: str) -> Iterator[str]:
        for path in self._transcripts(chat_id):
            yield from map(user_text, transcripts.latest(path, containing.encode()))

    def _workspaces(self) -> list[str]:
        return [os.path.join(folder, "chats", name) for folder in self.folders for name in _names(folder / "chats")]


def _names(folder: str | Path) -> list[str]:
    try:
        return list(filter(is_plain_id, os.listdir(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return []
