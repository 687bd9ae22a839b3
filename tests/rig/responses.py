"""The streamed Responses dialect, as Codex speaks it. It adds one word to the scripted model's:

TOOL:b64          makes the call to one of Codex's own tools that `own_tool(...)` encoded
"""

import base64
import json
import re
import uuid

from tests.rig.model import Turn


def own_tool(name, namespace=None, **arguments):
    return "TOOL:" + base64.urlsafe_b64encode(json.dumps([namespace, name, arguments]).encode()).decode()


def answer(model, headers, body):
    if "thread_title" in headers.get("x-codex-turn-metadata", ""):
        return _stream(_text("untitled"))
    turn = _read_turn(headers.get("thread-id", ""), body)
    action = model.decide(turn)
    if found := re.search(r"TOOL:([\w=-]+)", turn.text):
        return _stream(_call(*json.loads(base64.urlsafe_b64decode(found[1]))))
    return _stream(_call("mcp__axiowl", action.tool, action.arguments) if action.tool else _text(action.text))


def _read_turn(session, body):
    items = body["input"]
    answers = [n for n, item in enumerate(items) if item.get("role") == "assistant" or item["type"] == "function_call"]
    new = items[answers[-1] + 1 if answers else 0 :]
    said = [_joined(item["content"]) for item in new if item.get("role") == "user"]
    # A turn that was interrupted has no answer, yet what it said is no longer new.
    text = "\n".join(said).rpartition("</turn_aborted>")[2]
    return Turn(session, text, [_joined(item["output"]) for item in new if "output" in item], body)


def _joined(content):
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def _text(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def _call(namespace, name, arguments):
    call = {"type": "function_call", "call_id": uuid.uuid4().hex, "name": name, "arguments": json.dumps(arguments)}
    return call | ({"namespace": namespace} if namespace else {})


def _stream(item):
    events = [
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": uuid.uuid4().hex}},
    ]
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
