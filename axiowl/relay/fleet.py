"""This node's place in a fleet: a carrier to each other member, all on one connection, and the fleet's directory.

A member's key in the bucket does what a hello does on SSH. Its store id is taken from there alone, since packets may be
days old.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL, Json, iso
from axiowl.outbox.lines import EVENTS
from axiowl.registry.nodes import NATS, Node
from axiowl.relay import frames, membership, packets, roster
from axiowl.relay.carrier import Station
from axiowl.relay.link import Link
from axiowl.relay.membership import Membership
from axiowl.relay.redial import Redial
from axiowl.wire.frames import encode

if TYPE_CHECKING:
    from axiowl.relay.nats import Bookmark, Bus, Entry, Packet

_REREAD_SECONDS = 60
"""News of a change to the bucket can be lost."""
_LATE_SECONDS = 1.0
_ENTRY = frames.Shape(
    "the node's entry",
    protocol=frames.whole,
    version=frames.text(40),
    store=frames.store_id,
    remote_enabled=frames.truth,
    agents=lambda value: type(value) is list,
)


class _Route:
    method, dialled_in = NATS, False

    def __init__(self, bus: "Bus", node: str, store: str) -> None:
        self._bus, self._node, self.store = bus, node, store

    def send(self, frames: Sequence[Json], *, keep: bool = False) -> None:
        for packet in packets.pack(frames, self._bus.packet_bytes - packets.HEADER_BYTES) if self._node else ():
            self._bus.post(self._node, packet, keep)

    async def writable(self) -> None:
        await self._bus.writable()

    def close(self, error: AxiOwlError | None = None) -> None:
        if error:
            self._node = ""


class Fleet:
    def __init__(self, station: Station, path: str, links: dict[str, Link], follow: Callable[[], None]) -> None:
        """`follow` gives new rows of nodes.tsv their links."""
        self._station, self._path, self._links, self._follow_nodes = station, path, links, follow
        self.trouble: AxiOwlError | None = None
        self.membership: Membership | None = None
        try:
            self.membership = membership.load(path)
        except AxiOwlError as error:
            self.trouble = error
        self._redial: Redial | None = None
        self._bus: Bus | None = None
        self._bookmark: Bookmark | None = None
        self._entries: dict[str, Entry] = {}
        self._other_servers: list[str] = []
        self._changed = asyncio.Event()
        self._reading = asyncio.Lock()
        self._servers_lead = 0.0
        """How far the server's clock is ahead of ours."""

    @property
    def name(self) -> str:
        return self.membership.name if self.membership else ""

    def follow(self) -> None:
        if not (self.membership and self._station.config.settings.remote_enabled):
            self._stop()
        elif not self._redial:
            self._redial = Redial(self._station.tasks, self._connect, self._on_trouble)

    async def settle(self, timeout: float) -> None:
        if self._redial:
            await self._redial.settle(min(timeout, 1.5) if self.trouble else timeout)

    def publish(self) -> None:
        self._changed.set()

    def adopt(self, link: Link) -> None:
        link.trouble = self.trouble

        async def meet() -> None:
            async with self._reading:
                if self._bus and link.node in self._entries and not link.carrier():
                    await self._meet(self._bus, link.node)

        self._station.tasks.spawn(meet)

    async def join(self, wanted: Membership) -> None:
        """Nothing is kept unless the server takes this node."""
        self._station.check_gate()
        if self.name not in ("", wanted.name):
            raise AxiOwlError("wrong_state", f"This node is in a fleet as {self.name}.", "`axiowl node leave` first.")
        if wanted.name in self._station.nodes.rows:
            raise AxiOwlError("name_taken", f"{wanted.name} names another node here.", "Choose another --id.")
        bus = await _bus_for(wanted)
        async with bus.open([]):
            await bus.prepare()
            entry = await bus.entry(wanted.name)
            if entry and self._station.store.encode() not in entry.data and await bus.is_name_in_use():
                raise AxiOwlError(
                    "name_taken", f"Another machine is in the fleet as {wanted.name}.", "Choose another --id."
                )
        await anyio.to_thread.run_sync(membership.save, self._path, wanted)
        self._stop()
        self.membership, self.trouble, self._bookmark, self._entries, self._other_servers = wanted, None, None, {}, []
        self.follow()
        await self.settle(30)

    async def leave(self) -> AxiOwlError | None:
        """Returns why the fleet could not be told, if so."""
        left, self.membership, self.trouble = self.membership, None, None
        self._stop()
        await anyio.to_thread.run_sync(membership.save, self._path, None)
        try:
            self._station.check_gate()
            if left:
                bus = await _bus_for(left)
                async with bus.open(self._other_servers):
                    await bus.withdraw()
        except AxiOwlError as error:
            return error
        return None

    def _stop(self) -> None:
        if self._redial:
            self._redial.stop()
            self._redial = None

    async def _connect(self, connected: Callable[[], None]) -> AxiOwlError:
        assert self.membership
        bus = await _bus_for(self.membership)
        self._station.check_gate()
        bus.on_trouble = self._on_node_trouble
        async with bus.open(self._other_servers), anyio.create_task_group() as group:
            try:
                self._other_servers = bus.other_servers or self._other_servers
                await bus.prepare()
                await bus.listen()
                await self._put(bus)
                self._bus = bus
                await self._read_directory(bus, everyone=True)
                self._on_trouble(None)
                connected()
                group.start_soon(self._follow_directory, bus)
                group.start_soon(self._keep_published, bus)
                group.start_soon(self._receive, bus, bus.live())
                await self._receive(bus, bus.mail())
            finally:
                await self._disconnect(bus)
        raise AssertionError("the mail never ends")

    async def _disconnect(self, bus: "Bus") -> None:
        if self._bus is bus:
            self._bus = None
            for link in self._members():
                link.close()
        if self.membership and not self._station.config.settings.remote_enabled:
            with anyio.move_on_after(1, shield=True), contextlib.suppress(Exception):
                await bus.put(self._entry(bus))

    def _on_trouble(self, trouble: AxiOwlError | None) -> None:
        if not trouble or str(trouble) != str(self.trouble):
            facts = {"node_id": self.name, "error": trouble and trouble.as_json()}
            self._station.outbox.record(EVENTS, "fleet_down" if trouble else "fleet_up", facts)
        self.trouble = trouble
        for link in self._members() if trouble else ():
            link.trouble = trouble

    def _on_node_trouble(self, node: str, trouble: AxiOwlError) -> None:
        if link := self._member(node):
            link.found(link.trouble if link.trouble and link.trouble.code == "remote_disabled" else trouble)

    def _members(self) -> list[Link]:
        return [link for link in self._links.values() if link.row.carrier == NATS]

    def _member(self, node: str) -> Link | None:
        """A node that is known here by SSH is not heard through the fleet, whoever has its name there."""
        link = self._links.get(node)
        return link if link and link.row.carrier == NATS else None

    def _entry(self, bus: "Bus") -> bytes:
        """As many of the agents that are exposed to all as fit. The rest are found by asking this node."""
        station = self._station
        is_open, room, agents = station.config.settings.remote_enabled, bus.packet_bytes - 512, []
        for row in station.registry.rows.values() if is_open else ():
            if row.node_id == LOCAL and row.enabled and "*" in row.exposed_to:
                if (room := room - len(encode(agent := roster.listed(station, row)))) < 0:
                    break
                agents.append(agent)
        hello = frames.hello(self.name, station.store)
        fields = {name: hello[name] for name in ("protocol", "version", "store")}
        return encode(fields | {"remote_enabled": is_open, "agents": agents})

    async def _put(self, bus: "Bus") -> None:
        self._changed.clear()
        at = await bus.put(self._entry(bus))
        if stored := await bus.entry(self.name):
            self._servers_lead = stored.stored_at - at

    async def _keep_published(self, bus: "Bus") -> None:
        while True:
            with anyio.move_on_after(_REREAD_SECONDS):
                await self._changed.wait()
            self._changed.clear()
            stored = await bus.entry(self.name)
            if not stored or stored.data != self._entry(bus):
                await self._put(bus)

    async def _follow_directory(self, bus: "Bus") -> None:
        while True:
            with anyio.move_on_after(_REREAD_SECONDS):
                await bus.news.wait()
            await self._read_directory(bus)

    async def _read_directory(self, bus: "Bus", *, everyone: bool = False) -> None:
        async with self._reading:
            bus.news.clear()
            self._bookmark = self._bookmark or membership.import_carrier().Bookmark()
            changed = {entry.node: entry for entry in await bus.changes(self._bookmark) if entry.node != self.name}
            self._entries |= changed
            nodes, now = self._station.nodes, iso(time.time())
            wanted = list(self._entries if everyone else changed)
            new = [node for node in wanted if self._entries[node].data and node not in nodes.rows]
            if rows := [Node(node, node, first_seen_at=now, carrier=NATS) for node in new]:
                await nodes.edit(lambda patch: [patch.get(row.node_id) or patch.put(row) for row in rows])
                self._follow_nodes()
            async with anyio.create_task_group() as group:
                for node in wanted:
                    group.start_soon(self._meet, bus, node)

    async def _meet(self, bus: "Bus", node: str) -> None:
        if not (link := self._member(node)):
            return
        try:
            if not (data := self._entries[node].data):
                await link.roster.take([], roster.LISTED)
                raise AxiOwlError("node_unreachable", f"Node {node} has left the fleet.", "`node remove` forgets it.")
            frames.check_protocol(fields := frames.parse(data))
            entry = _ENTRY.read(fields)
            if not entry["remote_enabled"]:
                hint = "`axiowl config set remote.enabled true` on that node turns it on."
                raise AxiOwlError("remote_disabled", f"Remote delivery is off on node {node}.", hint)
            if not (route := link.carrier()) or route.store != entry["store"]:
                await link.attach(_Route(bus, node, entry["store"]))
            link.version = entry["version"]
            if link.trouble is self.trouble:
                link.trouble = None
            elif link.trouble:
                link.found(None)
            await link.roster.take(entry["agents"], roster.PUBLISHED)
        except AxiOwlError as error:
            link.close()
            link.found(error)

    async def _receive(self, bus: "Bus", source: "AsyncIterator[list[Packet]]") -> None:
        """The packets that come together share a commit, whichever nodes they are from."""
        assembler = packets.Assembler["Packet"]()
        async for arrived in source:
            by_node: dict[str, list[Packet]] = defaultdict(list)
            for packet in arrived:
                by_node[packet.node].append(packet)
            if by_node.keys() - self._station.nodes.rows.keys() - {"", self.name}:
                await self._read_directory(bus, everyone=True)
            async with anyio.create_task_group() as group:
                for node, its in by_node.items():
                    group.start_soon(self._receive_from, bus, assembler, node, its)

    async def _receive_from(
        self, bus: "Bus", assembler: "packets.Assembler[Packet]", node: str, arrived: "list[Packet]"
    ) -> None:
        """A packet is acknowledged once what it holds is committed, or has been answered with a refusal.

        One that cannot be heard is dropped, and its origin sends it again when this node answers a ping.
        """
        done = arrived
        if link := self._member(node):
            done, batch = [], list[Json]()
            for packet in arrived:
                with self._noting_faults(node):
                    done.append(packet)
                    lines, finished = assembler.add(node, packet.data, packet)
                    done[-1:] = finished
                    batch += _aged(lines, self._age(packet))
            # The frames of a node that has since left, or closed its gate, are still its last word.
            route = link.carrier() or _Route(bus, node, "")
            with self._noting_faults(node):
                if not await link.receive(route, batch, is_late=self._age(arrived[0]) > _LATE_SECONDS):
                    return
            if not arrived[0].receipt and link.carrier() and (link.trouble or not link.row.last_seen_at):
                link.found(None)
        if self._station.config.settings.remote_enabled:
            for packet in done:
                bus.acknowledge(packet)

    def _age(self, packet: "Packet") -> float:
        return max(0.0, time.time() + self._servers_lead - packet.stored_at) if packet.stored_at else 0.0

    @contextlib.contextmanager
    def _noting_faults(self, node: str) -> Iterator[None]:
        try:
            yield
        except AxiOwlError as error:
            self._station.outbox.record(EVENTS, "frame_refused", {"node_id": node, "error": error.as_json()})


async def _bus_for(member: Membership) -> "Bus":
    bus: Bus = (await anyio.to_thread.run_sync(membership.import_carrier)).Bus(member)
    return bus


def _aged(lines: list[bytes], age: float) -> Iterator[Json]:
    """Time spent in the stream counts against a message's time left."""
    for frame in map(frames.parse, lines):
        if type(frame.get("time_left")) in (int, float):
            frame["time_left"] = max(0.0, frame["time_left"] - age)
        yield frame
