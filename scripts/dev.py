"""Work from a checkout on a machine that has only Python. The first run makes .venv and installs into it.

python3 scripts/dev.py demo              send a message through the built-in mailbox, and show it arriving
python3 scripts/dev.py test [ARGS]       the tests; ARGS go to pytest
python3 scripts/dev.py lint              ruff, mypy and import-linter
python3 scripts/dev.py bench NAME [ARGS] one of the programs in bench/
"""

import hashlib
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
VENV = CHECKOUT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")


def run(program, *words, **options):
    if status := subprocess.run([SCRIPTS / program, *words], cwd=CHECKOUT, **options).returncode:
        sys.exit(status)


def install(extra=""):
    digest = hashlib.sha256((CHECKOUT / "pyproject.toml").read_bytes()).hexdigest()[:12]
    if not (stamp := VENV / f"installed-{extra}-{digest}").exists():
        print("Installing into .venv ...", file=sys.stderr, flush=True)
        if not SCRIPTS.exists():
            venv.create(VENV, with_pip=True)
        run(
            "python", "-m", "pip", "install", "-q", "--disable-pip-version-check", "-e", f".[{extra}]" if extra else "."
        )
        stamp.touch()


def demo():
    install()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        send = ["send", "--from", "mailbox", "--to", "mailbox", "--body", "Hello from AxiOwl"]
        for words in (send, ["inbox"], ["broker", "stop"]):
            print("\n$ axiowl", subprocess.list2cmdline(words), flush=True)
            run("axiowl", *words, env=os.environ | {"AXIOWL_HOME": root})


def test(*words):
    install("test")
    run("python", "-m", "pytest", *(words or ["-q", "-n", "3", "--dist", "worksteal", "--durations", "10"]))


def lint():
    install("lint,test")
    run("ruff", "check")
    run("ruff", "format", "--check")
    for platform in ("linux", "win32", "darwin"):
        run("mypy", "--platform", platform)
    run("lint-imports")


def bench(name, *words):
    install("test")
    run("python", "-m", f"bench.{name}", *words)


if __name__ == "__main__":
    commands = {"demo": demo, "test": test, "lint": lint, "bench": bench}
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("AxiOwl needs Python 3.11 or later.")
    if not sys.argv[1:] or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
