"""The open windows, each known by its copy of the bridge extension, and what VS Code's two edges share."""

import re
import time
from pathlib import Path

import anyio

from axiowl.providers.base import Edge, EdgeHost, Outcome, Parcel, Verdict
from axiowl.providers.bridge import Bridge
from axiowl.providers.steps import Step, Wiring
from axiowl.providers.vscode import places, vsix

_REDIAL_SECONDS = 0.7


class Window:
    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self.folders: list[str] = bridge.info["folders"]
        self.started: float = bridge.info["started"]
        """In milliseconds since 1970."""
        self.root = places.root_of(bridge.info["global_storage"])
        self.chats = places.chat_folder_of(self.root, bridge.info["storage"])
        self.focus = anyio.Lock()
        """Held for each act in the window, so that a message can still be cancelled while it waits its turn."""


class Windows:
    def __init__(self, edge: Edge) -> None:
        self._edge = edge
        self._settled_at = time.monotonic() + _REDIAL_SECONDS
        self._roots_seen: frozenset[Path] = frozenset()
        self.open: list[Window] = []

    async def serve(self, bridge: Bridge) -> None:
        window = Window(bridge)
        self._roots_seen |= {window.root}
        self.open.append(window)
        self._edge.host.nudge()
        try:
            async for _ in bridge:
                pass
        finally:
            self.open.remove(window)

    async def settle(self) -> None:
        """Give open windows the time to find a broker that has just started."""
        if (left := self._settled_at - time.monotonic()) > 0 and vsix.path_in(self._edge.host.root).exists():
            await anyio.sleep(left)

    def roots(self) -> list[Path]:
        """Every user data folder that may hold sessions."""
        return sorted({*places.usual_roots(self._edge.home, self._edge.host.environment()), *self._roots_seen})

    def owning(self, chat_folder: Path) -> list[Window]:
        return [window for window in self.open if window.chats == chat_folder]

    def on_folder(self, folder: str) -> Window | None:
        """The newest of the windows whose workspace holds this folder most closely."""
        fits = {own: window for window in self.open for own in window.folders if folder and places.holds(own, folder)}
        return fits[max(fits, key=len)] if fits else None


class VsCodeEdge(Edge):
    programs = places.PROGRAMS
    home_variables = places.HOME_VARIABLES
    restart_advice = 'In open VS Code windows, run "Developer: Reload Window".'

    def __init__(self, host: EdgeHost) -> None:
        super().__init__(host)
        self.windows = Windows(self)

    async def serve_bridge(self, bridge: Bridge) -> None:
        await self.windows.serve(bridge)

    def setup_steps(self, wiring: Wiring) -> list[Step]:
        return vsix.steps(self.host, wiring)

    async def version(self) -> str:
        # The desktop builds print it first; code-server prints its own, and "with Code" before this one.
        found = re.search(r"(?m)(?:^|with Code )(1\.\d+\.\d+)", await super().version())
        return found[1] if found else ""


def held_unrestricted(parcel: Parcel) -> Outcome:
    why = "the session is not open, and would run its tools with no approvals (wake_unrestricted)"
    return Outcome(Verdict.HELD, f"{why}. Its user can open it, or run `axiowl release {parcel.message_id}`")
