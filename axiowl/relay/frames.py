"""The relay's frames, and the check of every field that another node sends. docs/relay-protocol.md describes them."""

import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from axiowl import __version__
from axiowl.errors import AxiOwlError
from axiowl.model import Identity, Json, Reach, State
from axiowl.outbox.message import Message
from axiowl.outbox.relay import NOT_YET, Parcel, revision
from axiowl.registry.enrollment import is_storable
from axiowl.registry.nodes import is_node_id
from axiowl.text import one_line
from axiowl.wire.frames import decode

PROTOCOL = 1
Check = Callable[[Any], object]


def text(limit: int) -> Check:
    return lambda value: type(value) is str and len(value) <= limit


def matching(pattern: str) -> Check:
    matches = re.compile(pattern, re.ASCII).fullmatch
    return lambda value: type(value) is str and matches(value)


def one_of(values: Any) -> Check:
    allowed = frozenset(map(str, values))
    return lambda value: type(value) is str and value in allowed


def list_of(check: Check, limit: int) -> Check:
    return lambda value: type(value) is list and len(value) <= limit and all(map(check, value))


def whole(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**53


def truth(value: Any) -> bool:
    return type(value) is bool


def _seconds(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and value >= 0)


def _name(value: Any) -> bool:
    return type(value) is str and bool(value) and one_line(value) == value


def session(value: Any) -> bool:
    return type(value) is str and is_storable(value)


def _object(value: Any) -> bool:
    return type(value) is dict


_UUID = r"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"
uuid, word, store_id = matching(_UUID), matching(r"\w{1,64}"), matching(r"[\w-]{1,64}")


class Shape:
    """An object's fields: a check for each, or (check, default) for one that may be left out."""

    def __init__(self, what: str, /, **fields: Check | tuple[Check, object]) -> None:
        self._what = what
        self._checks = {name: rule[0] if isinstance(rule, tuple) else rule for name, rule in fields.items()}
        self._defaults = {name: rule[1] for name, rule in fields.items() if isinstance(rule, tuple)}

    def read(self, fields: object) -> Json:
        """The same fields with their defaults. An error names a field and never quotes a value."""
        if not isinstance(fields, dict):
            raise bad(f"{self._what} is not an object")
        checks = self._checks
        for name, value in fields.items():
            if name not in checks:
                raise bad(f"{self._what} has no field {name[:40]!r}")
            if not checks[name](value):
                raise bad(f"{self._what} has a bad `{name}`")
        if len(filled := self._defaults | fields) < len(checks):
            raise bad(f"{self._what} lacks `{min(checks.keys() - filled.keys())}`")
        return filled


def _frames(**types: Mapping[str, Any]) -> dict[str, Shape]:
    return {kind: Shape(f"the {kind} frame", type=word, **fields) for kind, fields in types.items()}


_STATE = {"id": uuid, "store": store_id, "state": one_of(State), "reason": text(4000), "revision": whole}
_REFUSAL = {"id": uuid, "store": store_id, "code": word, "message": text(4000)}
_FRAMES = _frames(
    mail={
        "id": uuid,
        "after": (matching(f"({_UUID})?"), ""),
        "store": (store_id, ""),
        "provider": word,
        "session": session,
        "from_name": _name,
        "from_provider": word,
        "from_session": session,
        "from_node": (text(63), ""),
        "identity": (one_of(Identity), Identity.CLAIMED.value),
        "body": lambda value: type(value) is str and value and not value.isspace(),
        "run_id": (text(500), ""),
        "receipt_for": (text(500), ""),
        "method": (text(500), ""),
        "time_left": (_seconds, None),
        "depth": (whole, 0),
        "hop_ages": (list_of(whole, 10_000), ()),
    },
    ack=_STATE,
    report=_STATE,
    noted={"id": uuid, "revision": whole},
    refused=_REFUSAL,
    wait=_REFUSAL | {"provider": word, "session": session},
    call={"id": uuid, "op": word, "arguments": (_object, {})},
    result={"id": uuid, "result": (lambda value: True, None), "error": (_object, None)},
    ping={"number": (whole, 0)},
    pong={"number": (whole, 0)},
    changed={},
    bye={},
)
_HELLO = Shape(
    "the hello",
    type=one_of(["hello"]),
    protocol=whole,
    version=(text(40), ""),
    node=lambda value: type(value) is str and is_node_id(value),
    store=store_id,
)
_ERROR = Shape("the error", code=word, message=text(20_000), hint=(text(4000), ""))
AGENT = Shape(
    "an agent",
    name=_name,
    aliases=(list_of(lambda alias: _name(alias) and "," not in alias, 100), ()),
    provider=word,
    session=session,
    folder=(text(4096), ""),
    reach=one_of(Reach),
    is_open=truth,
    is_title=truth,
    problem=(text(500), ""),
)
_CREATED = Shape(
    "the result",
    state=one_of(["enrolled", "pending"]),
    display_name=_name,
    provider=word,
    provider_session_id=lambda value: value is None or session(value),
    folder=text(4096),
    reason=text(1000),
)
_RENAMED = Shape("the result", display_name=_name)


def bad(what: str) -> AxiOwlError:
    return AxiOwlError("bad_frame", f"A frame is malformed: {what}.", "The relay protocol's page lists the fields.")


def parse(line: bytes) -> Json:
    """One object, its fields unchecked."""
    try:
        return decode(line)
    except AxiOwlError:
        raise bad("the line is not a JSON object") from None


def checked(frame: Json) -> Json:
    kind = frame.get("type")
    if type(kind) is not str or kind not in _FRAMES:
        raise bad("its `type` is missing, unknown or out of place")
    return _FRAMES[kind].read(frame)


def result_of(op: str, result: Any) -> Any:
    if op == "create":
        return _CREATED.read(result) | {"message_id": None}
    if op == "rename":
        return _RENAMED.read(result)
    if op == "trace":
        if not list_of(_object, 100_000)(result):
            raise bad("a trace is not a list of objects")
        return result
    if not _object(result) or result.get("type") not in ("ack", "refused"):
        raise bad("the result is not a message's state")
    return checked(result)


def error_in(fields: object, node: str) -> AxiOwlError:
    """Another node's error, as one that can be shown here."""
    wanted = {name: fields[name] for name in ("code", "message", "hint") if name in fields} if _object(fields) else None  # type: ignore[index,operator]
    error = _ERROR.read(wanted)
    return AxiOwlError(
        error["code"], f"Node {node} says: {one_line(error['message'], 1000)}", one_line(error["hint"], 500)
    )


def hello(node: str, store: str) -> Json:
    return {"type": "hello", "protocol": PROTOCOL, "version": __version__, "node": node, "store": store}


def check_protocol(frame: Json) -> None:
    if whole(theirs := frame.get("protocol")) and theirs != PROTOCOL:
        what = f"One end speaks relay protocol {theirs}, and AxiOwl {__version__} at the other speaks {PROTOCOL}."
        raise AxiOwlError("version_mismatch", what, "Install the same version of AxiOwl on both.")


def read_hello(frame: Json) -> Json:
    """The version comes first, since another version's hello may have other fields."""
    check_protocol(frame)
    if frame.get("type") != "hello":
        raise bad("the first frame must be a hello")
    return _HELLO.read(frame)


def mail(parcel: Parcel, store: str) -> Json:
    """Times go as seconds from now, since two machines' clocks need not agree."""
    message, body, after = parcel
    frame: Json = {
        "type": "mail",
        "id": message.id,
        "after": after,
        "store": store,
        "provider": message.provider,
        "session": message.session_id,
        "from_name": one_line(message.sender_name),
        "from_provider": message.sender_provider,
        "from_session": message.sender_session,
        "identity": message.identity,
        "body": body.decode(),
    }
    if message.run_id or message.receipt_for or message.method:
        frame |= {"run_id": message.run_id, "receipt_for": message.receipt_for, "method": message.method}
    if message.expires_at:
        frame["time_left"] = max(0, round(message.expires_at - time.time(), 3))
    if message.depth:
        now = int(time.time())
        frame |= {"depth": message.depth, "hop_ages": [max(0, now - int(hop)) for hop in message.hops.split()]}
    return frame


def state(kind: str, message: Message, store: str) -> Json:
    fields = {"state": message.state, "reason": message.reason[:1000], "revision": revision(message)}
    return {"type": kind, "id": message.id, "store": store, **fields}


def refusal(message_id: str, error: AxiOwlError, store: str) -> Json:
    return {"type": "refused", "id": message_id, "store": store, "code": error.code, "message": error.message[:1000]}


def wait(frame: Json, error: AxiOwlError, store: str) -> Json:
    """It names the target, so that the origin knows the lane without reading its outbox."""
    return refusal(frame["id"], error, store) | {
        "type": "wait",
        "provider": frame["provider"],
        "session": frame["session"],
    }


def answer(frame: Json, outcome: Message | AxiOwlError, store: str) -> Json:
    if isinstance(outcome, Message):
        return state("ack", outcome, store)
    return wait(frame, outcome, store) if outcome.code in NOT_YET else refusal(frame["id"], outcome, store)
