"""Asking the edges what sessions exist, enrolling them, and remembering how each could last be reached."""

import logging
from collections.abc import Iterable

import anyio

from axiowl.errors import AxiOwlError
from axiowl.host.tasks import Tasks
from axiowl.model import LOCAL, MAILBOX, Agent, Json, Reach, Sighting
from axiowl.outbox.commit import Outbox
from axiowl.outbox.lines import EVENTS
from axiowl.providers.base import Edge
from axiowl.providers.edges import Edges
from axiowl.providers.table import PROVIDERS
from axiowl.registry.agents import Registry, is_mailbox
from axiowl.registry.enrollment import enrolled, is_storable
from axiowl.registry.watched import Patch
from axiowl.text import one_line

PROBE_SECONDS = 0.25
log = logging.getLogger(__name__)


def describe(error: BaseException) -> str:
    """An edge's failure, in words fit for a receipt or a log."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, AxiOwlError):
        return one_line(error.message, 500).rstrip(".")
    if isinstance(error, TimeoutError):
        return "the provider did not answer in time"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    log.error("an edge failed", exc_info=error)
    return f"the edge failed with {type(error).__name__}; see logs/broker.log"


class Discovery:
    def __init__(self, edges: Edges, registry: Registry, outbox: Outbox, tasks: Tasks) -> None:
        self.live: dict[str, Sighting] = {}
        """By lane: the latest sighting of each session that its provider still lists."""
        self._edges, self._registry, self._outbox, self._tasks = edges, registry, outbox, tasks
        self._listed: dict[object, set[str]] = {}
        self._last_report: dict[Edge, Json] = {}

    def reach(self, agent: Agent) -> Reach:
        if is_mailbox(agent):
            return Reach.PULL_ONLY
        return seen.reach if (seen := self.live.get(self._registry.key(agent))) else Reach.UNREACHABLE

    def standing(self, agent: Agent) -> int:
        """For choosing among namesakes: open, then closed, then no longer listed."""
        if is_mailbox(agent):
            return 2
        return 1 + seen.is_open if (seen := self.live.get(self._registry.key(agent))) else 0

    async def scan(self, provider: str | None = None) -> list[Json]:
        """Run discovery on one provider's edge or on all at once. One scan serves all who wait for it."""
        edges = [self._edges.of(provider)] if provider else self._edges.all()
        reports: dict[Edge, Json] = {}

        async def scan_one(edge: Edge) -> None:
            reports[edge] = await self._tasks.shared(edge, lambda: self._scan(edge))

        async with anyio.create_task_group() as group:
            for edge in edges:
                if MAILBOX not in edge.support:
                    group.start_soon(scan_one, edge)
        return [reports[edge] for edge in edges if edge in reports]

    async def probe(self, agent: Agent, timeout: float = PROBE_SECONDS) -> Sighting | None:
        """A local session as it is now. None if there is none, or if its edge cannot say in time."""
        if agent.provider in PROVIDERS:
            with anyio.move_on_after(timeout):
                return await self._tasks.shared(self._registry.key(agent), lambda: self._probe(agent))
        return None

    async def enroll(self, sightings: Iterable[Sighting], source: str, node: str = LOCAL) -> list[Agent]:
        def change(patch: Patch[Agent]) -> list[Agent]:
            lanes = ((self._registry.lane(seen.provider, seen.session_id, node), seen) for seen in usable)
            return [patch.put(enrolled(patch.get(lane), seen, node, source)) for lane, seen in lanes]

        usable = [seen for seen in sightings if is_storable(seen.session_id)]
        return await self._registry.edit(change) if usable else []

    def remember(self, lister: object, sightings: Iterable[Sighting], node: str = LOCAL) -> None:
        """Take one edge's or one node's whole list, forgetting what it no longer holds."""
        found = {self._registry.lane(seen.provider, seen.session_id, node): seen for seen in sightings}
        for lane in self._listed.get(lister, set()) - found.keys():
            self.live.pop(lane, None)
        self._listed[lister] = set(found)
        self.live.update(found)

    async def _scan(self, edge: Edge) -> Json:
        report: Json = {"providers": list(edge.support), "sessions": 0, "open": 0, "error": None}
        sightings: list[Sighting] = []
        try:
            with anyio.fail_after(self._edges.config.settings.discovery_timeout):
                sightings = await edge.discover()
            report |= {"sessions": len(sightings), "open": sum(seen.is_open for seen in sightings)}
            await self.enroll(sightings, "discovery")
        except Exception as error:
            report["error"] = describe(error)
        self.remember(edge, sightings)
        if report != self._last_report.get(edge):
            self._last_report[edge] = report
            self._outbox.record(EVENTS, "discovery", report)
        return report

    async def _probe(self, agent: Agent) -> Sighting | None:
        lane = self._registry.key(agent)
        try:
            edge = self._edges.of(agent.provider)
            with anyio.fail_after(self._edges.config.settings.discovery_timeout):
                seen = await edge.probe(agent.provider_session_id)
        except Exception as error:
            log.warning("a probe of %s failed: %s", lane, describe(error))
            return None
        if seen:
            self.live[lane] = seen
            self._listed.setdefault(edge, set()).add(lane)
        else:
            self.live.pop(lane, None)
        return seen
