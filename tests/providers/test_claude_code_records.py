"""Claude Code's files and receipts in states that its program cannot be made to leave on demand."""

import json
import os
import sys
import time
import uuid
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from axiowl.providers.base import Verdict
from axiowl.providers.claude_code import inbox, listings, proof, receipts, store
from axiowl.providers.claude_code.receipts import Receipt

FRAME, MESSAGE = "frame-id", "message-id"
PEER = {"kind": "peer", "msg_id": FRAME}
QUEUED = {"type": "queue-operation", "operation": "enqueue", "content": f"Message from bob {MESSAGE}"}
HOLD = {"type": "system", "content": "Held peer message — preview: «Message from bob». Review it below, or set"}
OTHER = {"type": "cost-state"}


def lines(*records):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records).encode()


def listing(status):
    found = {"pid": 1, "sessionId": "s", "status": status, "peerProtocol": 1, "messagingSocketPath": "/x"}
    return listings.parse(lines(found))


@pytest.mark.parametrize(
    ("records", "receipt", "status", "verdict"),
    [
        ([{"type": "attachment", "attachment": {"type": "queued_command", "origin": PEER}}], None, "busy", "seen"),
        ([{"type": "user", "origin": PEER}], Receipt("dropped"), None, "seen"),
        ([{"type": "api-request", "echo": {"origin": PEER}}], None, "idle", "possibly_sent"),
        ([QUEUED], None, "busy", "accepted"),
        ([QUEUED], None, "idle", "possibly_sent"),  # the user took it out of the queue
        ([QUEUED], None, None, "not_sent"),
        ([HOLD], Receipt("held"), None, "not_sent"),
        ([OTHER], None, None, "possibly_sent"),  # the session may keep no transcript
        ([QUEUED, {"type": "new-kind", "text": MESSAGE}], None, None, "possibly_sent"),
        ([HOLD], None, "waiting", "held_by_provider"),
        ([HOLD], None, "idle", "possibly_sent"),  # denied, with no receipt heard
        ([HOLD, OTHER], None, None, "possibly_sent"),
        ([HOLD], Receipt("denied"), "idle", "refused"),
        ([HOLD], Receipt("expired"), None, "refused"),
        ([], Receipt("dropped", "duplicate"), "idle", "refused"),
        ([], Receipt("dropped", "rate-limited"), "idle", "not_sent"),
    ],
)
def test_only_a_proved_loss_is_sent_again(records, receipt, status, verdict):
    trace = proof.trace_in(lines(*records), FRAME, MESSAGE)
    assert proof.judge(trace, receipt, status and listing(status), is_alive=bool(status)).verdict is Verdict(verdict)


KEYS = "type origin msg_id attachment content pid sessionId startedAt customTitle action dropped_msg_ids orig_msg_id"
WORDS = st.sampled_from(["user", "custom-title", "peer_message_status", "Held peer message", FRAME, MESSAGE, "\ud83e"])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
)


@given(st.lists(VALUES.map(lambda value: json.dumps(value).encode()) | st.binary(), max_size=4))
def test_any_bytes_can_be_read(pieces):
    data = b"\n".join(pieces)
    assert store.title_in(data).encode() is not None and isinstance(proof.trace_in(data, FRAME, MESSAGE), proof.Trace)
    assert all(isinstance(key, str) for key in receipts.parse(data))
    assert not (found := listings.parse(data)) or not found.process.is_alive()


def test_titles_and_folders_of_stored_sessions(tmp_path):
    def stored(folder, *records):
        path = tmp_path / "projects" / folder / f"{uuid.uuid4()}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(lines(*records) + b'{"type":"custom-title","customTitle":"torn')
        return path.stem

    first, large = {"type": "user", "message": "x" * 300_000, "cwd": "/a/b"}, {"pad": "x" * 600_000, "cwd": "/a/b/sub"}
    mine, models = {"type": "custom-title", "customTitle": "mine"}, {"type": "ai-title", "aiTitle": "model's"}
    wanted = {
        stored("-a-b", first, mine, models): ("mine", "/a/b"),
        stored("-a-b", models, first, large): ("model's", "/a/b"),
        stored("-a-b", first, {"type": "user", "result": mine}): ("", "/a/b"),
        stored("-a-tree", first, {"cwd": "/a/tree"}): ("", "/a/tree"),
    }
    stored("-a-b", mine)
    stored("-a-b/session/subagents", first)
    assert store.Store().conversations(tmp_path) == wanted
    assert store.Store().path(tmp_path, f"../-a-b/{next(iter(wanted))}") == ""


def test_a_listing_counts_only_for_the_process_that_wrote_it(tmp_path):
    ticks = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19] if sys.platform == "linux" else ""
    ours = {"pid": os.getpid(), "sessionId": "s", "procStart": ticks, "startedAt": int(time.time() * 1000)}
    path, found = tmp_path / "sessions" / "1.json", listings.Listings()
    path.parent.mkdir()
    path.write_bytes(lines(ours))
    assert found.live(tmp_path, "s") and not found.elsewhere(tmp_path)
    path.write_bytes(b"")
    assert found.live(tmp_path, "s")
    path.write_bytes(lines(ours | {"procStart": "1", "startedAt": 1000, "pidDomain": "linux:other:pid:[1]"}))
    assert not found.live(tmp_path) and found.elsewhere(tmp_path) == {"s"}


def test_escapes_count_against_the_size_of_a_frame():
    assert inbox.fits("x" * 900_000) and not inbox.fits("\n" * 600_000)
