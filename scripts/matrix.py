"""Install AxiOwl in each way that the docs offer, and run the core suite on the ends of what pyproject.toml allows.

.venv/bin/python scripts/matrix.py            every row
.venv/bin/python scripts/matrix.py ROW...     pip-wheel pip-git uv-wheel uv-git oldest-python newest-python floors

It needs Linux or macOS, the `test` extra, git and micromamba. The git rows install the last commit.
"""

import json
import subprocess
import sys
import tempfile
import tomllib
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.rig import programs, stand_ins, wheels
from tests.rig.home import Home
from tests.rig.programs import run_installer

UV = (sys.executable, "-m", "uv")
PROJECT = tomllib.loads((wheels.CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
OLDEST = PROJECT["requires-python"].removeprefix(">=")


def source(kind, folder):
    return wheels.build(folder / "build") if kind == "wheel" else f"git+{wheels.CHECKOUT.as_uri()}"


def with_pip(kind, folder):
    run_installer(sys.executable, "-m", "venv", folder / "venv")
    run_installer(str(folder / "venv" / "bin" / "pip"), "install", "--no-compile", source(kind, folder))
    return first_use(folder / "venv" / "bin" / "axiowl")


def with_uv_tool(kind, folder):
    places = (f"UV_TOOL_DIR={folder / 'tools'}", f"UV_TOOL_BIN_DIR={folder / 'bin'}")
    run_installer("env", *places, *UV, "tool", "install", "--python", sys.executable, source(kind, folder))
    return first_use(folder / "bin" / "axiowl")


def first_use(program):
    with Home() as home:
        home.command = [program]
        home.send("mailbox", "hello")
        assert home.json("inbox")["body"] == "hello"
        for name in ("opencode", "copilot", "claude"):
            stand_ins.install(home, name)
        assert [vendor["state"] for vendor in home.lines("setup", "--yes")].count("changed") >= 3
        home.run("setup", "--remove", "--yes")
    return "send, inbox, setup and setup --remove"


def core_suite(python, resolution, folder):
    run_installer("micromamba", "create", "-y", "-c", "conda-forge", "-p", folder / "python", python)
    run_installer(*UV, "venv", "--python", folder / "python" / "bin" / "python", folder / "venv")
    interpreter = folder / "venv" / "bin" / "python"
    pip, direct = (*UV, "pip", "install", "--python", interpreter), PROJECT["dependencies"]
    direct = [*direct, *PROJECT["optional-dependencies"]["nats"]]
    run_installer(*pip, "--resolution", resolution, *direct)
    run_installer(*pip, wheels.build(folder / "build"), *wheels.TEST_TOOLS, "hypothesis")
    listed = json.loads(subprocess.check_output([*UV, "pip", "list", "-q", "--python", interpreter, "--format=json"]))
    ours = (
        each for each in listed if any(wanted.startswith((f"{each['name']}>", f"{each['name']}[")) for wanted in direct)
    )
    version = subprocess.check_output([interpreter, "--version"], text=True).strip()
    # The core suite alone would never load asyncssh, nats or websockets.
    subprocess.run([interpreter, "-c", IMPORT_ALL], cwd=folder, check=True)
    suite = wheels.copy_suite(folder / "suite")
    subprocess.run([interpreter, "-m", "pytest", "-q", *wheels.CORE_SUITE, *LIBRARY_TESTS], cwd=suite, check=True)
    return ", ".join([version, *(f"{each['name']} {each['version']}" for each in ours)])


IMPORT_ALL = """
import axiowl, importlib, pkgutil
for module in pkgutil.walk_packages(axiowl.__path__, "axiowl."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""
LIBRARY_TESTS = ["tests/providers/test_codex_wiring.py", "tests/test_top.py"]
"""They use tomlkit, websockets and rich."""
ROWS = {
    "pip-wheel": partial(with_pip, "wheel"),
    "pip-git": partial(with_pip, "git"),
    "uv-wheel": partial(with_uv_tool, "wheel"),
    "uv-git": partial(with_uv_tool, "git"),
    "oldest-python": partial(core_suite, f"python={OLDEST}", "highest"),
    "newest-python": partial(core_suite, "python", "highest"),
    "floors": partial(core_suite, f"python={OLDEST}", "lowest-direct"),
}


def passes(name):
    programs.CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="matrix-", dir=programs.CACHE) as folder:
        try:
            print(f"{name}: passed: {ROWS[name](Path(folder))}", flush=True)
        except (AssertionError, programs.Unavailable, subprocess.CalledProcessError) as error:
            print(f"{name}: FAILED: {error}", flush=True)
            return False
    return True


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= ROWS.keys():
        sys.exit(__doc__)
    results = [passes(name) for name in sys.argv[1:] or ROWS]
    sys.exit(not all(results))
