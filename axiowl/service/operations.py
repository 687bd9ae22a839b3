"""Every operation that a local client can call by name, with its arguments checked against its annotations."""

import importlib
import typing
from collections.abc import Callable
from functools import cache
from typing import Any

from axiowl.errors import AxiOwlError
from axiowl.model import Json
from axiowl.service import reading, sending
from axiowl.service.core import Core, Party

_MODULES = {
    "reading": "inbox wait statuses arrival purge",
    "sending": "reply release_all pause resume",
    "nodes": "nodes add_node verify_node remove_node join_fleet leave_fleet cancel retry release",
    "agents": "agents discover add_agent remove_agent enable alias expose",
    "sessions": "create rename",
    "overview": "status",
    "history": "trace trace_run log bodies snapshot",
}
"""A module is imported when one of its operations is first called."""
_HOME = {name: module for module, names in _MODULES.items() for name in names.split()}

WAITS = frozenset({"inbox", "wait", "arrival", "log"})
"""These end when their caller goes. All others finish, since they may have changed something."""


async def perform(core: Core, party: Party, request: Json) -> Any:
    op = request.get("op")
    if op == "send":
        return await sending.send(core, party, request)
    if op == "written":
        return await reading.written(core, party, list(map(str, request["ids"])))
    if not isinstance(op, str) or op not in _HOME:
        raise AxiOwlError("bad_request", f"There is no operation {str(op)[:40]!r}.", "Upgrade AxiOwl.")
    function, types = _operation(op)
    for name, expected in types.items():
        if not _is_a(request.get(name), expected):
            raise AxiOwlError(
                "bad_request", f"`{name}` must be {getattr(expected, '__name__', expected)}.", "Correct it."
            )
    await core.refresh()
    return await function(core, party, **{name: request.get(name) for name in types})


@cache
def _operation(op: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    function = getattr(importlib.import_module(f"axiowl.service.{_HOME[op]}"), op)
    hints = typing.get_type_hints(function)
    return function, {name: hint for name, hint in hints.items() if name not in ("core", "party", "return")}


def _is_a(value: object, expected: Any) -> bool:
    if typing.get_origin(expected) is list:
        (item,) = typing.get_args(expected)
        return isinstance(value, list) and all(isinstance(each, typing.get_origin(item) or item) for each in value)
    return isinstance(value, expected) or (type(value) is int and isinstance(0.0, expected))
