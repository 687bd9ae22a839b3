"""Antigravity's conversations: an index in SQLite and a transcript for each. Read-only, and all of it blocks.

Each surface has its own data folder under `.gemini`. An index may also list another surface's conversations.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from axiowl import envelope
from axiowl.model import Json
from axiowl.providers import transcripts, vendor_db
from axiowl.providers.session_ids import is_plain_id
from axiowl.providers.transcripts import text_at
from axiowl.providers.uris import local_path

APP, CLI = "antigravity", "antigravity-cli"
SURFACES = (APP, "antigravity-ide", CLI)
HELD_WHILE_OPEN = r"/antigravity-cli/presence/([\w-]+)\.lock$"
_COLUMNS = {"conversation_id", "title", "preview", "workspace_uris", "status", "killed", "project_id"}
_COLUMNS |= {"parent_conversation_id", "app_data_dir"}
_PREVIEW_CHARACTERS = 60


class Conversation(NamedTuple):
    id: str
    surface: str
    title: str = ""
    folder: str = ""
    running: bool = False
    """As last written: a killed host leaves it set."""
    project: str = ""
    parent: str = ""

    @property
    def is_from_sdk(self) -> bool:
        """The SDK writes into the app's folder too, with ids of 32 hex digits. Only its own script can prompt those."""
        return bool(re.fullmatch(r"[0-9a-f]{32}", self.id))


def conversation_from(row: Json, surface: str) -> Conversation:
    uris = transcripts.record(b'{"all":%s}' % text_at(row, "workspace_uris").encode()).get("all")
    first = uris[0] if isinstance(uris, list) and uris and isinstance(uris[0], str) else ""
    preview = text_at(row, "preview")
    # A preview is the first prompt, which may be a relayed message: no name, and no text for a list or a log.
    title = text_at(row, "title") or ("" if preview.startswith(envelope.HEADING) else preview[:_PREVIEW_CHARACTERS])
    return Conversation(
        text_at(row, "conversation_id"),
        named if (named := text_at(row, "app_data_dir")) in SURFACES else surface,
        title,
        local_path(first.encode(errors="replace").decode()),
        text_at(row, "status") not in ("", "CASCADE_RUN_STATUS_IDLE", "CASCADE_RUN_STATUS_UNSPECIFIED")
        and not row.get("killed"),
        text_at(row, "project_id"),
        text_at(row, "parent_conversation_id"),
    )


def incoming_text(step: Json) -> str:
    """What a step put before the model. Its own answers and tool results may quote a message without being one."""
    return text_at(step, "content") if step.get("type") in ("USER_INPUT", "SYSTEM_MESSAGE") else ""


def folders_in(history: bytes) -> dict[str, str]:
    lines = transcripts.records(history, b'"conversationId"')
    return {text_at(line, "conversationId"): text_at(line, "workspace") for line in lines}


class Store:
    def __init__(self, gemini: Path) -> None:
        self.gemini = gemini
        self._indexes = vendor_db.Cache(lambda index: self._rows(index.parent.name))
        self._history = transcripts.FileCache(lambda path: folders_in(transcripts.read(path)))

    def conversations(self) -> list[Conversation]:
        listed: dict[str, Conversation] = {}
        for surface in SURFACES:
            rows = self._indexes.get(self._index(surface))
            listed |= {found.id: found for found in rows if found.surface == surface or found.id not in listed}
        return self._placed([found for found in listed.values() if not found.parent])

    def find(self, conversation_id: str) -> Conversation | None:
        """Also finds a subagent, and a conversation that has a transcript but is not in an index."""
        if not is_plain_id(conversation_id):
            return None
        rows = [(row.surface != surface, row) for surface in SURFACES for row in self._rows(surface, conversation_id)]
        unlisted = (Conversation(conversation_id, surface) for surface in SURFACES)
        found = min(rows)[1] if rows else next((each for each in unlisted if self.transcript(each).exists()), None)
        return self._placed([found])[0] if found else None

    def transcript(self, conversation: Conversation) -> Path:
        """The short one cuts the middle out of long steps, so it serves only where there is no other."""
        logs = self.gemini / conversation.surface / "brain" / conversation.id / ".system_generated" / "logs"
        return full if (full := logs / "transcript_full.jsonl").exists() else logs / "transcript.jsonl"

    def incoming(self, conversation: Conversation, containing: str) -> Iterator[str]:
        """The last first. Compaction rewrites the file, so no offset into it stays good."""
        return map(incoming_text, transcripts.latest(self.transcript(conversation), containing.encode()))

    def ends_with_typed_turn(self, conversation: Conversation) -> bool:
        last = next(transcripts.latest(self.transcript(conversation)), {})
        return last.get("source") == "USER_EXPLICIT"

    def can_resume(self, conversation: Conversation) -> bool:
        """Given an id that it has no file for, agy prints a warning and starts a new conversation."""
        return any((self.gemini / CLI / "conversations").glob(f"{conversation.id}.[dp]b"))

    def cli_is_unrestricted(self) -> bool:
        settings = transcripts.document(self.gemini / CLI / "settings.json")
        return settings.get("toolPermission") == "always-proceed" and settings.get("enableTerminalSandbox") is not True

    def _placed(self, found: list[Conversation]) -> list[Conversation]:
        """agy often leaves the index's folder empty. Its prompt history and its list of latest ones have it."""
        if all(each.folder or each.surface != CLI for each in found):
            return found
        latest = transcripts.document(self.gemini / CLI / "cache" / "last_conversations.json")
        folders = {text_at(latest, folder): folder for folder in latest}
        folders |= self._history.get(self.gemini / CLI / "history.jsonl") or {}
        return [each._replace(folder=each.folder or folders.get(each.id, "")) for each in found]

    def _index(self, surface: str) -> Path:
        return self.gemini / surface / "conversation_summaries.db"

    def _rows(self, surface: str, only: str = "") -> list[Conversation]:
        wanted = _COLUMNS & vendor_db.columns(self._index(surface), "conversation_summaries")
        if "conversation_id" not in wanted:
            return []
        sql = f"SELECT {', '.join(wanted)} FROM conversation_summaries{' WHERE conversation_id = ?' if only else ''}"
        rows = vendor_db.query(self._index(surface), sql, [only] if only else [])
        return [found for row in rows if is_plain_id((found := conversation_from(row, surface)).id)]
