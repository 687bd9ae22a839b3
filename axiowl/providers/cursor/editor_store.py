"""The editor's chats, read from its SQLite files. They reach gigabytes, so every query goes by key. All of it blocks.

Three generations of the index may be in use at once: a table (from about 3.12), one global key (from 3.0) and a key in
each workspace's own file. The newer wins, field by field. Any value may be TEXT, BLOB or NULL.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from axiowl.errors import AxiOwlError
from axiowl.model import Json
from axiowl.providers import editors, processes, vendor_db
from axiowl.providers.session_ids import is_plain_id
from axiowl.providers.transcripts import FileCache, record, text_at, value_at


class EditorChat(NamedTuple):
    title: str = ""
    folder: str = ""
    hidden: bool = False
    """Archived, a draft or a subagent."""
    parent: str = ""


def user_folder(home: Path, env: Mapping[str, str]) -> Path:
    return editors.data_home(home, env) / "Cursor" / "User"


def chat_from(header: object, folder: str = "") -> EditorChat:
    parent = text_at(header, "subagentInfo", "parentComposerId")
    hidden = bool(parent) or any(value_at(header, flag) for flag in ("isArchived", "isDraft", "isSubagent"))
    folder = text_at(header, "workspaceIdentifier", "uri", "fsPath") or folder
    return EditorChat(text_at(header, "name"), folder, hidden, parent)


def listed(index: Json) -> Iterator[tuple[str, object]]:
    headers = index.get("allComposers")
    return ((text_at(header, "composerId"), header) for header in (headers if isinstance(headers, list) else []))


class EditorStore:
    def __init__(self, user: Path) -> None:
        self.user = user
        self._database = user / "globalStorage" / "state.vscdb"
        self._folders = FileCache(editors.folder_in)
        self._indexes = vendor_db.Cache(self._read_index)

    def chats(self) -> dict[str, EditorChat]:
        found: list[tuple[str, EditorChat]] = []
        for database in self.user.glob("workspaceStorage/*/state.vscdb"):
            with contextlib.suppress(AxiOwlError):  # one damaged workspace must not hide the others
                found += self._indexes.get(database)
        merged: dict[str, EditorChat] = {}
        for chat_id, new in found + self._indexes.get(self._database):
            old = merged.get(chat_id, new)
            merged[chat_id] = new._replace(title=new.title or old.title, folder=new.folder or old.folder)
        return merged

    def parent_of(self, chat_id: str) -> str:
        """A subagent's header may be missing from the index, but its own data is saved before its first step."""
        return chat_from(self._value(self._database, "cursorDiskKV", f"composerData:{chat_id}")).parent

    def is_busy(self, chat_id: str) -> bool:
        return self._value(self._database, "cursorDiskKV", f"composerData:{chat_id}").get("status") == "generating"

    def user_turns(self, chat_id: str, containing: str) -> list[str]:
        sql = "SELECT CAST(value AS TEXT) AS text FROM cursorDiskKV WHERE key > ? AND key < ? AND instr(text, ?)"
        rows = vendor_db.query(self._database, sql, [f"bubbleId:{chat_id}:", f"bubbleId:{chat_id};", containing])
        bubbles = (record(row["text"].encode()) for row in rows)
        return [text_at(bubble, "text") for bubble in bubbles if bubble.get("type") == 1]

    def is_running(self) -> bool:
        """The editor's main process keeps the global file open."""
        if not self._database.exists():
            return False
        database = self._database.resolve()
        return any(database in processes.held_files(process) for process in processes.named("cursor"))

    def _read_index(self, database: Path) -> list[tuple[str, EditorChat]]:
        chats = self._read_global() if database == self._database else self._read_workspace(database)
        return [chat for chat in chats if is_plain_id(chat[0])]

    def _read_workspace(self, database: Path) -> Iterator[tuple[str, EditorChat]]:
        for chat_id, header in listed(self._value(database, "ItemTable", "composer.composerData")):
            yield chat_id, chat_from(header, self._folder(database.parent.name))

    def _read_global(self) -> Iterator[tuple[str, EditorChat]]:
        for chat_id, header in listed(self._value(self._database, "ItemTable", "composer.composerHeaders")):
            yield chat_id, chat_from(header)
        if not vendor_db.columns(self._database, "composerHeaders"):
            return
        sql = "SELECT composerId, workspaceId, isArchived, isSubagent, CAST(value AS TEXT) AS text FROM composerHeaders"
        rows = vendor_db.query(self._database, sql)
        folders = {name: self._folder(name) for name in {text_at(row, "workspaceId") for row in rows}}
        for row in rows:
            header = record(text_at(row, "text").encode()) | row
            yield text_at(row, "composerId"), chat_from(header, folders[text_at(row, "workspaceId")])

    def _folder(self, workspace_id: str) -> str:
        if not is_plain_id(workspace_id):
            return ""
        return self._folders.get(self.user / "workspaceStorage" / workspace_id / "workspace.json") or ""

    @staticmethod
    def _value(database: Path, table: str, key: str) -> Json:
        rows = vendor_db.query(database, f"SELECT CAST(value AS TEXT) AS text FROM {table} WHERE key = ?", [key])
        return record(text_at(rows[0], "text").encode()) if rows else {}
