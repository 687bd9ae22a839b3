"""The real Codex where its daemon does not have the thread: another process has, or no daemon runs."""

import json
import subprocess

import pytest

from tests.rig.home import until
from tests.rig.responses import own_tool
from tests.rig.vendors.codex import Codex

pytestmark = [pytest.mark.needs(*Codex.needs), pytest.mark.timeout(480)]


def test_a_terminal_in_a_process_of_its_own(home, model):
    codex = Codex(home, model).set_up()
    codex.open("starts-the-daemon")
    session = codex.open("apart", "--no-daemon")

    # Its owner looks at the queue every ten seconds: time to kill the broker, whose successor finds the message.
    first = home.send("apart", "PING:across")
    home.reaches(first, "accepted_by_provider", "seen", "replied")
    home.kill_broker()
    home.reaches(first, "replied")
    session.shows("PING:across")
    assert session.id not in codex.call("thread/loaded/list")["data"]
    assert codex.row(session.id)["reach"] == "wakes_now"
    codex.finishes(session.id)

    # Only its user can restart its queue after Esc, so mail stays with us.
    session.interrupted("apart")
    paused = home.send("apart", "note-paused")
    codex.waits(paused, "next turn")
    assert codex.row(session.id)["reach"] == "next_turn"
    session.prompt("carry on")
    home.reaches(paused, "accepted_by_provider", "seen")
    home.kill_broker()
    home.reaches(paused, "seen")
    codex.finishes(session.id)

    # It dies with mail in Codex's queue, which is taken back and delivered by a resume.
    session.freeze()
    stranded = home.send("apart", "PING:stranded")
    home.reaches(stranded, "accepted_by_provider")
    session.kill_window()
    home.reaches(stranded, "replied")
    assert [len(model.turns_with(words)) for words in ("PING:across", "note-paused", "PING:stranded")] == [1, 1, 1]
    assert codex.call("thread/queue/list", threadId=session.id)["data"] == []


def test_with_no_daemon(home, model):
    codex = Codex(home, model).set_up()
    # Mail for a one-shot run is not handed to it. The thread is resumed afterwards, a message a turn.
    run, thread_id = codex.exec("BLOCK:one-shot")
    model.sees("BLOCK:one-shot")
    notes = [home.send(thread_id, f"PING:after-{number}") for number in range(3)]
    codex.waits(notes[0], "one-shot")
    model.open("one-shot")
    run.communicate()
    home.reaches(notes[-1], "replied", timeout=120)
    assert [mail["body"] for mail in home.lines("inbox")] == [f"PONG:after-{number}" for number in range(3)]
    assert codex.turn_count(thread_id) == 4

    # Nobody could answer an approval there, so that turn is ended, with nothing approved.
    escalated = {"sandbox_permissions": "require_escalated", "justification": "May I?"}
    body = own_tool("exec_command", cmd="touch approved", **escalated)
    made = home.json("create", "--provider", "codex_cli", "--name", "made", "--body", body)
    until(lambda: "turn_aborted" in codex.rollout(made["provider_session_id"]).read_text(), 60)
    assert not (home.project / "approved").exists()
    home.reaches(home.send("made", own_tool("spawn_agent", "multi_agent_v1", message="sub-task")), "seen")
    model.sees("sub-task")

    # The private server ends by itself, and no daemon has been left with the broker's environment.
    unused = home.json("create", "--provider", "codex_cli", "--name", "unused")
    until(lambda: not codex.servers(), 90)
    assert not (codex.folder / "app-server-control").exists()
    assert codex.row(unused["provider_session_id"])["reach"] == "on_resume"
    home.reaches(home.send("unused", "PING:late"), "replied")
    assert model.sees("PING:late").session == unused["provider_session_id"]

    codex.config.write_text(codex.config.read_text().replace("wire_api =", 'env_key = "MOCK_KEY"\nwire_api ='))
    assert "MOCK_KEY" in home.reaches(home.send("made", "note-no-key"), "held")["reason"]
    codex.config.write_text(codex.config.read_text().replace('model_provider = "mock"', ""))
    made = home.json("create", "--provider", "codex_cli", "--name", "signed-out", "--body", "note-no-login")
    assert "codex login" in home.reaches(made["message_id"], "held")["reason"]


def test_the_app_server_that_the_desktop_app_embeds(home, model):
    """The app itself is not run: this test is the client of a private server, as the app is reported to be."""
    codex = Codex(home, model).set_up()
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([codex.program, "app-server"], env=home.env, **streams) as app:

        def ask(method, **params):
            app.stdin.write(json.dumps({"id": 1, "method": method, "params": params}).encode() + b"\n")
            app.stdin.flush()
            return next(answer for line in app.stdout if "method" not in (answer := json.loads(line)))["result"]

        ask("initialize", clientInfo={"name": "Codex Desktop", "version": "0"}, capabilities={"experimentalApi": True})
        thread_id = ask("thread/start", cwd=str(home.project), historyMode="legacy")["thread"]["id"]
        ask("turn/start", threadId=thread_id, input=[{"type": "text", "text": "in the app"}])
        codex.finishes(thread_id)
        assert home.reaches(home.send("in the app", "note-app"), "seen")["provider"] == "codex"
        home.reaches(home.send(thread_id, "PING:app"), "replied")
        assert (codex.row(thread_id)["provider"], codex.row(thread_id)["reach"]) == ("codex", "wakes_now")
