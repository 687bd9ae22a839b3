"""The Python clients, and waiting for replies."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import axiowl

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("tcp", ["false", "true"])
async def test_tasks_share_a_client_and_keep_their_order_through_a_repair(home, puppets, tcp):
    home.run("config", "set", "broker.tcp", tcp)
    puppets.set("s")
    async with axiowl.AsyncClient() as owl:
        senders = ["s" if number % 50 == 0 else None for number in range(1000)]
        await asyncio.gather(*(owl.send("mailbox", str(n), sender=sender) for n, sender in enumerate(senders)))
        assert [mail.body for mail in await owl.inbox()] == list(map(str, range(1000)))
        assert await owl.inbox() == []
    assert home.json("status")["endpoint"].startswith("tcp") == (tcp == "true" or os.name == "nt")


async def test_two_readers_never_share_a_message(owl):
    ids = [receipt.message_id for receipt in owl.send_many({"to": "mailbox", "body": "x"} for _ in range(600))]

    def read(_):
        return [mail.message_id for _ in range(40) for mail in owl.inbox(limit=5)]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(sum(pool.map(read, range(4)), start=[])) == sorted(ids)  # noqa: RUF017


async def test_bad_values_are_errors_with_codes(owl):
    for code, to, body in [
        ("bad_request", 5, "x"),
        ("bad_request", "mailbox", b"x"),
        ("bad_encoding", "mailbox", "\ud800"),
        ("body_too_large", "mailbox", "x" * 40_000_000),
    ]:
        with pytest.raises(axiowl.AxiOwlError) as caught:
            owl.send(to, body)
        assert caught.value.code == code
    good, bad = owl.send_many([{"to": "mailbox", "body": "ok"}, {"to": "mailbox", "body": "\ud800"}])
    assert (good.state, bad.code, len(owl.inbox())) == ("accepted_by_axiowl", "bad_encoding", 1)


async def test_a_cancelled_read_takes_nothing():
    async with axiowl.AsyncClient() as owl:
        await owl.agents()
        with anyio.move_on_after(0.2):
            await owl.inbox(wait=None)
        await owl.send("mailbox", "x")
        assert len(await owl.inbox(wait=30)) == 1


async def test_ask_gathers_replies_that_no_inbox_reader_gets(home):
    async with axiowl.AsyncClient() as owl, axiowl.AsyncClient() as other, anyio.create_task_group() as group:
        names = [f"w{number}" for number in range(20)]
        await asyncio.gather(*(owl.create("mailbox", name) for name in names))
        stolen = []

        async def work(name):
            (question,) = await other.inbox(name, wait=60)
            await other.reply(question, f"{name} " + "y" * 900_000)

        async def steal():
            stolen.extend(await other.inbox(wait=None))

        group.start_soon(steal)
        for name in names:
            group.start_soon(work, name)
        answers = await owl.ask(names, "ready?", timeout=120)
        assert [answer.reply.body.split()[0] for answer in answers] == names
        assert {answer.state for answer in answers} == {"replied"}
        assert (await owl.wait(answers[0].message_id))[0].reply.message_id == answers[0].reply.message_id
        assert await owl.inbox() == stolen == []
        group.cancel_scope.cancel()


def test_a_wait_is_tied_to_its_question_and_outlives_asker_and_broker(home, owl):
    for name in ("quick", "silent", "gone"):
        owl.create("mailbox", name)
    owl.reply(owl.send("silent", "earlier").message_id, "an earlier answer")
    with home.start("ask", "--to", "quick", "--to", "silent", "--to", "gone", "--body", "q") as asker:
        ids = asker.stderr.readline().decode().split()[-3:]
        owl.reply(ids[0], "yes")
        owl.send("mailbox", "something else", sender="silent")
        asker.kill()
    home.kill_broker()
    home.run("registry", "remove-agent", "gone")
    quick, silent, gone = home.lines("wait", *ids, "--timeout", "0.2", status=5)
    assert (quick["reply"]["body"], silent["reply"], gone["state"]) == ("yes", None, "failed")
    assert len(silent["other_mail"]) == 1
    shown = home.run("wait", *ids, "--timeout", "0", status=5).stdout
    assert "\nyes\n" in shown and "No reply from silent" in shown
    home.run("wait", *ids, "--any")
    home.run("wait", ids[0], ids[2], status=4)
    with home.start("wait", ids[1], "--json") as waiter:
        owl.reply(ids[1], "late")
        assert json.loads(waiter.stdout.readline())["reply"]["body"] == "late"
    owl.reply(ids[1], "and more")
    assert [mail.body for mail in owl.inbox() if mail.sender != "axiowl"][:2] == ["an earlier answer", "something else"]
    assert len(owl.inbox("quick")) == 0 and owl.status(ids[1]).state == "replied"
