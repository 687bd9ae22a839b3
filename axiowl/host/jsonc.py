"""Editing JSON, with comments and trailing commas, by splicing text: all that is not edited stays as it was.

Each edit returns a new Document, so it has been parsed again before anyone can write it out. `remove` is the exact
inverse of `append`, except that an empty container may keep the line break that its first member needed.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

MAX_DEPTH = 100

_GAP = re.compile(r"(?:[ \t\r\n]+|//[^\r\n]*|/\*.*?\*/)*+", re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\\x00-\x1f]+|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"')
_SCALAR = re.compile(_STRING.pattern + r"|true|false|null|-?(?:0|[1-9][0-9]{0,999})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_CLOSERS = {"{": "}", "[": "]"}


class JsonError(ValueError):
    """Says where and what, and never quotes the text: a settings file may hold keys."""


@dataclass(slots=True, eq=False)
class Node:
    """A value, and where it lies in the text."""

    start: int
    end: int
    opener: str = ""
    """`{`, `[`, or empty for a scalar."""
    children: list["Node"] = field(default_factory=list)
    key: str | None = None
    head: int = 0
    """Where its key starts; in a list, where it does."""
    comma: int | None = None
    """Where the comma after it is."""

    def member(self, key: str) -> "Node | None":
        """Of repeated keys the last counts, as in JavaScript."""
        return next((child for child in reversed(self.children) if child.key == key), None)


class Document:
    def __init__(self, text: str) -> None:
        self.text = text
        self.newline = "\r\n" if "\r\n" in text else "\n"
        self.root: Node | None = None
        """None in a text of only blanks and comments."""
        at = self._skip(int(text.startswith("\ufeff")))
        if at < len(text):
            self.root = self._parse(at, 1)
            if (at := self._skip(self.root.end)) < len(text):
                self._fail(at, "expected the end of the file")

    def find(self, keys: Sequence[str]) -> Node | None:
        node = self.root
        for key in keys:
            node = node and node.member(key)
        return node

    def source(self, node: Node) -> str:
        return self.text[node.start : node.end]

    def value(self, node: Node) -> Any:
        if node.opener == "{":
            return {child.key: self.value(child) for child in node.children}
        if node.opener == "[":
            return [self.value(child) for child in node.children]
        return json.loads(self.source(node))

    def with_root(self) -> "Document":
        """Add an empty object to a text that has no value yet."""
        gap = self.newline if self.text.lstrip("\ufeff") and not self.text.endswith("\n") else ""
        return Document(self.text + gap + "{}" + self.newline)

    def splice(self, node: Node, source: str) -> "Document":
        return Document(self.text[: node.start] + source + self.text[node.end :])

    def replace(self, node: Node, value: object) -> "Document":
        return self.splice(node, self._render(value, self._own_indent(node)))

    def append(self, parent: Node, value: object, key: str | None = None) -> "Document":
        """Add a last member, laid out like the one before it, after any comment that follows that one."""
        text, close = self.text, parent.end - 1
        last = parent.children[-1] if parent.children else None
        at, after_comment = self._blank_before(close, _after(last) if last else parent.start + 1)
        indent = self._own_indent(last) if last else None
        outer = self._line_indent(parent.start)
        if indent is None and (after_comment or not last):
            indent = outer + self._indent_unit()
        member = (" " if indent is None else self.newline + indent) + (
            ("" if key is None else self._render(key, None) + ": ") + self._render(value, indent)
        )
        if not last:
            tail = "" if re.search("[\r\n]", text[at:close]) else self.newline + outer
            return Document(text[:at] + member + tail + text[close if tail else at :])
        if last.comma is not None:
            return Document(text[:at] + member + "," + text[at:])
        return Document(text[: last.end] + "," + text[last.end : at] + member + text[at:])

    def remove(self, parent: Node, node: Node) -> "Document":
        """Take a member out with one comma. Comments around it stay."""
        text, index = self.text, parent.children.index(node)
        previous = parent.children[index - 1] if index else None
        at, after_comment = self._blank_before(node.head, _after(previous) if previous else parent.start + 1)
        before, after = text[:at], text[node.end :]
        if node.comma is not None:
            after = text[node.end : node.comma] + text[node.comma + 1 :]
        elif previous and previous.comma is not None:
            before = text[: previous.comma] + text[previous.comma + 1 : at]
        if after_comment and after[0] not in "\r\n":
            before += text[at : node.head]  # or the comment would swallow what follows
        return Document(before + after)

    def _blank_before(self, end: int, start: int) -> tuple[int, bool]:
        """In a gap between tokens: where its last blanks begin, and whether a line comment ends there."""
        comments = list(re.finditer(r"(?s)//[^\r\n]*|/\*.*?\*/", self.text[start:end]))
        return (start + comments[-1].end(), comments[-1][0].startswith("//")) if comments else (start, False)

    def _line_indent(self, at: int) -> str:
        line = self.text[self.text.rfind("\n", 0, at) + 1 : at]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def _own_indent(self, node: Node) -> str | None:
        """None unless the member starts its line."""
        indent = self._line_indent(node.head)
        return indent if self.text.endswith("\n" + indent, 0, node.head) else None

    def _indent_unit(self) -> str:
        first = self.root.children[0] if self.root and self.root.children else None
        return (first and self._own_indent(first)) or "  "

    def _render(self, value: object, indent: str | None) -> str:
        text = json.dumps(value, indent=None if indent is None else self._indent_unit(), allow_nan=False)
        return text.replace("\n", self.newline + (indent or ""))

    def _skip(self, at: int) -> int:
        gap = _GAP.match(self.text, at)
        return gap.end() if gap else at

    def _parse(self, at: int, depth: int) -> Node:
        text = self.text
        opener = text[at : at + 1]
        if opener not in _CLOSERS:
            scalar = _SCALAR.match(text, at) or self._fail(at, "expected a value")
            return Node(at, scalar.end())
        if depth > MAX_DEPTH:
            self._fail(at, f"nested more than {MAX_DEPTH} deep")
        node, closer = Node(at, at, opener), _CLOSERS[opener]
        at = self._skip(at + 1)
        while not text.startswith(closer, at):
            head, key = at, None
            if opener == "{":
                name = _STRING.match(text, at) or self._fail(at, "expected a key in double quotes")
                key, at = json.loads(name[0]), self._skip(name.end())
                if not text.startswith(":", at):
                    self._fail(at, "expected a colon")
                at = self._skip(at + 1)
            child = self._parse(at, depth + 1)
            child.head, child.key = head, key
            node.children.append(child)
            at = self._skip(child.end)
            if text.startswith(",", at):
                child.comma, at = at, self._skip(at + 1)
            elif not text.startswith(closer, at):
                self._fail(at, f"expected a comma or {closer}")
        node.end = at + 1
        return node

    def _fail(self, at: int, problem: str) -> NoReturn:
        line = self.text.count("\n", 0, at) + 1
        raise JsonError(f"line {line}: {problem}")


def _after(member: Node) -> int:
    return member.end if member.comma is None else member.comma + 1
