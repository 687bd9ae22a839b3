"""A state root of each format, made by scripts/keep_state_root.py, opens whole."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from axiowl.outbox.database import migrations

SCHEMA = "SELECT name, sql FROM sqlite_schema ORDER BY name"


def schema(home):
    home.run("broker", "start")
    home.run("broker", "stop")
    with contextlib.closing(sqlite3.connect(home.root / "outbox.db")) as db:
        return db.execute(SCHEMA).fetchall()


@pytest.mark.parametrize("number", range(1, len(migrations()) + 1))
def test_a_kept_state_root_opens_whole(home, other_home, puppets, number):
    kept = Path(__file__).with_name("state_roots") / f"format_{number}"
    shutil.copytree(kept, home.root, copy_function=shutil.copyfile)  # Wine lacks what the default needs
    expected = json.loads((home.root / "expected.json").read_text())
    sent = {message["to"]: message["message_id"] for message in expected["messages"]}
    for mode in ("ok", "refuse", "swallow", "hold", "busy"):
        puppets.set(mode, mode=mode, reach="on_resume" if mode == "hold" else "wakes_now")
    assert schema(home) == schema(other_home), "a migration was edited after this root was kept: add a new one"

    for message in expected["messages"]:
        assert home.json("status", message["message_id"], status=None).items() >= message.items()
    assert [mail["body"] for mail in home.lines("inbox", "--peek")] == expected["inbox"]
    for mail, body in zip(home.lines("inbox"), expected["inbox"], strict=True):
        assert mail["text"].startswith(f"Message from {mail['from']}\n") and f"```\n{body}\n```" in mail["text"]
    again = home.json("send", "--to", "worker", "--body", "ready?", "--run-id", "run-1", "--key", "once")
    assert (again["duplicate"], again["message_id"]) == (True, expected["messages"][0]["message_id"])
    assert home.lines("trace", sent["ok"])[0]["stages"][0]["event"] == "accepted_by_axiowl"
    puppets.set("busy", mode="ok")
    home.reaches(sent["busy"], "seen")
    assert "for busy" in puppets.texts("busy")[0] and not puppets.handed("swallow")
    assert not home.json("status")["problems"]
