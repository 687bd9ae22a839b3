"""A row's cells as typed values, and back. A value's kind comes from the field of the row's NamedTuple."""

import contextlib
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from axiowl.settings import parse_truth
from axiowl.text import one_line

_CELL_CHARACTERS = 4096
_CLEAN_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z")
_TIME = re.compile(
    r"(\w{1,4})[-/. ](\w{1,3})(?:[-/. ]|, )(\d{1,4})(?:(?:T|,? )(\d\d?)(:[\d:.Z+-]{2,30})(?: ([AP])M)?)?"
)
_MONTHS = {name: n for n, name in enumerate(re.findall("...", "JANFEBMARAPRMAYJUNJULAUGSEPOCTNOVDEC"), 1)}


class BadCell(ValueError):
    """The row cannot be used. The text says why."""


def readers(row_type: Any) -> list[tuple[str, Callable[[str], Any]]]:
    kinds: dict[Any, Callable[[str], Any]] = {bool: _truth, int: _number, tuple[str, ...]: _words, str: _text}
    return [(name, kinds[kind]) for name, kind in row_type.__annotations__.items()]


def clean_time(cell: str) -> str | None:
    """UTC ISO 8601. None for what is no time, or could be either of two days, as 01/02/2027 could."""
    if not cell or _CLEAN_TIME.fullmatch(cell):
        return cell
    if not (found := _TIME.fullmatch(cell.upper().removesuffix(" UTC"))):
        return None
    first, second, third, hour, rest, half = found.groups()
    readings = {(first, second, third)} if len(first) == 4 else {(third, first, second), (third, second, first)}
    if half:
        hour = str(int(hour) % 12 + 12 * (half == "P"))
    times = set()
    for year, month, day in readings:
        with contextlib.suppress(ValueError, OverflowError):
            date = f"{year}-{_MONTHS.get(month, month):0>2}-{day:0>2}"
            moment = datetime.fromisoformat(f"{date}T{hour or 0:0>2}{rest or ''}")
            times.add(moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"))
    return times.pop() if len(times) == 1 else None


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
