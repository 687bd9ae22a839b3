"""The edge contract. An edge knows one vendor's program and no queue: it takes one message and returns one outcome.

Order, retry, holds and evidence are decided outside it. Edges run on the broker's event loop, so they do slow file
work in a thread. Nothing that an edge returns or raises may quote a body, a key or a token: it goes into the logs.
"""

import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from axiowl.errors import AxiOwlError
from axiowl.host.paths import StateRoot
from axiowl.model import Json, Sighting
from axiowl.settings import Settings

if TYPE_CHECKING:
    import psutil

    from axiowl.providers.bridge import Bridge
    from axiowl.providers.steps import Step, Wiring


class Verdict(StrEnum):
    NOT_SENT = "not_sent"
    """From `deliver`: the provider certainly does not have it. Tried again after a backoff or a nudge.
    From `confirm`: the provider is proved never to have got it, or to have dropped it."""
    ACCEPTED = "accepted"
    """The provider acknowledged it, or still has it queued. `confirm` is asked until that changes."""
    SEEN = "seen"
    """It is in the session's own record."""
    HELD = "held"
    """Not sent, and kept back until `axiowl release` or until the session is open.
    After `begin`, only with proof that the provider no longer has it."""
    HELD_BY_PROVIDER = "held_by_provider"
    """The provider has it, behind a control that is its user's to lift. `confirm` is asked until that changes."""
    REFUSED = "refused"
    """It will never arrive. Final."""
    POSSIBLY_SENT = "possibly_sent"
    """Cannot be told either way."""


class Outcome(NamedTuple):
    verdict: Verdict
    reason: str
    """For the sender: what was observed, what it waits for, or who can release it. Keep it the same from one try
    to the next, since each change is logged."""
    retry_in: float | None = None
    """Seconds until the next try or look, in place of the backoff."""
    untouched: bool = False
    """With NOT_SENT after `begin`: our own last check put it off, so the provider never had it and dropped nothing."""


@dataclass(frozen=True, slots=True)
class Parcel:
    """One message on its way to one session."""

    message_id: str
    provider: str
    session_id: str
    folder: str
    text: str
    """What the receiver is to see. It starts with "Message from" and holds `message_id`."""
    method: str
    """One of the edge's `methods` if the sender chose it, with no fallback; else empty. In `confirm`, the one used."""
    released: bool
    """The operator released it from a hold of this edge, so that hold no longer applies."""
    mark: str
    """In `confirm`: what was given to `begin`."""
    begin: Callable[[str, str], Awaitable[None]]
    """`await parcel.begin(method, mark)` syncs the attempt to disk. Call it once, just before the first act that
    could hand the text over, and let what it raises pass: the message may have been cancelled. An exception before
    it means not sent; after it, possibly sent. `mark` is whatever `confirm` needs after a crash, such as an offset."""

    @property
    def opening(self) -> str:
        """What to look for in a vendor's record. The id alone would also match a message that quotes it."""
        head, message_id, _ = self.text.partition(self.message_id)
        return head + message_id

    def is_in(self, turn: str) -> bool:
        """Whether a turn holds this message, for vendors that wrap a text or change its spacing."""
        return self.message_id in turn and " ".join(self.opening.split()) in " ".join(turn.split())


@dataclass(frozen=True)
class Caller:
    """The process at the other end of a local connection."""

    pid: int = 0
    cwd: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    """Only variables whose names end in `_SESSION_ID`, `_THREAD_ID` or `_CONVERSATION_ID`."""

    @cached_property
    def ancestors(self) -> Sequence["psutil.Process"]:
        """Nearest first."""
        from axiowl.host.children import ancestors

        return ancestors(self.pid) if self.pid else []


class ToolCall(NamedTuple):
    """One MCP call, as the host sent it."""

    caller: Caller
    client_name: str
    tool: str
    meta: Mapping[str, Any]
    arguments: Mapping[str, Any]
    """The model wrote these. A stamp among them counts only if our plugin or hook vouches for it."""


class HookCall(NamedTuple):
    """One run of `axiowl hook PROVIDER EVENT`."""

    caller: Caller
    event: str
    payload: Json
    answer: Callable[[Json], Awaitable[bool]]
    """Prints this on the hook's standard output, and says whether it was written. At most once."""


class Rating(StrEnum):
    SUPPORTED = "supported"
    """Proved on the real program."""
    EXPERIMENTAL = "experimental"
    """Written, and run only against a fake."""
    TARGET = "target"
    UNSUPPORTED = "unsupported"


class Support(NamedTuple):
    """One provider's row of the support matrix."""

    discover: Rating
    deliver: Rating
    confirm: Rating
    identify: Rating
    create: Rating
    rename: Rating
    setup: Rating
    tested_version: str = ""


class Finding(NamedTuple):
    """A fault that `axiowl doctor` reports."""

    problem: str
    next_step: str


class EdgeHost(Protocol):
    """What the broker offers an edge. Sessions are named by id within the edge's own store."""

    @property
    def root(self) -> StateRoot: ...

    @property
    def settings(self) -> Settings: ...

    def environment(self) -> dict[str, str]:
        """For finding the vendor's home and running its program: what `setup` recorded, and no session's identity."""

    def program(self) -> str | None:
        """The full path of the vendor's program, if it is installed."""

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run this until it ends or the broker stops. What it raises is logged."""

    def nudge(self, session_id: str | None = None) -> None:
        """Something changed for this session, or for all: try or look for its mail now."""

    def has_mail(self, session_id: str) -> bool:
        """Whether the session's lane has a message that is neither held nor finished."""

    async def user_turn(self, session_id: str) -> None:
        """A person typed a turn in this session, which resets its loop depth."""


class Edge:
    """Subclass this, and override what the vendor offers. Calls name a provider, since an edge may serve two."""

    support: ClassVar[Mapping[str, Support]]
    methods: ClassVar[tuple[str, ...]] = ()
    programs: ClassVar[tuple[str, ...]] = ()
    """Names of the vendor's program on PATH; the first found is used."""
    home_variables: ClassVar[tuple[str, ...]] = ()
    """Variables that say where the vendor keeps its files. `setup` records them. Never keys."""
    shell_variables: ClassVar[tuple[str, ...]] = ()
    """Variables that name the session in a shell that it started, the best first."""
    session_variables: ClassVar[tuple[str, ...]] = ()
    """Other variables that a session gives its children, which a program that we start must not inherit."""
    max_text_bytes: ClassVar[int | None] = None
    """The most that the vendor takes of `Parcel.text` in UTF-8. More is refused at intake."""
    max_wait_seconds: ClassVar[float] = 50.0
    """How long an MCP tool may wait: safely under this host's tool timeout."""
    restart_advice: ClassVar[str] = ""
    """What `setup` tells the user about sessions that were already open."""

    def __init__(self, host: EdgeHost) -> None:
        self.host = host

    @property
    def home(self) -> Path:
        """The user's home folder, as `setup` saw it."""
        env = self.host.environment()
        return Path(env.get("USERPROFILE" if sys.platform == "win32" else "HOME") or Path.home())

    async def discover(self) -> list[Sighting]:
        """Every root session of this edge's providers, open or closed. Returns at once if the vendor is absent."""
        return []

    async def probe(self, session_id: str) -> Sighting | None:
        """One session as it is now, or None if there is none. Every send asks this, so it should take milliseconds."""
        return next((found for found in await self.discover() if found.session_id == session_id), None)

    async def deliver(self, parcel: Parcel) -> Outcome:
        """Hand one message over, or say why not yet. A busy session is NOT_SENT. One call at a time per session."""
        raise _unsupported(parcel.provider, "take messages")

    async def confirm(self, parcel: Parcel) -> Outcome:
        """Look for a message at the provider, after ACCEPTED, POSSIBLY_SENT or a crash. Never sends it again."""
        return Outcome(Verdict.POSSIBLY_SENT, "this provider keeps no record that AxiOwl can read")

    async def identify(self, call: ToolCall) -> Sighting | None:
        """The root session that made an MCP call, or None if the host is not this edge's. Runs on every call.

        Only `provider` and `session_id` need be filled in. Raises `sender_unresolved` if the host is this edge's and
        names no session.
        """
        return None

    async def create(self, provider: str, name: str, folder: str, greeting: str) -> Sighting | None:
        """Start a session, or return None if one was started but the vendor gave no id.

        The user's first message follows through `deliver`. Where a session cannot exist without a turn, send
        `greeting`, which asks for nothing. Raises `provider_failed`.
        """
        raise _unsupported(provider, "create sessions")

    async def rename(self, provider: str, session_id: str, name: str) -> str:
        """Retitle a session, and return the title that the vendor kept. Raises `provider_failed`."""
        raise _unsupported(provider, "rename sessions", "`axiowl registry alias` gives it a name of your own.")

    async def serve_bridge(self, bridge: "Bridge") -> None:
        """Runs for as long as one of this edge's plugins is connected: `async for event in bridge`."""

    async def hook(self, call: HookCall) -> None:
        """Answer one of the vendor's hooks, or return with no answer to print nothing."""

    def is_installed(self) -> bool:
        return self.host.program() is not None

    def setup_steps(self, wiring: "Wiring") -> "list[Step]":
        """All that wires this vendor to AxiOwl. `setup`, `setup --remove` and `doctor` each walk this list."""
        return []

    async def version(self) -> str:
        """What the installed program says its version is; empty if that cannot be told."""
        from axiowl.host.children import run

        if not (program := self.host.program()):
            return ""
        return (await run([program, "--version"], env=self.host.environment(), timeout=20)).stdout.strip()

    async def findings(self) -> list[Finding]:
        """Faults beyond a missing setup step, such as a vendor's setting that refuses all mail."""
        return []


def _unsupported(provider: str, act: str, hint: str = "`axiowl list providers` shows what each can do.") -> AxiOwlError:
    return AxiOwlError("unsupported", f"{provider} offers no way to {act}.", hint)
