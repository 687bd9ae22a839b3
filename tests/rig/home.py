"""A throwaway user: a home, a state root and an environment that holds nothing of the real one."""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil

from tests.rig import programs

SCRIPTS = sysconfig.get_path("scripts")
AXIOWL = (
    [shutil.which("axiowl", path=SCRIPTS)] if shutil.which("axiowl", path=SCRIPTS) else [sys.executable, "-m", "axiowl"]
)
_SYSTEM_VARIABLES = ("SYSTEMROOT", "COMSPEC", "PATHEXT", "WINEPREFIX", "WINEUSERNAME", "PYTHONPATH") * (os.name == "nt")
_WINDOWS_FOLDERS = {
    "USERPROFILE": "",
    "APPDATA": "AppData/Roaming",
    "LOCALAPPDATA": "AppData/Local",
    "TEMP": "tmp",
    "TMP": "tmp",
}


def until(check, timeout=30, what=None):
    """Poll until `check()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out after {timeout} s: {what() if callable(what) else what or check}")
        time.sleep(0.05)
    return value


def cut_network():
    """Leave this thread, and all that it starts, with loopback alone. Returns False where the OS will not."""
    if sys.platform != "linux" or not shutil.which("ip") or ctypes.CDLL(None).unshare(0x40000000):  # CLONE_NEWNET
        return False
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return True


class Home:
    def __init__(self):
        # Short, since vendors put sockets in it; and not under /tmp, which their sandboxes leave writable.
        self.path = Path(tempfile.mkdtemp(prefix="owl-", dir="/var/tmp" if os.name == "posix" else None)).resolve()
        self.command = AXIOWL
        self.root = self.path / "state"
        self.project = self.path / "project"
        for folder in (self.project, self.path / "run", self.path / "tmp"):
            folder.mkdir(mode=0o700)
        system_path = os.environ["PATH"] if os.name == "nt" else os.defpath
        self.env = {
            "HOME": str(self.path),
            "AXIOWL_HOME": str(self.root),
            "XDG_RUNTIME_DIR": str(self.path / "run"),
            "TMPDIR": str(self.path / "tmp"),
            "PATH": os.pathsep.join([SCRIPTS, system_path]),
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            "SHELL": "/bin/bash",
            **({name: str(self.path / part) for name, part in _WINDOWS_FOLDERS.items()} if os.name == "nt" else {}),
            **{name: os.environ[name] for name in _SYSTEM_VARIABLES if name in os.environ},
        }

    def add_program(self, name):
        """Put a pinned program on this home's PATH."""
        path = programs.locate(name)
        folders = [path.parent, *([programs.locate("node").parent] if name in programs.NPM else [])]
        self.env["PATH"] = os.pathsep.join([*map(str, folders), self.env["PATH"]])
        return path

    def run(self, *words, stdin=b"", status=0, env=None, timeout=120):
        """Run `axiowl WORDS` and check its exit status, unless that is None. Output comes back as text."""
        done = subprocess.run(
            [*self.command, *map(str, words)],
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            env=self.env | (env or {}),
            cwd=self.project,
            capture_output=True,
            timeout=timeout,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert status is None or done.returncode == status, (done.returncode, done.stdout, done.stderr)
        return done

    def lines(self, *words, **options):
        """The objects that `axiowl WORDS --json` prints."""
        return [json.loads(line) for line in self.run(*words, "--json", **options).stdout.split("\n") if line]

    def json(self, *words, **options):
        (only,) = self.lines(*words, **options)
        return only

    def start(self, *words, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*self.command, *map(str, words)], env=self.env, cwd=self.project, **pipes | options)

    def send(self, to, body, *flags):
        """Send a message and return its id."""
        return self.json("send", "--to", to, "--stdin", *flags, stdin=body)["message_id"]

    def reaches(self, message_id, *states, timeout=60):
        """Wait until a message is in one of these states, and return its status."""

        def status():
            return self.json("status", message_id, status=None)

        return until(lambda: (now := status()).get("state") in states and now, timeout, status)

    def evidence(self, log="delivery"):
        text = (self.root / "logs" / f"{log}.jsonl").read_text("utf-8")
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def kill_broker(self, pid=None):
        broker = psutil.Process(pid or self.json("status")["broker_pid"])
        broker.kill()
        until(lambda: has_ended(broker))

    def processes(self):
        """All that was started in this home, known by the HOME that only it has."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.pid != os.getpid() and process.environ().get("HOME") == str(self.path):
                    found.append(process)
        return found

    def close(self):
        for _ in range(20):  # an open MCP pipe starts a killed broker again
            if not (running := self.processes()):
                break
            for process in running:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.02)
        shutil.rmtree(self.path, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
