"""The real Codex, as plain `codex` terminals that share the daemon which the first of them starts."""

import contextlib
import itertools
import json
import os
import subprocess
import time
import uuid

import psutil
from websockets.sync.client import unix_connect

from axiowl.providers.codex.servers import _UNLOAD_SOON
from tests.rig import responses
from tests.rig.home import until
from tests.rig.terminal import Terminal
from tests.rig.vendors import Session, Vendor

CONFIG = """\
model = "mock"
model_provider = "mock"
check_for_update_on_startup = false

[features]
daemon_updates = false
plugins = false

[model_providers.mock]
name = "mock"
base_url = "{url}/v1"
wire_api = "responses"

[projects."{project}"]
trust_level = "trusted"
"""


class Codex(Vendor):
    provider = "codex_cli"
    needs = ("codex", "tmux")

    def __init__(self, home, model):
        super().__init__(home, model)
        self.program = home.add_program("codex")
        self.folder = home.path / ".codex"
        self.folder.mkdir()
        self.config = self.folder / "config.toml"
        self.config.write_text(CONFIG.format(url=model.url, project=home.project))
        model.dialects["/v1/responses"] = responses.answer
        self._socket, self._sockets = None, contextlib.ExitStack()

    def set_up(self):
        self.home.run("setup", self.provider, "--yes")
        return self

    def open(self, title, *flags):
        session = CodexTerminal(self, *flags)
        opening = f"hello-{uuid.uuid4().hex[:8]}"
        session.prompt(opening)
        session.id = self.model.sees(opening).session
        self.finishes(session.id)
        session.retitle(title)
        return session

    def resume(self, thread_id, *flags):
        session = CodexTerminal(self, "resume", thread_id, *flags)
        session.id = thread_id
        return session

    def exec(self, prompt, *flags):
        """Start a one-shot run. Returns the process and its thread id."""
        command = [self.program, "exec", "--json", "--skip-git-repo-check", *flags, prompt]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, env=self.home.env, cwd=self.home.project, **streams)
        return process, json.loads(process.stdout.readline())["thread_id"]

    def fabricate(self, count, transcript_bytes):
        """Call it before Codex has run in this home: only its first start indexes the transcripts that it finds."""
        folder = self.folder / "sessions" / "2026" / "01" / "01"
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(count):
            thread_id, second = str(uuid.uuid4()), 1_767_225_600 + number
            at = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
            meta = {"id": thread_id, "timestamp": f"{at}Z", "cwd": str(self.home.project), "source": "cli"}
            meta |= {"originator": "codex-tui", "cli_version": "0.177.4", "model_provider": "mock"}
            records = [
                ("session_meta", meta),
                ("event_msg", {"type": "user_message", "message": f"old task {number}"}),
                ("event_msg", {"type": "agent_message", "message": "x" * transcript_bytes}),
            ]
            lines = [json.dumps({"timestamp": f"{at}Z", "type": kind, "payload": body}) for kind, body in records]
            path = folder / f"rollout-{at.replace(':', '-')}-{thread_id}.jsonl"
            path.write_text("\n".join([*lines, ""]))
            os.utime(path, (second, second))
        subprocess.run([self.program, "app-server"], env=self.home.env, input=b"", capture_output=True, check=True)

    def rollout(self, thread_id):
        return until(lambda: next(self.folder.glob(f"sessions/*/*/*/rollout-*{thread_id}.jsonl"), None))

    def finishes(self, thread_id):
        """Wait until no turn runs in this thread."""

        def is_over():
            text = self.rollout(thread_id).read_text()
            return max(text.rfind('"task_complete"'), text.rfind('"turn_aborted"')) > text.rfind('"task_started"')

        until(is_over, 60)

    def turn_count(self, thread_id):
        return self.rollout(thread_id).read_text().count('"task_started"')

    def row(self, thread_id):
        return next(row for row in self.home.lines("list", "agents") if row["provider_session_id"] == thread_id)

    def waits(self, message_id, words):
        """Wait until a message, still with AxiOwl, gives these words as its reason."""
        until(lambda: words in self.home.json("status", message_id)["reason"], 60, f"no reason held {words!r}")
        assert self.home.json("status", message_id)["state"] == "accepted_by_axiowl"

    def call(self, method, **params):
        """One call to the daemon, on a connection that is kept as the broker's is, so that the two compare fairly."""
        if not self._socket or self._socket.close_code is not None:
            path = os.path.realpath(self.folder / "app-server-control" / "app-server-control.sock")
            options = {"max_size": None, "max_queue": None, "compression": None, "ping_interval": None}
            self._socket = self._sockets.enter_context(unix_connect(path, "ws://localhost/", **options))
            self.call("initialize", clientInfo={"name": "rig", "version": "0"}, capabilities={"experimentalApi": True})
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        answers = (json.loads(self._socket.recv(60)) for _ in itertools.count())
        answer = next(each for each in answers if "method" not in each)
        assert "result" in answer, answer
        return answer["result"]

    def close(self):
        self._sockets.close()

    def servers(self, private=True):
        """The daemon and its proxies, and with `private` the app server that a broker may start at any moment."""
        found = []
        for process in self.home.processes():
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()
                if "app-server" in words and (private or _UNLOAD_SOON[-1] not in words):
                    found.append(process)
        return found


class CodexTerminal(Session):
    def __init__(self, vendor, *words):
        self.vendor = vendor
        self.terminal = Terminal(vendor.home, [vendor.program, *words])
        self.terminal.shows("mock", 120)

    def shows(self, text):
        self.terminal.shows(text)

    def prompt(self, text):
        self.terminal.type(text)
        self.terminal.shows(text[-20:])
        time.sleep(0.3)  # Codex takes an Enter that follows fast typing for a line break in a paste
        self.terminal.press("Enter")

    def retitle(self, title):
        self.prompt(f"/rename {title}")
        index = self.vendor.folder / "session_index.jsonl"

        def is_kept():
            names = [json.loads(line) for line in index.read_text().splitlines()] if index.exists() else []
            return [name["thread_name"] for name in names if name["id"] == self.id][-1:] == [title]

        until(is_kept, what=self.terminal.screen)
        self.title = title

    def switch(self, command):
        """Type `/clear` or the like, and go on as the thread that it starts, which has had no turn."""
        started = self.vendor.folder / "tui-thread-reference-capabilities"
        before = set(started.iterdir())
        self.prompt(command)
        (new,) = until(lambda: set(started.iterdir()) - before, 60, self.terminal.screen)
        left, self.id = self.id, new.name
        return left

    def direct(self, text):
        entry = {"clientUserMessageId": str(uuid.uuid4()), "input": [{"type": "text", "text": text}]}
        self.vendor.call("thread/queue/add", threadId=self.id, **entry)

    def close(self):
        self.prompt("/quit")
        until(lambda: not self.terminal.screen(), what=self.terminal.screen)

    def kill(self):
        """The daemon hosts the thread. The terminal goes first, or it would start another."""

        def daemon_is_gone():
            _signal(found := self.vendor.servers(private=False), psutil.Process.kill)
            return not found

        self.kill_window()
        until(daemon_is_gone)

    def kill_window(self):
        _signal(self._processes(), psutil.Process.kill)

    def freeze(self):
        _signal(self._processes()[1:] or self._processes(), psutil.Process.suspend)

    def interrupted(self, gate, queued=None):
        """Start a turn and press Esc, after another client has queued some input if that is given."""
        self.prompt(f"BLOCK:{gate}")
        self.vendor.model.sees(f"BLOCK:{gate}")
        if queued:
            self.direct(queued)
        self.terminal.press("Escape")
        self.vendor.finishes(self.id)

    def _processes(self):
        """The terminal's launcher and program, and not the daemon that it may have started."""
        with contextlib.suppress(psutil.NoSuchProcess):
            window = psutil.Process(self.terminal.pid)
            servers = self.vendor.servers()
            return [window, *(child for child in window.children() if child not in servers)]
        return []


def _signal(processes, send):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            send(process)


VENDORS = [Codex]
