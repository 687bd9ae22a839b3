"""The words that every layer shares: states and their legal moves, agents, ids and times."""

import os
import time
from enum import StrEnum
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

Json = dict[str, Any]

LOCAL = "local"
"""The node id of this machine in the registry and the outbox."""
MAILBOX = "mailbox"
"""The built-in provider, and the name of the operator's own agent."""
SYSTEM = "axiowl"
"""The sender of notices."""


class State(StrEnum):
    ACCEPTED = "accepted_by_axiowl"
    HELD = "held"
    AT_PROVIDER = "accepted_by_provider"
    SEEN = "seen"
    REPLIED = "replied"
    UNCERTAIN = "uncertain"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


DEAD = frozenset({State.FAILED, State.EXPIRED, State.CANCELLED})
TROUBLE = frozenset({State.FAILED, State.EXPIRED, State.UNCERTAIN, State.HELD})
"""Reaching one of these after the receipt earns the sender a notice."""


def may_move(old: str, new: str) -> bool:
    """Whether a message may go from one state to another. What was seen is never unseen; final states stay."""
    if old == State.SEEN:
        return new == State.REPLIED
    return old != State.REPLIED and old not in DEAD


class Reach(StrEnum):
    """What a message to an agent does right now."""

    WAKES_NOW = "wakes_now"
    NEXT_TURN = "next_turn"
    ON_RESUME = "on_resume"
    PULL_ONLY = "pull_only"
    UNREACHABLE = "unreachable"


class Identity(StrEnum):
    PROVIDER = "provider"
    CLAIMED = "claimed"


class Agent(NamedTuple):
    """One row of registry/agents.tsv, with the fields named as its columns."""

    display_name: str
    aliases: tuple[str, ...]
    provider: str
    provider_session_id: str
    node_id: str = LOCAL
    enabled: bool = True
    sendable: bool = True
    source: str = ""
    first_seen_at: str = ""
    last_seen_at: str = ""
    last_verified_at: str = ""
    last_error: str = ""
    folder: str = ""
    provider_title: str = ""
    """The title that discovery last saw. While `display_name` equals it, the name is the provider's to change."""
    exposed_to: tuple[str, ...] = ()
    """Nodes that may address this agent unasked; `*` is every node."""


class Sighting(NamedTuple):
    """A session as its provider shows it now."""

    provider: str
    session_id: str
    title: str = ""
    folder: str = ""
    reach: Reach = Reach.UNREACHABLE
    is_open: bool = False
    """A person's program has it open now. Open sessions win a lookup by name."""
    waits_for: str = ""
    """What mail sent now would wait for, if anything: "the session is busy"."""
    problem: str = ""
    """Why it cannot be enrolled as sendable, if so. The row is kept as evidence, with this as `last_error`."""


def new_id() -> str:
    """A version 7 UUID. Ids that rise with time keep the outbox's index appending at its end."""
    return _format_id(time.time_ns() // 1_000_000, os.urandom(10))


def derived_id(milliseconds: int, seed: str) -> str:
    """The same id each time a request is repeated, for callers that cannot make ids of their own."""
    return _format_id(milliseconds, blake2b(seed.encode(), digest_size=10).digest())


def _format_id(milliseconds: int, entropy: bytes) -> str:
    t, r = f"{milliseconds:012x}", entropy.hex()
    return f"{t[:8]}-{t[8:]}-7{r[:3]}-{'89ab'[entropy[9] & 3]}{r[3:6]}-{r[6:18]}"


@lru_cache(maxsize=8)
def _second(epoch: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(epoch))


@lru_cache(maxsize=8)  # all that one transaction writes has the same time
def iso(epoch: float) -> str:
    """UTC ISO 8601 with milliseconds."""
    return f"{_second(int(epoch))}.{int(epoch % 1 * 1000):03d}Z"
