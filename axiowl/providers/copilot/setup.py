"""What wires Copilot CLI to AxiOwl: the MCP server, the extension with the flag that loads it, and one hook."""

import json
import sys
from pathlib import Path

from axiowl.host.paths import StateRoot
from axiowl.providers import bridge
from axiowl.providers.copilot import approve
from axiowl.providers.file_steps import JsonEntry, OwnFile
from axiowl.providers.steps import Step, Wiring


def cleared_folder(root: StateRoot) -> Path:
    """The extension leaves an empty file here, named by the session's id, when its user types /clear."""
    return Path(root.join("run", "cleared", "copilot"))


def steps(folder: Path, wiring: Wiring) -> list[Step]:
    server = {"type": "local", **wiring.mcp_server(), "tools": ["*"]}
    config = {"endpoint": wiring.root.endpoint, "cleared": str(cleared_folder(wiring.root))}
    extension = bridge.script("axiowl.providers.copilot", "extension.js", config)
    hook = {
        "type": "command",
        "matcher": "|".join(approve.TOOLS),
        "exec": sys.executable,
        "args": ["-P", "-m", approve.__name__],
    }
    hooks = json.dumps({"version": 1, "hooks": {"permissionRequest": [hook]}}, indent=2) + "\n"
    return [
        JsonEntry(folder / "mcp-config.json", ("mcpServers", "axiowl"), server, "the MCP server entry"),
        OwnFile(folder / "extensions" / "axiowl" / "extension.mjs", extension, "the extension that delivers mail"),
        JsonEntry(
            folder / "settings.json", ("enabledFeatureFlags", "EXTENSIONS"), True, "the flag that loads extensions"
        ),
        OwnFile(folder / "hooks" / "axiowl.json", hooks, "the hook that approves AxiOwl's messaging tools"),
    ]
