"""What wires Antigravity to AxiOwl. The app, the IDE and agy share the MCP entry and the hooks."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from axiowl.model import Json
from axiowl.providers import ledger, transcripts
from axiowl.providers.antigravity import sidecar
from axiowl.providers.antigravity.store import CLI
from axiowl.providers.file_steps import JsonEntry, JsonItem, OwnFile
from axiowl.providers.hook_delivery import HOOK_TIMEOUT
from axiowl.providers.steps import APPROVED_TOOLS, Step, Wiring
from axiowl.providers.uris import local_path

_EVENTS = ("PreInvocation", "Stop")
"""Never PreToolUse: its answer changes permissions."""


def steps(wiring: Wiring, gemini: Path, has_cli: bool) -> list[Step]:
    config = gemini / "config"
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    hooks = {
        event: [
            {"type": "command", "command": join(wiring.command("hook", "antigravity", event)), "timeout": HOOK_TIMEOUT}
        ]
        for event in _EVENTS
    }
    found: list[Step] = [
        JsonEntry(config / "mcp_config.json", ("mcpServers", "axiowl"), wiring.mcp_server(), "the MCP server entry"),
        JsonEntry(config / "hooks.json", ("axiowl",), hooks, "the hooks"),
    ]
    for folder in ("", *_sidecar_folders(config)):
        found += sidecar_steps(wiring, gemini, folder)
    if has_cli:
        settings, keys = gemini / CLI / "settings.json", ("permissions", "allow")
        found += [JsonItem(settings, keys, f"mcp(axiowl/{tool})", f"approval of {tool}") for tool in APPROVED_TOOLS]
    return found


def sidecar_steps(wiring: Wiring, gemini: Path, folder: str) -> list[Step]:
    """With no folder, the sidecar that delivers. A new conversation gets its sidecar's workspace, so `create` adds
    one for each folder. None is granted anything: what needs approval is put to the user."""
    name = "axiowl" + (f"-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}" if folder else "")
    manifest: Json = {
        "command": sys.executable,
        "args": ["-P", "-m", sidecar.__name__, wiring.root.path, *([folder] if folder else [])],
        "restart_policy": "always",
        "display_name": f"AxiOwl {Path(folder).name}".strip(),
        "description": "Relays AxiOwl's messages. `axiowl setup --remove` deletes it.",
    }
    if folder:
        manifest["agent_permissions"] = {"workspace_uris": [Path(folder).as_uri()], "allows_user_interactions": True}
    config, summary = gemini / "config", f"the sidecar for {folder}" if folder else "the sidecar"
    return [
        OwnFile(config / "sidecars" / name / "sidecar.json", json.dumps(manifest, indent=2) + "\n", summary),
        JsonEntry(config / "config.json", ("sidecars", name), {"enabled": True}, f"the switch of {summary}", _is_on),
    ]


def _is_on(switch: object) -> bool:
    """The app adds its project's id to a sidecar's entry, which leaves it ours and in place."""
    return transcripts.value_at(switch, "enabled") is True


def _sidecar_folders(config: Path) -> list[str]:
    manifests = (ledger.read(path) or b"" for path in sorted(config.glob("sidecars/axiowl-*/sidecar.json")))
    listed = (
        transcripts.value_at(transcripts.record(data), "agent_permissions", "workspace_uris") for data in manifests
    )
    return [folder for uris in listed if isinstance(uris, list) and uris and (folder := local_path(str(uris[0])))]
