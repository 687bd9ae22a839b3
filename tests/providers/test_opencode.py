"""What is particular to OpenCode, on the real program."""

import json
import sys

import pytest

from tests.rig import plugin_checks as checks
from tests.rig.home import until
from tests.rig.model import call
from tests.rig.vendors.opencode import OpenCode

pytestmark = [pytest.mark.needs(*OpenCode.needs), pytest.mark.timeout(600)]


@pytest.fixture
def opencode(home, model):
    vendor = OpenCode(home, model)
    home.run("setup", vendor.provider, "--yes")
    return vendor


def result_of(model, session, words):
    """Type a turn that calls a tool, and return what the tool answered."""
    before = len(model.turns)
    session.prompt(words)
    (result,) = until(lambda: [result for turn in model.turns[before:] for result in turn.tool_results], 90)
    until(session.is_idle)
    return result


def test_identity_clears_dialogs_crashes_and_depth(opencode, home, model):
    # The same server under another name, whose calls the plugin does not stamp.
    unstamped = {"type": "local", "command": [sys.executable, "-m", "axiowl", "mcp"]}
    rules = {"*": "ask", "task": "allow", "copy_*": "allow", "bash": {"*": "ask", "echo *": "allow"}}
    opencode.configure(permission=rules, mcp={"copy": unstamped})
    session = opencode.open("first")
    first = session.id

    errand = call("axiowl_send_message", to="mailbox", body="from a subagent")
    session.prompt(call("task", description="Errand", subagent_type="general", prompt=errand))
    assert checks.sender_of(home, "from a subagent") == first != model.sees(errand).session
    until(session.is_idle)
    assert [row["provider_session_id"] for row in home.lines("list", "agents") if row["folder"]] == [first]

    assert checks.writes_as(home, session, "before new") == first
    calls = [each for message in model.turns[-1].request["messages"] for each in message.get("tool_calls", [])]
    spent = json.loads(calls[-1]["function"]["arguments"])
    assert spent["axiowl_call"]

    # A subagent's view clears nothing, but a new session begun from there clears its root.
    session.terminal.press("C-x", "Down")
    session.shows("Parent")
    home.reaches(home.send(first, "behind the subagent"), "seen")
    until(lambda: model.turns_with("behind the subagent") and session.is_idle())
    home.run("broker", "stop")  # so no broker sees the clear, and the next gets a call before its plugin has dialled
    session.terminal.press("C-x", "n")
    session.begin("second")
    assert checks.writes_as(home, session, "after new") == session.id != first
    assert session.id in result_of(model, session, call("bash", command="echo $OPENCODE_SESSION_ID", description="Id"))
    held = home.send("first", "PING:off-screen")
    assert "cleared" in home.reaches(held, "held")["reason"] and not model.turns_with("PING:off-screen")
    assert checks.row_of(home, first)["reach"] == "on_resume"
    home.run("release", held)
    home.reaches(held, "replied")
    assert checks.sender_of(home, "PONG:off-screen") == first == model.sees("PING:off-screen").session

    # The first session's stamp, replayed word for word, is refused. On a stamped call it is overwritten.
    assert "sender_unresolved" in result_of(model, session, call("copy_axiowl_send_message", **spent))
    session.prompt(call("axiowl_send_message", **spent))
    assert checks.sender_of(home, "before new") == session.id
    until(session.is_idle)

    # Showing it again ends the hold, and a switch clears nothing.
    held = home.send(first, "back on screen")
    home.reaches(held, "held")
    session.switch_to(first)
    session.shows(held)
    session.switch_to(session.id)
    until(lambda: held not in session.terminal.screen())
    home.reaches(home.send(first, "after a switch"), "seen")
    assert checks.row_of(home, first)["reach"] == "wakes_now"

    session.prompt(call("bash", command="touch approved", description="Touch"))
    checks.mail_waits_behind_a_dialog(home, model, session, "Permission required")
    checks.a_handoff_cut_short_is_confirmed(home, model, session)
    checks.a_typed_turn_resets_the_depth(home, model, session)

    # Only messaging is approved beforehand.
    session.prompt(call("axiowl_rename_agent", to="first", name="unasked"))
    session.shows("Permission required")
    session.terminal.press("Escape")
    until(session.is_idle)

    # A clear outlasts OpenCode.
    session.prompt("/clear")
    session.shows("Ask anything")
    session.close()
    held = home.send(session.id, "after the exit")
    assert "cleared" in home.reaches(held, "held", timeout=120)["reason"] and not model.turns_with("after the exit")


def test_mode_is_kept_and_a_closed_session_is_resumed_with_care(opencode, home, model):
    def kept(words):
        turn, row = model.sees(words, 120), opencode.row(session.id)
        return "plan mode" in turn.text.lower() and (row["agent"], turn.request["model"]) == ("plan", "other")

    opencode.configure(agent={"plan": {"model": "test/m"}})
    session = opencode.open("planner", "--agent=plan", "--model=test/other")
    home.send("planner", "while open")
    assert kept("while open")
    until(session.is_idle)

    # A message would make an undo final.
    last = [each["info"]["id"] for each in session.api("messages", path={"id": session.id})][-2]
    session.api("revert", path={"id": session.id}, body={"messageID": last})
    waiting = home.json("send", "--to", "planner", "--body", "after the redo")
    assert "undone" in waiting["reason"]
    session.api("unrevert", path={"id": session.id})
    home.reaches(waiting["message_id"], "seen")
    until(lambda: model.turns_with("after the redo") and session.is_idle())
    session.close()

    # A terminal without the plugin may be showing the session, so nothing is resumed beside it.
    blind = opencode.resume(session, "--pure")
    waiting = home.json("send", "--to", session.id, "--body", "while closed")
    until(lambda: "without AxiOwl's plugin" in home.json("status", waiting["message_id"])["reason"])
    assert not model.turns_with("while closed")
    blind.close()
    assert kept("while closed")

    # The turn outlives the broker, and the next broker starts no second one beside it.
    home.send(session.id, "BLOCK:long")
    model.sees("BLOCK:long", 120)
    home.kill_broker()
    behind = home.send(session.id, "behind the long turn")
    until(lambda: "headless turn is running" in home.json("status", behind)["reason"])
    home.run("cancel", behind)
    model.open("long")

    opencode.configure(permission="allow")
    home.run("rename", "planner", "bold one")
    assert opencode.row(session.id)["title"] == "bold one"
    assert not list(home.path.glob(".local/state/opencode/locks/*.lock"))  # one left behind stalls the next start
    held = home.send(session.id, "PING:held")
    assert "wake_unrestricted" in home.reaches(held, "held", timeout=120)["reason"]

    resumed = opencode.resume(session)
    home.reaches(held, "replied")
    resumed.shows(held)
    assert checks.sender_of(home, "PONG:held") == session.id
    until(resumed.is_idle)

    # OpenCode dies with a message in its hands and unstored. That is proof enough to take it back.
    with resumed.frozen():
        lost = checks.handed_over(home, session.id, "never stored")
        resumed.kill()
    assert "wake_unrestricted" in home.reaches(lost, "held", timeout=120)["reason"]
    assert not model.turns_with("never stored")


def test_setup_keeps_other_plugins(home, model):
    opencode = OpenCode(home, model)
    (opencode.folder / "tui.json").write_text('{\n  // mine\n  "plugin": ["./other.js",],\n}\n')
    wired = checks.setup_is_undone_exactly(home, opencode.provider, opencode.folder)
    listed = wired[opencode.folder / "tui.json"].decode()
    assert listed.count("axiowl-screen.js") == 1 and "// mine" in listed and "./other.js" in listed
