"""GitHub Copilot CLI: an extension delivers to an open session, and a headless resume to a closed one.

Copilot does not refuse to resume a session that is open; the terminal would then never learn of the turn. So a
session that may be open is reached through its extension or not at all.
"""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from anyio.to_thread import run_sync

from axiowl.errors import AxiOwlError
from axiowl.model import Json, Reach, Sighting
from axiowl.providers import bridge_delivery, headless, resumes, transcripts
from axiowl.providers.base import Edge, EdgeHost, Outcome, Parcel, Rating, Support, ToolCall, Verdict
from axiowl.providers.bridge import Bridge, BridgeError, BridgeLost
from axiowl.providers.bridge_delivery import BUSY, find_strangers, instance_of
from axiowl.providers.copilot import setup, store
from axiowl.providers.copilot.store import Session, Store
from axiowl.providers.session_ids import is_plain_id
from axiowl.providers.steps import Step, Wiring

PROVIDER = "copilot_cli"
_EXTENSION = "extension"
_NO_EXTENSION = "the session is open without AxiOwl's extension: answer Copilot's trust prompt, or restart it"
_CLEARED = "its user cleared this conversation, so mail for it is held"
_HEADLESS = ("--output-format", "json")
_NAME_CHARACTERS = 100
_EXTENSION_START_SECONDS = 15.0
_OWN_PROVIDER = "COPILOT_PROVIDER_BASE_URL"
_MAY_MOVE = (
    "the session last used a model provider of its user's own, and a resume might send it to GitHub's "
    f"unless `axiowl setup` is first run with {_OWN_PROVIDER} set"
)
_MODEL_VARIABLES = (
    "COPILOT_OFFLINE",
    "COPILOT_MODEL",
    _OWN_PROVIDER,
    *(f"COPILOT_PROVIDER_{name}" for name in ("TYPE", "WIRE_API", "WIRE_MODEL", "MODEL_ID", "AZURE_API_VERSION")),
)
"""Where a resumed conversation goes. Copilot hides these from its MCP servers, one of which may start the broker."""


class CopilotEdge(Edge):
    support: ClassVar = {PROVIDER: Support._make([Rating.SUPPORTED] * 7 + ["1.0.102"])}
    methods = (_EXTENSION, resumes.METHOD)
    programs = ("copilot",)
    home_variables = (store.HOME_VARIABLE, *_MODEL_VARIABLES)
    shell_variables = (store.SESSION_VARIABLE,)
    # With COPILOT_ALLOW_ALL from whoever started the broker, every resumed session would run without approvals.
    session_variables = ("COPILOT_CLI", "COPILOT_LOADER_PID", "COPILOT_ALLOW_ALL", "COPILOT_ASSISTED_APPROVAL")
    restart_advice = "Restart open Copilot CLI sessions (`copilot --resume`) so that they load the extension."

    def __init__(self, host: EdgeHost) -> None:
        super().__init__(host)
        self._resumes = resumes.Resumes(host, "copilot", _session_in)
        self._redial = bridge_delivery.Redial()
        self._bridges: dict[str, list[Bridge]] = {}
        """By session. Each one's `info` is kept up to date."""
        self._renaming: set[str] = set()
        self._known_store = Store(Path())

    @property
    def _store(self) -> Store:
        if (folder := store.folder_of(self.home, self.host.environment())) != self._known_store.folder:
            self._known_store = Store(folder)
        return self._known_store

    async def discover(self) -> list[Sighting]:
        sessions = await self._settled(
            [found for found in await run_sync(self._store.sessions) if not found.is_editors]
        )
        cleared = {marker.name for marker in setup.cleared_folder(self.host.root).glob("*")}
        return [self._sighting(found, found.session_id in cleared) for found in sessions]

    async def probe(self, session_id: str) -> Sighting | None:
        found = await self._session(session_id)
        return self._sighting(found, self._cleared(session_id).exists()) if found and not found.is_editors else None

    async def deliver(self, parcel: Parcel) -> Outcome:
        if not (found := await self._session(parcel.session_id)):
            return Outcome(Verdict.REFUSED, "Copilot has no such session")
        if self._resumes.turns.is_running(found.session_id) or found.session_id in self._renaming:
            return Outcome(Verdict.NOT_SENT, headless.BUSY)
        if bridge := self._bridge(found.session_id):
            if parcel.method == resumes.METHOD:
                return Outcome(Verdict.NOT_SENT, "the session is open, and is not resumed headless until it closes")
            if bridge.info.get("busy") and await _is_still_busy(bridge):
                return Outcome(Verdict.NOT_SENT, BUSY)
            offset = transcripts.size(self._store.events(found.session_id))
            await parcel.begin(_EXTENSION, f"{instance_of(bridge)} {offset}")
            return await bridge_delivery.hand_over(parcel, bridge, {}, "Copilot took it")
        if found.in_use:
            return Outcome(Verdict.NOT_SENT, _NO_EXTENSION)
        if parcel.method == _EXTENSION:
            return Outcome(Verdict.NOT_SENT, "the session is closed, and the extension runs only in an open one")
        return await self._resume(parcel, found)

    async def confirm(self, parcel: Parcel) -> Outcome:
        if parcel.method != _EXTENSION:
            return await self._resumes.confirm(parcel, self._watcher(parcel))
        instance, offset = parcel.mark.split()
        log = await run_sync(transcripts.since, self._store.events(parcel.session_id), int(offset))
        if store.holds_message(log.records, parcel.opening):
            return resumes.SEEN
        # The log lags by about 0.1 s, so only an orderly end proves that nothing is missing from it.
        ends = (event["type"] for event in log.records if event.get("type") in ("session.shutdown", "session.resume"))
        if next(ends, None) == "session.shutdown":
            return Outcome(Verdict.NOT_SENT, "Copilot closed the session before it read the message")
        return await bridge_delivery.trace(parcel, self._bridges.get(parcel.session_id, []), instance)

    async def identify(self, call: ToolCall) -> Sighting | None:
        """Each session has an MCP server of its own, which its subagents share."""
        if call.client_name != "copilot-cli":
            return None
        if not is_plain_id(session_id := call.caller.env.get(store.SESSION_VARIABLE, "")):
            raise AxiOwlError("sender_unresolved", "Copilot did not name the calling session.", "Update Copilot CLI.")
        found = await run_sync(self._store.session, session_id)
        if found and found.is_editors:
            return None
        return self._sighting(found, False) if found else Sighting(PROVIDER, session_id)

    async def create(self, provider: str, name: str, folder: str, greeting: str) -> Sighting | None:
        """The name is set afterwards: `--name` refuses quotes, and a Windows shim would expand it."""
        _check_name(name)
        if not (
            session_id := await self._resumes.first_turn(self.host.program(), _HEADLESS, folder, greeting.encode())
        ):
            return None
        await self.rename(provider, session_id, name)
        return await self.probe(session_id)

    async def rename(self, provider: str, session_id: str, name: str) -> str:
        _check_name(name)
        if not (found := await self._session(session_id)):
            raise AxiOwlError("provider_failed", "Copilot has no such session.", "Run `axiowl discover`.")
        if bridge := self._bridge(session_id):
            try:
                await bridge.call("rename", {"name": name})
            except (BridgeLost, BridgeError) as error:
                raise _not_renamed(session_id, str(error)) from error
        elif found.in_use or self._resumes.turns.is_running(session_id) or session_id in self._renaming:
            raise _not_renamed(session_id, "a program without AxiOwl's extension has it open")
        else:
            await self._rename_closed(session_id, name)
        renamed = await run_sync(self._store.session, session_id)
        return renamed.title if renamed else name

    async def serve_bridge(self, bridge: Bridge) -> None:
        if not is_plain_id(session_id := str(bridge.info.get("session"))):
            return
        self._bridges.setdefault(session_id, []).append(bridge)
        try:
            is_ours = self._resumes.turns.is_running(session_id) or session_id in self._renaming
            if not is_ours:
                self._cleared(session_id).unlink(missing_ok=True)
            self.host.nudge(session_id)
            async for event in bridge:
                if event.name == "typed":
                    await self.host.user_turn(session_id)
                elif event.name == "state":
                    bridge.info.update(event.params)
                    self.host.nudge(session_id)
        finally:
            self._bridges[session_id].remove(bridge)
            if not self._bridges[session_id]:
                del self._bridges[session_id]
            self.host.nudge(session_id)

    def setup_steps(self, wiring: Wiring) -> list[Step]:
        return setup.steps(self._store.folder, wiring)

    async def _session(self, session_id: str) -> Session | None:
        found = await run_sync(self._store.session, session_id)
        return (await self._settled([found]))[0] if found else None

    async def _settled(self, sessions: list[Session]) -> list[Session]:
        """With `in_use` true also for each that a terminal has, or may have, resumed and not yet locked."""

        def unclaimed() -> list[Session]:
            return [each for each in sessions if (each.in_use or each.opened_at) and not self._bridge(each.session_id)]

        await self._redial.wait(lambda: not unclaimed())
        doubted: set[str] = set()
        if unlocked := [each for each in unclaimed() if not each.in_use]:
            # A Copilot with an extension connected for one session connects one for each, once it has started it.
            is_new = any(time.time() - each.opened_at < _EXTENSION_START_SECONDS for each in unlocked)
            hosts = {bridge.info.get("host", bridge.pid) for each in self._bridges.values() for bridge in each}
            strangers = await run_sync(find_strangers, "copilot", () if is_new else hosts)
            oldest = min((stranger.started for stranger in strangers), default=math.inf)
            doubted = {each.session_id for each in unlocked if oldest < each.opened_at + 1}
        return [
            each._replace(in_use=True) if each.session_id in doubted or self._bridge(each.session_id) else each
            for each in sessions
        ]

    def _bridge(self, session_id: str) -> Bridge | None:
        """The first: a later one is a headless run that someone started beside the terminal."""
        return next((bridge for bridge in self._bridges.get(session_id, []) if not bridge.closed), None)

    def _cleared(self, session_id: str) -> Path:
        return setup.cleared_folder(self.host.root) / session_id

    def _sighting(self, found: Session, is_cleared: bool) -> Sighting:
        seen = Sighting(PROVIDER, found.session_id, found.title, found.folder, Reach.ON_RESUME)
        if not found.in_use or found.session_id in self._renaming:
            return seen._replace(waits_for=_CLEARED if is_cleared else resumes.WILL_RESUME)
        if bridge := self._bridge(found.session_id):
            seen = seen._replace(reach=Reach.WAKES_NOW, waits_for=BUSY if bridge.info.get("busy") else "")
        else:
            seen = seen._replace(waits_for=_NO_EXTENSION)
        return self._resumes.seen_as(seen._replace(is_open=True))

    async def _resume(self, parcel: Parcel, found: Session) -> Outcome:
        goes_to_github = _OWN_PROVIDER not in self.host.environment()
        may_move = goes_to_github and await run_sync(self._store.used_own_provider, found.session_id)
        # Not --session-id, which would make a new session of a wrong id. Copilot restores the mode by itself, and
        # never carries allow-all over to a resume.
        arguments = [f"--resume={found.session_id}", *_HEADLESS]
        was_left = self._cleared(found.session_id).exists()
        resume = resumes.Resume(
            arguments, found.folder, parcel.text.encode(), False, was_left, _MAY_MOVE if may_move else ""
        )
        return await self._resumes.deliver(parcel, self.host.program(), resume, self._watcher(parcel))

    def _watcher(self, parcel: Parcel) -> Callable[[], bool]:
        """Says whether the log holds the message, reading each part of it only once."""
        path, offset, is_seen = self._store.events(parcel.session_id), 0, False

        def look() -> bool:
            nonlocal offset, is_seen
            events, offset = transcripts.since(path, offset, parcel.message_id.encode())
            is_seen = is_seen or store.holds_message(events, parcel.opening)
            return is_seen

        return look

    async def _rename_closed(self, session_id: str, name: str) -> None:
        from axiowl.providers import rpc  # it loads websockets, which nothing else here needs
        from axiowl.providers.copilot import server

        if not (program := self.host.program()):
            raise _not_renamed(session_id, "copilot is not installed")
        self._renaming.add(session_id)
        try:
            await server.rename(program, self.host.environment(), session_id, name)
        except (OSError, rpc.RpcError) as error:
            raise _not_renamed(session_id, str(error)) from error
        finally:
            self._renaming.discard(session_id)
            self.host.nudge(session_id)


async def _is_still_busy(bridge: Bridge) -> bool:
    """Asked on each retry, so that a missed event cannot keep mail waiting."""
    try:
        bridge.info.update(await bridge.call("state"))
    except (BridgeLost, BridgeError):
        return True
    return bool(bridge.info.get("busy"))


def _session_in(event: Json) -> str:
    return transcripts.text_at(event, "sessionId") if event.get("type") == "result" else ""


def _check_name(name: str) -> None:
    if len(name) > _NAME_CHARACTERS:
        raise AxiOwlError("bad_request", f"Copilot takes names of up to {_NAME_CHARACTERS} characters.", "Shorten it.")


def _not_renamed(session_id: str, why: str) -> AxiOwlError:
    hint = "Type /rename in that session, or use `axiowl registry alias`."
    return AxiOwlError("provider_failed", f"Copilot session {session_id} was not renamed: {why}.", hint)
