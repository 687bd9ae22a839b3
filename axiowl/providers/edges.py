"""The edges of one state root, each made on first use, and the host that each is given."""

import importlib
import logging
import os
import shutil
from collections.abc import Callable, Coroutine
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import orjson

from axiowl.client.dial import IDENTITY_SUFFIXES
from axiowl.errors import AxiOwlError
from axiowl.host import files
from axiowl.host.config import Config
from axiowl.host.paths import StateRoot
from axiowl.model import Json
from axiowl.providers.base import Edge
from axiowl.providers.table import PROVIDERS
from axiowl.settings import Settings, body_too_large

_RECORDED = ("HOME", "USERPROFILE", "PATH")
log = logging.getLogger(__name__)


class Lanes(Protocol):
    """The broker, as an edge may use it."""

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None: ...

    def nudge_session(self, provider: str, session_id: str | None) -> None: ...

    def has_mail(self, provider: str, session_id: str) -> bool: ...

    async def user_turn(self, provider: str, session_id: str) -> None: ...


def check_provider(provider: str) -> str:
    if provider not in PROVIDERS:
        hint = f"The providers are {', '.join(PROVIDERS)}."
        raise AxiOwlError("unknown_provider", f"There is no provider named {provider[:60]!r}.", hint)
    return provider


@cache
def edge_class(provider: str) -> type[Edge]:
    module, _, name = PROVIDERS[check_provider(provider)].edge.partition(":")
    found: type[Edge] = getattr(importlib.import_module(f"axiowl.providers.{module}"), name)
    return found


def check_fits(provider: str, envelope_bytes: int, body_bytes: int) -> None:
    if (limit := edge_class(provider).max_text_bytes) and envelope_bytes + body_bytes > limit:
        raise body_too_large(max(0, limit - envelope_bytes), f"what {provider} takes, less the envelope")


class Edges:
    lanes: Lanes
    """Set by the broker. `setup` uses edges without one."""

    def __init__(self, root: StateRoot, config: Config) -> None:
        self.root, self.config = root, config
        self._edges: dict[str, Edge] = {}
        self._all: list[Edge] = []
        self._installs: Json = {}
        self._installs_stamp: files.Stamp = None

    def of(self, provider: str) -> Edge:
        name = PROVIDERS[check_provider(provider)].edge
        if name not in self._edges:
            self._edges[name] = edge_class(provider)(_Host(self, provider))
        return self._edges[name]

    def all(self) -> list[Edge]:
        """Each edge once, in the table's order. One that cannot be loaded is logged, and harms no other."""
        if not self._all:
            for provider in PROVIDERS:
                try:
                    if (edge := self.of(provider)) not in self._all:
                        self._all.append(edge)
                except Exception:
                    log.exception("the edge of %s cannot be loaded", provider)
        return self._all

    def record_install(self, provider: str) -> None:
        """Keep where the vendor's program and home are, for a broker that starts from a trimmed environment."""
        names = (*_RECORDED, *self.of(provider).home_variables)
        install = {name: os.environ.get(name) for name in names}
        if self.install(provider) != install:
            self.root.create()
            installs = self._installs | {_folder(provider): install}
            files.replace(self.root.installs, orjson.dumps(installs, option=orjson.OPT_INDENT_2))

    def install(self, provider: str) -> dict[str, str | None]:
        """The variables that `setup` recorded; None for one that was not set."""
        if (stamp := files.stamp(self.root.installs)) != self._installs_stamp:
            try:
                self._installs = orjson.loads(Path(self.root.installs).read_bytes()) if stamp else {}
            except (OSError, ValueError):
                hint = "Delete it and run `axiowl setup` again."
                raise AxiOwlError("bad_file", f"{self.root.installs} cannot be read.", hint) from None
            self._installs_stamp = stamp
        install: dict[str, str | None] = self._installs.get(_folder(provider), {})
        return install


def _folder(provider: str) -> str:
    return PROVIDERS[provider].edge.partition(".")[0]


class _Host:
    def __init__(self, edges: Edges, provider: str) -> None:
        self._edges, self._provider = edges, provider
        self.root = edges.root
        self._inherited: dict[str, str] = {}

    @property
    def settings(self) -> Settings:
        return self._edges.config.settings

    def environment(self) -> dict[str, str]:
        if not self._inherited:
            private = {name for edge in self._edges.all() for name in (*edge.shell_variables, *edge.session_variables)}
            pairs = os.environ.items()
            self._inherited = {k: v for k, v in pairs if k not in private and not k.endswith(IDENTITY_SUFFIXES)}
        # In `setup` itself, the user's own environment is the truth.
        recorded = self._edges.install(self._provider) if hasattr(self._edges, "lanes") else {}
        return {name: value for name, value in (self._inherited | recorded).items() if value is not None}

    def program(self) -> str | None:
        path = self.environment().get("PATH")
        names = self._edges.of(self._provider).programs
        return next(filter(None, (shutil.which(name, path=path) for name in names)), None)

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._edges.lanes.spawn(work)

    def nudge(self, session_id: str | None = None) -> None:
        self._edges.lanes.nudge_session(self._provider, session_id)

    def has_mail(self, session_id: str) -> bool:
        return self._edges.lanes.has_mail(self._provider, session_id)

    async def user_turn(self, session_id: str) -> None:
        await self._edges.lanes.user_turn(self._provider, session_id)


def matrix() -> list[Json]:
    """Each provider's ratings, and its edge's methods."""
    edges = {provider: edge_class(provider) for provider in PROVIDERS}
    return [{"provider": name, **edge.support[name]._asdict(), "methods": edge.methods} for name, edge in edges.items()]
