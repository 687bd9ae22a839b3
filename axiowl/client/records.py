"""What the clients return: read-only views of the objects that `--json` prints, with the same field names.

`from` is a keyword in Python, so that field is the attribute `sender`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from axiowl.model import Json


class Record(Mapping[str, Any]):
    __slots__ = ("_fields",)

    def __init__(self, fields: Json) -> None:
        self._fields = fields

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (key := "from" if name in ("sender", "from_") else name) not in self._fields:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        return self._fields[key]

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._fields!r})"

    def as_dict(self) -> Json:
        return dict(self._fields)


class _Message(Record):
    __slots__ = ()
    message_id: str
    sender: str
    identity: str
    run_id: str | None
    receipt_for: str | None
    sent_at: str


class Receipt(_Message):
    """A message and what has been observed of it."""

    __slots__ = ()
    state: str
    reason: str
    to: str
    provider: str
    provider_session_id: str
    node_id: str
    duplicate: bool


class Mail(_Message):
    """A message as read from an inbox. `text` is what a session would have seen."""

    __slots__ = ()
    body: str
    text: str
    redelivered: bool


class Answer(Receipt):
    """A question's receipt, with its reply if one has come."""

    __slots__ = ()
    other_mail: list[str]
    """Ids of unread messages that the target has sent the asker since, other than the reply."""

    @property
    def reply(self) -> Mail | None:
        return self["reply"] and Mail(self["reply"])


class AgentInfo(Record):
    __slots__ = ()
    display_name: str
    aliases: list[str]
    provider: str
    provider_session_id: str
    node_id: str
    enabled: bool
    sendable: bool
    folder: str
    reach: str


class Created(Record):
    __slots__ = ()
    state: str
    """`enrolled`, or `pending` when the provider gave no session id."""
    display_name: str
    provider: str
    provider_session_id: str | None
    message_id: str | None
