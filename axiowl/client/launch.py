"""Starting the broker, detached: it is no session's descendant and has no session's identity.

A process that outlived an upgrade loads this module late, beside its older `dial` and `paths`. So it may use only
what those two had in every release.
"""

import contextlib
import os
import subprocess
import sys
import time

from axiowl.client.dial import IDENTITY_SUFFIXES, blocked, refusal
from axiowl.host.paths import StateRoot

_TURN_SECONDS = 3.0
"""How long one caller's start keeps others from trying. This only spares work: the broker's lock picks the owner."""
_GO_BETWEEN = "import subprocess, sys; subprocess.Popen(sys.argv[1:], stdin=0, stdout=1, stderr=2)"
"""Windows has no fork. This leaves the broker an orphan there, out of reach of whatever ends its caller's tree."""


def launch(root: StateRoot) -> None:
    """Returns when it is worth dialling again. Raises what kept the broker from starting."""
    try:
        root.create()
        if not _take_turn(root):
            time.sleep(0.02)
            return
        try:
            said = _spawn(root)
        except FileNotFoundError:  # an upgrade is making the whole environment anew
            said = b""
        finally:
            with contextlib.suppress(OSError):
                os.unlink(root.starting)
    except OSError as error:
        from axiowl.host.files import cannot_write

        failure = cannot_write(root.path, error)
        raise failure if failure.code == "storage_full" else blocked(root, error) from None
    if said.startswith(b'{"error"'):
        raise refusal(said)
    if said.strip() != b"ready":  # another broker holds the lock, and is starting or stopping
        time.sleep(0.05)


def _take_turn(root: StateRoot) -> bool:
    try:
        os.close(os.open(root.starting, os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        with contextlib.suppress(FileNotFoundError):
            if abs(time.time() - os.stat(root.starting).st_mtime) > _TURN_SECONDS:
                os.unlink(root.starting)
        return False
    except PermissionError:
        if sys.platform != "win32":  # which says this of a file that is being deleted
            raise
    return True


def _spawn(root: StateRoot) -> bytes:
    """The broker prints one line: `ready`, or an error frame."""
    env = {name: value for name, value in os.environ.items() if not name.endswith(IDENTITY_SUFFIXES)}
    env["AXIOWL_HOME"] = root.path

    # Under pythonw.exe the broker would have no console to hide, and each program that it ran would open a window.
    python = sys.executable.replace("pythonw.exe", "python.exe")
    command = [python, "-P", "-m", "axiowl.broker"]

    def start(flags: int = 0) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            command,
            env=env,
            cwd=os.path.abspath(os.sep),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=flags,
        )

    if sys.platform == "win32":
        command[:0] = [python, "-I", "-S", "-c", _GO_BETWEEN]
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
        try:
            process = start(flags | subprocess.CREATE_BREAKAWAY_FROM_JOB)
        except PermissionError:  # this job forbids it, so the broker ends with it and the next caller starts another
            process = start(flags)
    else:
        process = start()
    process.wait()  # it ends at once, leaving the broker an orphan
    assert process.stdout
    with process.stdout:
        return process.stdout.readline()
