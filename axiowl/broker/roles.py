"""What a local connection is for. Each role takes over the connection's lines."""

import asyncio
import binascii
import json
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

import anyio

from axiowl.broker.api import ApiSession
from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.model import Json
from axiowl.pipeline.graph import own_fault
from axiowl.providers.base import Caller, HookCall
from axiowl.providers.bridge import Bridge
from axiowl.relay.stream import Stream
from axiowl.service.core import Core
from axiowl.wire.connection import Connection
from axiowl.wire.frames import encode

_LINES_WAITING = 64
_HOOK_SECONDS = 4.5

Lines = AsyncIterator[bytes]


def attach(core: Core, connection: Connection, hello: Json) -> None:
    pid, cwd, env = hello.get("pid"), hello.get("cwd"), hello.get("env")
    caller = Caller(
        pid if isinstance(pid, int) else 0,
        cwd if isinstance(cwd, str) else "",
        {name: str(value) for name, value in env.items()} if isinstance(env, dict) else {},
    )
    match hello.get("role"):
        case "api":
            ApiSession(core, connection, caller)
        case "stop":
            core.stopping.set()
        case "bridge":
            edge = core.edges.of(str(hello.get("provider")))
            core.tasks.spawn(edge.serve_bridge, Bridge(connection, caller.pid, hello.get("info") or {}))
        case "relay":
            peer = hello.get("peer")
            core.tasks.spawn(core.remote.accept, Stream(connection, dialled_in=True), peer and str(peer))
        case "cli" | "mcp" | "hook" as role:
            serve = {"cli": _cli, "mcp": _mcp, "hook": _hook}[role]
            _converse(core, connection, lambda lines: serve(core, connection, caller, hello, lines))
        case _:
            raise AxiOwlError("bad_request", "The hello names no known role.", "Upgrade AxiOwl.")


def _converse(core: Core, connection: Connection, serve: Callable[[Lines], Awaitable[None]]) -> None:
    """Run a task over the connection's lines, until either ends. Reading stops while the task is behind."""
    waiting: deque[bytes] = deque()
    news, scope = asyncio.Event(), anyio.CancelScope()

    def receive(lines: list[bytes]) -> None:
        waiting.extend(lines)
        news.set()
        connection.hold_reading(len(waiting) > _LINES_WAITING)

    async def lines() -> Lines:
        while waiting or not connection.closed:
            if not waiting:
                connection.hold_reading(False)
                news.clear()
                await news.wait()
            else:
                yield waiting.popleft()
        scope.cancel()

    async def run() -> None:
        with scope:
            try:
                await serve(lines())
            except Exception as error:
                connection.refuse(own_fault(error))
        connection.close()

    connection.on_lines, connection.on_close = receive, news.set
    core.tasks.spawn(run)


async def _cli(core: Core, connection: Connection, caller: Caller, hello: Json, lines: Lines) -> None:
    await core.load("axiowl.cli.app")
    from axiowl.cli.app import run_forwarded

    async for line in lines:
        connection.write(await run_forwarded(core, caller, json.loads(line)))


async def _mcp(core: Core, connection: Connection, caller: Caller, hello: Json, lines: Lines) -> None:
    await core.load("axiowl.mcp.server")
    from axiowl.mcp.server import serve

    await serve(core, connection, caller, hello, lines)


async def _hook(core: Core, connection: Connection, caller: Caller, hello: Json, lines: Lines) -> None:
    async def answer(output: Json) -> bool:
        if connection.closed:
            return False
        connection.write(b"say " + encode(output))
        with anyio.move_on_after(_HOOK_SECONDS):
            return await anext(lines, b"") == b"written"
        return False

    try:
        payload = json.loads(files.decode(binascii.a2b_base64(await anext(lines, b"")), "the hook's input"))
    except (ValueError, RecursionError):
        return
    if isinstance(payload, dict):
        await core.refresh()
        await core.edges.of(str(hello.get("provider"))).hook(HookCall(caller, str(hello.get("event")), payload, answer))
