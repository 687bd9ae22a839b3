"""Reading one log back while it is written and rotated. All of it blocks: call it from a thread or a command.

Lines rise by seq, so any one is found by bisection. What is not a whole line of evidence is passed over.
"""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import BinaryIO

import orjson

from axiowl.errors import AxiOwlError
from axiowl.evidence.logfile import LogFile, seq_of
from axiowl.model import Json

_BLOCK_BYTES = 2**18
_NEAR_LINES = 64
"""Reading on past this many lines costs about as much as one bisection."""


def parse(line: bytes) -> Json | None:
    try:
        fields: Json = orjson.loads(line)
    except orjson.JSONDecodeError:
        return None
    return fields if "at" in fields and "event" in fields else None


def time_of(line: bytes) -> bytes:
    """Its `at`, which follows its `seq`. Such times sort as text."""
    start = line.find(b'"at":"') + 6
    return line[start : start + 24]


def lines_after(log: LogFile, seq: int) -> Generator[bytes, None, None]:
    """Each line past this seq, once, oldest first."""
    for file in _files(log, seq):
        _bisect(file, lambda line: seq_of(line) > seq)  # noqa: B023
        for line in file:
            if not line.endswith(b"\n"):
                break  # still being written: reading on would give its other half as a line
            if (number := seq_of(line)) > seq:
                seq = number
                yield line


def lines_back(
    log: LogFile, sieve: Callable[[bytes], bool] = bool, *, last: float = math.inf, budget: float = math.inf
) -> Iterator[bytes]:
    """From seq `last` back, for `budget` bytes. `sieve` is asked of a run of lines, and if it passes, of each."""
    before = last + 1
    for file in _files(log, newest_first=True):
        _bisect(file, lambda line: seq_of(line) > last)
        for block in _blocks_back(file):
            if sieve(block):
                for line in reversed(block.split(b"\n")):
                    if sieve(line) and 0 < (number := seq_of(line)) < before:
                        before = number
                        yield line
            if (budget := budget - len(block)) <= 0:
                return


def find(log: LogFile, seqs: Iterable[int]) -> dict[int, Json]:
    """Those of these lines that the log still has."""
    found: dict[int, Json] = {}
    runs: list[list[int]] = []
    for seq in sorted(seqs):
        if runs and seq - runs[-1][-1] <= _NEAR_LINES:
            runs[-1].append(seq)
        else:
            runs.append([seq])
    for run in runs:
        wanted = set(run)
        with contextlib.closing(lines_after(log, run[0] - 1)) as lines:
            for line in lines:
                if (seq := seq_of(line)) in wanted and (fields := parse(line)):
                    found[seq] = fields
                if seq >= run[-1]:
                    break
    return found


def seq_before(log: LogFile, moment: bytes) -> int | None:
    """Where the lines from this time on begin, as a seq to read after. None if there are none."""
    for file in _files(log):
        _bisect(file, lambda line: time_of(line) >= moment)
        if seq := seq_of(_next_line(file)):
            return seq - 1
    return None


def _files(log: LogFile, after: int = 0, *, newest_first: bool = False) -> Iterator[BinaryIO]:
    """The current file is opened before the others are listed. So a rotation can show a file twice, but hides none."""
    try:
        with contextlib.ExitStack() as stack:
            current = []
            with contextlib.suppress(FileNotFoundError):
                current.append(stack.enter_context(open(log.path, "rb")))
            older = [path for last, path in log.rotated() if last > after]
            if newest_first:
                yield from itertools.chain(current, _opened(reversed(older)))
            else:
                yield from itertools.chain(_opened(older), current)
    except OSError as error:
        raise AxiOwlError("bad_file", f"{error.filename}: {error.strerror}.", "Make it readable.") from None


def _opened(paths: Iterable[os.PathLike[str]]) -> Iterator[BinaryIO]:
    for path in paths:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            yield file


def _bisect(file: BinaryIO, reached: Callable[[bytes], bool]) -> None:
    """Move to the first line for which `reached` holds, as it must for all that follow."""
    low, high = 0, file.seek(0, os.SEEK_END)
    while low < high:
        middle = (low + high) // 2
        _to_line_start(file, middle)
        if not (line := _next_line(file)) or reached(line):
            high = middle
        else:
            low = file.tell()
    file.seek(low)


def _to_line_start(file: BinaryIO, offset: int) -> None:
    file.seek(max(0, offset - 1))
    if offset:
        file.readline()


def _next_line(file: BinaryIO) -> bytes:
    return next((line for line in file if seq_of(line) and line.endswith(b"\n")), b"")


def _blocks_back(file: BinaryIO) -> Iterator[bytes]:
    """Runs of whole lines, from the file's position back."""
    end, carried = file.tell(), b""
    while end:
        start = file.seek(max(0, end - _BLOCK_BYTES))
        data = file.read(end - start) + carried
        first = data.find(b"\n") + 1 if start else 0
        yield data[first : data.rfind(b"\n") + 1]
        end, carried = start, data[:first]
