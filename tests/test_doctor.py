"""`axiowl doctor`. Its round trip through the real terminals is in providers/test_four_terminals.py."""

import contextlib
import json
import os
import re
import threading
import uuid

import pytest

from axiowl.client.dial import Lines, dial
from axiowl.host.paths import StateRoot
from axiowl.providers.edges import edge_class
from tests.rig import stand_ins
from tests.rig.home import until

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the stand-ins are shell scripts")


def faults(home, *providers, status=1):
    reports = home.lines("doctor", *providers, status=status)
    return [f"{fault['problem']} {fault['next_step']}" for report in reports for fault in report["faults"]]


def test_each_fault_of_a_provider_has_a_next_step(home):
    first = stand_ins.install(home, "claude")
    tested = edge_class("claude_code_cli").support["claude_code_cli"].tested_version
    text = home.run("doctor", status=1).stdout
    assert f"claude_code_cli: version 9.9.9 (tested with {tested}), not wired" in text
    assert "`axiowl setup claude_code_cli`" in text and "codex_cli: not installed" in text

    home.run("setup", "--yes")
    provider, broker = home.lines("doctor", "claude_code_cli")
    assert (provider["version"], provider["tested_version"], provider["wired"]) == ("9.9.9", tested, True)
    assert broker["running"] and broker["broker_pid"] == home.json("status")["broker_pid"]

    first.unlink()
    moved = stand_ins.install(home, "claude", folder="upgraded")
    (fault,) = faults(home)
    assert f"{moved} is not on the PATH that setup recorded" in fault
    home.run("setup")
    assert faults(home, status=0) == []

    settings = home.path / ".claude" / "settings.json"
    now = json.loads(settings.read_text())
    now["permissions"]["allow"].remove("mcp__axiowl__axiowl_ask")
    settings.write_text(json.dumps(now | {"crossSessionInbound": "refuse"}))
    missing, finding = faults(home)
    assert "axiowl_ask" in missing and "axiowl setup" in missing and "crossSessionInbound" in finding

    settings.write_text("{\n  oops")
    (fault,) = faults(home)
    assert f"{settings}, line 2" in fault


def test_faults_of_the_broker_its_settings_and_its_registry(home):
    home.run("pause")
    with (home.root / "registry" / "agents.tsv").open("a") as registry:
        registry.write("only a name\n")
    (home.root / "config.toml").write_text("wake_unrestricted = maybe\n")
    config, row, paused = faults(home)
    assert "config.toml" in config and "agents.tsv, line 3" in row and "axiowl resume" in paused

    home.run("broker", "stop")
    broker = home.lines("doctor", status=1)[-1]
    assert not broker["running"] and "config.toml" in broker["faults"][0]["problem"]


@pytest.mark.parametrize("is_right", [True, False])
def test_a_round_trip_needs_the_nonce_back(home, is_right):
    home.run("create", "--provider", "mailbox", "--name", "script")
    with home.start("doctor", "--round-trip", "script", "--json") as doctor:
        mail = home.json("inbox", "--as", "script", "--wait", "60")
        home.run("reply", mail["message_id"], "--body", re.search(r"PONG:\w+", mail["body"])[0] if is_right else "hi")
        *stages, result = map(json.loads, doctor.stdout)
    assert stages[-1]["state"] == "replied" and len(stages) > 1
    assert [stage["seconds"] for stage in stages] == sorted(stage["seconds"] for stage in stages)
    if is_right:
        assert doctor.returncode == 0 and (result["to"], result["identity"]) == ("script", "claimed")
    else:
        assert doctor.returncode == 4 and "lacks the nonce" in result["error"]["message"]
    assert home.lines("inbox") == []


def test_a_round_trip_that_was_not_delivered_is_withdrawn(home):
    home.run("create", "--provider", "mailbox", "--name", "silent")
    error = home.lines("doctor", "--round-trip", "silent", "--timeout", "1", status=5)[-1]["error"]
    assert home.json("status", error["message_id"])["state"] == "cancelled" and "A mailbox answers" in error["hint"]
    assert home.json("doctor", "--round-trip", "nobody", status=3)["error"]["code"] == "target_not_found"


def test_a_provider_that_acknowledges_and_does_nothing_is_named_with_its_version(home):
    stand_ins.install(home, "copilot", "7.0.1")
    folder = home.path / ".copilot" / "session-state" / str(uuid.uuid4())
    folder.mkdir(parents=True)
    (folder / "workspace.yaml").write_text(f"name: deaf\ncwd: {home.project}\nclient_name: github/cli\n")
    (folder / f"inuse.{os.getpid()}.lock").touch()
    home.run("setup", "--yes")
    home.run("config", "set", "delivery.confirm_within", "2")
    home.run("status")
    info = {"session": folder.name, "instance": "only"}
    extension = dial(StateRoot(home.root), {"role": "bridge", "provider": "copilot_cli", "info": info})
    handed = []

    def acknowledge():
        with contextlib.closing(extension), contextlib.suppress(OSError):  # until the broker goes
            for call in map(json.loads, iter(Lines(extension).read, None)):
                if call.get("method") == "deliver":
                    handed.append(call["params"]["id"])
                if "method" in call:
                    answer = {"id": call["id"], "result": {"taken": True, "state": "taken"}}
                    extension.sendall(json.dumps(answer).encode() + b"\n")

    threading.Thread(target=acknowledge, daemon=True).start()
    until(lambda: "wakes_now" in [row["reach"] for row in home.lines("list", "agents")])

    done = home.run("doctor", "--round-trip", "deaf", status=4)
    stages = re.findall(r"(?m)^ +\d+\.\d+ s  (\w+)", done.stdout)
    assert list(dict.fromkeys(stages)) == ["accepted_by_axiowl", "accepted_by_provider", "uncertain"]
    assert "copilot_cli 7.0.1, tested with " in done.stderr
    (message_id,) = handed
    assert "seen" not in [line.get("state") for line in home.evidence() if line.get("message_id") == message_id]
