"""Drawing a snapshot to fit the terminal. Every cell is a `Text`, in which rich reads no markup."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from axiowl.cli.render import address, target
from axiowl.model import Json, Reach, State
from axiowl.text import one_line

_STYLES: dict[str, str] = {
    Reach.WAKES_NOW: "green",
    Reach.NEXT_TURN: "cyan",
    Reach.ON_RESUME: "blue",
    Reach.UNREACHABLE: "dim",
    State.AT_PROVIDER: "cyan",
    State.SEEN: "green",
    State.REPLIED: "bold green",
    State.HELD: "yellow",
    State.UNCERTAIN: "magenta",
    State.FAILED: "red",
    State.EXPIRED: "red",
    State.CANCELLED: "dim",
}
_GAP = 2
_NARROWEST = 8
_PROBLEMS_SHOWN = 2


class _Column(NamedTuple):
    heading: str
    cell: Callable[[Json], str]
    widest: int = 0
    """If set, it is cut to this, and further on a narrow screen."""
    needs: int = 0
    """It is left out of a screen with fewer columns."""
    is_number: bool = False
    is_coloured: bool = False


def _age(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, size = next((pair for pair in (("d", 86400), ("h", 3600), ("m", 60)) if seconds >= 2 * pair[1]), ("s", 1))
    return f"{int(seconds / size)}{unit}"


def _size(count: int) -> str:
    unit, size = next((pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= pair[1]), ("B", 1))
    return f"{count / size:.{int(size > 1 and count < 10 * size)}f} {unit}"


_FROM = _Column("FROM", lambda mail: address(mail["from"], mail["from_node"]), 32)
_TO = _Column("TO", target, 32)
_STATE = _Column("STATE", lambda mail: mail["state"], is_coloured=True)
_AGE = _Column("AGE", lambda mail: _age(mail["age_seconds"]), is_number=True)
_ID = _Column("ID", lambda mail: mail["message_id"])
_AGENTS = (
    _Column("AGENT", lambda row: address(row["display_name"], row["node_id"]), 40),
    _Column("PROVIDER", lambda row: row["provider"], 21),
    _Column("REACH", lambda row: row["reach"], is_coloured=True),
    _Column("WAITING", lambda row: f"{row['waiting']:,}" if row["waiting"] else "", is_number=True),
    _Column("SIZE", lambda row: _size(row["waiting_bytes"]) if row["waiting"] else "", needs=100, is_number=True),
    _Column("OLDEST", lambda row: _age(row["oldest_seconds"]), is_number=True),
    _Column("WHY IT WAITS", lambda row: row["reason"] or "", 120, needs=100),
)
_STUCK = (_ID, _STATE, _AGE, _FROM._replace(needs=140), _TO, _Column("REASON", lambda mail: mail["reason"], 160))
_RECENT = (
    _AGE,
    _FROM,
    _TO,
    _STATE,
    _Column("SIZE", lambda mail: _size(mail["body_bytes"]), is_number=True),
    _Column("RUN", lambda mail: mail["run_id"] or "", 24),
    _ID._replace(needs=140),
)


class Dashboard(NamedTuple):
    snapshot: Json
    is_live: bool = False
    """A live view is cut to the screen's height."""
    rate: float | None = None
    """Messages accepted each second, since the snapshot before."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        snapshot, counts, width = self.snapshot, self.snapshot["counts"], options.max_width
        sections = [
            ("Agents", _AGENTS, snapshot["agents"], sum(snapshot["reach"].values())),
            ("Held and uncertain", _STUCK, snapshot["stuck"], counts["held"] + counts["uncertain"]),
            ("Recent", _RECENT, snapshot["recent"], 0),
        ]
        lines = list(self._heading(width))
        wanted = [len(rows) for _, _, rows, _ in sections]
        if self.is_live:
            wanted = _share(wanted, console.height - len(lines) - sum(2 + bool(count) for count in wanted))
        for (title, columns, rows, total), count in zip(sections, wanted, strict=True):
            note = "  none" if not rows else f"  {count:,} of {total:,}" if count < total else ""
            lines += [Text(), Text.assemble((title, "bold"), (note, "dim"))]
            lines += _table(columns, rows[:count], width) if count else []
        for line in lines:
            line.truncate(width, overflow="ellipsis")
            yield line

    def _heading(self, width: int) -> Iterator[Text]:
        snapshot, counts = self.snapshot, self.snapshot["counts"]
        title = Text.assemble(("AxiOwl", "bold"), f" on {snapshot['node_id']}  ", (snapshot["at"][11:19] + "Z", "dim"))
        if snapshot["paused"]:
            title.append_text(Text.assemble("  ", (" PAUSED ", "bold black on yellow"), " axiowl resume ends it"))
        if self.is_live:
            title.append("q quits".rjust(max(9, width - title.cell_len)), "dim")
        yield title
        reach = [Text(f"{count:,} {kind}", _STYLES.get(kind, "")) for kind, count in snapshot["reach"].items() if count]
        yield Text.assemble(("Reach ", "bold"), Text(", ").join(reach))
        mail = [Text(f"{counts['waiting']:,} waiting ({_size(counts['waiting_bytes'])})")]
        for state in (State.HELD, State.UNCERTAIN):
            mail.append(Text(f"{counts[state]:,} {state}", _STYLES[state] if counts[state] else ""))
        if self.rate is not None:
            mail.append(Text(f"{self.rate:,.{int(self.rate < 10)}f} sent a second"))
        yield Text.assemble(("Mail  ", "bold"), Text(", ").join(mail))
        for problem in snapshot["problems"][:_PROBLEMS_SHOWN]:
            yield Text(f"Problem: {one_line(problem, 1000)}", "red")


def _share(wanted: list[int], room: int) -> list[int]:
    """Equal shares of the room. What one does not want goes to the others."""
    given = [0] * len(wanted)
    for place, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[index] = min(wanted[index], max(0, room - sum(given)) // (len(wanted) - place))
    return given


def _table(every_column: tuple[_Column, ...], rows: list[Json], width: int) -> Iterator[Text]:
    """Text columns give way, widest first. Ids, states and numbers stay whole."""
    columns = [column for column in every_column if column.needs <= width]
    cells = [[column.heading for column in columns], *([one_line(c.cell(row)) for c in columns] for row in rows)]
    widths = [min(c.widest or width, max(cell_len(row[i]) for row in cells)) for i, c in enumerate(columns)]
    soft = [index for index, column in enumerate(columns) if column.widest]
    while sum(widths) + _GAP * (len(widths) - 1) > width:
        if widths[widest := max(soft, key=widths.__getitem__)] <= _NARROWEST:
            break
        widths[widest] -= 1
    for row in cells:
        parts = []
        for column, value, size in zip(columns, row, widths, strict=True):
            part = Text(value, _STYLES.get(value, "") if column.is_coloured else "", overflow="ellipsis")
            part.align("right" if column.is_number else "left", size)
            parts.append(part)
        line = Text(" " * _GAP).join(parts)
        if row is cells[0]:
            line.align("left", width)
            line.stylize("reverse")
        yield line
