"""Stage 2: ask the providers, once, about names that are missing or may be stale. Then look them up again, finally."""

import contextlib
from collections.abc import Collection

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL, MAILBOX, Agent
from axiowl.pipeline.resolve import Address, Resolver, is_by_title
from axiowl.pipeline.send import Send, Sender
from axiowl.providers.base import Caller
from axiowl.providers.discovery import Discovery
from axiowl.providers.edges import Edges
from axiowl.registry.agents import is_mailbox
from axiowl.relay.remote import Remote
from axiowl.text import one_line


class Repairer:
    def __init__(self, resolver: Resolver, discovery: Discovery, edges: Edges, remote: Remote) -> None:
        self._resolver, self._discovery, self._edges, self._remote = resolver, discovery, edges, remote

    async def repair(self, sends: list[Send]) -> None:
        unsettled = [send for send in sends if not send.targets and not send.error]
        claims = [None if send.sender else self._claim(send) for send in unsettled]
        wanted = {self._resolver.parse(address) for send in unsettled for address in send.to}
        senders = {claim[0] for claim in claims if claim}
        scanned = await self.refresh(wanted | senders)
        targets = {address: self._target(address) for address in wanted}
        for send, claim in zip(unsettled, claims, strict=True):
            addresses = [self._resolver.parse(address) for address in send.to]
            send.targets = [targets[address] for address in addresses]
            send.discovered = not scanned.isdisjoint([*addresses, claim and claim[0]])
            if claim:
                try:
                    send.sender = Sender.claimed(self._sender(claim[0]), claim[1])
                except AxiOwlError as error:
                    send.error = error

    async def find(self, address: str) -> Agent:
        """One agent, by the rules of a send, for an operation that is not one."""
        parsed = self._resolver.parse(address)
        await self.refresh([parsed])
        return self._resolver.one(parsed)

    async def find_sender(self, address: str) -> Agent:
        parsed = self._resolver.parse(address)
        await self.refresh([parsed])
        return self._sender(parsed)

    async def refresh(self, addresses: Collection[Address]) -> set[Address | None]:
        """Probe what matches, and run one discovery on each node that has a doubtful name. Returns those names."""
        doubtful: set[Address | None] = set()

        async def check(address: Address) -> None:
            if not await self._is_sure(address):
                doubtful.add(address)

        async with anyio.create_task_group() as group:
            for address in addresses:
                group.start_soon(check, address)
        async with anyio.create_task_group() as group:
            for node in {address.node for address in doubtful if address}:
                if node == LOCAL:
                    group.start_soon(self._discovery.scan)
                else:
                    group.start_soon(self._remote.discover, node)
        return doubtful

    async def _is_sure(self, address: Address) -> bool:
        rows = self._resolver.registry.matches(*address)
        if rows and all(map(is_mailbox, rows)):
            return True
        if len(rows) != 1 or not (agent := rows[0]).sendable:
            return False
        by_title = is_by_title(agent, address.name)
        if agent.node_id != LOCAL:
            return self._remote.is_sure(agent, by_title)
        seen = await self._discovery.probe(agent)  # which also gives the receipt its reason
        return not by_title or bool(seen and seen.is_open and one_line(seen.title) in ("", agent.display_name))

    def _target(self, address: Address) -> Agent | AxiOwlError:
        try:
            return self._resolver.target(address)
        except AxiOwlError as error:
            return error

    def _claim(self, send: Send) -> tuple[Address, str]:
        """Who the caller says it is, and how."""
        if send.sender_address is not None:
            return self._resolver.parse(send.sender_address, send.sender_node), "from"
        if session := self._shell_session(send.caller):
            return Address(session, LOCAL), "environment"
        return self._resolver.parse(MAILBOX, send.sender_node), "default"

    def _shell_session(self, caller: Caller) -> str:
        """A session started inside another inherits that one's variable too, so the nearer program wins."""
        named = {}
        for edge in self._edges.all() if caller.env else ():
            if session := next(filter(None, map(caller.env.get, edge.shell_variables)), None):
                named[edge] = session
        for process in caller.ancestors if len(named) > 1 else ():
            with contextlib.suppress(Exception):
                for edge, session in named.items():
                    if process.name().startswith(edge.programs):
                        return session
        return next(iter(named.values()), "")

    def _sender(self, address: Address) -> Agent:
        try:
            return self._resolver.one(address)
        except AxiOwlError as error:
            text = f"The sender does not resolve, so no reply could reach it. {error.message}"
            hint = f"{error.hint} `--from mailbox` sends as the operator."
            raise AxiOwlError("sender_unresolved", text, hint, **error.details) from None
