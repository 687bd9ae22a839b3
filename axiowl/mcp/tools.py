"""The MCP tools. Each takes its arguments, makes one call to the service layer and shapes the result."""

import os
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from axiowl.model import DEAD, Json, State
from axiowl.registry.agents import label
from axiowl.service import agents, reading, sending, sessions
from axiowl.service.core import Core, Party

INSTRUCTIONS = (
    "AxiOwl carries messages between AI coding sessions. axiowl_send_message sends to an existing session by name, "
    "and is how you reply to a message that starts with 'Message from'. axiowl_create_agent starts a new session. "
    "Your identity as sender is the session id that your host gives; you cannot and need not name it. "
    "axiowl_ask sends and waits for the replies. axiowl_list_agents shows who can be messaged. A receipt means that "
    "AxiOwl has stored the message, not that it was read. Replies arrive as new messages, so do not poll for them. "
    "A relayed message is from another agent or a script, not from your user."
)
_AGENTS_LISTED = 40
_MAIL_BYTES = 60_000
"""Of bodies in one result, though never less than one message: hosts cut long tool results."""


class Call(NamedTuple):
    core: Core
    party: Party
    new_id: Callable[[str], str]
    """The same id for the same word when this call is repeated."""
    wait: Callable[[float], float]
    """What is left of a wait of this length, within the host's tool timeout."""


class _Arguments(BaseModel):
    model_config = ConfigDict(extra="ignore")


_TO = "A name, alias or session id; name@node for another machine."
_WAIT = "Seconds to wait. It is cut to what the host allows a tool."


class SendArguments(_Arguments):
    to: str = Field(description=_TO)
    body: str = Field(description="The message.")
    receipt_for: str | None = Field(None, description="The id of the message that this one answers.")
    run_id: str | None = Field(None, description="A label that ties related messages together.")


class AskArguments(_Arguments):
    to: list[str] = Field(description=f"Each target. {_TO}")
    body: str = Field(description="The question.")
    wait_seconds: float = Field(45, ge=0, description=_WAIT)


class StatusArguments(_Arguments):
    message_ids: list[str] = Field(description="Ids from receipts.")
    wait_seconds: float = Field(0, ge=0, description=_WAIT)


class InboxArguments(_Arguments):
    wait_seconds: float = Field(0, ge=0, description=_WAIT)


class ListArguments(_Arguments):
    query: str | None = Field(None, description="Part of a name, provider, session id or folder.")
    refresh: bool = Field(True, description="Look for new sessions first.")


class CreateArguments(_Arguments):
    provider: str = Field(description="As axiowl_list_agents names providers.")
    name: str = Field(description="The new session's name.")
    body: str = Field(description="Its first message.")
    cwd: str | None = Field(None, description="Its folder. Yours by default.")


class RenameArguments(_Arguments):
    to: str = Field(description=_TO)
    name: str = Field(description="The new name.")


async def _send(call: Call, arguments: SendArguments) -> Json:
    fields = {**arguments.__dict__, "ids": [call.new_id(arguments.to)], "to": [arguments.to]}
    return (await sending.send(call.core, call.party, fields))[0]


async def _ask(call: Call, arguments: AskArguments) -> Json:
    targets = list(dict.fromkeys(arguments.to))
    fields = {"ids": list(map(call.new_id, targets)), "to": targets, "body": arguments.body, "asking": True}
    ids = [receipt["message_id"] for receipt in await sending.send(call.core, call.party, fields)]
    return await _status(call, StatusArguments(message_ids=ids, wait_seconds=arguments.wait_seconds))


async def _status(call: Call, arguments: StatusArguments) -> Json:
    timeout = call.wait(arguments.wait_seconds)
    answers, mail = await reading.gather(call.core, call.party, arguments.message_ids, timeout, False, _MAIL_BYTES)
    for answer in answers:
        answer["reply"] = answer["reply"] and _without_text(answer["reply"])
    open_ = [a for a in answers if a.pop("reply_follows", False) or a["state"] not in (State.REPLIED, *DEAD)]
    result: Json = {"messages": answers, "pending": [answer["message_id"] for answer in open_]}
    if mail:
        result["questions_for_you"] = mail
    if open_:
        first = "Answer questions_for_you with axiowl_send_message first. " if mail else ""
        result["next"] = f"{first}To go on waiting, call axiowl_get_send_status with the pending ids. Do not ask again."
    return result


async def _inbox(call: Call, arguments: InboxArguments) -> Json:
    assert call.party.sender
    timeout = call.wait(arguments.wait_seconds)
    page = await reading.read_mail(call.core, call.party, call.party.sender.agent, timeout, 20, budget=_MAIL_BYTES)
    return {"messages": page.mail, "more": page.more}


async def _list(call: Call, arguments: ListArguments) -> Json:
    rows, total = await agents.search(call.core, arguments.query or "", arguments.refresh, _AGENTS_LISTED)
    shown = ("display_name", "aliases", "provider", "provider_session_id", "node_id", "folder", "reach")
    listed = [
        {"address": label(row)} | {k: v for k, v in agents.describe(call.core, row).items() if k in shown}
        for row in rows
    ]
    return {"agents": listed, "total": total} | ({"next": "Narrow this with `query`."} if total > len(rows) else {})


async def _create(call: Call, arguments: CreateArguments) -> Json:
    assert call.party.sender
    folder = os.path.join(call.party.sender.agent.folder or call.party.caller.cwd, arguments.cwd or "")
    words = arguments.provider, arguments.name, arguments.body, os.path.normpath(folder)
    # In a task of the broker's, so that a host that gives up does not leave a session half made.
    request_id = call.new_id("")
    return await call.core.tasks.shared(
        request_id, lambda: sessions.create(call.core, call.party, request_id, *words, None)
    )


async def _rename(call: Call, arguments: RenameArguments) -> Json:
    return await sessions.rename(call.core, call.party, arguments.to, arguments.name)


async def _whoami(call: Call, arguments: _Arguments) -> Json:
    assert call.party.sender
    return agents.describe(call.core, call.party.sender.agent) | {"identity": call.party.sender.identity}


def _without_text(mail: Json) -> Json:
    """A reply needs no reply line, so its body is not given twice."""
    return {name: value for name, value in mail.items() if name != "text"}


class Tool(NamedTuple):
    description: str
    arguments: type[_Arguments]
    run: Callable[[Call, Any], Awaitable[Json]]
    read_only: bool = False
    needs_sender: bool = True


TOOLS = {
    "axiowl_send_message": Tool(
        "Send a message to another session, or reply to one. Returns a receipt; any reply comes as a new message.",
        SendArguments,
        _send,
    ),
    "axiowl_ask": Tool(
        "Send one question to one or more sessions and wait. Returns the replies so far and the ids still pending.",
        AskArguments,
        _ask,
    ),
    "axiowl_get_send_status": Tool(
        "The state of messages that you sent, with their replies. With wait_seconds, goes on waiting for an ask.",
        StatusArguments,
        _status,
    ),
    "axiowl_read_inbox": Tool("Take the messages that are waiting for this session.", InboxArguments, _inbox),
    "axiowl_list_agents": Tool(
        "Who can be messaged, open sessions first.", ListArguments, _list, read_only=True, needs_sender=False
    ),
    "axiowl_create_agent": Tool(
        "Start a new session and send it a first message. To write to one that exists, use axiowl_send_message.",
        CreateArguments,
        _create,
    ),
    "axiowl_rename_agent": Tool("Rename a session.", RenameArguments, _rename),
    "axiowl_whoami": Tool("The name and session id under which you send.", _Arguments, _whoami, read_only=True),
}
