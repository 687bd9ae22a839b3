"""What the fakes of programs that need an account share: they run the real hooks and the real MCP server that `setup`
wrote, and ask the scripted model. The first half runs in a fake's process, the second in the test's.
"""

import contextlib
import itertools
import json
import os
import socket
import socketserver
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

from tests.rig.home import until
from tests.rig.model import Turn


def load(path):
    return json.loads(path.read_text()) if path.exists() else {}


def save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}-{threading.get_ident()}")
    partial.write_text(json.dumps(value))
    partial.replace(path)


def append(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(value) + "\n")


def sql(path, statement, *parameters):
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as database, database:
        return database.execute(statement, parameters).fetchall()


def switches():
    """How the test wants the fakes to behave, and where the model is."""
    return load(Path.home() / "fake-switches.json")


def ask_model(session, text, tool_results=()):
    from urllib.request import urlopen

    body = json.dumps({"session": session, "text": text, "tool_results": list(tool_results)}).encode()
    with urlopen(switches()["model"] + "/fake", body) as answer:
        return json.load(answer)


def run_hook(hook, stdin, cwd):
    done = subprocess.run(hook["command"], shell=True, input=stdin, stdout=subprocess.PIPE, cwd=cwd, timeout=60)
    return json.loads(done.stdout or "{}")


class McpClient:
    """Starts the `axiowl` server of a config file on first use, and keeps it for every session of this process."""

    def __init__(self, config, name):
        self._config, self._name, self._server = config, name, None
        self._ids, self._lock = itertools.count(1), threading.Lock()

    def call(self, tool, arguments, meta):
        with self._lock:
            if not self._server:
                entry = load(self._config)["mcpServers"]["axiowl"]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                self._server = subprocess.Popen([entry["command"], *entry["args"]], **pipes)
                client = {"name": self._name, "version": "1.0.0"}
                self._ask("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client})
                self._write({"method": "notifications/initialized"})
            return json.dumps(self._ask("tools/call", {"name": tool, "arguments": arguments, "_meta": meta}))

    def _write(self, frame):
        self._server.stdin.write(json.dumps({"jsonrpc": "2.0", **frame}).encode() + b"\n")
        self._server.stdin.flush()

    def _ask(self, method, params):
        self._write({"id": (number := next(self._ids)), "method": method, "params": params})
        return next(frame for frame in map(json.loads, self._server.stdout) if frame.get("id") == number)


def in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def serve(path, host):
    """Answer `request` with the methods of `host`, until standard input ends."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            method, arguments = json.loads(self.rfile.readline())
            self.wfile.write(json.dumps(getattr(host, method)(*arguments)).encode())

    server = socketserver.ThreadingUnixStreamServer(path, Handler)
    server.daemon_threads = True
    in_background(server.serve_forever)
    print("ready", flush=True)
    sys.stdin.read()


def request(path, method, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        connection.sendall(json.dumps([method, arguments]).encode() + b"\n")
        return json.load(connection.makefile())


def install(home, model, module, *names):
    """Put these functions of a fake's module on the home's PATH, as programs."""
    model.dialects["/fake"] = lambda model, headers, body: vars(model.decide(Turn(**body, request=body)))
    set_switches(home, model=model.url)
    folder = home.path / "fakes"
    folder.mkdir(exist_ok=True)
    home.env["PATH"] = os.pathsep.join([str(folder), home.env["PATH"]])
    for name in names:
        lines = [f"#!{sys.executable}", "import sys", f"sys.path.insert(0, {str(Path(__file__).parents[3])!r})"]
        lines += [f"import {module.__name__} as fake", f"sys.exit(fake.{name.replace('-', '_')}(sys.argv[1:]))"]
        (folder / name).write_text("\n".join(lines) + "\n")
        (folder / name).chmod(0o755)


def set_switches(home, **values):
    path = home.path / "fake-switches.json"
    save(path, load(path) | values)


def headless_runs(home):
    """The arguments of each print-mode run so far."""
    path = home.path / "fake-runs.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def agents(home):
    return {row["provider_session_id"]: row for row in home.lines("list", "agents", "--all")}


class Program:
    """A fake that a user has open. `request` stands for the user's hands."""

    _numbers = itertools.count()

    def __init__(self, home, *command):
        self._socket = str(home.path / "run" / f"fake-{next(self._numbers)}")
        env = home.env | {"FAKE_SOCKET": self._socket}
        self._process = subprocess.Popen(
            command, env=env, cwd=home.project, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._process.stdout.readline() == b"ready\n"

    def request(self, method, *arguments):
        return request(self._socket, method, *arguments)

    def end(self, kill=False):
        if kill:
            self._process.kill()
        with self._process:
            pass

    @property
    def runs(self):
        return self._process.poll() is None


class FakeSession:
    """A `vendors.Session` in a fake. `prompt` returns once the turn has begun."""

    def __init__(self, program, title, *, owns_program):
        self.program, self.title, self._owns_program = program, title, owns_program
        self.id = program.request("new", title)
        self.turn("hello")

    def shows(self, text):
        until(lambda: text in self.program.request("screen", self.id))

    def prompt(self, text):
        self.settles()
        self.program.request("prompt", self.id, text)

    def settles(self):
        until(lambda: not self.program.request("is_busy", self.id), 60)

    def turn(self, text):
        self.prompt(text)
        self.settles()

    def close(self):
        """A chat in a window has no process of its own to end."""
        if self._owns_program:
            self.program.end()

    def kill(self):
        self.program.end(kill=True)
