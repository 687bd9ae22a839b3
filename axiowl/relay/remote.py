"""Other nodes, as the rest of the broker sees them. Remote is gated, explicit and never a fallback."""

from typing import Any

from axiowl.errors import AxiOwlError
from axiowl.host.config import Config
from axiowl.model import LOCAL, Json
from axiowl.registry.agents import Registry


class Remote:
    def __init__(self, config: Config, registry: Registry) -> None:
        self._config, self._registry = config, registry

    def nodes(self) -> set[str]:
        return self._registry.nodes

    def node_for(self, name: str) -> str | None:
        """The node that the suffix of an address means, if it is a known one."""
        name = name.strip().lower()
        if name in self._registry.nodes:
            return name
        return LOCAL if name in (LOCAL, self._config.settings.node_id.lower()) else None

    def check_gate(self, node: str) -> None:
        raise AxiOwlError("remote_disabled", f"Mail for node {node} is refused: remote delivery is off.", "")

    def waits_for(self, node: str) -> str:
        """What mail for this node that has not crossed yet is waiting for."""
        return f"the link to node {node}"

    async def discover(self, node: str) -> Json:
        """Enroll that node's agents here. Returns a report as `Discovery.scan` does, and never raises."""
        return {"providers": [f"@{node}"], "sessions": 0, "open": 0, "error": "remote delivery is off"}

    async def call(self, node: str, op: str, arguments: Json) -> Any:
        """Run `create` or `rename` on another node."""
        self.check_gate(node)
