"""What an app server says about its threads, as records. Codex calls a session a thread."""

import re
from collections.abc import AsyncIterator
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from anyio import to_thread

from axiowl.host import files
from axiowl.model import Json
from axiowl.providers.rpc import Rpc, RpcError
from axiowl.providers.transcripts import FileCache, since, text_at, value_at

_APP_ORIGINATOR = re.compile("desktop|vscode", re.IGNORECASE)
"""`source` cannot tell: it is "vscode" for a plain terminal too."""
_LISTED = {"useStateDbOnly": True, "modelProviders": [], "sourceKinds": ["cli", "vscode", "exec", "appServer"]}
NAMES = "session_index.jsonl"
_PAGE = 100
"""The most that Codex gives."""
_PREVIEW_CHARACTERS = 60


class Status(Enum):
    """In the server that answered. A thread that is open in another process is UNLOADED."""

    UNLOADED = auto()
    IDLE = auto()
    BUSY = auto()
    ASKING = auto()
    """Its turn waits for an approval or an answer from its user."""


class Thread(NamedTuple):
    id: str
    provider: str
    title: str
    folder: str
    status: Status
    rollout: str
    """The path of its transcript."""
    model_provider: str
    is_root: bool
    """Neither a subagent nor one of the throwaway threads that write titles."""
    is_side_chat: bool

    @property
    def is_archived(self) -> bool:
        return "archived_sessions" in Path(self.rollout).parts


class Turn(NamedTuple):
    id: str
    is_interrupted: bool
    """Also true of a turn that is running in another process, which alone has not `ended`."""
    ended: bool


def status_of(holder: object) -> Status:
    match text_at(holder, "status", "type"):
        case "active":
            return Status.ASKING if value_at(holder, "status", "activeFlags") else Status.BUSY
        case "idle" | "systemError":  # a thread whose last turn failed takes the next as usual
            return Status.IDLE
    return Status.UNLOADED


def parse(row: object) -> Thread:
    return Thread(
        id=text_at(row, "id"),
        provider="codex" if _APP_ORIGINATOR.search(text_at(row, "originator")) else "codex_cli",
        title=text_at(row, "name") or text_at(row, "preview").strip().partition("\n")[0][:_PREVIEW_CHARACTERS],
        folder=text_at(row, "cwd"),
        status=status_of(row),
        rollout=text_at(row, "path"),
        model_provider=text_at(row, "modelProvider"),
        is_root=not (value_at(row, "parentThreadId") or value_at(row, "ephemeral")),
        is_side_chat=bool(value_at(row, "attachedToThreadId")),
    )


def says(error: RpcError, *phrases: str) -> bool:
    """Nearly every error has the code -32600, so only its text tells them apart."""
    return any(phrase in error.message for phrase in phrases)


async def read(rpc: Rpc, thread_id: str) -> Thread | None:
    try:
        return parse(value_at(await rpc.call("thread/read", {"threadId": thread_id}), "thread"))
    except RpcError as error:
        if says(error, "thread not loaded", "no rollout found", "invalid thread id"):
            return None
        raise


class Catalog:
    """All root threads that are not archived.

    Codex's list leaves out a thread that has had no message yet. Such a thread is found while it is loaded, or, once
    it has a name and so lasts, in Codex's private index of names.
    """

    def __init__(self) -> None:
        self._named = FileCache(lambda path: {text_at(record, "id") for record in since(path).records})
        self._gone: set[str] = set()
        self._stamps: list[files.Stamp] = []
        self._listed: dict[str, Thread] = {}

    async def every(self, rpc: Rpc, codex_home: Path) -> list[Thread]:
        found = dict(await self._stored(rpc, codex_home))
        named = await to_thread.run_sync(self._named.get, codex_home / NAMES) or set()
        loaded = {each async for each in _rows(rpc, "thread/loaded/list", {}) if isinstance(each, str)}
        for thread_id in (named - self._gone - found.keys()) | loaded:
            if (thread := await read(rpc, thread_id)) and not thread.is_archived:
                found[thread_id] = thread
            else:
                self._gone.add(thread_id)
        return [thread for thread in found.values() if thread.is_root]

    async def _stored(self, rpc: Rpc, codex_home: Path) -> dict[str, Thread]:
        """Each as if it were not loaded. Listed again once Codex's database has changed, or if that is elsewhere."""
        logs = list(codex_home.glob("state_*.sqlite-wal"))
        stamps = [files.stamp(path) for path in (*logs, codex_home / NAMES)]
        if not logs or stamps != self._stamps:
            listed = [parse(row)._replace(status=Status.UNLOADED) async for row in _rows(rpc, "thread/list", _LISTED)]
            self._stamps, self._listed = stamps, {thread.id: thread for thread in listed if thread.id}
        return self._listed


async def queue(rpc: Rpc, thread_id: str) -> dict[str, str]:
    """Codex's id for each queued message, by the id that its sender gave it, first in line first."""
    rows = _rows(rpc, "thread/queue/list", {"threadId": thread_id})
    return {text_at(row, "clientUserMessageId"): text_at(row, "id") async for row in rows}


async def last_turns(rpc: Rpc, thread_id: str, count: int) -> list[Turn]:
    """The newest first."""
    turns = []
    async for row in _turns(rpc, thread_id, "notLoaded", count):
        turns.append(Turn(text_at(row, "id"), text_at(row, "status") == "interrupted", bool(row.get("completedAt"))))
        if len(turns) == count:
            break
    return turns


async def has_message(rpc: Rpc, thread_id: str, message_id: str, *, after_turn: str, mid_turn: bool) -> bool:
    """Whether a message is in the transcript. A turn's summary holds only the message that started it."""
    async for row in _turns(rpc, thread_id, "full" if mid_turn else "summary", 2):
        if text_at(row, "id") == after_turn:
            break
        if any(text_at(item, "clientId") == message_id for item in _list_at(row, "items")):
            return True
    return False


async def _turns(rpc: Rpc, thread_id: str, view: str, page: int) -> AsyncIterator[Json]:
    try:
        async for row in _rows(rpc, "thread/turns/list", {"threadId": thread_id, "itemsView": view, "limit": page}):
            if isinstance(row, dict):
                yield row
    except RpcError as error:
        if not says(error, "not materialized"):
            raise


async def _rows(rpc: Rpc, method: str, query: Json) -> AsyncIterator[Any]:
    cursor = None
    while cursor != "":
        page = await rpc.call(method, {"limit": _PAGE, "cursor": cursor, **query})
        for row in _list_at(page, "data"):
            yield row
        cursor = text_at(page, "nextCursor")


def _list_at(holder: object, key: str) -> list[Any]:
    return found if isinstance(found := value_at(holder, key), list) else []
