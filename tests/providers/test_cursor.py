"""What is particular to Cursor. Both surfaces are fakes here, with the real hooks and the real MCP server."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from axiowl.providers.cursor import cli_store, editor_store
from tests.rig.home import until
from tests.rig.model import call
from tests.rig.vendors import fake_cursor
from tests.rig.vendors.cursor import CursorCli, CursorEditor
from tests.rig.vendors.fake_host import agents, headless_runs, load, save, set_switches, sql

SEND = "axiowl_send_message"


@pytest.fixture
def editor(home, model):
    made = CursorEditor(home, model)
    home.run("setup", "cursor", "--yes")
    return made


@pytest.fixture
def cli(home, model):
    made = CursorCli(home, model)
    home.run("setup", "cursor_cli", "--yes")
    home.run("status")  # hooks never start the broker
    return made


def test_a_chat_that_cannot_be_woken_gets_its_mail_when_next_used(editor, home, model):
    set_switches(home, no_desktop=True)
    chat = editor.open("idle")
    receipt = home.json("send", "--to", "idle", "--body", "note-0")
    assert receipt["state"] == "accepted_by_axiowl" and "when it is next used" in receipt["reason"]
    assert agents(home)[chat.id]["reach"] == "next_turn"

    chat.turn("ABORT")
    assert not model.turns_with("note-")

    # More than the five follow-ups in a row that Cursor allows by default.
    last = [home.send(chat.id, f"note-{number}") for number in range(1, 7)][-1]
    chat.turn("carry on")
    home.reaches(last, "seen")
    assert [[n for n in range(7) if f"note-{n}" in turn.text] for turn in model.turns_with("note-")] == [
        [number] for number in range(7)
    ]

    # A follow-up that the host discards is neither called seen nor sent again.
    home.run("config", "set", "delivery.confirm_within", "1")
    set_switches(home, drops_follow_ups=True)
    dropped = home.send(chat.id, "lost")
    chat.turn("carry on")
    home.reaches(dropped, "uncertain")
    set_switches(home, drops_follow_ups=False)
    chat.prompt("BLOCK:other")
    model.sees("BLOCK:other")
    later = home.send(chat.id, "later")
    model.open("other")
    home.reaches(later, "seen")
    assert home.json("status", dropped, status=None)["state"] == "uncertain" and not model.turns_with("lost")


def test_a_long_follow_up_turn_is_not_called_uncertain(cli, home, model):
    home.run("config", "set", "delivery.confirm_within", "0")
    chat = cli.open("slow")
    message_id = home.send(chat.id, "BLOCK:long")
    chat.prompt("carry on")
    model.sees("BLOCK:long")
    until(lambda: "has not ended" in home.json("status", message_id, status=None)["reason"])
    model.open("long")
    home.reaches(message_id, "seen")


def test_only_a_fresh_ticket_from_the_hook_names_the_sender(editor, home, model):
    alpha, beta = editor.open("alpha"), editor.open("beta")
    app, arguments = alpha.program, {"to": "mailbox", "body": "hi"}
    home.run("discover", "cursor")

    def senders():
        return [(mail["from"], mail["identity"]) for mail in home.lines("inbox")]

    app.request("call_tool", alpha.id, SEND, arguments)
    spent = app.request("last_call")
    assert senders() == [("alpha", "provider")]

    # The model cannot borrow another chat's ticket: the hook writes over it.
    beta.turn(call(SEND, **spent))
    assert senders() == [("beta", "provider")]

    for unvouched in (
        arguments,
        spent,
        spent | {"body": "other"},
        *(arguments | {"axiowl_ticket": t} for t in ("x", 7)),
    ):
        assert "sender_unresolved" in app.request("call_unvouched", SEND, unvouched)
    assert senders() == []

    app.request("call_tool", app.request("subagent", app.request("subagent", beta.id)), SEND, arguments)
    assert senders() == [("beta", "provider")]

    # With the broker stopped the hook is silent, so the call that restarts it fails clearly, and the next one works.
    home.run("broker", "stop")
    assert "once more" in app.request("call_tool", alpha.id, SEND, arguments)
    assert "sender_unresolved" in app.request("call_unvouched", SEND, spent | {"body": "other"})
    app.request("call_tool", alpha.id, SEND, arguments)
    assert senders() == [("alpha", "provider")]


def test_a_waiting_call_keeps_its_identity_when_the_broker_is_killed(editor, home, model):
    chat = editor.open("asker")
    home.run("discover", "cursor")
    chat.prompt(call("axiowl_ask", to=["mailbox"], body="question", wait_seconds=45))
    (question,) = until(lambda: home.lines("inbox", "--wait", "5"))
    home.kill_broker()
    home.run("reply", question["message_id"], "--body", "the-answer")
    chat.settles()
    (result,) = [result for turn in model.turns for result in turn.tool_results]
    assert "sender_unresolved" not in result and question["message_id"] in result
    assert home.lines("inbox") == []


def test_the_editors_three_indexes_are_merged_and_left_untouched(editor, home):
    database = fake_cursor.editor_database(home.path)
    workspace = database.parents[1] / "workspaceStorage" / "w1" / "state.vscdb"
    for path in (database, workspace):
        fake_cursor.make_editor_database(path)
    save(workspace.with_name("workspace.json"), {"folder": "file:///work%20space"})
    old = [{"composerId": "oldest", "name": "one"}, {"composerId": "both", "name": "old title"}, 7]
    sql(workspace, "INSERT INTO ItemTable VALUES ('composer.composerData', ?)", json.dumps({"allComposers": old}))
    keyed = [{"composerId": "keyed", "name": "two", "workspaceIdentifier": {"uri": {"fsPath": "/two"}}}]
    keyed += [{"composerId": "draft", "isDraft": True}, {"composerId": "../escape"}]
    blob = json.dumps({"allComposers": keyed}).encode()
    sql(database, "INSERT INTO ItemTable VALUES ('composer.composerHeaders', ?)", blob)
    for row in [("both", 0, 0, '{"name": "three"}'), ("archived", 1, 0, "{}"), ("subagent", 0, 1, None)]:
        sql(database, "INSERT INTO composerHeaders VALUES (?, 'empty-window', ?, ?, ?)", *row)
    (damaged := workspace.parents[1] / "w2").mkdir()
    (damaged / "state.vscdb").write_text("not a database")
    # What `cursor-agent --resume` leaves behind when it is given an editor's id.
    fake_cursor.make_cli_chat(home.path, home.project, "keyed", "impostor", 1)
    before = database.read_bytes()

    found = {i: (row["provider"], row["display_name"], row["folder"]) for i, row in agents(home).items()}
    assert {i: row for i, row in found.items() if row[0] != "mailbox"} == {
        "oldest": ("cursor", "one", "/work space"),
        "keyed": ("cursor", "two", "/two"),
        "both": ("cursor", "three", "/work space"),
    }
    assert "Cursor is closed" in home.json("send", "--to", "two", "--body", "hi")["reason"]
    assert database.read_bytes() == before


def test_a_closed_chat_is_resumed_only_where_and_as_its_user_left_it(cli, home, model):
    set_switches(home, closes_store=True)
    chat = cli.open("first")
    waiting = home.send(chat.id, "after-clear")
    assert "when it is next used" in home.json("status", waiting)["reason"]

    # Its user starts another chat in the same terminal.
    chat.program.request("new", "second")
    assert "cleared" in home.reaches(waiting, "held")["reason"] and not headless_runs(home)
    chat.program.request("call_tool", chat.program.request("subagent", chat.id), SEND, {"to": "mailbox", "body": "x"})
    assert [mail["from"] for mail in home.lines("inbox") if mail["body"] == "x"] == ["first"]
    chat.close()
    home.run("release", waiting)
    home.reaches(waiting, "seen")

    def closed_chat(chat_id, folder=home.project, **stored):
        fake_cursor.make_cli_chat(home.path, folder, chat_id, chat_id, 1, **stored)
        return chat_id

    home.reaches(home.send(closed_chat("planning", mode="plan"), "hi"), "seen")
    assert headless_runs(home)[-1][-4:] == ["--mode", "plan", "--resume", "planning"]

    # From the folder that it now names, cursor-agent would start an empty chat with this id.
    meta = (
        fake_cursor.chat_folder(home.path, home.path / "gone", closed_chat("moved", home.path / "gone")) / "meta.json"
    )
    save(meta, load(meta) | {"cwd": str(home.project)})
    held = {"moved": "folder", closed_chat("wild", approvalMode="unrestricted"): "wake_unrestricted"}
    held[closed_chat("debugging", mode="debug")] = "mode"
    for chat_id, word in held.items():
        assert word in home.reaches(home.send(chat_id, "never"), "held")["reason"]
    home.run("registry", "add-agent", "--name", "typo", "--provider", "cursor_cli", "--session-id", "no-such-chat")
    home.reaches(home.send("typo", "never"), "failed")
    assert len(headless_runs(home)) == 2

    set_switches(home, signed_out=True)
    late = home.send("planning", "after-sign-in")
    assert "sign in" in home.reaches(late, "held")["reason"]
    error = home.json("create", "--provider", "cursor_cli", "--name", "new", status=4)["error"]
    assert "sign in" in error["hint"]
    set_switches(home, signed_out=False)
    home.run("release", late)
    home.reaches(late, "seen")
    model.sees("after-sign-in")
    assert len(model.turns_with("after-sign-in")) == 1 and not model.turns_with("never")


@pytest.mark.parametrize(
    "before",
    [None, '{\n  "version": 1,\n  "hooks": {\n    "stop": [ {"command": "other-tool"} ]\n  }\n}\n', '{"hooks": {}}'],
)
def test_setup_adds_each_hook_once_and_removal_restores_the_file(home, model, before):
    CursorCli(home, model)
    path = home.path / ".cursor" / "hooks.json"
    if before:
        path.parent.mkdir()
        path.write_text(before)
    for _ in range(2):
        home.run("setup", "cursor_cli", "--yes")
    hooks = [hook["command"] for hook in load(path)["hooks"]["stop"]]
    assert load(path)["version"] == 1 and hooks[:-1] == (["other-tool"] if "other" in (before or "") else [])

    home.run("broker", "stop", status=None)
    done = subprocess.run(hooks[-1], shell=True, input=b"\xef\xbb\xbf{}", env=home.env, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")

    home.run("setup", "cursor_cli", "--remove", "--yes")
    left = {file.name: file.read_text() for file in path.parent.glob("*")}
    assert left == ({"hooks.json": before} if before else {})


def test_a_hook_added_after_setup_survives_removal_and_a_foreign_event_is_reported(editor, home):
    path = home.path / ".cursor" / "hooks.json"
    config = load(path)
    config["hooks"]["PreToolUse"] = theirs = [{"command": "other-tool"}]
    save(path, config)
    assert "PreToolUse" in home.run("doctor", status=None).stdout
    home.run("setup", "cursor", "--remove", "--yes")
    assert load(path) == {"version": 1, "hooks": {"PreToolUse": theirs}}


KEYS = [
    "name",
    "title",
    "cwd",
    "createdAtMs",
    "role",
    "message",
    "content",
    "text",
    "allComposers",
    "composerId",
    "mode",
    "subagentInfo",
]
VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.just("user"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(KEYS), VALUES))
def test_records_of_any_shape_read_as_text(value):
    data = json.dumps(value).encode()
    chats = [editor_store.chat_from(header) for _, header in editor_store.listed(value)]
    texts = [cli_store.user_text(value), cli_store.chat_from("", data).title, cli_store.stored_from(data.hex()).mode]
    assert all(isinstance(text, str) for text in texts + [chat.title for chat in chats])
