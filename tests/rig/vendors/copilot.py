"""The real GitHub Copilot CLI, offline, in a terminal."""

import contextlib
import json
import uuid

import psutil

from tests.rig import chat_completions, side_door
from tests.rig.home import until
from tests.rig.terminal import Terminal
from tests.rig.vendors import Session, Vendor

_DOOR = """
import { joinSession } from "@github/copilot-sdk/extension";
const session = await joinSession();
openDoor(`${process.ppid}-${session.sessionId}`, (method, params) =>
  method.split(".").reduce((api, name) => api[name], session.rpc)(params));
"""


def spell_call(action):
    """AxiOwl's tools get their server's name in front. Any other name is one of Copilot's own tools."""
    return (f"axiowl-{action.tool}" if action.tool.startswith("axiowl_") else action.tool), action.arguments


class CopilotSession(Session):
    def __init__(self, vendor, title, *flags):
        self.vendor, self.title, self.terminal = vendor, title, Terminal(vendor.home, ["copilot", *flags])
        self.id, self._known = "", set()
        self.follow()

    def follow(self):
        """Wait until the terminal has opened another session, and stand for that one from now on."""

        def newest():
            pids = {str(process.pid) for process in psutil.Process(self.terminal.pid).children(recursive=True)}
            doors = (door.name.split("-", 2)[1:] for door in (self.vendor.home.path / "run").glob("door-*-*"))
            return next(((int(pid), each) for pid, each in doors if pid in pids and each not in self._known), None)

        self.pid, self.id = until(newest, 120, self.terminal.screen)
        self._known.add(self.id)
        self.terminal.shows("/ commands")

    def rpc(self, method, **params):
        return side_door.knock(self.vendor.home, f"{self.pid}-{self.id}", method, params)

    def is_idle(self):
        return not self.rpc("metadata.isProcessing")["processing"]

    @contextlib.contextmanager
    def frozen(self):
        """Stall the extensions."""
        stalled = [child for child in psutil.Process(self.pid).children() if child.environ().get("SESSION_ID")]
        assert stalled
        for child in stalled:
            child.suspend()
        yield
        for child in stalled:
            child.resume()

    def direct(self, text):
        self.rpc("send", prompt=text)

    def shows(self, text):
        self.terminal.shows(text)

    def prompt(self, text):
        self.terminal.type(text)
        # Enter that arrives with the text is taken for part of a paste.
        until(lambda: "".join(text.split()) in "".join(self._input().split()), 60, self.terminal.screen)
        self.terminal.press("Enter")

    def _input(self):
        return self.terminal.screen().rpartition("──\n❯")[2]

    def close(self):
        def has_exited():
            if "└ /exit" in self.terminal.screen():  # 1.0.102 queues it as a turn ends, and may never run it
                self.terminal.press("C-c")
                self.terminal.press("C-c")
            return not psutil.pid_exists(self.pid)

        self.prompt("/exit")
        until(has_exited, 60, self.terminal.screen)

    def kill(self):
        psutil.Process(self.pid).kill()


class Copilot(Vendor):
    provider = "copilot_cli"
    needs = ("copilot", "tmux")

    def __init__(self, home, model):
        super().__init__(home, model)
        home.add_program("copilot")
        self.folder = home.path / ".copilot"
        (self.folder / "extensions" / "door").mkdir(parents=True)
        (self.folder / "extensions" / "door" / "extension.mjs").write_text(side_door.SCRIPT + _DOOR)
        (self.folder / "config.json").write_text(json.dumps({"trustedFolders": [str(home.project)]}))
        home.env |= {
            "COPILOT_OFFLINE": "true",
            "COPILOT_AUTO_UPDATE": "false",
            "COPILOT_PROVIDER_BASE_URL": f"{model.url}/copilot/v1",
            "COPILOT_MODEL": "m",
        }
        model.dialects["/copilot/v1/chat/completions"] = chat_completions.dialect(spell_call)

    def open(self, title):
        session = CopilotSession(self, title, f"--name={title}")
        session.prompt(f"hello {session.id}")
        until(lambda: '"assistant.turn_end"' in self.log(session.id), 120, session.terminal.screen)
        until(session.is_idle)
        return session

    def resume(self, session_id):
        return CopilotSession(self, "", f"--resume={session_id}")

    def log(self, session_id):
        path = self.folder / "session-state" / session_id / "events.jsonl"
        return path.read_text("utf-8") if path.exists() else ""

    def fabricate(self, count, transcript_bytes, client_name="github/cli"):
        line = json.dumps({"type": "user.message", "data": {"content": "filler " * 140}}) + "\n"
        made = [str(uuid.uuid4()) for _ in range(count)]
        for number, session_id in enumerate(made):
            folder = self.folder / "session-state" / session_id
            folder.mkdir(parents=True)
            fields = {"id": session_id, "cwd": self.home.project, "client_name": client_name, "name": f"old {number}"}
            (folder / "workspace.yaml").write_text("".join(f"{key}: {value}\n" for key, value in fields.items()))
            (folder / "events.jsonl").write_text(line * (transcript_bytes // len(line) + 1))
        return made


VENDORS = [Copilot]
