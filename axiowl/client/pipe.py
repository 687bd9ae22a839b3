"""`axiowl mcp`: a pipe from a host's standard streams to the MCP server inside the broker.

Hosts do not restart a dead server, so the pipe outlives brokers. It numbers each line and keeps it until the broker
settles it; on a new connection it replays the handshake and repeats what is open. It never parses JSON on the way.

    to the broker     NUMBER MILLISECONDS LINE       or  written NUMBER
    from the broker   VERB NUMBER LINE               `say` prints; `end` prints and settles; `keep` does that and keeps
                                                     the request for replay; `lend` does that and wants `written`
"""

import _socket
import _thread
import os
import sys
import time

from axiowl.client.dial import Lines, NotRunning, Patience, dial, reach, refusal
from axiowl.errors import AxiOwlError
from axiowl.host.parent import end_with_parent
from axiowl.host.paths import StateRoot
from axiowl.wire import MAX_FRAME_BYTES

_LONGEST_LINE = MAX_FRAME_BYTES - 64
_LINGER_SECONDS = 5.0
"""After the end of input, how long open calls have to finish."""
_MAKE_WAY_SECONDS = 0.25
"""A broker that stops may be making way for a newer installation, which should be the one to start the next."""


class Pipe:
    def __init__(self, mailbox: str | None) -> None:
        self._root = StateRoot()
        self._hello: dict[str, object] = {"role": "mcp", "pipe": os.urandom(16).hex(), "as": mailbox}
        self._open: dict[int, bytes] = {}
        self._handshake: dict[int, bytes] = {}
        self._connection: _socket.socket | None = None
        self._sending, self._printing = _thread.allocate_lock(), _thread.allocate_lock()
        self._patience = Patience(self._root)

    def run(self) -> int:
        end_with_parent()
        number = 0
        while line := sys.stdin.buffer.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                while line and not line.endswith(b"\n"):
                    line = sys.stdin.buffer.readline(2**20)
                self._print_error(None, AxiOwlError("frame_too_large", f"A request is over {_LONGEST_LINE:,} bytes."))
            elif line := line.strip():
                number += 1
                frame = b"%d %d %b\n" % (number, time.time_ns() // 1_000_000, line)
                with self._sending:
                    self._open[number] = frame
                    if self._connection:
                        self._send(frame)
                    else:
                        self._connect(start=True)
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._open and time.monotonic() < deadline:
            time.sleep(0.005)
        with self._printing, self._sending:
            os._exit(0)

    def _connect(self, start: bool) -> None:
        """Holding `_sending`. With nothing open, only a broker that crashed is started again."""
        try:
            try:
                connection = (reach if start else dial)(self._root, self._hello)
            except NotRunning as absence:
                if not absence.crashed:
                    return
                connection = reach(self._root, self._hello)
        except AxiOwlError as error:
            self._fail(error)
            return
        self._connection = connection
        replay = [frame for _, frame in sorted((self._handshake | self._open).items())]
        _thread.start_new_thread(self._listen, (connection,))
        self._send(b"".join(replay))

    def _send(self, data: bytes) -> None:
        try:
            if self._connection:
                self._connection.sendall(data)
        except OSError:
            return  # the listener sees the same loss, and reconnects

    def _listen(self, connection: _socket.socket) -> None:
        lines, failure = Lines(connection), None
        try:
            while not (line := lines.read()).startswith(b'{"error"'):
                self._obey(*line.split(b" ", 2))
            failure = refusal(line)
        except OSError:
            try:
                self._patience.lost()
            except AxiOwlError as error:
                failure = error
            if not os.path.exists(self._root.endpoint):
                time.sleep(_MAKE_WAY_SECONDS)
        with self._sending:
            connection.close()
            self._connection = None
            if failure:
                self._fail(failure)
            else:
                self._connect(start=bool(self._open))

    def _obey(self, verb: bytes, digits: bytes, line: bytes) -> None:
        number = int(digits)
        if verb != b"say" and number not in self._open:
            return  # the answer to a replayed handshake
        self._patience.answered()
        if verb == b"keep":
            self._handshake[number] = self._open[number]
        if line:
            self._print(line)
        if verb == b"lend":
            # This thread must go on reading, or a full socket in each direction would block both for ever.
            if self._sending.locked():
                _thread.start_new_thread(self._confirm, (number,))
            else:
                self._confirm(number)
        self._open.pop(number, None)

    def _confirm(self, number: int) -> None:
        with self._sending:
            self._send(b"written %d\n" % number)

    def _fail(self, error: AxiOwlError) -> None:
        import json

        for number, frame in list(self._open.items()):
            del self._open[number]
            try:
                self._print_error(json.loads(frame.split(b" ", 2)[2])["id"], error)
            except (ValueError, KeyError, TypeError, RecursionError):
                continue  # a notification, which takes no answer

    def _print_error(self, request_id: object, error: AxiOwlError) -> None:
        import json

        frame = {"jsonrpc": "2.0", "id": request_id, "error": {"code": -32603, "message": str(error)}}
        self._print(json.dumps(frame).encode())

    def _print(self, line: bytes) -> None:
        with self._printing:
            try:
                sys.stdout.buffer.write(line + b"\n")
                sys.stdout.buffer.flush()
            except OSError:
                os._exit(0)
