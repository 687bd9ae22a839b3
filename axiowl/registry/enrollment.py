"""What a sighting does to the registry. It never undoes a person's name, alias, `enabled` or `sendable`."""

import time

from axiowl import envelope
from axiowl.model import MAILBOX, Agent, Sighting, iso
from axiowl.text import one_line

_SEEN_GRAIN = 3600
"""`last_seen_at` moves this coarsely, so that a scan that finds nothing new does not rewrite the file."""


def is_storable(session_id: str) -> bool:
    return bool(session_id) and one_line(session_id, 1000) == session_id


def enrolled(old: Agent | None, seen: Sighting, node: str, source: str) -> Agent:
    """The row for a session. It is sendable only with a name, provider, session id, node and the edge's proof."""
    now = time.time()
    title, problem, folder = one_line(seen.title), one_line(seen.problem, 500), one_line(seen.folder, 4096)
    if envelope.is_mail(title):  # a body must not reach the registry or the logs as a name
        title = ""
    if not old:
        name = title or f"{seen.provider}-{seen.session_id[-8:]}"
        # A mailbox's name is no provider's title: nothing but a person changes it.
        tracked = "" if seen.provider == MAILBOX else name
        old = Agent(
            name, (), seen.provider, seen.session_id, node, True, True, source, iso(now), provider_title=tracked
        )
    row = old
    if title and title != old.display_name and old.display_name == old.provider_title:
        row = row._replace(display_name=title, provider_title=title)
    if problem != old.last_error and (old.sendable or old.last_error):  # else it was a person who said `false`
        row = row._replace(sendable=not problem, last_error=problem)
    if seen.provider != old.provider or (folder and folder != old.folder):
        row = row._replace(provider=seen.provider, folder=folder or old.folder)
    if row is not old or old.last_seen_at < iso(now - _SEEN_GRAIN):
        row = row._replace(last_seen_at=iso(now), last_verified_at=old.last_verified_at if problem else iso(now))
    return row
