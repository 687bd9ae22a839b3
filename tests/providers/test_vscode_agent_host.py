"""Copilot sessions in VS Code, against the fake agent host. The contract suite covers the rest."""

import pytest

from tests.rig.home import until
from tests.rig.vendors import fake_host
from tests.rig.vendors.vscode_agent_host import TOKEN, CopilotInVsCode


@pytest.fixture
def session(home, model):
    vendor = CopilotInVsCode(home, model)
    home.run("setup", vendor.provider, "--yes")
    return vendor.open("helper")


def waits(home, message_id, words):
    until(lambda: words in home.json("status", message_id)["reason"], 60)


def test_an_echo_is_no_proof_and_nothing_is_queued_behind_a_failed_turn(session, home, model):
    fake_host.set_switches(home, signed_out=True)
    home.run("config", "set", "delivery.confirm_within", "1")
    home.reaches(home.send("helper", "note-first"), "uncertain")
    waits(home, home.send("helper", "note-second"), "last turn failed")
    assert "note-second" not in session.program.request("screen", session.id)
    assert not model.turns_with("note-")


def test_a_session_is_one_row_and_is_not_woken_to_run_unapproved(session, home, model):
    home.run("discover")
    rows = [row for row in home.lines("list", "agents", "--all") if row["provider"] != "mailbox"]
    assert [(row["provider"], row["provider_session_id"]) for row in rows] == [("vscode_copilot_backed", session.id)]

    session.program.request("let_go", session.id, {"autoApprove": "autoApprove"})
    held = home.send("helper", "PING:woken")
    assert "wake_unrestricted" in home.reaches(held, "held")["reason"]
    home.run("release", held)
    home.reaches(held, "replied")


def test_mail_waits_while_the_token_is_refused(session, home):
    (entry,) = home.path.glob(".config/Code/agent-host/local-endpoint/entries/*.json")
    published = entry.read_text()
    entry.write_text(published.replace(TOKEN, "stale-token"))
    waits(home, message := home.send("helper", "hello again"), "did not answer")
    entry.write_text(published)
    home.reaches(message, "seen")
    logs = "".join(file.read_text() for file in (home.root / "logs").iterdir())
    assert TOKEN not in logs and "stale-token" not in logs
