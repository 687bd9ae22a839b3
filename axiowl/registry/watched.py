"""A TSV file that both people and the broker edit. The file is the truth; memory follows it and never leads it."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import anyio

from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.registry import cells, tsv

Row = TypeVar("Row", bound=tuple[Any, ...])
T = TypeVar("T")

_PROBLEMS_KEPT = 20
_APPLIED_AT_ONCE = 500
_QUIET_SECONDS = 0.2
"""How long a person's save must be over before we replace the file: the rest of it would go to the old one."""
_LONGEST_WAIT_SECONDS = 3.0


class Patch(Generic[Row]):
    """The rows as they will be, once the changes made so far are written."""

    def __init__(self, rows: Mapping[str, Row], key: Callable[[Row], str]) -> None:
        self._rows, self._key = rows, key
        self.changes: dict[str, Row | None] = {}

    def get(self, key: str) -> Row | None:
        return self.changes[key] if key in self.changes else self._rows.get(key)

    def put(self, row: Row) -> Row:
        if self.get(key := self._key(row)) != row:
            self.changes[key] = row
        return row

    def remove(self, key: str) -> None:
        self.changes[key] = None


class WatchedFile(Generic[Row]):
    row_type: ClassVar[Any]
    """A NamedTuple whose fields are the columns."""
    required: ClassVar[tuple[str, ...]]

    def __init__(self, path: str) -> None:
        self.path = path
        self.rows: dict[str, Row] = {}
        self.problems: list[str] = []
        """What is wrong with single lines. They are kept in the file."""
        self.has_unusable_lines = False
        self.unreadable: AxiOwlError | None = None
        """Set while the whole file cannot be read, and `rows` is the last good view."""
        self.version = 0
        self._sheet: tsv.Sheet | None = None
        self._stamp: files.Stamp | bool = False
        self._readers = cells.readers(self.row_type)
        self._lock = asyncio.Lock()
        self._thread = anyio.CapacityLimiter(1)  # hung providers may have taken all of the shared ones
        self._own_stamp: files.Stamp = None
        self._writing = False
        self._edits: list[tuple[Callable[[Patch[Row]], Any], asyncio.Future[Any]]] = []

    def key(self, row: Row) -> str:
        raise NotImplementedError

    def tidy(self, row: Row) -> Row:
        """Give a row that a person typed its clean spelling, or raise BadCell."""
        return row

    def indexed(self, rows: dict[str, Row]) -> Callable[[], None]:
        """In a thread: index these rows, and return what puts that index in place."""
        return lambda: None

    def reindex(self, old: Row | None, new: Row | None) -> None:
        """One row has changed."""

    @property
    def is_stale(self) -> bool:
        if self._writing:
            return False
        was_denied = self.unreadable and isinstance(self.unreadable.__cause__, OSError)
        return files.stamp(self.path) != self._stamp or bool(was_denied and files.can_read(self.path))

    @property
    def is_missing(self) -> bool:
        return self._sheet is None and not self.unreadable

    async def refresh(self) -> None:
        if self.is_stale:
            async with self._lock:
                await self._reload()

    def fall_back_to(self, rows: Iterable[Row]) -> None:
        """Give a last good view to a broker that started with no readable file."""
        self.rows = {self.key(row): row for row in rows}
        self.indexed(self.rows)()

    async def edit(self, change: Callable[[Patch[Row]], T]) -> T:
        """Re-read, patch, sync and replace. Edits that wait share one write.

        `change` runs in a thread, and again if a person saved meanwhile. If it raises, it does so before it puts.
        """
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._edits.append((change, result))
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if edits := self._edits:
                    self._edits = []
                    try:
                        outcomes = await self._write([each for each, _ in edits])
                    except Exception as error:
                        outcomes = [error] * len(edits)
                    for (_, future), outcome in zip(edits, outcomes, strict=True):
                        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
        return result.result()

    async def _reload(self) -> None:
        if not self.is_stale:
            return
        stamp = files.stamp(self.path)
        try:
            install = await anyio.to_thread.run_sync(self._read, limiter=self._thread)
        except AxiOwlError as error:
            self.unreadable = error
        else:
            self.unreadable = None
            install()
        self._stamp = stamp
        self.version += 1

    def _read(self) -> Callable[[], None]:
        try:
            data = Path(self.path).read_bytes()
        except FileNotFoundError:
            data = b""
        except OSError as error:
            raise AxiOwlError("bad_file", f"{self.path}: {error.strerror}.", "Make it readable.") from error
        if not data.strip():  # gone, or caught between an editor's truncate and its write
            return lambda: setattr(self, "_sheet", None)
        sheet = tsv.parse(data, self.path, self.required)
        rows: dict[str, Row] = {}
        lines: dict[Hashable, str] = {}
        problems: list[str] = []
        unusable = False
        for number, line in sheet.lines.items():
            key: Hashable = number
            if any((values := sheet.cells(line)).values()) and not line.startswith("# "):
                notes: list[str] = []
                try:
                    row = self._row(values, notes)
                    if (own_key := self.key(row)) in rows:
                        raise cells.BadCell("it repeats an earlier row")
                    key, rows[own_key] = own_key, row
                except cells.BadCell as error:
                    unusable, notes = True, [f"{error}, so the row is not used"]
                problems += (f"{self.path}, line {number}: {note}." for note in notes)
            lines[key] = line
        sheet.lines = lines
        use_index = self.indexed(rows)

        def install() -> None:
            self._sheet, self.rows = sheet, rows
            self.problems, self.has_unusable_lines = problems[:_PROBLEMS_KEPT], unusable
            use_index()

        return install

    def _row(self, values: dict[str, str], notes: list[str]) -> Row:
        fields = []
        for name, read in self._readers:
            cell = values.get(name, "")
            if not cell and name in self.required:
                raise cells.BadCell(f"{name} is empty")
            if cell and name.endswith("_at"):
                if (moment := cells.clean_time(cell)) is None:
                    notes.append(f"{name} is {cell[:40]!r}, which is ignored; write times as 2027-01-31T09:30:00Z")
                cell = moment or ""
            try:
                fields.append(read(cell))
            except cells.BadCell as error:
                raise cells.BadCell(f"{name} {error}") from None
        return self.tidy(self.row_type(*fields))

    async def _write(self, changes: list[Callable[[Patch[Row]], Any]]) -> list[Any]:
        written = None
        while not written:
            await self._let_a_save_end()
            await self._reload()
            self._writing = True
            try:
                written = await anyio.to_thread.run_sync(self._try_write, changes, limiter=self._thread)
                if written and written[2]:
                    self._sheet, self._own_stamp = written[2:]
                    self._stamp = self._own_stamp
                    await self._apply(written[1])
            finally:
                self._writing = False
        return written[0]

    async def _let_a_save_end(self) -> None:
        with anyio.move_on_after(_LONGEST_WAIT_SECONDS):
            while (stamp := files.stamp(self.path)) != self._own_stamp:
                if files.age(stamp) > _QUIET_SECONDS and not files.is_half_saved(stamp):
                    return
                await anyio.sleep(_QUIET_SECONDS / 4)

    def _try_write(
        self, changes: list[Callable[[Patch[Row]], Any]]
    ) -> tuple[list[Any], Patch[Row], tsv.Sheet | None, files.Stamp] | None:
        patch, outcomes = Patch(self.rows, self.key), []
        for change in changes:
            try:
                outcomes.append(change(patch))
            except AxiOwlError as error:
                outcomes.append(error)
        if not patch.changes and not self.is_missing:
            return outcomes, patch, None, None
        if self.unreadable:
            raise self.unreadable
        # A built-in row may have no line yet, and then needs all of its cells.
        known = {key: self.rows.get(key) for key in patch.changes if self._sheet and key in self._sheet.lines}
        wanted = patch.changes if self._sheet else self.rows | patch.changes
        values: dict[Hashable, Mapping[str, str] | None]
        values = {key: cells.write(row, known.get(key)) if row else None for key, row in wanted.items()}
        sheet = (self._sheet or tsv.Sheet([])).patched(values, self.row_type._fields)
        try:
            stamp = files.replace(self.path, sheet.render(), unless_changed_from=self._stamp or None)  # type: ignore[arg-type]
        except OSError as error:
            raise files.cannot_write(self.path, error) from None
        return stamp and (outcomes, patch, sheet, stamp)

    async def _apply(self, patch: Patch[Row]) -> None:
        for count, (key, row) in enumerate(patch.changes.items(), 1):
            self.reindex(self.rows.get(key), row)
            if row:
                self.rows[key] = row
            else:
                with contextlib.suppress(KeyError):
                    del self.rows[key]
            self.version += 1
            if not count % _APPLIED_AT_ONCE:
                await asyncio.sleep(0)
