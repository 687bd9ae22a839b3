"""registry/agents.tsv, indexed: which rows an address means."""

import difflib
import itertools
from collections.abc import Callable

from axiowl.errors import AxiOwlError
from axiowl.model import LOCAL, MAILBOX, Agent
from axiowl.registry.directory import Directory
from axiowl.registry.watched import Patch, WatchedFile
from axiowl.text import NAME_CHARACTERS, fold, one_line

OPERATOR = Agent(MAILBOX, (), MAILBOX, MAILBOX, source="built_in")
_NEAR_CANDIDATES = 300

_Index = dict[str, tuple[Agent, ...]]


class Registry(WatchedFile[Agent]):
    """Rows are keyed by lane: one session is one row, whichever of its store's providers the row names."""

    row_type = Agent
    required = ("display_name", "provider", "provider_session_id")

    def __init__(self, path: str, store_of: Callable[[str], str]) -> None:
        super().__init__(path)
        self._store_of = store_of
        self._by_session: _Index = {}
        self._by_name: _Index = {}
        self.directory = Directory()
        self.local_version = 0
        """Rises when what other nodes may know of this node's agents may have changed."""
        self.nodes: set[str] = set()
        """The other nodes that rows name."""
        self.indexed(self.rows)()

    def lane(self, provider: str, session_id: str, node: str = LOCAL) -> str:
        return f"{node}/{self._store_of(provider)}/{session_id}"

    def key(self, row: Agent) -> str:
        return self.lane(row.provider, row.provider_session_id, row.node_id)

    def tidy(self, row: Agent) -> Agent:
        provider, node = row.provider.lower(), row.node_id.lower() or LOCAL
        if (provider, node) != (row.provider, row.node_id):
            row = row._replace(provider=provider, node_id=node)
        if row.provider_session_id == MAILBOX and self.key(row) == self.key(OPERATOR):
            row = row._replace(enabled=True, sendable=True)
        return row

    def indexed(self, rows: dict[str, Agent]) -> Callable[[], None]:
        rows.setdefault(self.key(OPERATOR), OPERATOR)
        by_session: _Index = {}
        by_name: _Index = {}
        directory = Directory()
        for lane, row in rows.items():
            _enter(row, by_session, by_name)
            directory.put(lane, row, is_mailbox(row))
        nodes = {row.node_id for row in rows.values()} - {LOCAL}

        def use() -> None:
            self._by_session, self._by_name, self.directory, self.nodes = by_session, by_name, directory, nodes
            self.local_version += 1

        return use

    def reindex(self, old: Agent | None, new: Agent | None) -> None:
        if _as_offered(old) != _as_offered(new):
            self.local_version += 1
        if old:
            for index, keys in ((self._by_session, [old.provider_session_id]), (self._by_name, _names(old))):
                for key in keys:
                    if rest := tuple(row for row in index.pop(key) if row is not old):
                        index[key] = rest
        if new:
            _enter(new, self._by_session, self._by_name)
            if new.node_id != LOCAL:
                self.nodes.add(new.node_id)
            self.directory.put(self.key(new), new, is_mailbox(new))
        elif old:
            self.directory.remove(self.key(old))

    def matches(self, address: str, node: str = LOCAL, *, disabled: bool = False) -> list[Agent]:
        """The first of these that has any rows: sendable by session id, by session id, sendable by name, by name."""
        for by_id in (True, False):
            found = self._by_session.get(address) if by_id else self._by_name.get(fold(address))
            if found and (rows := [row for row in found if row.node_id == node and row.enabled != disabled]):
                return rows if len(rows) == 1 else [row for row in rows if row.sendable] or rows
        return []

    def named(self, patch: Patch[Agent], name: str) -> list[Agent]:
        """The local rows that will answer to a name once the patch is written."""
        folded = fold(name)
        rows = [row for row in self.matches(name) if self.key(row) not in patch.changes]
        return rows + [row for row in patch.changes.values() if row and row.node_id == LOCAL and folded in _names(row)]

    def near(self, address: str) -> list[str]:
        """Addresses like this one. Only names that share an end with it are compared, which keeps this quick."""
        typed = fold(address)[:NAME_CHARACTERS]
        start, end = typed[:2], typed[-2:]
        names = self._by_name.keys()
        alike = names if len(names) <= _NEAR_CANDIDATES else (n for n in names if n[:2] == start or n[-2:] == end)
        candidates = [*itertools.islice(alike, _NEAR_CANDIDATES), *({typed} & names)]
        close = difflib.get_close_matches(typed, candidates, n=5) + [n for n in candidates if typed in n][:5]
        return list(dict.fromkeys(label(row) for name in close for row in self._by_name[name] if row.enabled))[:5]


def label(agent: Agent) -> str:
    """How a person would address it."""
    return agent.display_name if agent.node_id == LOCAL else f"{agent.display_name}@{agent.node_id}"


def is_mailbox(agent: Agent) -> bool:
    return agent.provider == MAILBOX and agent.node_id == LOCAL


def checked_name(name: str, *, alias: bool = False) -> str:
    """A name that a person gave, refused rather than altered if it could not be stored as given."""
    if not (name := name.strip()):
        raise AxiOwlError("empty_target", "The name is empty.", "Give a name.")
    if one_line(name) != " ".join(filter(None, name.split(" "))) or (alias and "," in name):
        rule = f"Use at most {NAME_CHARACTERS} characters on one line" + (", with no comma." if alias else ".")
        raise AxiOwlError("bad_request", f"{name[:40]!r} cannot be a name.", rule)
    return name


def _as_offered(row: Agent | None) -> object:
    return (*row[:7], row.exposed_to) if row and row.node_id == LOCAL else None


def _names(row: Agent) -> set[str]:
    return {fold(row.display_name), *map(fold, row.aliases)}


def _enter(row: Agent, by_session: _Index, by_name: _Index) -> None:
    by_session[row.provider_session_id] = (*by_session.get(row.provider_session_id, ()), row)
    for name in _names(row):
        by_name[name] = (*by_name.get(name, ()), row)
