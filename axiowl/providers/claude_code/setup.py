"""Wiring Claude Code: one user-scope MCP server, and an allow rule for each messaging tool. It needs no hook."""

import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path

import anyio

from axiowl.errors import AxiOwlError
from axiowl.providers import transcripts
from axiowl.providers.base import Finding
from axiowl.providers.file_steps import JsonEntry, JsonItem
from axiowl.providers.steps import APPROVED_TOOLS, Step, Wiring

_LOCK_STALE_SECONDS = 10  # as Claude Code has it


class _StateEntry(JsonEntry):
    """A key in `.claude.json`, which running sessions rewrite, so it is edited under their lock.

    `claude mcp add` would do that too, but it adds keys of its own, and `claude mcp remove` does not take them out.
    """

    async def apply(self) -> None:
        async with _locked(self.path):
            await super().apply()

    async def undo(self) -> None:
        async with _locked(self.path):
            await super().undo()


def steps(config: Path, state_file: Path, wiring: Wiring) -> list[Step]:
    # Without alwaysLoad the model sees only the tools' names, until it searches for them.
    server = {"type": "stdio", **wiring.mcp_server(), "alwaysLoad": True}
    rules = [
        JsonItem(config / "settings.json", ("permissions", "allow"), f"mcp__axiowl__{tool}", f"the approval of {tool}")
        for tool in APPROVED_TOOLS
    ]
    return [_StateEntry(state_file, ("mcpServers", "axiowl"), server, "the MCP server entry"), *rules]


def findings(config: Path) -> list[Finding]:
    """From the user's settings alone: a project's or an administrator's may say the same."""
    path = config / "settings.json"
    inbound = transcripts.text_at(transcripts.document(path), "crossSessionInbound")
    if inbound not in ("hold", "refuse"):
        return []
    problem = f"Claude Code is set to {inbound} every message from another session."
    return [Finding(problem, f'To receive them, take "crossSessionInbound" out of {path}.')]


def is_trusted(state_file: Path, folder: str) -> bool:
    """Whether the user has accepted Claude Code's trust prompt for this very folder."""
    state = transcripts.document(state_file)
    return transcripts.value_at(state, "projects", Path(folder).as_posix(), "hasTrustDialogAccepted") is True


@contextlib.asynccontextmanager
async def _locked(path: Path) -> AsyncIterator[None]:
    lock, deadline = path.with_name(f"{path.name}.lock"), time.monotonic() + 2 * _LOCK_STALE_SECONDS
    while not _take(lock):
        if time.monotonic() > deadline:
            raise AxiOwlError("bad_file", f"{path} stays locked.", "Close Claude Code, then run this again.")
        await anyio.sleep(0.05)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock.rmdir()


def _take(lock: Path) -> bool:
    try:
        lock.mkdir()
    except FileExistsError:
        with contextlib.suppress(OSError):
            if time.time() - lock.stat().st_mtime > _LOCK_STALE_SECONDS:
                lock.rmdir()
        return False
    except OSError:
        pass  # a missing folder has no session to lock out, and the edit itself reports one that cannot be written
    return True
