"""What a link needs below it, a carrier of frames, and above it, the rest of the broker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from axiowl.errors import AxiOwlError
from axiowl.host.config import Config
from axiowl.host.tasks import Tasks
from axiowl.model import Json
from axiowl.outbox.commit import Outbox
from axiowl.outbox.relay import Arrival
from axiowl.providers.discovery import Discovery
from axiowl.registry.agents import Registry
from axiowl.registry.nodes import Nodes


class Carrier(Protocol):
    """Takes frames to one node. It may lose, repeat or delay them, but it knows which node is at its other end."""

    method: str
    store: str
    """The far node's store id."""
    dialled_in: bool
    """The far node logged in here, so it may address any agent, and create and rename."""

    def send(self, frames: Sequence[Json], *, keep: bool = False) -> None:
        """Never waits. With `keep`, the frames are worth storing for a node that is off."""

    async def writable(self) -> None: ...

    def close(self, error: AxiOwlError | None = None) -> None:
        """End it, telling the far node why if it can."""


class Desk(Protocol):
    """What other nodes are served from."""

    async def refresh(self) -> None: ...

    async def draft(self, node: str, dialled_in: bool, mail: list[Json]) -> list[Arrival]: ...

    async def answer(self, node: str, dialled_in: bool, op: str, arguments: Json) -> Any: ...


@dataclass
class Station:
    """This node's parts, as every link uses them."""

    config: Config
    outbox: Outbox
    registry: Registry
    nodes: Nodes
    discovery: Discovery
    tasks: Tasks
    desk: Desk

    @property
    def store(self) -> str:
        return self.outbox.tally.store_id

    def check_gate(self) -> None:
        if not self.config.settings.remote_enabled:
            text = f"Remote delivery is off on {self.config.settings.node_id}."
            hint = "`axiowl config set remote.enabled true` turns it on. It must be on at both ends."
            raise AxiOwlError("remote_disabled", text, hint)
