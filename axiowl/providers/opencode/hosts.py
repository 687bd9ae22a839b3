"""Which running OpenCode a session's mail goes through.

Nothing on disk marks a session as open, and any process can run any session. But a terminal shows only the turns
that its own process runs, so mail follows the screen first, and then the process that last had the session.
"""

import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from axiowl.providers.bridge import Bridge
from axiowl.providers.bridge_delivery import BUSY, Stranger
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
        if showing or any(_may_show(each, session) and each.pid not in self.pids for each in strangers):
            return Route(waits_for=_NO_PLUGIN, is_open=bool(showing))
        return Route()


def _may_show(stranger: Stranger, session: Session) -> bool:
    if "serve" in stranger.words or "web" in stranger.words:  # these load plugins only once a folder is opened
        return False
    in_repository = bool(session.repository) and stranger.folder.is_relative_to(session.repository)
    is_named = any(word.endswith(session.session_id) for word in stranger.words)
    return in_repository or is_named or stranger.folder == Path(session.folder)


def _serves(plugin: Bridge, folder: str) -> bool:
    return os.path.normpath(str(plugin.info.get("folder"))) == os.path.normpath(folder)
