"""Delivery through a hook's answer, for vendors whose hooks can put text into a session.

The hook comes to us, but only its lane may choose the message. So a hook for a session with mail is parked for a
moment, the lane is nudged, and `deliver` answers it. A hook for a session with no mail is never kept waiting.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import anyio
import psutil

from axiowl.model import Json
from axiowl.providers.base import EdgeHost, HookCall, Outcome, Parcel, Verdict

METHOD = "hook"
NEXT_TURN = "the session cannot be woken: it will see the message when it is next used"
HOOK_TIMEOUT = 10
"""Seconds, for the vendor's own setting: what the host loses at most if the broker hangs."""
WAIT_FOR_HOOK = 5.0
"""Seconds between tries for mail that only a hook can take. The hook nudges the lane, so this sets no delay."""
_PATIENCE = 3.0
"""How long a hook is parked. The lane may first have to confirm the message before, or finish a call to the vendor."""
_POLL_SECONDS = 0.02


@dataclass
class _Parked:
    call: HookCall
    wrap: Callable[[str], Json]
    finished: anyio.Event = field(default_factory=anyio.Event)
    answered: bool = False


class HookDelivery:
    """One for each edge."""

    def __init__(self, host: EdgeHost) -> None:
        self._host = host
        self._parked: dict[str, _Parked] = {}

    async def offer(self, session_id: str, call: HookCall, wrap: Callable[[str], Json]) -> bool:
        """Call it from `Edge.hook`. `wrap` makes the answer that carries a text. Says whether a message went."""
        if session_id in self._parked or not self._host.has_mail(session_id):
            return False
        hook = self._parked[session_id] = _Parked(call, wrap)
        self._host.nudge(session_id)
        try:
            with anyio.move_on_after(_PATIENCE):
                while self._parked.get(session_id) is hook and self._host.has_mail(session_id):
                    await anyio.sleep(_POLL_SECONDS)
        finally:
            if unclaimed := self._parked.get(session_id) is hook:
                del self._parked[session_id]
        if not unclaimed:
            await hook.finished.wait()  # the attempt is being synced to disk, and must not be left with no hook
        return hook.answered

    async def deliver(self, parcel: Parcel) -> Outcome | None:
        """Answer the session's parked hook with this message. None if there is none, or another method was chosen."""
        if parcel.method not in ("", METHOD) or not (hook := self._parked.pop(parcel.session_id, None)):
            return None
        try:
            if not psutil.pid_exists(hook.call.caller.pid):  # its host ended it while it was parked
                return None
            await parcel.begin(METHOD, "")
            hook.answered = await hook.call.answer(hook.wrap(parcel.text))
        finally:
            hook.finished.set()
        if hook.answered:
            return Outcome(Verdict.ACCEPTED, "the session's hook took it")
        return Outcome(Verdict.POSSIBLY_SENT, "the session's hook did not say that it had printed the message")
