"""What the agent host notes about its Copilot sessions, in `agentSessionData/<id>/session.db`. All of it blocks.

The host names a session by one id and Copilot by another, and each id has a database that points to the other. The
endpoint does not tell the pair. AxiOwl uses Copilot's, so that a session is one row whichever program shows it.
"""

import base64
import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from axiowl.providers import vendor_db
from axiowl.providers.session_ids import is_plain_id
from axiowl.providers.transcripts import record, text_at

_CHAT = re.compile(r"ahp-chat://([^/]+)/([\w-]+)")
_NOTES = """SELECT key, CAST(value AS TEXT) AS value FROM session_metadata
    WHERE key IN ('peerChatBacking', 'defaultChatProviderData', 'customTitle', 'configValues')"""


class Hosted(NamedTuple):
    root: Path
    session: str
    """The host's URI for it."""
    side_chat: str
    """The chat's URI, where it is not the session's main one."""
    title: str
    skips_approvals: bool


class HostNotes:
    def __init__(self) -> None:
        self._known = vendor_db.Cache(_read_notes)

    def find(self, roots: Iterable[Path], copilot_id: str) -> Hosted | None:
        for root in roots:
            if not (own := self._notes(root, copilot_id)):
                continue
            # With no pointer, the host took the session over from the extension, and kept its id.
            session, side_chat = f"copilotcli:/{copilot_id}", ""
            if chat := _CHAT.fullmatch(own.get("peerChatBacking", "")):
                with contextlib.suppress(ValueError):
                    session = base64.urlsafe_b64decode(chat[2] + "==").decode()
                side_chat = "" if chat[1] == "default" else chat[0]
            notes = self._notes(root, session.rpartition("/")[2])
            config = record(notes.get("configValues", "").encode())
            skips = config.get("autoApprove") == "autoApprove" or config.get("mode") == "autopilot"
            return Hosted(root, session, side_chat, "" if side_chat else notes.get("customTitle", ""), skips)
        return None

    def copilot_id(self, roots: Iterable[Path], host_id: str) -> str:
        pointers = (self._notes(root, host_id).get("defaultChatProviderData", "") for root in roots)
        return text_at(record(next(filter(None, pointers), "").encode()), "sdkSessionId") or host_id

    def _notes(self, root: Path, name: str) -> dict[str, str]:
        path = root / "agentSessionData" / name / "session.db"
        return self._known.get(path) if is_plain_id(name) and path.exists() else {}


def _read_notes(path: Path) -> dict[str, str]:
    # The file exists for a moment before its tables do.
    rows = vendor_db.query(path, _NOTES) if vendor_db.columns(path, "session_metadata") else []
    return {row["key"]: row["value"] for row in rows}
