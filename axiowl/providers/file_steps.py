"""The setup steps that edges share: a file of our own, one key in a JSON file, and one element of a list in one.

Undoing a step takes out what it put in and brings back what it replaced, in whatever order steps are undone. A value
that was there already stays, unless it names this state root: only `setup` writes that, so its ledger was lost.
"""

import base64
import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from axiowl.errors import AxiOwlError
from axiowl.host.jsonc import Document, JsonError, Node
from axiowl.providers import ledger
from axiowl.providers.ledger import Notes


@dataclass(frozen=True)
class OwnFile:
    """A whole file, such as a plugin."""

    path: Path
    content: str | bytes
    summary: str

    async def is_done(self) -> bool:
        return ledger.read(self.path) == self._data

    async def is_present(self) -> bool:
        return bool(ledger.notes_on(self.path)) or await self.is_done()

    async def apply(self) -> None:
        ledger.apply(self.path, self._apply)

    async def undo(self) -> None:
        ledger.undo(self.path, self._undo)

    @property
    def _data(self) -> bytes:
        return self.content.encode() if isinstance(self.content, str) else self.content

    def _apply(self, data: bytes | None, notes: Notes) -> bytes:
        notes.setdefault("replaced", None if data is None else base64.b64encode(data).decode())
        return self._data

    def _undo(self, data: bytes | None, notes: Notes) -> bytes | None:
        if "replaced" not in notes:
            return None if data == self._data else data
        replaced = notes.pop("replaced")
        return None if replaced is None else base64.b64decode(replaced)


class _JsonStep:
    """One member of one container in a JSON file.

    The notes on a file are `changes` (for each step: its keys, what it `wrote`, and the source that it `replaced`),
    `containers` (those that were missing or empty, with their source) and `began` (the text, if it held no value).
    """

    path: Path
    keys: tuple[str, ...]
    _opener: str

    @property
    def _wanted(self) -> Any:
        raise NotImplementedError

    @property
    def _container_keys(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _members(self, document: Document) -> list[Node]:
        """Those that stand where ours does, whatever they hold now."""
        raise NotImplementedError

    def _wrote(self, value: Any) -> bool:
        """Whether a change noted under our keys, which wrote this, was this step's."""
        raise NotImplementedError

    def _is_still_ours(self, value: Any, change: Notes) -> bool:
        raise NotImplementedError

    def _is_wanted(self, value: Any) -> bool:
        return _same(value, self._wanted)

    async def is_done(self) -> bool:
        with self._parsed(ledger.read(self.path)) as document:
            return self._exact(document) is not None

    async def is_present(self) -> bool:
        if self._change(ledger.notes_on(self.path)):
            return True
        return self._names_state_root() and await self.is_done()

    async def apply(self) -> None:
        ledger.apply(self.path, self._apply)

    async def undo(self) -> None:
        ledger.undo(self.path, self._undo)

    def leave_in_place(self) -> None:
        """Write it with no note, so that it counts as its user's own from now on."""
        ledger.undo(self.path, lambda data, _: self._apply(data, {}))

    def _apply(self, data: bytes | None, notes: Notes) -> bytes | None:
        with self._parsed(data) as document:
            if self._exact(document):
                return data
            if not (change := self._change(notes)):
                change = {"keys": list(self.keys)}
                notes.setdefault("changes", []).append(change)
            if members := self._members(document):
                if "wrote" not in change or not self._is_still_ours(document.value(members[0]), change):
                    change["replaced"] = document.source(members[0])
                document = document.replace(members[0], self._wanted)
            else:
                if not document.root:
                    notes["began"] = None if data is None else document.text
                    document = document.with_root()
                change["replaced"] = None
                document = self._add(document, notes.setdefault("containers", {}))
            change["wrote"] = self._wanted
            return document.text.encode()

    def _add(self, document: Document, containers: Notes) -> Document:
        keys, value = self.keys, self._wanted if self._opener == "{" else [self._wanted]
        if container := self._opener == "[" and document.find(keys):
            depth, key, value = len(keys), None, self._wanted
        else:
            depth = len(keys) - 1
            while not (container := document.find(keys[:depth])):
                value, depth = {keys[depth]: value}, depth - 1
            key = keys[depth]
        if not container.children:
            containers.setdefault(json.dumps(keys[:depth]), document.source(container))
        for made in range(depth, len(self._container_keys)):
            containers[json.dumps(keys[: made + 1])] = None
        return document.append(container, value, key)

    def _undo(self, data: bytes | None, notes: Notes) -> bytes | None:
        with self._parsed(data) as document:
            container, member = document.find(self._container_keys), self._exact(document)
            if change := self._change(notes):
                notes["changes"].remove(change)
                ours = [node for node in self._members(document) if self._is_still_ours(document.value(node), change)]
                member = member or next(iter(ours), None)
            elif not self._names_state_root():
                return data
            if container and member:
                replaced = change and change["replaced"]
                document = document.splice(member, replaced) if replaced else document.remove(container, member)
            document = self._prune(document, notes.get("containers", {}))
            text = None if data is None else document.text
            if not notes.get("changes"):
                if "began" in notes and _bare(document.text) == _bare(notes["began"] or "") + "{}":
                    text = text and notes["began"]
                notes.clear()
            return None if text is None else text.encode()

    def _prune(self, document: Document, containers: Notes) -> Document:
        """Put back each container on our path that now holds nothing, not even a new comment."""
        for depth in range(len(self._container_keys), -1, -1):
            keys = self.keys[:depth]
            if (name := json.dumps(keys)) not in containers or not (node := document.find(keys)):
                continue
            source, now = containers[name], _bare(document.source(node))
            if source is None and now in ("{}", "[]") and (parent := document.find(keys[:-1])):
                document = document.remove(parent, node)
            elif source is not None and now == _bare(source):
                document = document.splice(node, source)
            else:
                break
            del containers[name]
        return document

    def _change(self, notes: Notes) -> Notes | None:
        changes: list[Notes] = notes.get("changes", [])
        return next((c for c in changes if c["keys"] == list(self.keys) and self._wrote(c["wrote"])), None)

    def _exact(self, document: Document) -> Node | None:
        return next((node for node in self._members(document) if self._is_wanted(document.value(node))), None)

    def _names_state_root(self) -> bool:
        return json.dumps(ledger.state_root().path)[1:-1] in json.dumps(self._wanted)

    @contextlib.contextmanager
    def _parsed(self, data: bytes | None) -> Iterator[Document]:
        with _document(self.path, data) as document:
            keys = self._container_keys
            for depth in range(len(keys) + 1):
                opener = self._opener if depth == len(keys) else "{"
                if (node := document.find(keys[:depth])) and node.opener != opener:
                    place = ".".join(keys[:depth]) or "the top level"
                    raise JsonError(f"{place} is not {'an object' if opener == '{' else 'a list'}")
            yield document


@dataclass(frozen=True)
class JsonEntry(_JsonStep):
    """One key, with any objects above it that are missing. `will_do` knows other values that count as in place."""

    path: Path
    keys: tuple[str, ...]
    value: Any
    summary: str
    will_do: Callable[[Any], bool] | None = None
    _opener = "{"

    @property
    def _wanted(self) -> Any:
        return self.value

    @property
    def _container_keys(self) -> tuple[str, ...]:
        return self.keys[:-1]

    def _members(self, document: Document) -> list[Node]:
        return [node] if (node := document.find(self.keys)) else []

    def _is_wanted(self, value: Any) -> bool:
        return super()._is_wanted(value) or bool(self.will_do and self.will_do(value))

    def _wrote(self, value: Any) -> bool:
        return True

    def _is_still_ours(self, value: Any, change: Notes) -> bool:
        """A vendor may fill in defaults under a key that bears our name. Any other setting, once changed, is theirs."""
        return _same(value, change["wrote"]) or (isinstance(value, dict) and "axiowl" in self.keys[-1].lower())


@dataclass(frozen=True)
class JsonItem(_JsonStep):
    """One element of the list at `keys`. `is_ours` knows the forms that other versions wrote, which it replaces."""

    path: Path
    keys: tuple[str, ...]
    item: Any
    summary: str
    is_ours: Callable[[Any], bool] | None = None
    _opener = "["

    @property
    def _wanted(self) -> Any:
        return self.item

    @property
    def _container_keys(self) -> tuple[str, ...]:
        return self.keys

    def _members(self, document: Document) -> list[Node]:
        items = document.find(self.keys)
        return [node for node in items.children if self._wrote(document.value(node))] if items else []

    def _wrote(self, value: Any) -> bool:
        return _same(value, self.item) or bool(self.is_ours and self.is_ours(value))

    def _is_still_ours(self, value: Any, change: Notes) -> bool:
        return True


def value_in(path: Path, keys: tuple[str, ...]) -> Any:
    """What a JSON file, comments allowed, holds at these keys; else None. Raises `bad_file`."""
    with _document(path, ledger.read(path)) as document:
        return document.value(node) if (node := document.find(keys)) else None


@contextlib.contextmanager
def _document(path: Path, data: bytes | None) -> Iterator[Document]:
    try:
        yield Document((data or b"").decode())
    except UnicodeDecodeError:
        raise AxiOwlError("bad_file", f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except JsonError as error:
        raise AxiOwlError("bad_file", f"{path}, {error}.", "Correct that, then run this again.") from None


def _same(one: Any, other: Any) -> bool:
    """As JSON, where true is not 1."""
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def _bare(text: str) -> str:
    return "".join(text.split())
