"""Handing a message to a thread, and finding it again.

Codex's queue takes anything: for a busy, paused, closed or exiting thread alike. So a message goes in only when it can
run at once, and is taken out again if it turns out that it cannot. Codex does not deduplicate.
"""

import asyncio
import contextlib
import os
import time
from typing import NamedTuple, TypeVar

from anyio import to_thread

from axiowl.providers.base import EdgeHost, Outcome, Parcel, Verdict
from axiowl.providers.codex import threads, waking
from axiowl.providers.codex.presence import Place, Presence
from axiowl.providers.codex.servers import NoServer, Server, Servers
from axiowl.providers.codex.threads import Status, Thread, Turn
from axiowl.providers.resumes import LEFT
from axiowl.providers.rpc import NoAnswer, RpcError
from axiowl.providers.transcripts import text_at

T = TypeVar("T")
QUEUE, STEER = "queue", "steer"
PAUSED_ELSEWHERE = "the thread is open in another app, and takes no mail between an interrupt and its user's next turn"
SUBAGENT = "this thread is a subagent; write to its root thread"
_BUSY = "the session is busy"
_RELEASE_AS_IT_WAS = "`axiowl release`, which resumes it even if it was cleared or has no sandbox and no approvals"
_KNOWN_ERRORS = {
    "unknown variant": "this Codex is too old to take queued messages; update it",
    "config.toml": "Codex cannot load its config.toml",
    "is archived": "the thread is archived; `codex unarchive` brings it back",
    "cannot contain more than": "Codex's queue for the thread is full",
}
"""Codex's own text is never passed on: it may quote a body or a line of its configuration."""
_REJECTIONS: dict[object, Verdict] = {-32600: Verdict.NOT_SENT, -32602: Verdict.REFUSED}
"""An invalid request, and invalid input. With any other code the call may have failed half-way."""


def obstacle(thread: Thread, place: Place, turns: list[Turn]) -> str:
    """What mail for this thread must wait for now, if anything. `turns` matter only for one that is ELSEWHERE."""
    if place is Place.ONE_SHOT:
        return "the thread is in a one-shot `codex exec` run, and is resumed when that ends"
    if thread.status is Status.ASKING:
        where = "" if place is Place.WINDOW else f"; `codex resume {thread.id}` shows it"
        return f"the session waits for its user's approval or answer{where}"
    if thread.status is Status.BUSY:
        return _BUSY
    if place is Place.ELSEWHERE and turns and not turns[0].ended:
        return "the session is busy in another app, or its last turn was cut off there"
    if place is Place.ELSEWHERE and turns and turns[0].is_interrupted:
        return PAUSED_ELSEWHERE
    return ""


def explain(error: RpcError | NoAnswer | NoServer) -> str:
    if isinstance(error, RpcError):
        return next((why for words, why in _KNOWN_ERRORS.items() if threads.says(error, words)), f"Codex's {error}")
    return str(error) if isinstance(error, NoServer) else "Codex's app server does not answer"


class _Target(NamedTuple):
    server: Server
    thread: Thread
    place: Place
    turns: list[Turn]
    """The last two, the newest first."""
    queue: dict[str, str]

    @property
    def is_running(self) -> bool:
        return self.thread.status in (Status.BUSY, Status.ASKING)

    @property
    def is_paused(self) -> bool:
        """After an interrupt, Codex runs nothing from the queue until it is told to or a turn completes."""
        if not (self.turns and self.turns[0].is_interrupted):
            return False
        return self.turns[0].ended if self.place is Place.ELSEWHERE else self.thread.status is Status.IDLE


class Courier:
    def __init__(self, host: EdgeHost, servers: Servers, presence: Presence) -> None:
        self._host, self._servers, self._presence = host, servers, presence
        self._last_taken: dict[str, str] = {}
        """For each thread, the last message that Codex acknowledged. Nothing shows a steer until it is recorded."""

    async def deliver(self, parcel: Parcel) -> Outcome:
        try:
            async with self._servers.use(parcel.session_id) as server:
                if target := await self._look(server, parcel.session_id):
                    outcome = await self._deliver(parcel, target)
                    if outcome.verdict is Verdict.ACCEPTED:
                        self._last_taken[parcel.session_id] = parcel.message_id
                    return outcome
        except (RpcError, NoAnswer, NoServer) as error:  # none of these comes from past `begin`
            is_archived = isinstance(error, RpcError) and threads.says(error, "is archived")
            if is_archived and not parcel.released:
                return Outcome(Verdict.HELD, f"{explain(error)}. Then open it, or run {_RELEASE_AS_IT_WAS}")
            return Outcome(Verdict.NOT_SENT, explain(error))
        if parcel.session_id in self._presence.locked():
            return Outcome(Verdict.NOT_SENT, "the thread is open in another app, and has not had its first turn")
        return Outcome(Verdict.REFUSED, "Codex has no thread with this id")

    async def confirm(self, parcel: Parcel) -> Outcome:
        try:
            async with self._servers.use(parcel.session_id) as server:
                return await self._confirm(parcel, server)
        except (RpcError, NoAnswer, NoServer) as error:
            return Outcome(Verdict.POSSIBLY_SENT, explain(error))

    async def _look(self, server: Server, thread_id: str) -> _Target | None:
        """The three questions share one round trip. The last two may fail for a missing thread or a subagent."""
        thread, turns, queue = await asyncio.gather(
            threads.read(server.rpc, thread_id),
            threads.last_turns(server.rpc, thread_id, 2),
            threads.queue(server.rpc, thread_id),
            return_exceptions=True,
        )
        if not (found := _answer(thread)):
            return None
        place = await self._presence.place(server, found)
        return _Target(server, found, place, _answer(turns), _answer(queue) if found.is_root else {})

    async def _deliver(self, parcel: Parcel, target: _Target) -> Outcome:
        if not target.thread.is_root:
            return Outcome(Verdict.REFUSED, SUBAGENT)
        if target.thread.id in self._presence.left and not parcel.released:
            is_free = await to_thread.run_sync(waking.was_unrestricted, target.thread.rollout)
            also = ", and it would run with no sandbox and no approvals" if is_free else ""  # a release lifts both
            return Outcome(Verdict.HELD, f"{LEFT}{also}. Open it with `codex resume`, or run `axiowl release`")
        if waiting := _waits_for(parcel, target):
            return waiting
        if target.place in (Place.WINDOW, Place.ELSEWHERE):
            return await _hand_over(parcel, target)
        return await self._wake(parcel, target)

    async def _wake(self, parcel: Parcel, target: _Target) -> Outcome:
        server, thread = target.server, target.thread
        may_run_free = parcel.released or self._host.settings.wake_unrestricted
        if not may_run_free and await to_thread.run_sync(waking.was_unrestricted, thread.rollout):
            return Outcome(Verdict.HELD, waking.UNRESTRICTED)
        if not os.path.isdir(thread.folder):
            return Outcome(Verdict.NOT_SENT, "the thread is closed, and its folder is missing")
        must_sign_in = server.is_private and not parcel.released
        if must_sign_in and (problem := await waking.sign_in_problem(server.rpc, thread, self._host.environment())):
            return Outcome(Verdict.HELD, problem)
        was_left = thread.id in self._presence.left
        try:
            # With no overrides, which would last: the thread keeps its own model, sandbox and approvals.
            resumed = await server.rpc.call("thread/resume", {"threadId": thread.id, "excludeTurns": True})
        except RpcError as error:
            if not threads.says(error, "already has an active writer"):
                raise
            self._presence.unseen_owners.add(thread.id)
            return Outcome(Verdict.NOT_SENT, "the thread has just been opened in another app")
        if was_left:  # the lock that this resume took must not pass for its user's return
            self._presence.left.note_left(thread.id, time.time())
        try:
            if not may_run_free and waking.is_unrestricted(resumed):
                return Outcome(Verdict.HELD, waking.UNRESTRICTED)
            if not (awake := await self._look(server, thread.id)):
                return Outcome(Verdict.NOT_SENT, "the thread closed again")
            return _waits_for(parcel, awake) or await _hand_over(parcel, awake)
        finally:
            self._host.spawn(lambda: server.leave(thread.id))

    async def _confirm(self, parcel: Parcel, server: Server) -> Outcome:
        async def is_recorded() -> bool:
            where = {"thread_id": parcel.session_id, "message_id": parcel.message_id, "after_turn": parcel.mark}
            return await threads.has_message(server.rpc, **where, mid_turn=parcel.method == STEER)

        seen = Outcome(Verdict.SEEN, "it is in the thread's transcript")
        if await is_recorded():
            return seen
        if not (target := await self._look(server, parcel.session_id)):
            return Outcome(Verdict.POSSIBLY_SENT, "Codex no longer has the thread")
        if entry := target.queue.get(parcel.message_id):
            if target.place is not Place.CLOSED and not target.is_paused:
                return _accepted(target)
            answer = await server.rpc.call(
                "thread/queue/delete", {"threadId": parcel.session_id, "queuedSubmissionId": entry}
            )
            if answer == {"deleted": True} and not await is_recorded():
                return Outcome(Verdict.NOT_SENT, "the thread was closed or interrupted before it took the message")
        elif self._last_taken.get(parcel.session_id) == parcel.message_id:
            if target.is_running:
                return _accepted(target)
            del self._last_taken[parcel.session_id]  # a later turn says nothing of it
        # For a moment after it leaves the queue it is in neither place, so absence proves nothing.
        return seen if await is_recorded() else Outcome(Verdict.POSSIBLY_SENT, "it is in neither queue nor transcript")


def _answer(result: T | BaseException) -> T:
    if isinstance(result, BaseException):
        raise result
    return result


def _waits_for(parcel: Parcel, target: _Target) -> Outcome | None:
    reason = obstacle(target.thread, target.place, target.turns)
    if parcel.method == STEER:
        if target.place is Place.ELSEWHERE:
            return Outcome(Verdict.REFUSED, "a thread that is open in another app cannot be steered")
        reason = "" if reason == _BUSY else reason
    elif not reason and target.queue.keys() - {parcel.message_id}:
        if target.turns and target.turns[0].is_interrupted:  # any turn of ours would set them all running
            reason = "the thread's user interrupted it with other input still queued, which is theirs to restart"
        elif target.place is not Place.CLOSED:
            reason = _BUSY
    return Outcome(Verdict.NOT_SENT, reason) if reason else None


async def _hand_over(parcel: Parcel, target: _Target) -> Outcome:
    rpc, method, address = target.server.rpc, parcel.method or QUEUE, {"threadId": parcel.session_id}
    entry = target.queue.get(parcel.message_id)  # from an earlier attempt, if the operator asked for another
    earlier = target.turns[1:] if method == STEER else target.turns  # a steer joins the newest turn
    await parcel.begin(method, earlier[0].id if earlier else "")
    message = {**address, "clientUserMessageId": parcel.message_id, "input": [{"type": "text", "text": parcel.text}]}
    try:
        if method == STEER:
            await rpc.call("turn/start", message)
            return _accepted(target)
        entry = entry or text_at(await rpc.call("thread/queue/add", message), "queuedSubmission", "id")
    except NoAnswer as error:
        return Outcome(Verdict.POSSIBLY_SENT, explain(error))
    except RpcError as error:
        return Outcome(_REJECTIONS.get(error.code, Verdict.POSSIBLY_SENT), explain(error))
    if target.is_paused:
        with contextlib.suppress(RpcError, NoAnswer):  # if it stays queued, `confirm` finds it
            await rpc.call("thread/queue/start", {**address, "queuedSubmissionId": entry})
    return _accepted(target)


def _accepted(target: _Target) -> Outcome:
    if target.place is Place.ELSEWHERE:
        return Outcome(
            Verdict.ACCEPTED, "it is in Codex's queue, which the app that has the thread reads every 10 s", 1
        )
    return Outcome(Verdict.ACCEPTED, "Codex has taken it for the thread")
