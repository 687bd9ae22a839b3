"""Building the package as a release would, and running its tests against an installed copy."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
_CORE = ("portability", "login", "state_roots", "mailbox", "refusals", "lanes", "registry", "client", "mcp")
CORE_SUITE = [f"tests/test_{name}.py" for name in _CORE]
"""The tests that need no vendor's program, and so run on every OS."""
TEST_TOOLS = ("pytest", "pytest-timeout")


def copy(folder, *names):
    """Copy parts of the checkout into a fresh folder."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name in names:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(CHECKOUT / name, folder / name)
    return folder


def copy_suite(folder):
    """With no `axiowl` folder beside them, the tests can only import the installed package."""
    return copy(folder, "tests", "pyproject.toml")


def build(folder, version=None):
    """A wheel of the working tree, built in `folder` with no network. `version` makes it a later release."""
    copy(folder, "axiowl", "migrations", "pyproject.toml", "README.md")
    if version:
        face = folder / "axiowl" / "__init__.py"
        face.write_text(re.sub(r'__version__ = ".*"', f'__version__ = "{version}"', face.read_text("utf-8")), "utf-8")
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    (wheel,) = (folder / "dist").glob("*.whl")
    return wheel
