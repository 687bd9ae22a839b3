"""The Antigravity app, its `agentapi` and agy, as their docs and others' live reports describe them.

The traps are kept: an unknown `--conversation` only warns and starts a new one; a system message is cut as the real
harness cuts it; only a sidecar has the token that `agentapi` needs; the app adds keys to config.json; agy runs no
sidecars and leaves the folder out of its index; a cancelled turn runs no Stop hook; print mode denies unapproved tools.
"""

import argparse
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

from tests.rig.vendors import fake_host
from tests.rig.vendors.fake_host import append, load, save, sql, switches

SYSTEM_MESSAGE_BYTES = 49_152


def index_of(data):
    path = data / "conversation_summaries.db"
    columns = "conversation_id TEXT PRIMARY KEY, title, preview, workspace_uris, status, parent_conversation_id"
    sql(path, f"CREATE TABLE IF NOT EXISTS conversation_summaries ({columns}, app_data_dir)")
    return path


class Agent:
    """The loop that the app and agy share."""

    def __init__(self, surface):
        self.config, self.data = Path.home() / ".gemini" / "config", Path.home() / ".gemini" / surface
        self.mcp = fake_host.McpClient(self.config / "mcp_config.json", "antigravity-client")
        self.index, self.busy, self.turning = index_of(self.data), set(), threading.Lock()

    def new(self, title, workspaces=()):
        row = (conversation := str(uuid.uuid4()), title, json.dumps(workspaces), self.data.name)
        sql(self.index, "INSERT INTO conversation_summaries VALUES (?, ?, '', ?, '', '', ?)", *row)
        save(self.data / "conversations" / f"{conversation}.db", {})
        return conversation

    def transcript(self, conversation):
        return self.data / "brain" / conversation / ".system_generated" / "logs" / "transcript_full.jsonl"

    def step(self, conversation, source, kind, text):
        if kind == "SYSTEM_MESSAGE":
            text = (
                f"<SYSTEM_MESSAGE>\n{text.encode()[:SYSTEM_MESSAGE_BYTES].decode(errors='ignore')}\n</SYSTEM_MESSAGE>"
            )
        append(self.transcript(conversation), {"source": source, "type": kind, "status": "DONE", "content": text})
        return text

    def hook(self, event, conversation, **extra):
        artifacts = str(self.data / "brain" / conversation)
        payload, answer = {"conversationId": conversation, "artifactDirectoryPath": artifacts, **extra}, {}
        for group in load(self.config / "hooks.json").values():
            assert "PreToolUse" not in group
            for hook in group.get(event, []):
                answer |= fake_host.run_hook(hook, json.dumps(payload).encode(), self.config)
        return answer

    def call_tool(self, conversation, tool, arguments):
        meta = {"conversation_id": conversation, "root_conversation_id": conversation}
        meta["artifacts_dir"] = str(self.data / "brain" / conversation)
        return self.mcp.call(tool, arguments, {f"antigravity.google/{name}": value for name, value in meta.items()})

    def run_turn(self, conversation, source, kind, text):
        new, results, number = [self.step(conversation, source, kind, text)], [], 0
        while new or results:
            for injected in self.hook("PreInvocation", conversation, invocationNum=number).get("injectSteps", []):
                new.append(self.step(conversation, "SYSTEM_SDK", "USER_INPUT", injected["userMessage"]))
            action = fake_host.ask_model(conversation, "\n".join(new), results)
            self.step(conversation, "MODEL", "PLANNER_RESPONSE", action["text"])
            new, results, number = [], [], number + 1
            if action["tool"]:
                results = [self.call_tool(conversation, action["tool"], action["arguments"])]
            elif "CANCEL" not in text:
                answer = self.hook("Stop", conversation, terminationReason="NO_TOOL_CALL", fullyIdle=True)
                if answer.get("decision") == "continue":
                    reason = f"Stop hook blocked termination: {answer['reason']}"
                    new = [self.step(conversation, "SYSTEM", "SYSTEM_MESSAGE", reason)]
        self.set_busy(conversation, False)

    def set_busy(self, conversation, busy):
        status = f"CASCADE_RUN_STATUS_{'RUNNING' if busy else 'IDLE'}"
        sql(self.index, "UPDATE conversation_summaries SET status = ? WHERE conversation_id = ?", status, conversation)
        (self.busy.add if busy else self.busy.discard)(conversation)

    def prompt(self, conversation, text, source="USER_EXPLICIT", kind="USER_INPUT"):
        with self.turning:
            fake_host.until(lambda: not self.is_busy(conversation), 600)
            self.set_busy(conversation, True)
        fake_host.in_background(self.run_turn, conversation, source, kind, text)

    def is_busy(self, conversation):
        return conversation in self.busy

    def screen(self, conversation):
        return self.transcript(conversation).read_text()


class App(Agent):
    def __init__(self):
        super().__init__("antigravity")
        self.token, self.sidecars = str(uuid.uuid4()), {}

    def new(self, title, workspaces=None):
        return super().new(title, [Path.cwd().as_uri()] if workspaces is None else workspaces)

    def start_sidecars(self):
        config = load(self.config / "config.json")
        for name, entry in config.get("sidecars", {}).items():
            manifest = load(self.config / "sidecars" / name / "sidecar.json")
            if manifest and entry.get("enabled") and name not in self.sidecars:
                entry["projectId"] = name
                save(self.config / "config.json", config)
                env = {"ANTIGRAVITY_LS_ADDRESS": os.environ["FAKE_SOCKET"], "ANTIGRAVITY_CSRF_TOKEN": self.token}
                env |= {"ANTIGRAVITY_PROJECT_ID": name}
                self.sidecars[name] = subprocess.Popen([manifest["command"], *manifest["args"]], env=os.environ | env)

    def watch_sidecars(self):
        while True:
            time.sleep(0.2)
            self.start_sidecars()

    def agentapi(self, token, project, words):
        if token != self.token:
            return {"error": "Unauthenticated: missing CSRF token"}
        command, first, text = words
        if command == "send-message":
            if not switches().get("drops_messages"):
                self.prompt(first, f"[Message] sender=system content={text}", "SYSTEM", "SYSTEM_MESSAGE")
            return {"response": {"sendMessage": {"recipientId": first, "content": text}}}
        assert command == "new-conversation" and first.startswith("--title=")
        permissions = load(self.config / "sidecars" / project / "sidecar.json").get("agent_permissions", {})
        self.prompt(made := self.new(first.removeprefix("--title="), permissions.get("workspace_uris", [])), text)
        return {"response": {"newConversation": {"conversationId": made}}}


class Cli(Agent):
    def __init__(self, headless):
        super().__init__("antigravity-cli")
        self.headless = headless

    def new(self, title, conversation=None):
        conversation = conversation or super().new(title)
        (self.data / "presence").mkdir(exist_ok=True)
        self._presence = (self.data / "presence" / f"{conversation}.lock").open("w")
        fcntl.flock(self._presence, fcntl.LOCK_EX | fcntl.LOCK_NB)
        save(self.data / "cache" / "last_conversations.json", {os.getcwd(): conversation})
        if not self.headless:
            append(self.data / "history.jsonl", {"conversationId": conversation, "workspace": os.getcwd()})
        return conversation

    def call_tool(self, conversation, tool, arguments):
        allowed = load(self.data / "settings.json").get("permissions", {}).get("allow", [])
        if self.headless and f"mcp(axiowl/{tool})" not in allowed:
            return "denied"
        return super().call_tool(conversation, tool, arguments)


def antigravity(words):
    app = App()
    app.start_sidecars()
    fake_host.in_background(app.watch_sidecars)
    fake_host.serve(os.environ["FAKE_SOCKET"], app)
    for sidecar in app.sidecars.values():
        sidecar.send_signal(signal.SIGINT)
        sidecar.wait()


def agentapi(words):
    address, *proof = (os.environ[f"ANTIGRAVITY_{name}"] for name in ("LS_ADDRESS", "CSRF_TOKEN", "PROJECT_ID"))
    print(json.dumps(fake_host.request(address, "agentapi", *proof, words)))


def agy(words):
    parser = argparse.ArgumentParser()
    parser.add_argument("--version", action="version", version="1.5.9")
    parser.add_argument("--input-format", choices=["stream-json"])
    parser.add_argument("--output-format", choices=["stream-json"])
    parser.add_argument("--print", choices=[""])
    parser.add_argument("--conversation")
    options = parser.parse_args(words)
    cli = Cli(headless=options.print is not None)
    if not cli.headless:
        return fake_host.serve(os.environ["FAKE_SOCKET"], cli)
    append(Path.home() / "fake-runs.jsonl", words)
    if switches().get("signed_out"):
        print(json.dumps({"event": "result", "result": {"conversation_id": "", "status": "ERROR"}}))
        return 1
    known = (cli.data / "conversations" / f"{options.conversation}.db").exists() and not switches().get("forgets")
    if options.conversation and not known:
        print("Warning: conversation not found", file=sys.stderr)
    conversation = cli.new("", options.conversation if known else None)
    print(json.dumps({"event": "init", "conversation_id": conversation}), flush=True)
    for line in map(json.loads, sys.stdin.buffer):
        assert line["event"] == "user"
        cli.set_busy(conversation, True)
        cli.run_turn(conversation, "USER_EXPLICIT", "USER_INPUT", line["message"]["content"])
        print(json.dumps({"event": "result", "result": {"conversation_id": conversation, "status": "SUCCESS"}}))
    return 0
