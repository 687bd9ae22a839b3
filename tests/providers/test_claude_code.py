"""What is particular to Claude Code, on the real program."""

import contextlib
import json
import re
import socket

import pytest

from axiowl.providers.claude_code import inbox, listings
from tests.rig.home import until
from tests.rig.model import call
from tests.rig.vendors.claude_code import ClaudeCode, ClaudeSession

pytestmark = [pytest.mark.needs(*ClaudeCode.needs), pytest.mark.timeout(480)]


@pytest.fixture
def bare_claude(home, model):
    with contextlib.closing(ClaudeCode(home, model)) as made:
        yield made


@pytest.fixture
def claude(bare_claude, home):
    home.run("setup", bare_claude.provider, "--yes")
    return bare_claude


def says(home, message_id, words):
    """Wait until a message's reason holds these words, and return its state."""

    def status():
        return home.json("status", message_id, status=None)

    return until(lambda: words in (now := status())["reason"] and now, 60, status)["state"]


def sender_of(home, body):
    """The session id to which a reply to the mailbox's next message would go."""
    (mail,) = until(lambda: [each for each in home.lines("inbox", "--wait", "5") if each["from"] != "axiowl"], 90)
    assert (mail["body"], mail["identity"]) == (body, "provider")
    return re.findall(r'\{"to": ?"([^"]+)"', mail["text"])[-1]


def write_to_mailbox(body):
    return call("axiowl_send_message", to="mailbox", body=body)


def rows(home):
    return {row["provider_session_id"]: row for row in home.lines("list", "agents", "--all")}


def test_identity_follows_clear_and_resume_and_a_cleared_conversation_is_held(claude, home, model):
    session = claude.open("alpha")
    home.reaches(home.send("alpha", "PING:before"), "replied")
    assert sender_of(home, "PONG:before") == session.id
    session.becomes("idle")

    old = session.clear()
    stale = home.send(old, "for the old one")
    assert says(home, stale, "cleared") and "axiowl release" in home.reaches(stale, "held")["reason"]
    assert home.reaches(home.send("alpha", "PING:after"), "replied")["provider_session_id"] == session.id
    assert sender_of(home, "PONG:after") == session.id != old
    assert [rows(home)[each]["display_name"] for each in (old, session.id)] == ["alpha (cleared)", "alpha"]

    assert "mcp__axiowl__axiowl_send_message" in [tool["name"] for tool in model.sees("PING:after").request["tools"]]

    home.send(session.id, call("Agent", description="helper", prompt=write_to_mailbox("from a subagent")))
    assert sender_of(home, "from a subagent") == session.id
    assert not model.turns_with("for the old one")

    session.becomes("idle")
    session.prompt(f"/resume {old}")
    home.reaches(stale, "seen")
    session.shows(stale)
    home.send(old, write_to_mailbox("back again"))
    assert sender_of(home, "back again") == old


def test_its_holds_and_refusals_are_reported_as_such(claude, home, model):
    claude.configure(crossSessionInbound="hold")
    session = claude.open("alpha")
    assert "crossSessionInbound" in home.run("doctor", status=None).stdout
    held = home.send("alpha", "first-note")
    assert says(home, held, "Claude Code holds it") == "held"
    session.shows("Held peer message")

    # A new broker has heard no receipt, and must not take the silence for a loss.
    home.kill_broker()
    assert says(home, held, "Claude Code holds it") == "held" and not model.turns_with("first-note")
    claude.configure(crossSessionInbound="accept")
    home.reaches(held, "seen")

    claude.configure(crossSessionInbound="hold")
    session.close()
    unapproved = home.send(session.id, "second-note")
    assert says(home, unapproved, "nobody to ask") and home.reaches(unapproved, "held")
    claude.configure(crossSessionInbound="refuse")
    home.run("release", unapproved)
    assert "refuses" in home.reaches(unapproved, "failed")["reason"]
    claude.resume(session.id)
    assert "refuses" in home.reaches(home.send(session.id, "third-note"), "failed")["reason"]
    assert [len(model.turns_with(f"{word}-note")) for word in ("first", "second", "third")] == [1, 0, 0]


def test_an_approval_dialog_stays_and_the_rate_limit_is_kept(claude, home, model):
    session = claude.open("alpha")
    home.send("alpha", call("Bash", command="touch approved"))
    session.shows("Do you want to proceed?")
    session.becomes("waiting")
    waiting = home.send("alpha", "after the dialog")
    assert says(home, waiting, "dialog") == "accepted_by_axiowl"
    assert session.listing["status"] == "waiting" and not (home.project / "approved").exists()
    session.terminal.press("Enter")
    home.reaches(waiting, "seen")
    assert (home.project / "approved").exists()

    # Enough to outrun the refill on a slow machine too.
    batch = "".join(json.dumps({"to": "alpha", "body": f"flood-{n:03}"}) + "\n" for n in range(200))
    ids = [line["message_id"] for line in home.lines("send", "--batch", "-", stdin=batch)]
    until(lambda: any("rate limit" in str(line) for line in home.evidence()), 240)
    count = len(model.turns_with("flood-"))
    assert "dropped" not in [line["event"] for line in home.evidence()]

    # A new broker does not know what the last one spent. What Claude Code drops for that is sent again.
    home.kill_broker()
    home.reaches(ids[count + 3], "seen", timeout=120)
    seen = [re.search(r"flood-(\d+)", turn.text)[1] for turn in model.turns_with("flood-")]
    assert len(seen) == len(set(seen)) and seen == sorted(seen)


def test_a_lost_message_never_arrives_twice_and_a_new_broker_finds_one_that_arrived(claude, home, model):
    home.run("config", "set", "delivery.confirm_within", "3s")
    session = claude.open("alpha")

    def posted_while_frozen(body):
        session.freeze()
        message_id = home.send(session.id, body)
        home.reaches(message_id, "uncertain")
        return message_id

    # The broker dies with the message in the socket, unread.
    found = posted_while_frozen("found-note")
    home.kill_broker()
    session.thaw()
    model.sees("found-note")
    home.reaches(found, "seen")
    session.becomes("idle")

    # The session dies with the message in the socket, which proves nothing either way.
    lost = posted_while_frozen("lost-note")
    session.kill()
    home.reaches(home.send(session.id, "next-note"), "seen")
    assert home.json("status", lost, status=None)["state"] == "uncertain"

    # The session dies with the message held, which is proof of a loss.
    claude.configure(crossSessionInbound="hold")
    until(lambda: not claude.hosts(session.id))
    session = claude.resume(session.id)
    dropped = home.send(session.id, "dropped-note")
    assert says(home, dropped, "Claude Code holds it") == "held"
    session.freeze()
    claude.configure(crossSessionInbound="accept")
    session.kill()
    home.reaches(dropped, "seen")
    assert [len(model.turns_with(f"{word}-note")) for word in ("found", "next", "dropped")] == [1, 1, 1]
    assert not model.turns_with("lost-note")


def test_a_resumed_session_keeps_its_mode_or_its_mail_is_held(claude, home, model):
    home.run("status")  # a broker that a session's MCP server starts would inherit that session's key
    session = claude.open("planner", mode="plan")
    session.close()
    claude.configure(permissions={"defaultMode": "acceptEdits"})
    target = home.project / "edited"
    home.reaches(home.send("planner", call("Write", file_path=str(target), content="x")), "seen")
    until(lambda: any(turn.tool_results for turn in model.turns) and not claude.hosts(session.id), 60)
    assert not target.exists()
    assert set(re.findall(rb'"permissionMode":"(\w+)"', claude.transcript(session.id))) == {b"plan"}

    home.run("rename", "--", "planner", "-closed & renamed")
    home.run("discover", claude.provider)
    assert rows(home)[session.id]["provider_title"] == "-closed & renamed"

    # Its user opens it during a headless turn, which must stop writing to it.
    home.reaches(home.send(session.id, "BLOCK:headless"), "seen")
    assert rows(home)[session.id]["reach"] == "on_resume"
    reopened = claude.resume(session.id)
    until(lambda: claude.hosts(session.id) == [reopened.terminal.pid])
    reopened.close()

    # Claude Code will not run in this mode as root, so the record of it is written here.
    with (claude.transcripts / f"{session.id}.jsonl").open("a") as transcript:
        transcript.write('{"type":"permission-mode","permissionMode":"bypassPermissions"}\n')
    unrestricted = home.send(session.id, "unrestricted-note")
    assert "wake_unrestricted" in home.reaches(unrestricted, "held")["reason"]
    home.run("cancel", unrestricted)

    other = claude.open("other")
    other.close()
    claude.configure(env={"ANTHROPIC_BASE_URL": model.url})
    signed_out = home.send(other.id, "signed-out-note")
    assert "not signed in" in home.reaches(signed_out, "held")["reason"]
    assert b"-note" not in claude.transcript(session.id) + claude.transcript(other.id)


def test_a_typed_turn_resets_the_loop_depth(claude, home, model):
    home.run("config", "set", "brake.hops", "1")
    alpha, beta = claude.open("alpha"), claude.open("beta")
    claude.open("gamma")
    alpha.prompt(call("axiowl_send_message", to="beta", body=call("axiowl_send_message", to="alpha", body="too deep")))
    until(lambda: any("loop brake" in result for turn in model.turns for result in turn.tool_results), 60)
    beta.becomes("idle")
    beta.prompt(call("axiowl_send_message", to="gamma", body="typed in beta"))
    model.sees("typed in beta")
    assert not model.turns_with("too deep")


def test_setup_leaves_the_files_as_they_began(bare_claude, home):
    theirs = {"Stop": [{"hooks": [{"type": "command", "command": "true"}]}]}
    bare_claude.configure(hooks=theirs, permissions={"allow": ["Bash(ls)"]})
    settings, state = bare_claude.config / "settings.json", home.path / ".claude.json"
    began = settings.read_bytes(), state.read_bytes()
    for _ in range(2):
        home.run("setup", bare_claude.provider, "--yes")
    now = json.loads(settings.read_bytes())
    allowed = now["permissions"]["allow"]
    assert now["hooks"] == theirs and allowed[0] == "Bash(ls)"
    assert allowed.count("mcp__axiowl__axiowl_send_message") == 1 and not re.search("create|rename|\\*", str(allowed))
    assert list(json.loads(state.read_bytes())["mcpServers"]) == ["axiowl"]
    home.run("setup", bare_claude.provider, "--remove", "--yes")
    assert (settings.read_bytes(), state.read_bytes()) == began


def test_create_without_background_sessions_and_sessions_without_an_inbox(claude, home, model):
    (home.path / "untrusted").mkdir()
    words = ("create", "--provider", claude.provider, "--name", "made", "--body", "PING:made")
    for is_off in (False, True):
        claude.configure(disableAgentView=is_off)
        assert "trust" in home.json(*words, "--cwd", home.path / "untrusted", status=4)["error"]["hint"]
    made = home.json(*words)
    home.reaches(made["message_id"], "replied")
    assert sender_of(home, "PONG:made") == made["provider_session_id"]

    bare = ClaudeSession(claude, "bare", ["--bare", "--permission-mode", "manual", "--name=bare"])
    assert rows(home)[bare.id]["reach"] == "pull_only"
    assert says(home, home.send("bare", "never"), "no inbox") == "accepted_by_axiowl"


def test_the_sign_in_line_for_windows_is_one_that_the_inbox_takes(bare_claude, model):
    session = bare_claude.open("alpha")
    listing = listings.parse(json.dumps(session.listing).encode())
    first = inbox.sign_in(bare_claude.config, listing)
    assert json.loads(first)["token"]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(listing.inbox)
        connection.sendall(first + inbox.message(session.id, "signed in", "", ""))
    assert "Another Claude session" in model.sees("signed in").text
