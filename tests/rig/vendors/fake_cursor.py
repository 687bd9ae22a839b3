"""Cursor's editor and cursor-agent, as their docs, their SDK's hook runner and others' reports describe them.

The traps are kept: a resume from the wrong folder, or of an editor id, silently makes a new chat; hook input starts
with a byte order mark; one unknown event or a missing version turns all hooks off; follow-ups stop at `loop_limit`;
print mode runs no `stop` hook; cursor-agent writes its transcript only when a turn ends.
"""

import argparse
import codecs
import hashlib
import json
import os
import re
import sqlite3
import sys
import time
import uuid
from pathlib import Path

from tests.rig.vendors import fake_host
from tests.rig.vendors.fake_host import append, load, save, sql, switches

EVENTS = {"sessionStart", "sessionEnd", "beforeSubmitPrompt", "preToolUse", "postToolUse", "afterFileEdit", "stop"}


def project_folder(home, folder):
    return home / ".cursor" / "projects" / re.sub(r"[^A-Za-z0-9]+", "-", str(folder)).strip("-")


def chat_folder(home, folder, chat_id):
    return home / ".cursor" / "chats" / hashlib.md5(os.fsencode(Path(folder).resolve())).hexdigest() / chat_id


def editor_database(home):
    return home / ".config" / "Cursor" / "User" / "globalStorage" / "state.vscdb"


def make_editor_database(path):
    sql(path, "PRAGMA journal_mode=WAL")
    for table in ("ItemTable", "cursorDiskKV"):
        sql(path, f"CREATE TABLE IF NOT EXISTS {table} (key TEXT UNIQUE ON CONFLICT REPLACE, value BLOB)")
    columns = "composerId TEXT PRIMARY KEY, workspaceId, isArchived, isSubagent, value"
    sql(path, f"CREATE TABLE IF NOT EXISTS composerHeaders ({columns})")


def make_cli_chat(home, folder, chat_id, title, created, **stored):
    place = chat_folder(home, folder, chat_id)
    meta = {"agentId": chat_id, "name": title, "mode": "default", "blobEncryptionKey": "ab" * 32, **stored}
    sql(place / "store.db", "CREATE TABLE IF NOT EXISTS meta (key TEXT PRIMARY KEY, value TEXT)")
    sql(place / "store.db", "REPLACE INTO meta VALUES ('0', ?)", json.dumps(meta).encode().hex())
    if "subagentInfo" not in stored:
        save(place / "meta.json", {"title": title, "cwd": str(folder), "createdAtMs": created, "hasConversation": True})


class Agent:
    """The loop that the editor and cursor-agent share."""

    def __init__(self, client):
        self.home, self.busy, self.shown = Path.home(), set(), {}
        self.mcp = fake_host.McpClient(self.home / ".cursor" / "mcp.json", client)

    def hook(self, event, chat_id, **extra):
        config, answer = load(self.home / ".cursor" / "hooks.json"), {}
        if config.get("version") != 1 or not config["hooks"].keys() <= EVENTS or switches().get("no_hooks"):
            return answer
        payload = {"conversation_id": chat_id, "hook_event_name": event, "cursor_version": "3.19.0", **extra}
        for hook in config["hooks"].get(event, []):
            limit = hook.get("loop_limit", 5)
            if re.search(hook.get("matcher", ""), extra.get("tool_name", "")) and (
                limit is None or extra.get("loop_count", 0) < limit
            ):
                answer |= fake_host.run_hook(
                    hook, codecs.BOM_UTF8 + json.dumps(payload).encode(), self.home / ".cursor"
                )
        return answer

    def call_tool(self, chat_id, tool, arguments):
        answer = self.hook("preToolUse", chat_id, tool_name=f"MCP:{tool}", tool_input=arguments)
        assert "permission" not in answer
        self.last_arguments = arguments | answer.get("updated_input", {})
        return self.mcp.call(tool, self.last_arguments, {"progressToken": 1})

    def call_unvouched(self, tool, arguments):
        return self.mcp.call(tool, arguments, {})

    def last_call(self):
        return self.last_arguments

    def run_turn(self, chat_id, text):
        self.shown[chat_id] = self.screen(chat_id) + text
        action = fake_host.ask_model(chat_id, text)
        while action["tool"]:
            action = fake_host.ask_model(chat_id, "", [self.call_tool(chat_id, action["tool"], action["arguments"])])

    def prompt(self, chat_id, text):
        self.set_busy(chat_id, True)
        fake_host.in_background(self._turns, chat_id, text)

    def _turns(self, chat_id, text):
        self.hook("beforeSubmitPrompt", chat_id, prompt=text)
        loop_count = 0
        while text and not (loop_count and switches().get("drops_follow_ups")):
            self.run_turn(chat_id, text)
            status = "aborted" if "ABORT" in text else "completed"
            text = self.hook("stop", chat_id, status=status, loop_count=loop_count).get("followup_message")
            loop_count += 1
        self.set_busy(chat_id, False)

    def set_busy(self, chat_id, busy):
        (self.busy.add if busy else self.busy.discard)(chat_id)

    def is_busy(self, chat_id):
        return chat_id in self.busy

    def screen(self, chat_id):
        return self.shown.get(chat_id, "")


class Editor(Agent):
    def __init__(self):
        super().__init__("cursor-vscode")
        self.database = editor_database(self.home)
        make_editor_database(self.database)
        self._held = sqlite3.connect(self.database)
        self._held.execute("SELECT * FROM ItemTable").fetchall()
        save(self.database.parents[1] / "workspaceStorage" / "w1" / "workspace.json", {"folder": Path.cwd().as_uri()})
        if not switches().get("no_desktop"):
            save(self.home / ".cursor" / "desktop-bridge" / "1.json", {"socketPath": os.environ["FAKE_SOCKET"]})

    def put(self, key, value):
        sql(self.database, "INSERT INTO cursorDiskKV VALUES (?, ?)", key, json.dumps(value).encode())

    def new(self, title):
        chat_id = str(uuid.uuid4())
        sql(
            self.database, "INSERT INTO composerHeaders VALUES (?, 'w1', 0, 0, ?)", chat_id, json.dumps({"name": title})
        )
        return chat_id

    def subagent(self, parent):
        self.put(f"composerData:{(chat_id := str(uuid.uuid4()))}", {"subagentInfo": {"parentComposerId": parent}})
        return chat_id

    def set_busy(self, chat_id, busy):
        self.put(f"composerData:{chat_id}", {"status": "generating" if busy else "completed"})
        super().set_busy(chat_id, busy)

    def run_turn(self, chat_id, text):
        self.put(f"bubbleId:{chat_id}:{uuid.uuid4()}", {"type": 1, "text": text})
        super().run_turn(chat_id, text)

    def ls(self):
        return [
            {"id": chat_id, "status": "running" if self.is_busy(chat_id) else "completed"} for chat_id in self.shown
        ]

    def send(self, chat_id, text):
        if chat_id not in self.shown:
            return {"status": "unknown-thread"}
        if self.is_busy(chat_id):
            fake_host.in_background(self._submit, chat_id, text)
            return {"status": "queued", "threadId": chat_id}
        self.prompt(chat_id, text)
        return {"status": "submitted", "threadId": chat_id}

    def _submit(self, chat_id, text):
        fake_host.until(lambda: not self.is_busy(chat_id), 600)
        self.prompt(chat_id, text)


class Cli(Agent):
    def __init__(self):
        super().__init__("Cursor")
        self.folder, self._held = Path.cwd(), None

    def new(self, title, chat_id=None):
        chat_id = chat_id or str(uuid.uuid4())
        store = chat_folder(self.home, self.folder, chat_id) / "store.db"
        if not store.exists():
            make_cli_chat(self.home, self.folder, chat_id, title, time.time() * 1000)
        self._held = None if switches().get("closes_store") else store.open("rb")
        self.hook("sessionStart", chat_id)
        return chat_id

    def subagent(self, parent):
        info = {"parentAgentId": parent, "rootParentAgentId": parent}
        make_cli_chat(self.home, self.folder, chat_id := str(uuid.uuid4()), "", 0, subagentInfo=info)
        return chat_id

    def run_turn(self, chat_id, text):
        super().run_turn(chat_id, text)
        path = project_folder(self.home, self.folder) / "agent-transcripts" / chat_id / f"{chat_id}.jsonl"
        for role, said in (("user", f"<user_query>\n{text}\n</user_query>"), ("assistant", "ok")):
            append(path, {"role": role, "message": {"content": [{"type": "text", "text": said}]}})


def cursor(words):
    bridge = load(Path.home() / ".cursor" / "desktop-bridge" / "1.json")
    if words == ["--version"]:
        print("3.19.0")
    elif not words:
        fake_host.serve(os.environ["FAKE_SOCKET"], Editor())
    elif bridge and words == ["desktop", "ls", "--json"]:
        print(json.dumps(fake_host.request(bridge["socketPath"], "ls")))
    elif bridge and words[:2] + words[3:] == ["desktop", "send", "--stdin", "--json"]:
        print(json.dumps(fake_host.request(bridge["socketPath"], "send", words[2], sys.stdin.buffer.read().decode())))


def cursor_agent(words):
    parser = argparse.ArgumentParser()
    parser.add_argument("--version", action="version", version="2026.10.01")
    parser.add_argument("-p", action="store_true")
    parser.add_argument("--output-format", choices=["stream-json"])
    parser.add_argument("--mode", choices=["plan", "ask"])
    parser.add_argument("--resume")
    options, cli = parser.parse_args(words), Cli()
    trusted = project_folder(cli.home, cli.folder) / ".workspace-trusted"
    if not options.p:
        save(trusted, {"workspacePath": str(cli.folder)})
        return fake_host.serve(os.environ["FAKE_SOCKET"], cli)
    append(cli.home / "fake-runs.jsonl", words)
    if switches().get("signed_out") or not trusted.exists():
        return "Authentication required" if trusted.exists() else "Workspace Trust Required"
    chat_id = cli.new("New Agent", options.resume)
    print(json.dumps({"type": "system", "subtype": "init", "session_id": chat_id}), flush=True)
    cli.run_turn(chat_id, sys.stdin.buffer.read().decode())
    print(json.dumps({"type": "result", "subtype": "success", "is_error": False, "session_id": chat_id}))
    return 0
