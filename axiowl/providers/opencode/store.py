"""OpenCode's SQLite file, as 1.19.5 has it. The same file holds credentials, which nothing here selects. It blocks."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from axiowl.model import Json
from axiowl.providers import transcripts, vendor_db

_SESSIONS = """
    SELECT s.id, s.title, s.directory, p.worktree, s.agent, s.model, s.permission, s.time_archived,
        s.revert IS NOT NULL AS has_undone
    FROM session s LEFT JOIN project p ON p.id = s.project_id WHERE s.parent_id IS NULL
"""
_ROOT = """
    WITH RECURSIVE line(id, parent_id) AS (
        SELECT id, parent_id FROM session WHERE id = ?
        UNION SELECT s.id, s.parent_id FROM session s JOIN line ON s.id = line.parent_id
    ) SELECT id FROM line WHERE parent_id IS NULL
"""
_IS_USERS = "CASE WHEN json_valid(m.data) THEN json_extract(m.data, '$.role') END = 'user'"
_LAST_TURN = f"SELECT data FROM message m WHERE session_id = ? AND {_IS_USERS} ORDER BY time_created DESC LIMIT 1"
_PARTS = f"""
    SELECT p.data FROM message m CROSS JOIN part p ON p.message_id = m.id
    WHERE m.session_id = ? AND m.time_created >= ? AND {_IS_USERS} AND instr(p.data, ?)
"""


class Session(NamedTuple):
    session_id: str
    title: str
    folder: str
    repository: str
    """The top of its repository, if it is in one. A terminal anywhere in there lists the session."""
    agent: str
    model: str
    """JSON."""
    rules: str
    """JSON: permission rules of its own, which follow the agent's."""
    is_archived: bool
    has_undone: bool
    """Its user undid turns and can still redo them. The next prompt deletes them."""


class Store:
    def __init__(self, home: Path, env: Mapping[str, str]) -> None:
        data = Path(env.get("XDG_DATA_HOME") or home / ".local" / "share")  # on Windows and macOS too
        self.path = data / "opencode" / (env.get("OPENCODE_DB") or "opencode.db")

    def sessions(self) -> list[Session]:
        return [_session(row) for row in vendor_db.query(self.path, f"{_SESSIONS} AND s.time_archived IS NULL")]

    def session(self, session_id: str) -> Session | None:
        return next(map(_session, vendor_db.query(self.path, f"{_SESSIONS} AND s.id = ?", [session_id])), None)

    def root_of(self, session_id: str) -> Session | None:
        """A subagent runs in a session of its own, below the one that started it."""
        return next((self.session(row["id"]) for row in vendor_db.query(self.path, _ROOT, [session_id])), None)

    def settings_of(self, session: Session) -> Json:
        """The fields of a prompt that keep the session's agent, model and variant as they are."""
        agent, model = session.agent, transcripts.record(session.model.encode())
        if not agent:  # older sessions have these only on their turns, and a new one not at all
            rows = vendor_db.query(self.path, _LAST_TURN, [session.session_id])
            turn = transcripts.record(str(rows[0]["data"]).encode()) if rows else {}
            agent, model = transcripts.text_at(turn, "agent"), turn.get("model", {})
        provider, variant = transcripts.text_at(model, "providerID"), transcripts.text_at(model, "variant")
        name = transcripts.text_at(model, "id") or transcripts.text_at(model, "modelID")
        settings = {
            "agent": agent,
            "model": provider and name and {"providerID": provider, "modelID": name},
            "variant": variant != "default" and variant,
        }
        return {key: value for key, value in settings.items() if value}

    def holds_message(self, session_id: str, message_id: str, opening: str, since_ms: int = 0) -> bool:
        """Whether a user's turn starts with `opening`, which holds `message_id`."""
        rows = vendor_db.query(self.path, _PARTS, [session_id, since_ms, message_id])
        parts = (transcripts.record(str(row["data"]).encode()) for row in rows)
        return any(transcripts.text_at(part, "text").lstrip().startswith(opening) for part in parts)


def _session(row: Json) -> Session:
    names = ("id", "title", "directory", "worktree", "agent", "model", "permission")
    session_id, title, folder, worktree, agent, model, rules = (transcripts.text_at(row, name) for name in names)
    repository = "" if worktree == "/" else worktree
    return Session(
        session_id, title, folder, repository, agent, model, rules, bool(row["time_archived"]), bool(row["has_undone"])
    )
