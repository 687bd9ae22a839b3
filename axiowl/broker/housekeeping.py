"""What the broker does unasked: notice edits, expire and prune mail, mirror the registry, and warm up."""

import contextlib
import gc
import itertools
import time

import anyio

from axiowl.errors import AxiOwlError
from axiowl.model import Agent
from axiowl.outbox import ledgers, upkeep
from axiowl.service import agents
from axiowl.service.core import Core

_TICK_SECONDS = 0.5
_SETTLED_SECONDS = 3.0
"""How long a row must stay missing before its mail fails: an editor may be half-way through saving."""
_PRUNE_SECONDS = 600.0
_QUIET_SECONDS = 0.1


async def load_registry(core: Core) -> None:
    await core.refresh()
    if core.registry.unreadable or core.registry.is_missing:
        core.registry.fall_back_to((await _read_mirror(core)).values())
    for file in (core.registry, core.nodes):
        if file.is_missing:
            with contextlib.suppress(AxiOwlError):
                await file.edit(lambda patch: None)


def start(core: Core) -> None:
    for chore in (_tick, _follow_registry, _prune, _warm_up):
        core.tasks.spawn(chore, core)


async def _tick(core: Core) -> None:
    while not core.outbox.is_gone:
        with contextlib.suppress(AxiOwlError):  # the outbox keeps its fault, for `status`
            await core.refresh()
            while core.outbox.tally.total_messages and await core.outbox.read(upkeep.any_due, time.time()):
                await core.outbox.write(upkeep.expire)
        await anyio.sleep(_TICK_SECONDS)
    core.stopping.set()


async def _follow_registry(core: Core) -> None:
    """Once the rows have stopped changing: mirror them, and fail the mail of agents that are gone."""
    mirrored: dict[str, Agent] | None = None
    registry, done = core.registry, (-1, 0)
    while True:
        version = registry.version
        await anyio.sleep(_SETTLED_SECONDS)
        now = (version, len(core.outbox.tally.lanes))
        if now == done or version != registry.version or registry.is_stale or registry.unreadable:
            continue
        with contextlib.suppress(AxiOwlError):
            if not registry.has_unusable_lines:
                for lane in list(core.outbox.tally.lanes):
                    if lane not in registry.rows and version == registry.version:
                        await agents.fail_mail(core, lane)
            if version != done[0]:
                mirrored = await _mirror(core, await _read_mirror(core) if mirrored is None else mirrored)
            done = now


async def _read_mirror(core: Core) -> dict[str, Agent]:
    rows: dict[str, Agent] = {}
    while page := await core.outbox.read(ledgers.mirror_page, next(reversed(rows), "")):
        rows |= page
    return rows


async def _mirror(core: Core, old: dict[str, Agent]) -> dict[str, Agent]:
    new = dict(core.registry.rows)
    lanes = iter(old | new)
    while some := list(itertools.islice(lanes, ledgers.MIRROR_PAGE)):
        if changes := [(lane, new.get(lane)) for lane in some if old.get(lane) != new.get(lane)]:
            await core.outbox.write(lambda txn: ledgers.update_mirror(txn, changes), sync=False)
        await anyio.lowlevel.checkpoint()
    return new


async def _prune(core: Core) -> None:
    last = -_PRUNE_SECONDS + anyio.current_time()
    while True:
        await anyio.sleep(1)
        if anyio.current_time() - last >= min(_PRUNE_SECONDS, core.config.settings.retention_messages / 4):
            last = anyio.current_time()
            after: int | None = 0
            with contextlib.suppress(AxiOwlError):
                while after is not None:
                    after = await core.outbox.write(lambda txn: upkeep.prune(txn, after or 0), sync=False)  # noqa: B023


async def _warm_up(core: Core) -> None:
    """Load what a later caller would wait for, in the first quiet moment: sends come first."""
    seen = -1
    while seen != (seen := core.outbox.tally.last_seq):
        await anyio.sleep(_QUIET_SECONDS)
    await core.load("axiowl.cli.app")
    await core.load("axiowl.mcp.server")
    core.edges.all()
    gc.freeze()
