"""Copilot sessions that VS Code runs: in its agent host, or in the Copilot Chat extension of versions before that.

Both keep their record in Copilot's store, and only that record counts as proof: the agent host echoes a message whose
turn then fails unsent, and the extension's command returns just the same when it was refused.
"""

import contextlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import anyio
import psutil
from anyio import to_thread

from axiowl.errors import AxiOwlError
from axiowl.model import Json, Reach, Sighting
from axiowl.providers import transcripts
from axiowl.providers.base import EdgeHost, Outcome, Parcel, Rating, Support, ToolCall, Verdict
from axiowl.providers.bridge import BridgeError, BridgeLost
from axiowl.providers.copilot import store
from axiowl.providers.rpc import RpcError
from axiowl.providers.transcripts import text_at, value_at
from axiowl.providers.vscode import agent_host
from axiowl.providers.vscode.hosted import Hosted, HostNotes
from axiowl.providers.vscode.windows import VsCodeEdge, Window, held_unrestricted
from axiowl.text import one_line

PROVIDER = "vscode_copilot_backed"
_AGENT_HOST, _COMMAND = "agent_host", "background_command"
_FAKED = Rating.EXPERIMENTAL
_TURN_EVENTS = {"user.message": True, "assistant.turn_start": True} | dict.fromkeys(
    ("assistant.turn_end", "abort", "session.error", "session.resume", "session.shutdown"), False
)
"""Whether a turn runs after each."""

_CLOSED = "the VS Code that runs this session is not open"
_BUSY = "the session is busy, or is waiting for its user's approval"
_STALLED = "the session's last turn failed, and VS Code starts no queued message until its user goes on from there"
_ELSEWHERE = "another program has the session open"
_NO_ANSWER = "VS Code's agent host did not answer, or would not load the session"


class _Route(NamedTuple):
    """With an endpoint, the agent host runs the session; else with a window, its extension does; else nothing."""

    session: store.Session
    hosted: Hosted | None
    endpoint: agent_host.Endpoint | None
    window: Window | None


class CopilotBackedEdge(VsCodeEdge):
    support: ClassVar = {PROVIDER: Support(_FAKED, _FAKED, _FAKED, _FAKED, Rating.TARGET, _FAKED, _FAKED)}
    methods = (_AGENT_HOST, _COMMAND)

    def __init__(self, host: EdgeHost) -> None:
        super().__init__(host)
        self._notes = HostNotes()
        self._commands: dict[str, str] = {}
        """For each session whose command has not returned, the message that it carries."""

    @cached_property
    def _store(self) -> store.Store:
        return store.Store(store.folder_of(self.home, self.host.environment()))

    async def discover(self) -> list[Sighting]:
        await self.windows.settle()
        return await to_thread.run_sync(lambda: list(map(_sight, self._routes(self._store.sessions()))))

    async def probe(self, session_id: str) -> Sighting | None:
        return _sight(route) if (route := await self._route(session_id)) else None

    async def identify(self, call: ToolCall) -> Sighting | None:
        scheme, _, named = text_at(dict(call.meta), "vscode.conversationId").partition(":/")
        if scheme == "agent-host-copilotcli":
            named = await to_thread.run_sync(self._notes.copilot_id, self.windows.roots(), named)
        elif scheme != "copilotcli":
            # Copilot's runtime started the server, unless the variable was inherited from a session further up.
            named = call.caller.env.get(store.SESSION_VARIABLE, "")
            if not named or not self._is_locked_by(named, call.caller.ancestors[:2]):
                return None
        session = await to_thread.run_sync(self._store.session, named)
        return Sighting(PROVIDER, named) if session and session.is_editors else None

    async def deliver(self, parcel: Parcel) -> Outcome:
        if not (route := await self._route(parcel.session_id)):
            return Outcome(Verdict.REFUSED, "the session is no longer in Copilot's store")
        if not (route.endpoint or route.window):
            return Outcome(Verdict.NOT_SENT, _CLOSED)
        method = _AGENT_HOST if route.endpoint else _COMMAND
        if parcel.method not in ("", method):
            return Outcome(Verdict.REFUSED, f"this session is reached by {method}, not by {parcel.method}")
        if await to_thread.run_sync(self._is_open_elsewhere, route):
            return Outcome(Verdict.NOT_SENT, _ELSEWHERE)
        unrestricted = route.hosted and route.hosted.skips_approvals and not route.session.in_use
        if unrestricted and not (parcel.released or self.host.settings.wake_unrestricted):
            return held_unrestricted(parcel)
        if route.endpoint and route.hosted:
            return await self._queue_at_host(parcel, route.endpoint, route.hosted)
        assert route.window
        return await self._run_command(parcel, route.window, route.session)

    async def confirm(self, parcel: Parcel) -> Outcome:
        # Asked before the record is read: a turn that ends in between has still written it.
        pending = await self._pending(parcel)
        log, sought = self._store.events(parcel.session_id), parcel.message_id.encode()
        events = await to_thread.run_sync(transcripts.since, log, int(parcel.mark), sought)
        if store.holds_message(events.records, parcel.opening):
            return Outcome(Verdict.SEEN, "it is in the session's own record")
        return pending or Outcome(Verdict.POSSIBLY_SENT, "it is not in the session's record; is Copilot signed in?")

    async def rename(self, provider: str, session_id: str, name: str) -> str:
        route, title = await self._route(session_id), one_line(name)
        with contextlib.suppress(OSError, RpcError, BridgeLost, BridgeError):
            if route and route.endpoint and route.hosted and not route.hosted.side_chat:
                async with agent_host.connected(route.endpoint) as client:
                    await client.state_of(route.hosted.session)
                    await client.dispatch(route.hosted.session, {"type": "session/titleChanged", "title": title})
            elif route and route.window:
                await route.window.bridge.call("rename", {"id": session_id, "title": title})
            else:
                raise ConnectionError
            with anyio.fail_after(10):
                while not (now := await self.probe(session_id)) or now.title != title:
                    await anyio.sleep(0.05)
            return title
        hint = "Check that VS Code is open. `axiowl registry alias` gives the session a name of your own."
        raise AxiOwlError("provider_failed", "VS Code did not retitle the session.", hint)

    async def _queue_at_host(self, parcel: Parcel, endpoint: agent_host.Endpoint, hosted: Hosted) -> Outcome:
        """A queued message starts a turn at once if the chat is idle, and cannot break into one that has just begun."""
        message = {"text": parcel.text, "origin": {"kind": "user"}}
        action = {"type": "chat/pendingMessageSet", "kind": "queued", "id": parcel.message_id, "message": message}
        on_failure = Verdict.NOT_SENT
        try:
            async with agent_host.connected(endpoint) as client:
                chat = await _chat_of(client, hosted)
                state = await client.state_of(chat)
                if any(state.get(key) for key in ("activeTurn", "queuedMessages", "steeringMessage")):
                    return Outcome(Verdict.NOT_SENT, _BUSY, retry_in=1)
                if _is_stalled(state):
                    return Outcome(Verdict.NOT_SENT, _STALLED)
                await self._begin(parcel, _AGENT_HOST)
                on_failure = Verdict.POSSIBLY_SENT
                if await client.dispatch(chat, action):
                    return Outcome(Verdict.ACCEPTED, "VS Code's agent host took it")
                return Outcome(Verdict.REFUSED, "VS Code's agent host rejected it; the chat may be archived")
        except (OSError, RpcError):
            return Outcome(on_failure, _NO_ANSWER)

    async def _run_command(self, parcel: Parcel, window: Window, session: store.Session) -> Outcome:
        async def run() -> None:
            try:
                with contextlib.suppress(BridgeLost, BridgeError):
                    params = {"id": parcel.session_id, "text": parcel.text}
                    await window.bridge.call("prompt", params, timeout=self.host.settings.delivery_handoff_timeout)
            finally:
                del self._commands[parcel.session_id]
                self.host.nudge(parcel.session_id)

        if parcel.session_id in self._commands or await to_thread.run_sync(self._is_in_turn, session):
            return Outcome(Verdict.NOT_SENT, _BUSY, retry_in=1)
        try:
            offered = (await window.bridge.call("offers"))["prompt"]
        except (BridgeLost, BridgeError):
            return Outcome(Verdict.NOT_SENT, "the VS Code window does not answer")
        if not offered:
            return Outcome(Verdict.NOT_SENT, "this VS Code cannot prompt the session until its user opens it there")
        await self._begin(parcel, _COMMAND)
        self._commands[parcel.session_id] = parcel.message_id
        self.host.spawn(run)
        return Outcome(Verdict.ACCEPTED, "VS Code is running it in the background")

    async def _begin(self, parcel: Parcel, method: str) -> None:
        await parcel.begin(method, str(transcripts.size(self._store.events(parcel.session_id))))

    async def _pending(self, parcel: Parcel) -> Outcome | None:
        """What to say of a message that VS Code still has in hand."""
        if self._commands.get(parcel.session_id) == parcel.message_id:
            return Outcome(Verdict.ACCEPTED, "VS Code is running it in the background")
        route = await self._route(parcel.session_id)
        if not (route and route.endpoint and route.hosted):
            return None
        with contextlib.suppress(OSError, RpcError):
            async with agent_host.connected(route.endpoint) as client:
                state = await client.state_of(await _chat_of(client, route.hosted))
            is_queued = any(value_at(each, "id") == parcel.message_id for each in state.get("queuedMessages") or ())
            if is_queued and _is_stalled(state):
                return Outcome(Verdict.HELD_BY_PROVIDER, _STALLED)
            if is_queued or text_at(state, "activeTurn", "message", "text") == parcel.text:
                return Outcome(Verdict.ACCEPTED, "VS Code's agent host took it")
        return None

    async def _route(self, session_id: str) -> _Route | None:
        await self.windows.settle()
        routes = await to_thread.run_sync(lambda: self._routes(filter(None, [self._store.session(session_id)])))
        return routes[0] if routes else None

    def _routes(self, sessions: Iterable[store.Session]) -> list[_Route]:
        roots = [root for root in self.windows.roots() if (root / "agentSessionData").is_dir()]
        endpoints = {root: agent_host.endpoint_of(root) for root in roots}

        def route(session: store.Session) -> _Route:
            if hosted := self._notes.find(roots, session.session_id):
                return _Route(session, hosted, endpoints[hosted.root], None)
            if session.client_name != "vscode":
                return _Route(session, None, None, None)
            running = (each for each in self.windows.open if self._lock(session.session_id, each.bridge.pid).exists())
            return _Route(session, None, None, next(running, None) or self.windows.on_folder(session.folder))

        return [route(session) for session in sessions if session.is_editors]

    def _is_open_elsewhere(self, route: _Route) -> bool:
        """Copilot lets a second program write to an open session, and the first never learns of it."""
        runner = route.endpoint or (route.window and route.window.bridge)
        if not route.session.in_use or not runner:
            return False
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(runner.pid)
            return not self._is_locked_by(route.session.session_id, [process, *process.children(recursive=True)])
        return True

    def _is_locked_by(self, session_id: str, processes: Iterable[psutil.Process]) -> bool:
        return any(self._lock(session_id, process.pid).exists() for process in processes)

    def _lock(self, session_id: str, pid: int) -> Path:
        return Path(self._store.events(session_id)).with_name(f"inuse.{pid}.lock")

    def _is_in_turn(self, session: store.Session) -> bool:
        kinds = (text_at(event, "type") for event in transcripts.latest(self._store.events(session.session_id)))
        return session.in_use and next((_TURN_EVENTS[kind] for kind in kinds if kind in _TURN_EVENTS), False)


def _sight(route: _Route) -> Sighting:
    session = route.session
    found = Sighting(
        PROVIDER, session.session_id, (route.hosted and route.hosted.title) or session.title, session.folder
    )
    if route.endpoint or route.window:
        return found._replace(reach=Reach.WAKES_NOW if session.in_use else Reach.ON_RESUME, is_open=session.in_use)
    return found._replace(waits_for=_CLOSED)


async def _chat_of(client: agent_host.Client, hosted: Hosted) -> str:
    main = text_at(await client.state_of(hosted.session), "defaultChat")
    return hosted.side_chat or main


def _is_stalled(chat: Json) -> bool:
    match chat:
        case {"turns": [*_, {"state": "error", "responseParts": [*parts]}]} if not chat.get("activeTurn"):
            return any(value_at(part, "resumable") for part in parts)
    return False
