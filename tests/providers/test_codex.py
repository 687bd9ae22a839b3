"""The real Codex, in plain terminals on its daemon."""

import re
import shlex

import pytest

from tests.rig.home import AXIOWL, until
from tests.rig.model import call
from tests.rig.responses import own_tool
from tests.rig.vendors.codex import Codex

pytestmark = [pytest.mark.needs(*Codex.needs), pytest.mark.timeout(480)]

FULL_ACCESS = "--dangerously-bypass-approvals-and-sandbox"


def shell_output(codex, session, command):
    """Have a session run a shell command, and return what it printed."""
    earlier = len(codex.model.turns)
    codex.home.send(session.id, own_tool("exec_command", cmd=command, yield_time_ms=30_000))
    return until(lambda: [text for turn in codex.model.turns[earlier:] for text in turn.tool_results], 90)[-1]


@pytest.mark.parametrize("root", [".axiowl", "state"])
def test_two_terminals_message_each_other(home, model, root):
    if root == ".axiowl":
        del home.env["AXIOWL_HOME"]
    codex = Codex(home, model).set_up()
    home.run("config", "set", "brake.hops", "2")
    asker, expert = codex.open("asker"), codex.open("expert")

    asker.prompt(call("axiowl_send_message", to="expert", body="PING:question"))
    question, answer = model.sees("PING:question"), model.sees("PONG:question")
    assert (question.session, answer.session) == (expert.id, asker.id)
    assert "Message from asker" in question.text and "Message from expert" in answer.text
    expert.shows("PING:question")
    asker.shows("PONG:question")
    status = home.reaches(re.search(r'"receipt_for": ?"(.*?)"', question.text)[1], "replied")
    assert (status["from"], status["identity"]) == ("asker", "provider")

    # A question that the user types starts a new exchange, so it does not count towards the loop brake.
    codex.finishes(asker.id)
    asker.prompt(call("axiowl_send_message", to="expert", body="PING:another"))
    model.sees("PONG:another")

    # The sandbox cuts the same session's shell off from the broker.
    codex.finishes(expert.id)
    output = shell_output(codex, expert, shlex.join([*AXIOWL, "send", "--to", "mailbox", "--body", "by shell"]))
    assert "exited with code 1" in output and "axiowl_send_message" in output and "Traceback" not in output
    assert home.lines("inbox") == []
    assert list(home.path.rglob("outbox.db")) == [home.path / root / "outbox.db"]

    # A subagent sends as its root, and is no address itself.
    task = call("axiowl_send_message", to="mailbox", body="from below")
    home.send("asker", own_tool("spawn_agent", "multi_agent_v1", message=task))
    (mail,) = until(lambda: home.lines("inbox", "--wait", "5"), 90)
    assert (mail["body"], mail["from"], mail["identity"]) == ("from below", "asker", "provider")
    subagent = model.sees(task).session
    assert subagent != asker.id
    home.run("send", "--to", subagent, "--body", "hello", status=3)


def test_a_thread_that_is_asking_interrupted_or_finishing(home, model):
    codex = Codex(home, model).set_up()
    session = codex.open("worker")

    # An approval dialog stays as it is, even for a steer, and the mail follows the user's answer.
    escalated = {"sandbox_permissions": "require_escalated", "justification": "May I touch it?"}
    session.prompt(own_tool("exec_command", cmd="touch approved", **escalated))
    session.shows("May I touch it?")
    waiting = [home.send("worker", "y note-steered", "--method", "steer"), home.send("worker", "note-asking")]
    codex.waits(waiting[0], "approval")
    assert "May I touch it?" in session.terminal.screen() and not (home.project / "approved").exists()
    session.terminal.press("y")
    home.reaches(waiting[1], "seen")
    assert (home.project / "approved").exists() and home.json("status", waiting[0])["state"] == "seen"
    codex.finishes(session.id)

    # Esc pauses Codex's queue, yet an idle session is woken.
    session.interrupted("first")
    home.reaches(home.send("worker", "PING:paused"), "replied")
    codex.finishes(session.id)

    # What else was queued at the time stays paused, and our mail waits behind it.
    session.interrupted("second", queued="their-own-input")
    behind = home.send("worker", "note-behind")
    codex.waits(behind, "still queued")
    assert not model.turns_with("their-own-input")
    session.prompt("carry on")
    home.reaches(behind, "seen")
    assert model.sees("their-own-input").at < model.sees("note-behind").at
    codex.finishes(session.id)

    # A steer joins the running turn.
    session.prompt("BLOCK:steered")
    model.sees("BLOCK:steered")
    turns = codex.turn_count(session.id)
    steered = home.send("worker", "note-mid-turn", "--method", "steer")
    home.reaches(steered, "accepted_by_provider", "seen")
    model.open("steered")
    home.reaches(steered, "seen")
    codex.finishes(session.id)
    assert codex.turn_count(session.id) == turns

    # A turn that ends as the mail comes, at a different moment each time: one new turn for each message.
    for number in range(6):
        session.direct(f"BLOCK:race-{number}")
        model.sees(f"BLOCK:race-{number}")
        with home.start("send", "--to", session.id, "--body", f"note-race-{number}") as sender:
            if number % 2:
                sender.wait()
            model.open(f"race-{number}")
        model.sees(f"note-race-{number}")
        codex.finishes(session.id)
    assert codex.turn_count(session.id) == turns + 12
    assert [len(model.turns_with(f"note-race-{number}")) for number in range(6)] == [1] * 6


def test_titles_that_repeat_and_move(home, model):
    codex = Codex(home, model).set_up()
    first, second = codex.open("reviewer"), codex.open("reviewer")
    error = home.json("send", "--to", "reviewer", "--body", "which?", status=3)["error"]
    assert error["code"] == "target_ambiguous" and first.id in str(error) and second.id in str(error)
    home.reaches(home.send(second.id, "note-by-id"), "seen")
    assert [turn.session for turn in model.turns_with("note-by-id")] == [second.id]

    codex.finishes(second.id)
    second.retitle("other")
    first.prompt("BLOCK:moving")
    model.sees("BLOCK:moving")
    home.run("discover", "codex_cli")
    pinned = home.send("reviewer", "note-pinned")
    first.retitle("former")
    second.retitle("reviewer")
    home.reaches(home.send("reviewer", "note-later"), "seen")
    model.open("moving")
    home.reaches(pinned, "seen")
    assert (model.sees("note-pinned").session, model.sees("note-later").session) == (first.id, second.id)

    codex.call("thread/archive", threadId=first.id)
    assert "archived" in home.reaches(home.send(first.id, "note-archived"), "held")["reason"]


def test_full_access_threads(home, model):
    codex = Codex(home, model).set_up()
    session = codex.open("free", FULL_ACCESS)

    # While it is open it takes mail, and its shell sends under its name.
    shell_output(codex, session, shlex.join([*AXIOWL, "send", "--to", "mailbox", "--body", "by shell"]))
    assert [(mail["from"], mail["identity"]) for mail in home.lines("inbox")] == [("free", "claimed")]
    codex.finishes(session.id)

    # The daemon keeps it loaded for a minute more, but nobody is watching.
    session.close()
    assert session.id in codex.call("thread/loaded/list")["data"]
    released, kept = home.send("free", "PING:released"), home.send("free", "note-kept")
    assert "axiowl release" in home.reaches(released, "held")["reason"]
    assert not model.turns_with("PING:released")
    home.run("release", released)
    home.reaches(released, "replied")

    # A release is for one message, though the thread is loaded now. Opening the thread ends the hold.
    home.reaches(kept, "held")
    assert not model.turns_with("note-kept")
    session = codex.resume(session.id, FULL_ACCESS)
    home.reaches(kept, "seen")
    session.shows("note-kept")
    codex.finishes(session.id)

    session.kill_window()
    until(lambda: codex.row(session.id)["reach"] == "on_resume")
    session.kill()
    allowed = home.send("free", "PING:allowed")
    home.reaches(allowed, "held")
    home.run("config", "set", "wake_unrestricted", "true")
    home.reaches(allowed, "replied")
