"""What is particular to Antigravity. The first test drives the real harness; the rest, fakes of the app and agy."""

import json
import os

import pytest

from axiowl.providers.antigravity.edge import AntigravityEdge
from axiowl.providers.antigravity.store import Store
from axiowl.providers.base import Parcel
from tests.rig.home import until
from tests.rig.model import Action, call
from tests.rig.vendors import fake_antigravity
from tests.rig.vendors.antigravity import HARNESS, AntigravityApp, AntigravityCli, Harness
from tests.rig.vendors.fake_host import agents, headless_runs, load, save, set_switches, sql


@pytest.fixture
def app(home, model):
    made = AntigravityApp(home, model)
    home.run("setup", "antigravity", "--yes")
    return made


@pytest.fixture
def cli(home, model):
    made = AntigravityCli(home, model)
    home.run("setup", "antigravity_cli", "--yes")
    home.run("status")  # hooks never start the broker
    return made


def subagent(prompt):
    return {"Subagents": [{"TypeName": "self", "Role": "Tester", "Prompt": prompt}]}


@pytest.mark.needs(HARNESS)
def test_identity_and_transcripts_in_the_real_harness(app, home, model, monkeypatch):
    one, two = Harness(home, model), Harness(home, model)
    hello = call("axiowl_send_message", to="mailbox", body="hello")
    one.turn(hello)
    two.turn(hello)
    two.turn(call("invoke_subagent", **subagent(hello)))
    mail = []
    until(lambda: mail.extend(home.lines("inbox", "--wait", "5")) or len(mail) == 3)
    rows = agents(home)
    assert [(each["from"], each["identity"]) for each in mail] == [
        (rows[harness.id]["display_name"], "provider") for harness in (one, two, two)
    ]
    assert {i for i, row in rows.items() if row["provider"] == "antigravity"} == {one.id, two.id}
    assert "axiowl_read_inbox" in home.json("send", "--to", one.id, "--body", "pull-me")["reason"]
    one.turn(call("axiowl_read_inbox"))
    assert "pull-me" in model.turns[-1].tool_results[0]

    # Only the app or agy can be handed a message, so take a real envelope and make it a turn here.
    message_id = home.send("mailbox", "PING:x <&> é")
    (envelope,) = home.lines("inbox")
    parcel = Parcel(message_id, "antigravity", two.id, "", envelope["text"], "", False, "", None)
    store = Store(home.path / ".gemini")

    def is_seen(conversation_id):
        return any(parcel.is_in(text) for text in store.incoming(store.find(conversation_id), message_id))

    two.turn(f"What became of {message_id}?")
    two.turn(call("axiowl_send_message", to="mailbox", body=parcel.text))
    assert parcel.text in home.lines("inbox")[0]["body"] and not is_seen(two.id)
    largest = parcel.text.replace("PING:x", "x " * 20_000).ljust(AntigravityEdge.max_text_bytes - 9, "y") + "LAST"
    two.turn(largest)
    assert is_seen(two.id) and not is_seen(one.id)

    # A system message, which is what agentapi and the Stop hook make, fits whole at our limit and is cut past it.
    decide = model.decide
    for text, is_whole in ((largest, True), ("z " * fake_antigravity.SYSTEM_MESSAGE_BYTES + "LAST", False)):
        action = Action(tool="invoke_subagent", arguments=subagent(text))
        monkeypatch.setattr(
            model, "decide", lambda turn, action=action: action if "FORK" in turn.text else decide(turn)
        )
        model.turns.clear()
        one.turn("FORK")
        assert (text in model.sees(text[:200]).text) == is_whole
    assert sum(map(is_seen, os.listdir(home.path / ".gemini" / "antigravity" / "brain"))) == 2


def test_the_app_is_woken_only_through_its_sidecar(app, home, model):
    chat = app.open("chat")
    limit = home.json("send", "--to", "chat", "--stdin", stdin="x" * 50_000, status=2)["error"]
    assert limit["code"] == "body_too_large"

    # A cancelled turn runs no Stop hook, so its mail wakes the conversation afterwards.
    chat.prompt("CANCEL BLOCK:gate")
    model.sees("BLOCK:gate")
    receipt = home.json("send", "--to", "chat", "--body", "after-cancel")
    assert "busy" in receipt["reason"]
    model.open("gate")
    home.reaches(receipt["message_id"], "seen")
    assert "[Message]" in model.sees("after-cancel").text

    # An acknowledgement with nothing behind it is never called seen.
    chat.settles()
    home.run("config", "set", "delivery.confirm_within", "1")
    set_switches(home, drops_messages=True)
    home.reaches(home.send("chat", "lost"), "uncertain")
    set_switches(home, drops_messages=False)

    # The app is killed mid-turn, which leaves the conversation marked as running.
    chat.prompt("BLOCK:never")
    model.sees("BLOCK:never")
    chat.kill()
    until(lambda: agents(home)[chat.id]["reach"] != "wakes_now")
    receipt = home.json("send", "--to", "chat", "--body", "after-restart")
    assert "closed" in receipt["reason"]
    app.open("other")
    home.reaches(receipt["message_id"], "seen")
    assert not model.turns_with("lost")


def test_setup_is_undone_after_the_app_and_create_have_added_to_it(home, model):
    app, config = AntigravityApp(home, model), home.path / ".gemini" / "config"
    before = {
        "hooks.json": '{"other": {"Stop": [{"type": "command", "command": "true"}]}}',
        "config.json": '{"userSettings": {"globalPermissionGrants": {"allow": ["command(ls)"]}}}',
    }
    config.mkdir()
    for name, text in before.items():
        (config / name).write_text(text)
    home.run("setup", "antigravity", "--yes")
    words = ("create", "--provider", "antigravity", "--name", "new", "--cwd", home.path / "tmp")
    assert "closed" in home.json(*words, status=4)["error"]["message"]

    host = app.open("host")
    made = home.json(*words)["provider_session_id"]
    assert Store(config.parent).find(made).folder == str(home.path / "tmp")
    host.program.end()
    switches = load(config / "config.json")
    home.run("setup", "antigravity", "--yes")
    assert load(config / "config.json") == switches and "projectId" in switches["sidecars"]["axiowl"]
    assert list(load(config / "hooks.json")) == ["other", "axiowl"]

    home.run("setup", "antigravity", "--remove", "--yes")
    assert {path.name: path.is_file() and path.read_text() for path in config.iterdir()} == before


def test_agy_is_resumed_only_when_that_reaches_the_same_conversation(cli, home, model):
    chat, data = cli.open("first"), home.path / ".gemini" / "antigravity-cli"
    receipt = home.json("send", "--to", "first", "--body", "after-clear")
    assert receipt["state"] == "accepted_by_axiowl" and "when it is next used" in receipt["reason"]
    home.run("cancel", receipt["message_id"])

    # Its user starts another conversation in the same terminal.
    first, chat.id = chat.id, chat.program.request("new", "second")
    chat.turn("hello")
    waiting = home.send(first, "after-clear")
    assert "cleared" in home.reaches(waiting, "held")["reason"] and not headless_runs(home)
    home.run("release", waiting)
    home.reaches(waiting, "seen")
    chat.close()

    settings = load(data / "settings.json")
    save(data / "settings.json", settings | {"toolPermission": "always-proceed"})
    waiting = home.send(chat.id, "after-sign-in")
    assert "wake_unrestricted" in home.reaches(waiting, "held")["reason"]
    set_switches(home, signed_out=True)
    home.run("release", waiting)
    until(lambda: "sign in" in home.reaches(waiting, "held")["reason"])
    save(data / "settings.json", settings)
    set_switches(home, signed_out=False)
    home.run("release", waiting)
    home.reaches(waiting, "seen")
    model.sees("after-sign-in")  # it is recorded before the model is asked
    assert len(model.turns_with("after-sign-in")) == 1 and "after-sign-in" not in json.dumps(headless_runs(home))

    # agy answers an id that it does not know by starting a new conversation. That is foreseen, or else reported.
    set_switches(home, forgets=True)
    assert "new session" in home.reaches(home.send(chat.id, "astray"), "failed")["reason"]
    (data / "conversations" / f"{chat.id}.db").unlink()
    home.reaches(home.send(chat.id, "never"), "failed")
    assert not model.turns_with("never")


def test_discovery_reads_whatever_columns_there_are(cli, home):
    gemini = home.path / ".gemini"
    index = fake_antigravity.index_of(gemini / "antigravity-cli")
    for row in [
        ("titled", "a title", "", '["file:///a%20b"]', "", "antigravity-cli"),
        ("untitled", "", "first prompt", "not json", "", None),
        ("relayed", "", "Message from someone\nsecret", "[7]", "", None),
        ("elsewhere", "in the app", "", None, "", "antigravity"),
        ("child", "a subagent", "", "", "titled", None),
        ("--flag", "bad id", "", "", "", None),
    ]:
        sql(index, "INSERT INTO conversation_summaries VALUES (?, ?, ?, ?, '', ?, ?)", *row)
    older = gemini / "antigravity-ide" / "conversation_summaries.db"
    sql(older, "CREATE TABLE conversation_summaries AS SELECT 'older' AS conversation_id, 'in the IDE' AS title")

    rows = {i: row for i, row in agents(home).items() if row["provider"] != "mailbox"}
    assert "Message from" not in rows.pop("relayed")["display_name"]
    assert {i: (row["provider"], row["display_name"], row["folder"], row["reach"]) for i, row in rows.items()} == {
        "titled": ("antigravity_cli", "a title", "/a b", "on_resume"),
        "untitled": ("antigravity_cli", "first prompt", "", "on_resume"),
        "elsewhere": ("antigravity", "in the app", "", "next_turn"),
        "older": ("antigravity", "in the IDE", "", "next_turn"),
    }
