"""Where VS Code and its builds keep their user data, and the chats in it."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from axiowl.host.jsonc import Document, JsonError
from axiowl.providers import editors, transcripts
from axiowl.providers.copilot import store

PROGRAMS = ("code", "code-insiders", "codium", "code-server")
HOME_VARIABLES = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "APPDATA", "LOCALAPPDATA", store.HOME_VARIABLE)
_DESKTOP_NAMES = ("Code", "Code - Insiders", "VSCodium")
_EMPTY_WINDOW_CHATS = Path("User", "globalStorage", "emptyWindowChatSessions")


def usual_roots(home: Path, env: Mapping[str, str]) -> list[Path]:
    """The user data folders of a build started with no `--user-data-dir`. Others are learnt from their windows."""
    desktop = editors.data_home(home, env)
    if sys.platform == "win32":
        server = Path(env.get("LOCALAPPDATA") or home / "AppData" / "Local", "code-server", "Data")
    else:
        server = Path(env.get("XDG_DATA_HOME") or home / ".local" / "share", "code-server")
    return [*(desktop / name for name in _DESKTOP_NAMES), server]


def chat_folders(roots: Iterable[Path]) -> list[Path]:
    """One for each workspace, and one that all windows without a folder share."""
    return [
        folder
        for root in roots
        for folder in (*root.glob("User/workspaceStorage/*/chatSessions"), root / _EMPTY_WINDOW_CHATS)
    ]


def root_of(global_storage: str) -> Path:
    """From an extension's `<root>/User[/profiles/<id>]/globalStorage/<extension>`."""
    profile = Path(global_storage).parent.parent
    return (profile.parent.parent if profile.parent.name == "profiles" else profile).parent


def chat_folder_of(root: Path, storage: str) -> Path:
    """From an extension's `<workspace id>/<extension>`, which a window without a folder lacks."""
    if not storage:
        return root / _EMPTY_WINDOW_CHATS
    # While another extension host holds the workspace's lock, this one gets `<id>-1`; the chats stay in `<id>`.
    workspace = re.sub(r"(?<=.)-\d+$", "", Path(storage).parent.name)
    return root / "User" / "workspaceStorage" / workspace / "chatSessions"


def project_of(chat_folder: Path) -> str:
    """The local folder of a workspace, which the desktop builds note beside its chats."""
    return editors.folder_in(chat_folder.parent / "workspace.json")


def approves_all(root: Path) -> bool:
    """Whether the user's settings approve every tool. code-server obeys this setting, but hides it from extensions."""
    try:
        settings = Document(transcripts.read(root / "User" / "settings.json").decode("utf-8-sig", "replace"))
    except (OSError, JsonError):
        return False
    found = settings.find(("chat.tools.global.autoApprove",))
    return found is not None and settings.value(found) is True


def holds(folder: str, path: str) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
