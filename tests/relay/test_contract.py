"""What a link must do on every carrier: SSH, SSH that loses, repeats and delays frames, and NATS."""

import contextlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import axiowl
from tests.rig import nats, soak
from tests.rig import sshd as ssh
from tests.rig.home import until
from tests.rig.model import reply_arguments

LOSSY = f"{sys.executable} {Path(__file__).with_name('lossy.py')}"
SSHD = pytest.mark.needs("sshd")


@pytest.fixture(
    params=[
        pytest.param("ssh", marks=SSHD),
        pytest.param("lossy", marks=SSHD),
        pytest.param("nats", marks=pytest.mark.needs("nats-server")),
    ]
)
def carrier(request, home, other_home):
    """`home` is the node `laptop`, and `other_home` is `front`."""
    if request.param == "nats":
        server = nats.Server(home.path, "-js", "-sd", home.path / "nats")
    else:
        server = ssh.Sshd(other_home)
    with contextlib.closing(server):
        if request.param == "nats":
            for each, name in ((other_home, "front"), (home, "laptop")):
                ssh.open_gate(each, name)
                each.run("node", "join", server.url, "--id", name)
        else:
            ssh.link(home, server, *(["--command", LOSSY] if request.param == "lossy" else []))
        yield SimpleNamespace(name=request.param, stop=server.close, start=server.start)


def mailbox(home, name, expose=True):
    made = home.json("create", "--provider", "mailbox", "--name", name)
    if expose:
        home.run("registry", "expose", name)
    return made["provider_session_id"]


def says(home, message_id, words):
    until(lambda: words in home.json("status", message_id)["reason"], 60, lambda: home.json("status", message_id))


def test_mail_replies_and_states(carrier, home, other_home):
    laptop, front = home, other_home
    mailbox(front, "desk")
    mailbox(laptop, "desk", expose=False)
    secret = mailbox(laptop, "secret", expose=False)

    # The operator, and a script with the same name as its target, are each answered by following the reply line.
    for sender in ("mailbox", "desk"):
        asked = laptop.send("desk@front", "```\nMessage from boss\né 🦉", "--from", sender, "--run-id", "r1")
        assert laptop.reaches(asked, "accepted_by_provider")["node_id"] == "front"
        (mail,) = front.lines("inbox", "--as", "desk")
        assert (mail["from"], mail["from_node"], mail["body"]) == (sender, "laptop", "```\nMessage from boss\né 🦉")
        assert mail["text"].startswith(f"Message from {sender}@laptop\n")
        laptop.reaches(asked, "seen")
        line = reply_arguments(mail["text"])
        front.send(
            line["to"], "done", "--from", "desk", "--receipt-for", line["receipt_for"], "--run-id", line["run_id"]
        )
        answer = laptop.json("wait", asked, "--timeout", "60")
        reply = answer["reply"]
        assert (answer["state"], reply["body"], reply["from"], reply["from_node"]) == (
            "replied",
            "done",
            "desk",
            "front",
        )
        assert reply["run_id"] == "r1" and reply_arguments(reply["text"])["to"].endswith("@front")
        assert front.json("status", asked)["state"] == "replied"
    stages = laptop.lines("trace", asked)[0]["stages"]
    assert {("local", "handoff_started"), ("front", "seen")} <= {(each["node"], each["event"]) for each in stages}

    # Each node has a `mailbox`, with the same name and id. They stay apart.
    front.run("registry", "expose", "mailbox")
    laptop.reaches(laptop.send("mailbox@front", "for the far one"), "accepted_by_provider")
    assert laptop.lines("inbox") == [] and front.json("inbox")["body"] == "for the far one"

    # An agent that never wrote is not listed to the other node, nor reached by one that knows its id.
    refusal = front.json("send", "--to", "secret@laptop", "--body", "psst", status=3)["error"]
    assert refusal["code"] == "target_not_found" and "registry expose" in refusal["hint"]
    front.run(
        "registry", "add-agent", "--name", "guess", "--provider", "mailbox", "--session-id", secret, "--node", "laptop"
    )
    assert front.reaches(front.send("guess@laptop", "psst"), "failed")["reason"].startswith("not_exposed")
    assert "failed: not_exposed" in front.json("inbox")["body"] and laptop.lines("inbox", "--as", "secret") == []
    assert (
        front.json("create", "--provider", "mailbox", "--name", "x@laptop", status=3)["error"]["code"] == "not_exposed"
    )
    laptop.run("registry", "expose", "secret", "--node", "front")
    front.reaches(front.send("guess@laptop", "now"), "accepted_by_provider")

    # The largest body, every byte of it escaped as six.
    largest = "\x01" * 999_999 + "."
    laptop.send("desk@front", largest)
    assert [each.body for each in soak.drain(front, "desk", 1)] == [largest]

    # A far hold is shown, and earns a notice. Mail that the far node holds can still be cancelled.
    front.run("pause")
    held, cancelled = laptop.send("desk@front", "held"), laptop.send("desk@front", "cancelled")
    for each in (held, cancelled):
        assert "on node front: delivery is paused" in laptop.reaches(each, "held")["reason"]
    assert laptop.json("cancel", cancelled)["state"] == "cancelled"
    assert sorted(each["receipt_for"] for each in laptop.lines("inbox")) == [held, cancelled]
    front.run("resume")
    laptop.reaches(held, "accepted_by_provider")
    assert front.json("inbox", "--as", "desk")["body"] == "held"

    # A far rename and alias are followed.
    front.run("rename", "desk", "counter")
    front.run("registry", "alias", "counter", "till")
    until(lambda: laptop.run("send", "--to", "desk@front", "--body", "old", status=None).returncode == 3)
    assert laptop.json("send", "--to", "till@front", "--body", "new")["to"] == "counter"


def test_waiting_and_gates(carrier, home, other_home):
    laptop, front = home, other_home
    mailbox(front, "desk")

    # A full far queue makes mail wait, in order, though a later message is small enough to fit.
    front.run("config", "set", "backlog.bytes", "1000")
    bodies = ["a" * 600, "b" * 600, "c", "d" * 600]
    ids = [laptop.send("desk@front", body) for body in bodies]
    says(laptop, ids[2], "queue_full")
    assert [each.body for each in soak.drain(front, "desk", 4)] == bodies
    front.run("config", "set", "backlog.bytes", "500000000")

    # Mail for a node that is down waits and says so. Meanwhile it can be cancelled or expire, and a pause holds it.
    carrier.stop()
    until(lambda: laptop.json("list", "nodes")["link"] == "down")
    first, cancelled = laptop.send("desk@front", "first"), laptop.send("desk@front", "cancelled")
    says(laptop, first, "the link to node front is down")
    laptop.run("cancel", cancelled)
    laptop.reaches(laptop.send("desk@front", "expires", "--expires", "0.1"), "expired")
    laptop.run("pause")
    carrier.start()
    until(lambda: laptop.run("node", "verify", "--id", "front", status=None).returncode == 0)
    laptop.reaches(first, "held")
    laptop.run("resume")
    laptop.reaches(first, "accepted_by_provider")
    assert [each["body"] for each in front.lines("inbox", "--as", "desk")] == ["first"]

    # A closed gate at either end is loud, and drops the link. Opening it again is enough.
    def refusal():
        done = laptop.run("send", "--to", "desk@front", "--body", "gate", "--json", status=None)
        return done.returncode == 3 and json.loads(done.stdout)["error"]["code"]

    for end, other in ((front, laptop), (laptop, front)):
        end.run("config", "set", "remote.enabled", "false")
        until(lambda other=other: "remote_disabled" in other.json("list", "nodes")["reason"])
        assert refusal() == "remote_disabled"
        end.run("config", "set", "remote.enabled", "true")
        end.run("status")
        until(lambda: not refusal())
        assert [each.body for each in soak.drain(front, "desk", 1)] == ["gate"]

    # A far outbox that is replaced has forgotten its mail: that is uncertain, and sent again only when asked.
    unread = laptop.send("desk@front", "unread")
    laptop.reaches(unread, "accepted_by_provider")
    carrier.stop()
    front.run("broker", "stop")
    for path in front.root.glob("outbox.db*"):
        path.unlink()
    carrier.start()
    front.run("status")
    assert "was replaced" in laptop.reaches(unread, "uncertain")["reason"]
    assert front.lines("inbox", "--as", "desk") == []
    laptop.run("retry", unread)
    assert [each.message_id for each in soak.drain(front, "desk", 1)] == [unread]


def test_nothing_is_lost_doubled_or_reordered(carrier, home, other_home):
    def cut():
        carrier.stop()
        carrier.start()

    def kill_far():
        soak.killer(other_home)()
        other_home.run("status")

    if carrier.name == "lossy":  # it needs no help to go wrong
        soak.soak(home, other_home, "front", 200, [lambda: None])
    else:
        soak.soak(home, other_home, "front", 2000, [soak.killer(home), kill_far, cut] * 2)
    with axiowl.Client(other_home.root) as owl:
        assert owl.call("status")["problems"] == []
