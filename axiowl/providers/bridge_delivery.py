"""Delivery through a plugin that lives inside the vendor's program.

Such a plugin puts a random `instance` in its hello's `info`, and has two methods:

    deliver {id, text, ...}   answers {"taken": true}, or a "reason" if the vendor certainly does not have it
    trace {id}                answers {"state": S}: "absent" (never handed over, or dropped), "queued" or "taken"

Its memory outlasts the broker's, so `trace` settles an attempt that a crash cut short.
"""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import anyio
import psutil

from axiowl.host import children
from axiowl.model import Json
from axiowl.providers import processes
from axiowl.providers.base import Outcome, Parcel, Verdict
from axiowl.providers.bridge import Bridge, BridgeError, BridgeLost
from axiowl.providers.resumes import NO_TRACE

BUSY = "the session is busy"
_REDIAL_SECONDS = 1.5
"""A bridge dials twice a second."""


class Redial:
    """A new broker knows no bridge yet, so for a moment an open session looks as if it had no plugin."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + _REDIAL_SECONDS

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._deadline

    async def wait(self, all_are_back: Callable[[], bool]) -> None:
        while not self.is_over and not all_are_back():
            await anyio.sleep(0.02)


class Stranger(NamedTuple):
    """A running copy of the vendor's program that has no plugin connected, and that the broker did not start."""

    pid: int
    folder: Path
    words: Sequence[str]
    started: float


def find_strangers(program: str, connected: Collection[int]) -> list[Stranger]:
    """Leaves out the launcher of a connected program, and the helpers that one starts. It blocks."""
    found, running = [], processes.named(program)
    launchers = {parent.pid for pid in connected for parent in children.ancestors(pid)[:2]} if running else set()
    for process in running:
        with contextlib.suppress(psutil.Error):
            family = {process.pid, *(parent.pid for parent in process.parents())}
            if process.pid not in launchers and family.isdisjoint({os.getpid(), *connected}):
                found.append(Stranger(process.pid, Path(process.cwd()), process.cmdline(), process.create_time()))
    return found


def instance_of(bridge: Bridge) -> str:
    return str(bridge.info.get("instance"))


async def hand_over(parcel: Parcel, bridge: Bridge, extra: Json, accepted: str) -> Outcome:
    """Call it after `parcel.begin`. `accepted` is the reason to give if the vendor takes it."""
    if bridge.closed:
        return Outcome(Verdict.NOT_SENT, "the session's program went away", untouched=True)
    try:
        answer = await bridge.call("deliver", {"id": parcel.message_id, "text": parcel.text, **extra}, timeout=30)
    except BridgeLost as error:
        return Outcome(Verdict.POSSIBLY_SENT, str(error))
    except BridgeError:  # its text is the vendor's, and may quote the message
        return Outcome(Verdict.POSSIBLY_SENT, "the session's program answered the handoff with an error")
    if answer.get("taken"):
        return Outcome(Verdict.ACCEPTED, accepted)
    if reason := answer.get("reason"):
        return Outcome(Verdict.NOT_SENT, str(reason))
    return Outcome(Verdict.NOT_SENT, BUSY, untouched=True)


async def trace(parcel: Parcel, bridges: Iterable[Bridge], instance: str) -> Outcome:
    """For a message that is not in the vendor's record: what the plugin that it was meant for knows of it."""
    if not (bridge := next((each for each in bridges if instance_of(each) == instance), None)):
        return NO_TRACE
    try:
        state = (await bridge.call("trace", {"id": parcel.message_id})).get("state")
    except (BridgeLost, BridgeError):
        return NO_TRACE
    if state == "absent":
        return Outcome(Verdict.NOT_SENT, "the session's program dropped it or never got it")
    return Outcome(Verdict.ACCEPTED, "it waits in the session's own queue") if state == "queued" else NO_TRACE
