"""A row's cells as typed values, and back. A value's kind comes from the field of the row's NamedTuple."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from axiowl.settings import parse_truth
from axiowl.text import one_line

_CELL_CHARACTERS = 4096
_CLEAN_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z")


class BadCell(ValueError):
    """The row cannot be used. The text says why."""


def readers(row_type: Any) -> list[tuple[str, Callable[[str], Any]]]:
    kinds: dict[Any, Callable[[str], Any]] = {bool: _truth, int: _number, tuple[str, ...]: _words, str: _text}
    return [(name, kinds[kind]) for name, kind in row_type.__annotations__.items()]


def clean_time(cell: str) -> str | None:
    """UTC ISO 8601 for a time whose year comes first. None for others: 01/02/2027 could be either of two days."""
    if not cell or _CLEAN_TIME.fullmatch(cell):
        return cell
    spelled = re.sub(r"^(\d{4})[/.](\d\d?)[/.](\d\d?)", r"\1-\2-\3", cell.upper().removesuffix(" UTC"))
    try:
        moment = datetime.fromisoformat(re.sub(r"(?<![\d.])(\d)(?![\d.])", r"0\1", spelled))
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    except (ValueError, OverflowError):
        return None


def write(row: Any, old: Any = None) -> Mapping[str, str]:
    """The cells that differ from `old`, so that a person's spelling of the others stays."""
    pairs = zip(row._fields, row, old or [None] * len(row), strict=True)
    return {name: _spell(value) for name, value, before in pairs if value != before}


def _spell(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return _text(",".join(value) if isinstance(value, tuple) else str(value or ""))


def _text(cell: str) -> str:
    return cell if cell.isprintable() else one_line(cell, _CELL_CHARACTERS)


def _truth(cell: str) -> bool:
    if (truth := parse_truth(cell or "true")) is None:
        raise BadCell(f"is {cell[:40]!r}, not true or false")
    return truth


def _number(cell: str) -> int:
    if not re.fullmatch(r"[0-9]{0,9}(\.0+)?", cell):
        raise BadCell(f"is {cell[:40]!r}, not a whole number")
    return int(float(cell or 0))


def _words(cell: str) -> tuple[str, ...]:
    return tuple(filter(None, map(one_line, cell.split(",")))) if cell else ()
