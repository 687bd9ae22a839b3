"""The detached broker that clients start. It prints one line, `ready` or an error frame, and lets go of its parent."""

import contextlib
import os
import sys

if sys.platform != "win32" and os.fork():
    os._exit(0)


def _tell(line: bytes) -> None:
    with contextlib.suppress(OSError):  # whoever started it may have gone
        os.write(1, line)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _main() -> None:
    from axiowl.broker.process import run
    from axiowl.errors import AxiOwlError
    from axiowl.wire.frames import encode

    try:
        run(on_ready=lambda: _tell(b"ready\n"))
    except AxiOwlError as error:
        if error.code != "broker_running":
            _tell(encode({"error": error.as_json()}))
    # A thread may be stuck in a vendor's file. All that matters has been synced and closed.
    os._exit(0)


_main()
