"""`axiowl top`: the loop that fetches snapshots and reads keys. cli/dashboard.py draws them."""

import asyncio
import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Iterator

import anyio
from rich.console import Console
from rich.live import Live

from axiowl.cli.dashboard import Dashboard
from axiowl.cli.shell import Shell

_SNAPSHOT_COLUMNS = 160
_SHORTEST_INTERVAL = 0.1
_DISCOVERY_SECONDS = 10.0
_REST = 30
"""After each call, wait this many times as long as it took. So watching takes a few percent of a broker's time."""
_LONGEST_REST = 10.0
_FIRST_SCAN_SECONDS = 0.5


async def show_top(shell: Shell, interval: float, rows: int) -> None:
    console = Console()
    if not shell.json and sys.stdout.isatty() and not console.is_dumb_terminal:
        await _watch(shell, console, max(interval, _SHORTEST_INTERVAL))
        return
    await shell.owl.call("discover")
    snapshot = await shell.owl.call("snapshot", rows=rows)
    if shell.json:
        shell.report([snapshot], str)
        return
    text = io.StringIO()
    Console(file=text, width=_SNAPSHOT_COLUMNS, force_terminal=False).print(Dashboard(snapshot))
    shell.say("\n".join(map(str.rstrip, text.getvalue().split("\n")[:-1])))


async def _watch(shell: Shell, console: Console, interval: float) -> None:
    scanned = asyncio.Event()

    async def discover() -> None:
        """Reach is what the last discovery saw, and nothing else runs one for an agent with no mail."""
        while True:
            began = time.monotonic()
            await shell.owl.call("discover")
            scanned.set()
            await anyio.sleep(max(_DISCOVERY_SECONDS, min(60, _REST * (time.monotonic() - began))))

    async def draw(live: Live) -> None:
        with anyio.move_on_after(_FIRST_SCAN_SECONDS):
            await scanned.wait()
        earlier = None
        while True:
            began = time.monotonic()
            snapshot = await shell.owl.call("snapshot", rows=console.height)
            now, accepted = time.monotonic(), snapshot["counts"]["accepted"]
            rate = max(0, accepted - earlier[1]) / (now - earlier[0]) if earlier else None
            earlier = now, accepted
            live.update(Dashboard(snapshot, is_live=True, rate=rate), refresh=True)
            await anyio.sleep(max(interval, min(_LONGEST_REST, _REST * (now - began))))

    await shell.owl.call("status")  # so that a broker that cannot start says so on the ordinary screen
    with Live(console=console, screen=True, auto_refresh=False) as live:
        async with anyio.create_task_group() as group:
            group.start_soon(discover)
            group.start_soon(draw, live)
            await _until_quit(live.refresh)
            group.cancel_scope.cancel()


if sys.platform == "win32":

    async def _until_quit(redraw: Callable[[], None]) -> None:
        import msvcrt

        while not (msvcrt.kbhit() and msvcrt.getwch() in "qQ"):  # a console handle cannot be waited on by the loop
            await anyio.sleep(0.05)

else:

    async def _until_quit(redraw: Callable[[], None]) -> None:
        """Signals end it in the same way as `q`, so that the terminal is put back."""
        import signal

        loop, done = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGWINCH, redraw)
        loop.add_signal_handler(signal.SIGTERM, done.set)

        def on_key() -> None:
            with contextlib.suppress(OSError):
                if (keys := os.read(0, 64)) and b"q" not in keys.lower():
                    return
            done.set()

        with _keys(loop, on_key):
            await done.wait()
        loop.remove_signal_handler(signal.SIGWINCH)

    @contextlib.contextmanager
    def _keys(loop: asyncio.AbstractEventLoop, on_key: Callable[[], None]) -> Iterator[None]:
        import termios
        import tty

        if not os.isatty(0):
            yield
            return
        before = termios.tcgetattr(0)
        tty.setcbreak(0, termios.TCSANOW)
        loop.add_reader(0, on_key)
        try:
            yield
        finally:
            loop.remove_reader(0)
            with contextlib.suppress(termios.error):  # the terminal has gone
                termios.tcsetattr(0, termios.TCSAFLUSH, before)
