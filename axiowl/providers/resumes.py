"""Resuming a closed session for one message, for vendors whose headless run prints a JSON line for each event.

Such programs answer a wrong id or folder by starting a new session, so the edge checks both first and the run's own
report is checked afterwards. A run that fails before it names any session never reached a model: its mail is held,
since trying again unasked would only fail again.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import anyio

from axiowl.errors import AxiOwlError
from axiowl.host import children
from axiowl.model import Json, Reach, Sighting
from axiowl.providers import transcripts
from axiowl.providers.base import EdgeHost, Outcome, Parcel, Verdict
from axiowl.providers.headless import BUSY, HeadlessTurns
from axiowl.providers.session_ids import is_plain_id

METHOD = "headless"
LEFT = "its user cleared this conversation or left it for another"
WILL_RESUME = "the session is closed, so it will be resumed headless"
SEEN = Outcome(Verdict.SEEN, "it is in the session's own record")
NO_TRACE = Outcome(Verdict.POSSIBLY_SENT, "it was handed over, but the session's record does not show it")
_WATCH_SECONDS = 8.0
"""How long `deliver` watches a new run, so that one which cannot start is never reported as accepted."""
_FIRST_TURN_SECONDS = 100.0
_SHORT_OUTPUT = 4096
"""Only the end of a run's output is kept, so a long one may have lost the line that named its session."""


class Resume(NamedTuple):
    arguments: Sequence[str]
    folder: str
    stdin: bytes
    unrestricted: bool
    """It would run with no sandbox and no approvals."""
    was_left: bool
    caution: str = ""
    """The edge's own reason, if it has one, to wait for a release."""


class Resumes:
    """`session_in(event)` is the id of the session that an output line shows to have started, if any."""

    def __init__(self, host: EdgeHost, program: str, session_in: Callable[[Json], str]) -> None:
        self.turns = HeadlessTurns(host, program)
        self._host, self._program, self._session_in = host, program, session_in
        self._advice = f"Run {program} once in the session's folder, to sign in and to trust that folder"
        self._stalled: dict[str, str] = {}
        """For each session, the message whose run `confirm` found not to have started."""

    def seen_as(self, found: Sighting) -> Sighting:
        """Our own run holds a session's files just as a person's program does."""
        if not self.turns.is_running(found.session_id):
            return found
        return found._replace(reach=Reach.ON_RESUME, is_open=False, waits_for=BUSY)

    async def deliver(self, parcel: Parcel, path: str | None, resume: Resume, is_seen: Callable[[], bool]) -> Outcome:
        """For a session known to be closed. `path` is the program's, and `is_seen` blocks."""
        if obstacle := self.turns.obstacle(parcel.session_id):
            return Outcome(Verdict.NOT_SENT, obstacle)
        if not path:
            return self._held(parcel, resume, f"{self._program} is not installed, so the session cannot be resumed")
        if hold := self._hold(parcel, resume):
            return hold
        await parcel.begin(METHOD, "")
        try:
            command = [path, *resume.arguments]
            self.turns.start(
                parcel.session_id, command, cwd=resume.folder, stdin=resume.stdin, message_id=parcel.message_id
            )
        except OSError:
            return self._stall(parcel)
        with anyio.move_on_after(_WATCH_SECONDS):
            while self.turns.is_running(parcel.session_id) and not await anyio.to_thread.run_sync(is_seen):
                await anyio.sleep(0.05)
        return await self.confirm(parcel, is_seen)

    async def confirm(self, parcel: Parcel, is_seen: Callable[[], bool]) -> Outcome:
        # Asked before the record is read: a run that ends in between has still written it.
        is_its_run = self.turns.was_given(parcel.session_id, parcel.message_id)
        running, ended = self.turns.is_running(parcel.session_id), self.turns.result(parcel.session_id)
        if await anyio.to_thread.run_sync(is_seen):
            return SEEN
        if not is_its_run:  # a later message's run says nothing of this one
            return NO_TRACE
        if running:
            return Outcome(Verdict.ACCEPTED, "a headless turn is running with it")
        if not ended:
            return NO_TRACE
        named = self._named(transcripts.records(ended.stdout.encode()))
        if named and named != parcel.session_id:
            return Outcome(Verdict.REFUSED, f"{self._program} gave it to a new session, {named}, in place of this one")
        never_began = ended.status > 0 and not named and len(ended.stdout) < _SHORT_OUTPUT
        return self._stall(parcel) if never_began else NO_TRACE

    async def first_turn(self, path: str | None, arguments: Sequence[str], folder: str, stdin: bytes) -> str | None:
        """Start a session and return its id; None if the program gave none in time."""
        if not path:
            raise AxiOwlError("provider_failed", f"{self._program} is not installed.", "Install it, then run setup.")
        env = self._host.environment()
        try:
            ended = await children.run(
                [path, *arguments], env=env, cwd=folder, stdin=stdin, timeout=_FIRST_TURN_SECONDS
            )
        except TimeoutError:
            return None
        except OSError as error:
            message = f"{self._program} could not be started in {folder}: {error.strerror}."
            raise AxiOwlError("provider_failed", message, "Check the folder and the program.") from error
        named = self._named(transcripts.records(ended.stdout.encode()))
        if ended.status and not named:
            message = f"{self._program} started no session (exit status {ended.status})."
            raise AxiOwlError("provider_failed", message, f"{self._advice}.")
        return named or None

    def _named(self, events: Iterable[Json]) -> str:
        return next(filter(is_plain_id, map(self._session_in, events)), "")

    def _stall(self, parcel: Parcel) -> Outcome:
        self._stalled[parcel.session_id] = parcel.message_id
        return Outcome(Verdict.NOT_SENT, f"{self._program} ended before it began a turn", retry_in=0)

    def _hold(self, parcel: Parcel, resume: Resume) -> Outcome | None:
        if self._stalled.pop(parcel.session_id, None) == parcel.message_id:
            return self._held(parcel, resume, f"{self._program} could not resume the session. {self._advice}")
        if not os.path.isdir(resume.folder):
            why = "the session's folder is missing or not known, and it cannot resume in another"
            return self._held(parcel, resume, why)
        return self._held(parcel, resume) if self._cautions(parcel, resume) else None

    def _held(self, parcel: Parcel, resume: Resume, *faults: str) -> Outcome:
        """One release lifts every caution, so the reason names them all."""
        why = "; ".join([*faults, *self._cautions(parcel, resume)])
        return Outcome(Verdict.HELD, f"{why}. Its user can open it, or run `axiowl release {parcel.message_id}`")

    def _cautions(self, parcel: Parcel, resume: Resume) -> list[str]:
        cautions = [resume.caution] if resume.caution else []
        if resume.was_left:
            cautions.append(LEFT)
        if resume.unrestricted and not self._host.settings.wake_unrestricted:
            cautions.append("the session would resume with no sandbox and no approvals (wake_unrestricted)")
        return [] if parcel.released else cautions
