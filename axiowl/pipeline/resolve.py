"""Stage 1: who sends, and to whom, from the registry alone. What only a provider can settle goes on to repair."""

from typing import NamedTuple

from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL, MAILBOX, Agent
from axiowl.pipeline.send import Send, Sender
from axiowl.providers.discovery import Discovery
from axiowl.providers.edges import check_provider
from axiowl.registry.agents import Registry, label
from axiowl.relay.remote import Remote
from axiowl.text import fold

_CANDIDATES_SHOWN = 20
_REMEMBERED = 10_000


class Address(NamedTuple):
    name: str
    node: str


class Resolver:
    def __init__(self, registry: Registry, discovery: Discovery, remote: Remote) -> None:
        self.registry, self._discovery, self._remote = registry, discovery, remote
        self._senders: dict[str | None, Sender] = {}
        self._targets: dict[str, Agent] = {}
        self._as_of: int | None = None

    def begin_batch(self) -> None:
        """A mailbox is remembered until the registry changes, and an address that may be another node's for a batch."""
        if self._as_of != self.registry.version or len(self._targets) + len(self._senders) > _REMEMBERED:
            self._as_of = self.registry.version
            self._senders.clear()
            self._targets.clear()

    def settle(self, send: Send) -> bool:
        """Resolve a send if no provider need be asked, and say whether that was so."""
        if send.error:
            return True
        if not send.sender:
            if send.sender_node or (send.sender_address is None and send.caller.env):
                return False
            if not (sender := self._senders.get(send.sender_address) or self._certain_sender(send.sender_address)):
                return False
            send.sender = sender
        targets: list[Agent | AxiOwlError] = []
        for address in send.to:
            if not (agent := self._targets.get(address) or self._certain(address)):
                return False
            self._targets[address] = agent
            targets.append(agent)
        send.targets = targets
        return True

    def parse(self, address: str, node: str = "") -> Address:
        """A bare address is local. So is one whose suffix is no known node, since titles may hold an @."""
        address = address.strip()
        if node:
            return Address(address, self._remote.node_for(node) or node)
        name, at, suffix = address.rpartition("@")
        if at and name and (known := self._remote.node_for(suffix)):
            return Address(name.rstrip(), known)
        return Address(address, LOCAL)

    def candidates(self, address: Address) -> list[Agent]:
        """The rows that fit best: an open session wins over a closed one, then an exact spelling."""
        rows = self.registry.matches(*address)
        if len(rows) > 1:
            best = max(map(self._discovery.standing, rows))
            rows = [row for row in rows if self._discovery.standing(row) == best]
            rows = [row for row in rows if address.name in (row.display_name, *row.aliases)] or rows
        return rows

    def one(self, address: Address) -> Agent:
        """The row that an address means, sendable or not."""
        rows = self.candidates(address)
        if len(rows) > 1:
            raise ambiguous(address.name, rows)
        if not rows:
            error = self._not_found(address)
            raise error if address.node == LOCAL else self._remote.explain(address.node, error)
        return rows[0]

    def target(self, address: Address) -> Agent:
        if address.node != LOCAL:
            self._remote.check_gate(address.node)
        agent = self.one(address)
        check_provider(agent.provider)
        if not agent.sendable:
            why = agent.last_error or "its row says sendable is false"
            hint = f"`axiowl list agents --all` shows it. Its row is in {self.registry.path}."
            raise AxiOwlError("target_not_sendable", f"{label(agent)} cannot take messages: {why}.", hint)
        return agent

    def _certain_sender(self, address: str | None) -> Sender | None:
        if agent := self._certain(MAILBOX if address is None else address):
            self._senders[address] = Sender.claimed(agent, "default" if address is None else "from")
        return self._senders.get(address)

    def _certain(self, address: str) -> Agent | None:
        """A row that no provider's word could change: a mailbox, or a remote one named by id or by a person."""
        where = address.strip(), LOCAL
        if "@" in address:
            where = self.parse(address)
            self._as_of = None  # forget it after this batch
        rows = self.registry.matches(*where)
        if len(rows) != 1 or not (agent := rows[0]).sendable:
            return None
        if agent.node_id == LOCAL:
            return agent if agent.provider == MAILBOX else None
        try:
            return self.target(Address(*where)) if self._remote.is_sure(agent, is_by_title(agent, where[0])) else None
        except AxiOwlError:
            return None

    def _not_found(self, address: Address) -> AxiOwlError:
        typed = address.name if address.node == LOCAL else f"{address.name}@{address.node}"
        near = self.registry.near(address.name)
        if self.registry.matches(*address, disabled=True):
            hint = "It is disabled: `axiowl registry enable` brings it back."
        elif near:
            hint = f"Did you mean {', '.join(near)}?"
        elif "@" in address.name:
            hint = "If that is a node's name, it is not one that `axiowl list nodes` shows."
        else:
            hint = f"`axiowl list agents` shows who can be messaged, from {self.registry.path}."
        if self.registry.unreadable or self.registry.has_unusable_lines:
            hint += f" Some of {self.registry.path} cannot be read: `axiowl status` names the lines."
        return AxiOwlError("target_not_found", f"No agent is named {typed[:200]!r}.", hint, near=near)


def is_by_title(agent: Agent, name: str) -> bool:
    """Whether a name matched only the provider's title, which its user may have changed since."""
    if not agent.provider_title or agent.display_name != agent.provider_title or name == agent.provider_session_id:
        return False
    return fold(name) not in map(fold, agent.aliases)


def ambiguous(name: str, rows: list[Agent]) -> AxiOwlError:
    shown = rows[:_CANDIDATES_SHOWN]
    listed = "; ".join(f"{label(row)} ({row.provider}) {row.provider_session_id}" for row in shown)
    fields = ("display_name", "provider", "provider_session_id", "node_id", "folder")
    return AxiOwlError(
        "target_ambiguous",
        f"{name!r} names {len(rows)} agents: {listed}.",
        "Use the session id of the one that you mean.",
        candidates=[{field: getattr(row, field) for field in fields} for row in shown],
    )
