"""Running a vendor's program: no shell, no console window, and its whole process tree ends with it."""

import contextlib
import errno
import re
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple

import anyio
import psutil
from anyio.abc import ByteReceiveStream, Process

if sys.platform == "win32":
    NO_WINDOW = subprocess.CREATE_NO_WINDOW
else:
    NO_WINDOW = 0

OUTPUT_KEPT = 4 * 2**20
"""Bytes of each output stream that `run` keeps, from its end."""


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str


def spelled(command: Sequence[str]) -> str | Sequence[str]:
    """The command as it is; or, for a Windows batch file such as npm's shims, as one line for `shell=True`.

    Windows runs those through cmd.exe, asked or not, and Python quotes for other programs' rules. Quotes make most
    characters plain. None do that for the rest, so they raise OSError: other people's text belongs on stdin.
    """
    if sys.platform != "win32" or not command[0].lower().endswith((".cmd", ".bat")):
        return command
    if any(re.search(r'["%!\x00-\x1f]', word) for word in command):
        raise OSError(errno.EINVAL, 'A batch file cannot be given ", %, ! or a line break safely', command[0])
    doubled = (re.sub(r"\\+$", r"\g<0>\g<0>", word) for word in command)  # or the last would escape the quote
    return " ".join(word if re.fullmatch(r"[\w.-]+", word) else f'"{word}"' for word in doubled)


def in_folder(env: Mapping[str, str], cwd: str | None) -> Mapping[str, str]:
    """Some programs take their folder from PWD, which would still name the broker's."""
    return {**env, "PWD": cwd} if cwd else env


@contextlib.asynccontextmanager
async def child(
    command: Sequence[str], *, env: Mapping[str, str], cwd: str | None = None, stderr: int = subprocess.DEVNULL
) -> AsyncIterator[Process]:
    """Start a program with piped stdin and stdout. If it still runs when the block ends, its tree is ended."""
    process = await anyio.open_process(
        spelled(command),
        env=in_folder(env, cwd),
        cwd=cwd,
        stderr=stderr,
        start_new_session=True,
        creationflags=NO_WINDOW,
    )
    try:
        yield process
    finally:
        with anyio.CancelScope(shield=True):
            if process.returncode is None:
                await end_tree(process.pid)
            with anyio.move_on_after(2):
                await process.aclose()


async def run(
    command: Sequence[str], *, env: Mapping[str, str], timeout: float, cwd: str | None = None, stdin: bytes = b""
) -> Finished:
    """Run a program to its end. Raises OSError if it cannot start, and TimeoutError after `timeout` seconds."""
    out, err = bytearray(), bytearray()
    async with child(command, env=env, cwd=cwd, stderr=subprocess.PIPE) as process:
        assert process.stdin and process.stdout and process.stderr
        with anyio.fail_after(timeout):
            async with anyio.create_task_group() as readers:
                readers.start_soon(_collect, process.stdout, out)
                readers.start_soon(_collect, process.stderr, err)
                with contextlib.suppress(anyio.BrokenResourceError, ConnectionError):
                    await process.stdin.send(stdin)
                    await process.stdin.aclose()
                status = await process.wait()
                # A daemon that the program started may hold the pipes open for ever.
                readers.cancel_scope.deadline = anyio.current_time() + 0.5
    return Finished(status, out.decode(errors="replace"), err.decode(errors="replace"))


def ancestors(pid: int) -> list[psutil.Process]:
    """A process's parent, its parent's parent and so on; empty once it is gone."""
    try:
        return psutil.Process(pid).parents()
    except (psutil.Error, ValueError):
        return []


async def _collect(stream: ByteReceiveStream, into: bytearray) -> None:
    async for chunk in stream:
        into += chunk
        del into[:-OUTPUT_KEPT]


async def end_tree(pid: int) -> None:
    try:
        root = psutil.Process(pid)
        tree = [root, *root.children(recursive=True)]
    except psutil.Error:
        return
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in tree:
            with contextlib.suppress(psutil.Error):
                end(process)
        with anyio.move_on_after(1):
            while tree := [process for process in tree if runs(process)]:
                await anyio.sleep(0.02)


def runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
