"""Which session ids are safe to use."""

import re

_SESSION_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")


def is_plain_id(session_id: str) -> bool:
    """Ids come from hand-edited rows too, and go into paths and command lines."""
    return bool(_SESSION_ID.fullmatch(session_id))
