"""A full, read-only, deleted or damaged store, and a clock that jumps. Each is named, and passes with its cause."""

import contextlib
import json
import os
import shutil
import sqlite3

import pytest

import axiowl
from tests.rig.home import has_ended, until

SEND = ("send", "--to", "mailbox", "--body", "x")
YEAR = 365 * 86_400


def problems(owl):
    return " ".join(owl.call("status")["problems"])


def bodies(mail):
    return [each.body for each in mail]


def test_a_full_disk_refuses_mail_and_loses_none(home, small_disk, puppets, owl, broker):
    session, first = puppets.set("s", mode="busy"), broker()
    waiting = owl.send(session, "waits").message_id
    lent = owl.send("mailbox", "read as the disk fills").message_id
    owl.call("inbox", mailbox="mailbox", timeout=0.0, limit=1, peek=False, after=0)
    with contextlib.suppress(OSError), open(home.root / "filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    kept = []
    with pytest.raises(axiowl.AxiOwlError, match=r"storage_full.*is full"):
        for number in range(10_000):
            kept.append(owl.send("mailbox", str(number)).message_id)
    assert home.json(*SEND, status=6)["error"]["code"] == "storage_full"
    assert home.json("config", "set", "brake.hops", "9", status=6)["error"]["code"] == "storage_full"
    with pytest.raises(axiowl.AxiOwlError, match="storage_full"):
        owl.call("written", ids=[lent])
    puppets.set(session, mode="ok")
    assert "is full" in problems(owl) and not puppets.handed(session)

    (home.root / "filler").unlink()
    until(lambda: owl.status(waiting).state == owl.status(lent).state == "seen")
    kept.append(owl.send("mailbox", "after").message_id)
    assert [mail.message_id for mail in owl.inbox()] == kept and puppets.handed(session) == [waiting]
    until(lambda: not problems(owl) and home.evidence()[-1]["message_id"] == kept[-1])
    assert [line["seq"] for line in home.evidence()] == list(range(1, len(home.evidence()) + 1))
    assert broker() == first


def test_a_broker_cannot_start_on_a_full_or_read_only_disk_and_then_can(home, small_disk, owl):
    small_disk("size=4k")
    assert home.json(*SEND, status=6)["error"]["code"] == "storage_full"
    small_disk("size=4m")
    owl.send("mailbox", "kept")
    home.run("broker", "stop")
    until(lambda: not home.processes())
    small_disk("ro")
    error = home.json(*SEND, status=1)["error"]
    assert "Read-only file system" in error["message"] and str(home.root) in error["message"]
    small_disk("rw")
    assert bodies(owl.inbox()) == ["kept"]


def test_files_that_may_not_be_used_are_named_and_taken_up_again(home, start_unprivileged, owl):
    home.root.mkdir(mode=0o500)
    assert "Permission denied" in json.loads(start_unprivileged().stdout)["error"]["message"]
    home.root.chmod(0o700)
    assert start_unprivileged().returncode == 0

    log, registry = home.root / "logs" / "delivery.jsonl", home.root / "registry"
    log.chmod(0o400)
    registry.chmod(0o500)
    sent = owl.send("mailbox", "x").message_id
    with pytest.raises(axiowl.AxiOwlError, match=r"storage_failed.*agents.tsv cannot be written"):
        owl.create("mailbox", "worker")
    until(lambda: "logs cannot be written" in problems(owl))
    log.chmod(0o600)
    registry.chmod(0o700)
    until(lambda: sent in log.read_text() and not problems(owl))

    edits = {registry / "agents.tsv": "bob\t\tmailbox\tb1\n", home.root / "config.toml": "body.max_bytes = 3\n"}
    for path, line in edits.items():
        (new := home.path / "new").write_text((path.read_text() if path.exists() else "") + line)
        new.chmod(0)
        new.replace(path)
        assert f"{path}: Permission denied" in problems(owl)
        path.chmod(0o600)
        assert not problems(owl)
    assert owl.send("bob", "123").to == "bob"
    with pytest.raises(axiowl.AxiOwlError, match="body_too_large"):
        owl.send("bob", "1234")


def test_what_is_deleted_under_the_broker_is_made_again(home, owl, broker):
    for name, loses_mail in [("logs", False), ("run/endpoint", False), ("run", False), ("outbox.db", True), ("", True)]:
        owl.send("mailbox", "before")
        old, path = broker(), home.root / name
        path.rename(home.path / f"deleted-{path.name}")
        if name != "logs":
            until(lambda: has_ended(old))  # noqa: B023
        sent = home.send("mailbox", "after")
        assert bodies(owl.inbox()) == ["before", "after"][loses_mail:], name
        log = home.root / "logs" / "delivery.jsonl"
        until(lambda: log.exists() and sent in log.read_text())  # noqa: B023


def test_no_receipt_is_given_for_a_database_that_was_deleted(home, owl):
    owl.send("mailbox", "x")
    (home.root / "outbox.db").unlink()
    try:
        receipt = owl.send("mailbox", "y")
    except axiowl.AxiOwlError as error:
        assert "was deleted" in error.message
    else:  # a new broker took it
        assert owl.status(receipt.message_id)


def test_a_damaged_database_is_named_and_never_replaced(home, owl):
    owl.send_many({"to": "mailbox", "body": f"m{number}"} for number in range(200))
    home.run("broker", "stop")
    path = home.root / "outbox.db"
    good = path.read_bytes()
    for bad in (b"", b"not a database" * 999, good[: len(good) // 2], good[:8192] + b"\xff" * (len(good) - 8192)):
        path.write_bytes(bad)
        error = home.json(*SEND, status=1)["error"]
        assert error["code"] == "storage_damaged" and str(path) in error["message"] and "backup" in error["hint"]
        assert path.read_bytes() == bad
    path.write_bytes(good)
    assert len(owl.inbox()) == 200


def test_a_damaged_body_fails_alone_and_is_never_handed_over(home, puppets, owl):
    session = puppets.set("s", mode="busy")
    bad = [owl.send(to, "delete /tmp/a").message_id for to in ("mailbox", session)]
    good = [owl.send(to, "intact").message_id for to in ("mailbox", session)]
    home.run("broker", "stop")
    path = home.root / "outbox.db"
    path.write_bytes(path.read_bytes().replace(b"delete /tmp/a", b"delete /tmp/*"))
    puppets.set(session, mode="ok")
    until(lambda: owl.status(good[1]).state == "seen")
    assert puppets.handed(session) == good[1:]
    assert [mail.body for mail in owl.inbox() if mail.sender != "axiowl"] == ["intact"]
    assert all(owl.status(each).state == "failed" and "damaged" in owl.status(each).reason for each in bad)


def test_a_clock_jump_expires_and_prunes_nothing_early_or_late(home, puppets, owl):
    def is_kept(message_id):
        with contextlib.suppress(axiowl.AxiOwlError):
            return owl.status(message_id)

    puppets.set_clock(0)
    session = puppets.set("s", mode="busy")
    waiting, unread = owl.send(session, "x").message_id, owl.send("mailbox", "unread").message_id
    finished = owl.cancel(owl.send("mailbox", "once", key="k").message_id).message_id
    puppets.set_clock(YEAR)
    until(lambda: "clock_stepped" in [line["event"] for line in home.evidence("events")])
    home.kill_broker()  # a new one prunes at once
    until(lambda: owl.status(soon := owl.send(session, "y", expires=1.5).message_id) and home.reaches(soon, "expired"))
    assert owl.status(waiting).state == "accepted_by_axiowl" and is_kept(finished)
    assert owl.send("mailbox", "once", key="k").duplicate

    ahead = owl.cancel(owl.send("mailbox", "finished while the clock was ahead").message_id).message_id
    soon = owl.send(session, "z", expires=2).message_id
    puppets.set_clock(0)
    home.run("config", "set", "retention.messages", "1")
    until(lambda: not is_kept(ahead) and not is_kept(finished) and not is_kept(soon))
    puppets.set(session, mode="ok")
    until(lambda: puppets.handed(session) == [waiting])
    assert owl.status(unread).state == "accepted_by_provider"


def test_logs_rotate_and_the_database_is_reused(home, owl):
    home.root.mkdir()
    (home.root / "config.toml").write_text("[retention]\nmessages = 0.2\nlog_bytes = 100_000\nlog_files = 2\n")
    for _ in range(4):
        last = owl.send_many({"to": "mailbox", "body": "x" * 10_000} for _ in range(300))[-1].message_id
        assert len(owl.inbox()) == 300
        until(lambda: "error" in home.json("status", last, status=None))  # noqa: B023
    home.run("broker", "stop")
    assert len([*(home.root / "logs").glob("delivery.*.jsonl")]) == 2
    assert os.path.getsize(home.root / "outbox.db") < 2 * 300 * 10_000
    shutil.copy(home.root / "outbox.db", home.path / "copy.db")
    with contextlib.closing(sqlite3.connect(home.path / "copy.db")) as db:
        counts = "SELECT (SELECT count(*) FROM messages), (SELECT count(*) FROM contents)"
        assert db.execute(counts).fetchone() == (0, 0)
