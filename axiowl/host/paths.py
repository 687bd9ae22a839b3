"""Where the state root is, and what lies in it. Plain strings: the light processes cannot afford pathlib."""

import os
import sys


class StateRoot:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = os.path.abspath(os.path.expanduser(path or _default()))
        self.config = self.join("config.toml")
        self.database = self.join("outbox.db")
        self.agents = self.join("registry", "agents.tsv")
        self.nodes = self.join("registry", "nodes.tsv")
        self.endpoint = self.join("run", "endpoint")
        self.lock = self.join("run", "broker.lock")
        self.starting = self.join("run", "starting")
        self.broker_log = self.join("logs", "broker.log")
        self.installs = self.join("setup", "installs.json")

    def join(self, *parts: str) -> str:
        return os.path.join(self.path, *parts)

    def log(self, name: str) -> str:
        return self.join("logs", f"{name}.jsonl")

    def create(self) -> None:
        """Make the folders, for their owner alone."""
        os.makedirs(self.path, mode=0o700, exist_ok=True)
        if os.stat(self.path).st_mode & 0o077 and sys.platform != "win32":
            os.chmod(self.path, os.stat(self.path).st_mode & 0o700)
        for name in ("registry", "logs", "run", "setup"):
            os.makedirs(self.join(name), mode=0o700, exist_ok=True)


def _default() -> str:
    if home := os.environ.get("AXIOWL_HOME"):
        return home
    if sys.platform == "win32":
        return os.path.join(os.environ.get("LOCALAPPDATA") or r"~\AppData\Local", "AxiOwl")
    if state := os.environ.get("XDG_STATE_HOME"):
        return os.path.join(state, "axiowl")
    return os.path.join("~", ".axiowl")
