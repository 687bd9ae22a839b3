"""Finding the broker and greeting it. The light processes use this, so it imports only what is built in.

`socket` and `json` each cost more to import than a whole send takes; their C halves do all that is needed here.
"""

import _socket
import os
import sys
import time
from _json import encode_basestring_ascii as _quote

from axiowl import __version__
from axiowl.errors import AxiOwlError
from axiowl.host.paths import StateRoot
from axiowl.wire import PROTOCOL

IDENTITY_SUFFIXES = ("_SESSION_ID", "_THREAD_ID", "_CONVERSATION_ID")
"""The only variables that a caller shows the broker."""
PATIENCE = 30.0
"""Seconds for which a caller keeps trying a broker that does not come up, or keeps hanging up."""
_PROOF_TIMEOUT = 5.0


class NotRunning(Exception):
    def __init__(self, crashed: bool) -> None:
        self.crashed = crashed
        """It left its endpoint file behind, which `broker stop` does not."""


def dumps(value: object) -> str:
    """JSON for strings, whole numbers, lists and dicts."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_quote(key)}:{dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(dumps, value)) + "]"
    return _quote(value) if isinstance(value, str) else "null" if value is None else str(value).lower()


def dial(root: StateRoot, hello: dict[str, object]) -> _socket.socket:
    """A blocking socket to the running broker, with the hello sent. Raises NotRunning."""
    try:
        kind, address, *secrets, inode = _read_endpoint(root).split(b"\n")
        folder = os.stat(os.path.dirname(root.endpoint))
        if int(inode) != folder.st_ino:  # this root is a copy, and the file names the original's broker
            raise NotRunning(crashed=False)
    except (FileNotFoundError, NotADirectoryError):
        raise NotRunning(crashed=False) from None
    except ValueError:
        raise NotRunning(crashed=True) from None
    except OSError as error:
        raise blocked(root, error) from None
    try:
        cwd = os.getcwd()
    except OSError:
        cwd = ""
    env = {name: value for name, value in os.environ.items() if name.endswith(IDENTITY_SUFFIXES)}
    hello = {"axiowl": PROTOCOL, "pid": os.getpid(), "cwd": cwd, "env": env, **hello}
    connection = None
    try:
        if sys.platform != "win32" and kind == b"unix":
            # The socket of a root with a long path lies under /tmp, where anyone may remake it after a reboot.
            if os.stat(os.path.dirname(address)).st_uid != folder.st_uid:
                raise ConnectionRefusedError
            connection = _socket.socket(_socket.AF_UNIX)
            connection.connect(address)
        else:
            connection = _socket.socket(_socket.AF_INET)
            _prove(connection, int(address), secrets[0], secrets[1])
        connection.sendall(dumps(hello).encode() + b"\n")
    except (OSError, ValueError, IndexError) as error:
        if connection:
            connection.close()
        raise blocked(root, error) if isinstance(error, PermissionError) else NotRunning(crashed=True) from None
    return connection


def reach(root: StateRoot, hello: dict[str, object]) -> _socket.socket:
    """As `dial`, but starts the broker when none runs.

    A broker that is told of a newer version stops, so only a caller that will start the next one tells its own.
    """
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return dial(root, {"version": __version__, **hello})
        except NotRunning:
            if time.monotonic() > deadline:
                raise unreachable(root, "The broker did not start.") from None
        try:
            from axiowl.client.launch import launch

            launch(root)
        except ImportError:  # an upgrade has taken the old files away, and not yet written the new
            time.sleep(0.05)


def unreachable(root: StateRoot, message: str) -> AxiOwlError:
    return AxiOwlError("broker_unreachable", message, f"See {root.broker_log}, or run `axiowl broker run`.")


def blocked(root: StateRoot, error: OSError) -> AxiOwlError:
    return AxiOwlError(
        "broker_unreachable",
        f"This process may not reach the broker of {root.path}: {error.strerror}.",
        "In a session's sandbox, use the MCP tool axiowl_send_message. Elsewhere, check that the folder is "
        "yours and can be written.",
    )


def _read_endpoint(root: StateRoot) -> bytes:
    """Windows denies a file for the instant in which it is replaced or deleted."""
    tries = 10 if sys.platform == "win32" else 1
    while True:
        try:
            with open(root.endpoint, "rb") as file:
                return file.read()
        except PermissionError:
            if not (tries := tries - 1):
                raise
            time.sleep(0.02)


def _prove(connection: _socket.socket, port: int, ours: bytes, theirs: bytes) -> None:
    """Each broker makes two fresh secrets. One that took a dead broker's port learns only a secret that is spent."""
    connection.settimeout(_PROOF_TIMEOUT)
    connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    connection.connect(("127.0.0.1", port))
    connection.sendall(ours + b"\n")
    if Lines(connection).read(limit=len(theirs) + 1) != theirs:
        raise ConnectionRefusedError
    connection.settimeout(None)


class Lines:
    """Reads lines from a blocking socket."""

    def __init__(self, connection: _socket.socket) -> None:
        self._receive = connection.recv
        self._buffer = bytearray()

    def read(self, limit: int = 2**31) -> bytes:
        """The next line, without its newline. Raises OSError when the other end has gone."""
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            if searched > limit or not (data := self._receive(65536)):
                raise ConnectionResetError
            self._buffer += data
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        return line


class Patience:
    """Gives up on a broker that hangs up at once, again and again."""

    def __init__(self, root: StateRoot) -> None:
        self._root = root
        self._first = self._last = -PATIENCE

    def lost(self) -> None:
        now = time.monotonic()
        if now - self._last > PATIENCE / 6:
            self._first = now
        self._last = now
        if now - self._first > PATIENCE:
            raise unreachable(self._root, "The broker keeps hanging up.")
        if now > self._first:
            time.sleep(0.02)

    def answered(self) -> None:
        self._last = -PATIENCE


class Channel:
    """One request at a time, repeated on a new connection if the broker goes. So requests must be safe to repeat."""

    def __init__(self, root: StateRoot, role: str) -> None:
        self._root, self._role = root, role
        self._connection: _socket.socket | None = None
        self._patience = Patience(root)

    def exchange(self, request: "Callable[[], bytes]") -> bytes:
        while True:
            if not self._connection:
                self._connection = reach(self._root, {"role": self._role})
                self._lines = Lines(self._connection)
            try:
                self._connection.sendall(request())
                line = self._lines.read()
            except OSError:
                self.close()
                self._patience.lost()
                continue
            except BaseException:
                self.close()  # or the next request would get this one's answer
                raise
            self._patience.answered()
            if line.startswith(b'{"error"'):
                self.close()
                raise refusal(line)
            return line

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


def refusal(line: bytes) -> AxiOwlError:
    """The error in a frame that ends a connection."""
    import json

    error = json.loads(line)["error"]
    return AxiOwlError(error["code"], error["message"], error["hint"])


TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
