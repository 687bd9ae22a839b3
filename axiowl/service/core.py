"""The parts of a running broker, wired together, and the party on whose behalf an operation runs."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import anyio

from axiowl.evidence.appender import Appender
from axiowl.host.config import Config
from axiowl.host.paths import StateRoot
from axiowl.host.tasks import Tasks
from axiowl.model import Json
from axiowl.outbox.commit import Outbox
from axiowl.outbox.lines import EVENTS
from axiowl.outbox.relay import Arrival
from axiowl.pipeline.build_body import Builder
from axiowl.pipeline.dispatch import Dispatcher
from axiowl.pipeline.graph import Pipeline
from axiowl.pipeline.receipt import Watches
from axiowl.pipeline.repair_discovery import Repairer
from axiowl.pipeline.resolve import Resolver
from axiowl.pipeline.send import Sender
from axiowl.providers.base import Caller
from axiowl.providers.discovery import Discovery
from axiowl.providers.edges import Edges
from axiowl.providers.table import store_of
from axiowl.registry.agents import Registry
from axiowl.registry.nodes import Nodes
from axiowl.relay.carrier import Station
from axiowl.relay.remote import Remote


class Core:
    def __init__(self, root: StateRoot, config: Config, outbox: Outbox, logged: dict[str, int], tasks: Tasks) -> None:
        self.root, self.config, self.outbox, self.tasks = root, config, outbox, tasks
        self.started_at = time.time()
        self.stopping = asyncio.Event()
        self.endpoint = ""
        self.connections = 0
        self._loaded: set[str] = set()
        self._loading = asyncio.Lock()
        self.appender = Appender(root, config, outbox, logged)
        self.registry = Registry(root.agents, store_of)
        self.edges = Edges(root, config)
        self.discovery = Discovery(self.edges, self.registry, outbox, tasks)
        self.nodes = Nodes(root.nodes)
        station = Station(config, outbox, self.registry, self.nodes, self.discovery, tasks, _Desk(self))
        self.remote = Remote(station, root.join("registry", "fleet.json"))
        self.resolver = Resolver(self.registry, self.discovery, self.remote)
        self.repairer = Repairer(self.resolver, self.discovery, self.edges, self.remote)
        self.dispatcher = self.edges.lanes = Dispatcher(
            outbox, self.registry, self.edges, self.discovery, self.remote, tasks
        )
        self.watches = Watches(outbox)
        self.builder = Builder(config, self.registry)
        self.pipeline = Pipeline(
            self.refresh, self.resolver, self.repairer, self.builder, self.dispatcher, self.watches, tasks
        )

    async def refresh(self) -> None:
        """Take in what a person has saved. Every operation starts with this, so an edit counts at once."""
        if self.config.refresh():
            problem = self.config.problem
            self.outbox.record(EVENTS, "settings_reloaded", {"error": problem and problem.message})
            self.dispatcher.nudge_all()
        if self.registry.is_stale:
            await self.registry.refresh()
            facts = {"agents": len(self.registry.rows), "problems": self.problems()}
            self.outbox.record(EVENTS, "registry_loaded", facts)
            self.dispatcher.nudge_all()
        if self.nodes.is_stale:
            await self.nodes.refresh()
        self.remote.follow()

    async def load(self, module: str) -> None:
        """Import a front end in a thread, so that sends go on meanwhile. One at a time, since they share packages."""
        if module not in self._loaded:
            async with self._loading:
                await anyio.to_thread.run_sync(importlib.import_module, module, abandon_on_cancel=True)
            self._loaded.add(module)

    def problems(self) -> list[str]:
        """What an operator should put right."""
        faults = (self.config.problem, self.registry.unreadable, self.outbox.fault, self.appender.fault)
        said = [
            f"{each.message} {each.hint}"
            for each in (*faults, self.nodes.unreadable, self.remote.fleet.trouble)
            if each
        ]
        return said + self.registry.problems + self.nodes.problems


class _Desk:
    """service/desk.py, which lies above this module and is loaded only when another node is heard from."""

    def __init__(self, core: Core) -> None:
        self._core, self.refresh = core, core.refresh

    async def draft(self, node: str, dialled_in: bool, mail: list[Json]) -> list[Arrival]:
        from axiowl.service import desk

        return await desk.draft(self._core, node, dialled_in, mail)

    async def answer(self, node: str, dialled_in: bool, op: str, arguments: Json) -> Any:
        from axiowl.service import desk

        return await desk.answer(self._core, node, dialled_in, op, arguments)


@dataclass(eq=False)
class Party:
    """One connection, or one MCP call. What it has borrowed goes back when it ends."""

    caller: Caller
    sender: Sender | None = None
    """Set when the host has named the session, which then sees only what is its own."""
    lent: set[str] = field(default_factory=set)
    asked: set[str] = field(default_factory=set)
    """Questions that it has sent and is about to wait for."""
    turn: Callable[[], contextlib.AbstractAsyncContextManager[object]] = contextlib.nullcontext
    """Held while a page of mail is fetched for it, so that one connection builds one at a time."""
