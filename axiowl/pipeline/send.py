"""One send, as it travels down the stages. Each stage fills in its own fields."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from axiowl.errors import AxiOwlError
from axiowl.model import Agent, Identity, Json
from axiowl.outbox.intake import Intake
from axiowl.providers.base import Caller

MAX_TARGETS = 10_000
_LABEL_CHARACTERS = 500
_OPTIONS = frozenset({"from_node", "run_id", "receipt_for", "method", "key", "expires"})
_IS_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}").fullmatch

Result = list[Json] | AxiOwlError


class Sender(NamedTuple):
    agent: Agent
    identity: str
    resolved_by: str

    @classmethod
    def claimed(cls, agent: Agent, how: str) -> "Sender":
        return cls(agent, Identity.CLAIMED.value, how)


@dataclass(slots=True)
class Send:
    caller: Caller
    """Sends from one caller are accepted in the order in which they came."""
    done: Callable[[Result], None]
    ids: list[str] = field(default_factory=list)
    to: list[str] = field(default_factory=list)
    body: str = ""
    sender_address: str | None = None
    sender_node: str = ""
    run_id: str = ""
    receipt_for: str = ""
    key: str = ""
    method: str = ""
    expires: float | None = None
    error: AxiOwlError | None = None
    """A refusal of the whole send. It still travels to the commit, for its evidence, or in case it is a repeat."""
    # resolve and repair_discovery
    sender: Sender | None = None
    targets: list[Agent | AxiOwlError] = field(default_factory=list)
    discovered: bool = False
    # build_body
    intake: Intake | None = None
    # dispatch
    result: Result | None = None


def read_send(fields: Json, caller: Caller, done: Callable[[Result], None]) -> Send:
    """A send from a request's fields. What is wrong with them becomes its `error`."""
    send = Send(caller, done, fields.get("ids", []), fields.get("to", []), fields.get("body", ""), fields.get("from"))
    try:
        _check(send, fields)
    except AxiOwlError as error:
        # Nothing of it can be trusted to be text, and the evidence needs only its first target.
        first = send.to[0] if type(send.to) is list and send.to and type(send.to[0]) is str else ""
        message_id = send.ids[0] if type(send.ids) is list and send.ids and type(send.ids[0]) is str else ""
        send = Send(caller, done, [message_id[:64]], [first], error=error)
    return send


def _check(send: Send, fields: Json) -> None:
    if type(send.to) is not list or type(send.ids) is not list or len(send.to) != len(send.ids):
        raise _bad("A send needs one id for each target.")
    if len(send.to) > MAX_TARGETS:
        raise AxiOwlError("bad_request", f"A send may have {MAX_TARGETS:,} targets.", "Split it, or use a batch.")
    if not send.to:
        raise _no_target()
    for message_id, address in zip(send.ids, send.to, strict=True):
        if type(message_id) is not str or not _IS_UUID(message_id):
            raise _bad("A message id must be a UUID.")
        if not _label("to", address).strip():
            raise _no_target()
    if len(send.ids) > 1 and len(set(send.ids)) < len(send.ids):
        raise _bad("Each target needs an id of its own.")
    if type(send.body) is not str:
        raise _bad("`body` must be a string.")
    if not send.body or send.body.isspace():
        raise AxiOwlError("empty_body", "The body is empty.", "Give the text to send.")
    if send.sender_address is not None:
        _label("from", send.sender_address)
    if not _OPTIONS.isdisjoint(fields):
        _check_options(send, fields)


def _check_options(send: Send, fields: Json) -> None:
    send.sender_node = _label("from_node", fields.get("from_node"))
    send.run_id = _label("run_id", fields.get("run_id"))
    send.receipt_for = _label("receipt_for", fields.get("receipt_for")).strip().lower()
    send.method = _label("method", fields.get("method"))
    send.key = _label("key", fields.get("key"))
    if fields.get("key") == "":
        raise AxiOwlError("bad_request", "The key is empty.", "Give a key, or leave it out.")
    if (expires := fields.get("expires")) is not None:
        if type(expires) not in (int, float) or expires < 0:
            raise _bad("`expires` must be a number of seconds.")
        send.expires = expires


def _label(name: str, value: object) -> str:
    if type(value) is str and len(value) <= _LABEL_CHARACTERS:
        return value
    if value is None:
        return ""
    if type(value) is int and name in ("key", "run_id"):
        return str(value)
    raise _bad(f"`{name}` must be a string of at most {_LABEL_CHARACTERS} characters.")


def _no_target() -> AxiOwlError:
    return AxiOwlError("empty_target", "No target is named.", "Give a name, alias or session id from `list agents`.")


def _bad(message: str) -> AxiOwlError:
    return AxiOwlError("bad_request", message, "Correct that field.")
