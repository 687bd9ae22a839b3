"""Handing a message over. Open or closed, it goes to the session's inbox, so Claude Code labels it as a peer's,
expands nothing in it, and applies its user's controls on such mail."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

import anyio
import psutil
from anyio import to_thread

from axiowl.errors import AxiOwlError
from axiowl.providers.base import EdgeHost, Outcome, Parcel, Verdict
from axiowl.providers.claude_code import inbox, proof, store
from axiowl.providers.claude_code.listings import Listing
from axiowl.providers.claude_code.program import START_SECONDS, Program, complaint
from axiowl.providers.claude_code.proof import Attempt
from axiowl.providers.claude_code.receipts import Receipts
from axiowl.providers.claude_code.sessions import CLEARED, ELSEWHERE, Sessions

INBOX, RESUME = "inbox", "resume"
# Nothing announces that a session fell idle or was opened, and a look costs a few system calls.
_LOOK_SECONDS = 0.2
# A host that is still starting holds mail for a moment, then releases it by itself.
_STARTUP_HOLD_SECONDS = 3
# Unlike `-p`, a terminal session takes a turn before its MCP servers are up, and the model would have no tool to reply
# with. Nothing shows when they are, so this is an allowance.
_TOOLS_SECONDS = 2
# /clear reaches history.jsonl a moment after the session's listing has moved on.
_CLEAR_LAG_SECONDS = 2
_RESTRICTED_MODES = frozenset({"default", "manual", "plan", "acceptEdits", "dontAsk", "auto"})
_NOBODY_TO_APPROVE = "Claude Code wants its user's approval (crossSessionInbound), and has nobody to ask while closed"
_OPENED = Outcome(Verdict.NOT_SENT, "the session has just been opened", _LOOK_SECONDS)


class Delivery:
    def __init__(self, host: EdgeHost, sessions: Sessions, program: Program) -> None:
        self._host, self._sessions, self._program = host, sessions, program
        self._receipts, self._pace = Receipts(host), inbox.Pace()

    async def deliver(self, parcel: Parcel) -> Outcome:
        if not inbox.fits(parcel.text):
            limit = f"{inbox.MAX_LINE:,} characters once escaped as JSON"
            return Outcome(Verdict.REFUSED, f"Claude Code takes at most {limit}; send a file's path instead")
        if listing := self._sessions.opened(parcel.session_id):
            return await self._to_open(parcel, listing)
        if parcel.method == INBOX:
            return Outcome(Verdict.NOT_SENT, "the session is closed, and the method inbox needs it open")
        try:
            return await self._to_closed(parcel)
        except _CannotResume as why:
            return _held(str(why))

    async def confirm(self, parcel: Parcel) -> Outcome:
        return await self._look(parcel, Attempt.from_mark(parcel.mark))

    async def _to_open(self, parcel: Parcel, listing: Listing) -> Outcome:
        if parcel.method == RESUME:
            return Outcome(Verdict.NOT_SENT, "the session is open, and the method resume needs it closed")
        if listing.waits_for:
            return Outcome(Verdict.NOT_SENT, listing.waits_for, _LOOK_SECONDS if listing.inbox else None)
        if 0 <= (age := time.time() - listing.process.listed_at) < _TOOLS_SECONDS:
            return Outcome(Verdict.NOT_SENT, "the session is starting", _TOOLS_SECONDS - age)
        if delay := self._pace.delay(listing.process):
            return Outcome(Verdict.NOT_SENT, "Claude Code's rate limit: 30 messages, then one every 2 s", delay)
        await self._sessions.notice_typed_turn(listing)
        posted = await self._post(parcel, listing, INBOX)
        if isinstance(posted, Outcome):
            return posted
        return await self._follow(parcel, posted, lambda now, _: now.verdict is not Verdict.POSSIBLY_SENT)

    async def _to_closed(self, parcel: Parcel) -> Outcome:
        session_id, turns = parcel.session_id, self._program.turns
        if obstacle := turns.obstacle(session_id):
            return Outcome(Verdict.NOT_SENT, obstacle)
        if any(0 <= time.time() - each.switched_at < _CLEAR_LAG_SECONDS for each in self._live()):
            return Outcome(Verdict.NOT_SENT, "the session is closed, and must be resumed", _LOOK_SECONDS)
        if not (stored := await self._sessions.stored(session_id)):
            return Outcome(Verdict.REFUSED, "the session is not open, and Claude Code has no transcript of it")
        mode = await self._check(parcel, stored.folder)
        # The checks took a while, and so does the start.
        if obstacle := turns.obstacle(session_id):
            return Outcome(Verdict.NOT_SENT, obstacle)
        if self._sessions.opened(session_id):
            return _OPENED
        with contextlib.ExitStack() as hosting:
            with _held_if_it_fails():
                hosting.enter_context(self._program.resumed(session_id, stored.folder, mode))
            listing = await self._host_listing(session_id)
            if self._sessions.opened(session_id):
                return _OPENED
            self._host.spawn(lambda: self._give_way(listing))
            posted = await self._post(parcel, listing, RESUME)
            if isinstance(posted, Outcome):
                return posted
            outcome = await self._follow(parcel, posted, _host_may_end)
        if outcome is not proof.HELD:
            return outcome
        # What a host still holds ends with it, so the hold becomes ours.
        await turns.wait(session_id)
        outcome = await self._look(parcel, posted)
        return outcome if outcome.verdict in (Verdict.SEEN, Verdict.POSSIBLY_SENT) else _held(_NOBODY_TO_APPROVE)

    async def _check(self, parcel: Parcel, folder: str) -> str:
        """The mode to resume in. One release lifts every hold here, so the reason names them all."""
        session_id, holds = parcel.session_id, []
        mode = await to_thread.run_sync(store.stored_mode, await self._sessions.transcript(session_id))
        if session_id in await self._sessions.cleared():
            holds.append(CLEARED)
        if session_id in self._sessions.listings.elsewhere(self._sessions.config):
            holds.append(ELSEWHERE)
        if not mode:
            holds.append("the session's permission mode is not on record, and it would resume in manual mode")
        elif mode not in _RESTRICTED_MODES and not self._host.settings.wake_unrestricted:
            holds.append(f"the session would resume in {mode[:40]} mode, and wake_unrestricted is false")
        if holds and not parcel.released:
            raise _CannotResume("; ".join(holds))
        if not os.path.isdir(folder):
            raise _CannotResume(f"the session's folder, {folder}, is gone")
        with _held_if_it_fails():
            if await self._program.is_signed_out(folder):
                raise _CannotResume("Claude Code is not signed in where the broker runs (`claude auth login`)")
        return mode or "default"

    async def _host_listing(self, session_id: str) -> Listing:
        with anyio.move_on_after(START_SECONDS):
            while self._program.turns.is_running(session_id):
                if (listing := self._sessions.hosted(session_id)) and listing.inbox and listing.status:
                    return listing
                await anyio.sleep(0.02)
        done = self._program.turns.result(session_id)
        raise _CannotResume(f"Claude Code would not resume it: {complaint(done) if done else 'it opened no inbox'}")

    async def _give_way(self, host: Listing) -> None:
        """End our host if its user opens the session. Two writers split its history, and one half is lost."""
        while host.process.is_alive():
            if self._sessions.opened(host.session_id):
                with contextlib.suppress(psutil.Error):
                    psutil.Process(host.process.pid).terminate()
                return
            await anyio.sleep(_LOOK_SECONDS)

    async def _post(self, parcel: Parcel, listing: Listing, method: str) -> Attempt | Outcome:
        receipts_to = await self._receipts.listen(listing.inbox)
        attempt = Attempt.start(listing, await self._sessions.transcript(parcel.session_id))
        async with contextlib.AsyncExitStack() as connected:
            try:
                write = await connected.enter_async_context(inbox.connect(self._sessions.config, listing))
            except inbox.ERRORS:
                return Outcome(Verdict.NOT_SENT, "the session's inbox does not answer")
            await parcel.begin(method, attempt.mark)
            self._pace.spend(listing.process)
            with contextlib.suppress(*inbox.ERRORS):  # some of it may have gone: only the transcript can tell
                await write(inbox.message(parcel.session_id, parcel.text, attempt.frame_id, receipts_to))
        return attempt

    async def _follow(self, parcel: Parcel, attempt: Attempt, is_enough: Callable[[Outcome, float], bool]) -> Outcome:
        """The inbox acknowledges nothing, so wait for a sign. `is_enough` is also told the seconds since the post."""
        started = anyio.current_time()
        while True:
            await anyio.sleep(min(_LOOK_SECONDS, 0.02 + (anyio.current_time() - started) / 10))
            was_alive = attempt.process.is_alive()
            outcome, waited = await self._look(parcel, attempt), anyio.current_time() - started
            if is_enough(outcome, waited) or not was_alive or waited > self._host.settings.delivery_confirm_within:
                return outcome

    async def _look(self, parcel: Parcel, attempt: Attempt) -> Outcome:
        # In this order, so that the transcript is known to be complete when the process is found gone.
        is_alive = attempt.process.is_alive()
        listing = next((each for each in self._live(parcel.session_id) if each.process == attempt.process), None)
        if listing:
            await self._receipts.listen(listing.inbox)
        if (receipt := self._receipts.get(attempt.frame_id)) == proof.RATE_LIMITED:
            self._pace.spend(attempt.process, inbox.Pace.BURST)
        trace = proof.Trace()
        if path := await self._sessions.transcript(parcel.session_id):
            trace = await to_thread.run_sync(proof.read_trace, path, attempt, parcel.message_id, not listing)
        return proof.judge(trace, receipt, listing, is_alive=is_alive)

    def _live(self, session_id: str | None = None) -> list[Listing]:
        return self._sessions.listings.live(self._sessions.config, session_id)


class _CannotResume(Exception):
    pass


@contextlib.contextmanager
def _held_if_it_fails() -> Iterator[None]:
    try:
        yield
    except AxiOwlError as error:
        raise _CannotResume(error.message.rstrip(".")) from error


def _held(why: str) -> Outcome:
    return Outcome(Verdict.HELD, f"{why}; it waits until the session is opened, or for `axiowl release`")


def _host_may_end(now: Outcome, waited: float) -> bool:
    is_settled = now.verdict in (Verdict.SEEN, Verdict.REFUSED, Verdict.NOT_SENT)
    return is_settled or (now is proof.HELD and waited > _STARTUP_HOLD_SECONDS)
