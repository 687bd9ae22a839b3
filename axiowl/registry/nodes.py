"""registry/nodes.tsv: the other machines, and how each is reached."""

import re
from collections.abc import Callable
from typing import NamedTuple

from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL
from axiowl.registry.cells import BadCell
from axiowl.registry.watched import WatchedFile
from axiowl.text import fold

SSH, NATS = "ssh", "nats"
_IS_ID = re.compile(r"[\w.-]{1,63}").fullmatch


class Node(NamedTuple):
    """One row, with the fields named as its columns."""

    node_id: str
    display_name: str = ""
    aliases: tuple[str, ...] = ()
    host: str = ""
    """Empty for a node that is not dialled from here: it dials in, or is in the fleet."""
    ssh_user: str = ""
    key_path: str = ""
    enabled: bool = True
    first_seen_at: str = ""
    last_seen_at: str = ""
    last_verified_at: str = ""
    last_error: str = ""
    port: int = 0
    host_key: str = ""
    command: str = ""
    carrier: str = SSH
    own_name: str = ""
    """Its own `node.id`, which an address may use too if that names nothing else."""

    @property
    def is_dialled(self) -> bool:
        return self.carrier == SSH and bool(self.host)

    @property
    def route(self) -> tuple[object, ...]:
        """What a connection depends on."""
        return self.carrier, self.host, self.ssh_user, self.key_path, self.port, self.host_key, self.command


class Nodes(WatchedFile[Node]):
    row_type = Node
    required = ("node_id",)

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._names: dict[str, str | None] | None = None

    def key(self, row: Node) -> str:
        return row.node_id

    def tidy(self, row: Node) -> Node:
        row = row._replace(node_id=row.node_id.lower(), carrier=row.carrier.lower() or SSH)
        if not is_node_id(row.node_id):
            raise BadCell(f"node_id is {row.node_id[:40]!r}, not a one-word name other than `local`")
        if row.carrier not in (SSH, NATS):
            raise BadCell(f"carrier is {row.carrier[:40]!r}, not ssh or nats")
        if row.port > 65535:
            raise BadCell(f"port is {row.port}, above 65535")
        return row

    def indexed(self, rows: dict[str, Node]) -> Callable[[], None]:
        return lambda: self.reindex(None, None)

    def reindex(self, old: Node | None, new: Node | None) -> None:
        self._names = None

    def also_named(self, name: str) -> str | None:
        """The one node that has this as its display name, alias or own name."""
        if self._names is None:
            self._names = {}
            for row in self.rows.values():
                for other in {fold(each) for each in (row.display_name, *row.aliases, row.own_name) if each}:
                    self._names[other] = None if other in self._names else row.node_id
        return self._names.get(fold(name))


def is_node_id(name: str) -> bool:
    return bool(_IS_ID(name)) and name.lower() != LOCAL


def checked_node_id(name: str) -> str:
    if not is_node_id(name := name.strip().lower()):
        hint = "Use up to 63 letters, digits, dots, hyphens and underscores, and not `local`."
        raise AxiOwlError("bad_request", f"{name[:40]!r} cannot be a node's name.", hint)
    return name
