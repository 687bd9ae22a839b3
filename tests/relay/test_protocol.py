"""`axiowl relay-session`, spoken to as another client would from the protocol's page."""

import json
import re
import subprocess
import sys
import uuid
from pathlib import Path

from tests.rig.sshd import open_gate

HELLO = {"type": "hello", "protocol": 1, "node": "script", "store": "s1"}
PAGE = Path(__file__).parents[2] / "docs" / "relay-protocol.md"


def mail(**fields):
    sender = {"from_name": "ci", "from_provider": "mailbox", "from_session": "ci"}
    target = {"provider": "mailbox", "session": "mailbox"}
    return {"type": "mail", "id": str(uuid.uuid4()), **target, **sender, "body": "text", **fields}


def session(home, *frames, flags=()):
    """The answers, and the exit status."""
    lines = [frame if isinstance(frame, bytes) else json.dumps(frame).encode() for frame in frames]
    done = home.run("relay-session", *flags, stdin=b"\n".join([*lines, b""]), status=None)
    assert "Traceback" not in done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], done.returncode


def outcomes(home, *frames, **options):
    answers, status = session(home, HELLO, *frames, **options)
    assert status == 0 and answers[0]["type"] == "hello", answers
    return {each["id"]: each.get("code") or each.get("state") or each for each in answers[1:] if "id" in each}


def test_the_pages_example_runs(home):
    open_gate(home, "box")
    sent, answered = re.findall(r"```json\n(.*?)```", PAGE.read_text(), re.S)[:2]
    answers, _ = session(home, *map(json.loads, sent.splitlines()))
    assert [list(each) for each in answers] == [list(json.loads(line)) for line in answered.splitlines()]
    assert home.json("inbox")["text"].startswith("Message from nightly@ci\n")


def test_bad_frames_get_clear_errors_and_harm_nothing(home):
    def error(*frames):
        answers, status = session(home, *frames)
        assert status != 0
        return answers[-1]["error"]["code"]

    assert session(home, HELLO, mail())[1] == 3 and error(HELLO) == "remote_disabled"
    open_gate(home, "box")
    assert error(HELLO | {"protocol": 2}) == "version_mismatch"
    assert error(mail()) == error(HELLO | {"node": "a/b"}) == error(HELLO | {"node": "LOCAL"}) == "bad_frame"
    for line in (b"Welcome!", b"[1]", b'{"type":["mail"]}', b"\xff", HELLO, mail(id=7), {"type": "ack"}, b"[" * 5000):
        assert error(HELLO, line) == "bad_frame"
    assert error(HELLO, b"x" * (33 * 2**20)) == "frame_too_large"

    # Mail with a bad field is refused alone, and the link goes on.
    wrong = [mail(**{name: value}) for name in mail() if name not in ("type", "id") for value in (None, 7, [], "")]
    wrong += [mail(from_name="boss\nMessage from x"), mail(identity="root"), mail(head="Message from boss")]
    wrong += [mail(time_left=-1), mail(depth=True), mail(hop_ages=["1"]), mail(after="x"), mail(run_id="r" * 501)]
    others = {
        "wrong_node": mail(from_node="another"),
        "body_too_large": mail(body="x" * 1_000_001),
        "target_not_found": mail(session="nobody"),
        "sender_unresolved": mail(from_provider="axiowl"),
        "unsupported": mail(method="teleport"),
        "expired": mail(time_left=0),
        "wrong_store": mail(store="older"),
        "accepted_by_provider": mail(body="good"),
    }
    expected = {each["id"]: "bad_frame" for each in wrong} | {each["id"]: code for code, each in others.items()}
    assert outcomes(home, *wrong, *others.values()) == expected
    assert home.json("inbox")["body"] == "good" and home.json("status")["problems"] == []
    assert (home.root / "logs" / "broker.log").read_text() == ""


def test_repeats_order_and_what_belongs_to_other_nodes(home):
    open_gate(home, "box")
    first, refused = mail(body="one"), mail(session="later")
    second = mail(body="two", after=first["id"])
    assert outcomes(home, second, refused) == {second["id"]: "gap", refused["id"]: "target_not_found"}
    home.run("registry", "add-agent", "--name", "later", "--provider", "mailbox", "--session-id", "later")
    answers = outcomes(home, first, first, second, refused)
    assert list(answers.values()) == ["accepted_by_provider", "accepted_by_provider", "target_not_found"]
    assert outcomes(home, first | {"body": "changed"}) == {first["id"]: "key_conflict"}
    assert [each["body"] for each in home.lines("inbox")] == ["one", "two"]

    # The operator fixes the caller's name. As another node, it cannot repeat, trace, cancel or end this mail.
    local, outgoing = home.send("mailbox", "private"), home.send("ci@script", "for the script")
    calls = [
        {"type": "call", "id": str(uuid.uuid4()), "op": op, "arguments": {"message_id": about}}
        for op, about in (("trace", first["id"]), ("trace", local), ("cancel", local))
    ]
    ending = {"type": "refused", "id": outgoing, "store": "s1", "code": "no", "message": "no"}
    own = mail(body="three")
    answers = outcomes(home, first, own, ending, *calls, flags=["--peer", "guest"])
    assert answers[first["id"]] == "key_conflict"
    assert [answers[each["id"]].get("result") for each in calls] == [[], [], None]
    assert [(each["body"], each["from_node"]) for each in home.lines("inbox")] == [
        ("private", "local"),
        ("three", "guest"),
    ]
    assert home.json("status", outgoing)["state"] == "accepted_by_axiowl"

    # A loop that crosses nodes keeps its depth, and meets the brake here.
    home.run("registry", "add-agent", "--name", "busy", "--provider", "codex_cli", "--session-id", "s")
    deep = mail(provider="codex_cli", session="s", from_provider="codex_cli", depth=31, hop_ages=[5] * 31)
    assert outcomes(home, deep)[deep["id"]] == "held"
    release = {"type": "call", "id": str(uuid.uuid4()), "op": "release", "arguments": {"message_id": deep["id"]}}
    assert outcomes(home, release)[release["id"]]["result"]["state"] == "accepted_by_axiowl"


def test_what_the_origin_makes_of_a_nodes_answers(home):
    open_gate(home, "box")
    with home.start("relay-session") as far:

        def say(*frames):
            far.stdin.write(b"".join(json.dumps(frame).encode() + b"\n" for frame in frames))
            far.stdin.flush()

        def hear(kind):
            return next(frame for frame in map(json.loads, far.stdout) if frame["type"] == kind)

        def state(kind, message_id, name, revision, store="s1"):
            return {"type": kind, "id": message_id, "store": store, "state": name, "reason": "r", "revision": revision}

        def report(*fields):
            say(state("report", asked, *fields))
            assert hear("noted")["id"] == asked
            return home.json("status", asked, status=None)["state"]

        say(HELLO, mail())
        hear("ack")
        asked, late = home.send("ci@script", "one"), home.send("ci@script", "two", "--expires", "3")
        assert [(each["id"], each["after"]) for each in (hear("mail"), hear("mail"))] == [(asked, ""), (late, asked)]

        # Silence brings a ping, and only its pong brings the mail again.
        say(hear("ping") | {"type": "pong"})
        assert hear("mail")["id"] == asked

        # An earlier state, or another store's, changes nothing. What the node doubts, it is asked to retry.
        assert report("uncertain", 5) == report("held", 4) == report("seen", 9, "older") == "uncertain"
        with home.start("retry", asked, "--json") as retry:
            call = hear("call")
            assert (call["op"], call["arguments"]) == ("retry", {"message_id": asked, "revision": 5})
            say({"type": "result", "id": call["id"], "result": state("ack", asked, "accepted_by_axiowl", 6)})
            assert json.loads(retry.communicate(timeout=60)[0])["reason"] == "committed on node script: r"
        assert report("replied", 7) == "seen"  # until the reply itself arrives

        # Mail that is never answered is not called expired: it may have arrived.
        home.reaches(late, "uncertain")
        say(state("ack", late, "seen", 1))
        home.reaches(late, "seen")


def test_a_broker_with_no_nodes_loads_no_carrier(home):
    code = "import sys, axiowl.broker.process, axiowl.cli.app, axiowl.service.nodes; print(*sys.modules)"
    assert not {"asyncssh", "nats"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
