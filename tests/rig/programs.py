"""The real programs that tests drive, pinned, and installed on first use into a cache outside the checkout."""

import os
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

CACHE = Path(os.environ.get("AXIOWL_TEST_CACHE") or Path.home() / ".cache" / "axiowl-tests")
_INSTALLER_ENV = dict(os.environ)

NPM = {
    "codex": ["@openai/codex@0.177.4"],
    "claude": ["@anthropic-ai/claude-code@2.1.358"],
    "opencode": ["opencode-ai@1.19.5"],
    "copilot": ["@github/copilot@1.0.102"],
    "mcp-inspector": ["node@22", "@modelcontextprotocol/inspector@2.19"],
}
INSTALLERS = {}
"""Other programs: name -> (pin, function of an empty folder that installs there and leaves `bin/NAME`)."""


class Unavailable(Exception):
    pass


def run_installer(*command, cwd=None):
    if not shutil.which(command[0], path=_INSTALLER_ENV["PATH"]):
        raise Unavailable(f"{command[0]} is not installed")
    done = subprocess.run(command, env=_INSTALLER_ENV, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"{' '.join(map(str, command))} failed: {done.stderr[-500:]}")


def _npm(packages):
    def install(folder):
        (folder / "package.json").write_text("{}")
        run_installer("npm", "install", "--no-audit", "--no-fund", *packages, cwd=folder)
        (folder / "bin").symlink_to("node_modules/.bin")

    return packages[-1].rpartition("@")[2], install


def locate(name):
    """The path of a program. One that is not pinned here (tmux, sshd) must come with the system."""
    if name not in NPM and name not in INSTALLERS:
        if found := shutil.which(name, path=_INSTALLER_ENV["PATH"] + os.pathsep + "/usr/sbin"):
            return Path(found)
        raise Unavailable(f"{name} is not installed")
    pin, install = _npm(NPM[name]) if name in NPM else INSTALLERS[name]
    folder = CACHE / f"{name}-{pin}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not (folder / "installed").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            install(folder)
            (folder / "installed").touch()
    return folder / "bin" / name
