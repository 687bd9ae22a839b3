"""OpenCode: a plugin delivers to a session that a running program has, and `opencode run` to a closed one."""

import os
import time
from functools import partial
from typing import ClassVar

import anyio
import psutil
from anyio.to_thread import run_sync

from axiowl.errors import AxiOwlError
from axiowl.model import Json, Reach, Sighting
from axiowl.providers import bridge_delivery, headless, resumes, transcripts
from axiowl.providers.base import Edge, EdgeHost, Outcome, Parcel, Rating, Support, ToolCall, Verdict
from axiowl.providers.bridge import Bridge, BridgeError, BridgeLost
from axiowl.providers.bridge_delivery import Stranger, find_strangers, instance_of
from axiowl.providers.opencode import program, setup
from axiowl.providers.opencode.hosts import Hosts, Route
from axiowl.providers.opencode.store import Session, Store
from axiowl.providers.steps import Step, Wiring

PROVIDER = "opencode_cli"
_PLUGIN = "plugin"
_STAMP = "axiowl_call"
_UNDONE = "its user has undone turns that a message would delete for good, so it waits for their next turn or /redo"
_CLEARED = "its user cleared this conversation, so mail for it is held"
_AS_IT_WAS = "which resumes it with whatever permissions that agent has"
_VOUCH_SECONDS = 5.0
"""A call may be what started the broker, and then arrives before the plugin has dialled."""
_CLOCK_SLACK_MS = 3_600_000


class OpenCodeEdge(Edge):
    support: ClassVar = {PROVIDER: Support._make([Rating.SUPPORTED] * 7 + ["1.19.5"])}
    methods = (_PLUGIN, resumes.METHOD)
    programs = ("opencode",)
    home_variables = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "OPENCODE_DB", "OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR")
    shell_variables = (setup.SESSION_VARIABLE,)
    session_variables = ("OPENCODE", "OPENCODE_PID")
    restart_advice = "Restart running copies of OpenCode (`opencode --continue`) so that they load the plugin."

    def __init__(self, host: EdgeHost) -> None:
        super().__init__(host)
        self._resumes = resumes.Resumes(host, "opencode", program.session_in)
        self._redial = bridge_delivery.Redial()
        self._hosts = Hosts()
        self._cleared = setup.cleared_folder(host.root)

    @property
    def _store(self) -> Store:
        return Store(self.home, self.host.environment())

    async def discover(self) -> list[Sighting]:
        sessions = await run_sync(self._store.sessions)
        strangers = await self._strangers() if sessions else []
        return [self._sighting(found, self._hosts.route(found, strangers)) for found in sessions]

    async def probe(self, session_id: str) -> Sighting | None:
        found = await run_sync(self._store.session, session_id)
        return self._sighting(found, await self._route(found)) if found else None

    async def deliver(self, parcel: Parcel) -> Outcome:
        if not (found := await run_sync(self._store.session, parcel.session_id)):
            return Outcome(Verdict.REFUSED, "OpenCode has no such session, or it is a subagent's")
        route = await self._route(found)
        if route.plugin and not parcel.released and self._is_cleared(found, route):
            how = f"run `axiowl release {parcel.message_id}` to have it run unseen, with all that the session may do"
            return Outcome(Verdict.HELD, f"{_CLEARED}. Its user can open it, or {how}")
        if waits_for := self._waits_for(found, route):
            return Outcome(Verdict.NOT_SENT, waits_for)
        if parcel.method not in ("", _PLUGIN if route.plugin else resumes.METHOD):
            now = "a running OpenCode has the session" if route.plugin else "the session is closed"
            return Outcome(Verdict.NOT_SENT, f"{now}, so the method {parcel.method} cannot reach it")
        settings = await run_sync(self._store.settings_of, found)
        if not route.plugin:
            return await self._resume(parcel, found, settings)
        await parcel.begin(_PLUGIN, f"{instance_of(route.plugin)} {route.plugin.pid} {time.time_ns() // 1_000_000}")
        target = {"session": found.session_id, "folder": found.folder, "settings": settings}
        accepted = "OpenCode took it" if route.is_shown else "OpenCode took it, and may run it off screen"
        return await bridge_delivery.hand_over(parcel, route.plugin, target, accepted)

    async def confirm(self, parcel: Parcel) -> Outcome:
        is_seen = partial(self._store.holds_message, parcel.session_id, parcel.message_id, parcel.opening)
        if parcel.method != _PLUGIN:
            return await self._resumes.confirm(parcel, is_seen)
        instance, pid, began = parcel.mark.split()
        # Asked first: a process that ends in between has still written. Its pid may be one of another namespace.
        has_ended = not psutil.pid_exists(int(pid)) and all(bridge.pid != int(pid) for bridge in self._hosts.bridges)
        if await run_sync(is_seen, int(began) - _CLOCK_SLACK_MS):
            return resumes.SEEN
        if has_ended:  # OpenCode stores a message before any model reads it
            return Outcome(Verdict.NOT_SENT, "OpenCode ended before it stored the message")
        return await bridge_delivery.trace(parcel, self._hosts.bridges, instance)

    async def identify(self, call: ToolCall) -> Sighting | None:
        if call.client_name != "opencode":
            return None
        vouched = await self._vouched(call)
        if not (found := await run_sync(self._store.root_of, vouched) if vouched else None):
            hint = "Call the tools of the MCP server named axiowl. If they are missing, run `axiowl setup` and restart."
            raise AxiOwlError("sender_unresolved", "AxiOwl's plugin in OpenCode did not vouch for this call.", hint)
        return self._sighting(found, self._hosts.route(found))

    async def create(self, provider: str, name: str, folder: str, greeting: str) -> Sighting | None:
        """Not with `opencode run --title`, which stores lasting deny rules on the session."""
        folder = os.path.realpath(folder)
        if plugins := self._hosts.in_folder(folder):
            made = await _ask(plugins[0], "create", {"title": name})
        else:
            made = await self._request(folder, "POST", "/session", {"title": name})
        return await self.probe(transcripts.text_at(made, "id"))

    async def rename(self, provider: str, session_id: str, name: str) -> str:
        if not (found := await run_sync(self._store.session, session_id)):
            raise AxiOwlError("provider_failed", "OpenCode has no such session.", "Run `axiowl discover`.")
        if plugin := (await self._route(found)).plugin:
            renamed = await _ask(plugin, "rename", {"session": session_id, "title": name})
        else:
            renamed = await self._request(found.folder, "PATCH", f"/session/{session_id}", {"title": name})
        return transcripts.text_at(renamed, "title")

    async def serve_bridge(self, bridge: Bridge) -> None:
        self._hosts.bridges[bridge] = time.monotonic()
        try:
            self.host.nudge()
            async for event in bridge:
                if event.name == "state":
                    before = _in_focus(bridge.info)
                    bridge.info.update(event.params)
                    # The last that ran too: a turn may have failed before it was ever reported busy.
                    for session_id in {*before, *_in_focus(bridge.info), *bridge.info.get("ran", [])[-1:]}:
                        self.host.nudge(session_id)
                elif event.name == "typed" and bridge.info.get("kind") != "one_shot":
                    await self.host.user_turn(str(event.params.get("session")))
        finally:
            del self._hosts.bridges[bridge]
            self.host.nudge()

    def setup_steps(self, wiring: Wiring) -> list[Step]:
        return setup.steps(self.home, self.host.environment(), wiring)

    async def _strangers(self) -> list[Stranger]:
        strangers = await run_sync(find_strangers, "opencode", self._hosts.pids)
        pids = {stranger.pid for stranger in strangers}
        await self._redial.wait(lambda: pids <= self._hosts.pids and self._hosts.are_whole())
        return strangers

    async def _route(self, session: Session) -> Route:
        """Looking through all processes is slow, and a session on screen needs none of it."""
        route = self._hosts.route(session)
        return route if route.plugin and route.is_shown else self._hosts.route(session, await self._strangers())

    def _waits_for(self, session: Session, route: Route) -> str:
        if self._resumes.turns.is_running(session.session_id):
            return headless.BUSY
        return route.waits_for or (_UNDONE if session.has_undone else "")

    def _is_cleared(self, session: Session, route: Route) -> bool:
        """Another terminal may still be showing what one has cleared."""
        return not route.is_shown and (self._cleared / session.session_id).exists()

    def _sighting(self, session: Session, route: Route) -> Sighting:
        if self._is_cleared(session, route):
            return Sighting(
                PROVIDER, session.session_id, session.title, session.folder, Reach.ON_RESUME, False, _CLEARED
            )
        reach = Reach.NEXT_TURN if session.has_undone else Reach.WAKES_NOW if route.plugin else Reach.ON_RESUME
        waits_for = self._waits_for(session, route) or ("" if route.plugin else resumes.WILL_RESUME)
        return Sighting(PROVIDER, session.session_id, session.title, session.folder, reach, route.is_open, waits_for)

    async def _resume(self, parcel: Parcel, session: Session, settings: Json) -> Outcome:
        if obstacle := self._resumes.turns.obstacle(session.session_id):
            return Outcome(Verdict.NOT_SENT, obstacle)
        path, rules = self.host.program(), list[Json]()
        if path and os.path.isdir(session.folder):
            known = await program.rules_of(path, self.host.environment(), session, settings.get("agent", ""))
            if known is None:  # `run` would fall back to the default agent, which may be allowed more
                why = "OpenCode cannot load the session's agent. Its user can open the session, or repair the config"
                return Outcome(Verdict.HELD, f"{why} and run `axiowl release {parcel.message_id}`, {_AS_IT_WAS}")
            if await self._route(session) != Route():
                return Outcome(Verdict.NOT_SENT, "the session is being opened", retry_in=0)
            rules = known
        arguments, unrestricted = program.resume_arguments(session, settings), program.is_unrestricted(rules)
        was_left = session.is_archived or self._is_cleared(session, Route())
        resume = resumes.Resume(arguments, session.folder, parcel.text.encode(), unrestricted, was_left)
        is_seen = partial(self._store.holds_message, session.session_id, parcel.message_id, parcel.opening)
        return await self._resumes.deliver(parcel, path, resume, is_seen)

    async def _vouched(self, call: ToolCall) -> str:
        """The session that the caller's own OpenCode says is making this very call; empty if it says none is."""
        if not isinstance(stamp := call.arguments.get(_STAMP), str):
            return ""
        family, asked = {process.pid for process in call.caller.ancestors}, set[Bridge]()
        with anyio.move_on_after(_VOUCH_SECONDS):
            while True:
                for plugin in self._hosts.of_kind("terminal", "server", "one_shot"):
                    if plugin.pid in family and plugin not in asked:
                        asked.add(plugin)
                        if running := await _ask(plugin, "vouch", {"stamp": stamp}):
                            is_same = (running.get("tool"), running.get("arguments")) == (call.tool, call.arguments)
                            return transcripts.text_at(running, "session") if is_same else ""
                if asked and self._redial.is_over:
                    break
                await anyio.sleep(0.02)
        return ""

    async def _request(self, folder: str, method: str, path: str, body: Json) -> Json:
        if not (opencode := self.host.program()):
            raise AxiOwlError("provider_failed", "opencode is not installed.", "Install it, then run `axiowl setup`.")
        return await program.request(opencode, self.host.environment(), folder, method, path, body)


async def _ask(plugin: Bridge, method: str, params: Json) -> Json:
    try:
        return await plugin.call(method, params)
    except (BridgeLost, BridgeError) as error:
        message = f"OpenCode could not {method}: {error}."
        raise AxiOwlError("provider_failed", message, "Look in OpenCode before you try again.") from error


def _in_focus(info: Json) -> list[str]:
    return [*info.get("busy", ()), *filter(None, [info.get("shown")])]
