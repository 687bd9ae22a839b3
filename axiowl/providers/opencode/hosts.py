"""Which running OpenCode a session's mail goes through.

Nothing on disk marks a session as open, and any process can run any session. But a terminal shows only the turns
that its own process runs, so mail follows the screen first, and then the process that last had the session.
"""

import contextlib
import os
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from axiowl.host import children
from axiowl.providers import terminals
from axiowl.providers.bridge import Bridge
from axiowl.providers.bridge_delivery import BUSY
from axiowl.providers.opencode.store import Session

_SCREEN_SECONDS = 10.0
"""How long after a terminal's server plugin its screen plugin may take to connect."""
_ONE_SHOT = "an `opencode run` is using the session"
_STARTING = "an OpenCode in the session's folder is starting"
_NO_PLUGIN = "an OpenCode without AxiOwl's plugin may have the session open: restart it, or quit it"


class Route(NamedTuple):
    """With neither a plugin nor something to wait for, the session is closed."""

    plugin: Bridge | None = None
    waits_for: str = ""
    is_open: bool = False
    is_shown: bool = False


class Stranger(NamedTuple):
    """An OpenCode that has no plugin connected, and that the broker did not start."""

    pid: int
    folder: Path
    words: Sequence[str]

    def may_show(self, session: Session) -> bool:
        if "serve" in self.words or "web" in self.words:  # these load plugins only once a folder is opened
            return False
        if any(word.endswith(session.session_id) for word in self.words):
            return True
        in_repository = bool(session.repository) and self.folder.is_relative_to(session.repository)
        return in_repository or self.folder == Path(session.folder)


class Hosts:
    """Each bridge's `info` has its `kind`, and is kept up to date.

    A `screen` has `shown` and `visited`. A server plugin (`terminal`, `server` or `one_shot`) has `folder`, `busy`
    and `ran`.
    """

    def __init__(self) -> None:
        self.bridges: dict[Bridge, float] = {}
        """With the time at which each connected."""

    @property
    def pids(self) -> set[int]:
        return {bridge.pid for bridge in self.bridges}

    def of_kind(self, *kinds: str) -> list[Bridge]:
        return [bridge for bridge in self.bridges if bridge.info.get("kind") in kinds and not bridge.closed]

    def in_folder(self, folder: str) -> list[Bridge]:
        return [bridge for bridge in self.of_kind("terminal", "server") if _serves(bridge, folder)]

    def lack_screens(self) -> list[Bridge]:
        screens = {screen.pid for screen in self.of_kind("screen")}
        return [plugin for plugin in self.of_kind("terminal") if plugin.pid not in screens]

    def are_whole(self) -> bool:
        """Whether each terminal has both of its plugins connected."""
        return {each.pid for each in self.of_kind("terminal")} == {each.pid for each in self.of_kind("screen")}

    def route(self, session: Session, strangers: Collection[Stranger] = ()) -> Route:
        def having(field: str, bridges: list[Bridge]) -> list[Bridge]:
            return [bridge for bridge in bridges if session.session_id in bridge.info.get(field, ())]

        screens, plugins = self.of_kind("screen"), self.of_kind("terminal", "server")
        showing = [screen for screen in screens if screen.info.get("shown") == session.session_id]
        if having("ran", self.of_kind("one_shot")):
            return Route(waits_for=_ONE_SHOT, is_open=bool(showing))
        waits_for = BUSY if having("busy", plugins) else ""
        for holder in (*showing, *having("ran", plugins), *having("visited", screens)):
            if beside := [plugin for plugin in plugins if plugin.pid == holder.pid]:
                plugin = max(beside, key=lambda each: _serves(each, session.folder))
                return Route(plugin, waits_for, True, bool(showing))
        # A server, or a terminal that does not report its screen, may be showing any session of its folder.
        blind = self.lack_screens()
        for plugin in self.in_folder(session.folder):
            if plugin in blind and time.monotonic() - self.bridges[plugin] < _SCREEN_SECONDS:
                return Route(waits_for=_STARTING)
            if plugin in blind or plugin.info["kind"] == "server":
                return Route(plugin, waits_for, bool(showing), bool(showing))
        if showing or any(each.may_show(session) and each.pid not in self.pids for each in strangers):
            return Route(waits_for=_NO_PLUGIN, is_open=bool(showing))
        return Route()


def find_strangers(connected: Collection[int]) -> list[Stranger]:
    """Leaves out the launcher of a connected OpenCode, and the helpers that one starts. It blocks."""
    found, running = [], terminals.processes("opencode")
    launchers = {parent.pid for pid in connected for parent in children.ancestors(pid)[:2]} if running else set()
    for process in running:
        with contextlib.suppress(psutil.Error):
            family = {process.pid, *(parent.pid for parent in process.parents())}
            if process.pid not in launchers and family.isdisjoint({os.getpid(), *connected}):
                found.append(Stranger(process.pid, Path(process.cwd()), process.cmdline()))
    return found


def _serves(plugin: Bridge, folder: str) -> bool:
    return os.path.normpath(str(plugin.info.get("folder"))) == os.path.normpath(folder)
