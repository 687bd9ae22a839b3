"""What editors of one lineage have in common: where their data lies, and how they note a workspace's folder."""

import sys
from collections.abc import Mapping
from pathlib import Path

from axiowl.providers import transcripts
from axiowl.providers.uris import local_path


def data_home(home: Path, env: Mapping[str, str]) -> Path:
    """The folder in which each desktop build has one of its own."""
    if sys.platform == "win32":
        return Path(env.get("APPDATA") or home / "AppData" / "Roaming")
    if sys.platform == "darwin":
        return home / "Library" / "Application Support"
    return Path(env.get("XDG_CONFIG_HOME") or home / ".config")


def folder_in(workspace_file: str | Path) -> str:
    """The local folder that a `workspace.json` names, if any. It blocks."""
    return local_path(transcripts.text_at(transcripts.document(workspace_file), "folder"))
