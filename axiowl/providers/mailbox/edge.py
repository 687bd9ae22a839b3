"""A mailbox has no program behind it: its delivery rides in the commit that accepts the message."""

from typing import ClassVar

from axiowl.model import MAILBOX, Reach, Sighting, new_id
from axiowl.providers.base import Edge, Rating, Support

_YES = Rating.SUPPORTED


class MailboxEdge(Edge):
    support: ClassVar = {MAILBOX: Support(_YES, _YES, _YES, _YES, _YES, _YES, _YES)}
    methods = ("inbox",)

    def is_installed(self) -> bool:
        return True

    async def probe(self, session_id: str) -> Sighting:
        return Sighting(MAILBOX, session_id, reach=Reach.PULL_ONLY)

    async def create(self, provider: str, name: str, folder: str, greeting: str) -> Sighting:
        return Sighting(MAILBOX, new_id(), reach=Reach.PULL_ONLY)

    async def rename(self, provider: str, session_id: str, name: str) -> str:
        return name
