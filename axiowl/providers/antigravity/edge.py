"""The Antigravity app, its IDE and agy. Identity and transcripts were run against the harness in Google's SDK 0.1.22;
the three programs themselves need an account, and the rest was written from their docs and others' reports.
"""

import json
import os
import sys
from functools import cache, partial
from pathlib import PurePath
from typing import ClassVar

from anyio.to_thread import run_sync

from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.model import Json, Reach, Sighting
from axiowl.providers import hook_delivery, ledger, processes, resumes
from axiowl.providers.antigravity import setup, sidecars, store
from axiowl.providers.antigravity.store import Conversation, Store
from axiowl.providers.base import (
    Edge,
    EdgeHost,
    Finding,
    HookCall,
    Outcome,
    Parcel,
    Rating,
    Support,
    ToolCall,
    Verdict,
)
from axiowl.providers.bridge import Bridge
from axiowl.providers.hook_delivery import NEXT_TURN, WAIT_FOR_HOOK, HookDelivery
from axiowl.providers.resumes import NO_TRACE, SEEN, WILL_RESUME, Resume, Resumes
from axiowl.providers.session_ids import is_plain_id
from axiowl.providers.steps import Step, Wiring
from axiowl.providers.terminals import Terminals
from axiowl.providers.transcripts import text_at

APP, CLI = "antigravity", "antigravity_cli"
_META = "antigravity.google/"
_BUSY = "the conversation is busy"
_APP_CLOSED = "the Antigravity app is closed, or has not started AxiOwl's sidecar"
_FROM_SDK = "a script runs this conversation through the SDK; it gets mail only by calling axiowl_read_inbox"
_PRINT = ("--input-format", "stream-json", "--output-format", "stream-json", "--print=")
"""The only form in which agy reads a prompt from standard input. A bare `-p` would take the next word as one."""
_REAL, _FAKE, _NO = Rating.SUPPORTED, Rating.EXPERIMENTAL, Rating.UNSUPPORTED
_DEEPEST_SUBAGENT = 8
_store_at = cache(Store)


class AntigravityEdge(Edge):
    support: ClassVar = dict.fromkeys((APP, CLI), Support(_FAKE, _FAKE, _REAL, _REAL, _FAKE, _NO, _FAKE))
    methods = (sidecars.METHOD, hook_delivery.METHOD, resumes.METHOD)
    programs = ("agy",)
    shell_variables = ("ANTIGRAVITY_CONVERSATION_ID",)
    session_variables = tuple(
        f"ANTIGRAVITY_{name}"
        for name in ("AGENT", "AGENTAPI_EXE", "APP_DATA_DIR", "CSRF_TOKEN", "LS_ADDRESS", "LS_VERSION", "PROJECT_ID",
                     "SOURCE_METADATA", "TRAJECTORY_ID")
    )  # fmt: skip
    # The harness silently cuts a system message at about 49,000 bytes, and both agentapi and the Stop hook make one.
    # On Windows agentapi's text must also fit, quoted, in a command line of 32,767 characters.
    max_text_bytes = 16_000 if sys.platform == "win32" else 48_000
    restart_advice = (
        "Restart Antigravity and any open agy, so that they load the MCP server. "
        "The app asks once before each AxiOwl tool: choose to always allow it."
    )

    def __init__(self, host: EdgeHost) -> None:
        super().__init__(host)
        self._hooks = HookDelivery(host)
        self._sidecars = sidecars.Sidecars(host)
        self._terminals = Terminals(host, "agy", store.HELD_WHILE_OPEN)
        self._resumes = Resumes(host, "agy", _conversation_in)
        self._just_handed: set[str] = set()
        """Conversations whose next model call answers a message. A second one waits for the call after."""

    @property
    def _store(self) -> Store:
        return _store_at(self.home / ".gemini")

    async def discover(self) -> list[Sighting]:
        found = await run_sync(lambda: self._sightings(self._store.conversations()))
        return [self._resumes.seen_as(each) if each.is_open else each for each in found]

    async def probe(self, session_id: str) -> Sighting | None:
        found = await self._look(session_id)
        return found[1] if found else None

    async def _look(self, session_id: str) -> tuple[Conversation, Sighting] | None:
        if not (conversation := await run_sync(self._store.find, session_id)) or conversation.parent:
            return None
        (found,) = await run_sync(self._sightings, [conversation])
        return conversation, self._resumes.seen_as(found)

    def _sightings(self, conversations: list[Conversation]) -> list[Sighting]:
        surfaces = {conversation.surface for conversation in conversations}
        in_terminals = self._terminals.open_sessions() if store.CLI in surfaces else set()
        app_since = self._sidecars.open_since() if store.APP in surfaces else None
        return [self._sighting(each, each.id in in_terminals, app_since) for each in conversations]

    def _sighting(self, conversation: Conversation, in_terminal: bool, app_since: float | None) -> Sighting:
        provider = CLI if conversation.surface == store.CLI else APP
        seen = partial(Sighting, provider, conversation.id, conversation.title, conversation.folder)
        if conversation.is_from_sdk:
            return seen(Reach.PULL_ONLY, False, _FROM_SDK)
        if provider == CLI and not in_terminal:
            return seen(Reach.ON_RESUME, False, WILL_RESUME)
        if conversation.surface != store.APP:
            return seen(Reach.NEXT_TURN, in_terminal, _BUSY if conversation.running else NEXT_TURN)
        if app_since is None:
            return seen(Reach.NEXT_TURN, False, _APP_CLOSED)
        # A turn whose last step is older than the sidecar was cut off with an earlier app.
        stamp = conversation.running and files.stamp(self._store.transcript(conversation))
        return seen(Reach.WAKES_NOW, True, _BUSY if stamp and stamp[1] / 1e9 > app_since else "")

    async def deliver(self, parcel: Parcel) -> Outcome:
        if outcome := await self._hooks.deliver(parcel):
            return outcome
        if not (found := await self._look(parcel.session_id)):
            return Outcome(Verdict.REFUSED, "Antigravity has no root conversation with this id")
        conversation, now = found
        own = {store.APP: sidecars.METHOD, store.CLI: resumes.METHOD}.get(conversation.surface)
        if parcel.method not in ("", hook_delivery.METHOD, own):
            return Outcome(Verdict.REFUSED, f"{conversation.surface} has no method {parcel.method}")
        if parcel.method == hook_delivery.METHOD:
            return Outcome(Verdict.NOT_SENT, NEXT_TURN, WAIT_FOR_HOOK)
        if now.reach is Reach.ON_RESUME:
            return await self._resume(parcel, conversation)
        if now.waits_for:  # a turn that its user cancels runs no Stop hook, so a busy one is also polled
            return Outcome(Verdict.NOT_SENT, now.waits_for, None if now.reach is Reach.WAKES_NOW else WAIT_FOR_HOOK)
        self._just_handed.add(parcel.session_id)
        return await self._sidecars.deliver(parcel)

    async def _resume(self, parcel: Parcel, conversation: Conversation) -> Outcome:
        if not self._store.can_resume(conversation):
            return Outcome(Verdict.REFUSED, "agy no longer has this conversation's file, and would start a new one")
        # A project's own permission rules apply only when it is named.
        has_project = is_plain_id(conversation.project) and conversation.project != "default-cli-project"
        resume = Resume(
            ["--conversation", conversation.id, *(["--project", conversation.project] if has_project else []), *_PRINT],
            conversation.folder or parcel.folder,
            _prompt_line(parcel.text),
            self._store.cli_is_unrestricted(),
            self._terminals.was_left(conversation.id),
        )
        return await self._resumes.deliver(parcel, self.host.program(), resume, partial(self._is_seen, parcel))

    async def confirm(self, parcel: Parcel) -> Outcome:
        if parcel.method == resumes.METHOD:
            return await self._resumes.confirm(parcel, partial(self._is_seen, parcel))
        return SEEN if await run_sync(self._is_seen, parcel) else NO_TRACE

    def _is_seen(self, parcel: Parcel) -> bool:
        if not is_plain_id(parcel.session_id):
            return False
        places = (Conversation(parcel.session_id, surface) for surface in store.SURFACES)
        return any(parcel.is_in(text) for place in places for text in self._store.incoming(place, parcel.message_id))

    async def serve_bridge(self, bridge: Bridge) -> None:
        await self._sidecars.serve(bridge)

    async def hook(self, call: HookCall) -> None:
        session_id = text_at(call.payload, "conversationId")
        if not is_plain_id(session_id) or self._resumes.turns.owns(session_id, call.caller.pid):
            return
        if call.event == "Stop":
            # Any other reason is an error, a limit or the user's wish, and must end the turn.
            ended_well = call.payload.get("terminationReason") == "NO_TOOL_CALL"
            if ended_well and await self._hooks.offer(session_id, call, _continuation):
                self._just_handed.add(session_id)
        elif call.event == "PreInvocation":
            if not call.payload.get("invocationNum") and await run_sync(self._note_turn, call, session_id):
                self._just_handed.discard(session_id)
                self.host.spawn(lambda: self.host.user_turn(session_id))
            if session_id in self._just_handed:
                self._just_handed.discard(session_id)
            else:
                await self._hooks.offer(session_id, call, lambda text: {"injectSteps": [{"userMessage": text}]})

    def _note_turn(self, call: HookCall, session_id: str) -> bool:
        """Whether a person typed this turn. Subagents run hooks too, unmarked, but nobody types there."""
        conversation = Conversation(session_id, _surface_of(text_at(call.payload, "artifactDirectoryPath")))
        typed = self._store.ends_with_typed_turn(conversation)
        if typed and conversation.surface == store.CLI:
            self._terminals.heard(call.caller, session_id)
        return typed

    async def identify(self, call: ToolCall) -> Sighting | None:
        if call.client_name != "antigravity-client":
            return None
        names = (f"{_META}{kind}conversation_id" for kind in ("root_", "parent_", ""))
        sender = next(filter(None, (text_at(call.meta, name) for name in names)), "")
        if not is_plain_id(sender):
            raise AxiOwlError("sender_unresolved", "Antigravity named no conversation on this call.", "Update it.")
        if f"{_META}parent_conversation_id" in call.meta and f"{_META}root_conversation_id" not in call.meta:
            sender = await run_sync(self._root_of, sender)
        return Sighting(CLI if _surface_of(text_at(call.meta, f"{_META}artifacts_dir")) == store.CLI else APP, sender)

    def _root_of(self, session_id: str) -> str:
        for _ in range(_DEEPEST_SUBAGENT):
            if not (found := self._store.find(session_id)) or not found.parent:
                break
            session_id = found.parent
        return session_id

    async def create(self, provider: str, name: str, folder: str, greeting: str) -> Sighting | None:
        if provider == CLI:
            made = await self._resumes.first_turn(self.host.program(), _PRINT, folder, _prompt_line(greeting))
        else:
            made = await self._create_in_app(name, os.path.realpath(folder), greeting)
        if not made or not is_plain_id(made):
            return None
        found = await self.probe(made) or Sighting(provider, made)
        return found._replace(folder=found.folder or folder)

    async def _create_in_app(self, name: str, folder: str, greeting: str) -> str:
        if await run_sync(self._sidecars.open_since) is None:
            hint = "Run `axiowl setup antigravity` and open the app. The IDE has no way to create a conversation."
            raise AxiOwlError("provider_failed", f"No conversation was made: {_APP_CLOSED}.", hint)
        with ledger.kept_in(self.host.root):
            for step in setup.sidecar_steps(Wiring(self.host.root), self._store.gemini, folder):
                await step.apply()
        return await self._sidecars.create(folder, name, greeting)

    def is_installed(self) -> bool:
        return super().is_installed() or any((self._store.gemini / surface).is_dir() for surface in store.SURFACES)

    def setup_steps(self, wiring: Wiring) -> list[Step]:
        gemini = self._store.gemini
        return setup.steps(wiring, gemini, bool(self.host.program()) or (gemini / store.CLI).is_dir())

    async def findings(self) -> list[Finding]:
        if await run_sync(self._app_runs_without_sidecar):
            problem = "Antigravity is open but does not run AxiOwl's sidecar, so idle conversations cannot be woken."
            return [Finding(problem, "Run `axiowl setup antigravity`, and restart the app if that is not enough.")]
        return []

    def _app_runs_without_sidecar(self) -> bool:
        has_index = any(each.surface == store.APP for each in self._store.conversations())
        return has_index and self._sidecars.open_since() is None and bool(processes.named(APP))


def _surface_of(artifacts: str) -> str:
    """The folder is `<surface>/brain/<id>`."""
    named = PurePath(artifacts).parent.parent.name
    return named if named in store.SURFACES else store.APP


def _continuation(text: str) -> Json:
    return {"decision": "continue", "reason": text}


def _prompt_line(text: str) -> bytes:
    return json.dumps({"event": "user", "message": {"role": "user", "content": text}}).encode() + b"\n"


def _conversation_in(event: Json) -> str:
    """A run that fails to start may print a result too, with no id."""
    return text_at(event, "conversation_id") or text_at(event, text_at(event, "event"), "conversation_id")
