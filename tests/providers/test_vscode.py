"""Native chats in real VS Code. The contract suite covers the rest."""

import contextlib
import json
import os
from operator import itemgetter

import pytest

from tests.rig.home import until
from tests.rig.vendors.vscode import CHAT, SLOW, VsCode

pytestmark = [pytest.mark.needs(*VsCode.needs), pytest.mark.timeout(600)]

SIDE_BAR = CHAT + "open"
SIDE_BOX = ".auxiliarybar .interactive-input-editor .view-lines"


@pytest.fixture
def vscode(home, model, request):
    with contextlib.closing(VsCode(home, model)) as made:
        home.run("setup", made.provider, "--yes")
        yield made
        for window in made.windows.values():
            window.photograph(request.node.name)


def waits(home, message_id, words):
    def status():
        return home.json("status", message_id)

    assert until(lambda: words in (now := status())["reason"] and now, SLOW, status)["state"] == "accepted_by_axiowl"


def test_twenty_messages_in_two_chats_of_two_windows(vscode, home, model):
    (other := home.path / "other").mkdir()
    windows = [vscode.window(home.project), vscode.window(other)]
    chats = []
    for number, window in enumerate(windows):
        chats += [window.start_chat(f"side-{number}", SIDE_BAR), window.start_chat(f"tab-{number}")]
        (notes := window.folder / "notes.txt").write_text("the user's work")
        window.command("vscode.open", {"uri": notes.as_uri()}, {"preview": False})
    chats[-1].close()

    sent = [(chats[number % 4], f"n{number:02}") for number in range(20)]
    batch = "".join(json.dumps({"to": chat.title, "body": f"PING:{word}"}) + "\n" for chat, word in sent)
    ids = [receipt["message_id"] for receipt in home.lines("send", "--batch", "-", stdin=batch)]
    answered = home.lines("wait", *ids, "--timeout", "480", timeout=500)

    for chat in chats:
        heard = [turn for turn in model.turns_with("PING:") if turn.session == chat.id]
        words = [turn.text.partition("PING:")[2][:3] for turn in heard]
        assert words == [word for target, word in sent if target is chat]
    replies = {each["message_id"]: itemgetter("from", "identity", "body")(each["reply"]) for each in answered}
    assert [replies[each] for each in ids] == [(chat.title, "provider", f"PONG:{word}") for chat, word in sent]

    # Each window is as its user left it.
    for window, tabs in zip(windows, (["tab-0", "notes.txt"], ["notes.txt"]), strict=True):
        until(lambda window=window: window.texts(".tab.active .label-name") == ["notes.txt"])
        assert window.texts(".tab .label-name") == tabs
    assert ids[16] in "".join(windows[0].texts(".auxiliarybar .interactive-item-container"))


def test_drafts_approvals_and_holds(vscode, home, model):
    vscode.configure({"chat.tools.global.autoApprove": False})
    window = vscode.window(home.project)
    side, tab = window.start_chat("side", SIDE_BAR), window.start_chat("tab")

    # A tool's approval stays up, also when its chat is not in front, and the next message follows it.
    asking = home.send("tab", "PING:asking")
    until(lambda: window.texts(".chat-confirmation-widget-buttons"), SLOW)
    window.click(SIDE_BOX)
    following = home.send("tab", "after the approval")
    waits(home, following, "approval")
    tab.focus()
    window.click(".editor-instance .chat-confirmation-widget-buttons >> text=Allow")
    home.reaches(asking, "replied")
    home.reaches(following, "seen")

    # A draft stays, and holds back only its own chat. Sending it lets the mail through.
    window.click(SIDE_BOX)
    window.page(lambda page: page.keyboard.type("half a thought"))
    behind_draft = home.send("side", "after the draft")
    waits(home, behind_draft, "draft")
    home.reaches(home.send("tab", "past the draft"), "seen", timeout=SLOW)
    assert window.texts(SIDE_BOX) == ["half a thought"]
    window.click(SIDE_BOX)
    window.page(lambda page: page.keyboard.press("Enter"))
    home.reaches(behind_draft, "seen")
    assert [turn.text for turn in model.turns_with("half a thought")] == ["half a thought"]
    assert model.sees("after the draft").session == side.id

    # A turn that its user stopped does not count as still running.
    tab.prompt("BLOCK:stopped")
    model.sees("BLOCK:stopped")
    window.command(CHAT + "cancel")
    home.reaches(home.send("tab", "after the stop"), "seen")

    # Mail waits while the window is closed. A chat that nobody has opened since is not woken to run unapproved.
    window.close()
    late = home.send("side", "after the restart")
    waits(home, late, "no VS Code window")
    vscode.configure()
    window = vscode.window(home.project)
    assert "wake_unrestricted" in home.reaches(late, "held", "seen", timeout=SLOW)["reason"]
    home.run("release", late)
    home.reaches(late, "seen")
    assert model.sees("after the restart").session == side.id


def test_copilots_background_command_and_removal(vscode, home, model):
    """The window and the bridge are real; Copilot Chat's two commands are the test extension's fakes."""
    session = home.path / ".copilot" / "session-state" / "abc-123"
    session.mkdir(parents=True)
    (session / "workspace.yaml").write_text(f"cwd: {home.project}\nclient_name: vscode\nname: helper\n")
    (session / "events.jsonl").touch()
    vscode.window(home.project)

    first, second = home.send("helper", "BLOCK:turn"), home.send("helper", "the second")
    assert model.sees("BLOCK:turn", SLOW).session == "copilotcli:/abc-123"
    home.reaches(first, "seen")
    waits(home, second, "busy")
    model.open("turn")
    assert home.reaches(second, "seen")["provider"] == "vscode_copilot_backed"
    home.run("rename", "helper", "aide")
    assert "name: aide" in (session / "workspace.yaml").read_text()

    # The command returns just the same when the session refused the prompt.
    home.run("config", "set", "delivery.confirm_within", "1")
    home.reaches(home.send("aide", "IGNORED"), "uncertain")

    (lock := session / f"inuse.{os.getpid()}.lock").touch()
    waits(home, last := home.send("aide", "one writer"), "another program")
    lock.unlink()
    home.reaches(last, "seen")

    assert home.json("setup", "vscode_native", "--yes")["state"] == "unchanged"
    home.run("setup", "vscode_native", "--remove", "--yes")
    assert "axiowl" not in (vscode.data / "extensions" / "extensions.json").read_text()
