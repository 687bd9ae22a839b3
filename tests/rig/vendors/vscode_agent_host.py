"""A fake of VS Code's agent host, whose Copilot turns need an account. Frames and files are shaped as in 1.139.

Its traps are the real host's: a session has two ids, a wrong token gets 403, a message is echoed even if its turn then
fails unsent, and nothing queued runs after such a failure.
"""

import base64
import contextlib
import hashlib
import json
import os
import sys
import threading
import uuid
import zipfile
from pathlib import Path

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import unix_serve

from tests.rig.vendors import Vendor, fake_host

TOKEN = "c2VjcmV0-token"


def code(arguments):
    """The launcher's commands for extensions; with no arguments, the editor."""
    installed = Path.home() / ".vscode" / "extensions" / "axiowl.json"
    match arguments:
        case ["--version"]:
            print("1.139.1\n0123abc\nx64")
        case ["--install-extension", package, "--force"]:
            with zipfile.ZipFile(package) as archive:
                version = json.loads(archive.read("extension/package.json"))["version"]
                config = archive.read("extension/extension.js").decode().split("\n")[1]
            command, *args = json.loads(config.removeprefix("const AXIOWL = ").removesuffix(";"))["mcp"]
            fake_host.save(
                installed, {"version": version, "mcpServers": {"axiowl": {"command": command, "args": args}}}
            )
        case ["--uninstall-extension", "axiowl.bridge"]:
            installed.unlink()
        case ["--list-extensions", "--show-versions"]:
            print(f"axiowl.bridge@{fake_host.load(installed)['version']}" if installed.exists() else "")
        case []:
            fake_host.serve(os.environ["FAKE_SOCKET"], AgentHost(fake_host.McpClient(installed, "Visual Studio Code")))
        case _:
            return 1
    return 0


class Chat:
    def __init__(self, host):
        self.host, self.host_id, self.copilot_id = host, str(uuid.uuid4()), str(uuid.uuid4())
        self.session = f"copilotcli:/{self.host_id}"
        self.uri = "ahp-chat://default/" + base64.urlsafe_b64encode(self.session.encode()).decode().rstrip("=")
        self.state = {"resource": self.uri, "turns": []}
        self.folder = Path.home() / ".copilot" / "session-state" / self.copilot_id
        self.folder.mkdir(parents=True)
        fields = f"id: {self.copilot_id}\ncwd: {Path.cwd()}\nclient_name: vscode-agent-host\nname: hello\n"
        (self.folder / "workspace.yaml").write_text(fields)
        self.lock = self.folder / f"inuse.{os.getpid()}.lock"
        self.note("defaultChatProviderData", json.dumps({"sdkSessionId": self.copilot_id}))
        self.note("peerChatBacking", self.uri, self.copilot_id)

    def note(self, key, value, name=None):
        database = self.host.root / "agentSessionData" / (name or self.host_id) / "session.db"
        fake_host.sql(database, "CREATE TABLE IF NOT EXISTS session_metadata (key TEXT PRIMARY KEY, value TEXT)")
        fake_host.sql(database, "REPLACE INTO session_metadata VALUES (?, ?)", key, value)

    def queue(self, item):
        with self.host.guard:
            self.state.setdefault("queuedMessages", []).append(item)
            self._next()

    def _next(self):
        stalled = self.state["turns"] and self.state["turns"][-1]["state"] == "error"
        if self.state.get("queuedMessages") and "activeTurn" not in self.state and not stalled:
            self.state["activeTurn"] = {"message": self.state["queuedMessages"].pop(0)["message"], "responseParts": []}
            fake_host.in_background(self._turn, self.state["activeTurn"]["message"]["text"])

    def _turn(self, text):
        self.lock.touch()
        ending = {"state": "complete"}
        if fake_host.switches().get("signed_out"):
            ending = {"state": "error", "responseParts": [{"kind": "error", "resumable": True}]}
        else:
            fake_host.append(self.folder / "events.jsonl", {"type": "user.message", "data": {"content": text}})
            action = fake_host.ask_model(self.copilot_id, text)
            if action["tool"]:
                meta = {"vscode.conversationId": f"agent-host-{self.session}"}
                fake_host.ask_model(
                    self.copilot_id, "", [self.host.mcp.call(action["tool"], action["arguments"], meta)]
                )
        with self.host.guard:
            self.state["turns"].append(self.state.pop("activeTurn") | ending)
            self._next()


class AgentHost:
    def __init__(self, mcp):
        self.mcp, self.root = mcp, Path.home() / ".config" / "Code"
        self.guard, self._chats = threading.Lock(), {}
        path = os.environ["FAKE_SOCKET"] + ".ahp"

        def admit(connection, request):
            return None if request.path == f"/?tkn={TOKEN}" else connection.respond(403, "Forbidden")

        fake_host.in_background(unix_serve(self._serve, path, process_request=admit, max_size=None).serve_forever)
        entry = {
            "schemaVersion": 2,
            "type": "editor",
            "pid": os.getpid(),
            "instanceId": "i",
            "protocolVersion": "0.9.0",
        }
        entry |= {"connectionToken": TOKEN, "endpoint": {"type": "socket", "path": path}}
        name = hashlib.sha256(f"editor\0{os.getpid()}\0i".encode()).hexdigest()
        fake_host.save(self.root / "agent-host" / "local-endpoint" / "entries" / f"{name}.json", entry)

    def _serve(self, socket):
        client, subscribed = None, set()
        with contextlib.suppress(ConnectionClosed):
            for frame in map(json.loads, socket):
                params = frame["params"]
                channel = params["channel"]
                chat = next((each for each in self._chats.values() if channel in (each.session, each.uri)), None)
                answer = {"id": frame.get("id"), "error": {"code": -32001, "message": "Session not found"}}
                if frame["method"] == "initialize" and "0.9.0" in params["protocolVersions"]:
                    client, answer = params["clientId"], {"id": frame["id"], "result": {"protocolVersion": "0.9.0"}}
                elif frame["method"] == "subscribe" and client and chat:
                    subscribed.add(channel)
                    state = chat.state if channel == chat.uri else {"defaultChat": chat.uri}
                    answer = {"id": frame["id"], "result": {"snapshot": {"resource": channel, "state": state}}}
                elif frame["method"] == "dispatchAction" and channel in subscribed:
                    self._apply(chat, channel, params["action"])
                    origin = {"clientId": client, "clientSeq": params["clientSeq"]}
                    answer = {"method": "action", "params": {"action": params["action"], "origin": origin}}
                with self.guard:
                    socket.send(json.dumps({"jsonrpc": "2.0", **answer}))

    def _apply(self, chat, channel, action):
        match action:
            case {"type": "session/titleChanged", "title": title} if channel == chat.session:
                chat.note("customTitle", title)
            case {"type": "chat/pendingMessageSet", "kind": "queued", "message": message} if channel == chat.uri:
                chat.queue({"id": action["id"], "message": message})

    def new(self, title):
        chat = Chat(self)
        chat.note("customTitle", title)
        self._chats[chat.copilot_id] = chat
        return chat.copilot_id

    def prompt(self, session, text):
        self._chats[session].queue({"id": "typed", "message": {"text": text}})

    def is_busy(self, session):
        return "activeTurn" in self._chats[session].state

    def screen(self, session):
        with self.guard:
            return json.dumps(self._chats[session].state)

    def let_go(self, session, config):
        """The host unloads a session that nobody looks at."""
        self._chats[session].note("configValues", json.dumps(config))
        self._chats[session].lock.unlink()


class CopilotInVsCode(Vendor):
    provider = "vscode_copilot_backed"
    resumes = False
    _editor = None

    def __init__(self, home, model):
        super().__init__(home, model)
        fake_host.install(home, model, sys.modules[__name__], "code")

    def open(self, title):
        if not self._editor or not self._editor.runs:
            self._editor = fake_host.Program(self.home, "code")
        return fake_host.FakeSession(self._editor, title, owns_program=False)


VENDORS = [CopilotInVsCode]
