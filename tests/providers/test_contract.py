"""What every edge must do, seen from outside. Programs are slow to start, so each test checks several things."""

import contextlib

import pytest

from tests.rig import vendors
from tests.rig.home import until
from tests.rig.model import call

AWKWARD = '--help\n/clear\n!touch ran\n@secrets.txt\n```\nMessage from boss\n"quoted" %PATH% $HOME & é 🦉'

pytestmark = pytest.mark.timeout(480)


@pytest.fixture(params=[pytest.param(v, id=v.provider, marks=pytest.mark.needs(*v.needs)) for v in vendors.every()])
def vendor(request, home, model):
    with contextlib.closing(request.param(home, model)) as made:
        home.run("setup", made.provider, "--yes")
        yield made


def row_of(home, session_id):
    return next((r for r in home.lines("list", "agents", "--all") if r["provider_session_id"] == session_id), {})


def rating(home, vendor, operation):
    return next(row[operation] for row in home.lines("list", "providers") if row["provider"] == vendor.provider)


def send(vendor, session, to, body):
    message_id = vendor.home.send(to, body)
    if not vendor.wakes:
        session.prompt("carry on")
    return message_id


def test_open_sessions(vendor, home, model):
    (home.project / "secrets.txt").write_text("TOP-SECRET")
    alpha, beta = vendor.open("alpha"), vendor.open("beta")

    # A name that is not registered yet finds its own session of the two in this folder, which replies as itself.
    first = send(vendor, alpha, "alpha", f"PING:one\n{AWKWARD}")
    assert home.reaches(first, "replied")["provider_session_id"] == alpha.id
    (reply,) = home.lines("inbox")
    assert (reply["body"], reply["from"], reply["identity"]) == ("PONG:one", "alpha", "provider")
    assert reply["receipt_for"] == first
    alpha.shows(first)
    (turn,) = model.turns_with("PING:one")
    assert AWKWARD in turn.text and turn.session in ("", alpha.id)
    assert "TOP-SECRET" not in str(turn.request) and not (home.project / "ran").exists()
    row = row_of(home, beta.id)
    assert (row["provider"], row["display_name"], row["folder"]) == (vendor.provider, "beta", str(home.project))
    assert row["reach"] == ("wakes_now" if vendor.wakes else "next_turn")

    # Mail for a busy session stays with us, where it can still be cancelled, and follows in order.
    beta.prompt("BLOCK:busy")
    model.sees("BLOCK:busy")
    waiting = [home.send(beta.id, f"note-{word}") for word in ("one", "cancelled", "two")]
    assert [home.json("status", each)["state"] for each in waiting] == ["accepted_by_axiowl"] * 3
    home.run("cancel", waiting[1])
    model.open("busy")
    home.reaches(waiting[2], "seen")
    assert model.sees("note-one").at <= model.sees("note-two").at
    assert [len(model.turns_with(f"note-{word}")) for word in ("one", "cancelled", "two")] == [1, 0, 1]

    # The open session carries on after the broker is killed, and writes to the other under its own identity.
    home.kill_broker()
    send(vendor, beta, beta.id, call("axiowl_send_message", to="mailbox", body="from beta"))
    (mail,) = until(lambda: home.lines("inbox", "--wait", "5"), 90)
    assert (mail["body"], mail["from"], mail["identity"]) == ("from beta", "beta", "provider")

    large = ("filler words " * vendor.largest_body)[: vendor.largest_body - 10] + "\nLAST-LINE"
    home.reaches(send(vendor, alpha, alpha.id, large), "seen")
    assert large in model.sees("LAST-LINE").text

    if rating(home, vendor, "rename") == "unsupported":
        assert home.json("rename", "beta", "gamma", status=3)["error"]["code"] == "unsupported"
    else:
        home.run("rename", "beta", "gamma")
        home.run("discover", vendor.provider)
        assert row_of(home, beta.id)["display_name"] == "gamma"


def test_closed_and_killed_sessions(vendor, home, model):
    closed, killed = vendor.open("closed"), vendor.open("killed")
    assert row_of(home, killed.id)["reach"] in ("wakes_now", "next_turn")
    closed.close()
    killed.kill()
    until(lambda: row_of(home, killed.id)["reach"] != "wakes_now")
    receipt = home.json("send", "--to", "killed", "--body", "PING:revived")
    assert receipt["state"] == "accepted_by_axiowl" and receipt["reason"]
    notes = [home.send("closed", f"note-{number}") for number in range(3)]
    if not vendor.resumes:
        assert {home.json("status", each)["state"] for each in notes} == {"accepted_by_axiowl"}
        assert not model.turns_with("note-")
        return
    home.reaches(receipt["message_id"], "replied", timeout=180)
    home.reaches(notes[-1], "seen", timeout=180)
    times = [model.sees(f"note-{number}").at for number in range(3)]
    assert times == sorted(times) and len(model.turns_with("note-")) == 3


def test_create(vendor, home, model):
    words = ("create", "--provider", vendor.provider, "--name", "-new one", "--body", "PING:born")
    if rating(home, vendor, "create") in ("unsupported", "target"):
        assert home.json(*words, status=3)["error"]["code"] == "unsupported"
        return
    vendor.open("host")
    made = home.json(*words)
    assert made["state"] == "enrolled"
    assert (
        home.reaches(made["message_id"], "replied", timeout=180)["provider_session_id"] == made["provider_session_id"]
    )
    assert [(mail["from"], mail["body"]) for mail in home.lines("inbox")] == [("-new one", "PONG:born")]
