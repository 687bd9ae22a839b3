"""What the receiver sees around a body. The body itself is never changed."""

import re
from hashlib import sha256

import orjson

HEADING = "Message from "
_LONGEST_FENCE = 80
_RELAYED, _NOTICE = "Relayed by AxiOwl", "A notice from AxiOwl"
_REPLY = "To reply, call the tool axiowl_send_message (MCP server axiowl) with these arguments: "
_NO_ANSWER = "This is a reply, so no answer is needed. " + _REPLY.replace("To reply", "If you must add something")


def is_mail(text: str) -> bool:
    """Whether this is the start of something that we delivered, such as a title made from a session's first prompt."""
    return text.startswith(HEADING) and (_RELAYED in text or _NOTICE in text)


def fence_for(body: str) -> str:
    """What the body cannot close: more backticks than it has in a row, or past a line of those, its own hash."""
    longest = max(map(len, re.findall("`{3,}", body))) if "```" in body else 2
    return "`" * (longest + 1) if longest < _LONGEST_FENCE else f"====={sha256(body.encode()).hexdigest()}====="


def wrap(
    fence: str, message_id: str, sender: str, provider: str, identity: str, reply_to: str, run_id: str, is_reply: bool
) -> tuple[str, str]:
    """The text before and after the body."""
    arguments = {"to": reply_to, "receipt_for": message_id}
    if run_id:
        arguments["run_id"] = run_id
    arguments["body"] = "<your reply>"
    return (
        f"{HEADING}{sender}\n{_RELAYED}; the user did not type it here. "
        f"Provider: {provider}. Identity: {identity}. Message ID: {message_id}\n{fence}\n",
        f"\n{fence}\n{_NO_ANSWER if is_reply else _REPLY}{orjson.dumps(arguments).decode()}",
    )


def wrap_notice(body: str, message_id: str) -> tuple[str, str]:
    fence = fence_for(body)
    return (
        f"{HEADING}axiowl\n{_NOTICE}; the user did not type it here. Message ID: {message_id}\n{fence}\n",
        f"\n{fence}\nNo answer is needed, and none can be sent to axiowl.",
    )
