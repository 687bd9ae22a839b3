"""Listing agents, finding new ones, and the registry's edits."""

import itertools
import time
from collections.abc import Callable

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL, SYSTEM, Agent, Json, iso
from axiowl.outbox import upkeep
from axiowl.outbox.lines import EVENTS
from axiowl.pipeline.resolve import ambiguous
from axiowl.providers.edges import check_provider
from axiowl.registry.agents import OPERATOR, checked_name, is_mailbox
from axiowl.registry.enrollment import is_storable
from axiowl.registry.watched import Patch
from axiowl.service.core import Core, Party
from axiowl.text import fold

REMOVED = "its agent was removed from the registry"
_PAGE = 2000


def describe(core: Core, agent: Agent) -> Json:
    return agent._asdict() | {"reach": core.discovery.reach(agent)}


async def agents(core: Core, party: Party, everything: bool, refresh: bool, start: int) -> Json:
    if refresh:
        await _look_everywhere(core)
    rows = list(itertools.islice(core.registry.rows.values(), start, start + _PAGE))
    listed = [describe(core, row) for row in rows if everything or (row.enabled and row.sendable)]
    return {"agents": listed, "next": start + _PAGE if len(rows) == _PAGE else None, "problems": core.problems()}


async def search(core: Core, query: str, refresh: bool, limit: int) -> tuple[list[Agent], int]:
    """The best `limit` sendable agents that hold `query`, open and recent ones first, and how many there are."""
    if refresh:
        await core.discovery.scan()
    directory, live = core.registry.directory, core.discovery.live
    found = directory.holding(query)
    open_now = [lane for lane, seen in live.items() if seen.is_open and lane in found and lane in directory.sessions]
    lanes = dict.fromkeys([*open_now, *itertools.islice(found, 1), *itertools.islice(reversed(found), limit)])
    return [core.registry.rows[lane] for lane in itertools.islice(lanes, limit)], len(found)


async def discover(core: Core, party: Party, provider: str | None) -> list[Json]:
    """`provider` may also be `@node`."""
    if provider and provider.startswith("@"):
        return [await core.remote.discover(known_node(core, provider[1:]))]
    return await core.discovery.scan(provider and check_provider(provider))


async def add_agent(
    core: Core, party: Party, name: str, provider: str, session_id: str, aliases: list[str], node: str | None
) -> Json:
    name, session_id = checked_name(name), session_id.strip()
    added = tuple(checked_name(alias, alias=True) for alias in aliases)
    if not is_storable(session_id):
        raise AxiOwlError("bad_request", "The session id is empty or not on one line.", "Give the provider's own id.")
    where = (core.remote.node_for(node) or checked_name(node).lower()) if node else LOCAL
    row = Agent(
        name, added, check_provider(provider), session_id, where, source="manual", first_seen_at=iso(time.time())
    )

    def change(patch: Patch[Agent]) -> Agent:
        if not (old := patch.get(core.registry.key(row))):
            return patch.put(row)
        merged = tuple(dict.fromkeys((*old.aliases, *added)))
        return patch.put(old._replace(display_name=name, aliases=merged, provider=provider, provider_title=""))

    return _edited(core, "agent_added", await core.registry.edit(change))


async def remove_agent(core: Core, party: Party, target: str) -> Json:
    agent = not_the_operator(await _find_row(core, target))
    lane = core.registry.key(agent)
    await core.registry.edit(lambda patch: patch.remove(lane))
    await fail_mail(core, lane)
    return _edited(core, "agent_removed", agent)


async def fail_mail(core: Core, lane: str) -> None:
    while await core.outbox.write(lambda txn: upkeep.fail_lane(txn, lane, REMOVED)):
        pass


async def enable(core: Core, party: Party, target: str, enabled: bool) -> Json:
    agent = await _find_row(core, target, disabled_first=enabled)
    if not enabled:
        not_the_operator(agent)
    event = "agent_enabled" if enabled else "agent_disabled"
    return await update(core, agent, event, lambda row: row._replace(enabled=enabled))


async def alias(core: Core, party: Party, target: str, name: str) -> Json:
    agent, name = await _find_row(core, target), checked_name(name, alias=True)
    check_name_is_free(core, name, agent)
    return await update(core, agent, "alias_added", lambda row: row._replace(aliases=_with(row.aliases, name)))


async def expose(core: Core, party: Party, target: str, node: str | None, exposed: bool) -> Json:
    agent = await _find_row(core, target)
    if agent.node_id != LOCAL:
        raise AxiOwlError("unsupported", "Only this node's agents can be exposed.", "Mail makes one hop.")
    whom = (core.remote.node_for(node) or checked_name(node, alias=True).lower()) if node else "*"

    def change(row: Agent) -> Agent:
        others = tuple(each for each in row.exposed_to if each != whom) if node else ()
        return row._replace(exposed_to=_with(row.exposed_to, whom) if exposed else others)

    return await update(core, agent, "exposure_changed", change)


async def update(core: Core, agent: Agent, event: str, change: Callable[[Agent], Agent]) -> Json:
    lane = core.registry.key(agent)
    row = await core.registry.edit(lambda patch: patch.put(change(patch.get(lane) or agent)))
    core.dispatcher.nudge(lane)
    return _edited(core, event, row)


def check_name_is_free(core: Core, name: str, owner: Agent | None = None) -> None:
    """A closed session's title may be used again, since an open session wins over it. Other names may not."""
    if fold(name) == SYSTEM:
        raise AxiOwlError("name_taken", f"{SYSTEM!r} is the sender of AxiOwl's own notices.", "Choose another name.")
    for row in core.registry.matches(name, owner.node_id if owner else LOCAL):
        is_other = not owner or core.registry.key(row) != core.registry.key(owner)
        if is_other and (core.discovery.standing(row) == 2 or row.display_name != row.provider_title):
            raise name_taken(name, row)


def name_taken(name: str, row: Agent) -> AxiOwlError:
    text = f"{name!r} already names a {row.provider} agent, {row.provider_session_id}."
    hint = "Choose another name, or rename that agent." if row.enabled else "`axiowl registry enable` brings it back."
    return AxiOwlError("name_taken", text, hint)


def known_node(core: Core, name: str) -> str:
    if not (node := core.remote.node_for(name)) or node == LOCAL:
        raise AxiOwlError("node_not_found", f"No other node is named {name[:60]!r}.", "See `axiowl list nodes`.")
    return node


async def _look_everywhere(core: Core) -> None:
    async with anyio.create_task_group() as group:
        group.start_soon(core.discovery.scan)
        group.start_soon(core.remote.refresh_agents)


async def _find_row(core: Core, target: str, disabled_first: bool = False) -> Agent:
    address = core.resolver.parse(target)
    disabled = core.registry.matches(*address, disabled=True)
    if not disabled or (core.registry.matches(*address) and not disabled_first):
        return await core.repairer.find(target)
    if len(disabled) > 1:
        raise ambiguous(address.name, disabled)
    return disabled[0]


def not_the_operator(agent: Agent) -> Agent:
    if is_mailbox(agent) and agent.provider_session_id == OPERATOR.provider_session_id:
        raise AxiOwlError("bad_request", "The operator's mailbox always exists.", "`axiowl inbox --purge` empties it.")
    return agent


def _with(words: tuple[str, ...], word: str) -> tuple[str, ...]:
    return words if word in words else (*words, word)


def _edited(core: Core, event: str, row: Agent) -> Json:
    core.outbox.record(EVENTS, event, {name: getattr(row, name) for name in Agent._fields[:5]})
    return describe(core, row)
