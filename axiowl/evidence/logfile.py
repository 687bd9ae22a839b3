"""One log on disk: `NAME.jsonl`, and before it the rotated `NAME.LASTSEQ.jsonl`. Lines rise by seq."""

import os
import re
from pathlib import Path

_SEQ = re.compile(rb'\{"seq":(\d+),')
_TAIL_BYTES = 2**20


def seq_of(line: bytes | bytearray) -> int:
    """0 for what is not a line of evidence."""
    return int(found[1]) if (found := _SEQ.match(line)) else 0


class LogFile:
    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def rotated(self) -> list[tuple[int, Path]]:
        """Each older file with its last seq, oldest first."""
        found = ((path.suffixes[0][1:], path) for path in self.path.parent.glob(f"{self.path.stem}.*.jsonl"))
        return sorted((int(digits), path) for digits, path in found if digits.isdecimal())

    def rotated_name(self, last_seq: int) -> Path:
        return self.path.with_suffix(f".{last_seq:012d}.jsonl")

    def mend(self) -> int:
        """Cut a torn last line, and return the last seq that was written."""
        with open(self.path, "a+b") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            tail = file.read()
            if (whole := tail.rfind(b"\n") + 1) < len(tail):
                file.truncate(start + whole)
        last = next(filter(None, map(seq_of, reversed(tail[:whole].split(b"\n")))), 0)
        return max([last, *(seq for seq, _ in self.rotated())])
