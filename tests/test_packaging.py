"""The package as a stranger gets it: a wheel, installed away from the checkout, and upgraded while in use."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
import time
import venv
import zipfile
from pathlib import Path

import pytest

from axiowl import __version__
from tests.rig import stand_ins, wheels
from tests.rig.home import until
from tests.rig.mcp_host import McpHost

NEWER = "999.0.0"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return wheels.build(tmp_path_factory.mktemp("this"))


@pytest.fixture(scope="module")
def newer_wheel(tmp_path_factory):
    return wheels.build(tmp_path_factory.mktemp("newer"), NEWER)


class Installation:
    """A venv. Tests have no network, so it borrows this one's dependencies, but not its link to the checkout."""

    def __init__(self, home, name, wheel):
        self._folder = home.path / name
        venv.create(self._folder, symlinks=os.name == "posix")
        places = sysconfig.get_paths("venv", {"base": self._folder, "platbase": self._folder})
        self.package, self.command = Path(places["purelib"], "axiowl"), [str(Path(places["scripts"], "axiowl"))]
        self.package.with_name("borrowed.pth").write_text(sysconfig.get_path("purelib"))
        self.install(wheel)

    def install(self, wheel):
        uv = [sys.executable, "-m", "uv", "pip", "install", "--python", self._folder, "--offline", "--no-deps"]
        subprocess.run([*uv, "--no-cache", "--quiet", wheel], check=True)


def versions_started(home):
    return [line["version"] for line in home.evidence("events") if line["event"] == "broker_started"]


def test_a_wheel_is_whole_and_works_away_from_the_checkout(home, wheel):
    def files(folder, under):
        found = (path for path in (wheels.CHECKOUT / folder).rglob("*.*") if path.suffix != ".pyc")
        return {f"{under}{path.relative_to(wheels.CHECKOUT).as_posix()}" for path in found}

    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == files("axiowl", "") | files("migrations", "axiowl/")
    assert {"axiowl/py.typed", "axiowl/migrations/0001_outbox.sql", "axiowl/providers/bridge.js"} <= packed

    installed = Installation(home, "venv", wheel)
    home.command = installed.command
    home.send("mailbox", "hello")
    assert home.json("inbox")["body"] == "hello"
    stand_ins.install(home, "opencode")
    (plan,) = home.lines("setup", "opencode_cli", "--dry-run")
    assert plan["state"] == "planned" and not any(Path(change["path"]).exists() for change in plan["changes"])
    home.run("setup", "opencode_cli", "--yes")
    written = "".join(Path(change["path"]).read_text("utf-8") for change in plan["changes"])
    assert "function connectBridge" in written and str(wheels.CHECKOUT) not in written


def test_an_upgrade_in_place_loses_nothing(home, wheel, newer_wheel):
    installed = Installation(home, "venv", wheel)
    home.command = installed.command
    queued = home.send("mailbox", "queued before")
    idle, waiting = McpHost(home, "--as", "idle"), McpHost(home, "--as", "waiting")
    waiting.begin("ask", to=["mailbox"], body="asked before", wait_seconds=50)
    question = until(lambda: home.lines("inbox", "--peek")[1:])[0]["message_id"]

    # The worst moment: the broker dies while an installer has taken the old files away.
    pid = home.json("status")["broker_pid"]
    shutil.move(installed.package, away := home.path / "away")
    home.kill_broker(pid)
    idle.begin("send_message", to="mailbox", body="sent meanwhile")
    time.sleep(1)  # for both pipes to try, and fail, to start a broker: they show nothing while they wait
    shutil.move(away, installed.package)
    assert idle.result()["state"] == "accepted_by_axiowl"

    installed.install(newer_wheel)
    home.run("reply", question, "--body", "answered after")
    assert waiting.result()["messages"][0]["reply"]["body"] == "answered after"
    idle.call("send_message", to="mailbox", body="sent after")
    mail = home.lines("inbox")
    assert [each["body"] for each in mail] == ["queued before", "sent meanwhile", "sent after"]
    assert mail[0]["message_id"] == queued
    assert until(lambda: versions_started(home)[2:]) == [NEWER]


def test_of_two_installations_the_newer_one_serves(home, wheel, newer_wheel):
    older, newer = Installation(home, "older", wheel).command, Installation(home, "newer", newer_wheel).command
    home.command = older
    session = McpHost(home, "--as", "me")
    session.call("whoami")
    before = home.json("status")["broker_pid"]
    home.command = newer
    home.run("hook", "mailbox", "event", stdin="{}")  # it could not start the next broker, so it stops none
    home.command = older
    assert home.json("status")["broker_pid"] == before

    session.begin("read_inbox", wait_seconds=50)
    home.command = newer
    home.send("me", "from the newer")
    assert [mail["body"] for mail in session.result()["messages"]] == ["from the newer"]
    after = home.json("status")["broker_pid"]
    home.command = older
    home.send("mailbox", "from the older")
    assert home.json("status")["broker_pid"] == after != before
    until(lambda: versions_started(home)[-1] == NEWER)
    assert versions_started(home)[0] == __version__


def test_a_newer_database_is_refused_and_left_alone(home):
    home.send("mailbox", "kept")
    home.run("broker", "stop")
    database = home.root / "outbox.db"
    with contextlib.closing(sqlite3.connect(database)) as db:
        db.execute("PRAGMA user_version = 999")
    before = database.read_bytes()
    error = home.json("send", "--to", "mailbox", "--body", "x", status=1)["error"]
    assert error["code"] == "newer_database" and "format 999" in error["message"] and "Upgrade" in error["hint"]
    assert "newer_database" in McpHost(home).greeting["error"]["message"]
    assert database.read_bytes() == before
