"""What this node sends to one other until it is acknowledged: its own mail, and the states of that node's mail.

Each lane has an ordered window. The backlog and the window are both in the outbox, so only timers are kept here.
Silence brings a ping, and only a pong brings a resend: copies must not pile up for a node that is off or slow.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from functools import partial

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import Json
from axiowl.outbox import relay
from axiowl.outbox.message import Message, Phase
from axiowl.outbox.placement import BRIEF_BYTES, BRIEF_MESSAGES
from axiowl.relay import frames
from axiowl.relay.carrier import Carrier, Station
from axiowl.text import one_line

_FIRST_SILENCE, _LONGEST_SILENCE = 2.0, 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_REPORTS = ""
"""The reports share the lanes' timers, under this key."""
log = logging.getLogger(__name__)


class _Flight:
    """One lane's unacknowledged frames."""

    def __init__(self) -> None:
        self.waits = False
        """Queued mail may be waiting behind the window or a hold."""
        self.blocked_by = ""
        """Why the far node takes no more for now. Meanwhile only the first frame is sent again."""
        self.resend_at = self.ping_at = math.inf
        self.ping = 0
        """The first ping since the last answer. An earlier one's pong says nothing of this lane."""
        self.silence, self.pause = _FIRST_SILENCE, _FIRST_PAUSE

    def expect(self, now: float) -> None:
        self.ping_at = min(self.ping_at, now + self.silence)

    def advance(self, now: float) -> None:
        self.ping, self.silence, self.ping_at = 0, _FIRST_SILENCE, now + _FIRST_SILENCE
        self.pause = _FIRST_PAUSE
        if self.blocked_by:
            self.blocked_by, self.resend_at = "", now


class Courier:
    def __init__(self, station: Station, node: str, carrier: Callable[[], Carrier | None]) -> None:
        self._station, self._outbox, self._node, self._carrier = station, station.outbox, node, carrier
        self._flights: dict[str, _Flight] = {}
        self._stirred: dict[str, None] = {}
        self._pings = 0
        self._has_reports = True
        self._unnoted: set[str] = set()
        self._woken = asyncio.Event()
        self._now = asyncio.get_running_loop().time

    def blocked_by(self, lane: str) -> str:
        return flight.blocked_by if (flight := self._flights.get(lane)) else ""

    def stir(self, *, resend: bool = False) -> None:
        """Look at every lane again. With `resend`, what was sent so far may have been lost with its carrier."""
        prefix, now = self._node + "/", self._now()
        lanes = [lane for lane in self._outbox.tally.lanes if lane.startswith(prefix)]
        self._stirred.update(dict.fromkeys(lanes))
        for lane in (*lanes, _REPORTS) if resend else ():
            self._flight(lane).resend_at = now
            self._flight(lane).expect(now)
        self._woken.set()

    def stir_lane(self, lane: str) -> None:
        self._stirred[lane] = None
        self._woken.set()

    def on_change(self, message: Message) -> None:
        """A commit has added or moved a message for this node."""
        lane, phase = message.lane, message.phase
        if phase == Phase.ATTEMPT:
            return
        flight = self._flights.get(lane)
        if phase == Phase.QUEUED or (flight and flight.waits):
            self.stir_lane(lane)
        if flight and phase != Phase.QUEUED:
            if flight.blocked_by:
                self._woken.set()
            flight.advance(self._now())

    def on_report_due(self) -> None:
        self._has_reports = True
        self._woken.set()

    def on_noted(self, noted: list[Json]) -> None:
        self._unnoted.difference_update(frame["id"] for frame in noted)
        self._flight(_REPORTS).advance(self._now())
        self._woken.set()

    def on_wait(self, frame: Json) -> None:
        if not (
            flight := self._flights.get(self._station.registry.lane(frame["provider"], frame["session"], self._node))
        ):
            return
        if frame["code"] != "gap":
            flight.blocked_by = f"{frame['code']}: {one_line(frame['message'], 300).rstrip('.')}"
            flight.pause = max(flight.pause, 10 * _FIRST_PAUSE)
        if flight.resend_at == math.inf:
            flight.resend_at = self._now() + flight.pause
            flight.pause = min(flight.pause * 2, _LONGEST_PAUSE)
            self._woken.set()

    def on_return(self) -> None:
        """The node is back, so there is no need to sit out a long silence."""
        for flight in self._flights.values():
            if flight.ping:
                flight.silence, flight.ping_at = _FIRST_SILENCE, min(flight.ping_at, self._now() + 1)
        self._woken.set()

    def on_pong(self, number: int) -> None:
        for flight in self._flights.values():
            if 0 < flight.ping <= number:
                flight.ping, flight.resend_at = 0, self._now()
                self._woken.set()

    async def run(self) -> None:
        self.stir(resend=True)
        loop = asyncio.get_running_loop()
        while True:
            self._woken.clear()
            try:
                await self._notice_silence()
                if carrier := self._carrier():
                    await self._round(carrier)
            except Exception as error:
                if not isinstance(error, AxiOwlError):  # the outbox keeps its own fault, for `status`
                    log.exception("sending to node %s failed, and will be tried again", self._node)
                await anyio.sleep(1)
                self.stir(resend=True)
            linked = bool(self._carrier())
            times = (min(f.ping_at, f.resend_at if linked else math.inf) for f in self._flights.values())
            timer = loop.call_at(min(min(times, default=math.inf), self._now() + 3600), self._woken.set)
            try:
                await self._woken.wait()
            finally:
                timer.cancel()

    async def _notice_silence(self) -> None:
        now, pinged = self._now(), False
        self._pings += 1
        for lane, flight in [each for each in self._flights.items() if each[1].ping_at <= now]:
            if lane == _REPORTS:
                is_open = bool(self._unnoted)
            else:
                is_open = await self._outbox.write(partial(relay.give_up_late, lane=lane), sync=False)
            if is_open:
                flight.silence = min(flight.silence * 2, _LONGEST_SILENCE)
                flight.ping, flight.ping_at, pinged = flight.ping or self._pings, now + flight.silence, True
            elif flight.waits:
                flight.ping_at = math.inf
            else:
                del self._flights[lane]
        if pinged and (carrier := self._carrier()):
            carrier.send([{"type": "ping", "number": self._pings}])

    async def _round(self, carrier: Carrier) -> None:
        now = self._now()
        for lane, flight in [each for each in self._flights.items() if each[1].resend_at <= now]:
            flight.resend_at = math.inf
            if lane == _REPORTS:
                self._has_reports, self._unnoted = True, set()
            else:
                limit = 1 if flight.blocked_by else relay.WINDOW_MESSAGES
                store = carrier.store
                await self._send(
                    carrier, store, await self._outbox.read(relay.unacknowledged, self._node, store, lane, limit)
                )
        if self._has_reports and not self._unnoted:
            await self._report(carrier)
        if self._stirred:
            await self._begin(carrier)

    async def _begin(self, carrier: Carrier) -> None:
        rows, stirred, self._stirred = self._station.registry.rows, self._stirred, {}
        for lane in stirred:
            self._flight(lane).waits = True  # until this commit says otherwise, since an ack may share it
        lanes = [lane for lane in stirred if lane in rows and rows[lane].enabled and not self.blocked_by(lane)]
        if not lanes:
            return
        store = carrier.store
        parcels, finished = await self._outbox.write(
            lambda txn: relay.begin(txn, self._node, store, carrier.method, lanes, BRIEF_MESSAGES, BRIEF_BYTES),
            brief=True,
        )
        for lane, waits in finished.items():
            self._flight(lane).waits = waits
            self._flight(lane).expect(self._now())
        if unfinished := [lane for lane in lanes if lane not in finished]:
            self._stirred.update(dict.fromkeys([*unfinished[1:], unfinished[0]]))  # each lane gets its turn
            self._woken.set()
        await self._send(carrier, store, parcels)

    async def _send(self, carrier: Carrier, store: str, parcels: list[relay.Parcel]) -> None:
        if parcels:
            carrier.send([frames.mail(parcel, store) for parcel in parcels], keep=True)
            for lane in {parcel.message.lane for parcel in parcels}:
                self._flight(lane).expect(self._now())
            await carrier.writable()

    async def _report(self, carrier: Carrier) -> None:
        """One batch at a time: what changes meanwhile goes in the next, as its latest state alone."""
        self._has_reports = False
        if due := await self._outbox.read(relay.reports_due, self._node):
            self._has_reports = True
            self._unnoted = {message.id for message in due}
            carrier.send([frames.state("report", message, self._station.store) for message in due])
            self._flight(_REPORTS).expect(self._now())

    def _flight(self, lane: str) -> _Flight:
        if lane not in self._flights:
            self._flights[lane] = _Flight()
        return self._flights[lane]
