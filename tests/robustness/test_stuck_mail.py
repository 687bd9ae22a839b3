"""Providers that hang or crash, and callers that give up half-way. None may strand or double anyone's mail."""

import asyncio

import axiowl
from tests.rig.home import has_ended, until


def is_seen(owl, receipt):
    return until(lambda: owl.status(receipt.message_id).state == "seen", what=lambda: owl.status(receipt.message_id))


def test_hung_sessions_delay_no_other_and_end_uncertain(home, puppets, owl):
    home.run("config", "set", "delivery.per_provider", "2")
    for reach in ("wakes_now", "on_resume"):
        for number in range(2):
            owl.send(name := puppets.set(f"{reach}-{number}", mode="hang", reach=reach), "x")
            until(lambda: puppets.handed(name))
    assert is_seen(owl, owl.send(puppets.set("well"), "x"))

    home.run("config", "set", "delivery.handoff_timeout", "0.2")
    late = owl.send(puppets.set("late", mode="hang"), "x")
    assert "did not answer in time" in home.reaches(late.message_id, "uncertain")["reason"]
    puppets.set("late", mode="ok")
    assert is_seen(owl, late) and puppets.handed("late") == [late.message_id]


def test_calls_stuck_in_threads_stop_neither_other_work_nor_the_brokers_exit(home, puppets, owl, broker):
    names = [puppets.set(f"s{number}", mode="stuck") for number in range(41)]  # anyio shares 40 threads
    home.run("config", "set", "delivery.per_provider", "50")
    old = broker()
    owl.send_many({"to": name, "body": "x"} for name in names)
    until(lambda: all(map(puppets.handed, names)))
    owl.create("mailbox", "worker")
    sent = owl.send("worker", "x").message_id
    until(lambda: sent in [line["message_id"] for line in home.evidence()])
    old.terminate()
    until(lambda: has_ended(old))
    assert [mail.message_id for mail in owl.inbox("worker")] == [sent]


def test_an_edge_that_raises_cancellation_ends_nothing(home, puppets, owl, broker):
    first, receipt = broker(), owl.send(puppets.set("s", mode="cancelled"), "x")
    until(lambda: "CancelledError" in owl.status(receipt.message_id).reason)
    puppets.set("s", mode="ok")
    assert is_seen(owl, receipt) and broker() == first


def test_a_handoff_that_is_put_off_at_the_last_moment_is_no_drop(home, puppets, owl):
    receipt = owl.send(puppets.set("s", mode="typing"), "x")
    until(lambda: [line["event"] for line in home.evidence()].count("handoff_started") > 5)
    puppets.set("s", mode="ok")
    assert is_seen(owl, receipt) and puppets.handed("s") == [receipt.message_id]


def test_many_doubts_on_a_lane_are_all_looked_for_and_none_is_sent_again(home, puppets, owl):
    receipts = owl.send_many({"to": puppets.set("s", mode="hang_up"), "body": "x"} for _ in range(12))
    until(lambda: owl.call("status")["counts"]["uncertain"] == 12)
    puppets.set("s", mode="ok")
    assert all(is_seen(owl, receipt) for receipt in receipts)
    assert puppets.handed("s") == [receipt.message_id for receipt in receipts]


def test_a_reply_is_delivered_when_its_ask_was_given_up_before_the_wait(home, puppets, owl):
    async def ask_and_stay():
        async with axiowl.AsyncClient() as asker:
            (question,) = await asker.send_to_all(["mailbox"], "?", {"from": puppets.set("s"), "asking": True})
            await asyncio.to_thread(lambda: is_seen(owl, owl.reply(question["message_id"], "!")))

    asyncio.run(ask_and_stay())
    assert len(puppets.handed("s")) == 1


def test_one_session_named_twice_gets_one_copy_however_often_the_key_is_repeated(home, owl):
    home.run("registry", "alias", "mailbox", "me")
    for _ in range(2):
        receipts = home.lines("send", "--to", "mailbox", "--to", "me", "--body", "x", "--key", "k")
        assert len({receipt["message_id"] for receipt in receipts}) == 1
    assert len(owl.inbox()) == 1


def test_a_long_resume_holds_nothing_again(home, puppets, owl):
    owl.create("mailbox", "sink")
    owl.call("pause")
    first = owl.send(puppets.set("s"), "x")
    owl.send_many({"to": "sink", "body": "x"} for _ in range(3000))
    assert owl.call("resume")["released"] == 3001
    assert is_seen(owl, first) and not owl.inbox()
