"""The plain forms of the objects that several commands print."""

from collections.abc import Mapping
from typing import Any

from axiowl.model import LOCAL

Fields = Mapping[str, Any]


def address(name: str, node: str) -> str:
    return name if node == LOCAL else f"{name}@{node}"


def target(status: Fields) -> str:
    return address(status["to"], status["node_id"])


def receipt(status: Fields, delivery_log: str) -> str:
    lines = [
        "AxiOwl handoff receipt: MCP/CLI request accepted by AxiOwl.",
        f"Message ID: {status['message_id']}",
        f"Delivery state: {status['state']}",
        f"Provider: {status['provider']}",
        "Receipt boundary: provider delivery, provider wake-up, and provider reply are not implied.",
        f"Delivery log: {delivery_log}",
    ]
    if status["duplicate"]:
        lines.append("Duplicate: this was sent before, so nothing was sent now.")
    if status["provider"] != "mailbox" or status["node_id"] != LOCAL or status["state"] == "held":
        lines.append(f"Reason: {status['reason']}")
    if "warning" in status:
        lines.append(f"Warning: {status['warning']}")
    return "\n".join(lines)


def status(fields: Fields) -> str:
    return pairs(
        {
            "Message ID": fields["message_id"],
            "State": fields["state"],
            "Reason": fields["reason"],
            "To": f"{target(fields)} ({fields['provider']} {fields['provider_session_id']})",
            "From": f"{address(fields['from'], fields['from_node'])} ({fields['identity']} identity)",
            "Sent at": fields["sent_at"],
            "Run": fields["run_id"],
            "Answers": fields["receipt_for"],
            "Reply": fields["reply_id"],
        }
    )


def pairs(values: Fields) -> str:
    width = max(map(len, values)) + 2
    return "\n".join(f"{name + ':':{width}}{value}" for name, value in values.items() if value not in (None, ""))


def mail(fields: Fields) -> str:
    """The body stays inside its fence, so that it cannot pose as another message."""
    from axiowl.envelope import fence_for

    notes = [fields["from_provider"], f"{fields['identity']} identity", fields["sent_at"], f"id {fields['message_id']}"]
    if fields["receipt_for"]:
        notes.append(f"about {fields['receipt_for']}")
    if fields["redelivered"]:
        notes.append("redelivered")
    fence, body = fence_for(fields["body"]), fields["body"].removesuffix("\n")
    return (
        f"Message from {address(fields['from'], fields['from_node'])}\n({', '.join(notes)})\n{fence}\n{body}\n{fence}"
    )
