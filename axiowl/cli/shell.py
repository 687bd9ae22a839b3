"""What a command has to work with: the broker's calls, its input, and output that keeps other people's text inert."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import orjson

from axiowl.client import door
from axiowl.errors import AxiOwlError
from axiowl.host.paths import StateRoot
from axiowl.text import printable, printable_json

if TYPE_CHECKING:
    from axiowl.client.calls import Calls


class Shell:
    """A command in its own process."""

    owl: "Calls"

    def __init__(self, argv: Sequence[str]) -> None:
        self.json = "--json" in argv
        """A guess, for errors, until the arguments are parsed."""
        self.root = StateRoot()

    def stay_here(self) -> None:
        """Call this first if a quick command needs the terminal or streams its output."""

    def read(self, path: str, limit: int) -> bytes:
        """At most `limit` bytes of a file, or of standard input for `-`."""
        return door.read_input(path, limit)

    def write(self, text: str, *, error: bool = False) -> None:
        """As it is, in UTF-8 whatever the locale, and flushed."""
        door.write(2 if error else 1, text.encode(errors="backslashreplace"))

    def say(self, text: str) -> None:
        self.write(printable(text) + "\n")

    def warn(self, text: str) -> None:
        self.write(printable(text) + "\n", error=True)

    def report(self, objects: Iterable[Mapping[str, Any]], plain: Callable[[Any], str]) -> None:
        """Each object as a JSON line with `--json`, else as `plain` renders it."""
        lines = [_json(each) for each in objects] if self.json else [printable(plain(each)) for each in objects]
        if lines:
            self.write("\n".join(lines) + "\n")

    def table(self, objects: Sequence[Mapping[str, Any]], columns: Mapping[str, Callable[[Any], object]]) -> None:
        """As `report`, with aligned columns under these headings."""
        if self.json:
            self.report(objects, str)
            return
        rows = [list(columns), *([printable(str(cell(each))) for cell in columns.values()] for each in objects)]
        widths = [min(40, max(map(_width, column))) for column in zip(*rows, strict=True)]
        padded = (zip(row, widths, strict=True) for row in rows)
        self.write("".join("  ".join(c + " " * (w - _width(c)) for c, w in row).rstrip() + "\n" for row in padded))

    def fail(self, error: AxiOwlError) -> int:
        if self.json:
            self.report([{"error": error.as_json()}], str)
        else:
            self.warn(f"axiowl: {error.code}: {error.message}" + (f"\nhint: {error.hint}" if error.hint else ""))
        return error.exit_status


def _json(fields: Mapping[str, Any]) -> str:
    try:
        return printable_json(orjson.dumps(fields, default=dict).decode())
    except TypeError:  # an argument or a path that is not valid Unicode, quoted in an error
        import json

        return json.dumps(dict(fields))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
