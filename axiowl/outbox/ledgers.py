"""The small tables: evidence on its way to the logs, creates, and the registry's mirror."""

import sqlite3
from collections.abc import Mapping

import orjson

from axiowl.model import Agent, Json
from axiowl.outbox.lines import CREATES, restored
from axiowl.outbox.transaction import Transaction

_EVIDENCE_BYTES = 2 * 2**20
MIRROR_PAGE = 2000


def evidence_after(db: sqlite3.Connection, log: str, seq: int) -> tuple[bytearray, int]:
    """A bounded run of lines, and the seq of its last. It may begin with lines up to `seq`."""
    lines = bytearray()
    query = "SELECT last_seq, lines FROM evidence WHERE log = ? AND last_seq > ? ORDER BY id"
    for last_seq, more in db.execute(query, (log, seq)):
        lines += restored(db, more)
        seq = last_seq
        if len(lines) > _EVIDENCE_BYTES:
            break
    return lines, seq


def forget_evidence(txn: Transaction, synced: Mapping[str, int]) -> None:
    for log, seq in synced.items():
        txn.db.execute("DELETE FROM evidence WHERE log = ? AND last_seq <= ?", (log, seq))
        txn.set_meta(f"seq:{log}", seq)


def begin_create(txn: Transaction, request_id: str, fields: Json) -> Json | None:
    """None for a new request. For a repeat its result, which is empty if the first try never finished."""
    if row := txn.db.execute("SELECT result FROM creates WHERE id = ?", (request_id,)).fetchone():
        result: Json = orjson.loads(row[0] or "{}")
        return result
    txn.db.execute("INSERT INTO creates VALUES (?, '', ?)", (request_id, txn.now))
    txn.record(CREATES, "create_requested", {"create_id": request_id, **fields})
    return None


def end_create(txn: Transaction, request_id: str, event: str, result: Json) -> None:
    txn.db.execute("UPDATE creates SET result = ? WHERE id = ?", (orjson.dumps(result).decode(), request_id))
    txn.record(CREATES, event, {"create_id": request_id, **result})


def mirror_page(db: sqlite3.Connection, after: str) -> dict[str, Agent]:
    rows = db.execute("SELECT lane, row FROM agents WHERE lane > ? ORDER BY lane LIMIT ?", (after, MIRROR_PAGE))
    return {lane: Agent(*(tuple(v) if isinstance(v, list) else v for v in orjson.loads(row))) for lane, row in rows}  # type: ignore[arg-type]


def update_mirror(txn: Transaction, changes: list[tuple[str, Agent | None]]) -> None:
    gone = [(lane,) for lane, row in changes if not row]
    txn.db.executemany("DELETE FROM agents WHERE lane = ?", gone)
    rows = [(lane, orjson.dumps(tuple(row))) for lane, row in changes if row]
    txn.db.executemany("INSERT OR REPLACE INTO agents VALUES (?, ?)", rows)
