"""The real OpenCode, offline, in a terminal."""

import contextlib
import json
import re
import shutil
import sqlite3
import subprocess
import uuid

import psutil

from tests.rig import chat_completions, side_door
from tests.rig.home import until
from tests.rig.terminal import Terminal
from tests.rig.vendors import Session, Vendor

_DOOR = """
import fs from "node:fs";
function freeze({ file }) {
  fs.writeFileSync(file, "");
  while (fs.existsSync(file)) Bun.sleepSync(20);
}
export const Door = async ({ client }) => {
  openDoor(process.pid, async (method, options) =>
    method === "freeze" ? void setTimeout(freeze, 50, options)
    : method === "publish" ? (await client.tui.publish(options)).data
    : (await client.session[method](options)).data);
  return {};
};
"""
_OFFLINE = ("OPENCODE_DISABLE_MODELS_FETCH", "OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_LSP_DOWNLOAD")


def spell_call(action):
    """AxiOwl's tools get their server's name in front. Any other name is one that OpenCode knows as it is."""
    return (f"axiowl_{action.tool}" if action.tool.startswith("axiowl_") else action.tool), action.arguments


_turns = chat_completions.dialect(spell_call, lambda headers, body: headers["x-session-id"])


def _answer(model, headers, body):
    """OpenCode asks the model for a new session's title."""
    if not body.get("tools") and (title := re.search(r"TITLE<(.*?)>", str(body["messages"]))):
        return chat_completions.stream(title[1])
    return _turns(model, headers, body)


class OpenCodeSession(Session):
    def __init__(self, vendor, *flags):
        self.vendor, self.terminal = vendor, Terminal(vendor.home, ["opencode", *flags])
        self.terminal.shows("ctrl+p", 180)

    def begin(self, title):
        """Type the first turn of a new session, and stand for that one from now on."""
        words = f"{uuid.uuid4().hex[:8]} TITLE<{title}>"
        self.terminal.shows("Ask anything")
        self.prompt(words)
        self.id, self.title = self.vendor.model.sees(words, 120).session, title
        until(lambda: self.vendor.row(self.id)["title"] == title and self.is_idle())
        return self

    def api(self, method, **options):
        return side_door.knock(self.vendor.home, self.terminal.pid, method, options)

    def switch_to(self, session_id):
        """Show another session, by the same step as picking it under /sessions."""
        self.api("publish", body={"type": "tui.session.select", "properties": {"sessionID": session_id}})

    def is_idle(self):
        return self.id not in self.api("status")

    @contextlib.contextmanager
    def frozen(self):
        """Stall the thread that runs plugins. tmux would undo a SIGSTOP at once."""
        sign = self.vendor.home.path / "frozen"
        self.api("freeze", file=str(sign))
        until(sign.exists)
        yield
        sign.unlink()

    def direct(self, text):
        self.api("promptAsync", path={"id": self.id}, body={"parts": [{"type": "text", "text": text}]})

    def shows(self, text):
        self.terminal.shows(text)

    def prompt(self, text):
        self.terminal.type(text)
        # The screen wraps long words, and draws a bar before each row.
        until(lambda: re.sub(r"\s", "", text)[:40] in re.sub(r"[\s┃]", "", self.terminal.screen()))
        self.terminal.press("Enter")

    def close(self):
        self.prompt("/exit")
        until(lambda: not psutil.pid_exists(self.terminal.pid), 60, self.terminal.screen)

    def kill(self):
        psutil.Process(self.terminal.pid).kill()


class OpenCode(Vendor):
    provider = "opencode_cli"
    needs = ("opencode", "tmux")

    def __init__(self, home, model):
        super().__init__(home, model)
        home.add_program("opencode")
        self.folder = home.path / ".config" / "opencode"
        self.database = home.path / ".local" / "share" / "opencode" / "opencode.db"
        (self.folder / "plugins").mkdir(parents=True)
        (self.folder / "plugins" / "door.js").write_text(side_door.SCRIPT + _DOOR)
        self.configure()
        home.env |= dict.fromkeys(_OFFLINE, "1") | {"npm_config_offline": "true"}
        model.dialects["/opencode/v1/chat/completions"] = _answer

    def configure(self, **more):
        options = {"baseURL": f"{self.model.url}/opencode/v1", "apiKey": "dummy"}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"m": {}, "other": {}}}
        config = {"model": "test/m", "provider": {"test": provider}, **more}
        (self.folder / "opencode.jsonc").write_text(json.dumps(config))

    def open(self, title, *flags):
        return OpenCodeSession(self, *flags).begin(title)

    def resume(self, session, *flags):
        resumed = OpenCodeSession(self, f"--session={session.id}", *flags)
        resumed.id, resumed.title = session.id, session.title
        resumed.shows("▣")  # it ends each answer
        return resumed

    def row(self, session_id):
        with contextlib.closing(sqlite3.connect(f"{self.database.as_uri()}?mode=ro", uri=True)) as database:
            database.row_factory = sqlite3.Row
            return dict(database.execute("SELECT * FROM session WHERE id = ?", [session_id]).fetchone())

    def fabricate(self, count, transcript_bytes):
        """The real program makes the tables."""
        command = ["opencode", "session", "list", "--pure"]
        subprocess.run(command, env=self.home.env, cwd=self.home.project, check=True, capture_output=True)
        shutil.rmtree(self.home.path / ".local/state/opencode/locks", ignore_errors=True)  # it exits holding one
        part = json.dumps({"type": "text", "text": "x" * transcript_bytes})
        made = [f"ses_{uuid.uuid4().hex[:26]}" for _ in range(count)]
        with contextlib.closing(sqlite3.connect(self.database)) as database, database:
            for number, each in enumerate(made):
                database.execute(
                    "INSERT INTO session (id, project_id, slug, directory, title, version, time_created, time_updated) "
                    "VALUES (?, 'global', 'old', ?, ?, '1', 0, 0)",
                    [each, str(self.home.project), f"old {number}"],
                )
                database.execute("INSERT INTO message VALUES (?, ?, 0, 0, ?)", [f"msg_{each}", each, '{"role":"user"}'])
                database.execute(
                    "INSERT INTO part VALUES (?, ?, ?, 0, 0, ?)", [f"prt_{each}", f"msg_{each}", each, part]
                )
        return made


VENDORS = [OpenCode]
