"""The streamed chat-completions dialect, which several vendors speak."""

import json
import uuid

from tests.rig.model import Action, Turn


def dialect(spell_call, session_of=lambda headers, body: ""):
    """`spell_call(action)` gives the vendor's (tool name, arguments). A request with no tools is a side request."""

    def answer(model, headers, body):
        action = model.decide(read_turn(session_of(headers, body), body)) if body.get("tools") else Action()
        return stream(action.text, spell_call(action) if action.tool else None)

    return answer


def read_turn(session, body):
    messages = body["messages"]
    start = max((n + 1 for n, message in enumerate(messages) if message["role"] == "assistant"), default=0)

    def texts(role):
        contents = [message["content"] for message in messages[start:] if message["role"] == role]
        return [c if isinstance(c, str) else "\n".join(part.get("text", "") for part in c) for c in contents]

    return Turn(session, "\n".join(texts("user")), texts("tool"), body)


def stream(text, tool_call=None):
    delta = {"role": "assistant", "content": text}
    if tool_call:
        function = {"name": tool_call[0], "arguments": json.dumps(tool_call[1])}
        one = {"index": 0, "id": f"call_{uuid.uuid4().hex[:16]}", "type": "function", "function": function}
        delta = {"role": "assistant", "tool_calls": [one]}
    head = {"id": uuid.uuid4().hex, "object": "chat.completion.chunk", "created": 0, "model": "m"}
    end = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if tool_call else "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    chunks = [head | {"choices": [{"index": 0, "delta": delta}]}, head | {"choices": [end], "usage": usage}]
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]).encode()
