"""Which threads a terminal has left for another, by `/clear`, `/new`, `/fork`, `/resume` or its command center.

Codex 0.177 marks neither thread, and treats all of these alike. But its log database names the connection that loaded
or rejoined each thread, so the order in which a terminal opened threads can be read later, with no broker running at
the time. That log is written about 10 s late and is pruned, so `presence` adds what it sees live, and the result is
kept in a file of ours. Every sign has a time, so they may come in any order: a thread is left until it is opened later.
"""

import contextlib
import json
import logging
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio import to_thread

from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.model import Json
from axiowl.providers import transcripts, vendor_db
from axiowl.providers.base import EdgeHost
from axiowl.providers.transcripts import text_at

log = logging.getLogger(__name__)

_LOG, _STATE = "logs_2.sqlite", "state_5.sqlite"
_TERMINALS = 1000
"""How many are remembered, the latest first. Nothing says when one has quit."""
_PAGE_END = "SELECT max(id) AS id FROM (SELECT id FROM logs WHERE id > ? ORDER BY id LIMIT 20000)"
_ROWS = """
    SELECT thread_id, process_uuid, ts + ts_nanos / 1e9 AS at, substr(feedback_log_body, 1, 600) AS line FROM logs
    WHERE id > ? AND id <= ? AND thread_id IS NOT NULL
    AND target IN ('codex_core::shell_snapshot', 'codex_app_server::request_processors::thread_lifecycle')
    ORDER BY id
"""
_LOADED = re.compile(
    r'app_server\.request\{[^}]*rpc\.method="thread/(?P<method>start|resume|fork)"'
    r'[^}]*connection_id=(?P<connection>\d+)[^}]*client_name="codex-tui"'
)
_REJOINED = re.compile(r"running thread resume .*ConnectionId\((?P<connection>\d+)\)")


class _Opening(NamedTuple):
    terminal: str
    thread_id: str
    at: float
    is_load: bool
    """Otherwise the thread was loaded already, and the client, which is not named, may be no terminal."""


class Departures:
    def __init__(self, host: EdgeHost, folder: Callable[[], Path]) -> None:
        self._host, self._folder = host, folder
        self._path = Path(host.root.join("run", "cleared", "codex.json"))
        self._left: dict[str, float] = {}
        self._opened: dict[str, float] = {}
        self._shown: dict[str, tuple[str, float]] = {}
        """For each terminal in the log, its last thread and when it opened that."""
        self._log_row, self._log_stamp, self._history_offset = 0, object(), 0
        self._is_restored = self._is_changed = False
        self._busy = anyio.Lock(fast_acquire=True)

    def __contains__(self, thread_id: str) -> bool:
        return thread_id in self._left

    def note_left(self, thread_id: str, at: float) -> None:
        if at > max(self._opened.get(thread_id, 0), self._left.get(thread_id, 0)):
            self._left[thread_id], self._is_changed = at, True

    def note_opened(self, thread_id: str, at: float) -> None:
        self._opened[thread_id] = max(at, self._opened.get(thread_id, 0))
        if at > self._left.get(thread_id, math.inf):
            del self._left[thread_id]
            self._is_changed = True

    @property
    def is_settled(self) -> bool:
        """Whether what is known here and what is in our file agree."""
        return self._is_restored and not self._is_changed

    async def catch_up(self) -> None:
        """Read what Codex has written since the last call, and save what has been learnt."""
        async with self._busy:
            if not self._is_restored:
                self._restore(await to_thread.run_sync(transcripts.document, self._path))
            try:
                await self._read_history()
                await self._read_log()
            except (AxiOwlError, OSError) as error:  # a damaged diagnostic file must not stop all mail
                log.warning("Codex's record of the threads that its terminals opened is unreadable: %s", error)
            if self._is_changed:
                self._is_changed = False
                kept = {"left": self._left, "shown": self._shown, "log_row": self._log_row}
                with anyio.CancelScope(shield=True):
                    await to_thread.run_sync(self._save, json.dumps(kept).encode())

    def _restore(self, kept: Json) -> None:
        self._is_restored = True
        with contextlib.suppress(KeyError, AttributeError, TypeError, ValueError):  # the log is then read afresh
            for terminal, (thread_id, at) in kept["shown"].items():
                self.note_opened(thread_id, at)
                self._shown[terminal] = thread_id, at
            for thread_id, at in kept["left"].items():
                self.note_left(thread_id, at)
            self._log_row = int(kept["log_row"])

    def _save(self, data: bytes) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            files.replace(self._path, data)
        except OSError as error:
            log.warning("%s cannot be written: %s", self._path, error)

    async def _read_history(self) -> None:
        """A prompt that was typed in a thread proves that it was open."""
        path = self._folder() / "history.jsonl"
        if transcripts.size(path) != self._history_offset:
            prompts, self._history_offset = await to_thread.run_sync(transcripts.since, path, self._history_offset)
            for prompt in prompts:
                if isinstance(at := prompt.get("ts"), int):
                    self.note_opened(text_at(prompt, "session_id"), at)

    async def _read_log(self) -> None:
        """A page at a time, so that a caller who runs out of time on a large log leaves less for the next."""
        folder = Path(self._host.environment().get("CODEX_SQLITE_HOME") or self._folder())
        if (stamp := vendor_db.stamp(folder / _LOG)) == self._log_stamp:
            return
        while page := await to_thread.run_sync(_page, folder, self._log_row):
            self._log_row, openings = page
            for opening in openings:
                self._follow(opening)
        self._log_stamp = stamp

    def _follow(self, opening: _Opening) -> None:
        terminal, thread_id, at, is_load = opening
        if not is_load and terminal not in self._shown:
            return
        before, _ = self._shown.pop(terminal, (thread_id, at))
        # Codex loads a thread only when nobody has it, so a terminal that showed it has gone.
        others = [(key, shown) for key, shown in self._shown.items() if not (is_load and shown[0] == thread_id)]
        self._shown, self._is_changed = dict([*others[-_TERMINALS:], (terminal, (thread_id, at))]), True
        self.note_opened(thread_id, at)
        if all(shown != before for shown, _ in self._shown.values()):
            self.note_left(before, at)


def _page(folder: Path, after: int) -> tuple[int, list[_Opening]] | None:
    """The last row read and the openings up to it, or None at the end of the log."""
    path = folder / _LOG
    if not (last := _number(path, _PAGE_END, after)):
        is_replaced = _number(path, "SELECT max(id) AS id FROM logs") < after
        return (0, []) if is_replaced else None
    openings = []
    for row in vendor_db.query(path, _ROWS, [after, last]):
        line, thread_id = text_at(row, "line"), row["thread_id"]
        found = _LOADED.match(line) or _REJOINED.search(line)
        if found and _is_main(folder, thread_id, is_new=found.groupdict().get("method") == "start"):
            terminal = f"{row['process_uuid']}/{found['connection']}"
            openings.append(_Opening(terminal, thread_id, row["at"], found.re is _LOADED))
    return last, openings


def _number(path: Path, sql: str, *parameters: int) -> int:
    return next((row["id"] or 0 for row in vendor_db.query(path, sql, parameters)), 0)


def _is_main(folder: Path, thread_id: str, *, is_new: bool) -> bool:
    """A side chat or a subagent is shown beside its parent. A new thread is not saved until its first message."""
    rows = vendor_db.query(folder / _STATE, "SELECT thread_source FROM threads WHERE id = ?", [thread_id])
    return rows[0]["thread_source"] not in ("tui_side_chat", "subagent") if rows else is_new
