"""The Codex edge. It speaks the app server's JSON-RPC, and routes by thread id alone, since titles repeat."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import ClassVar

from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.model import Reach, Sighting
from axiowl.providers.base import Edge, EdgeHost, Finding, Outcome, Parcel, Rating, Support, ToolCall
from axiowl.providers.codex import delivery, mcp_entry, threads
from axiowl.providers.codex.presence import Place, Presence
from axiowl.providers.codex.servers import NoServer, Server, Servers
from axiowl.providers.codex.threads import Thread
from axiowl.providers.resumes import LEFT
from axiowl.providers.rpc import NoAnswer, RpcError
from axiowl.providers.steps import Step, Wiring
from axiowl.providers.transcripts import text_at

_PROVED, _UNTRIED = Rating.SUPPORTED, Rating.EXPERIMENTAL
_TURN = "x-codex-turn-metadata"


class CodexEdge(Edge):
    support: ClassVar[Mapping[str, Support]] = {
        "codex_cli": Support(_PROVED, _PROVED, _PROVED, _PROVED, _PROVED, _PROVED, _PROVED, "0.177.4"),
        # The apps have never been run: only the app server that they embed, with a test as its client.
        "codex": Support(_UNTRIED, _UNTRIED, _UNTRIED, _UNTRIED, _UNTRIED, _UNTRIED, _UNTRIED),
    }
    methods = (delivery.QUEUE, delivery.STEER)
    programs = ("codex", "/Applications/Codex.app/Contents/Resources/codex")
    home_variables = ("CODEX_HOME", "CODEX_SQLITE_HOME")
    shell_variables = ("CODEX_SESSION_ID", "CODEX_THREAD_ID")  # in a subagent, the first names its root
    session_variables = (
        "CODEX_TOOL_CALL_ID",
        "CODEX_CI",
        "CODEX_VERSION",
        "CODEX_PERMISSION_PROFILE",
        "CODEX_SANDBOX",
        "CODEX_SANDBOX_NETWORK_DISABLED",
    )
    max_text_bytes = 1_048_576  # Codex counts characters, so this many bytes always fit
    max_wait_seconds = 280.0  # Codex gives a tool 300 s
    restart_advice = "Open Codex terminals have the tools from their next turn. Restart the desktop app and IDEs."

    def __init__(self, host: EdgeHost) -> None:
        super().__init__(host)
        self._servers = Servers(host, self._folder)
        self._presence = Presence(host, self._servers)
        self._courier = delivery.Courier(host, self._servers, self._presence)
        self._catalog = threads.Catalog()
        self._closed: dict[str, tuple[Thread, tuple[files.Stamp, files.Stamp]]] = {}
        self._typed_turns: dict[str, str] = {}

    async def discover(self) -> list[Sighting]:
        if not self._is_in_use():
            return []
        async with self._server("list its threads") as server:
            return await self._sightings(server, await self._catalog.every(server.rpc, self._folder()))

    async def probe(self, session_id: str) -> Sighting | None:
        if not self._is_in_use():
            return None
        # Held mail asks every few seconds, which must not keep a private server running all day.
        names, is_locked = files.stamp(self._folder() / threads.NAMES), session_id in self._presence.locked()
        if not is_locked and session_id in self._closed:
            thread, stamps = self._closed[session_id]
            if stamps == (names, files.stamp(thread.rollout)):
                await self._presence.left.catch_up()
                return _sighting(thread, Place.CLOSED, "", is_left=session_id in self._presence.left)
        async with self._server("read a thread", session_id) as server:
            if not (found := await threads.read(server.rpc, session_id)):
                return None
            if not is_locked and found.status is threads.Status.UNLOADED and (rollout := files.stamp(found.rollout)):
                self._closed[session_id] = found, (names, rollout)
            return (await self._sightings(server, [found]))[0]

    async def deliver(self, parcel: Parcel) -> Outcome:
        return await self._courier.deliver(parcel)

    async def confirm(self, parcel: Parcel) -> Outcome:
        return await self._courier.confirm(parcel)

    async def identify(self, call: ToolCall) -> Sighting | None:
        """From `_meta`, which the model cannot write. One MCP process may serve many threads."""
        if not (thread_id := text_at(call.meta, "threadId")):
            return None
        root = text_at(call.meta, "sessionId") or thread_id
        turn_id = text_at(call.meta, _TURN, "turn_id")
        is_typed = root == thread_id and text_at(call.meta, _TURN, "turn_trigger") == "user"
        if is_typed and self._typed_turns.get(root) != turn_id:
            self._typed_turns[root] = turn_id
            await self.host.user_turn(root)
        return Sighting("codex_cli", root)  # the probe that registers a new sender tells an app's thread apart

    async def create(self, provider: str, name: str, folder: str, greeting: str) -> Sighting | None:
        async with self._server("start a thread") as server:
            started = await server.rpc.call("thread/start", {"cwd": folder})
            if not (thread_id := text_at(started, "thread", "id")):
                return None
            try:
                # Naming a thread also saves it, so it needs no turn in order to last.
                await server.rpc.call("thread/name/set", {"threadId": thread_id, "name": name})
            finally:
                await server.leave(thread_id)
        return Sighting(threads.parse(started["thread"]).provider, thread_id, name.strip(), folder, Reach.ON_RESUME)

    async def rename(self, provider: str, session_id: str, name: str) -> str:
        async with self._server("rename the thread", session_id) as server:
            await server.rpc.call("thread/name/set", {"threadId": session_id, "name": name})
            thread = await threads.read(server.rpc, session_id)
        return thread.title if thread else name

    def is_installed(self) -> bool:
        """The apps bring a Codex of their own, which is not on PATH."""
        return super().is_installed() or self._folder().is_dir()

    def setup_steps(self, wiring: Wiring) -> list[Step]:
        async def reload() -> None:
            await self._servers.tell_daemon("config/mcpServer/reload")

        return [mcp_entry.McpEntry(self._folder() / "config.toml", mcp_entry.table(wiring), reload)]

    async def findings(self) -> list[Finding]:
        if self._folder().is_dir() and not self.host.program():
            return [Finding("The `codex` program is not on PATH.", "Install the Codex CLI, then run `axiowl setup`.")]
        return []

    def _folder(self) -> Path:
        return Path(self.host.environment().get("CODEX_HOME") or self.home / ".codex")

    def _is_in_use(self) -> bool:
        return self._folder().is_dir() and self._servers.may_answer()

    @contextlib.asynccontextmanager
    async def _server(self, act: str, thread_id: str = "") -> AsyncIterator[Server]:
        try:
            async with self._servers.use(thread_id) as server:
                yield server
        except (RpcError, NoAnswer, NoServer) as error:
            message = f"Codex could not {act}: {delivery.explain(error)}."
            raise AxiOwlError("provider_failed", message, "Check that `codex` starts in a terminal.") from None

    async def _sightings(self, server: Server, found: list[Thread]) -> list[Sighting]:
        places = await self._presence.places(server, found)
        sightings = []
        for thread in found:
            place = places.get(thread.id, Place.CLOSED)
            turns = await threads.last_turns(server.rpc, thread.id, 1) if place is Place.ELSEWHERE else []
            obstacle = delivery.obstacle(thread, place, turns)
            sightings.append(_sighting(thread, place, obstacle, is_left=thread.id in self._presence.left))
        return sightings


def _sighting(thread: Thread, place: Place, obstacle: str, *, is_left: bool) -> Sighting:
    named = (thread.provider, thread.id, thread.title, thread.folder)
    if not thread.is_root:
        return Sighting(*named, problem=delivery.SUBAGENT)
    if thread.is_archived:
        return Sighting(*named, waits_for="the thread is archived")
    if is_left:
        return Sighting(*named, Reach.ON_RESUME, False, f"{LEFT}, so mail for it is held")
    if place in (Place.WINDOW, Place.ELSEWHERE):
        return Sighting(
            *named, Reach.NEXT_TURN if obstacle == delivery.PAUSED_ELSEWHERE else Reach.WAKES_NOW, True, obstacle
        )
    return Sighting(*named, Reach.ON_RESUME, False, obstacle or "the session is closed, and has to be resumed")
