"""Claude Code: the real `claude`, as a plain terminal program, against the scripted model."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import socket
import uuid

import psutil

from axiowl.providers.claude_code.listings import Listings
from tests.rig.home import until
from tests.rig.model import Action, Turn
from tests.rig.terminal import Terminal
from tests.rig.vendors import Session, Vendor


def answer(model, headers, body):
    """The Messages API. A request with no tools is a side request, such as the one for a title."""
    action = model.decide(_turn(headers, body)) if body.get("tools") else Action('{"title": "Made-up title"}')
    if action.tool:
        name = f"mcp__axiowl__{action.tool}" if action.tool.startswith("axiowl_") else action.tool
        block = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(action.arguments)}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": action.text}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": body["model"]}
    events = {
        "message_start": {"message": message | {"content": [], "usage": usage}},
        "content_block_start": {"index": 0, "content_block": block},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": "tool_use" if action.tool else "end_turn"}, "usage": usage},
        "message_stop": {},
    }
    return "".join(f"event: {k}\ndata: {json.dumps({'type': k} | v)}\n\n" for k, v in events.items()).encode()


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(blocks):
    return "\n".join(block["text"] for block in blocks if block["type"] == "text")


def _turn(headers, body):
    messages = body["messages"]
    start = max((n + 1 for n, message in enumerate(messages) if message["role"] == "assistant"), default=0)
    new = [block for message in messages[start:] for block in _blocks(message["content"])]
    results = [_text(_blocks(block.get("content", ""))) for block in new if block["type"] == "tool_result"]
    return Turn(headers.get("x-claude-code-session-id", ""), _text(new), results, body)


class ClaudeSession(Session):
    def __init__(self, vendor, title, flags):
        self.vendor, self.title = vendor, title
        self.terminal = Terminal(vendor.home, ["claude", *flags])
        self.process = psutil.Process(self.terminal.pid)
        self._tmux = self.process.parent()
        self.becomes("idle")
        self.terminal.shows("❯")
        self.id = self.listing["sessionId"]

    @property
    def listing(self):
        try:
            return json.loads((self.vendor.config / "sessions" / f"{self.terminal.pid}.json").read_bytes())
        except (OSError, ValueError):
            return {}

    def becomes(self, status):
        until(lambda: self.listing.get("status") == status, 90, self.terminal.screen)

    def shows(self, text):
        self.terminal.shows(text)

    def prompt(self, text):
        # Enter that arrives with the text is taken for part of a paste.
        self.terminal.type(text)
        until(
            lambda: text[-20:] in re.sub(r"\n +", "", self.terminal.screen().rpartition("❯\xa0")[2]),
            60,
            self.terminal.screen,
        )
        self.terminal.press("Enter")

    def turn(self, text):
        """Type a turn, and wait until it is over and on disk."""
        self.prompt(text)
        self.vendor.model.sees(text)
        until(lambda: b'"type":"assistant"' in self.vendor.transcript(self.id).partition(text.encode())[2], 60)
        self.becomes("idle")

    def clear(self):
        """Type /clear, and return the id of the conversation that was left."""
        old = self.id
        self.prompt("/clear")
        self.id = until(lambda: (now := self.listing.get("sessionId")) != old and now, 60, self.terminal.screen)
        self.becomes("idle")
        return old

    def direct(self, text):
        frame = {"type": "user", "message": {"role": "user", "content": text}, "session_id": self.id}
        with socket.socket(socket.AF_UNIX) as inbox:
            inbox.connect(self.listing["messagingSocketPath"])
            inbox.sendall(json.dumps(frame).encode() + b"\n")

    def freeze(self):
        # tmux first, since it wakes a pane that has stopped.
        for process in (self._tmux, self.process):
            process.suspend()
            until(lambda stopped=process: stopped.status() == psutil.STATUS_STOPPED)

    def thaw(self):
        self._tmux.resume()
        self.process.resume()

    def close(self):
        self.prompt("/exit")
        self._ends()

    def kill(self):
        self.process.kill()
        with contextlib.suppress(psutil.NoSuchProcess):
            self._tmux.resume()
        self._ends()

    def _ends(self):
        until(lambda: not self.process.is_running(), 60, self.terminal.screen)


class ClaudeCode(Vendor):
    provider = "claude_code_cli"
    needs = ("claude", "tmux")

    def __init__(self, home, model):
        super().__init__(home, model)
        home.add_program("claude")
        model.dialects["/v1/messages"] = answer
        self.config = home.path / ".claude"
        self.config.mkdir()
        self.transcripts = self.config / "projects" / re.sub("[^A-Za-z0-9]", "-", str(home.project))
        trusted = {str(home.project): {"hasTrustDialogAccepted": True}}
        (home.path / ".claude.json").write_text(json.dumps({"hasCompletedOnboarding": True, "projects": trusted}))
        # In its settings rather than the environment, which other vendors in this home would read too.
        offline = {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_AUTH_TOKEN": "dummy"}
        self.configure(env=offline | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"})

    def configure(self, **settings):
        path = self.config / "settings.json"
        before = json.loads(path.read_bytes()) if path.exists() else {}
        path.write_text(json.dumps(before | settings, indent=2) + "\n")

    def transcript(self, session_id):
        path = self.transcripts / f"{session_id}.jsonl"
        return path.read_bytes() if path.exists() else b""

    def open(self, title, *flags, mode="manual"):
        # Its own default mode is auto, which needs a check that only the vendor's server can make.
        session = ClaudeSession(self, title, ["--permission-mode", mode, f"--name={title}", *flags])
        session.turn(f"hello {uuid.uuid4().hex[:8]}")
        return session

    def hosts(self, session_id):
        """The pids of the programs that have this session now."""
        live = Listings().live(self.config, session_id)
        return [listing.process.pid for listing in live]

    def resume(self, session_id):
        """Open a stored session again, as its user would."""
        return ClaudeSession(self, "", ["--permission-mode", "manual", "--resume", session_id])

    def close(self):
        # The daemon of background sessions keeps its sockets here, under a hash of its home, whatever TMPDIR says.
        name = hashlib.sha256(bytes(self.config)).hexdigest()[:8]
        shutil.rmtree(f"/tmp/cc-daemon-{os.getuid()}/{name}", ignore_errors=True)

    def fabricate(self, count, transcript_bytes):
        self.transcripts.mkdir(parents=True, exist_ok=True)
        for number in range(count):
            session_id = str(uuid.uuid4())
            common = {"isSidechain": False, "cwd": str(self.home.project), "sessionId": session_id}
            asked = {"type": "user", "message": {"role": "user", "content": "hello"}, "permissionMode": "default"}
            said = {"type": "assistant", "message": {"content": [{"type": "text", "text": "filler " * 500}]}}
            titled = {"type": "custom-title", "customTitle": f"closed-{number}", "sessionId": session_id}
            first, filler, last = (
                json.dumps(each, separators=(",", ":")) + "\n" for each in (asked | common, said | common, titled)
            )
            text = first + filler * (transcript_bytes // len(filler)) + last
            (self.transcripts / f"{session_id}.jsonl").write_text(text)


VENDORS = [ClaudeCode]
