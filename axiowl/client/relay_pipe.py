"""`axiowl relay-session`: a pipe from an SSH session's standard streams to the broker, which speaks the protocol.

Unlike the MCP pipe it ends with the broker, since the node that dialled will dial again and repeat what was open.
"""

import _socket
import _thread
import os
import sys

from axiowl.client.dial import dumps, reach, refusal, unreachable
from axiowl.errors import AxiOwlError
from axiowl.host.paths import StateRoot

_BYTES = 2**18
_ERROR = b'{"error"'


def run(peer: str | None) -> int:
    last_line = b""
    try:
        try:
            connection = reach(StateRoot(), {"role": "relay", "peer": peer})
        except AxiOwlError as error:
            _fail(error)
        _thread.start_new_thread(_send_input, (connection,))
        while data := connection.recv(_BYTES):
            _print(data)
            start = data.rfind(b"\n", 0, -1) + 1
            last_line = data[start:] if start or last_line.endswith(b"\n") else (last_line + data)[:_BYTES]
    except OSError:
        pass  # either end has gone
    if not last_line:
        _fail(unreachable(StateRoot(), "The broker hung up."))
    if last_line.startswith(_ERROR) and last_line.endswith(b"\n"):
        raise refusal(last_line)
    return 0


def _fail(error: AxiOwlError) -> "NoReturn":
    _print(dumps({"error": error.as_json()}).encode() + b"\n")
    raise error


def _print(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _send_input(connection: _socket.socket) -> None:
    """The end of input is said in a frame, so that the broker first answers what came before it."""
    try:
        while data := os.read(0, _BYTES):
            connection.sendall(data)
        connection.sendall(b'\n{"type":"bye"}\n')
    except OSError:
        return


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn
