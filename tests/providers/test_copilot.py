"""What is particular to Copilot CLI, on the real program."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from axiowl import envelope
from axiowl.providers.copilot.store import Store, parse_workspace
from tests.rig import plugin_checks as checks
from tests.rig.home import until
from tests.rig.model import call
from tests.rig.vendors.copilot import Copilot

real = pytest.mark.needs(*Copilot.needs)
pytestmark = pytest.mark.timeout(480)
TOUCH = call("bash", command="touch approved", description="Touch")
DIALOG = "Do you want to run this command?"


@pytest.fixture
def copilot(home, model):
    vendor = Copilot(home, model)
    home.run("setup", vendor.provider, "--yes")
    return vendor


@real
def test_dialogs_drops_crashes_and_depth(copilot, home, model):
    session = copilot.open("alpha")
    session.prompt(TOUCH)
    checks.mail_waits_behind_a_dialog(home, model, session, DIALOG)

    # A turn can get ahead of mail that Copilot has taken. Pausing its queue brings that about on purpose.
    session.rpc("queue.setDrainPaused", paused=True)
    dropped = home.send(session.id, "lost to Esc")
    home.reaches(dropped, "accepted_by_provider")
    session.rpc("send", prompt=TOUCH, prepend=True)
    session.rpc("queue.setDrainPaused", paused=False)
    session.shows(DIALOG)
    assert home.json("status", dropped)["state"] == "accepted_by_provider"
    session.terminal.press("Escape")
    home.reaches(dropped, "seen")
    model.sees("lost to Esc")
    assert [line["message_id"] for line in home.evidence() if line["event"] == "dropped"] == [dropped]
    until(session.is_idle)

    checks.a_handoff_cut_short_is_confirmed(home, model, session)
    checks.a_typed_turn_resets_the_depth(home, model, session)
    assert len(model.turns_with("lost to Esc")) == 1

    # Only messaging is approved beforehand.
    session.prompt(call("axiowl_rename_agent", to="alpha", name="unasked"))
    session.shows("Do you want to use this tool?")


@real
def test_identity_follows_new_clear_resume_and_subagents(copilot, home, model):
    session = copilot.open("first")
    first = session.id
    errand = call("axiowl_send_message", to="mailbox", body="from a subagent")
    session.prompt(call("task", name="e", description="Errand", agent_type="general-purpose", prompt=errand))
    assert checks.sender_of(home, "from a subagent") == first and '"agentId"' in copilot.log(first)
    until(session.is_idle)

    session.prompt("/new")
    session.follow()
    assert checks.writes_as(home, session, "after new") == session.id != first
    home.reaches(home.send(first, "PING:background"), "replied")
    assert checks.sender_of(home, "PONG:background") == first and "PING" not in copilot.log(session.id)

    cleared = session.id
    session.prompt("/clear")
    session.follow()
    assert checks.writes_as(home, session, "after clear") == session.id != cleared
    held = home.send(cleared, "PING:cleared")
    assert "cleared" in home.reaches(held, "held")["reason"] and not model.turns_with("PING:cleared")

    copilot.resume(cleared)
    home.reaches(held, "replied")
    assert checks.sender_of(home, "PONG:cleared") == cleared


@real
def test_a_closed_session_keeps_its_mode_and_gains_no_permission(copilot, home, model):
    planner, trusting = copilot.open("planner"), copilot.open("trusting")
    planner.prompt("/plan")
    planner.shows("Plan ·")
    home.reaches(home.send(planner.id, "while open"), "seen")
    until(planner.is_idle)
    trusting.rpc("permissions.setApproveAll", enabled=True)
    planner.close()

    # Copilot exits with a message still queued, so the resume delivers it.
    trusting.rpc("queue.setDrainPaused", paused=True)
    left_behind = home.send(trusting.id, "left behind")
    home.reaches(left_behind, "accepted_by_provider")
    assert not model.turns_with("left behind")
    trusting.close()
    home.reaches(left_behind, "seen")

    # A resumed terminal holds no lock until its first turn. Without our extension, it must still count as open.
    extension = copilot.folder / "extensions" / "axiowl" / "extension.mjs"
    extension.unlink()
    blind = copilot.resume(planner.id)
    waiting = home.send(planner.id, "beside a terminal")
    until(lambda: "without AxiOwl's extension" in home.json("status", waiting)["reason"])
    home.run("cancel", waiting)
    blind.close()
    home.run("setup", copilot.provider, "--yes")

    home.run("broker", "stop")
    home.run("status", env={"COPILOT_ALLOW_ALL": "true"})
    home.run("rename", "planner", 'the "quiet" one: é')
    home.run("discover", copilot.provider)
    assert checks.row_of(home, planner.id)["provider_title"] == 'the "quiet" one: é'
    home.send(planner.id, "while closed")
    home.send(trusting.id, TOUCH)
    assert all("[[PLAN]]" in model.sees(words).text for words in ("while open", "while closed"))
    until(lambda: any("Permission denied" in str(turn.tool_results) for turn in model.turns), 90)
    assert not (home.project / "approved").exists() and len(model.turns_with("left behind")) == 1

    # Without the user's own provider, a resume would take the conversation elsewhere. Here it cannot even sign in.
    for name in ("COPILOT_OFFLINE", "COPILOT_PROVIDER_BASE_URL"):
        del home.env[name]
    home.run("setup", copilot.provider, "--yes")
    stuck = home.send(planner.id, "signed out")
    assert "GitHub" in home.reaches(stuck, "held")["reason"]
    home.run("release", stuck)
    until(lambda: "sign in" in home.json("status", stuck)["reason"], 90)
    assert home.json("status", stuck)["state"] == "held"


@real
def test_setup_and_the_editors_sessions(home, model):
    copilot = Copilot(home, model)
    (copilot.folder / "hooks").mkdir()
    (copilot.folder / "hooks" / "other.json").write_text('{"version": 1, "hooks": {}}')
    (copilot.folder / "mcp-config.json").write_text('{\n  // mine\n  "mcpServers": {"other": {"command": "x"},},\n}\n')
    wired = checks.setup_is_undone_exactly(home, copilot.provider, copilot.folder)
    servers = wired[copilot.folder / "mcp-config.json"].decode()
    assert servers.count('"axiowl":') == 1 and "// mine" in servers and '"other"' in servers

    # A program that ignores the hook's matcher is not allowed everything.
    (hook,) = json.loads(wired[copilot.folder / "hooks" / "axiowl.json"])["hooks"]["permissionRequest"]
    for tool, answer in (("axiowl/axiowl_ask", b"allow"), ("bash", None), ("axiowl/axiowl_create_agent", None)):
        request = json.dumps({"toolName": tool}).encode()
        said = subprocess.run([hook["exec"], *hook["args"]], input=request, capture_output=True, check=True).stdout
        assert answer in said if answer else not said

    (ours,), (theirs,) = copilot.fabricate(1, 10), copilot.fabricate(1, 10, "vscode-agent-host")
    home.run("discover", copilot.provider)
    rows = [row for row in home.lines("list", "agents", "--all") if row["provider"] == copilot.provider]
    assert [row["provider_session_id"] for row in rows] == [ours] != [theirs]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("plain é", "plain é"),
        ("'a: ''b'' #c'", "a: 'b' #c"),
        (r'"a\n\x01\"b\\"', 'a\n\x01"b\\'),
        ("|-\n  one\n\n  cwd: two", "one\n\ncwd: two"),
    ],
)
def test_names_in_each_yaml_style(source, name):
    fields = parse_workspace(f"cwd: C:\\work\nname: {source}\nuser_named: true\n".encode())
    assert fields == {"cwd": "C:\\work", "name": name, "user_named": "true"}


@given(st.text(alphabet="\"'\\|:\n xuUd80f").map(str.encode) | st.binary())
def test_a_damaged_workspace_file_still_gives_text(data):
    assert all(value.encode().decode() == value for value in parse_workspace(b"name: " + data).values())


def test_a_session_is_never_named_after_its_mail(tmp_path):
    head, tail = envelope.wrap("```", "id-1", "boss", "mailbox", "claimed", "boss", "", False)
    for session_id, name in (("mailed", f"{head}the body{tail}"), ("named", "Message from ops")):
        (folder := tmp_path / "session-state" / session_id).mkdir(parents=True)
        (folder / "events.jsonl").touch()
        (folder / "workspace.yaml").write_text(f"name: {json.dumps(name)}\n")
    titles = {found.session_id: found.title for found in Store(tmp_path).sessions()}
    assert titles == {"mailed": "", "named": "Message from ops"}
