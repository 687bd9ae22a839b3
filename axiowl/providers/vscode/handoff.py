"""Choosing the window for an act in one native chat, and the moment.

Looking into a chat that is not in front takes the user's focus. So all that can be learnt without that comes first, and
a chat that was found not to be free is left alone until its file says otherwise or a pause has passed.
"""

import contextlib
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio import to_thread

from axiowl.host import files
from axiowl.model import Json
from axiowl.providers.bridge import BridgeError, BridgeLost
from axiowl.providers.vscode import places
from axiowl.providers.vscode.chats import NO_WINDOW, Chats
from axiowl.providers.vscode.windows import Window, Windows

WAITS = {
    # extension.js answers with these.
    "busy": "the chat is busy, or is waiting for its user's approval",
    "draft": "the chat holds a draft, and waits until that is sent or cleared",
    "typing": "the user is typing in that VS Code window",
    "starting": "that VS Code window is still starting",
    "no_commands": "this version of VS Code lacks a chat command that AxiOwl needs; upgrade AxiOwl",
    "no_model": "that VS Code window has no language model; sign in to its chat",
    "unproved": "VS Code did not show that chat when asked; open it from the list of sessions",
    "too_long": "the chat is too long to be checked for a draft; VS Code 1.139 and later need no such check",
    # These are found here.
    "no_file": "VS Code has no saved copy of that chat: a new one is saved within a minute, and a deleted one never",
    "no_window": NO_WINDOW,
    "no_answer": "the VS Code window does not answer, or fails; its AxiOwl output channel may say why",
    "several": "several VS Code windows share that chat's workspace; click in the chat to show which one has it",
    "queue": "the chat has messages of its user's in its queue",
}
PASSING = ("busy", "typing", "starting")
"""Waits that usually end by themselves within seconds."""
_PEEK_SECONDS = 15
_ACT_SECONDS = 90
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


class NotNow(Exception):
    """Nothing was submitted."""

    def __init__(self, wait: str) -> None:
        super().__init__(WAITS[wait])
        self.wait = wait


class Target(NamedTuple):
    path: Path
    window: Window
    chat: Json
    """As extension.js names one."""
    wakes_unrestricted: bool
    """It is neither on show nor used since its window opened, and its tools would run with no approval."""


class _Pause(NamedTuple):
    wait: str
    seconds: float
    until: float
    stamp: files.Stamp


async def act(window: Window, method: str, params: Json) -> Json:
    """Hold `window.focus` around this."""
    if window.bridge.closed:
        raise NotNow("no_window")
    answer = await window.bridge.call(method, params, timeout=_ACT_SECONDS)
    if "wait" in answer:
        raise NotNow(answer["wait"])
    return answer


class Handoffs:
    def __init__(self, windows: Windows, chats: Chats) -> None:
        self._windows, self._chats = windows, chats
        self._pauses: dict[Path, _Pause] = {}

    async def prepare(self, session_id: str) -> Target:
        """Raises NotNow."""
        path = await to_thread.run_sync(self._chats.find, session_id)
        if path and not self._windows.owning(path.parent):
            raise NotNow("no_window")
        # Taken before the file is read: a save that came after that may hold the very draft that the pause is for.
        stamp = files.stamp(path) if path else None
        if not path or not (saved := await to_thread.run_sync(self._chats.states.get, path)):
            raise NotNow("no_file")
        if saved.has_draft or saved.has_queue:
            raise NotNow("draft" if saved.has_draft else "queue")
        title = await to_thread.run_sync(self._chats.titles.get, path)
        chat = {"id": session_id, "title": title, "first": saved.first_request}
        window, peek = await self._owner(path, chat)
        if peek["busy"]:
            raise NotNow("busy")
        if (pause := self._pauses.get(path)) and anyio.current_time() < pause.until:
            seen_idle = peek["shown"] and pause.wait == "busy"
            if not seen_idle and (saved.running or stamp == pause.stamp):
                raise NotNow(pause.wait)
        if peek["shown"] or peek["has_tab"] or saved.last_used > window.started:
            return Target(path, window, chat, wakes_unrestricted=False)
        approves_all = peek["approves_all"] or await to_thread.run_sync(places.approves_all, window.root)
        return Target(path, window, chat, wakes_unrestricted=saved.skips_approvals or approves_all)

    async def act_in(self, target: Target, method: str, params: Json) -> Json:
        last = self._pauses.pop(target.path, None)
        try:
            return await act(target.window, method, {"chat": target.chat, **params})
        except NotNow as refusal:
            if refusal.wait in ("busy", "draft", "unproved", "too_long"):
                growing = min(2 * last.seconds if last else _FIRST_PAUSE, _LONGEST_PAUSE)
                seconds = growing if refusal.wait == "busy" else _LONGEST_PAUSE
                until = anyio.current_time() + seconds
                self._pauses[target.path] = _Pause(refusal.wait, seconds, until, files.stamp(target.path))
            raise

    async def _owner(self, path: Path, chat: Json) -> tuple[Window, Json]:
        """Never a guess: a chat loaded in two windows would have two writers."""
        peeks: dict[Window, Json] = {}

        async def peek(window: Window) -> None:
            # A browser tab that crashed leaves its extension host connected, and deaf.
            with contextlib.suppress(BridgeLost, BridgeError):
                async with window.focus:
                    peeks[window] = await window.bridge.call("peek", {"chat": chat}, timeout=_PEEK_SECONDS)

        async with anyio.create_task_group() as tasks:
            for window in self._windows.owning(path.parent):
                tasks.start_soon(peek, window)
        chosen = [window for window, seen in peeks.items() if seen["shown"]] or list(peeks)
        if len(chosen) != 1:
            raise NotNow("several" if chosen else "no_answer")
        return chosen[0], peeks[chosen[0]]
