"""The `mcp_servers.axiowl` table in Codex's config.toml.

It is appended as text and cut out as text, so that the rest keeps every byte. Codex's own `config/batchWrite` turns
CRLF into LF, and `codex mcp add` cannot approve a tool.
"""

import contextlib
import tomllib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from axiowl.errors import AxiOwlError
from axiowl.model import Json
from axiowl.providers import ledger
from axiowl.providers.ledger import Notes
from axiowl.providers.steps import APPROVED_TOOLS, Wiring
from axiowl.providers.transcripts import value_at

_SERVERS, _NAME = "mcp_servers", "axiowl"


def table(wiring: Wiring) -> Json:
    return {
        **wiring.mcp_server(),
        # Codex gives a server almost no environment, and this one may have to start the broker.
        "env_vars": ["CODEX_HOME"],
        # Otherwise a real model has to search for the reply tool.
        "omit_tools_from": ["deferred"],
        "tools": {tool: {"approval_mode": "approve"} for tool in APPROVED_TOOLS},
    }


@dataclass(frozen=True)
class McpEntry:
    """Its notes are the text that it `added`, and whether it `made` the file. The name is ours, so whatever stood
    under it is replaced for good: it may hold keys, which the ledger must not."""

    path: Path
    wanted: Json
    reload: Callable[[], Awaitable[None]]
    summary: str = "the MCP server entry"

    async def is_done(self) -> bool:
        return self._is_wanted(self._entry(ledger.read(self.path)))

    async def is_present(self) -> bool:
        return bool(ledger.notes_on(self.path)) or self._serves_this_root(ledger.read(self.path))

    async def apply(self) -> None:
        ledger.apply(self.path, self._apply)
        await self.reload()

    async def undo(self) -> None:
        ledger.undo(self.path, self._undo)
        await self.reload()

    def _apply(self, data: bytes | None, notes: Notes) -> bytes | None:
        import tomlkit  # only setup pays for it

        if self._is_wanted(self._entry(data)):
            return data
        notes.setdefault("made", data is None)
        rest = self._without_entry(data or b"", notes)
        added = ("\n" if rest else "") + tomlkit.dumps({_SERVERS: {_NAME: self.wanted}})
        notes["added"] = added.replace("\n", "\r\n") if b"\r\n" in rest else added
        with contextlib.suppress(AxiOwlError):
            if self._entry(appended := rest + notes["added"].encode()) == self.wanted:
                return bytes(appended)
        # `mcp_servers = {...}` is closed to later tables.
        document: Any = tomlkit.parse(rest.decode())
        document[_SERVERS][_NAME] = _inline(self.wanted)
        return self._checked(rest, tomlkit.dumps(document).encode())

    def _undo(self, data: bytes | None, notes: Notes) -> bytes | None:
        # An entry for another state root was put there by a later setup, and is that one's to remove.
        rest = self._without_entry(data, notes) if data and self._serves_this_root(data) else data
        is_empty = notes.get("made") and not (rest or b"").strip()
        notes.clear()
        return None if is_empty else rest

    def _without_entry(self, data: bytes, notes: Notes) -> bytes:
        import tomlkit

        if self._entry(data) is None:
            return data
        with contextlib.suppress(AxiOwlError):
            if self._entry(cut := self._checked(data, data.replace(notes.get("added", "").encode(), b""))) is None:
                return cut
        document: Any = tomlkit.parse(data.decode())
        del document[_SERVERS][_NAME]
        return self._checked(data, tomlkit.dumps(document).encode())

    def _is_wanted(self, entry: Any) -> bool:
        """What the user has added stays, such as an approval that Codex saved for another of our tools."""
        return _holds(entry, self.wanted)

    def _serves_this_root(self, data: bytes | None) -> bool:
        arguments = value_at(self._entry(data), "args")
        return isinstance(arguments, list) and ledger.state_root().path in arguments

    def _entry(self, data: bytes | None) -> Any:
        return self._parse(data)[_SERVERS].get(_NAME)

    def _checked(self, old: bytes, new: bytes) -> bytes:
        """`new`, once it is known to differ from `old` in our table alone."""
        before, after = self._parse(old), self._parse(new)
        for settings in (before, after):
            settings[_SERVERS].pop(_NAME, None)
        if before != after:
            hint = f"Take [{_SERVERS}.{_NAME}] out by hand, then run this again."
            raise AxiOwlError("bad_file", f"{self.path} cannot be edited without changing other settings.", hint)
        return new

    def _parse(self, data: bytes | None) -> Json:
        try:
            settings = tomllib.loads((data or b"").decode("utf-8-sig"))
            if not isinstance(settings.setdefault(_SERVERS, {}), dict):
                raise ValueError(f"{_SERVERS} is not a table")
        except (ValueError, RecursionError) as error:
            raise AxiOwlError("bad_file", f"{self.path}: {error}.", "Correct that, then run this again.") from None
        return settings


def _holds(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return all(_holds(value_at(found, key), value) for key, value in wanted.items())
    return bool(found == wanted)


def _inline(value: Any) -> Any:
    import tomlkit

    if not isinstance(value, dict):
        return value
    made = tomlkit.inline_table()
    made.update({key: _inline(each) for key, each in value.items()})
    return made
