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
    """A version 7 UUID with the fraction of its millisecond. Ids that rise keep the outbox's index appending."""
    return _format_id(f"{time.time_ns() * 4096 // 1_000_000:015x}{os.urandom(8).hex()}")


def derived_id(milliseconds: int, seed: str) -> str:
    """The same id each time a request is repeated, even on a later version, for callers that cannot make their own."""
    digits = blake2b(seed.encode(), digest_size=10).hexdigest()
    return _format_id(f"{milliseconds:012x}{digits}")


def _format_id(digits: str) -> str:
    variant = "89ab"[int(digits[-1], 16) & 3]
    return f"{digits[:8]}-{digits[8:12]}-7{digits[12:15]}-{variant}{digits[15:18]}-{digits[18:30]}"


@lru_cache(maxsize=8)
def _second(epoch: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(epoch))


@lru_cache(maxsize=8)  # all that one transaction writes has the same time
def iso(epoch: float) -> str:
    """UTC ISO 8601 with milliseconds."""
    return f"{_second(int(epoch))}.{int(epoch % 1 * 1000):03d}Z"
