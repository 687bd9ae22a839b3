"""The link to one node: the same at both ends, and on every carrier."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import Json, iso, new_id
from axiowl.outbox import placement, relay
from axiowl.outbox.lines import EVENTS
from axiowl.outbox.message import Message
from axiowl.outbox.transaction import Transaction
from axiowl.registry.nodes import Node
from axiowl.registry.watched import Patch
from axiowl.relay import frames
from axiowl.relay.carrier import Carrier, Station
from axiowl.relay.courier import Courier
from axiowl.relay.roster import LISTED, Roster

_CALLS_SERVED = 64
_REPEAT_SECONDS = 2.0
_STATES = ("ack", "report", "refused")


class Link:
    def __init__(self, station: Station, node: str) -> None:
        self.node = node
        self.carriers: list[Carrier] = []
        """Two nodes may each dial the other."""
        self.trouble: AxiOwlError | None = None
        """Why the node was last found to be out of reach."""
        self.version = ""
        self.courier = Courier(station, node, self.carrier)
        self.roster = Roster(station, node)
        self._station = station
        self._was_up = self._cannot_dial = False
        self._calls: dict[str, asyncio.Future[Json | AxiOwlError]] = {}
        self._serving: dict[str, asyncio.Event] = {}
        self._changing_store = asyncio.Lock()

    @property
    def row(self) -> Node:
        return self._station.nodes.rows.get(self.node) or Node(self.node, enabled=False)

    def carrier(self) -> Carrier | None:
        """The newest that we dialled, since only there may we address any agent. If dialling fails, the node's own."""
        for carrier in reversed(self.carriers):
            if not carrier.dialled_in:
                return carrier
        return self.carriers[-1] if self.carriers and (self._cannot_dial or not self.row.is_dialled) else None

    async def attach(self, carrier: Carrier) -> None:
        async with self._changing_store:
            if await self._station.outbox.read(relay.store_of, self.node) != carrier.store:
                await self.change_store(carrier.store, f"the outbox of node {self.node} was replaced after it was sent")
        self.check_open()
        for stale in [each for each in self.carriers if each.store != carrier.store]:
            self.detach(stale)
            stale.close()
        if carrier not in self.carriers:
            self.carriers.append(carrier)
        self.courier.stir(resend=True)

    async def change_store(self, store: str, reason: str) -> None:
        while await self._station.outbox.write(lambda txn: relay.change_store(txn, self.node, store, reason)):
            pass

    def detach(self, carrier: Carrier) -> None:
        if carrier in self.carriers:
            self.carriers.remove(carrier)
            self.courier.stir(resend=True)
            if not self.carriers:
                self._lose_touch()

    def close(self, error: AxiOwlError | None = None) -> None:
        for carrier in list(self.carriers):
            self.detach(carrier)
            carrier.close(error)

    def check_open(self) -> None:
        self._station.check_gate()
        if not self.row.enabled:
            text = f"Node {self.node} is disabled or not listed on {self._station.config.settings.node_id}."
            raise AxiOwlError("node_disabled", text, "See its row in registry/nodes.tsv.")

    def found(self, trouble: AxiOwlError | None, **cells: str) -> None:
        """Record that the node is in reach, or why it is not."""
        was, self.trouble = self.trouble, trouble
        # A link that was cut may be back at once, and on the node's own link mail could be refused for good.
        self._cannot_dial, self._was_up = bool(trouble) and not self._was_up, not trouble
        if trouble and (not self.carriers or not self.carriers[-1].dialled_in):
            self._lose_touch()
        elif was and not trouble:
            self.roster.show(reachable=True)
            self.courier.on_return()
        self.courier.stir()
        cells["last_error"] = f"{trouble.code}: {trouble.message}"[:500] if trouble else ""
        if not trouble:
            cells["last_seen_at"] = iso(time.time())
        elif str(was) == str(trouble):
            return
        facts = {"node_id": self.node, "error": trouble and {"code": trouble.code, "message": trouble.message}}
        self._station.outbox.record(EVENTS, "node_down" if trouble else "node_up", facts)
        self._station.tasks.spawn(self.note, cells)

    async def note(self, cells: dict[str, Any]) -> None:
        def change(patch: Patch[Node]) -> None:
            if row := patch.get(self.node):
                patch.put(row._replace(**cells))

        with contextlib.suppress(AxiOwlError):  # `status` tells of a file that cannot be read
            await self._station.nodes.edit(change)

    def unreachable(self) -> AxiOwlError:
        hint = f"`axiowl node verify --id {self.node}` shows why."
        return self.trouble or AxiOwlError("node_unreachable", f"There is no link to node {self.node}.", hint)

    async def call(self, op: str, arguments: Json, timeout: float) -> Any:
        """Asked again until it is answered, so every operation must be safe to repeat."""
        frame = {"type": "call", "id": (key := new_id()), "op": op, "arguments": arguments}
        self._calls[key] = answer = asyncio.get_running_loop().create_future()
        try:
            with anyio.move_on_after(timeout):
                while not answer.done():
                    if not (carrier := self.carrier()):
                        raise self.unreachable()
                    carrier.send([frame])
                    await asyncio.wait([answer], timeout=_REPEAT_SECONDS)
        finally:
            del self._calls[key]
        if not answer.done():
            raise AxiOwlError("node_unreachable", f"Node {self.node} did not answer in time.", "Try again.")
        if isinstance(result := answer.result(), AxiOwlError):
            raise result
        if result["error"]:
            raise frames.error_in(result["error"], self.node)
        return result["result"]

    async def list_agents(self, scan: bool) -> Json:
        """Enroll the agents that the node offers us. With `scan`, it looks for sessions first."""

        async def ask() -> Json:
            agents = await self.call("agents", {"scan": scan}, self._station.config.settings.discovery_timeout + 5)
            seen = await self.roster.take(agents, LISTED)
            return {"sessions": len(seen), "open": sum(each.is_open for each in seen)}

        return await self._station.tasks.shared((self, scan), ask)

    async def follow_agents(self, scan: bool = False) -> None:
        with contextlib.suppress(AxiOwlError):  # the next lookup that needs them asks again
            await self.list_agents(scan)

    async def receive(self, carrier: Carrier, batch: Iterable[Json], *, is_late: bool = False) -> bool:
        """Act on frames, and answer them once that is on disk. False if the disk would not take it.

        Raises, after acting on those before it, at a frame that makes no sense. If the frames are late, the node may
        have gone off since, so the answers are worth keeping for it.
        """
        await self._station.desk.refresh()
        self.check_open()
        by_type: dict[str, list[Json]] = defaultdict(list)
        answers: list[Json] = []
        fault = None
        try:
            for frame in batch:
                self._sort(frame, by_type, answers)
        except AxiOwlError as error:
            fault = error
        is_stored = await self._store(carrier, by_type, answers)
        if answers:
            carrier.send(answers, keep=is_late)
        for frame in by_type["wait"]:
            self.courier.on_wait(frame)
        for frame in by_type["call"]:
            self._start_serving(carrier, frame)
        for frame in by_type["result"]:
            if (waiting := self._calls.get(frame["id"])) and not waiting.done():
                waiting.set_result(frame)
        if by_type["changed"]:
            self._station.tasks.spawn(self.follow_agents)
        if by_type["ping"]:
            carrier.send([by_type["ping"][-1] | {"type": "pong"}])
        for frame in by_type["pong"]:
            self.courier.on_pong(frame["number"])
        if fault:
            raise fault
        if by_type["bye"]:
            for served in list(self._serving.values()):
                await served.wait()
            carrier.close()
        return is_stored

    def _sort(self, frame: Json, by_type: dict[str, list[Json]], answers: list[Json]) -> None:
        """Bad mail is refused by itself: to end the link for it would stop all the mail behind it, for ever."""
        store = self._station.store
        try:
            frame = frames.checked(frame)
            if (claim := frame.get("from_node")) and claim.lower() != self.node:
                text = f"The message says that it is from node {claim!r}, but it came from node {self.node}."
                raise AxiOwlError("wrong_node", text)
        except AxiOwlError as error:
            if frame.get("type") != "mail" or not frames.uuid(frame.get("id")):
                raise
            facts = {"node_id": self.node, "message_id": frame["id"], "error": error.as_json()}
            self._station.outbox.record(EVENTS, "frame_refused", facts)
            answers.append(frames.refusal(frame["id"], error, store))
            return
        if frame["type"] == "mail" and frame["store"] not in ("", store):
            replaced = AxiOwlError("wrong_store", "It was sent to an outbox that has been replaced.")
            answers.append(frames.wait(frame, replaced, store))
        else:
            by_type["state" if frame["type"] in _STATES else frame["type"]].append(frame)

    async def _store(self, carrier: Carrier, by_type: dict[str, list[Json]], answers: list[Json]) -> bool:
        station, node = self._station, self.node
        mail, states, noted = by_type["mail"], by_type["state"], by_type["noted"]
        if not (mail or states or noted):
            return True
        reports = [frame for frame in states if frame["type"] == "report"]
        brief = placement.is_brief(len(mail) + len(states) + len(noted), sum(len(frame["body"]) for frame in mail))

        def work(txn: Transaction) -> dict[str, Message | AxiOwlError]:
            if states:
                relay.apply(txn, node, states)
            if noted:
                relay.noted(txn, node, noted)
            return relay.receive(txn, node, arrivals) if arrivals else {}

        try:
            arrivals = await station.desk.draft(node, carrier.dialled_in, mail) if mail else []
            # An ack that a power cut undoes is asked for again. What we answer is not.
            outcomes = await station.outbox.write(work, sync=bool(mail or reports), brief=brief)
        except AxiOwlError as error:
            answers += (frames.wait(frame, error, station.store) for frame in mail)
            return False
        answers += (frames.answer(frame, outcomes[frame["id"]], station.store) for frame in mail)
        answers += ({"type": "noted", "id": frame["id"], "revision": frame["revision"]} for frame in reports)
        if noted:
            self.courier.on_noted(noted)
        return True

    def _start_serving(self, carrier: Carrier, call: Json) -> None:
        if call["id"] not in self._serving and len(self._serving) < _CALLS_SERVED:  # or else it is asked again
            self._serving[call["id"]] = asyncio.Event()
            self._station.tasks.spawn(self._serve, carrier, call)

    async def _serve(self, carrier: Carrier, call: Json) -> None:
        answer = {"type": "result", "id": call["id"]}
        try:
            answer["result"] = await self._station.desk.answer(
                self.node, carrier.dialled_in, call["op"], call["arguments"]
            )
        except AxiOwlError as error:
            answer["error"] = {"code": error.code, "message": error.message, "hint": error.hint}
        finally:
            self._serving.pop(call["id"]).set()
        carrier.send([answer])

    def _lose_touch(self) -> None:
        self.roster.show(reachable=False)
        for waiting in self._calls.values():
            if not waiting.done():
                waiting.set_result(self.unreachable())
