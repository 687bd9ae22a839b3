"""What logs/broker.log says of a fault: where it happened, and only such words as cannot quote a body or a key."""

import logging
import traceback
from collections.abc import Iterator

from axiowl.errors import AxiOwlError

_NAME_ONLY_CODE = (AttributeError, ImportError, NameError, TypeError)
"""Python words these from names in the program, not from its data."""
_LONGEST_CHAIN = 8


class FaultFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Libraries log what they were given: the MCP SDK quotes a request that it cannot validate.
        ours = record.name.startswith("axiowl.")
        said = record.getMessage() if ours else f"{record.levelname.lower()} at {record.pathname}:{record.lineno}"
        lines = [f"{self.formatTime(record)} {record.name} {said}\n"]
        if record.exc_info and record.exc_info[1]:
            lines += _trace(record.exc_info[1], _LONGEST_CHAIN)
        return "".join(lines).rstrip("\n")


def _trace(error: BaseException, room: int) -> Iterator[str]:
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    for inner in error.exceptions[:1] if isinstance(error, BaseExceptionGroup) else [cause]:
        if inner and room:
            yield from _trace(inner, room - 1)
    yield from traceback.format_tb(error.__traceback__)
    yield f"{type(error).__name__}{_words(error)}\n"


def _words(error: BaseException) -> str:
    if isinstance(error, AxiOwlError):
        return f": {error.code}: {error.message}"
    if isinstance(error, OSError) and error.strerror:
        return f": {error.strerror}"
    return f": {error}" if type(error) in _NAME_ONLY_CODE else ""
