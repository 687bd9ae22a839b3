"""Other nodes, as the rest of the broker sees them. Remote is gated, explicit and never a fallback.

Each node has one link and one kind of carrier. The carriers' libraries are imported when they are first needed.
"""

import importlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL, MAILBOX, Agent, Json, iso
from axiowl.outbox import relay
from axiowl.outbox.lines import EVENTS
from axiowl.outbox.message import Phase
from axiowl.outbox.transaction import Transaction
from axiowl.registry.nodes import NATS, SSH, Node, checked_node_id
from axiowl.relay import frames
from axiowl.relay.carrier import Station
from axiowl.relay.fleet import Fleet
from axiowl.relay.link import Link
from axiowl.relay.redial import Redial
from axiowl.relay.stream import Stream

_CALL_SECONDS = {"create": 300.0, "rename": 150.0}
_QUICK_CALL_SECONDS = 15.0
_DIAL_SECONDS, _REDIAL_SECONDS = 15.0, 1.5
"""How long a caller waits for a connection that may well come, and for one that has just failed."""
_LISTING_SECONDS = 3.0


class Remote:
    def __init__(self, station: Station, fleet_path: str) -> None:
        self.station = station
        self.links: dict[str, Link] = {}
        self.fleet = Fleet(station, fleet_path, self.links, self.follow)
        self.ssh_agent = ""
        """The agent of the shell that last added or verified a node. A broker may have been started without one."""
        self._config, self._registry, self._nodes = station.config, station.registry, station.nodes
        self._couriers: dict[str, anyio.CancelScope] = {}
        self._diallers: dict[str, Redial] = {}
        self._routes: dict[str, tuple[object, ...]] = {}
        self._followed: object = None
        self._told_version = self._told_local_version = -1
        station.outbox.listeners.append(self._on_commit)

    def nodes(self) -> set[str]:
        return set(self._nodes.rows)

    def node_for(self, name: str) -> str | None:
        """The node that the suffix of an address means, if it is a known one."""
        name = name.strip().lower()
        if name in self._nodes.rows:
            return name
        if name in (LOCAL, self._config.settings.node_id.lower(), self.fleet.name):
            return LOCAL
        return self._nodes.also_named(name) or (name if name in self._registry.nodes else None)

    def check_gate(self, node: str) -> None:
        """Raises unless new mail for this node may be accepted."""
        link = self._link(node)
        if link.trouble and link.trouble.code == "remote_disabled":
            raise link.trouble

    def is_sure(self, agent: Agent, by_title: bool) -> bool:
        """Whether a row on another node can be used with no word from that node."""
        if not (link := self.links.get(agent.node_id)):
            return True
        is_steady = self._registry.key(agent) in link.roster.steady or (
            agent.provider == MAILBOX and not link.carrier()
        )
        return not self._is_unsettled(link) and (not by_title or is_steady)

    def explain(self, node: str, missing: AxiOwlError) -> AxiOwlError:
        """The error for a name that was not found on another node."""
        link = self.links.get(node)
        carrier = link and link.carrier()
        if link and (not carrier or (link.trouble and carrier.method == NATS)):
            why = link.unreachable()
            text = f"{missing.message.removesuffix('.')} as far as is known here, and node {node} could not be asked."
            return AxiOwlError(missing.code, f"{text} {why.code}: {why.message}", why.hint, **missing.details)
        if carrier and (carrier.dialled_in or carrier.method == NATS):
            missing.hint += f" Node {node} offers only agents that wrote here or that `axiowl registry expose` named."
        return missing

    def waits_for(self, node: str, lane: str = "") -> str:
        """What mail for this node that has not crossed yet is waiting for."""
        try:
            link = self._link(node)
        except AxiOwlError as error:
            return f"{error.code}: {error.message.rstrip('.')}"
        if blocked := link.courier.blocked_by(lane):
            return f"node {node} takes no more for now ({blocked})"
        carrier, trouble = link.carrier(), link.trouble
        if carrier and (carrier.dialled_in or not trouble):
            return f"on its way to node {node}"
        if trouble:
            return f"the link to node {node} is down ({trouble.code}: {trouble.message.rstrip('.')})"
        dials_in = link.row.carrier == SSH and not link.row.host
        return f"the link to node {node} is down ({'that node must dial in' if dials_in else 'connecting'})"

    async def discover(self, node: str) -> Json:
        """Enroll that node's agents here. Returns a report as `Discovery.scan` does, and never raises."""
        report: Json = {"providers": [f"@{node}"], "sessions": 0, "open": 0, "error": None}
        try:
            return report | await (await self._reach(node)).list_agents(scan=True)
        except AxiOwlError as error:
            return report | {"error": f"{error.code}: {error.message}"}

    async def refresh_agents(self) -> None:
        """Ask the nodes that are linked now, without waiting long for any. The fleet is too large to make all scan."""
        with anyio.move_on_after(_LISTING_SECONDS):
            await self.fleet.settle(_LISTING_SECONDS)
            async with anyio.create_task_group() as group:
                for link in self.links.values():
                    if carrier := link.carrier():
                        group.start_soon(link.follow_agents, carrier.method == SSH)

    async def call(self, node: str, op: str, arguments: Json) -> Any:
        """Run one of service/desk.py's operations on another node."""
        link = await self._reach(node)
        result = await link.call(op, arguments, _CALL_SECONDS.get(op, _QUICK_CALL_SECONDS))
        if op == "create":
            await link.follow_agents()
        return frames.result_of(op, result)

    async def verify(self, node: str) -> AxiOwlError | None:
        """Connect afresh where this end dials, and record the outcome."""
        link = self._link(node)
        if dialler := self._diallers.pop(node, None):
            dialler.stop()
            link.close()
            self._dial(link)
            await self._diallers[node].settle(120)
            if not self._diallers.get(node, dialler).is_up:
                return link.unreachable()
        try:
            await (await self._reach(node)).list_agents(scan=False)
        except AxiOwlError as error:
            await link.note({"last_error": f"{error.code}: {error.message}"})
            return error
        await link.note({"last_verified_at": iso(time.time()), "last_error": ""})
        return None

    def follow(self) -> None:
        """Bring the links in line with the gate and nodes.tsv, and tell other nodes if what we offer has changed."""
        is_open, rows = self._config.settings.remote_enabled, self._nodes.rows
        if (now := (self._config.settings, self._nodes.version)) != self._followed:
            self._followed = now
            for node in list(self.links):
                if not (is_open and node in rows and rows[node].enabled and rows[node].route == self._routes[node]):
                    self._drop(node)
            for row in rows.values():
                if is_open and row.enabled and row.node_id not in self.links:
                    self._start(row)
        self.fleet.follow()
        if (self.links or self.fleet.name) and self._told_version != self._registry.version:
            self._tell_of_changes()

    async def accept(self, stream: Stream, peer: str | None) -> None:
        """Serve a node that has dialled in. `peer` is its name, where the operator has fixed that."""
        try:
            if (line := await stream.first_line()) is None:
                raise frames.bad("no hello came")
            await self.station.desk.refresh()
            self.station.check_gate()
            hello = frames.read_hello(frames.parse(line))
            stream.store = hello["store"]
            name = checked_node_id(peer or await self._dialled_as(stream.store) or hello["node"])
            self._check_one_name(name, stream.store)
            link = await self._admit(name, hello, is_fixed=bool(peer))
            stream.send([self._hello()])
            await self._attach(link, stream, hello)
        except AxiOwlError as error:
            self.station.outbox.record(EVENTS, "node_refused", {"node_id": peer, "error": error.as_json()})
            stream.close(error)
            return
        trouble = await stream.carry(link)
        if not link.carriers and not link.row.is_dialled and self.links.get(link.node) is link:
            link.found(trouble)

    def _link(self, node: str) -> Link:
        self.station.check_gate()
        if node in self.links:
            return self.links[node]
        if node in self._nodes.rows:
            raise AxiOwlError("node_disabled", f"Node {node} is disabled.", f"See its row in {self._nodes.path}.")
        raise AxiOwlError("node_not_found", f"Node {node} has not been added.", "`axiowl node add` adds it.")

    def _is_unsettled(self, link: Link) -> bool:
        """Its gate was closed and may have opened, or it has not been tried yet."""
        if link.trouble:
            return link.trouble.code == "remote_disabled"
        return link.node in self._diallers and not link.carrier()

    async def _reach(self, node: str) -> Link:
        link = self._link(node)
        patience = _DIAL_SECONDS if self._is_unsettled(link) else _REDIAL_SECONDS
        if dialler := self._diallers.get(node):
            await dialler.settle(patience)
        elif link.row.carrier == NATS:
            await self.fleet.settle(_DIAL_SECONDS)
        return link

    def _start(self, row: Node) -> None:
        link = self.links[row.node_id] = Link(self.station, row.node_id)
        scope = self._couriers[row.node_id] = anyio.CancelScope()
        self._routes[row.node_id] = row.route

        async def run() -> None:
            with scope:
                await link.courier.run()

        self.station.tasks.spawn(run)
        if row.is_dialled:
            self._dial(link)
        elif row.carrier == NATS:
            self.fleet.adopt(link)

    def _drop(self, node: str) -> None:
        link = self.links.pop(node)
        try:
            link.check_open()
            link.close()
        except AxiOwlError as reason:
            link.close(reason)
        self._couriers.pop(node).cancel()
        if dialler := self._diallers.pop(node, None):
            dialler.stop()

    def _dial(self, link: Link) -> None:
        self._diallers[link.node] = Redial(self.station.tasks, partial(self._connect, link), link.found)

    async def _connect(self, link: Link, connected: Callable[[], None]) -> AxiOwlError:
        ssh = await anyio.to_thread.run_sync(importlib.import_module, "axiowl.relay.ssh")
        await self.station.desk.refresh()
        link.check_open()
        async with ssh.dial(link.row, self.ssh_agent, self._hello()) as (dialled, hello):
            stream: Stream = dialled
            stream.store = hello["store"]
            self._check_one_name(link.node, stream.store)
            await self._attach(link, stream, hello)
            connected()
            self.station.tasks.spawn(link.follow_agents, True)
            return await stream.carry(link)

    async def _attach(self, link: Link, stream: Stream, hello: Json) -> None:
        await link.attach(stream)
        link.version = hello["version"]
        link.roster.steady.clear()  # it could not say what changed while it was away
        if not stream.dialled_in or not link.row.is_dialled:
            link.found(None, own_name=hello["node"].lower())

    async def _dialled_as(self, store: str) -> str | None:
        """A node that we dial keeps our name for it when it dials us."""
        named = await self.station.outbox.read(relay.nodes_with, store)
        return next((node for node in named if node in self._nodes.rows and self._nodes.rows[node].is_dialled), None)

    def _check_one_name(self, node: str, store: str) -> None:
        """Under two names, a machine's answers would come back on the wrong link."""
        for other in self.links.values():
            if other.node != node and any((each.method, each.store) == (SSH, store) for each in other.carriers):
                where = self._config.settings.node_id
                text = f"That machine is already linked to {where} as node {other.node}, so it cannot be {node} too."
                raise AxiOwlError("wrong_node", text, f"Use the one name on {where}. A node can have aliases.")

    async def _admit(self, node: str, hello: Json, is_fixed: bool) -> Link:
        if hello["store"] == self.station.store:
            raise AxiOwlError("wrong_node", "That is this same broker.", "Dial another machine, or another user.")
        row, link = self._nodes.rows.get(node), self.links.get(node)
        if row and not is_fixed and row.is_dialled:
            is_other = await self.station.outbox.read(relay.store_of, node) not in ("", hello["store"])
        else:
            is_other = bool(link and not is_fixed and any(each.store != hello["store"] for each in link.carriers))
        if is_other or (row and row.carrier != SSH):
            hint = "Give this machine a name of its own: `axiowl config set node.id NAME`."
            raise AxiOwlError("wrong_node", f"Another machine is known here as node {node}.", hint)
        if not row:
            new = Node(node, node, first_seen_at=iso(time.time()))
            await self._nodes.edit(lambda patch: patch.get(node) or patch.put(new))
            self.follow()
        return self._link(node)

    def _hello(self) -> Json:
        return frames.hello(self._config.settings.node_id, self.station.store)

    def _tell_of_changes(self) -> None:
        if self._told_local_version != self._registry.local_version:
            self.fleet.publish()
            for link in self.links.values():
                if (carrier := link.carrier()) and carrier.method == SSH and self._told_version >= 0:
                    carrier.send([{"type": "changed"}])
        for lane in self.station.outbox.tally.lanes:  # its agent may have been enabled
            if waiting := self.links.get(lane.partition("/")[0]):
                waiting.courier.stir_lane(lane)
        self._told_version, self._told_local_version = self._registry.version, self._registry.local_version

    def _on_commit(self, txn: Transaction) -> None:
        if not (links := self.links):
            return
        for message in (*txn.added, *txn.moved):
            if link := links.get(message.node):
                link.courier.on_change(message)
                if message.phase == Phase.QUEUED and link.trouble and (dialler := self._diallers.get(link.node)):
                    dialler.hurry()
            elif message.report_due and (link := links.get(message.origin)):
                link.courier.on_report_due()
