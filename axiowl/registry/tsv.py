"""Tab-separated files as people and spreadsheets save them. Lines that we do not change are written back as read."""

import csv
import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from axiowl.errors import AxiOwlError
from axiowl.host import files

_TITLE_ROWS = 50
_NEEDS_QUOTES = re.compile('["\t\n]|^# ').search
# A spreadsheet runs a cell that starts so as a formula, unless an apostrophe comes first. We would take a title
# such as "# Plan" for a comment.
_FORMULA = re.compile(r"'*([=+\-@]|# )")
# A spreadsheet quotes a cell that holds a line break. One that also holds a tab is taken for a stray quote.
_CELL = r'(?:"(?:[^"\t]++|"")*+"(?![^\t\n])|[^\t\n]*+)'
_ROW = re.compile(rf"({_CELL}(?:\t{_CELL})*+)\n")


def split_cells(line: str) -> list[str]:
    """The csv module gets one row at a time, so that a stray quote cannot swallow the rows after it."""
    if '"' in line:
        try:
            return next(csv.reader([line], delimiter="\t", strict=True))
        except csv.Error:
            pass  # quotes that a person typed as text
    return line.split("\t")


def _read_cell(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def _guard(text: str) -> str:
    return "'" + text if _FORMULA.match(text) else text


def _join(cells: Sequence[str]) -> str:
    return "\t".join('"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES(cell) else cell for cell in cells)


def _column(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


@dataclass
class Sheet:
    headings: list[str]
    above: list[str] = field(default_factory=list)
    lines: dict[Hashable, str] = field(default_factory=dict)
    """The lines under the header: by line number as parsed, and by the row's own key once it is understood."""
    encoding: str = "utf-8"
    newline: str = "\n"

    def __post_init__(self) -> None:
        self.columns = list(map(_column, self.headings))

    def cells(self, line: str) -> dict[str, str]:
        cells = split_cells(line)
        return dict(zip(self.columns, map(_read_cell if "'" in line else str.strip, cells), strict=False))

    def patched(self, changes: Mapping[Hashable, Mapping[str, str] | None], columns: Sequence[str]) -> "Sheet":
        """A copy in which these rows have these cells, or are gone. Cells of other columns stay."""
        headings = list(self.headings)
        if missing := [column for column in columns if column not in self.columns]:
            widest = max((line.count("\t") + 1 for line in self.lines.values()), default=0)
            headings += [""] * (widest - len(headings)) + missing
        sheet = Sheet(headings, self.above, dict(self.lines), self.encoding, self.newline)
        place = {column: index for index, column in enumerate(sheet.columns)}
        for key, values in changes.items():
            if values is None:
                sheet.lines.pop(key, None)
                continue
            cells = split_cells(sheet.lines.get(key, ""))
            cells += [""] * (len(headings) - len(cells))
            for column, value in values.items():
                cells[place[column]] = _guard(value)
            sheet.lines[key] = _join(cells)
        return sheet

    def render(self) -> bytes:
        return self.newline.join([*self.above, _join(self.headings), *self.lines.values(), ""]).encode(self.encoding)


def parse(data: bytes, name: str, required: Sequence[str]) -> Sheet:
    text = files.decode(data, name)
    newline = "\r\n" if "\r\n" in text else "\n"
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
    lines = _ROW.findall(text + "\n") if '"' in text else text.split("\n")
    numbers = list(itertools.accumulate((line.count("\n") + 1 for line in lines), initial=1))
    encoding = files.encoding_of(data) if data[:1] in (b"\xef", b"\xfe", b"\xff") else "utf-8"
    for index, line in enumerate(lines[:_TITLE_ROWS]):
        sheet = Sheet(split_cells(line), lines[:index], encoding=encoding, newline=newline)
        if set(required) <= set(sheet.columns):
            if twice := [column for column in sheet.columns if column and sheet.columns.count(column) > 1]:
                problem = f"{name}, line {numbers[index]}: two columns are named {twice[0]}."
                raise AxiOwlError("bad_file", problem, "Rename or delete one.")
            sheet.lines = dict(zip(numbers[index + 1 :], lines[index + 1 :], strict=False))
            return sheet
    raise _no_header(lines[:_TITLE_ROWS], name, required)


def _no_header(lines: list[str], name: str, required: Sequence[str]) -> AxiOwlError:
    found = [[column for column in required if column in _column(line)] for line in lines]
    index = max(range(len(lines)), key=lambda each: len(found[each]))
    where = f"{name}, line {index + 1}"
    if len(found[index]) == len(required) and "\t" not in lines[index]:
        return AxiOwlError("bad_file", f"{where}: the columns are not separated by tabs.", "Save it as tab-separated.")
    missing = [column for column in required if column not in map(_column, split_cells(lines[index]))]
    hint = f"The header row needs {', '.join(required)}."
    return AxiOwlError("bad_file", f"{where}: the header has no column {', '.join(missing)}.", hint)
