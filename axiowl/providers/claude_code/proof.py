"""What became of one attempt, judged from the transcript, the receipt and the process that it was posted to."""

import json
import time
import uuid
from typing import NamedTuple

from axiowl.providers import transcripts
from axiowl.providers.base import Outcome, Verdict
from axiowl.providers.claude_code import store
from axiowl.providers.claude_code.listings import Listing, Process
from axiowl.providers.claude_code.receipts import Receipt
from axiowl.providers.transcripts import text_at

RATE_LIMITED = Receipt("dropped", "rate-limited")
SEEN = Outcome(Verdict.SEEN, "it is in the session's transcript")
HELD = Outcome(
    Verdict.HELD_BY_PROVIDER,
    "Claude Code holds it for the session's user, who can approve it there or set crossSessionInbound to accept",
)
NO_TRACE = Outcome(Verdict.POSSIBLY_SENT, "it was written to the session's inbox, but Claude Code shows no trace of it")
_LOST = Outcome(Verdict.NOT_SENT, "the session ended before it read the message")
_WITHDRAWN = Outcome(Verdict.POSSIBLY_SENT, "Claude Code had it, but it has not reached the session's transcript")
_DROPS = {
    "": _LOST,
    "rate-limited": Outcome(Verdict.NOT_SENT, "Claude Code dropped it at its rate limit"),
    "queue-full": Outcome(Verdict.NOT_SENT, "Claude Code dropped it, since the session's queue is full"),
}


class Attempt(NamedTuple):
    """All that a later broker needs in order to look for a message."""

    frame_id: str
    """New for each attempt, so that a late receipt for one is never taken for the next."""
    process: Process
    offset: int
    at: float

    @classmethod
    def start(cls, listing: Listing, transcript: str) -> "Attempt":
        return cls(str(uuid.uuid4()), listing.process, transcripts.size(transcript), time.time())

    @classmethod
    def from_mark(cls, mark: str) -> "Attempt":
        frame_id, process, offset, at = json.loads(mark)
        return cls(frame_id, Process(*process), offset, at)

    @property
    def mark(self) -> str:
        return json.dumps(self)


class Trace(NamedTuple):
    """What was added to a transcript since the attempt."""

    is_seen: bool = False
    is_queued: bool = False
    hold_notice: str = ""
    is_mentioned: bool = False
    """A record that we do not know names the message. A later version may record delivery that way."""


def trace_in(data: bytes, frame_id: str, message_id: str) -> Trace:
    if _shows(data, frame_id):
        return Trace(is_seen=True)
    kinds = {text_at(found, "type") for found in transcripts.records(data, message_id.encode())}
    notices = (text_at(found, "content") for found in transcripts.records(data, b"Held peer message"))
    notice = next((text for text in notices if text.startswith("Held peer message") and "«Message from" in text), "")
    return Trace(False, "queue-operation" in kinds, notice, bool(kinds - {"queue-operation"}))


def read_trace(path: str, attempt: Attempt, message_id: str, has_left: bool) -> Trace:
    """`has_left`: the process is no longer in this conversation, and may have carried the message to another."""
    offset = attempt.offset if attempt.offset <= transcripts.size(path) else 0
    trace = trace_in(transcripts.read(path, offset), attempt.frame_id, message_id)
    if has_left and not trace.is_seen:
        for other in store.beside(path, attempt.at - 2):
            if any(transcripts.latest(other, attempt.frame_id.encode())):
                return trace._replace(is_seen=other == path, is_mentioned=True)
    return trace


def judge(trace: Trace, receipt: Receipt | None, listing: Listing | None, *, is_alive: bool) -> Outcome:
    """`listing` is the process's, while it stays in this conversation. Both were read before `trace` was."""
    if trace.is_seen:
        return SEEN
    if receipt and (final := _final(receipt)):
        return final
    if not is_alive:
        # The transcript is all that a resumed session knows, and it lags by less than a model takes to act. Silence
        # alone is no proof, though: the process may have kept no transcript, or its user may have denied the message.
        was_waiting = trace.is_queued or (receipt and receipt.status == "held")
        return _LOST if was_waiting and not trace.is_mentioned else NO_TRACE
    if trace.is_queued or (receipt and receipt.status == "delivered"):
        # An idle session has an empty queue, so either the next record is on its way or the user took the message out.
        is_working = listing and listing.waits_for
        return Outcome(Verdict.ACCEPTED, "it is in the session's queue") if is_working else _WITHDRAWN
    if receipt and receipt.status == "held":
        return HELD
    if trace.hold_notice:
        # Denial and expiry leave no record: the dialog just goes.
        is_answered = "Review it below" in trace.hold_notice and not (listing and listing.status == "waiting")
        return _WITHDRAWN if is_answered else HELD
    return NO_TRACE


def _final(receipt: Receipt) -> Outcome | None:
    match receipt:
        case ("denied", _):
            return Outcome(Verdict.REFUSED, "the session's user declined it in Claude Code")
        case ("expired", "refused"):
            return Outcome(Verdict.REFUSED, "Claude Code refuses messages for this session (crossSessionInbound)")
        case ("expired", _):
            return Outcome(Verdict.REFUSED, "Claude Code held it, and dropped it when nobody had approved it")
        case ("dropped", why):
            return _DROPS.get(why) or Outcome(Verdict.REFUSED, f"Claude Code dropped it: {why[:40]}")
    return None


def _shows(data: bytes, frame_id: str) -> bool:
    return any(store.origin_of(found, "msg_id") == frame_id for found in transcripts.records(data, frame_id.encode()))
