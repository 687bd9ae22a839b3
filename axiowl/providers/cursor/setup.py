"""What wires Cursor to AxiOwl. The editor and cursor-agent share the MCP entry and the hooks."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from axiowl.model import Json
from axiowl.providers import transcripts
from axiowl.providers.base import Finding
from axiowl.providers.file_steps import JsonEntry, JsonItem, value_in
from axiowl.providers.hook_delivery import HOOK_TIMEOUT
from axiowl.providers.steps import APPROVED_TOOLS, Step, Wiring

_HOOKS: dict[str, Json] = {
    "sessionStart": {},
    "beforeSubmitPrompt": {},
    "preToolUse": {"matcher": "^MCP:axiowl_"},
    # Cursor would stop after five follow-ups in a row. AxiOwl has its own loop brake.
    "stop": {"loop_limit": None},
}


@dataclass(frozen=True)
class _SchemaVersion(JsonEntry):
    """Cursor ignores a hooks.json that has no version, so ours stays while anyone else's hook needs it."""

    async def undo(self) -> None:
        hooks = _hooks_in(self.path)
        others = any(not _is_ours(hook) for listed in hooks.values() if isinstance(listed, list) for hook in listed)
        await super().undo()
        if others and not await self.is_done():
            self.leave_in_place()


def steps(wiring: Wiring, home: Path, cli_config: Path | None) -> list[Step]:
    hooks = home / ".cursor" / "hooks.json"
    found: list[Step] = [
        JsonEntry(home / ".cursor" / "mcp.json", ("mcpServers", "axiowl"), wiring.mcp_server(), "the MCP server entry"),
        _SchemaVersion(hooks, ("version",), 1, "the version that hooks need"),
    ]
    for event, options in _HOOKS.items():
        hook = {"command": _shell_line(wiring.command("hook", "cursor", event)), "timeout": HOOK_TIMEOUT, **options}
        found.append(JsonItem(hooks, ("hooks", event), hook, f"the {event} hook", _is_ours))
    if cli_config:
        keys = ("permissions", "allow")
        found += [JsonItem(cli_config, keys, f"Mcp(axiowl:{tool})", f"approval of {tool}") for tool in APPROVED_TOOLS]
    return found


def findings(home: Path) -> list[Finding]:
    path = home / ".cursor" / "hooks.json"
    return [
        Finding(
            f"{path} names the event {event!r}. One event that Cursor does not know turns off every hook in the file.",
            "Cursor's events start with a lower-case letter. Correct or remove that one.",
        )
        for event in _hooks_in(path)
        if not event[:1].islower()
    ]


def _hooks_in(path: Path) -> Json:
    hooks = value_in(path, ("hooks",))
    return hooks if isinstance(hooks, dict) else {}


def _is_ours(hook: object) -> bool:
    words = transcripts.text_at(hook, "command").replace("'", "")
    return " -m axiowl " in words and " hook cursor " in words


def _shell_line(command: list[str]) -> str:
    """On Windows Cursor runs it in PowerShell, and itself puts `&` before a quoted program."""
    if sys.platform == "win32":
        return " ".join("'" + word.replace("'", "''") + "'" for word in command)
    return shlex.join(command)
