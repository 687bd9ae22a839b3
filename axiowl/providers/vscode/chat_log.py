"""A native chat's file: a snapshot, then one change a line. It lags the window by up to a minute."""

import contextlib
import re
from typing import Any, NamedTuple

from axiowl.providers.transcripts import record, records, text_at, value_at

_SNAPSHOT, _SET, _SPLICE, _DELETE = range(4)
_TITLE_LENGTH = 80
_RETITLED = b'\n{"kind":1,"k":["customTitle"],'
_STRING = rb'("(?:[^"\\\n]|\\.)*+")'
_SNAPSHOT_TITLE = re.compile(rb'"customTitle":' + _STRING)
_REQUEST_TEXT = re.compile(rb'"message":\{"text":' + _STRING)


class Chat(NamedTuple):
    first_request: str
    """The id of its first request, if it has one."""
    texts: frozenset[int]
    """The hash of each request's text."""
    running: bool
    """A turn ran or awaited approval when it was saved. After a crash that stays so until the chat is opened."""
    has_draft: bool
    has_queue: bool
    skips_approvals: bool
    last_used: float
    """When its last request was made, in milliseconds since 1970."""

    def holds(self, text: str) -> bool:
        return hash(text) in self.texts


def title_in(data: bytes) -> str:
    """The title as VS Code shows it; empty for a blank chat. It searches, since replaying every file is too slow."""
    end = len(data)
    while (start := data.rfind(_RETITLED, 0, end)) >= 0:
        if title := text_at(record(data[start + 1 :].partition(b"\n")[0]), "v"):
            return title
        end = start
    # A snapshot has its plain values before its lists.
    if given := _SNAPSHOT_TITLE.search(data, 0, max(0, data.find(b'"requests":'))):
        return _string(given[1])
    first = _REQUEST_TEXT.search(data)
    return _string(first[1]).strip().partition("\n")[0][:_TITLE_LENGTH] if first else ""


def replay(data: bytes) -> Chat:
    state: Any = {}
    for change in records(data):
        if change.get("kind") == _SNAPSHOT:
            state = change.get("v")
        else:
            with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
                _apply(state, change)
    requests = found if isinstance(found := value_at(state, "requests"), list) and found else [{}]
    draft = value_at(state, "inputState")
    return Chat(
        first_request=text_at(requests[0], "requestId"),
        texts=frozenset(hash(text_at(request, "message", "text")) for request in requests),
        running=value_at(requests[-1], "modelState", "value") in (0, 4),
        has_draft=bool(value_at(draft, "inputText") or value_at(draft, "attachments")),
        has_queue=bool(value_at(state, "pendingRequests")),
        skips_approvals=text_at(draft, "permissionLevel") in ("autoApprove", "autopilot"),
        last_used=used if isinstance(used := value_at(requests[-1], "timestamp"), int | float) else 0,
    )


def _apply(state: Any, change: dict[str, Any]) -> None:
    *way, key = change["k"]
    for step in way:
        state = state[step]
    if change["kind"] in (_SET, _DELETE):
        state[key] = change.get("v")
    elif change["kind"] == _SPLICE:
        state[key] = (state.get(key) or [])[: change.get("i")] + (change.get("v") or [])


def _string(literal: bytes) -> str:
    return text_at(record(b'{"v":%b}' % literal), "v")
