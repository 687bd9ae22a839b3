"""Native chats: found in VS Code's files, and reached through the bridge extension in the window that owns them."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import ClassVar

import anyio
from anyio import to_thread

from axiowl.errors import AxiOwlError
from axiowl.model import Sighting
from axiowl.providers.base import EdgeHost, Outcome, Parcel, Rating, Support, ToolCall, Verdict
from axiowl.providers.bridge import BridgeError, BridgeLost
from axiowl.providers.session_ids import is_plain_id
from axiowl.providers.vscode.chats import PROVIDER, Chats
from axiowl.providers.vscode.handoff import PASSING, WAITS, Handoffs, NotNow, act
from axiowl.providers.vscode.windows import VsCodeEdge, held_unrestricted
from axiowl.text import one_line

_METHOD = "chat_command"
_RETRY_SECONDS = 1.0
_TITLE_SECONDS = 20.0
_PROVED = Rating.SUPPORTED

_SEEN = Outcome(Verdict.SEEN, "it is in the chat")
_ELSEWHERE = Outcome(Verdict.REFUSED, "it landed in another chat, which took the focus at that moment")


class NativeChatEdge(VsCodeEdge):
    support: ClassVar = {PROVIDER: Support(_PROVED, _PROVED, _PROVED, _PROVED, _PROVED, _PROVED, _PROVED, "1.114.0")}
    methods = (_METHOD,)

    def __init__(self, host: EdgeHost) -> None:
        super().__init__(host)
        self._chats = Chats(self.windows)
        self._handoffs = Handoffs(self.windows, self._chats)

    async def discover(self) -> list[Sighting]:
        await self.windows.settle()
        return await to_thread.run_sync(self._chats.all)

    async def probe(self, session_id: str) -> Sighting | None:
        await self.windows.settle()
        return await to_thread.run_sync(self._chats.one, session_id)

    async def identify(self, call: ToolCall) -> Sighting | None:
        named = call.meta.get("vscode.conversationId")
        # Other kinds of session give a URI here.
        return Sighting(PROVIDER, named) if isinstance(named, str) and is_plain_id(named) else None

    async def deliver(self, parcel: Parcel) -> Outcome:
        await self.windows.settle()
        try:
            target = await self._handoffs.prepare(parcel.session_id)
            if target.wakes_unrestricted and not (parcel.released or self.host.settings.wake_unrestricted):
                return held_unrestricted(parcel)
            async with target.window.focus:
                await parcel.begin(_METHOD, str(target.path))
                landed = (await self._handoffs.act_in(target, "send", {"text": parcel.text}))["landed"]
        except NotNow as refusal:
            retry_in = _RETRY_SECONDS if refusal.wait in PASSING else None
            return Outcome(Verdict.NOT_SENT, str(refusal), retry_in, untouched=True)
        except (BridgeLost, BridgeError):
            return Outcome(Verdict.POSSIBLY_SENT, "the VS Code window failed or closed during the handoff")
        unknown = Outcome(Verdict.POSSIBLY_SENT, "it was submitted, and was not then seen in the chat")
        return {"here": _SEEN, "elsewhere": _ELSEWHERE}.get(landed, unknown)

    async def confirm(self, parcel: Parcel) -> Outcome:
        path = Path(parcel.mark)
        if holder := await to_thread.run_sync(self._chats.holder_of, parcel.message_id, parcel.text, path):
            return _SEEN if holder == path else _ELSEWHERE
        return Outcome(Verdict.POSSIBLY_SENT, "it is not in the chat's file, which VS Code saves once a minute")

    async def create(self, provider: str, name: str, folder: str, greeting: str) -> Sighting | None:
        await self.windows.settle()
        if not (window := self.windows.on_folder(folder)):
            problem = f"No VS Code window with the AxiOwl extension has {folder} open."
            raise AxiOwlError("provider_failed", problem, "Open that folder in VS Code, or name another with --cwd.")

        async def make(title: str) -> Path:
            async with window.focus:
                return window.chats / f"{(await act(window, 'create', {'title': title}))['id']}.jsonl"

        return await self.probe((await self._give_title(make, one_line(name))).stem)

    async def rename(self, provider: str, session_id: str, name: str) -> str:
        async def retitle(title: str) -> Path:
            target = await self._handoffs.prepare(session_id)
            async with target.window.focus:
                await self._handoffs.act_in(target, "rename", {"title": title})
            return target.path

        await self.windows.settle()
        await self._give_title(retitle, one_line(name))
        return one_line(name)

    async def _give_title(self, attempt: Callable[[str], Awaitable[Path]], title: str) -> Path:
        """Try until the window lets it through, then wait for the chat's file to bear the title."""
        deadline = anyio.current_time() + _TITLE_SECONDS
        while True:
            try:
                path = await attempt(title)
                break
            except NotNow as refusal:
                if refusal.wait not in PASSING or anyio.current_time() > deadline:
                    raise _untitled(str(refusal)) from None
            except (BridgeLost, BridgeError) as error:
                raise _untitled(WAITS["no_answer"]) from error
            await anyio.sleep(0.25)
        with anyio.move_on_after(_TITLE_SECONDS):
            while await to_thread.run_sync(self._chats.titles.get, path) != title:
                await anyio.sleep(0.05)
            return path
        raise _untitled("the title did not appear in the chat's file")


def _untitled(reason: str) -> AxiOwlError:
    return AxiOwlError(
        "provider_failed", f"VS Code did not title the chat: {reason}.", "Try again once that has changed."
    )
