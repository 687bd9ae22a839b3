"""Frames are JSON objects, one to a line, of bounded length."""

import re

import orjson

from axiowl.errors import AxiOwlError
from axiowl.model import Json
from axiowl.wire import MAX_FRAME_BYTES, MAX_FRAME_VALUES

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class LineSplitter:
    """Cuts a byte stream into lines, holding at most one line of `limit` bytes."""

    def __init__(self, limit: int = MAX_FRAME_BYTES) -> None:
        self.limit = limit
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that this data completes, without their newlines. Raises `frame_too_large`."""
        lines = data.split(b"\n")
        rest = lines.pop()
        if self._partial and lines:
            lines[0] = bytes(self._partial + lines[0])
            self._partial.clear()
        self._partial += rest
        if len(self._partial) > self.limit or (lines and max(map(len, lines)) > self.limit):
            raise too_large(self.limit)
        return lines

    @property
    def held(self) -> int:
        return len(self._partial)


def too_large(limit: int = MAX_FRAME_BYTES) -> AxiOwlError:
    return AxiOwlError("frame_too_large", f"A frame is longer than {limit:,} bytes.", "Send less at once.")


def encode(frame: object) -> bytes:
    try:
        return orjson.dumps(frame, option=orjson.OPT_APPEND_NEWLINE)
    except TypeError as error:
        if "surrogate" not in str(error):
            raise AxiOwlError("bad_request", f"{error}.", "Pass plain strings and numbers.") from None
        raise not_unicode() from None


def not_unicode() -> AxiOwlError:
    return AxiOwlError("bad_encoding", "The text holds bytes that are not UTF-8.", "Convert it to UTF-8.")


def decode(line: bytes) -> Json:
    if len(line) > MAX_FRAME_VALUES and _has_too_many_values(line):
        raise AxiOwlError("frame_too_large", f"A frame holds over {MAX_FRAME_VALUES:,} values.", "Send less at once.")
    try:
        frame = orjson.loads(line)
    except orjson.JSONDecodeError as error:
        raise AxiOwlError("bad_request", f"Not JSON: {error.msg}.", "Write one JSON object on each line.") from None
    if not isinstance(frame, dict):
        raise AxiOwlError("bad_request", "Not a JSON object.", "Write one JSON object on each line.")
    return frame


def _has_too_many_values(line: bytes) -> bool:
    """Told without parsing: `{},` takes three bytes on the wire and seventy in memory."""

    def too_many(text: bytes) -> bool:
        return sum(map(text.count, b",[{")) > MAX_FRAME_VALUES

    return too_many(line) and too_many(_STRING.sub(b"", line, count=MAX_FRAME_VALUES // 4))


def error_from(fields: Json) -> AxiOwlError:
    """The inverse of `AxiOwlError.as_json`."""
    details = {name: value for name, value in fields.items() if name not in ("code", "message", "hint", "self")}
    return AxiOwlError(str(fields.get("code")), str(fields.get("message")), str(fields.get("hint", "")), **details)
