"""One scripted model for every vendor, on loopback. Each vendor's rig gives it the dialect of that vendor's API.

It acts on words in whatever is new since its last answer:

    PING:x            replies "PONG:x" by following the message's reply line literally
    ECHO              replies "ECHO" that way, so two such sessions never stop
    CALL:b64          calls the AxiOwl tool that `call(...)` encoded
    BLOCK:gate        answers only after `model.open(gate)`, which keeps the session busy

Anything else, and any tool result, gets the text "ok".
"""

import base64
import collections
import contextlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.rig.home import until


@dataclass
class Turn:
    """One request to the model."""

    session: str
    """The vendor's session id, where its requests carry one."""
    text: str
    """The user text since the last answer."""
    tool_results: list = field(default_factory=list)
    request: dict = field(default_factory=dict, repr=False)
    at: float = field(default_factory=time.time)


@dataclass
class Action:
    text: str = "ok"
    tool: str = ""
    """One of AxiOwl's tools by its own name. The dialect spells it as the vendor does."""
    arguments: dict = field(default_factory=dict)


def call(tool, **arguments):
    """Words that make the session that reads them call this tool."""
    return "CALL:" + base64.urlsafe_b64encode(json.dumps([tool, arguments]).encode()).decode()


def reply_arguments(text):
    """The JSON object that ends the last reply line in this text."""
    line = [line for line in text.split("\n") if "axiowl_send_message" in line and '"receipt_for"' in line][-1]
    return json.JSONDecoder().raw_decode(line[line.index('{"to"') :])[0]


class Model:
    def __init__(self):
        self.turns = []
        self.dialects = {}
        """Request path, without its query -> function(model, headers, body) that returns or yields the bytes of a
        text/event-stream, or returns a dict to send as JSON. It calls `model.decide` for all but side requests."""
        self._gates = collections.defaultdict(threading.Event)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def decide(self, turn):
        self.turns.append(turn)
        if gate := re.search(r"BLOCK:([\w-]+)", turn.text):
            self._gates[gate[1]].wait(600)
        if found := re.search(r"CALL:([\w=-]+)", turn.text):
            tool, arguments = json.loads(base64.urlsafe_b64decode(found[1]))
            return Action(tool=tool, arguments=arguments)
        if found := re.search(r"PING:[\w-]+|\bECHO\b", turn.text):
            body = found[0].replace("PING", "PONG", 1)
            return Action(tool="axiowl_send_message", arguments=reply_arguments(turn.text) | {"body": body})
        return Action()

    def open(self, gate):
        self._gates[gate].set()

    def turns_with(self, words):
        return [turn for turn in self.turns if words in turn.text]

    def sees(self, words, timeout=60):
        """Wait for the first request whose new text holds these words."""
        return until(lambda: self.turns_with(words), timeout, f"the model never saw {words!r}")[0]

    def close(self):
        for gate in list(self._gates.values()):
            gate.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        dialect = self.server.model.dialects.get(self.path.partition("?")[0])
        if not dialect:
            self.send_error(404)
            return
        answer = dialect(self.server.model, self.headers, json.loads(body))
        is_json = isinstance(answer, dict)
        with contextlib.suppress(ConnectionError):
            self.send_response(200)
            self.send_header("content-type", "application/json" if is_json else "text/event-stream")
            self.end_headers()
            for chunk in [json.dumps(answer).encode()] if is_json else [answer] if type(answer) is bytes else answer:
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass
