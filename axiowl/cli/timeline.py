"""A trace as one timeline, or as a Mermaid sequence diagram."""

import re
from datetime import datetime

from axiowl.cli.log import explain
from axiowl.cli.render import address, target
from axiowl.evidence.timeline import ROTATED, UNWRITTEN
from axiowl.model import DEAD, LOCAL, TROUBLE, Json, State
from axiowl.text import one_line

_TEXT_CHARACTERS = 1200
_NOTED = {*TROUBLE, *DEAD, "refused", "dropped", "retried", "released", "resumed", "returned_unread"}
"""Events that a diagram marks where they happened. Each arrow tells the rest."""


def plain(messages: list[Json]) -> str:
    numbers = {message["message_id"]: f"#{number}" for number, message in enumerate(messages, 1)}
    stages = _in_order(messages)
    began = _beginning(stages)
    lines = []
    for message in messages:
        run = f"  run {_line(message['run_id'])}" if message["run_id"] else ""
        route = f"{_sender(message)} -> {_line(target(message))}"
        lines.append(
            f"{numbers[message['message_id']]} {message['message_id']}  {route}{_about(message, numbers)}{run}"
        )
    lines.append("")
    width = len(str(len(messages))) + 1
    for message, stage in stages:
        event = f"{numbers[message['message_id']]:{width}} {_line(stage['event']):20}"
        lines.append(f"{_line(stage['at'] or ''):24} {_offset(stage, began):>10}  {event}  {_detail(stage)}".rstrip())
    lines.append("")
    if any(stage["node"] != LOCAL for _, stage in stages):
        lines.append("A stage marked @node has that node's time, and is placed by cause rather than by clock.")
    for message in messages:
        reason = f": {_line(message['reason'])}" if message["reason"] else "."
        lines.append(f"{numbers[message['message_id']]} is {message['state']}{reason}")
        lines += [f"   Note: {_line(note)}" for note in message["notes"]]
        if message["next_step"]:
            lines.append(f"   Next: {_line(message['next_step'])}")
    return "\n".join(lines)


def mermaid(messages: list[Json]) -> str:
    numbers = {message["message_id"]: f"#{number}" for number, message in enumerate(messages, 1)}
    stages = _in_order(messages)
    began = _beginning(stages)
    parties: dict[tuple[str, str], str] = {}
    heading, lines = ["sequenceDiagram"], []

    def party(node: str, session_id: str | None, name: str) -> str:
        """By session, so that namesakes get a column each."""
        if (key := (node, session_id or name)) not in parties:
            parties[key] = f"p{len(parties) + 1}"
            heading.append(f"    participant {parties[key]} as {_inert(name)}")
        return parties[key]

    for message, stage in stages:
        sender = party(message["from_node"], message["from_session_id"], _sender(message))
        receiver = party(message["node_id"], message["provider_session_id"], target(message))
        number, remarks = numbers[message["message_id"]], []
        if stage is message["stages"][0]:
            lost = message["state"] in (*DEAD, "refused")
            arrow = ("--" if message["receipt_for"] else "-") + ("x" if lost else ">>")
            first_here = next(each for each in message["stages"] if each["node"] == LOCAL)
            label = f"{number}{_about(message, numbers)} {_offset(first_here, began)} ({message['state']})"
            lines.append(f"    {sender}{arrow}{receiver}: {_inert(label)}")
            remarks += message["notes"]
        if stage["event"] in _NOTED:
            remarks.append(f"{stage['event']} {_offset(stage, began)}: {explain(stage)}")
        if stage is message["stages"][-1] and message["state"] == State.ACCEPTED:
            remarks.append(f"waits: {message['reason']}")
        lines += [f"    Note over {receiver}: {_inert(f'{number} {remark}')}" for remark in remarks]
    return "\n".join(heading + lines)


def _in_order(messages: list[Json]) -> list[tuple[Json, Json]]:
    stages = [(message, stage) for message in messages for stage in message["stages"]]
    return sorted(stages, key=lambda pair: pair[1]["position"])


def _beginning(stages: list[tuple[Json, Json]]) -> str:
    """By this node's clock. A message keeps the time of its acceptance even when that line is gone."""
    message, first = next(pair for pair in stages if pair[1]["node"] == LOCAL)
    return str(first["at"] or message["sent_at"])


def _offset(stage: Json, began: str) -> str:
    if stage["node"] != LOCAL:
        return _line(f"@{stage['node']}")
    if not stage["at"]:
        return ""
    return f"{(datetime.fromisoformat(stage['at']) - datetime.fromisoformat(began)).total_seconds():+.3f}s"


def _sender(message: Json) -> str:
    return _line(address(message["from"] or "?", message["from_node"]))


def _about(message: Json, numbers: dict[str, str]) -> str:
    original = message["receipt_for"]
    return f"  about {numbers.get(original) or _line(original)}" if original else ""


def _detail(stage: Json) -> str:
    if stage["event"] in (ROTATED, UNWRITTEN):
        return ""
    if stage["event"] == "handoff_started":
        return _line(f"edge {stage.get('edge')}, method {stage.get('method')}")
    if stage["event"] == State.ACCEPTED and "body_bytes" in stage:
        route = f"{stage['body_bytes']} B for {stage.get('provider')} session {stage.get('provider_session_id')}"
        found = ", after a discovery" if stage.get("targeted_discovery") else ""
        return _line(f"{route}{found}; {stage.get('identity')} identity")
    return _line(explain(stage))


def _line(text: str) -> str:
    return one_line(text, _TEXT_CHARACTERS)


def _inert(text: str) -> str:
    """Mermaid reads `;`, `#`, `%%`, `:`, `$$` and HTML in a label, so all but the plainest is written as a code."""
    return re.sub(r"[^\w .,()+@/\x80-\U0010ffff-]|[\ufb02\u00b0\u00b6]", lambda c: f"#{ord(c[0])};", _line(text) or "?")
