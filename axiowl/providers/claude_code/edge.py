"""The Claude Code edge. Its session files and inbox frames are private formats, as seen on the tested version."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar

import anyio
import psutil
from anyio import to_thread

from axiowl.errors import AxiOwlError
from axiowl.model import Reach, Sighting
from axiowl.providers.base import Caller, Edge, EdgeHost, Finding, Outcome, Parcel, Rating, Support, ToolCall
from axiowl.providers.claude_code import inbox, setup, store
from axiowl.providers.claude_code.delivery import INBOX, RESUME, Delivery
from axiowl.providers.claude_code.listings import Listing
from axiowl.providers.claude_code.program import Program, complaint
from axiowl.providers.claude_code.sessions import PROVIDER, Sessions
from axiowl.providers.steps import Step, Wiring

_LISTING_SECONDS = 15
# What may stand between Claude Code and the server that it starts, such as a virtual environment's launcher.
_LAUNCHER = re.compile(r"(python|pypy|axiowl).*|(uvx?|pipx|env|cmd|(ba|da|z)?sh)(\.exe)?", re.IGNORECASE)


class ClaudeCodeEdge(Edge):
    support: ClassVar[Mapping[str, Support]] = {
        PROVIDER: Support(
            discover=Rating.SUPPORTED,
            deliver=Rating.SUPPORTED,
            confirm=Rating.SUPPORTED,
            identify=Rating.SUPPORTED,
            create=Rating.SUPPORTED,
            rename=Rating.SUPPORTED,
            setup=Rating.SUPPORTED,
            tested_version="2.1.358",
        )
    }
    methods = (INBOX, RESUME)
    programs = ("claude",)
    home_variables = ("CLAUDE_CONFIG_DIR", "XDG_RUNTIME_DIR")
    shell_variables = ("CLAUDE_CODE_SESSION_ID",)
    session_variables = (
        "AI_AGENT",
        "CLAUDECODE",
        "CLAUDE_CODE_CHILD_NOTES_DIR",
        "CLAUDE_CODE_CHILD_SESSION",
        "CLAUDE_CODE_ENTRYPOINT",
        "CLAUDE_CODE_EXECPATH",
        "CLAUDE_CODE_MESSAGING_SOCKET",
        "CLAUDE_CODE_MESSAGING_TOKEN",
        "CLAUDE_CODE_SESSION_ATTENDED",
        "CLAUDE_CODE_STARTER_READS_FOLDER_SETTINGS",
        "CLAUDE_EFFORT",
        "CLAUDE_PID",
        "CLAUDE_PROJECT_DIR",
    )
    max_text_bytes = 900_000  # leaves room in a frame for JSON's escapes
    max_wait_seconds = 100.0  # after two minutes Claude Code moves a call to the background
    restart_advice = "Open Claude Code sessions can receive at once. Restart them so that they can reply."

    def __init__(self, host: EdgeHost) -> None:
        super().__init__(host)
        self._program = Program(host)
        self._sessions = Sessions(host, lambda: self._config, self._program.turns)
        self._delivery = Delivery(host, self._sessions, self._program)

    @property
    def _config(self) -> Path:
        return Path(self.host.environment().get("CLAUDE_CONFIG_DIR") or self.home / ".claude")

    @property
    def _state_file(self) -> Path:
        return Path(self.host.environment().get("CLAUDE_CONFIG_DIR") or self.home, ".claude.json")

    async def discover(self) -> list[Sighting]:
        return await self._sessions.all()

    async def probe(self, session_id: str) -> Sighting | None:
        return await self._sessions.one(session_id)

    async def deliver(self, parcel: Parcel) -> Outcome:
        return await self._delivery.deliver(parcel)

    async def confirm(self, parcel: Parcel) -> Outcome:
        return await self._delivery.confirm(parcel)

    async def identify(self, call: ToolCall) -> Sighting | None:
        """From the listing of the process that started the server, which subagents share. The id in the server's
        environment goes stale at /clear and /resume."""
        if call.client_name != "claude-code":
            return None
        host_pid = _host_of(call.caller)
        if not (listing := self._listed(lambda each: each.process.pid == host_pid)):
            message = f"This Claude Code session is not listed in {self._config / 'sessions'}."
            hint = "If it has a CLAUDE_CONFIG_DIR of its own, run `axiowl setup claude_code_cli` with that set."
            raise AxiOwlError("sender_unresolved", message, hint)
        return await self.probe(listing.session_id) or Sighting(PROVIDER, listing.session_id)

    async def create(self, provider: str, name: str, folder: str, greeting: str) -> Sighting | None:
        job = await self._program.start_in_background(name, folder)
        if isinstance(job, str):
            listing = await self._awaited(lambda each: each.job == job and bool(each.status)) if job else None
            return await self.probe(listing.session_id) if listing else None
        # Background sessions can be turned off. The other way to start one must not become a way around folder trust.
        if not await to_thread.run_sync(setup.is_trusted, self._state_file, folder):
            hint = f"Run `claude` in {folder} once, and accept its trust prompt."
            raise AxiOwlError("provider_failed", f"Claude Code would not start a session: {complaint(job)}.", hint)
        session_id = await self._program.start_closed(name, folder, greeting)
        return Sighting(PROVIDER, session_id, name, folder, Reach.ON_RESUME)

    async def rename(self, provider: str, session_id: str, name: str) -> str:
        stored = await self._sessions.stored(session_id)
        if not (listing := self._sessions.opened(session_id) or self._sessions.hosted(session_id)):
            return await self._rename_closed(session_id, stored, name)
        try:
            async with inbox.connect(self._config, listing) as write:
                await write(inbox.rename(session_id, name))
        except inbox.ERRORS as error:
            raise _not_renamed("its inbox does not answer") from error
        # A name that another open session has gets a suffix.
        renamed = await self._awaited(
            lambda each: each.process == listing.process and (each.title != listing.title or each.title == name)
        )
        if not renamed:
            raise _not_renamed("it kept its title")
        return renamed.title

    def setup_steps(self, wiring: Wiring) -> list[Step]:
        return setup.steps(self._config, self._state_file, wiring)

    async def findings(self) -> list[Finding]:
        return setup.findings(self._config)

    async def _rename_closed(self, session_id: str, stored: store.Conversation | None, name: str) -> str:
        if self._program.turns.is_running(session_id) or session_id in self._sessions.listings.elsewhere(self._config):
            raise _not_renamed("another process has it open")
        if stored:
            await self._program.retitle(session_id, stored.folder, name)
        if not (found := await self.probe(session_id)):
            raise _not_renamed("it has no transcript")
        return found.title

    def _listed(self, matches: Callable[[Listing], bool]) -> Listing | None:
        return next(filter(matches, self._sessions.listings.live(self._config)), None)

    async def _awaited(self, matches: Callable[[Listing], bool]) -> Listing | None:
        with anyio.move_on_after(_LISTING_SECONDS):
            while not self._listed(matches):
                await anyio.sleep(0.02)
        return self._listed(matches)


def _host_of(caller: Caller) -> int:
    """Only the nearest program counts: one further up is another session, which started this one in its shell."""
    try:
        return next((each.pid for each in caller.ancestors if not _LAUNCHER.fullmatch(each.name())), 0)
    except psutil.Error:
        return 0


def _not_renamed(why: str) -> AxiOwlError:
    hint = "Type /rename in the session, or give it a name of your own with `axiowl registry alias`."
    return AxiOwlError("provider_failed", f"The Claude Code session was not renamed: {why}.", hint)
