"""One other node's agents, as rows here. Their names follow that node's until a person here changes them."""

import asyncio

from axiowl.errors import AxiOwlError
from axiowl.model import Agent, Json, Reach, Sighting
from axiowl.outbox import relay
from axiowl.registry.enrollment import enrolled
from axiowl.registry.watched import Patch
from axiowl.relay import frames
from axiowl.relay.carrier import Station
from axiowl.text import one_line

LISTED, PUBLISHED, WROTE = "node", "fleet", "relay"
"""A row's `source`: the node's answer to us, its entry in the fleet's bucket, or a message from the agent."""
_MOST_AGENTS = 200_000


def listed(station: Station, agent: Agent) -> Json:
    """One of this node's agents, as others are told of it."""
    return {
        "name": one_line(agent.display_name),
        "aliases": agent.aliases[:100],
        "provider": agent.provider,
        "session": agent.provider_session_id,
        "folder": agent.folder[:4096],
        "reach": station.discovery.reach(agent),
        "is_open": station.discovery.standing(agent) == 2,
        "is_title": agent.display_name == agent.provider_title,
        "problem": "" if agent.sendable else agent.last_error[:500] or "its node says that it is not sendable",
    }


def far_row(old: Agent | None, seen: Sighting, node: str, source: str) -> Agent:
    """Even a mailbox's name is another's to change, when the mailbox is on another node."""
    row = enrolled(old, seen, node, source)
    return row if old else row._replace(provider_title=row.display_name)


class Roster:
    def __init__(self, station: Station, node: str) -> None:
        self.steady: set[str] = set()
        """Lanes whose names no provider can change. The node says when a person does."""
        self._station, self._node = station, node
        self._seen: dict[str, Sighting] = {}
        self._lock = asyncio.Lock()

    async def take(self, agents: object, source: str) -> list[Sighting]:
        """Enroll a listing. Rows that it no longer holds are kept, unsendable."""
        if not isinstance(agents, list) or len(agents) > _MOST_AGENTS:
            raise frames.bad("the agents are not a list")
        station, node = self._station, self._node
        listing = {station.registry.lane(a["provider"], a["session"], node): a for a in _readable(agents)}
        seen = {lane: _sighting(agent) for lane, agent in listing.items()}
        aliases = {lane: agent["aliases"] for lane, agent in listing.items() if agent["aliases"]}
        # The bucket holds only what is exposed to all, so it says nothing of rows that came another way.
        covered = (PUBLISHED,) if source == PUBLISHED else (LISTED, PUBLISHED, WROTE)

        def change(patch: Patch[Agent]) -> None:
            for lane, sighting in seen.items():
                row = far_row(patch.get(lane), sighting, node, source)
                own = [alias for alias in row.aliases if alias not in before.get(lane, ())]
                patch.put(row._replace(aliases=tuple(dict.fromkeys([*own, *aliases.get(lane, ())]))))
            for lane in gone:
                if (old := patch.get(lane)) and old.sendable:
                    patch.put(old._replace(sendable=False, last_error=f"node {node} no longer offers it"))

        async with self._lock:
            before = await station.outbox.read(relay.far_aliases, node)
            rows = station.registry.rows.items() if node in station.registry.nodes else ()
            gone = {lane for lane, row in rows if row.node_id == node and lane not in seen and row.source in covered}
            if seen or gone:
                await station.registry.edit(change)
            if (now := {lane: names for lane, names in before.items() if lane not in seen} | aliases) != before:
                await station.outbox.write(lambda txn: relay.set_far_aliases(txn, node, now))
            self._seen = {lane: each for lane, each in self._seen.items() if lane not in gone} | seen
            self.steady = (self.steady - gone - seen.keys()) | {k for k, a in listing.items() if not a["is_title"]}
            station.discovery.remember(self, self._seen.values(), node)
        return list(seen.values())

    def show(self, *, reachable: bool) -> None:
        """Which sessions were open is remembered either way, so that a name means the same while the node is down."""
        seen = [each if reachable else each._replace(reach=Reach.UNREACHABLE) for each in self._seen.values()]
        self._station.discovery.remember(self, seen, self._node)


def _readable(agents: list[object]) -> list[Json]:
    """A row that was typed wrongly on that node must not hide the others."""
    good = []
    for agent in agents:
        try:
            good.append(frames.AGENT.read(agent))
        except AxiOwlError:
            continue
    return good


def _sighting(agent: Json) -> Sighting:
    where = (agent["provider"], agent["session"], agent["name"], agent["folder"])
    return Sighting(*where, Reach(agent["reach"]), agent["is_open"], problem=agent["problem"])
