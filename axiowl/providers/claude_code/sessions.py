"""Sessions as a sender sees them: the open ones and the stored ones put together."""

import time
from collections.abc import Callable
from pathlib import Path

from anyio import to_thread

from axiowl.model import Reach, Sighting
from axiowl.providers.base import EdgeHost
from axiowl.providers.claude_code.listings import Listing, Listings
from axiowl.providers.claude_code.store import Conversation, Store, was_typed_last
from axiowl.providers.headless import BUSY, HeadlessTurns

PROVIDER = "claude_code_cli"
CLEARED = "its user cleared this conversation"
ELSEWHERE = "the session is listed as open in another container or on another machine"


class Sessions:
    def __init__(self, host: EdgeHost, config: Callable[[], Path], turns: HeadlessTurns) -> None:
        self._host, self._config, self._turns = host, config, turns
        self._started_at = time.time()
        self._prompted_at: dict[str, float] = {}
        self.listings, self.store = Listings(), Store()

    @property
    def config(self) -> Path:
        return self._config()

    def opened(self, session_id: str) -> Listing | None:
        """The program that has it open, unless that is only the host that we started for a message."""
        return next(filter(self._is_theirs, self.listings.live(self.config, session_id)), None)

    def hosted(self, session_id: str) -> Listing | None:
        return next((each for each in self.listings.live(self.config, session_id) if not self._is_theirs(each)), None)

    async def transcript(self, session_id: str) -> str:
        return self.store.known_path(session_id) or await to_thread.run_sync(self.store.path, self.config, session_id)

    async def stored(self, session_id: str) -> Conversation | None:
        return await to_thread.run_sync(self.store.conversation, self.config, session_id)

    async def cleared(self) -> frozenset[str]:
        return await to_thread.run_sync(self.store.cleared, self.config)

    async def all(self) -> list[Sighting]:
        stored = await to_thread.run_sync(self.store.conversations, self.config)
        cleared, elsewhere = await self.cleared(), self.listings.elsewhere(self.config)
        found = {key: _closed(key, each, key in cleared, key in elsewhere) for key, each in stored.items()}
        live = filter(self._is_theirs, reversed(self.listings.live(self.config)))
        return list((found | {each.session_id: _open(each) for each in live}).values())

    async def one(self, session_id: str) -> Sighting | None:
        if listing := self.opened(session_id):
            await self.notice_typed_turn(listing)
            return _open(listing)
        if not (stored := await self.stored(session_id)):
            return None
        is_cleared = session_id in await self.cleared()
        found = _closed(session_id, stored, is_cleared, session_id in self.listings.elsewhere(self.config))
        return found._replace(waits_for=BUSY) if self._turns.is_running(session_id) else found

    async def notice_typed_turn(self, listing: Listing) -> None:
        """Reset the loop depth, once for each typed turn. Call it before the session sends, and before it is handed
        a message, whose depth an older turn must not reset."""
        session_id = listing.session_id
        if listing.prompted_at <= self._prompted_at.get(session_id, 0):
            return
        self._prompted_at[session_id] = listing.prompted_at
        # An earlier broker may have delivered something since.
        is_news = listing.prompted_at > self._started_at
        if is_news or await to_thread.run_sync(was_typed_last, await self.transcript(session_id)):
            await self._host.user_turn(session_id)

    def _is_theirs(self, listing: Listing) -> bool:
        return not self._turns.owns(listing.session_id, listing.process.pid)


def _open(listing: Listing) -> Sighting:
    reach = Reach.WAKES_NOW if listing.inbox else Reach.PULL_ONLY
    return Sighting(PROVIDER, listing.session_id, listing.title, listing.folder, reach, True, listing.waits_for)


def _closed(session_id: str, stored: Conversation, is_cleared: bool, is_elsewhere: bool) -> Sighting:
    # After /clear both conversations have the user's title, and it must go on meaning the new one.
    title = f"{stored.title} (cleared)" if is_cleared and stored.title else stored.title
    if is_elsewhere:
        return Sighting(PROVIDER, session_id, title, stored.folder, Reach.UNREACHABLE, waits_for=ELSEWHERE)
    waits_for = CLEARED if is_cleared else "the session is closed, and must be resumed"
    return Sighting(PROVIDER, session_id, title, stored.folder, Reach.ON_RESUME, waits_for=waits_for)
