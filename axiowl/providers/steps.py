"""What `setup` does for a vendor, as a list of steps that can each be checked, applied and undone."""

import sys
from pathlib import Path
from typing import NamedTuple, Protocol

from axiowl.host.paths import StateRoot

APPROVED_TOOLS = (
    "axiowl_send_message",
    "axiowl_ask",
    "axiowl_get_send_status",
    "axiowl_read_inbox",
    "axiowl_list_agents",
    "axiowl_whoami",
)
"""The messaging tools. Creating and renaming sessions stay behind the host's own approval."""


class Wiring(NamedTuple):
    root: StateRoot

    def command(self, *words: str) -> list[str]:
        """An `axiowl` command that reaches this state root from any folder and any trimmed environment."""
        return [sys.executable, "-P", "-m", "axiowl", "--home", self.root.path, *words]

    def mcp_server(self) -> dict[str, object]:
        """The two keys with which most vendors name a server."""
        program, *arguments = self.command("mcp")
        return {"command": program, "args": arguments}


class Step(Protocol):
    """Its methods raise `bad_file` for a file that cannot be parsed, and leave that file untouched."""

    @property
    def path(self) -> Path:
        """The file that it changes. `setup` backs this up first."""

    @property
    def summary(self) -> str:
        """A noun phrase: "the MCP server entry"."""

    async def is_done(self) -> bool:
        """It is in place, exactly as this version would write it."""

    async def is_present(self) -> bool:
        """Some of it is in place, from any version."""

    async def apply(self) -> None: ...

    async def undo(self) -> None: ...
