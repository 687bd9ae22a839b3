"""What needs no window: reading chats' files, and looking for a message after a crash."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from axiowl.host.config import Config
from axiowl.host.paths import StateRoot
from axiowl.providers.base import Parcel, Verdict
from axiowl.providers.edges import Edges
from axiowl.providers.vscode import chat_log, places


def log(snapshot, *changes):
    lines = [{"kind": 0, "v": snapshot}, *changes]
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()


def asked(text, state=1):
    return {"requestId": f"r-{text[:5]}", "modelState": {"value": state}, "message": {"text": text}}


def save(home, workspace, name, data):
    folder = places.usual_roots(home.path, home.env)[0] / "User" / "workspaceStorage" / workspace / "chatSessions"
    folder.mkdir(parents=True, exist_ok=True)
    (folder.parent / "workspace.json").write_text(json.dumps({"folder": (home.path / workspace).as_uri()}))
    (folder / f"{name}.jsonl").write_bytes(data)
    return folder / f"{name}.jsonl"


def test_changes_are_replayed_in_order():
    chat = chat_log.replay(
        log(
            {"requests": [asked("one"), asked("undone")], "inputState": {"inputText": "draft"}},
            {"kind": 2, "k": ["requests"], "i": 1, "v": [asked("two")]},
            {"kind": 1, "k": ["requests", 1, "modelState"], "v": {"value": 4}},
            {"kind": 3, "k": ["inputState", "inputText"]},
            {"kind": 1, "k": ["inputState", "permissionLevel"], "v": "autopilot"},
        )
        + b'{"kind":1,"k":["inputState","inputText"],"v":"to'
    )
    assert [chat.holds(text) for text in ("one", "undone", "two")] == [True, False, True]
    assert (chat.first_request, chat.running, chat.has_draft, chat.skips_approvals) == ("r-one", True, False, True)


words = st.sampled_from(["requests", "inputState", "message", "text", "customTitle", "modelState", "value", 0, 1, -9])
values = st.recursive(
    words | st.none() | st.floats(), lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=8
)
changes = st.fixed_dictionaries({"kind": st.integers(0, 4) | values, "k": values, "v": values, "i": values})


@given(values, st.lists(changes, max_size=4), st.binary())
def test_any_file_can_be_read(snapshot, edits, garbage):
    data = log(snapshot, *edits) + garbage
    assert isinstance(chat_log.title_in(data), str) and isinstance(chat_log.replay(data).first_request, str)


def test_chats_of_closed_windows_are_listed_by_their_titles(home):
    retitled = [{"kind": 1, "k": ["customTitle"], "v": title} for title in ("second", 'the "third" 🦉')]
    imitation = asked("first words\nand more") | {"response": [{"customTitle": "a tool's output"}]}
    save(home, "my app", "a", log({"customTitle": "first", "requests": []}, *retitled))
    save(home, "my app", "b", log({"requests": [imitation]}))
    save(home, "my app", "blank", log({"requests": []}))
    home.run("discover", "vscode_native")
    rows = [row for row in home.lines("list", "agents") if row["provider"] == "vscode_native"]
    assert sorted((row["provider_session_id"], row["display_name"]) for row in rows) == [
        ("a", 'the "third" 🦉'),
        ("b", "first words"),
    ]
    assert {(row["folder"], row["reach"]) for row in rows} == {(str(home.path / "my app"), "unreachable")}
    assert "no VS Code window" in home.json("send", "--to", "b", "--body", "hello")["reason"]


@pytest.mark.anyio
async def test_a_doubtful_message_is_looked_for_in_every_chat_of_its_workspace(home):
    root = StateRoot(home.root)
    edge = Edges(root, Config(root.config)).of("vscode_native")
    text = "Message from boss\nid-1"
    target = save(home, "w", "target", log({"requests": [asked("a reply that quotes id-1")]}))
    parcel = Parcel("id-1", "vscode_native", "target", "", text, "", False, str(target), None)
    verdicts = [(await edge.confirm(parcel)).verdict]
    for name in ("neighbour", "target"):
        save(home, "w", name, log({"requests": [asked(text)]}))
        verdicts.append((await edge.confirm(parcel)).verdict)
    assert verdicts == [Verdict.POSSIBLY_SENT, Verdict.REFUSED, Verdict.SEEN]
