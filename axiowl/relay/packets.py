"""Frames as messages of a bounded size: many small frames share one, and a large frame is cut into several."""

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from axiowl.model import Json, new_id
from axiowl.relay import frames
from axiowl.wire import MAX_FRAME_BYTES
from axiowl.wire.frames import encode, too_large

T = TypeVar("T")

HEADER_BYTES = 256
_WHOLE = {"type": "packet", "protocol": frames.PROTOCOL}
_HEADER = frames.Shape(
    "the packet's header",
    type=frames.one_of(["packet"]),
    protocol=frames.whole,
    id=(frames.uuid, ""),
    part=(frames.whole, 0),
    parts=(frames.whole, 1),
)
_HELD_BYTES = 4 * MAX_FRAME_BYTES


def pack(batch: Sequence[Json], size: int) -> Iterator[bytes]:
    """Packets with at most `size` bytes after their header."""
    joined = bytearray()
    for line in map(encode, batch):
        if joined and len(joined) + len(line) > size:
            yield encode(_WHOLE) + joined
            joined.clear()
        if len(line) <= size:
            joined += line
            continue
        starts = range(0, len(line), size)
        header = _WHOLE | {"id": new_id(), "parts": len(starts)}
        for part, start in enumerate(starts):
            yield encode(header | {"part": part}) + line[start : start + size]
    if joined:
        yield encode(_WHOLE) + joined


class Assembler(Generic[T]):
    """Holds at most one unfinished frame for each node. One that loses a part is dropped, and so is sent again."""

    def __init__(self) -> None:
        self._unfinished: dict[str, tuple[str, dict[int, tuple[bytes, T]]]] = {}
        self._bytes: dict[str, int] = {}

    def add(self, node: str, packet: bytes, receipt: T) -> tuple[list[bytes], list[T]]:
        """The lines that this packet completes, and the receipts of the packets that are done with."""
        first, _, data = packet.partition(b"\n")
        frames.check_protocol(fields := frames.parse(first))
        header = _HEADER.read(fields)
        if header["parts"] == 1:
            return [line for line in data.split(b"\n") if line], [receipt]
        done = self._drop(node) if node in self._unfinished and self._unfinished[node][0] != header["id"] else []
        parts = self._unfinished.setdefault(node, (header["id"], {}))[1]
        if header["part"] not in parts:
            self._bytes[node] = self._bytes.get(node, 0) + len(packet)
        parts[header["part"]] = data, receipt
        if len(parts) >= header["parts"]:
            return [b"".join(parts[part][0] for part in sorted(parts))], done + self._drop(node)
        if self._bytes[node] > MAX_FRAME_BYTES:
            self._drop(node)
            raise too_large()
        while sum(self._bytes.values()) > _HELD_BYTES:
            done += self._drop(next(iter(self._unfinished)))
        return [], done

    def _drop(self, node: str) -> list[T]:
        del self._bytes[node]
        return [receipt for _, receipt in self._unfinished.pop(node)[1].values()]
