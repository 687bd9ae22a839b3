"""The agents that can be messaged, kept ready so that counting or listing a few does not read every row."""

from axiowl.model import Agent
from axiowl.text import fold


class Directory:
    """Each collection is keyed by lane. An agent that is added or enabled goes last."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        """What a search looks in."""
        self.mailboxes: dict[str, None] = {}
        self.sessions: dict[str, None] = {}
        """All that are not this node's mailboxes."""

    def put(self, lane: str, row: Agent, is_mailbox: bool) -> None:
        if not (row.enabled and row.sendable):
            self.remove(lane)
            return
        words = row.display_name, *row.aliases, row.provider, row.provider_session_id, row.node_id, row.folder
        self.texts[lane] = fold(" ".join(words))
        (self.mailboxes if is_mailbox else self.sessions)[lane] = None

    def remove(self, lane: str) -> None:
        for lanes in (self.texts, self.mailboxes, self.sessions):
            lanes.pop(lane, None)

    def holding(self, query: str) -> dict[str, str]:
        wanted = fold(query)
        return {lane: text for lane, text in self.texts.items() if wanted in text} if wanted else self.texts
