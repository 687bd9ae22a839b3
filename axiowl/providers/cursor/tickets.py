"""Cursor puts no chat id in an MCP call. Our preToolUse hook knows it, and adds a single-use ticket to the arguments.

Tickets are files, because a call may wait hours at an approval and outlive the broker that issued its ticket. A spent
ticket is honoured once more only by a later broker, for the same call on the same pipe: that is the pipe repeating a
call which the restart cut off. A file is named by its ticket's hash.
"""

import contextlib
import hashlib
import json
import secrets
import time
from pathlib import Path

from axiowl.host.paths import StateRoot
from axiowl.providers import transcripts
from axiowl.providers.base import ToolCall

ARGUMENT = "axiowl_ticket"
_LIFE_SECONDS = 86_400
_SWEEP_SECONDS = 3_600


class Tickets:
    def __init__(self, root: StateRoot) -> None:
        self._folder = Path(root.join("run", "cursor-tickets"))
        self._broker = secrets.token_hex(8)
        self._swept = 0.0

    def issue(self, chat_id: str, tool: str) -> str:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if time.time() - self._swept > _SWEEP_SECONDS:
            self._sweep()
        ticket = secrets.token_urlsafe(24)
        self._path(ticket).write_text(json.dumps({"chat": chat_id, "tool": tool}), "ascii")
        return ticket

    def redeem(self, call: ToolCall) -> str:
        """The chat that made this call, or an empty string. It must not yield between the check and the spending."""
        path = self._path(call.arguments.get(ARGUMENT))
        issued = transcripts.document(path)
        use = _digest([call.caller.pid, call.arguments])
        if issued.get("tool") != call.tool or issued.get("spent_in") == self._broker or issued.get("use", use) != use:
            return ""
        path.write_text(json.dumps(issued | {"spent_in": self._broker, "use": use}), "ascii")
        return transcripts.text_at(issued, "chat")

    def _path(self, ticket: object) -> Path:
        return self._folder / _digest(ticket)

    def _sweep(self) -> None:
        self._swept = time.time()
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if self._swept - path.stat().st_mtime > _LIFE_SECONDS:
                    path.unlink()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=dict).encode()).hexdigest()
