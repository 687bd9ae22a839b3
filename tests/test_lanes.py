"""What the broker does with each thing that a provider can do."""

import pytest

from tests.rig.home import until

pytestmark = pytest.mark.usefixtures("puppets")


def notices(home):
    return [(mail["receipt_for"], mail["body"]) for mail in home.lines("inbox") if mail["from"] == "axiowl"]


def test_mail_for_a_busy_session_waits_in_order_and_blocks_no_other(home, puppets, owl):
    busy, idle = puppets.set("busy", mode="busy"), puppets.set("idle")
    ids = [receipt.message_id for receipt in owl.send_many({"to": busy, "body": f"m{n}"} for n in range(30))]
    assert owl.send(idle, "x", strict=True).state in ("accepted_by_provider", "seen")
    until(lambda: owl.status(ids[-1]).reason == "the session is busy")
    late = home.json("send", "--to", busy, "--body", "late", "--strict", "--timeout", "0.1", status=5)
    assert "still queued" in late["error"]["message"] and late["reason"] == "the session is busy"
    owl.cancel(ids.pop(0))
    puppets.set(busy, mode="ok")
    home.reaches(late["message_id"], "seen")
    assert puppets.handed(busy) == [*ids, late["message_id"]]
    events = [line["event"] for line in home.evidence() if line["message_id"] == ids[0]]
    assert [event for event in events if event != "waiting"][:3] == [
        "accepted_by_axiowl",
        "handoff_started",
        "accepted_by_provider",
    ]


def test_discarded_mail_is_queued_again_a_bounded_number_of_times(home, puppets):
    message_id = home.send(puppets.set("s", mode="drop"), "x")
    assert "dropped it 4 times" in home.reaches(message_id, "failed")["reason"]
    assert puppets.handed("s") == [message_id] * 4 and len(notices(home)) == 1


def test_a_handoff_that_is_put_off_is_no_drop(home, puppets):
    message_id = home.send(puppets.set("s", mode="put_off"), "x")
    until(lambda: len(puppets.handed("s")) > 10)
    puppets.set("s", mode="ok")
    home.reaches(message_id, "seen")
    assert len(puppets.texts("s")) == 1


def test_a_title_made_from_mail_is_not_kept(home, puppets):
    home.send("mailbox", "private words")
    puppets.set("s", title=home.json("inbox")["text"])
    assert [row["display_name"] for row in home.lines("list", "agents")] == ["mailbox", "puppet-s"]


def test_mail_that_leaves_no_trace_is_uncertain_until_retried(home, puppets):
    home.run("config", "set", "delivery.confirm_within", "0.3")
    first, second = home.send(puppets.set("s", mode="swallow"), "x"), home.send("s", "y")
    home.reaches(second, "uncertain")
    assert puppets.handed("s") == [first, second]
    assert [about for about, _ in notices(home)] == [first, second]
    assert home.json("status")["counts"]["uncertain"] == 2
    home.run("retry", first)
    until(lambda: puppets.handed("s") == [first, second, first])


def test_a_hang_up_is_uncertain_and_is_confirmed_rather_than_resent(home, puppets):
    words = ("send", "--to", puppets.set("s", mode="hang_up"), "--body", "x", "--key", "k")
    message_id = home.json(*words, "--strict", status=4)["message_id"]
    again = home.json(*words)
    assert (again["message_id"], again["state"], again["duplicate"]) == (message_id, "uncertain", True)
    home.kill_broker()
    puppets.set("s", mode="ok")
    home.reaches(message_id, "seen")
    assert puppets.handed("s") == [message_id]


def test_a_strict_send_exits_with_its_first_failure_in_either_form(home, puppets):
    targets = ("--to", puppets.set("busy", mode="busy"), "--to", puppets.set("bad", mode="refuse"))
    for form in ([], ["--json"]):
        done = home.run("send", *targets, "--body", "x", "--strict", "--timeout", "2", *form, status=5)
        assert "delivery_failed" in done.stdout + done.stderr


def test_a_crash_in_mid_attempt_is_uncertain(home, puppets):
    message_id = home.send(puppets.set("s", mode="hang"), "x")
    until(lambda: puppets.handed("s"))
    assert home.json("cancel", message_id, status=2)["error"]["code"] == "wrong_state"
    home.kill_broker()
    home.reaches(message_id, "uncertain")
    assert puppets.handed("s") == [message_id]


def test_a_broken_edge_is_retried_and_a_refusal_is_final(home, puppets):
    message_id = home.send(puppets.set("s", mode="broken"), "x")
    reason = until(lambda: "RuntimeError" in (now := home.json("status", message_id)["reason"]) and now)
    assert "SECRET" not in reason
    puppets.set("s", mode="refuse")
    home.reaches(message_id, "failed")
    assert len(puppets.handed("s")) == len(notices(home)) == 1


def test_mail_expires_while_its_session_is_busy_and_the_sender_is_told(home, puppets):
    message_id = home.send(puppets.set("s", mode="busy"), "x", "--expires", "0.5")
    home.reaches(message_id, "expired")
    ((about, text),) = notices(home)
    assert about == message_id and "expired" in text
    puppets.set("s", mode="ok")
    home.reaches(later := home.send("s", "y"), "seen")
    assert puppets.handed("s") == [later]


def test_a_hold_keeps_the_order_until_it_is_released(home, puppets):
    first, second = home.send(puppets.set("s", mode="hold", reach="on_resume"), "x"), home.send("s", "y")
    home.reaches(first, "held")
    until(lambda: first in home.json("status", second)["reason"])
    assert [about for about, _ in notices(home)] == [first] and puppets.handed("s") == []
    home.run("release", first)
    home.reaches(second, "held")
    puppets.set("s", mode="ok", reach="wakes_now")  # its user opens it
    home.reaches(second, "seen")
    assert puppets.handed("s") == [first, second]


def test_the_receipt_says_at_once_that_an_idle_session_cannot_be_woken(home, puppets):
    receipt = home.json("send", "--to", puppets.set("s", mode="busy", reach="next_turn"), "--body", "x")
    assert "when it is next used" in receipt["reason"]


def test_mail_stays_with_its_session_when_a_title_moves(home, puppets):
    puppets.set("first", title="reviewer", mode="busy")
    waiting = home.send("reviewer", "x")
    puppets.set("first", title="retitled")
    puppets.set("second", title="reviewer")
    home.reaches(later := home.send("reviewer", "y"), "seen")
    puppets.set("first", mode="ok")
    home.reaches(waiting, "seen")
    assert (puppets.handed("first"), puppets.handed("second")) == ([waiting], [later])


def test_mail_for_a_removed_agent_fails(home, puppets):
    by_command, by_hand = (home.send(puppets.set(name, mode="busy"), "x") for name in ("one", "two"))
    home.run("registry", "remove-agent", "one")
    assert home.json("status", by_command)["state"] == "failed"
    registry = home.root / "registry" / "agents.tsv"
    registry.write_text("".join(line for line in registry.read_text().splitlines(True) if not line.startswith("two")))
    assert "removed" in home.reaches(by_hand, "failed")["reason"]


def test_pause_holds_everything_and_drops_nothing(home, puppets):
    before = home.send(puppets.set("s", mode="busy"), "before")
    home.run("pause")
    puppets.set("s", mode="ok")
    during = [home.json("send", "--to", to, "--body", "during") for to in ("s", "mailbox")]
    assert [receipt["state"] for receipt in during] == ["held", "held"]
    home.reaches(before, "held")
    home.kill_broker()
    assert [mail["from"] for mail in home.lines("inbox")] == ["axiowl"] and puppets.handed("s") == []
    assert home.json("resume")["released"] == 3
    home.reaches(during[0]["message_id"], "seen")
    assert puppets.handed("s") == [before, during[0]["message_id"]]
    assert home.json("inbox")["body"] == "during" and home.json("status")["counts"]["held"] == 0


def test_a_ring_with_no_reply_ids_is_braked_and_a_fan_out_is_not(home, puppets, owl):
    ring = [puppets.set(name) for name in "abc"]
    for hop in range(30):
        owl.send(ring[(hop + 1) % 3], f"fresh {hop}", sender=ring[hop % 3], strict=True)
    held = owl.send("b", "one too many", sender="a")
    assert held.state == "held" and f"axiowl release {held.message_id}" in held.reason
    assert owl.send("mailbox", "help", sender="a").state == "accepted_by_axiowl"
    assert home.json("release", "--all") == {"released": 1}
    home.reaches(held.message_id, "seen")
    assert owl.send("c", "goes on", sender="b").state == "accepted_by_axiowl"

    hub = puppets.set("hub")
    workers = [puppets.set(f"w{n}") for n in range(50)]
    for worker in workers:
        owl.send(worker, "question", sender=hub, strict=True)
    for worker in workers:
        owl.send(hub, "answer", sender=worker, strict=True)
    assert home.json("status")["counts"]["held"] == 0


def test_create_enrolls_only_on_a_session_id(home, puppets):
    made = home.json("create", "--provider", "mailbox", "--name", "box", "--body", "first")
    assert made["state"] == "enrolled" and home.json("inbox", "--as", "box")["message_id"] == made["message_id"]
    assert (
        home.json("create", "--provider", "mailbox", "--name", "box")["provider_session_id"]
        == made["provider_session_id"]
    )
    made = home.json("create", "--provider", "puppet", "--name", "new", "--body", "first")
    assert home.reaches(made["message_id"], "seen")["provider_session_id"] == made["provider_session_id"]
    assert home.json("create", "--provider", "puppet", "--name", "nameless", status=4)["state"] == "pending"
    assert [row["display_name"] for row in home.lines("list", "agents", "--all")] == ["mailbox", "box", "new"]
    until(
        lambda: (
            [line["event"] for line in home.evidence("create-lifecycle")][-3:]
            == ["create_requested", "handoff_started", "pending"]
        )
    )


def test_the_shells_session_is_the_default_sender_and_none_is_invented(home, puppets):
    words = ("send", "--to", "mailbox", "--body", "x")
    receipt = home.json(*words, env={"PUPPET_SESSION_ID": puppets.set("s", title="me")})
    assert (receipt["from"], receipt["identity"]) == ("me", "claimed")
    assert home.json(*words, env={"PUPPET_SESSION_ID": "gone"}, status=3)["error"]["code"] == "sender_unresolved"
    assert home.json(*words, env={"TERM_SESSION_ID": "w0"})["from"] == "mailbox"
