"""The light front door: quick commands and hooks hand their arguments to the broker, which holds the one parser."""

import errno
import os
import sys
import time
from binascii import a2b_base64, b2a_base64

from axiowl.client.dial import Channel, Lines, NotRunning, dial, dumps
from axiowl.errors import AxiOwlError
from axiowl.host.paths import StateRoot

QUICK_COMMANDS = ("send", "reply", "status", "trace", "cancel", "retry", "release", "pause", "resume")
_HOOK_SECONDS = 5.0
_HOOK_BYTES = 16 * 2**20


def forward(argv: list[str]) -> int | None:
    """Run a command in the broker, and return its exit status; or None if it has to run in this process.

    The answer is `done STATUS OUT ERR`, `read LIMIT PATH` for the bytes of a file or of standard input, or `local`.
    The broker derives message ids from `seed`, so a repeat after it was killed sends nothing twice.
    """
    request: dict[str, object] = {"argv": argv, "seed": os.urandom(16).hex(), "at": time.time_ns() // 1_000_000}
    channel = Channel(StateRoot(), "cli")
    while True:
        verb, number, first, second = channel.exchange(lambda: dumps(request).encode() + b"\n").split(b" ")
        if verb == b"local":
            channel.close()
            return None
        if verb == b"done":
            write(1, a2b_base64(first))
            write(2, a2b_base64(second))
            return int(number)
        request["input"] = _base64(read_input(os.fsdecode(a2b_base64(first)), int(number)))


def hook(provider: str, event: str) -> None:
    """Pass a vendor's hook to its edge. Whatever is wrong, it prints nothing and never starts the broker."""
    try:
        payload = read_input("-", _HOOK_BYTES)
        connection = dial(StateRoot(), {"role": "hook", "provider": provider, "event": event})
        connection.settimeout(_HOOK_SECONDS)
        connection.sendall(_base64(payload).encode() + b"\n")
        verb, _, answer = Lines(connection).read().partition(b" ")
        if verb == b"say":
            write(1, answer + b"\n")
            connection.sendall(b"written\n")
    except (NotRunning, AxiOwlError, OSError):
        pass


def read_input(path: str, limit: int) -> bytes:
    """At most `limit` bytes of a file, or of standard input for `-`."""
    with open_input(path) as file:
        return file.read(limit)


def open_input(path: str) -> "BufferedReader":
    try:
        return open(0 if path == "-" else path, "rb", closefd=path != "-")
    except OSError as error:
        raise AxiOwlError("bad_file", f"{path}: {error.strerror}.", "Name a file that you can read.") from None


def _base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()


def write(descriptor: int, data: bytes) -> None:
    """To standard output (1) or error (2), flushed. Under pythonw.exe there is neither."""
    if data and (stream := sys.stdout if descriptor == 1 else sys.stderr):
        try:
            stream.buffer.write(data)
            stream.buffer.flush()
        except OSError as error:
            if sys.platform == "win32" and error.errno == errno.EINVAL:  # its word for a pipe with no reader
                raise BrokenPipeError from None
            raise


TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader
