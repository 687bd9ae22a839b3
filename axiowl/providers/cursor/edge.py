"""Cursor's editor and cursor-agent. Written from Cursor's docs and SDK and others' reports; never run against either.

The store that holds an id says which of the two it belongs to. The editor's wins: cursor-agent would answer an editor
id in a new chat that the editor never shows.
"""

import shutil
from functools import cache, partial
from typing import ClassVar

from anyio.to_thread import run_sync

from axiowl import envelope
from axiowl.errors import AxiOwlError
from axiowl.model import Reach, Sighting
from axiowl.providers import hook_delivery, resumes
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
from axiowl.providers.cursor import desktop, setup, tickets
from axiowl.providers.cursor.cli_store import HELD_WHILE_OPEN, CliChat, CliStore, places
from axiowl.providers.cursor.editor_store import EditorChat, EditorStore, user_folder
from axiowl.providers.hook_delivery import NEXT_TURN, WAIT_FOR_HOOK, HookDelivery
from axiowl.providers.resumes import NO_TRACE, SEEN, WILL_RESUME, Resume, Resumes
from axiowl.providers.session_ids import is_plain_id
from axiowl.providers.steps import Step, Wiring
from axiowl.providers.terminals import Terminals
from axiowl.providers.transcripts import text_at

EDITOR, CLI = "cursor", "cursor_cli"
_AGENT = "cursor-agent"
_PRINT = ("-p", "--output-format", "stream-json")
"""With no `--trust` and no `--force`: both answer a question that is the user's."""
_MODES = {"": (), "default": (), "plan": ("--mode", "plan"), "search": ("--mode", "ask")}
_FAKE, _NO = Rating.EXPERIMENTAL, Rating.UNSUPPORTED
_DEEPEST_SUBAGENT = 8
# By place, since `setup` may record other places while the broker runs.
_editor_store, _cli_store = cache(EditorStore), cache(CliStore)


class CursorEdge(Edge):
    support: ClassVar = {
        EDITOR: Support(_FAKE, _FAKE, _FAKE, _FAKE, _NO, _NO, _FAKE),
        CLI: Support(_FAKE, _FAKE, _FAKE, _FAKE, _FAKE, _NO, _FAKE),
    }
    methods = (desktop.METHOD, hook_delivery.METHOD, resumes.METHOD)
    programs = (_AGENT, "cursor")
    home_variables = ("CURSOR_CONFIG_DIR", "CURSOR_DATA_DIR", "CURSOR_DESKTOP_BRIDGE_DIR", "XDG_CONFIG_HOME", "APPDATA")
    shell_variables = ("CURSOR_CONVERSATION_ID",)
    session_variables = ("CURSOR_AGENT", "CURSOR_REQUEST_ID", "CURSOR_PROJECT_DIR", "CURSOR_USER_EMAIL")
    max_text_bytes = desktop.MAX_TEXT_BYTES
    restart_advice = "Restart Cursor and any open cursor-agent, so that they load the MCP server."

    def __init__(self, host: EdgeHost) -> None:
        super().__init__(host)
        self._hooks = HookDelivery(host)
        self._terminals = Terminals(host, _AGENT, HELD_WHILE_OPEN)
        self._resumes = Resumes(host, _AGENT, lambda event: text_at(event, "session_id"))
        self._tickets = tickets.Tickets(host.root)
        self._in_turn: set[str] = set()
        """Chats whose hooks said that a turn began, and not yet that it ended."""
        self._following: dict[str, str] = {}
        """For each chat, the message that its present turn follows up on."""

    @property
    def _editor(self) -> EditorStore:
        return _editor_store(user_folder(self.home, self.host.environment()))

    @property
    def _cli(self) -> CliStore:
        return _cli_store(*places(self.home, self.host.environment()))

    async def discover(self) -> list[Sighting]:
        return [self._resumes.seen_as(found) if found.is_open else found for found in await run_sync(self._sightings)]

    async def probe(self, session_id: str) -> Sighting | None:
        found = await run_sync(self._sightings, session_id) if is_plain_id(session_id) else []
        return self._resumes.seen_as(found[0]) if found else None

    def _sightings(self, only: str = "") -> list[Sighting]:
        in_editor = self._editor.chats()
        shown = {i: chat for i, chat in in_editor.items() if not chat.hidden and only in ("", i)}
        in_cli = {i: chat for i, chat in self._cli.chats(only).items() if not chat.hidden and i not in in_editor}
        running = bool(shown) and self._editor.is_running()
        wakes = running and self._desktop_program() is not None
        open_chats = self._terminals.open_sessions() if in_cli else set()
        found = [self._editor_sighting(i, chat, running, wakes, ask_busy=bool(only)) for i, chat in shown.items()]
        return found + [self._cli_sighting(i, chat, i in open_chats) for i, chat in in_cli.items()]

    def _editor_sighting(self, chat_id: str, chat: EditorChat, running: bool, wakes: bool, ask_busy: bool) -> Sighting:
        if not running:
            waits_for = "Cursor is closed: the chat will see the message when it is next used"
        else:
            waits_for = desktop.BUSY if ask_busy and self._editor.is_busy(chat_id) else "" if wakes else NEXT_TURN
        reach = Reach.WAKES_NOW if wakes else Reach.NEXT_TURN
        return Sighting(EDITOR, chat_id, chat.title, chat.folder, reach, running, waits_for)

    def _cli_sighting(self, chat_id: str, chat: CliChat, is_open: bool) -> Sighting:
        if not is_open:
            return Sighting(CLI, chat_id, chat.title, chat.folder, Reach.ON_RESUME, waits_for=WILL_RESUME)
        waits_for = desktop.BUSY if chat_id in self._in_turn else NEXT_TURN
        return Sighting(CLI, chat_id, chat.title, chat.folder, Reach.NEXT_TURN, True, waits_for)

    async def deliver(self, parcel: Parcel) -> Outcome:
        if outcome := await self._hooks.deliver(parcel):
            if outcome.verdict is Verdict.ACCEPTED:
                self._following[parcel.session_id] = parcel.message_id
            return outcome
        now = await self.probe(parcel.session_id)
        if not now:
            if is_plain_id(parcel.session_id) and await run_sync(self._cli.has_transcript, parcel.session_id):
                return Outcome(Verdict.NOT_SENT, NEXT_TURN, WAIT_FOR_HOOK)  # archived, or in a store we do not read
            return Outcome(Verdict.REFUSED, "Cursor has no chat with this id")
        if parcel.method == (resumes.METHOD if now.provider == EDITOR else desktop.METHOD):
            return Outcome(Verdict.REFUSED, f"{now.provider} has no method {parcel.method}")
        if parcel.method != hook_delivery.METHOD:
            if now.reach is Reach.ON_RESUME:
                return await self._resume(parcel)
            if now.reach is Reach.WAKES_NOW and now.waits_for:
                return Outcome(Verdict.NOT_SENT, now.waits_for)
            if now.reach is Reach.WAKES_NOW and (program := self._desktop_program()):
                return await desktop.deliver(parcel, program, self.host.environment())
        return Outcome(Verdict.NOT_SENT, now.waits_for if now.reach is Reach.NEXT_TURN else NEXT_TURN, WAIT_FOR_HOOK)

    async def _resume(self, parcel: Parcel) -> Outcome:
        if obstacle := self._resumes.turns.obstacle(parcel.session_id):
            return Outcome(Verdict.NOT_SENT, obstacle)
        chat = (await run_sync(self._cli.chats, parcel.session_id))[parcel.session_id]
        stored = await run_sync(self._cli.stored, chat.place)
        if stored.mode not in _MODES:
            return Outcome(Verdict.HELD, "a headless turn cannot keep this chat's mode. Its user can open it")
        resume = Resume(
            [*_PRINT, *_MODES[stored.mode], "--resume", parcel.session_id],
            chat.folder if chat.resumes_in_its_folder else "",
            parcel.text.encode(),
            self._cli.is_unrestricted(stored),
            self._terminals.was_left(parcel.session_id),
        )
        return await self._resumes.deliver(parcel, self._program(_AGENT), resume, partial(self._is_seen, parcel))

    async def confirm(self, parcel: Parcel) -> Outcome:
        if parcel.method == resumes.METHOD:
            return await self._resumes.confirm(parcel, partial(self._is_seen, parcel))
        if await run_sync(self._is_seen, parcel):
            return SEEN
        # Cursor may write a turn down only when it ends. A chat that is busy with some other turn proves nothing.
        now = self._following.get(parcel.session_id) == parcel.message_id and await self.probe(parcel.session_id)
        if now and now.waits_for == desktop.BUSY:
            return Outcome(Verdict.ACCEPTED, "the chat's hook took it, and that turn has not ended")
        return NO_TRACE

    def _is_seen(self, parcel: Parcel) -> bool:
        stores = (self._cli, self._editor) if parcel.method != resumes.METHOD else (self._cli,)
        turns = (text for store in stores for text in store.user_turns(parcel.session_id, parcel.message_id))
        return any(map(parcel.is_in, turns))

    async def hook(self, call: HookCall) -> None:
        chat_id = text_at(call.payload, "conversation_id")
        if not is_plain_id(chat_id):
            return
        if call.event == "preToolUse":
            await self._add_ticket(call, chat_id)
            return
        if self._resumes.turns.owns(chat_id, call.caller.pid):
            return
        await run_sync(self._terminals.heard, call.caller, chat_id, lambda: self._cli.root_of(chat_id))
        if call.event == "beforeSubmitPrompt":
            self._in_turn.add(chat_id)
            if not text_at(call.payload, "prompt").startswith(envelope.HEADING):
                self._following.pop(chat_id, None)
                self.host.spawn(lambda: self.host.user_turn(chat_id))
            return
        self._in_turn.discard(chat_id)
        self._following.pop(chat_id, None)
        # After an abort or an error the user wants the chat to stop, and a follow-up would start it again.
        completed = call.event == "stop" and call.payload.get("status") == "completed"
        if completed and await self._hooks.offer(chat_id, call, lambda text: {"followup_message": text}):
            self._in_turn.add(chat_id)

    async def _add_ticket(self, call: HookCall, chat_id: str) -> None:
        tool, arguments = text_at(call.payload, "tool_name"), call.payload.get("tool_input")
        if tool.startswith("MCP:axiowl_") and isinstance(arguments, dict):
            ticket = self._tickets.issue(chat_id, tool.removeprefix("MCP:"))
            # The SDK merges this over the arguments and the docs say that it replaces them: all of them suits both.
            await call.answer({"updated_input": arguments | {tickets.ARGUMENT: ticket}})

    async def identify(self, call: ToolCall) -> Sighting | None:
        client = call.client_name.lower()
        if not client.startswith("cursor"):
            return None
        if not (chat_id := self._tickets.redeem(call)):
            raise AxiOwlError(
                "sender_unresolved",
                "Cursor's hook did not vouch for this call, so the chat that made it is not known.",
                "Call the tool once more: the hook needs a running broker. If that fails, run `axiowl setup cursor`.",
            )
        return await run_sync(self._sender, chat_id, EDITOR if client == "cursor-vscode" else CLI)

    def _sender(self, chat_id: str, provider: str) -> Sighting:
        in_editor = self._editor.chats()
        for _ in range(_DEEPEST_SUBAGENT):
            parent = in_editor.get(chat_id, EditorChat()).parent or self._editor.parent_of(chat_id)
            if not is_plain_id(parent := parent or ("" if chat_id in in_editor else self._cli.root_of(chat_id))):
                break
            chat_id = parent
        return Sighting(EDITOR if chat_id in in_editor else provider, chat_id)

    async def create(self, provider: str, name: str, folder: str, greeting: str) -> Sighting | None:
        if provider == EDITOR:
            return await super().create(provider, name, folder, greeting)
        chat_id = await self._resumes.first_turn(self._program(_AGENT), _PRINT, folder, greeting.encode())
        return (await self.probe(chat_id) or Sighting(CLI, chat_id, folder=folder)) if chat_id else None

    def is_installed(self) -> bool:
        return super().is_installed() or self._editor.user.is_dir()

    def setup_steps(self, wiring: Wiring) -> list[Step]:
        cli_config = self._cli.folders[0] / "cli-config.json"
        return setup.steps(wiring, self.home, cli_config if self._program(_AGENT) or cli_config.exists() else None)

    async def findings(self) -> list[Finding]:
        return setup.findings(self.home)

    def _program(self, name: str) -> str | None:
        return shutil.which(name, path=self.host.environment().get("PATH", ""))

    def _desktop_program(self) -> str | None:
        return self._program("cursor") if desktop.is_offered(self.home, self.host.environment()) else None
