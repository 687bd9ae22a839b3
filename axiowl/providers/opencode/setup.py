"""What wires OpenCode to AxiOwl: two plugins. The first adds the MCP server, so `opencode.json` is never edited."""

from collections.abc import Mapping
from pathlib import Path

from axiowl.host.paths import StateRoot
from axiowl.providers import bridge
from axiowl.providers.file_steps import JsonItem, OwnFile
from axiowl.providers.steps import APPROVED_TOOLS, Step, Wiring

SESSION_VARIABLE = "OPENCODE_SESSION_ID"
"""The plugin sets it in each shell that a session starts."""
_SCREEN = "axiowl-screen.js"


def cleared_folder(root: StateRoot) -> Path:
    """The screen plugin keeps an empty file here, named by the session's id, from /clear until it is shown again."""
    return Path(root.join("run", "cleared", "opencode"))


def steps(home: Path, env: Mapping[str, str], wiring: Wiring) -> list[Step]:
    folder = Path(env.get("XDG_CONFIG_HOME") or home / ".config") / "opencode"  # on Windows and macOS too
    endpoint = {"endpoint": wiring.root.endpoint}
    config = {"command": wiring.command("mcp"), "approved": APPROVED_TOOLS, "sessionVariable": SESSION_VARIABLE}
    plugin = bridge.script("axiowl.providers.opencode", "plugin.js", endpoint | config)
    cleared = {"cleared": str(cleared_folder(wiring.root))}
    screen = bridge.script("axiowl.providers.opencode", "screen.js", endpoint | cleared)
    # The screen plugin stays out of plugins/, which is for server plugins. A list in tui.jsonc adds to this one.
    return [
        OwnFile(folder / "plugins" / "axiowl.js", plugin, "the plugin that delivers mail and adds the MCP server"),
        OwnFile(folder / _SCREEN, screen, "the plugin that reports which session is on screen"),
        JsonItem(folder / "tui.json", ("plugin",), f"./{_SCREEN}", "the entry that loads the screen plugin"),
    ]
