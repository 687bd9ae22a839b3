"""Choosing lines of a log by agent, run, state and time."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime

import orjson

from axiowl.errors import AxiOwlError
from axiowl.evidence import reader
from axiowl.evidence.logfile import LogFile, seq_of
from axiowl.model import Json, iso
from axiowl.settings import parse_duration
from axiowl.text import fold

_AGENT_FIELDS = ("to", "from", "display_name", "provider_session_id", "from_session_id")
_CLOCK_SLACK = 300
"""Times rise with seq unless the clock is set back. A search by time looks this many seconds further, in case."""
_LAST_YEAR = 253_000_000_000
"""Later times have five-digit years, which do not sort as text."""


def parse_moment(text: str) -> float:
    """A duration before now, or an ISO 8601 time. One with no zone is UTC, as the logs are."""
    try:
        moment = time.time() - parse_duration(text)
    except AxiOwlError:
        try:
            given = datetime.fromisoformat(text.strip().upper())
            moment = (given if given.tzinfo else datetime.fromisoformat(f"{given.isoformat()}Z")).timestamp()
        except ValueError:
            hint = "Write how long ago, as 10m or 2h, or a time, as 2027-01-31T09:30:00Z."
            raise AxiOwlError("bad_request", f"{text[:40]!r} is not a duration or a time.", hint) from None
    # Half a millisecond more, since `iso` rounds down and a float may lie just under the time that was typed.
    return min(max(0, moment), _LAST_YEAR) + 0.0005


@dataclass(frozen=True)
class Search:
    """What is empty or None matches every line."""

    agents: frozenset[str] = frozenset()
    """Folded names and session ids."""
    run_id: str | None = None
    states: frozenset[str] = frozenset()
    since: float | None = None
    until: float | None = None

    def start(self, log: LogFile, last: int) -> int:
        """The seq after which the first match can be. 0 if lines that are gone may have matched."""
        oldest = next(reader.lines_after(log, 0), b"")
        if self.since is None or reader.time_of(oldest) >= iso(self.since).encode():
            return 0
        seq = reader.seq_before(log, self._floor())
        return last if seq is None else min(seq, last)

    def end(self, log: LogFile, last: int) -> int:
        """The seq at which the last match can be."""
        if self.until is None:
            return last
        seq = reader.seq_before(log, iso(self.until + _CLOCK_SLACK).encode())
        return last if seq is None else min(seq, last)

    def tail(self, log: LogFile, last: int, count: int) -> list[Json]:
        """The last `count` matches up to seq `last`, oldest first."""
        lines, floor = reader.lines_back(log, self._sieve(), last=last), self._floor()
        lines = itertools.takewhile(lambda line: reader.time_of(line) >= floor, lines)
        matches = filter(None, map(self._matcher(), lines))
        return list(itertools.islice(matches, count))[::-1]

    def between(self, log: LogFile, after: int, last: int, on_gap: Callable[[int, int], None]) -> Iterator[Json]:
        """The matches past seq `after`, up to `last`. `on_gap` gets the first and last of any lines that are gone."""
        match, sieve = self._matcher(), self._sieve()
        for line in reader.lines_after(log, after):
            if (seq := seq_of(line)) > last:
                break
            if seq > after + 1:
                on_gap(after + 1, seq - 1)
            after = seq
            if sieve(line) and (fields := match(line)):
                yield fields
        if after < last:
            on_gap(after + 1, last)

    def _floor(self) -> bytes:
        return b"" if self.since is None else iso(max(0, self.since - _CLOCK_SLACK)).encode()

    def _sieve(self) -> Callable[[bytes], bool]:
        """Whether these lines may hold a match. Looking for bytes is much quicker than parsing."""
        exact = [orjson.dumps(value) for value in (self.states if self.run_id is None else [self.run_id])]
        words = [orjson.dumps(max(name.split(" "), key=len))[1:-1] for name in self.agents]

        def sieve(data: bytes) -> bool:
            if exact and not any(map(data.__contains__, exact)):
                return False
            # Folding an ASCII name changes only its case and spacing.
            return not words or not data.isascii() or any(map(data.lower().__contains__, words))

        return sieve

    def _matcher(self) -> Callable[[bytes], Json | None]:
        since = b"" if self.since is None else iso(self.since).encode()
        until = b"~" if self.until is None else iso(self.until).encode()

        def match(line: bytes) -> Json | None:
            fields = reader.parse(line) if since <= reader.time_of(line) <= until else None
            return fields if fields and self._matches(fields) else None

        return match

    def _matches(self, fields: Json) -> bool:
        return (
            self.run_id in (None, fields.get("run_id"))
            and (not self.states or fields.get("state", fields["event"]) in self.states)
            and (not self.agents or any(fold(fields.get(name) or "") in self.agents for name in _AGENT_FIELDS))
        )
